"""From blocks of scores to lists of items. An item that is not allowed has the score -inf."""

from typing import NamedTuple

import jax
import numpy as np

from dualjax.serving.blocks import Block


class Ranking(NamedTuple):
    """Each is [rows, k]. A slot for which no allowed item is left has the score -inf."""

    item: np.ndarray  # an index into the policy's items
    score: np.ndarray
    propensity: np.ndarray  # of this item in this slot


def best(scores: np.ndarray, k: int) -> np.ndarray:
    """[rows, k] the highest first; ties go to the earlier item."""
    if k == 1:
        return scores.argmax(1)[:, None]
    if scores.size < 2**18:  # not worth a compilation
        return np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.asarray(jax.lax.top_k(scores, k)[1])


def rank(block: Block, k: int, epsilon: float, random: np.random.Generator) -> Ranking:
    """The best k items or, with probability `epsilon`, a random list of allowed items."""
    if block.item is not None and (lacking := k - block.score.shape[1]) > 0:
        spare = ((0, 0), (0, lacking))
        block = Block(
            np.pad(block.score, spare, constant_values=-np.inf), np.pad(block.item, spare)
        )
    greedy = best(scores := block.score, k)
    item, propensity = greedy.copy(), np.ones(greedy.shape)
    if epsilon:
        allowed = scores > -np.inf
        explores = random.random(len(scores)) < epsilon
        noise = random.random((explores.sum(), scores.shape[1]), np.float32)
        item[explores] = best(np.where(allowed[explores], noise, -np.inf), k)
        propensity = (1 - epsilon) * (item == greedy) + epsilon / allowed.sum(1, keepdims=True)
    return Ranking(block.items_at(item), np.take_along_axis(scores, item, axis=1), propensity)
