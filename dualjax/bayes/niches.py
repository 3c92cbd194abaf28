"""Keeping an item to its niche, if the logger showed it nowhere else.

An item that only its fans saw has a high click rate, which a regression takes for everyone's.
Held-out events cannot correct that, as they come from the same logger. An *ordinary* visitor is one
who is far nearer to the mean of all visitors than to the mean of the item's own.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from dualjax.data.arrays import HostMatrix, dense
from dualjax.models import Additive, Linear
from dualjax.models.feature_maps import Hinges, Projection
from dualjax.models.terms import Slopes
from dualjax.solve.posterior import Posterior
from dualjax.solve.row_loss import RowLoss
from dualjax.solve.rows import Rows, embedded, unscaled

NICHES = "niches"  # the term's name
BEYOND_CHANCE = 3.0  # times the squared distance between the means that random exposure would give
ROUNDING = 1e-4  # of the squared mean: a smaller distance may come from sums in float32
MIN_EVENTS = 5  # of an item with a niche, which would otherwise describe a single visitor
ENOUGH = 6.0  # events among ordinary visitors, from which the model's own score stands
UNTRIED = -3.0  # the score of an item without any, relative to that of the mean reward
EDGE = 0.5  # of a niche, between the mean of all visitors at 0 and that of its own at 1
RAMP = 0.2  # the width of that edge
DAILY_CHANGE = 1.0  # the prior deviation of an update to an item's drop
NEWTON_STEPS = 10
MAX_SAMPLED, MAX_NICHES = 2000, 512  # visitors; items
MAX_NUMBERS = 2_000_000  # in a table of those visitors, or niches, by all items


def niche_terms(model: Additive, rows: Rows, level: float) -> dict[str, Slopes]:
    """What to add to the model's terms; for most logs, nothing. `level` is the mean reward's score.

    The term is 0 within an item's niche. Beyond its edge it takes the score down to that of an
    untried item; that fall is the item's drop. It reads the features of the model's first term.
    """
    like = model.parts[0]
    inputs, n_items = rows.inputs[0], like.head.shape[1]
    x = inputs if like.features is None else embedded(like, inputs)
    chance, size = rows.count.astype(float), min(MAX_SAMPLED, 1 + MAX_NUMBERS // n_items)
    sample = np.random.default_rng(0).choice(rows.context, size, p=chance / chance.sum())
    nearness, n_ordinary = exposure(rows._replace(inputs=(x,)), n_items, x[sample])
    doubt = np.maximum(1 - n_ordinary / ENOUGH, 0)
    if not doubt.any():
        return {}
    totals = np.bincount(rows.action, rows.count * rows.scores(unscaled(model)), n_items)
    in_niche = totals / np.maximum(np.bincount(rows.action, rows.count, n_items), 1e-30)
    drop = doubt * np.maximum(in_niche - (level + UNTRIED), 0)
    n = min(np.count_nonzero(drop), MAX_NICHES, 1 + MAX_NUMBERS // n_items)
    items = np.argsort(-drop, kind="stable")[:n]
    return {NICHES: _steps(nearness, items, drop[items], like)} if n else {}


def revised(old: Posterior, rows: Rows) -> Posterior:
    """With each item's drop as deep as its new events with ordinary visitors bear out."""
    if (term := old.model.terms.get(NICHES)) is None:
        return old
    fit, drop = old.likelihood, np.max(term.weights, axis=0) * RAMP + 1e-30
    # Only visitors near the mean of all count: just beyond the edge there are still fans.
    owner = (term.head[2 * len(term.head) // 3 :] > 0).astype(np.float32)  # [niches, items]
    beyond = rows.scores(replace(term, features=term.features.inner, weights=owner))
    is_ordinary = beyond > EDGE - RAMP / 2
    score, lift = rows.scores(unscaled(old.model)), np.zeros(len(drop))
    loss = RowLoss.of(fit, rows.reward / fit.reward_scale, rows.count)
    for _ in range(NEWTON_STEPS):
        _, slope, curvature = loss(score + lift[rows.action])
        pull = np.bincount(rows.action, slope * is_ordinary, len(drop)) + lift / DAILY_CHANGE**2
        stiffness = np.bincount(rows.action, curvature * is_ordinary, len(drop)) + DAILY_CHANGE**-2
        lift = np.minimum(lift - np.clip(pull / stiffness, -1, 1), drop)
    weights = (term.weights * (1 - lift / drop)).astype(np.float32)
    return old.with_terms(**{NICHES: replace(term, weights=weights)})


def _steps(nearness: Linear, items: np.ndarray, drop: np.ndarray, like: Slopes) -> Slopes:
    """For each of these items a ramp across its niche's edge, as the difference of two hinges."""
    n, n_items = len(items), like.head.shape[1]
    basis, centre = -nearness.weights[:, items], np.take(nearness.bias, items) - EDGE
    beyond = Projection((like.features,), basis, centre)  # how far a visitor is past each edge
    direction, offset = np.tile(np.eye(n), 2), np.repeat([RAMP / 2, -RAMP / 2], n)
    hinges = Hinges(beyond, *map(np.float32, (direction, offset, 0 * offset)))  # type: ignore[arg-type]
    weights = np.zeros((3, n, n_items), np.float32)  # the hinges follow their own inputs
    weights[1:, np.arange(n), items] = np.outer([-1, 1], drop / RAMP)
    zeros = np.zeros(n_items, np.float32)
    return replace(like, weights=weights.reshape(3 * n, -1), bias=zeros, features=hinges)


def exposure(rows: Rows, n_items: int, sample: HostMatrix) -> tuple[Linear, np.ndarray]:
    """How near each item's niche a visitor is, from 0 at the mean of all to 1 at that of its own.

    And [items] how many of its events were with ordinary visitors, like those of the `sample`.
    That is infinite for an item whose visitors differ from all by no more than chance.
    """
    [x], count, action = rows.inputs, rows.count.astype(float), rows.action
    table = sparse.csr_array((count, (action, rows.context)), (n_items, x.shape[0]))
    shown, share = table.sum(axis=1), table.sum(axis=0) / count.sum()
    mean = _weighted(share[None], x)[0]
    shift = (_weighted(table, x) - np.outer(shown, mean)) / np.maximum(shown, 1e-30)[:, None]
    distance = np.maximum((shift**2).sum(axis=1), 1e-30)  # these two are squared
    lengths = (x * x).sum(axis=1) if sparse.issparse(x) else np.einsum("ci,ci->c", x, x)
    apart = lengths - 2 * (x @ np.float32(mean)) + mean @ mean
    n_effective = shown**2 / np.maximum(np.bincount(action, count**2, n_items), 1e-30)
    is_niche = n_effective * distance > BEYOND_CHANCE * (share @ apart)
    is_niche &= (n_effective >= MIN_EVENTS) & (distance > ROUNDING * (mean @ mean))
    weights = shift.T * is_niche / distance
    nearness = Linear(weights.astype(np.float32), (-mean @ weights).astype(np.float32))
    # Each event's own share of its item's mean is taken out, or it would seem nearer than it is.
    own = rows.scores(nearness) - (count * apart[rows.context]) / (shown * distance + 1e-30)[action]
    spread = np.std(sample @ nearness.weights, axis=0) + 1e-9
    is_ordinary = (own < EDGE) * np.exp(-((np.maximum(own, 0) / spread[action]) ** 2) / 2)
    return nearness, np.where(is_niche, np.bincount(action, count * is_ordinary, n_items), np.inf)


def _weighted(table: HostMatrix, x: HostMatrix) -> np.ndarray:
    """In the features' own precision, which spares a copy of them."""
    return dense(table.astype(np.float32) @ x).astype(float)
