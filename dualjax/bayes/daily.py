"""All that `Policy.update` does with a log, in order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from dualjax.base.errors import warn_of
from dualjax.base.options import OPTION_NAMES
from dualjax.bayes import update
from dualjax.bayes.guards import LEVEL, check_gap, with_checked_columns
from dualjax.bayes.notes import pair_notes
from dualjax.bayes.own_loss import by_loss
from dualjax.bayes.stages import update_stages
from dualjax.checks.examination import examine
from dualjax.checks.overlap import overlap_with
from dualjax.data.crowds import common_levels
from dualjax.data.encoder import Encoder
from dualjax.data.hours import with_hours
from dualjax.data.log import Log
from dualjax.data.sketch import event_hashes, extended
from dualjax.data.slots import slot_notes
from dualjax.losses.compose import LossFunction, as_loss
from dualjax.losses.shrinkage import PENALTIES
from dualjax.solve.learnt import Learnt
from dualjax.solve.posterior import Posterior
from dualjax.solve.staged_posterior import Stages

Own = TypeVar("Own", bound=Learnt)


def unseen(policy: Learnt, log: Log, accept: Sequence[str]) -> Log | None:
    """The usable events that it has not learnt from; None if there are none."""
    audit = examine(log, for_verdict=False)
    log = audit.for_fitting()
    warn_of(str(f) for f in audit.findings if f.check == "late outcomes")
    check_gap(policy.training_hashes, log, accept)
    overlap = overlap_with(log, policy.training_hashes, policy.schema, policy.trained_on)
    return update.without_overlap(log, overlap)


def updated(
    policy: Own, log: Log, kept: float, loss: LossFunction | None, accept: Sequence[str]
) -> Own:
    policy = replace(policy, encoder=with_checked_columns(policy.encoder, log, accept))
    encoder, new, sample = _learnt(policy, log, kept, loss, accept)
    if log.parts is not None:
        log.parts.forget_passes()
    first = new.parts[0] if isinstance(new, Stages) else new
    seen = extended(policy.training_hashes, event_hashes(log, encoder.schema))
    seen = with_hours(seen, policy.training_hashes, log, encoder.schema)
    # Without ids, one busy visitor could be a large share of a short log.
    if seen.common is not None and (log.user is not None or len(log) >= 1000):
        seen = seen._replace(common=seen.common | common_levels(log))
    of_slots = slot_notes(sample, new.position_bias)
    warn_of(of_slots[1:])
    last = f"updates: {seen.n_logs - 1:,}, the last with {np.sum(log.count):,.0f} events"
    notes = [*policy.notes, *pair_notes(encoder, first), *of_slots[:1]]
    latest = {note.partition(":")[0]: note for note in notes if not note.startswith("updates: ")}
    return replace(
        policy,
        encoder=encoder,
        params=new.model,
        posterior=new,
        position_bias=new.position_bias,
        training_hashes=seen,
        reward=log.declared.reward or policy.reward,
        trained_on=log.fingerprint,
        notes=(*latest.values(), last),
    )


def _learnt(
    policy: Learnt, log: Log, kept: float, loss: LossFunction | None, accept: Sequence[str]
) -> tuple[Encoder, Posterior | Stages, Log]:
    """Also a sample of the log, in the new encoder's columns."""
    if isinstance(policy.posterior, Stages) and loss is None:
        return update_stages(policy.encoder, policy.posterior, log, kept, accept)
    old = policy.plain_posterior or update.stand_in(policy, log, accept)
    encoder, old, sample = update.extend(policy.encoder, old, log)
    new = update.update(encoder, old, sample, kept, accept if policy.plain_posterior else [LEVEL])
    if loss is not None:
        recorded = policy.hparams if as_loss(loss).name == policy.method else {}
        # The posterior takes the place of the penalties.
        own = {n: v for n, v in recorded.items() if n not in (*OPTION_NAMES, *PENALTIES)}
        new = by_loss(encoder, old.times(kept), new, sample, loss, own)
    return encoder, new, sample
