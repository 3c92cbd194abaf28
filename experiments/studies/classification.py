"""`auto` and the peers on scikit-learn's bundled data sets, turned into bandit logs.

    python -m experiments.studies.classification

The logger is skewed: it mostly follows a classifier trained on 20 examples, and otherwise shows
class j with weight 1 / (j + 1). A right answer earns a reward with probability 0.8, and a wrong
one with probability 0.1. Each of 70% of the examples is logged 5 times; accuracy is on the rest.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from absl import flags

import dualjax
from dualjax.base.errors import check_count
from dualjax.data.log import Log
from experiments.runner import flagfiles, sweep_flags
from experiments.runner.summary import over_seeds
from experiments.studies import default_peers, rivals

DATA_SETS = ("digits", "breast_cancer", "wine", "iris")
PEERS = ("sklearn_ipw", "vw_mtr", "vw_dr")


def main(argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    sweep_flags.add_flag(values, "seeds", int, 10, "splits and logs of each data set")
    check_count("--seeds", flagfiles.parse(values, argv, __doc__).seeds, 1, 1000)
    for peer in PEERS:
        rivals.check_installed(peer)
    rows = [
        {"data": name, "method": method, "accuracy": accuracy}
        for name in DATA_SETS
        for seed in range(values.seeds)
        for method, accuracy in compare(name, seed).items()
    ]
    means = over_seeds(pd.DataFrame(rows), ["data", "method"], "accuracy")
    means["text"] = means["mean"].map("{:.3f}".format) + means.half.map(" +-{:.3f}".format)
    print(means.pivot(index="data", columns="method", values="text").to_string())


def compare(name: str, seed: int) -> dict[str, float]:
    log, x, y = bandit_log(name, seed)
    policies = {"auto": dualjax.fit(log)} | {p: getattr(default_peers, p)(log, seed) for p in PEERS}
    return {name: float(np.mean(p.recommend(x)[:, 0] == y)) for name, p in policies.items()}


def bandit_log(name: str, seed: int) -> tuple[Log, np.ndarray, np.ndarray]:
    """A log, and the features and labels of the examples that it leaves out."""
    from sklearn import datasets, neighbors

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    random = np.random.default_rng(seed)
    training, test = np.split(random.permutation(len(y)), [int(0.7 * len(y))])
    guide = neighbors.KNeighborsClassifier(1).fit(x[training[:20]], y[training[:20]])
    rows, skew = np.tile(training, 5), 1 / np.arange(1, y.max() + 2)
    table = 0.6 * np.eye(len(skew))[guide.predict(x[rows])] + 0.4 * skew / skew.sum()
    action = random.multinomial(1, table).argmax(1)
    reward = random.random(len(rows)) < np.where(action == y[rows], 0.8, 0.1)
    propensity = table[np.arange(len(rows)), action]
    return Log.from_arrays(x[rows], action, reward, propensity, items=len(skew)), x[test], y[test]


if __name__ == "__main__":
    flagfiles.run(main)
