"""Other people's tools at their defaults.

Each one's linear model is copied into a `Policy`, so that it is A/B tested like our own.
"""

import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
from scipy import sparse

from dualjax.base.errors import InputError
from dualjax.data.encoder import Encoder
from dualjax.data.log import Log
from dualjax.data.scaling import Scaling, learn_scaling
from dualjax.models import Linear
from dualjax.policy import Policy

VW_BITS, VW_CONSTANT = 24, 11650396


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


def _one_pass(kind: str, log: Log, seed: int) -> Policy:
    """One pass of `--cb` with its defaults, over the events in random order."""
    from vowpalwabbit import Workspace

    assert log.propensity is not None
    features = _features(log)
    x = sparse.csr_array(features(log.contexts))
    entries = [f"f{j}:{value:g}" for j, value in zip(x.indices, x.data, strict=True)]
    texts = [" ".join(entries[a:b]) for a, b in itertools.pairwise(x.indptr)]
    order = np.random.default_rng(seed).permutation(len(log))
    columns = (c[order].tolist() for c in (log.action, log.reward, log.propensity, log.context))
    with tempfile.TemporaryDirectory() as folder:
        with (data := Path(folder, "log.txt")).open("w") as file:
            for action, reward, propensity, context in zip(*columns, strict=True):
                file.write(f"{action + 1}:{-reward:g}:{propensity:g} | {texts[context]}\n")
        flags = f"--cb {log.n_items} --cb_type {kind} -b {VW_BITS} --quiet"
        learner = Workspace(flags, arg_list=["-d", str(data)])
    # An action's weight lies at the feature's hash, with the action in the low bits.
    hashes = [learner.hash_feature(f"f{j}", 0) for j in range(log.n_features)] + [VW_CONSTANT]
    bits, stride = (log.n_items - 1).bit_length(), 2 if kind == "dr" else 1
    places = ((np.array(hashes)[:, None] >> bits << bits) + np.arange(log.n_items)) * stride
    costs = np.vectorize(lambda place: learner.get_weight(int(place)))(places % 2**VW_BITS)
    policy, sample = _policy(log, features, -costs[:-1], -costs[-1]), log.context[order[:200]]
    theirs = np.array([learner.predict(f"| {texts[context]}") - 1 for context in sample])
    learner.finish()
    # It clips its costs to the range of the labels, so a few of its choices are ties.
    if np.mean(policy.recommend(log.contexts[sample])[:, 0] == theirs) < 0.9:
        raise InputError("this Vowpal Wabbit lays its weights out in another way; use 9.11")
    return policy


def _features(log: Log) -> Scaling:
    return learn_scaling(log, "raw" if log.schema.kind == "views" else "standard")


def _policy(log: Log, features: Scaling, weights: np.ndarray, bias: np.ndarray) -> Policy:
    params = Linear(weights.astype(np.float32), bias.astype(np.float32))
    return Policy(Encoder.of(log, features), params)


def vw_mtr(log: Log, seed: int) -> Policy:
    return _one_pass("mtr", log, seed)


def vw_dr(log: Log, seed: int) -> Policy:
    return _one_pass("dr", log, seed)
