"""Weighing several fits by how well they predict held-out users."""

from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

from dualjax.base.errors import InputError
from dualjax.learners.paths import INTERCEPT_WIDTH, Member, held_out_loss
from dualjax.learners.posing import Posed
from dualjax.models import Linear
from dualjax.models.blend import Blend
from dualjax.models.protocol import Model
from dualjax.policy import Policy, provenance
from dualjax.serving.scorer import Scorer

EVENNESS = 50.0  # the precision of the weights' prior, around equal shares


def blend(posed: Posed, members: Sequence[Member], caution: float = 1.0) -> Policy:
    """The policy whose scores are a weighted sum of the members' scores.

    The weights are 0 or more, and maximise the held-out likelihood. The policy's `notes` list them.

    Args:
        posed: From `pose`.
        members: From `walk`, of any families.
        caution: How many posterior deviations to take off each item's intercept. Held-out events
            cannot show the risk in an item that was hardly shown.

    Example:
        >>> posed = recipe.pose(log)
        >>> recipe.blend(posed, recipe.walk(posed, "linear")).recommend(np.ones(10)).shape
        (1, 1)
    """
    if not (members := [member for member in members if np.isfinite(member.loss)]):
        raise InputError("blend needs a member whose loss is finite")
    weights, level, loss = stack(posed, members)
    unit, heads, bias = (
        np.float32(posed.fit.unit),
        dict[int, np.ndarray](),
        level - caution * _intercept_deviations(posed),
    )
    for weight, member in zip(weights.astype(np.float32), members, strict=True):
        key = id(member.features)
        heads[key] = heads.get(key, 0) + unit * weight * member.model.head
        bias = bias + weight * member.model.bias
    bias = (unit * bias).astype(np.float32)
    parts: list[tuple[Model, np.ndarray | None]] = [
        (Linear(heads[key], np.float32(0)), None) if features is None else (features, heads[key])
        for key, features in {id(member.features): member.features for member in members}.items()
    ]
    model: Model = Blend(*zip(*parts, strict=True), bias)  # type: ignore[call-arg]
    if list(heads) == [id(None)]:
        model = Linear(heads[id(None)], bias)
    details = {"loss": loss / posed.examples.count.sum()} | provenance(posed.log, posed.log.schema)
    scorer, notes = Scorer(posed.encoder, model), _notes(posed, members, weights)
    return Policy(scorer, posed.log.items, posed.log.schema, "blend", notes=notes, **details)  # type: ignore[arg-type]


def stack(posed: Posed, members: Sequence[Member]) -> tuple[np.ndarray, float, float]:
    """[members] weights, a constant to add, and the held-out loss with those."""
    examples, even = posed.examples, 1 / len(members)
    table = np.column_stack([member.held_out for member in members]).astype(float)
    table -= (centre := table.mean(axis=0))

    def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        score, excess = table @ x[1:] + x[0], x[1:] - even
        whole = score if posed.offset is None else score + posed.offset
        predicted = special.expit(whole) if posed.fit.is_logistic else whole
        error = examples.count * (predicted - examples.reward)
        value = held_out_loss(posed, score) + EVENNESS * excess @ excess / 2
        return value, np.append(error.sum(), error @ table + EVENNESS * excess)

    start = [centre.mean(), *[even] * len(members)]
    bounds = [(None, None), *[(0, None)] * len(members)]
    level, *weights = optimize.minimize(objective, start, jac=True, bounds=bounds).x
    return (
        np.array(weights),
        level - centre @ weights,
        held_out_loss(posed, table @ weights + level),
    )


def _intercept_deviations(posed: Posed) -> np.ndarray:
    """[items] the posterior deviation of each intercept."""
    examples, rate = posed.examples, posed.examples.mean_reward
    shown = np.bincount(examples.action, examples.count, examples.n_items)
    return (
        INTERCEPT_WIDTH**-2 + shown * (rate * (1 - rate) if posed.fit.is_logistic else 1)
    ) ** -0.5


def _notes(posed: Posed, members: Sequence[Member], weights: np.ndarray) -> tuple[str, ...]:
    shares = weights / max(weights.sum(), 1e-12)
    kind = "logistic" if posed.fit.is_logistic else "linear"
    notes = [f"chose a blend of {kind} regressions, by their likelihood on {posed.n_folds} folds"]
    for name in dict.fromkeys(member.name for member in members):
        own = [j for j, member in enumerate(members) if member.name == name]
        best = min((members[j] for j in own), key=lambda member: member.loss)
        notes.append(f"{name}: {shares[own].sum():.0%}, best at a prior width of {best.width:.3g}")
    policy_weight = shares @ [member.policy_weight for member in members]
    if any(member.policy_weight for member in members):
        return *notes, f"the policy term has a mean weight of {policy_weight:.2g} a click"
    return *notes, "no policy term" + ", as the log has no propensities" * (
        posed.log.propensity is None
    )
