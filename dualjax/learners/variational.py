"""Variational Bayes for a model of pairs, with independent normal weights.

It minimises `losses.likelihood`, or `squared_error`, with a normal prior, by Newton steps on one
block of weights at a time; each step also sets that block's prior. Unlike L-BFGS on the whole
model, this skips the many crosses that are idle, and compiles nothing.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from scipy import special

from dualjax.base.feature_rows import FeatureRows
from dualjax.data.pair_encoder import PairEncoder
from dualjax.learners.field_priors import best_variances, flat, groups_of, shaped
from dualjax.learners.weight_blocks import Piece, WeightBlock, blocks_of, pieces_of
from dualjax.models.pair_posterior import PairPosterior
from dualjax.models.positioned import Positioned

MAINS = ("bias", "visitor", "item", "pair")
CROSSES = ("crossed", "pair_crossed")
TOWERS = ("left", "right")
_OTHER = {"left": "right", "right": "left"}
FEW_CELLS = 1000
# In log evidence. There are many crosses and factors, and most of them are idle.
PRICES = dict.fromkeys(CROSSES, 3.0) | dict.fromkeys(TOWERS, 1.5)
BIAS_VARIANCE = 100.0
MAX_MOVE = 3.0  # of one event's logit in one step, within which Newton's parabola is trusted


class Outcomes(NamedTuple):
    reward: np.ndarray  # [events] in the likelihood's units
    count: np.ndarray  # type: ignore[assignment]
    position: np.ndarray | None  # where there is position bias
    is_logistic: bool


class Ascent:
    """A fit in progress. Arrays of [weights] follow the flattened model."""

    def __init__(
        self,
        encoder: PairEncoder,
        inputs: tuple[FeatureRows, ...],
        outcomes: Outcomes,
        start: Positioned,
        earlier: PairPosterior | None = None,
    ) -> None:
        self.outcomes, self.like, self.groups = outcomes, start, groups_of(encoder, start)
        self.mean, self.gain = flat(start), np.zeros(len(self.groups.part))
        zeros = np.zeros_like(self.mean)
        self.earlier = [zeros, zeros] if earlier is None else [flat(tree) for tree in earlier[:2]]
        self.hessian, self.information = (each.copy() for each in self.earlier)
        self.prior = np.zeros(len(self.gain), np.float32)  # [groups] variances
        if earlier is not None:
            np.maximum.at(self.prior, self.groups.group, flat(earlier.prior_variance))
        self.prior[0] = BIAS_VARIANCE
        self.inputs, fields = (
            inputs,
            (encoder.visitor.field, encoder.item.field, encoder.pair_fields[0]),
        )
        sides = [pieces_of(*each) for each in zip(inputs, fields, strict=True)]
        self.index = shaped(np.arange(len(zeros)), start)
        self.blocks = list(
            blocks_of(sides, len(outcomes.reward), self.index.model, self.hessian > 0)
        )
        self._restart()

    @property
    def model(self) -> Positioned:
        return shaped(self.mean, self.like)

    def posterior(self, unit: float) -> PairPosterior:
        trees = self.hessian, self.information, self.prior[self.groups.group]
        hessian, information, prior = (shaped(tree, self.like) for tree in trees)
        return PairPosterior(hessian, information, prior, np.array(unit, np.float32))

    def sweep(self, parts: Collection[str], wake: bool = True) -> float:
        """Updates these parts' blocks, idle ones only with `wake`. Says how far scores moved."""
        before = self.score.copy()
        for _ in range(0 if self.outcomes.position is None else 3):
            self._update_slots()
            self._update(self.blocks[0])
        for block in self.blocks:
            if block.part in parts and (wake or self.mean[block.index].any()):
                self._update(block)
        return float(np.std(self.score - before))

    def move_crosses_to_towers(self) -> None:
        """By their leading factors, as towers could not grow from 0. A small table of two
        categories stays, as it needs no factors."""
        model, hessian = self.model.model, shaped(self.hessian, self.like).model
        (n_rows, n_columns), rank = model.crossed.shape, model.left.shape[1]
        rows, columns = (
            np.sqrt(side[:n] / self.hessian[0])[:, None] + 1e-6
            for side, n in ((hessian.visitor, n_rows), (hessian.item, n_columns))
        )
        kept = np.zeros_like(self.mean)
        for block in self.blocks:
            if (
                block.part == "crossed"
                and block.index.shape[1] == 1
                and len(block.index) <= FEW_CELLS
            ):
                kept[block.index] = self.mean[block.index]
        kept = shaped(kept, self.like).model.crossed
        u, size, v = np.linalg.svd(rows * (model.crossed - kept) * columns.T, full_matrices=False)
        root = np.sqrt(size[:rank])
        model.left[:n_rows, : len(root)] = u[:, :rank] * root / rows
        model.right[:n_columns, : len(root)] = v[:rank].T * root / columns
        model.crossed[:] = kept
        self.prior[self.groups.part == "crossed"] = self.gain[self.groups.part == "crossed"] = 0
        self._restart()

    def loss(self) -> float:
        """The likelihood's, summed over the events."""
        reward, count, _, is_logistic = self.outcomes
        if not is_logistic:
            return float(count @ (self._seen() * self.score - reward) ** 2 / 2)
        rate = (self._seen() * special.expit(self.score)).clip(1e-7, 1 - 1e-7)
        return -float(count @ (reward * np.log(rate) + (1 - reward) * np.log1p(-rate)))

    def _restart(self) -> None:
        """Computes afresh what the steps keep up to date."""
        model, variance = self.model.model, shaped(self._variance(slice(None)), self.like).model
        shape = len(self.outcomes.reward), model.left.shape[1]
        self.score = np.zeros(shape[0], np.float32) + model.score_pairs(*self.inputs).ravel()
        self.output, self.doubt = {}, {}  # of each tower: [events, rank] means and variances
        for part, rows in zip(TOWERS, self.inputs, strict=False):
            self.output[part] = np.array(rows @ getattr(model, part)).reshape(shape)
            self.doubt[part] = np.array(rows.squared() @ getattr(variance, part)).reshape(shape)
        self._linearise()

    def _variance(self, index: np.ndarray | slice) -> np.ndarray:
        prior = self.prior[self.groups.group[index]]
        return prior / (1 + prior * self.hessian[index])

    def _seen(self) -> np.ndarray | float:
        position = self.outcomes.position
        return 1.0 if position is None else np.exp(self.mean[self.index.log_seen])[position]

    def _linearise(self) -> None:
        """[events] the log-likelihood's slope along the score, and Fisher's information on it."""
        (reward, count, position, is_logistic), seen = self.outcomes, self._seen()
        if not is_logistic:
            error = reward - seen * self.score
            weight = count * np.float32((count.sum() + 2) / (count @ error**2 + 2))  # 1 / noise
            self.slope, self.curvature = weight * seen * error, weight * seen**2
            return
        relevance = 1 / (1 + np.exp(-self.score.clip(-30, 15)))
        rate = seen * relevance
        weight = count if position is None else count * (1 - relevance) / (1 - rate)
        self.slope, self.curvature = weight * (reward - rate), weight * rate * (1 - relevance)

    def _update(self, block: WeightBlock) -> None:
        index, before = block.index, self._variance(block.index)
        slope, hessian = self._measure(block)
        mean, prior = self.mean[index], self._set_prior(block)
        if block.right is None:
            change = block.left.squares @ (self._variance(index) - before)
            np.maximum(self.doubt[block.part] + change, 0, out=self.doubt[block.part])
        if (leaving := mean * (prior == 0)).any():
            self._move(block, -leaving)
        if prior.any():
            precision = np.divide(1, prior, np.zeros_like(prior), where=prior > 0)
            slope = slope - precision * mean
            step = _newton_step(block, hessian, slope, prior)
            bend = np.sum(step**2 * (precision + self.earlier[0][index]))
            self._move(block, step, (np.sum(step * slope), bend))

    def _measure(self, block: WeightBlock) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihood's slope and curvature along each of the block's weights."""
        part, left, right, index = block
        if right is None:
            # The other tower's doubt holds this one back, so that rare levels do not overfit.
            partner, doubt = self.output[_OTHER[part]], self.doubt[_OTHER[part]]
            slope = left.summed(self.slope, partner)
            slope -= left.summed(self.curvature, doubt * self.output[part])
            squares = partner**2 + doubt
        else:
            slope, squares = left.summed(self.slope, right.values), right.squares
        mean, (old_hessian, old_information) = self.mean[index], (e[index] for e in self.earlier)
        hessian = left.summed(self.curvature, squares, squared=True) + old_hessian
        slope += old_information - old_hessian * mean
        self.hessian[index], self.information[index] = hessian, slope + hessian * mean
        return slope, hessian

    def _move(
        self, block: WeightBlock, step: np.ndarray, parabola: tuple[float, float] | None = None
    ) -> None:
        """Takes the step. One that took the weights to be independent may overshoot, so given the
        slope along it and the prior's curvature, it goes only as far as pays."""
        part, left, right, index = block
        moved, size = left.values @ step, 1.0
        partner = self.output[_OTHER[part]] if right is None else right.values
        change = np.einsum("ek,ek->e", moved, partner)
        if parabola is not None:
            bend = parabola[1] + self.curvature @ change**2 + 1e-30
            if right is None:
                bend += self.curvature @ np.einsum(
                    "ek,ek,ek->e", self.doubt[_OTHER[part]], moved, moved
                )
            most = MAX_MOVE / (np.abs(change).max() + 1e-30) if self.outcomes.is_logistic else 2
            size = float(np.clip(parabola[0] / bend, 0, min(most, 2)))
        self.mean[index] += size * step
        self.score += size * change
        if right is None:
            self.output[part] += size * moved
        self._linearise()

    def _set_prior(self, block: WeightBlock) -> np.ndarray:
        """Of the block's own groups. Gives each weight's variance."""
        group = self.groups.group[block.index]
        if block.part != "bias":
            own, code = np.unique(group, return_inverse=True)
            hessian, information = (
                a[block.index].ravel() for a in (self.hessian, self.information)
            )
            price, total = PRICES.get(block.part, 0.0), self.hessian[0] + 1e-9
            self.prior[own], self.gain[own] = best_variances(
                code.ravel(), hessian, information, total, price
            )
        return self.prior[group]

    def _update_slots(self) -> None:
        """A Newton step on the logarithms of their rates, of which the highest stays at 0."""
        (reward, count, position, is_logistic), index = self.outcomes, self.index.log_seen
        assert position is not None
        if is_logistic:
            rate = self._seen() * special.expit(self.score)
            weight = count / np.maximum(1 - rate, 0.01)
            each = weight * (reward - rate), weight * rate
        else:
            each = self.slope * self.score, self.curvature * self.score**2
        slope, hessian = (np.bincount(position, values, len(index)) for values in each)
        hessian, mean = hessian + self.earlier[0][index], self.mean[index]
        slope += self.earlier[1][index] - self.earlier[0][index] * mean
        self.hessian[index], self.information[index] = hessian, slope + hessian * mean
        mean = np.clip(mean + np.clip(slope / (hessian + 1), -1, 1), -9, 0)
        self.mean[index] = mean - mean.max()
        self._linearise()


def _newton_step(
    block: WeightBlock, hessian: np.ndarray, slope: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Where the block has correlated numbers, the Hessian is taken to have their correlations."""
    step = prior * slope / (1 + prior * hessian)
    sides: list[tuple[Piece | None, bool]] = [(block.right, False), (block.left, True)]
    for piece, is_left in sides:
        if piece is not None and piece.correlation is not None:
            h, v, own = (each.T if is_left else each for each in (hessian, prior, step))
            if (rows := np.flatnonzero(v.any(axis=1))).size * h.shape[1] ** 3 < 1e9:
                root, h, v = np.sqrt(h[rows]), h[rows], v[rows]
                system = (v * root)[:, :, None] * piece.correlation * root[:, None] + np.eye(
                    h.shape[1]
                )
                own[rows] = np.linalg.solve(system, (own[rows] * (1 + v * h))[..., None])[..., 0]
            break
    return step
