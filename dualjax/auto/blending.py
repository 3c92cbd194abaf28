"""Weighing several fits by how well they predict held-out users."""

from collections.abc import Sequence

import numpy as np

from dualjax.auto.folds import FoldedLog
from dualjax.auto.paths import INTERCEPT_WIDTH, PathFit
from dualjax.base.errors import InputError
from dualjax.bayes.niches import niche_terms
from dualjax.models.additive import Additive
from dualjax.models.terms import Slopes
from dualjax.policy import Policy, provenance
from dualjax.solve.rows import Rows
from dualjax.solve.stacking import stack

EVENNESS = 50.0  # the precision of the weights' prior, around equal shares


def blend(folded: FoldedLog, fits: Sequence[PathFit], caution: float = 1.0) -> Policy:
    """The policy whose scores are a weighted sum of the fits' scores.

    The weights are 0 or more, and maximise the held-out likelihood. The policy's `notes` list them.

    Args:
        folded: From `make_folds`.
        fits: From `fit_path`, of any families.
        caution: How many posterior deviations to take off each item's intercept. Held-out events
            cannot show the risk in an item that was hardly shown. Unless it is 0, an item that only
            one kind of visitor was shown also gets a lower score for all others.

    Example:
        >>> folded = recipe.make_folds(log)
        >>> recipe.blend(folded, recipe.fit_path(folded, "linear")).recommend(np.ones(10)).shape
        (1, 1)
    """
    if not (fits := [fit for fit in fits if np.isfinite(fit.loss)]):
        raise InputError("blend needs a fit whose loss is finite")
    weights, level, loss = stacked(folded, [fit.held_out for fit in fits])
    bias = level - caution * _intercept_deviations(folded)
    bias = bias + weights @ [fit.model.bias for fit in fits]
    terms: dict[str, Slopes] = {}
    for key in dict.fromkeys(id(fit.features) for fit in fits):  # a term for each set of features
        own = [(w, fit) for w, fit in zip(weights, fits, strict=True) if id(fit.features) == key]
        head, first = np.float32(sum(w * fit.model.head for w, fit in own)), own[0][1]
        name = f"{first.name} {len(terms)}" if first.name in terms else first.name
        own_bias = np.zeros(len(bias), np.float32) if terms else bias.astype(np.float32)
        terms[name] = Slopes(head, own_bias, first.features, 0, folded.inputs.shape[1])  # type: ignore[arg-type]
    if caution:
        rows = Rows.of_log(folded.log, folded.encoder)
        terms |= niche_terms(Additive(terms), rows, folded.likelihood.level)
    model, notes = Additive(terms, folded.likelihood.reward_scale), _notes(folded, fits, weights)
    loss, stamp = loss / folded.examples.count.sum(), provenance(folded.log, folded.log.schema)
    return Policy(folded.encoder, model, "blend", loss=loss, notes=notes, **stamp)


def stacked(folded: FoldedLog, held_out: list[np.ndarray]) -> tuple[np.ndarray, float, float]:
    """Weights for these scores of the rows, a constant to add, and the held-out loss with those."""
    table, offset = np.column_stack(held_out), 0 if folded.offset is None else folded.offset
    return stack(folded.row_loss, table, float(table.mean()), EVENNESS, offset)


def _intercept_deviations(folded: FoldedLog) -> np.ndarray:
    """[items] the posterior deviation of each intercept."""
    examples, rate = folded.examples, folded.examples.mean_reward
    shown = np.bincount(examples.action, examples.count, examples.n_items)
    curvature = rate * (1 - rate) if folded.likelihood.is_logistic else 1
    return (INTERCEPT_WIDTH**-2 + shown * curvature) ** -0.5


def _notes(folded: FoldedLog, fits: Sequence[PathFit], weights: np.ndarray) -> tuple[str, ...]:
    shares = weights / max(weights.sum(), 1e-12)
    kind = folded.likelihood.name
    notes = [f"chose a blend of {kind} regressions, by their likelihood on {folded.n_folds} folds"]
    for name in dict.fromkeys(fit.name for fit in fits):
        own = [j for j, fit in enumerate(fits) if fit.name == name]
        best = min((fits[j] for j in own), key=lambda fit: fit.loss)
        notes.append(f"{name}: {shares[own].sum():.0%}, best at a prior width of {best.width:.3g}")
    policy_weight = shares @ [fit.policy_weight for fit in fits]
    if any(fit.policy_weight for fit in fits):
        return *notes, f"the policy term has a mean weight of {policy_weight:.2g} a click"
    reason = ", as the log has no propensities" if folded.log.propensity is None else ""
    return *notes, f"no policy term{reason}"
