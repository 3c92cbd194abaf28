"""Log, learn, deploy with exploration, and learn again: CTR by round.

    python -m experiments.rounds --n_items=25 --rounds=5

Each round's policy learns from all logs so far. Its CTR is that of an A/B test without
exploration; `deployed_ctr` is what the next round's users really give it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import flags
from matplotlib.figure import Figure
from scipy import sparse
from tqdm import tqdm

import dualjax
from dualjax import sim
from dualjax.base.errors import check_choice, check_count, check_fraction
from dualjax.data.log import Log
from dualjax.data.views import Views
from dualjax.learners.built_in import METHODS
from dualjax.sim.policies import LOGGERS, Actable
from experiments.plotting import style
from experiments.runner import flagfiles, store, sweep_flags
from experiments.runner.summary import over_seeds


def define() -> flags.FlagValues:
    values = flags.FlagValues()
    for flag in [
        ("n_items", int, 25, "catalogue size"),
        ("world_seed", int, 42, "seed of the items' factors"),
        ("logging", tuple(LOGGERS), "popularity", "the policy of the first round"),
        ("methods", [str], "auto,log_dual_bandit", "learners"),
        ("epsilon", [float], "0,0.2", "shares of random recommendations in later rounds"),
        ("rounds", int, 5, "how many"),
        ("users", int, 1000, "users in each round"),
        ("test_users", int, 10_000, "users in each A/B test"),
        ("seeds", int, 3, "repetitions"),
        ("output_dir", str, "results/rounds", "where results go"),
    ]:
        sweep_flags.add_flag(values, *flag)
    return values


def main(argv: Sequence[str]) -> None:
    values = flagfiles.parse(define(), argv, __doc__)
    for name in ("rounds", "users", "test_users", "seeds"):
        check_count(
            f"--{name}", values[name].value, 1, 1000 if name in ("rounds", "seeds") else 10**6
        )
    for method in values.methods:
        check_choice("--methods", method, METHODS)
    for epsilon in values.epsilon:
        check_fraction("--epsilon", epsilon)
    world, folder = sim.World(values.n_items, values.world_seed), Path(values.output_dir)
    with store.claim(folder, {n: values[n].value for n in values if n != "output_dir"}):
        arms = list(itertools.product(values.methods, values.epsilon, range(values.seeds)))
        table = pd.DataFrame([row for arm in tqdm(arms) for row in play(world, values, *arm)])
        store.write_text(folder / "rounds.csv", table.to_csv(index=False, float_format="%.6g"))
        path = style.save(draw(table), folder / "figure")
    print(
        "CTR in %",
        (100 * table.pivot_table("ctr", ["method", "epsilon"], "round")).round(3),
        sep="\n",
    )
    print(f"Wrote {folder / 'rounds.csv'} and {path}")


def play(
    world: sim.World, values: flags.FlagValues, method: str, epsilon: float, seed: int
) -> Iterator[dict[str, Any]]:
    learnt: Actable = values.logging
    deployed, logs = learnt, []
    for number in range(values.rounds + 1):
        test = sim.ab_test(world, [learnt, deployed], values.test_users, seed=seed)
        results = list(test.values())
        yield {"method": method, "epsilon": epsilon, "seed": seed, "round": number} | {
            "ctr": results[0].ctr, "deployed_ctr": results[-1].ctr,
        }  # fmt: skip
        if number < values.rounds:
            logs.append(sim.simulate(world, deployed, values.users, seed=1000 * seed + number))
            learnt = dualjax.fit(join(logs, values.users), method, seed=seed)
            deployed = sim.epsilon_greedy(learnt, epsilon)


def join(logs: Sequence[Log], n_users: int) -> Log:
    """Simulated logs of `n_users` each, as one."""

    def chain(arrays: Sequence[Any], sizes: Sequence[int] = ()) -> np.ndarray:
        offsets = np.cumsum([0, *sizes]) if sizes else np.zeros(len(arrays), int)
        return np.concatenate([a + offset for a, offset in zip(arrays, offsets, strict=False)])

    views = [log.views for log in logs if log.views is not None]
    user, item, start, stop = zip(*views, strict=True)
    users, n_views = [n_users] * len(logs), [len(items) for items in item]
    log = Log.from_arrays(
        sparse.vstack([log.contexts for log in logs]),
        *(
            chain([getattr(log, name) for log in logs])
            for name in ("action", "reward", "propensity")
        ),
        context=chain([log.context for log in logs], [log.contexts.shape[0] for log in logs]),
        user=chain([log.user for log in logs], users),
        items=logs[0].items,
    )
    return replace(
        log,
        schema=logs[0].schema,
        views=Views(chain(user, users), chain(item), chain(start, n_views), chain(stop, n_views)),
    )


def draw(table: pd.DataFrame) -> Figure:
    figure, axes = style.panels(1, table.method.nunique(), sharey=True)
    means = over_seeds(table, ["method", "epsilon", "round"])
    for axis, (method, part) in zip(axes.flat, means.groupby("method", sort=False), strict=True):
        for number, (epsilon, line) in enumerate(part.groupby("epsilon")):
            look = style.look(f"exploration {epsilon:g}", number) | {"linestyle": "-"}
            style.band(axis, line["round"], line["mean"], line["half"], look)
        axis.set(title=method, xlabel="Rounds learnt from", xticks=part["round"].unique())
    axes[0, 0].set_ylabel("CTR (%)")
    figure.suptitle("CTR of each round's policy: mean and 95% interval over seeds", fontsize=11)
    style.legend(figure)
    return figure


if __name__ == "__main__":
    flagfiles.run(main)
