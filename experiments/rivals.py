"""Methods that only the leaderboard knows: other people's tools, and `auto` with parts removed.

Each peer's linear model is copied into a `Policy`, so that it is A/B tested like our own.
"""

import importlib.util
import re
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from dualjax.errors import InputError
from dualjax.features import Features, learn_features
from dualjax.log import Log
from dualjax.models import Linear
from dualjax.policy import Policy, Scorer

PROBE = 1
PACKAGES = {"vw_mtr": "vowpalwabbit", "vw_dr": "vowpalwabbit", "sklearn_ipw": "sklearn"}


def sklearn_ipw(log: Log, seed: int) -> Policy:
    """Open Bandit Pipeline's IPWLearner: classify the action, weighted by reward / propensity."""
    from sklearn.linear_model import LogisticRegression

    assert log.propensity is not None
    features, rows = _features(log), np.flatnonzero(log.reward)
    weights, bias = np.zeros((log.n_features, log.n_items)), np.full(log.n_items, -1e9)
    classes = np.unique(log.action[rows])
    bias[classes] = 0
    if len(classes) > 1:
        with warnings.catch_warnings(action="ignore"):  # that it has not converged
            model = LogisticRegression(random_state=seed).fit(
                features(log.contexts[log.context[rows]]),
                log.action[rows],
                sample_weight=log.reward[rows] / log.propensity[rows],
            )
        scored = classes[-len(model.coef_) :]  # two classes have one score
        weights[:, scored], bias[scored] = model.coef_.T, model.intercept_
    return _policy(log, features, weights, bias)


def vowpal_wabbit(kind: str, log: Log, seed: int) -> Policy:
    """One pass of `--cb` with its defaults, over the events in random order."""
    from vowpalwabbit import Workspace

    assert log.propensity is not None
    features = _features(log)
    x = sparse.csr_array(features(log.contexts))
    entries = [f"{j}:{value:g}" for j, value in zip(x.indices, x.data, strict=True)]
    texts = [" ".join(entries[a:b]) for a, b in zip(x.indptr, x.indptr[1:], strict=False)]
    order = np.random.default_rng(seed).permutation(len(log))
    columns = (
        column[order].tolist() for column in (log.action, log.reward, log.propensity, log.context)
    )
    with tempfile.TemporaryDirectory() as folder:
        data, model = Path(folder, "log.txt"), Path(folder, "model")
        with data.open("w") as file:
            file.writelines(
                f"{a + 1}:{-r:g}:{p:g} | {texts[c]}\n" for a, r, p, c in zip(*columns, strict=True)
            )
        common = ["--cb", str(log.n_items), "--cb_type", kind, "--quiet"]
        Workspace(arg_list=[*common, "-b", "22", "-d", str(data), "-f", str(model)]).finish()
        # The model is linear, so its costs for no feature and for each one alone give it whole.
        probes, raw = Path(folder, "probes.txt"), Path(folder, "raw.txt")
        probes.write_text("|\n" + "".join(f"| {j}:{PROBE}\n" for j in range(log.n_features)))
        Workspace(
            arg_list=[*common, "-t", "-i", str(model), "-d", str(probes), "-r", str(raw)]
        ).finish()
        costs = np.zeros((log.n_features + 1, log.n_items))
        for row, line in enumerate(raw.read_text().split("\n\n")[: len(costs)]):
            for action, cost in re.findall(r"(\d+):(\S+)", line):
                costs[row, int(action)] = float(cost)
    return _policy(log, features, (costs[0] - costs[1:]) / PROBE, -costs[0])


def check_installed(method: str) -> None:
    if method in PACKAGES and importlib.util.find_spec(PACKAGES[method]) is None:
        raise InputError(f"{method} needs the peers; run: pip install scikit-learn vowpalwabbit")


def _features(log: Log) -> Features:
    return learn_features(log, "raw" if log.schema.kind == "views" else "standard")


def _policy(log: Log, features: Features, weights: np.ndarray, bias: np.ndarray) -> Policy:
    params = Linear(weights.astype(np.float32), bias.astype(np.float32))
    return Policy(Scorer(features, params), log.items, log.schema)


RIVALS: dict[str, Callable[[Log, int], Policy]] = {
    "sklearn_ipw": sklearn_ipw,
    "vw_mtr": partial(vowpal_wabbit, "mtr"),
    "vw_dr": partial(vowpal_wabbit, "dr"),
}
