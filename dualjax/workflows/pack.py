"""From logs to the arrays that losses read."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from scipy import special

from dualjax.base.devices import put, team_size
from dualjax.base.errors import InputError
from dualjax.bayes.reward_model import with_predictions
from dualjax.data.arrays import gap_columns
from dualjax.data.catalogue import candidate_table, places_of
from dualjax.data.examples import Examples, Predicted
from dualjax.data.identities import one_user_per_context
from dualjax.data.log import Log
from dualjax.data.names import lookup
from dualjax.data.pages import in_top_slot
from dualjax.io import LogSource, read_log
from dualjax.packing import sections
from dualjax.packing.batch import Batch
from dualjax.packing.padding import longest, pad_alike, stack, to_batches
from dualjax.policy import Policy
from dualjax.serving.alignment import as_ids
from dualjax.serving.blocks import SCORES_PER_BLOCK
from dualjax.serving.requests import aligned_log, requests_of


def pack(
    log: LogSource | Sequence[LogSource],
    *,
    merge: bool = True,
    pad: bool = True,
    reward_model: bool | Policy = False,
    like: Policy | None = None,
    devices: int | None = None,
) -> Batch:
    """Converts a log, once, into the `batch` of `loss(params, batch, hparams)`.

    Args:
        log: A `Log` or anything that `read_log` reads. A list of them gives one batch with a
            leading axis to `vmap` over. They may differ in size; and with `like`, in levels too.
        merge: Makes one row of equal events, which saves arithmetic and changes no loss.
        pad: Pads to one of a few sizes, so that similar logs share a compiled program. It changes
            no loss either.
        reward_model: Adds the predictions that `losses.doubly_robust` reads: cross-fitted ones if
            True, or those of a policy whose scores are rewards or their logits. Fit that on
            another log. An item that it does not know is predicted to earn the mean reward.
        like: A policy whose columns, items and scaling to use, so that its `params` suit the
            batch. Without one, contexts stay as they are. A model of pairs needs one.
        devices: How many local devices share the rows, which changes their order and no loss. By
            default one, or several accelerators for a large merged log: see docs/devices.md.

    Returns:
        A pytree of arrays on the default device, or split among those devices.

    Example:
        >>> both = dualjax.pack([log, log.select(slice(1000))])
        >>> jax.vmap(losses.likelihood, (None, 0))(params, both).shape
        (2,)
    """
    several = isinstance(log, list | tuple)
    if several and not log:
        raise InputError("pack needs at least one log")
    if not isinstance(reward_model, bool | np.bool_ | Policy):
        raise InputError(f"reward_model is True, False or a Policy, not {reward_model!r:.60}")
    logs = log if isinstance(log, list | tuple) else [log]
    examples = [_examples(each, reward_model, like) for each in logs]
    # Unmerged rows keep their order, unless the caller asks to split them.
    team = team_size(devices, max(e.n_contexts * e.n_columns for e in examples) if merge else 0)
    batches = to_batches(examples, merge=merge, n_sections=team)
    batches = sections.joined(pad_alike(batches, None if pad else longest(batches)), team)
    batch = stack(batches) if several else batches[0]
    if team == 1:
        return jax.device_put(batch)
    return put(batch, jax.local_devices()[:team], sections.specs(batch))


def _examples(source: LogSource, reward_model: bool | Policy, like: Policy | None) -> Examples:
    given = read_log(source)
    if isinstance(reward_model, Policy) and reward_model.schema.user:
        given = one_user_per_context(given)
    log = given = given if given.page is None else in_top_slot(given)  # a list has one context
    if like is not None:
        log = aligned_log(log, like.encoder)
        like.encoder.visitor.check(log.contexts)
    elif len(gap_columns(log.contexts)):
        raise InputError("the log's features have gaps; pack it like= a policy, which fills them")
    examples = Examples.of(log) if like is None else Examples.encoded(log, like.encoder)
    examples = examples.as_lists(log)
    if isinstance(reward_model, Policy):
        return _predicted_by(reward_model, examples, given, log.items)
    return with_predictions(examples, log) if reward_model else examples


def _predicted_by(policy: Policy, examples: Examples, log: Log, items: np.ndarray) -> Examples:
    """The log has the examples' events, in its own columns. `items` are the examples' ids."""
    kept, first, context = np.unique(examples.context, return_index=True, return_inverse=True)
    examples, requests = examples.contexts(kept, context), requests_of(log, policy.encoder)
    allowed, known = examples.allowed if examples.by_candidates else None, requests.assortment.items
    item = candidate_table(allowed, None, (len(kept), len(items)))[0]
    place, score = lookup(as_ids(known), as_ids(items)), np.empty(item.shape, np.float32)
    if place.max() < 0:
        raise InputError("the reward_model knows none of the log's items")
    for rows in np.array_split(
        np.arange(len(kept)), 1 + len(kept) * len(known) // SCORES_PER_BLOCK
    ):
        blocks = policy.engine.of_many(requests.select(log.context[first[rows]])).scores()
        table = np.concatenate([block.whole(len(known)) for block in blocks])
        score[rows] = np.take_along_axis(table, place[item[rows]], axis=1)
    is_known = np.isfinite(score) & (place[item] >= 0)
    if policy.posterior is not None:
        is_logit = policy.posterior.likelihood.is_logistic
    else:  # it does not say which its scores are, so the reading that is closer to the log wins
        shown = context, places_of(item, context, examples.action)
        z, reward = score[shown][is_known[shown]], log.reward[is_known[shown]]
        is_logit = np.sum((special.expit(z) - reward) ** 2) <= np.sum((z - reward) ** 2)
    table = np.where(is_known, special.expit(score) if is_logit else score, log.mean_reward)
    return replace(examples, predicted=Predicted(table.astype(np.float32), None, np.False_))
