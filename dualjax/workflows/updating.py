"""From a policy and a new log to the next policy."""

from dataclasses import replace
from typing import Any

import numpy as np

from dualjax.base.errors import InputError, check_fraction, warn_of
from dualjax.checks.examination import examine
from dualjax.checks.overlap import overlap_with
from dualjax.data.sketch import event_hashes, extended
from dualjax.data.thinning import affordable
from dualjax.io import LogSource, read_log
from dualjax.learners.item_update import update_items
from dualjax.learners.pair_update import update_pairs
from dualjax.models.pair_posterior import PairPosterior
from dualjax.models.posterior import Posterior
from dualjax.policy import Policy, updated

_UPDATE_NOTE = "updates: "


@updated.register
def _(
    posterior: Posterior | PairPosterior,
    policy: Policy,
    source: LogSource,
    forget: float,
    **tables: Any,
) -> Policy:
    check_fraction("forget", forget)
    log = examine(
        read_log(source, like=policy, condense=True, **tables), for_verdict=False
    ).for_fitting()
    if not posterior.unit and not 0 <= log.reward.min() <= log.reward.max() <= 1:
        raise InputError(
            "the policy was learnt from rewards of 0 to 1, and the log has others; fit anew"
        )
    if (overlap := overlap_with(log, policy.seen, policy.schema, policy.trained_on)) is not None:
        share = f"{overlap.shared.sum():,} of the log's {len(log):,} events"
        said = f"{share} were learnt from before, and are left out"
        doubt = "; more may have been, which the policy no longer remembers one by one"
        warn_of([said + doubt * (not overlap.is_complete)], depth=3)
        if overlap.shared.all():
            return policy
        log = log.select(~overlap.shared)
    update = update_pairs if isinstance(posterior, PairPosterior) else update_items
    new = update(policy, affordable(log, 0), 1 - float(forget))
    seen = extended(policy.seen, event_hashes(log, new.schema))
    notes = [note for note in new.notes if not note.startswith(_UPDATE_NOTE)]
    notes.append(
        f"{_UPDATE_NOTE}{seen.n_logs - 1:,}, the last with {np.sum(log.count):,.0f} events"
    )
    return replace(new, seen=seen, trained_on=log.fingerprint, notes=tuple(notes))
