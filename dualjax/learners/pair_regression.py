"""A Bayesian regression of the reward on a visitor's, an item's and a pair's features."""

from dataclasses import replace

import numpy as np

from dualjax.base.errors import warn_of
from dualjax.data.examples import Examples
from dualjax.data.identities import ids_of, with_user_feature
from dualjax.data.log import Log
from dualjax.data.pair_encoder import PairEncoder, PairSource, catalogue_of, learn_pair_encoder
from dualjax.data.thinning import affordable
from dualjax.fitting.slots import slot_notes, slot_start, without_position
from dualjax.learners.likelihoods import Likelihood, likelihood_of
from dualjax.learners.variational import CROSSES, MAINS, TOWERS, Ascent, Outcomes
from dualjax.models.crossed_towers import CrossedTowers
from dualjax.models.crosses import Crosses
from dualjax.models.pair_posterior import PairPosterior
from dualjax.models.positioned import Positioned
from dualjax.policy import Policy, provenance
from dualjax.serving.scorer import Scorer

TOWER_RANK = 8
SETTLED = 0.005  # a sweep that moves the scores less ends a stage
SWEEP_EVENTS = 600_000  # a stage may sweep over so many, in 4 to 40 sweeps
MIN_USER_VISITS, MAX_VISITORS = 3, 200_000  # for a user's id to be a feature; and of such users


def pair_regression(log: Log, seed: int = 0) -> Policy:
    """Crosses of a visitor's and an item's features, two towers, and a term for each item.

    Every field, every cross of two fields and every factor has a prior whose width the evidence
    chooses, so it needs no folds. With positions, it also learns how often each slot is seen.

    Args:
        log: Any log. Propensities are not read.
        seed: Of the sample, if the log has over a million events.

    Example:
        >>> shop = sim.Shop(n_items=100).simulate("uniform", 500)
        >>> recipe.pair_regression(shop).recommend(shop).shape
        (500, 1)
    """
    given, (log, has_bias) = log, without_position(_with_visitors(affordable(log, seed)))
    encoder, fit = learn_pair_encoder(log), likelihood_of(Examples.of(log))
    slots = slot_start(log) if has_bias else np.zeros(0, np.float32)
    start = Positioned(blank_model(encoder, fit, TOWER_RANK), slots)
    ascent = start_ascent(log, encoder, fit, start)
    ascent.sweep(MAINS)
    ascent.sweep([*MAINS, *CROSSES])
    if ascent.model.model.crossed.any():
        ascent.move_crosses_to_towers()
        settle(ascent, [*MAINS, *TOWERS])
    settle(ascent, [*MAINS, *TOWERS, *CROSSES])
    policy = pair_policy(log, encoder, fit, ascent)
    return replace(policy, **provenance(given, policy.schema))


def blank_model(encoder: PairEncoder, fit: Likelihood, rank: int) -> CrossedTowers:
    """It predicts the mean reward."""
    x, z, p = encoder.widths
    crosses = Crosses.start(x, z, n_pair_features=p, n_numbers=encoder.n_numbers)
    towers = (np.zeros((n, rank), np.float32) for n in (x, z))
    return CrossedTowers(np.float32(fit.level), *crosses[1:], *towers)


def start_ascent(
    log: Log,
    encoder: PairEncoder,
    fit: Likelihood,
    start: Positioned,
    earlier: PairPosterior | None = None,
) -> Ascent:
    """A start without slots has no position bias."""
    pair = None if log.pair is None else log.pair[log.context, log.action] - 1
    inputs = PairSource.of(encoder, log).inputs(
        log.contexts[log.context], log.action[:, None], pair
    )
    reward, count = (log.reward / fit.unit).astype(np.float32), log.count.astype(np.float32)
    outcomes = Outcomes(
        reward, count, log.position if len(start.log_seen) else None, fit.is_logistic
    )
    return Ascent(encoder, inputs, outcomes, start, earlier)


def settle(ascent: Ascent, parts: list[str]) -> None:
    """Every other sweep looks at the idle blocks too."""
    for number in range(np.clip(SWEEP_EVENTS // len(ascent.score), 4, 40)):
        if ascent.sweep(parts, wake=number % 2 == 0) < SETTLED and number:
            return


def pair_policy(log: Log, encoder: PairEncoder, fit: Likelihood, ascent: Ascent) -> Policy:
    (model, slots), unit = ascent.model, np.float32(fit.unit)
    seen = np.exp(slots) if len(slots) else None
    warn_of((of_slots := slot_notes(log, seen))[1:])
    kind = "logistic" if fit.is_logistic else "linear"
    chosen = f"chose a {kind} regression on pairs of a visitor and an item, by its evidence"
    return Policy(
        Scorer(encoder, CrossedTowers._make([*(unit * w for w in model[:-1]), model.right])),
        log.items,
        log.schema,
        "pair_regression",
        loss=ascent.loss() / log.count.sum(),
        notes=(chosen, *_notes(ascent), *of_slots),
        posterior=ascent.posterior(0 if fit.is_logistic else fit.unit),
        item_features=catalogue_of(log).items.values,
        position_bias=seen,
    )


def _with_visitors(log: Log) -> Log:
    """The ids of users who return are one more category."""
    name, is_found = log.user_column, log.user_ids is not None and not len(log.user_ids)
    if log.user is None or is_found or log.schema.kind != "table" or name in log.schema.categorical:
        return log
    is_first = slice(None) if log.page is None else np.unique(log.page, return_index=True)[1]
    visits = np.bincount(log.user[is_first])
    active = np.argsort(-visits, kind="stable")[:MAX_VISITORS]
    if not len(users := np.sort(active[visits[active] >= MIN_USER_VISITS])):
        return log
    return with_user_feature(log, name, ids_of(log, users))


def _notes(ascent: Ascent) -> list[str]:
    groups, gain, notes = ascent.groups, ascent.gain, []
    for title, parts in (("effects", ("item", "pair")), ("crosses", CROSSES)):
        used = np.flatnonzero(np.isin(groups.part, parts) & (gain > 3))
        names = [groups.names[j] for j in used[np.argsort(-gain[used])]]
        more = f"; and {len(names) - 5} more" * (len(names) > 5)
        notes.append(f"{title}: {'; '.join(names[:5]) or 'none that are clear'}{more}")
    used = np.flatnonzero((groups.part == "left") & (gain > 3))
    factors = {groups.names[j].rpartition(" x ")[2] for j in used}
    return [*notes, f"factors in the towers: {len(factors)}"]
