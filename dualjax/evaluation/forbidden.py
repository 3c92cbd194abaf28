"""Where a target needs what the logger's rules never allowed.

A log does not state those rules, but it shows them: a slot that was certain, a history whose items
never came again, or no page with more than so many of a kind. The weights' mean also falls short
there, but too little to notice if a rule touches few pages.
"""

import numpy as np
from scipy import sparse

from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import catalogue_of
from dualjax.data.implied import over_items
from dualjax.data.log import Log
from dualjax.data.names import lookup
from dualjax.data.pages import page_events
from dualjax.evaluation.lists import is_uniform, open_counts, ratio_kind
from dualjax.evaluation.targets import Target
from dualjax.serving.alignment import as_ids
from dualjax.serving.rule_columns import coded, facts_in_log

FIRST_LOOK = 10_000  # events, among which a logger without the rule has mostly shown a repeat


def never_repeated(log: Log) -> HostMatrix | None:
    """[contexts, items] those in a history, if the log never shows an item that is in it."""
    schema, found = log.schema, []
    lists = [(schema.starts[n], schema.categorical[n]) for n in schema.named("history")]
    for first, names in [(0, schema.numeric)] if schema.kind == "views" else lists:
        level = lookup(names, as_ids(log.items))[log.action]
        known = np.flatnonzero(level >= 0)
        looks = (known[:FIRST_LOOK], known) if len(known) else ()
        if not any(log.contexts[log.context[e], first + level[e]].any() for e in looks):
            found.append(over_items(log.contexts[:, first : first + len(names)], names, log.items))
    return sparse.csr_array(sum(found) != 0) if found and not is_uniform(log) else None


def with_forbidden(log: Log, target: Target, mass: np.ndarray) -> np.ndarray:
    """[events] a target's unsupported `mass`, with what pins and caps add to it."""
    if log.propensity is None or log.logging is not None or is_uniform(log):
        return mass
    if (kind := ratio_kind(log)) == "marginal":
        return np.maximum(mass, (log.propensity == 1) * (1 - target.probability))
    assert target.served is not None
    served, (table, row) = target.served, page_events(log)
    # The last item that is left is certain too, but on other pages it is drawn for that slot.
    placing = log.action.astype(np.int64) * table.shape[1] + log.position
    is_pinned = ~np.isin(placing, placing[log.propensity < 1])
    is_pinned &= open_counts(log) - log.position > 1
    agrees = served.anywhere(log)[np.arange(len(log)), log.position]
    lost = np.where(table < 0, 0, np.maximum(mass, is_pinned * (1 - agrees))[table])
    shown, wanted = np.where(table < 0, -1, log.action[table]), served.items[table[:, 0]]
    facts = facts_in_log(log, catalogue_of(log).items.schema.categorical) | dict(target.facts)
    for column in facts.values():
        kinds = coded(column, log.items)[0]
        is_over = _of_its_kind(kinds, wanted) > max(1, _of_its_kind(kinds, shown).max())
        lost = np.maximum(lost, is_over[:, : lost.shape[1]] * (1 - served.epsilon))
    # A slot is weighed with all those above it, or with the whole page.
    return np.maximum.accumulate(lost, axis=1)[row, -1 if kind == "list" else log.position]


def _of_its_kind(kinds: np.ndarray, lists: np.ndarray) -> np.ndarray:
    """[pages, slots] how many items down to each share its commonest kind."""
    own = np.where(lists[..., None] < 0, -1, kinds[np.maximum(lists, 0)])
    counts = np.zeros(own.shape, np.int32)
    for slot, place in np.ndindex(own.shape[1:]):
        kind = own[:, slot, place, None, None]
        counts[:, slot, place] = ((own[:, : slot + 1] == kind) & (kind >= 0)).sum(axis=(1, 2))
    return counts.max(axis=2)
