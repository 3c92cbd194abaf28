"""From logs to the arrays that losses read."""

from collections.abc import Sequence

import jax

from dualjax.base.errors import InputError
from dualjax.bayes.reward_model import with_predictions
from dualjax.data.arrays import gap_columns
from dualjax.data.examples import Examples
from dualjax.data.pages import in_top_slot
from dualjax.io import LogSource, read_log
from dualjax.packing.batch import Batch
from dualjax.packing.padding import longest, pad_alike, stack, to_batches
from dualjax.policy import Policy
from dualjax.serving.requests import aligned_log


def pack(
    log: LogSource | Sequence[LogSource],
    *,
    merge: bool = True,
    pad: bool = True,
    reward_model: bool = False,
    like: Policy | None = None,
) -> Batch:
    """Converts a log, once, into the `batch` of `loss(params, batch, hparams)`.

    Args:
        log: A `Log` or anything that `read_log` reads. A list of them gives one batch with a
            leading axis to `vmap` over. They may differ in size; and with `like`, in levels too.
        merge: Makes one row of equal events, which saves arithmetic and changes no loss.
        pad: Pads to one of a few sizes, so that similar logs share a compiled program. It changes
            no loss either.
        reward_model: Adds the cross-fitted predictions that `losses.doubly_robust` reads.
        like: A policy whose columns, items and scaling to use, so that its `params` suit the
            batch. Without one, contexts stay as they are. A model of pairs needs one.

    Returns:
        A pytree of arrays on the default device.

    Example:
        >>> both = dualjax.pack([log, log.select(slice(1000))])
        >>> jax.vmap(losses.likelihood, (None, 0))(params, both).shape
        (2,)
    """
    several = isinstance(log, list | tuple)
    if several and not log:
        raise InputError("pack needs at least one log")
    logs = log if isinstance(log, list | tuple) else [log]
    examples = [_examples(each, reward_model, like) for each in logs]
    batches = to_batches(examples, merge=merge)
    batches = pad_alike(batches, None if pad else longest(batches))
    return jax.device_put(stack(batches) if several else batches[0])


def _examples(source: LogSource, reward_model: bool, like: Policy | None) -> Examples:
    log = read_log(source)
    log = log if log.page is None else in_top_slot(log)  # a list has one context
    if like is not None:
        log = aligned_log(log, like.encoder)
        like.encoder.visitor.check(log.contexts)
    elif len(gap_columns(log.contexts)):
        raise InputError("the log's features have gaps; pack it like= a policy, which fills them")
    examples = (Examples.of(log) if like is None else Examples.encoded(log, like.encoder)).as_lists(
        log
    )
    return with_predictions(examples, log) if reward_model else examples
