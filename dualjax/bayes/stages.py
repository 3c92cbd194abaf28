"""Each stage on the way to a reward is learnt from the events that got that far.

Clicks are plentiful and purchases rare. So most of what ranks the items is learnt from the clicks,
and one large order is no longer taken for many.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from dualjax.base.errors import InputError
from dualjax.bayes import update
from dualjax.bayes.growth import grown
from dualjax.data.columns import column_values
from dualjax.data.encoder import Encoder
from dualjax.data.log import Log
from dualjax.solve.staged_posterior import ANY, SIZE, Stages


def with_targets(log: Log, names: tuple[str, ...]) -> Log:
    """With the first stage's target as its reward, and all of them as its outcomes.

    An event that got to a stage has passed those before it.
    """
    targets, passed = {SIZE: np.log(log.reward.clip(1e-30))}, log.reward > 0
    for name in reversed(names[: names.index(ANY) + 1]):
        if name in log.outcomes:
            passed = passed | (log.outcomes[name] > 0)
        elif name in log.schema.numeric:
            passed = passed | (np.nan_to_num(column_values(log, name)) != 0)
        elif name != ANY:
            raise InputError(f"the policy also learns from the outcome {name!r}; the log has none")
        targets[name] = passed.astype(float)
    parts = log.parts and log.parts.then(partial(with_targets, names=names))
    return replace(log, reward=targets[names[0]], outcomes=targets, parts=parts)


def stage_logs(log: Log, names: tuple[str, ...]) -> Iterator[Log | None]:
    """Of what `with_targets` gave. None for a stage that no event got to."""
    yield log
    for before, name in pairwise(names):
        rows = (log.outcomes[before] > 0) & (log.count > 0)
        yield replace(log, reward=log.outcomes[name]).select(rows) if rows.any() else None


def update_stages(
    encoder: Encoder, old: Stages, log: Log, kept: float, accept: Collection[str]
) -> tuple[Encoder, Stages, Log]:
    """Also a sample of the log, in the new encoder's columns."""
    encoder, first, sample = update.extend(encoder, old.parts[0], with_targets(log, old.names))
    parts = first, *(grown(part, encoder) for part in old.parts[1:])
    new = (
        part.times(kept) if own is None else update.update(encoder, part, own, kept, accept)
        for part, own in zip(parts, stage_logs(sample, old.names), strict=True)
    )
    return encoder, replace(old, parts=tuple(new)), sample
