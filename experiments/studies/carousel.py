"""Three slots of six items: is the best list served, is the bias found, and do intervals hold?

python -m experiments.studies.carousel
"""

import argparse
import itertools
import warnings

import numpy as np
import pandas as pd

import dualjax

RELEVANCE = np.array([0.16, 0.5, 0.08, 0.27, 0.38, 0.12])
SEEN = np.array([1, 0.6, 0.3])
ALL_LISTS = np.array(list(itertools.permutations(range(6), 3)))


def carousel(
    n_pages: int, seed: int, sharpness: float = 3.0, kind: str = "marginal"
) -> pd.DataFrame:
    """A Plackett-Luce logger that puts the better items on top, with exact propensities."""
    random, odds = np.random.default_rng(seed), np.exp(sharpness * RELEVANCE)
    listed = odds[ALL_LISTS]
    conditional = listed / (odds.sum() - np.cumsum(listed, axis=1) + listed)
    chance = conditional.prod(axis=1)
    marginal = np.einsum("abk,b->ak", ALL_LISTS[:, None] == ALL_LISTS, chance)
    drawn = random.choice(len(ALL_LISTS), n_pages, p=chance)
    columns = {
        "request_id": np.arange(n_pages)[:, None],
        "position": np.arange(1, 4),
        "item_id": ALL_LISTS[drawn],
        "click": 1 * (random.random((n_pages, 3)) < RELEVANCE[ALL_LISTS[drawn]] * SEEN),
        "propensity": (marginal if kind == "marginal" else conditional)[drawn],
    }
    return pd.DataFrame({n: np.broadcast_to(c, (n_pages, 3)).ravel() for n, c in columns.items()})


def trial(seed: int, kind: str) -> dict[str, float]:
    def log(seed: int, sharpness: float = 3.0) -> dualjax.Log:
        return dualjax.read_log(carousel(6000, seed, sharpness, kind), propensity_kind=kind)

    policy = dualjax.fit(log(2 * seed))
    served = policy.recommend(pd.DataFrame({"anyone": [1]}), k=3)[0]
    _, low, high = dualjax.evaluate(log(2 * seed + 1), policy, estimators=()).estimates["dr"]
    # Where every item is as good as any other, no policy gains.
    alike = carousel(6000, 2 * seed + 1, 3.0, kind)
    alike["click"] = (
        np.random.default_rng([seed, 1]).random(len(alike)) < 0.25 * SEEN[alike.position - 1]
    )
    null = dualjax.evaluate(dualjax.read_log(alike, propensity_kind=kind), policy, estimators=())
    assert policy.position_bias is not None
    error = np.abs(policy.position_bias / SEEN - 1).max()
    return {
        "best list": np.array_equal(served, np.argsort(-RELEVANCE)[:3]),
        "bias within 10%": error <= 0.1,
        "its largest error": error,
        "covered": low <= np.mean(RELEVANCE[served] * SEEN) <= high,
        "falsely better": null.verdict == "better",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=200)
    seeds = range(parser.parse_args().logs)
    with warnings.catch_warnings(action="ignore", category=dualjax.DualjaxWarning):
        means = {
            k: pd.DataFrame([trial(s, k) for s in seeds]).mean()
            for k in ("marginal", "conditional")
        }
    print(pd.DataFrame(means).round(4))
