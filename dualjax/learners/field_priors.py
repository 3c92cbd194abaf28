"""A prior for a model of pairs: one variance for each field, and for each cross of two fields.

Each variance maximises the evidence, so a cross that predicts nothing is switched off.
"""

from typing import Any, NamedTuple

import numpy as np

from dualjax.data.pair_encoder import PairEncoder
from dualjax.models.crossed_towers import CrossedTowers
from dualjax.models.positioned import Positioned

SPREADS = 0.004 * 1.45 ** np.arange(19, dtype=np.float32)  # that a group may cause in the scores


class Groups(NamedTuple):
    group: np.ndarray  # [weights] of the flattened model
    part: np.ndarray  # [groups] the model's field that holds it
    names: list[str]  # [groups]


def groups_of(encoder: PairEncoder, like: Positioned) -> Groups:
    visitor, item = ((side.field, side.names) for side in (encoder.visitor, encoder.item))
    pair, rank = encoder.pair_fields, like.model.left.shape[1]
    factors = np.arange(rank), tuple(f"factor {k + 1}" for k in range(rank))
    axes: list[list[Any]] = [[], [visitor], [item], [pair], [visitor, item], [visitor, pair]]
    axes += [[visitor, factors], [item, factors], []]
    groups, parts, names = [], list[str](), list[str]()
    for part, fields, weights in zip(
        [*like.model._fields, "slots"], axes, _leaves(like), strict=True
    ):
        group, labels = np.zeros((), np.int32), [""]
        for (field, own), size in zip(fields, np.shape(weights), strict=False):
            group = group[..., None] * len(own) + field[:size].astype(np.int32)
            labels = [f"{a} x {b}" if a else b for a in labels for b in own]
        groups.append(len(names) + np.broadcast_to(group, np.shape(weights)).ravel())
        parts, names = parts + [part] * len(labels), names + labels
    return Groups(np.concatenate(groups), np.array(parts), names)


def best_variances(
    group: np.ndarray, hessian: np.ndarray, information: np.ndarray, total: float, price: float
) -> tuple[np.ndarray, np.ndarray]:
    """[groups] the variances, and what each gains in log evidence; 0 unless that exceeds `price`.

    `group` has a code from 0 for each weight, and `total` is the curvature along the bias.
    """
    power = np.bincount(group, hessian) / total  # what a variance of 1 adds to that of the scores
    tried = SPREADS[:, None] ** 2 / np.maximum(power, 1e-9).astype(np.float32)
    ratio = hessian * (variance := tried[:, group])
    each = information**2 * variance / (1 + ratio) - np.log1p(ratio)
    gains = np.stack([np.bincount(group, row) / 2 for row in each])
    gain = gains.max(axis=0)
    return tried[gains.argmax(axis=0), np.arange(len(gain))] * (gain > price), gain * (gain > price)


def flat(tree: Positioned) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in _leaves(tree)], dtype=np.float32)


def shaped(weights: np.ndarray, like: Positioned) -> Positioned:
    """The inverse of `flat`, as views."""
    leaves = _leaves(like)
    parts = np.split(weights, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    *model, slots = (p.reshape(np.shape(leaf)) for p, leaf in zip(parts, leaves, strict=True))
    return Positioned(CrossedTowers(*model), slots)


def _leaves(tree: Positioned) -> list[Any]:
    return [*tree.model, tree.log_seen]
