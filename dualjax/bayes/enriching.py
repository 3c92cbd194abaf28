"""A log as it is learnt from: without wild values, and with what its time and histories imply."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from dualjax.base.errors import warn_of
from dualjax.data import times
from dualjax.data.catalogue import FeatureTable
from dualjax.data.encoder import catalogue_of
from dualjax.data.implied import CALENDAR, with_implied
from dualjax.data.log import Log
from dualjax.data.ranges import learn_ranges, tamed
from dualjax.data.schema import BAGS, IMPLIED
from dualjax.data.splitting import without_features
from dualjax.data.subsampling import subsample
from dualjax.serving.assortment import Assortment
from dualjax.serving.completion import contexts_of
from dualjax.solve.diagonal_blocks import best_variances

MIN_LOG_EVIDENCE = 4.0


def enriched(log: Log) -> Log:
    """A model of pairs prunes an idle field by itself. Those of items' ids have one prior for all
    fields, so for them a set, a text or a time must first show that it predicts something."""
    if log.schema.kind != "table" or log.schema.named(*IMPLIED) or log.declared.enriched:
        return log
    log = _tamed(replace(log, declared=replace(log.declared, enriched=True)))
    if log.catalogue is not None:
        return _with_implied(log, ())
    if log.time is None and not log.schema.forms:
        return log
    sample = _with_implied(subsample(log, 0), ())
    unasked = {*log.declared.guessed, *CALENDAR}.intersection(sample.schema.named(*BAGS, "time"))
    return _with_implied(log, tuple(name for name in unasked if not _predicts(sample, name)))


def _tamed(log: Log) -> Log:
    """One value such as -999 would set its column's scale."""

    def own(table: FeatureTable) -> FeatureTable:
        values, notes = tamed(table, learn_ranges(table))
        warn_of(note.replace(" was ", " is ").replace(" in training", "") for note in notes)
        return table._replace(values=values)

    log = replace(log, contexts=own(FeatureTable(log.contexts, log.schema)).values)
    if (catalogue := log.catalogue) is None:
        return log
    if (changes := catalogue.changes) is not None:
        changes = changes._replace(features=own(changes.features))
    items, pairs = own(catalogue.items), own(catalogue.pairs)
    return replace(log, catalogue=catalogue._replace(items=items, pairs=pairs, changes=changes))


def _with_implied(log: Log, idle: tuple[str, ...]) -> Log:
    catalogue, clock = catalogue_of(log), None
    if log.time is not None and log.time.dtype.kind in "Mfiu":
        is_used = catalogue.changes is not None or times.is_calendar(times.as_seconds(log.time))
        clock = log.declared.time_column if is_used else None
    log = without_features(log, idle)
    schema = with_implied(log.schema, log.catalogue and catalogue.items.schema, clock).without(idle)
    if not schema.named(*IMPLIED):
        return log
    items = Assortment(log.items, catalogue.items.values, changes=catalogue.changes)
    contexts = contexts_of(log, (schema, catalogue.items.schema), items)
    return replace(log, contexts=contexts, schema=schema)


def _predicts(log: Log, field: str) -> bool:
    """By the evidence for an effect of each of its levels on each item."""
    first, n_levels = log.schema.starts[field], len(log.schema.categorical[field])
    x = sparse.coo_array(log.contexts[:, first : first + n_levels][log.context])
    n_shown = np.bincount(log.action, log.count).clip(1e-9)
    mean = np.bincount(log.action, log.reward * log.count) / n_shown
    residual = log.reward - mean[log.action]
    if not (x.nnz and (noise := np.average(residual**2, weights=log.count))):
        return False
    keys = x.col.astype(np.int64) * log.n_items + log.action[x.row]
    cell = np.unique(keys, return_inverse=True)[1]
    weighted = x.data * log.count[x.row]
    information = np.bincount(cell, weighted * residual[x.row]) / noise**0.5
    totals = np.bincount(cell, weighted * x.data), information, log.count.sum()
    return bool(best_variances(0 * cell[: len(information)], *totals, MIN_LOG_EVIDENCE)[0])
