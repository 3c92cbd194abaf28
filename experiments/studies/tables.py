"""`auto` on what real tables hold: returning users, and Hillstrom's e-mail experiment.

python -m experiments.studies.tables [--data_dir=FOLDER]
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from absl import flags
from scipy import special

import dualjax
from dualjax.base.errors import InputError, check_count
from experiments.runner import flagfiles, sweep_flags

TRUE_RANK = 3
RESPONSES = ["visit", "conversion", "spend"]


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    sweep_flags.add_flag(values, "data_dir", str, None, "holds hillstrom/hillstrom.csv.gz")
    sweep_flags.add_flag(values, "seeds", int, 3, "click tables of each kind")
    check_count("--seeds", flagfiles.parse(values, argv, __doc__).seeds, 1, 100)
    rows = [
        {"true table": name} | returning_users(rates, seed)
        for seed in range(values.seeds)
        for name, rates in click_tables(seed).items()
    ]
    means = 100 * pd.DataFrame(rows).groupby("true table").mean()
    print("CTR in %", means.to_string(float_format="{:.1f}".format), sep="\n")
    if values.data_dir:
        print(*hillstrom(Path(values.data_dir) / "hillstrom" / "hillstrom.csv.gz"), sep="\n")


def click_tables(seed: int, n_users: int = 2000, n_items: int = 50) -> dict[str, np.ndarray]:
    """[users, items] true click rates, of rank 3 in one sense or another."""
    random = np.random.default_rng([seed, 1])
    taste = random.normal(size=(n_users, TRUE_RANK)) @ random.normal(size=(TRUE_RANK, n_items))
    mixture = random.dirichlet(np.full(TRUE_RANK, 0.5), n_users)
    return {
        "logistic of factors": special.expit(-2.5 + taste / 2 + random.normal(0, 0.3, n_items)),
        "mixture of three types": mixture @ random.beta(1, 6, (TRUE_RANK, n_items)),
        "linear in factors": np.clip(0.12 + 0.04 * taste, 0.002, 1),
    }


def returning_users(rates: np.ndarray, seed: int, events_each: int = 100) -> dict[str, float]:
    """The true CTR of each learner, from a uniform log that has ids and no features."""
    random, (n_users, n_items) = np.random.default_rng([seed, 2]), rates.shape
    user, item = (random.integers(n, size=n_users * events_each) for n in rates.shape)
    click = random.random(len(user)) < rates[user, item]
    log = pd.DataFrame({"user_id": user, "item": item, "click": click, "propensity": 1 / n_items})
    clicks, shown = np.zeros((2, *rates.shape))
    np.add.at(clicks, (user, item), click)
    np.add.at(shown, (user, item), 1)
    mean = clicks.sum(axis=0) / shown.sum(axis=0)
    chosen = {
        "best item": np.full(n_users, mean.argmax()),
        "SVD of clicks": _truncated(clicks).argmax(1),
        "SVD of rates": _truncated(np.where(shown > 0, clicks / np.maximum(shown, 1), mean)).argmax(
            1
        ),
        "SVD of residuals": (mean + _truncated(clicks - shown * mean) / shown.mean()).argmax(1),
        "auto": dualjax.fit(log).recommend(pd.DataFrame({"user_id": range(n_users)}))[:, 0],
        "skyline": rates.argmax(1),
    }
    return {name: rates[np.arange(n_users), items].mean() for name, items in chosen.items()}


def hillstrom(path: Path, n_folds: int = 5) -> Iterator[str]:
    """Cross-fitted IPS of `auto`, less that of the arm which is best in hindsight."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; docs/real-data.md says where to get it")
    for outcome in RESPONSES:
        others = [name for name in RESPONSES if name != outcome]
        log = dualjax.read_log(path, action="segment", reward=outcome, ignore=others)
        fold, chosen = log.folds(n_folds), np.empty(len(log), log.items.dtype)
        for held in (fold == number for number in range(n_folds)):
            chosen[held] = dualjax.fit(log.select(~held)).recommend(log.select(held))[:, 0]
        shown, gain = log.items[log.action], log.n_items * log.reward
        best = max(log.items, key=lambda arm: gain @ (shown == arm))
        ours, theirs = gain * (shown == chosen), gain * (shown == best)
        half = 1.96 * np.std(ours - theirs) / len(log) ** 0.5
        yield (
            f"{outcome}: auto {ours.mean():.4f}, {best} {theirs.mean():.4f}, "
            f"difference {np.mean(ours - theirs):+.4f} +-{half:.4f}"
        )


def _truncated(table: np.ndarray) -> np.ndarray:
    left, sizes, right = np.linalg.svd(table, full_matrices=False)
    return left[:, :TRUE_RANK] * sizes[:TRUE_RANK] @ right[:TRUE_RANK]


if __name__ == "__main__":
    flagfiles.run(main)
