"""Groups of items, and the weights that MIPS and OffCEM give to events by them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from dualjax.base.errors import InputError
from dualjax.checks.propensities import depends_on_item_alone
from dualjax.data.arrays import gaps_apart
from dualjax.data.encoder import catalogue_of
from dualjax.data.log import Log
from dualjax.data.names import lookup
from dualjax.evaluation.parts import named_column
from dualjax.evaluation.targets import Target, event_blocks
from dualjax.fitting.propensity import with_estimated_propensity
from dualjax.serving.alignment import as_ids

Groups: TypeAlias = str | Mapping[Any, Any] | pd.Series | ArrayLike


def item_groups(log: Log, groups: Groups) -> np.ndarray:
    """[items] codes from 0. An item of unknown group has one of its own."""
    items = catalogue_of(log).items
    if isinstance(groups, str) and groups in items.schema.categorical:
        if groups in items.schema.forms:
            raise InputError(f"groups={groups!r}: an item has several of these, and needs one")
        is_level = [name == groups for name, _ in items.schema.columns]
        labels = pd.Series(items.values[:, np.flatnonzero(is_level)] @ np.arange(sum(is_level)))
    elif isinstance(groups, str):
        shown = pd.Series(named_column(log, groups, "groups")[1]).groupby(log.action)
        if (mixed := shown.nunique() > 1).any():
            item = log.items[mixed.idxmax()]
            raise InputError(f"groups={groups!r}: the item {str(item)!r} is in more than one")
        labels = shown.first().reindex(range(log.n_items))
    elif isinstance(groups, Mapping | pd.Series):
        given = {str(item): group for item, group in groups.items()}
        labels = pd.Series([*given.values()]).reindex(lookup([*given], as_ids(log.items)))
        if labels.isna().all():
            examples = as_ids(log.items[:3])
            raise InputError(f"groups= names none of the log's items, such as {examples}")
    elif np.shape(groups) == (log.n_items,):
        labels = pd.Series(np.asarray(groups))
    else:
        raise InputError(f"groups= has shape {np.shape(groups)}, for {log.n_items:,} items")
    return gaps_apart(pd.factorize(labels)[0])


def group_weights(log: Log, target: Target, group: np.ndarray, seed: int) -> np.ndarray:
    """[events] the target's probability of the shown item's group, over the logger's."""
    items = np.arange(log.n_items)
    members, shown = sparse.csr_array((np.ones(log.n_items), (items, group))), group[log.action]
    mass = np.empty(len(log))
    for events in event_blocks(log):
        mass[events] = (target.rows(events) @ members)[np.arange(len(events)), shown[events]]
    return mass / _logged_mass(log, members, shown, seed)


def _logged_mass(log: Log, members: sparse.csr_array, shown: np.ndarray, seed: int) -> np.ndarray:
    """Exact from whole distributions. Else the groups' frequencies, if the logger reads no
    context, or a model of its choice of group."""
    assert log.propensity is not None
    if log.logging is not None:
        mass = (log.logging @ members)[log.context, shown]
    elif log.allowed is None and depends_on_item_alone(log):
        mass = (np.bincount(shown, log.count) / log.count.sum())[shown]
    else:
        allowed = None if log.allowed is None else (log.allowed @ members).astype(bool)
        by_group = replace(log, action=shown, items=np.arange(members.shape[1]), allowed=allowed)
        by_group = replace(by_group, catalogue=None, pair=None)
        mass = with_estimated_propensity(by_group, seed).propensity
    is_alone = members.sum(axis=0)[shown] == 1
    return np.where(is_alone, log.propensity, np.maximum(mass, log.propensity))
