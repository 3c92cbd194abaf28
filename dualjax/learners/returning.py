"""What the ids of returning users add to a policy."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from dualjax.data.examples import Examples
from dualjax.data.identities import ids_of, with_user_feature
from dualjax.data.log import Log
from dualjax.learners.blending import stack
from dualjax.learners.likelihoods import likelihood_of
from dualjax.learners.paths import walk
from dualjax.learners.posing import Posed, merge_rows
from dualjax.learners.priors import N_FACTORS
from dualjax.models import LowRank
from dualjax.models.blend import Blend
from dualjax.policy import Policy
from dualjax.serving.blocks import SCORES_PER_BLOCK
from dualjax.serving.scorer import Scorer

MIN_EVENTS, MIN_RETURNING = 8, 5  # of a user who gets factors; and of such users
MAX_USER_WEIGHTS = 10_000_000  # users x items; past that, only the most active users get factors
PILOT_EVENTS = 200_000
ID_FOLDS = 5
ID_WIDTHS = tuple(0.25 * 2.0 ** (k / 2) for k in range(12))  # finely, as the best one is sharp
MIN_ID_GAIN = 5.0  # in held-out log-likelihood


def with_users(policy: Policy, log: Log, seed: int = 0) -> Policy:
    """Adds factors for the ids of returning users, if those predict their held-out events.

    A user needs 8 events to get factors. Anyone else, and any request without an id, is served as
    before. A request gives the id in the log's own user column, or is a `Log` with users.

    Args:
        policy: Learnt from this log, with scores that are logits, or else rewards.
        log: With a user column.
        seed: Of the folds.

    Example:
        >>> recipe.with_users(policy, log) is policy  # view counts already say who the user is
        True
    """
    name = log.user_column
    if log.user is None or log.schema.kind == "views" or name in log.schema.categorical:
        return policy
    if log.user_ids is not None and not len(log.user_ids):  # visitors whom the audit found
        return policy
    n_events = np.bincount(log.user)
    active = np.argsort(-n_events, kind="stable")[: MAX_USER_WEIGHTS // log.n_items]
    if len(users := np.sort(active[n_events[active] >= MIN_EVENTS])) < MIN_RETURNING:
        return policy
    # In a large log, a sample of the users first shows whether the rest are worth the time.
    stride = max(1, n_events[users].sum() // PILOT_EVENTS)
    for some in [users[::stride]] * bool(stride > 1) + [users]:
        posed = _pose(policy, log.select(np.isin(log.user, some)), some, seed)
        members = walk(posed, "ids", prior="low_rank", widths=ID_WIDTHS)
        members += walk(posed, "ids", prior="very_low_rank", widths=ID_WIDTHS)
        weights, level, loss = stack(posed, members)
        flat = [replace(members[0], held_out=np.zeros(len(posed.examples)))]
        if not (gain := stack(posed, flat)[2] - loss) > MIN_ID_GAIN:
            note = f"the ids in {name!r} predict nothing more"
            return replace(policy, notes=(*policy.notes, note))
    tables = (w * (m.model.head + m.model.bias) for w, m in zip(weights, members, strict=True))
    table = np.asarray(sum(tables, level))
    axes = np.linalg.svd(table[:: 1 + len(table) // 5000], full_matrices=False)[2][: 2 * N_FACTORS]
    factors = (np.float32(posed.fit.unit * table @ axes.T), np.float32(axes))
    zeros = np.zeros(log.n_items, np.float32)
    model = Blend((policy.scorer.params,), (None,), zeros, LowRank(*factors, np.float32(0)))  # type: ignore[arg-type]
    note = f"{len(users):,} ids in {name!r} have factors: held-out log-likelihood +{gain:,.0f}"
    return replace(
        policy,
        scorer=Scorer(replace(policy.encoder, n_ids=len(users)), model),
        schema=with_user_feature(log.select([0]), name, ids_of(log, users)).schema,
        notes=(*policy.notes, note),
    )


def _pose(policy: Policy, log: Log, users: np.ndarray, seed: int) -> Posed:
    """Folds go by event, as an id's factors can be tested only on that user's other events."""
    assert log.user is not None
    fit = likelihood_of(events := Examples.of(log))
    fold = np.random.default_rng(seed).permutation(len(log)) % ID_FOLDS
    merged, first = merge_rows(
        replace(events, reward=log.reward / fit.unit, propensity=None),
        log.user.astype(np.int64) * ID_FOLDS + fold,
    )
    offset = np.empty(len(merged), np.float32)
    for rows in np.array_split(
        np.arange(len(merged)), 1 + len(merged) * log.n_items // SCORES_PER_BLOCK
    ):
        table = np.asarray(policy.scorer(log.contexts[merged.context[rows]]))
        offset[rows] = table[np.arange(len(rows)), merged.action[rows]] / fit.unit
    who = sparse.eye_array(len(users), dtype=np.float32, format="csr")
    context = np.searchsorted(users, merged.user)  # type: ignore[arg-type]
    examples = Examples(who, log.n_items, context, merged.action, merged.reward, merged.count)
    return Posed(log, policy.encoder, examples, fit, fold[first], ID_FOLDS, offset)
