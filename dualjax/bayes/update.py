"""From a posterior and a new log to the next posterior."""

import warnings
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from scipy import sparse

from dualjax.base.errors import DualjaxWarning, InputError, warn_of
from dualjax.bayes.every_event import of_every_event
from dualjax.bayes.extension import extended, with_all_names
from dualjax.bayes.growth import grown
from dualjax.bayes.guards import LEVEL, check_level, levelled
from dualjax.bayes.laplace import TABLE, laplace
from dualjax.bayes.niches import revised
from dualjax.bayes.shaping import with_new_things
from dualjax.checks.overlap import Overlap
from dualjax.data.encoder import Encoder
from dualjax.data.log import Log
from dualjax.data.names import lookup
from dualjax.data.pages import n_slots
from dualjax.data.subsampling import as_start, at_its_worth, is_sample
from dualjax.models.terms import Slopes
from dualjax.serving.alignment import as_ids
from dualjax.serving.requests import aligned_log
from dualjax.solve.block_newton import BlockNewton
from dualjax.solve.learnt import Learnt
from dualjax.solve.posterior import Gaussian, ItemGaussian, Posterior
from dualjax.solve.rows import Rows

MAX_TABLE = 2_000_000  # inputs x items
DENSE_STEPS = 6  # each of which inverts a matrix for every item


def extend(encoder: Encoder, old: Posterior, log: Log) -> tuple[Encoder, Posterior, Log]:
    """With room for what is new in the log, and a sample of that log in the new columns."""
    if old.likelihood.is_logistic and not 0 <= log.reward.min() <= log.reward.max() <= 1:
        raise InputError(
            "the policy was learnt from rewards of 0 to 1, and the log has others; fit anew"
        )
    old = _with_table(old, encoder, log)
    n_rows = len(old.model.terms[TABLE].weights) if TABLE in old.gaussians else 0
    log = as_start(log, 0)
    parts = log.parts
    encoder, log = extended(encoder, log, room=MAX_TABLE // len(encoder.items) - n_rows)
    if parts is not None:
        encoder = with_all_names(encoder, parts)
        log = replace(aligned_log(log, encoder), parts=parts)
    return encoder, grown(old, encoder, n_slots(log)), log


def update(
    encoder: Encoder, old: Posterior, log: Log, kept: float, accept: Collection[str] = ()
) -> Posterior:
    """Of what `extend` gave. `kept` is the share of the earlier logs' weight that remains."""
    rows = Rows.of_log(log, encoder)
    old = levelled(encoder, revised(old, rows), log, rows, accept)
    start = rows if log.origin is None else rows._replace(count=at_its_worth(log).count)
    solver = BlockNewton(old, start, kept)
    before = solver.posterior.gaussians.get("item")
    if TABLE in old.gaussians:  # it has many weights, and should fit only what the others miss
        solver.settle(set(old.gaussians) - {TABLE}, most=2)
    solver.settle(most=DENSE_STEPS if TABLE in old.gaussians else None)
    found = with_new_things(old.times(kept), solver.posterior, encoder, log, start)
    if log.parts is not None:
        found = of_every_event(encoder, found, rows, log.parts, earlier=old.times(kept)).posterior
    if before is not None and "fixed" in old.model.terms:
        # A fixed term's own doubt is not known, so the items' stays even where they need no change.
        after = found.gaussians["item"]
        variance = np.maximum(after.prior_variance, before.prior_variance)
        found = found.with_gaussians({"item": replace(after, prior_variance=variance)})
    return replace(found, model=replace(found.model, scale=found.likelihood.reward_scale))


def stand_in(policy: Learnt, log: Log, accept: Collection[str]) -> Posterior:
    """For a policy that has no posterior: as if all that it learnt from was like this log."""
    encoder, fit = policy.encoder, policy.likelihood
    n_events = policy.n_events if policy.training_hashes else len(log)
    if fit is None and not log.reward.any():
        raise InputError(
            "this policy's file does not say what its rewards were, so its first update needs a "
            "log with some reward other than 0"
        )
    if fit is not None and LEVEL not in accept:  # all that it knows is its own log's mean
        mean = float(fit.reward(fit.level))
        n_known = n_events * (mean if fit.is_logistic else fit.level**2)
        check_level(log, np.full(len(log), mean), fit, n_known, may_rise=True)
    is_known = encoder.reads_items | (lookup(as_ids(encoder.items), as_ids(log.items)) >= 0)
    if not (rows := is_known[log.action]).any():
        raise InputError("the log shows none of the policy's items; fit anew")
    with warnings.catch_warnings(action="ignore", category=DualjaxWarning):  # of what is new in it
        known = log.select(rows)
        return laplace(encoder, policy.params, policy.position_bias, known, 256, n_events, fit)


def without_overlap(log: Log, overlap: Overlap | None) -> Log | None:
    """None if no event is new."""
    if overlap is None:
        return log
    share = f"{overlap.shared.sum():,} of the log's {len(log):,} events"
    said = f"{share} were learnt from before, and are left out"
    if not overlap.is_complete:
        said += "; more may have been, which the policy no longer remembers one by one"
    # Where events wait for their outcomes, yesterday's files are meant to come again.
    if log.declared.held_from is None or overlap.shared.all() or not overlap.is_complete:
        warn_of([said])
    if is_sample(log) and not overlap.shared.all():
        said = "the log's new events are learnt from its sample alone; leave out the old files"
        warn_of([said])
    return None if overlap.shared.all() else log.select(~overlap.shared)


def _with_table(old: Posterior, encoder: Encoder, log: Log) -> Posterior:
    """Beside slopes on a few features: a weight for each item and each word, id or later input."""
    dense = [g for g in old.gaussians.values() if isinstance(g, ItemGaussian)]
    if not dense or TABLE in old.gaussians:
        return old
    (n_inputs, n_items, _), tail = encoder.widths, encoder.visitor.tail
    n_ids = 0 if tail is None else len(tail.columns)
    is_wide = encoder.schema.kind != "views" and sparse.issparse(log.contexts)
    is_wide = is_wide and n_inputs - n_ids >= len(dense[0].group)
    wished = (n_inputs, n_ids) if is_wide else (n_ids,)
    size = next((n for n in wished if 0 < n * n_items <= MAX_TABLE), 0)
    blank = Gaussian.blank((size, n_items))
    table = Slopes(0 * blank.hessian, np.zeros(n_items, np.float32), first=n_inputs - size)
    return old.with_terms(**{TABLE: table}).with_gaussians({TABLE: blank})
