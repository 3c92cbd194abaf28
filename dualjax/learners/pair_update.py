"""New events into a policy that scores pairs, through its posterior."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd

from dualjax.data.catalogue import Described
from dualjax.data.log import Log
from dualjax.data.pair_encoder import (
    MAX_OWN_TERMS,
    OWN_TERM,
    PairEncoder,
    catalogue_of,
    find_matches,
)
from dualjax.data.schema import Schema
from dualjax.data.side_encoder import SideEncoder, field_names
from dualjax.learners.likelihoods import likelihood_in
from dualjax.learners.pair_regression import (
    MIN_USER_VISITS,
    TOWER_RANK,
    blank_model,
    pair_policy,
    settle,
    start_ascent,
)
from dualjax.learners.variational import CROSSES, MAINS, TOWERS
from dualjax.learners.widening import in_columns, old_columns_first, regular_users, widened
from dualjax.models.crossed_towers import CrossedTowers
from dualjax.models.pair_posterior import PairPosterior
from dualjax.models.positioned import Positioned
from dualjax.policy import Policy
from dualjax.serving.requests import aligned_log
from dualjax.serving.scorer import Scorer

MAX_COLUMNS_OF_SIDE = 500_000


def update_pairs(policy: Policy, log: Log, kept: float) -> Policy:
    """`kept` is the share of the earlier logs' weight that remains."""
    policy, old = _with_new_columns(policy, log), policy.posterior
    assert isinstance(old, PairPosterior)
    (encoder, model), fit = policy.scorer, likelihood_in(float(old.unit), 0.0)
    log = aligned_log(log, policy.origin)
    slots = (
        np.zeros(0, np.float32) if policy.position_bias is None else np.log(policy.position_bias)
    )
    if len(slots):  # a log without positions is of the top slot, and new slots start as the last
        log = replace(
            log, position=np.zeros(len(log), int) if log.position is None else log.position
        )
        slots = np.pad(slots, (0, max(0, np.max(log.position) + 1 - len(slots))), "edge")  # type: ignore[arg-type]
    like = Positioned(blank_model(encoder, fit, TOWER_RANK), slots)

    def grown(tree: Positioned, factor: float = 1.0) -> Positioned:
        def longer(array: np.ndarray, full: np.ndarray) -> np.ndarray:
            whole = np.zeros_like(full)
            whole[tuple(map(slice, np.shape(array)))] = factor * array
            return whole

        return jax.tree.map(longer, tree, like)

    model = CrossedTowers._make([*(w / np.float32(fit.unit) for w in model[:-1]), model.right])
    statistics = grown(old.hessian, kept), grown(old.information, kept), grown(old.prior_variance)
    ascent = start_ascent(
        log, encoder, fit, grown(Positioned(model, slots)), PairPosterior(*statistics, old.unit)
    )
    settle(ascent, [*MAINS, *TOWERS, *CROSSES])
    return replace(
        pair_policy(log, encoder, fit, ascent), method=policy.method, hparams=policy.hparams
    )


def _with_new_columns(policy: Policy, log: Log) -> Policy:
    """The model's arrays are not yet as long."""
    old: PairEncoder = policy.encoder
    (items, pairs), users = (
        catalogue_of(log)[:2],
        regular_users(log, policy.schema, MIN_USER_VISITS),
    )
    schema, item_schema, pair_schema = (
        widened(known, given, MAX_COLUMNS_OF_SIDE - known.width, users)
        for known, given in zip(
            (policy.schema, *old.side_schemas),
            (log.schema, items.schema, pairs.schema),
            strict=True,
        )
    )
    shown = pd.Index(log.items[np.unique(log.action)].astype(str))
    new = shown[~shown.isin(old.ids)][
        : (MAX_OWN_TERMS - len(old.ids)) * (OWN_TERM in old.item.names)
    ]
    ids = np.append(old.ids, new.to_numpy(str))

    def with_own(of_items: Schema, own: np.ndarray) -> Schema:
        return replace(of_items, categorical=of_items.categorical | {OWN_TERM: tuple(own)})

    visitor = _wider(old.visitor, policy.schema, schema)
    item = _wider(old.item, with_own(old.item_schema, old.ids), with_own(item_schema, ids))
    found = {m.name: m for m in find_matches(visitor, schema, item, with_own(item_schema, ids))}
    matches = tuple(
        found.get(
            m.name,
            m._replace(twin=np.pad(m.twin, (0, item.width - len(m.twin)), constant_values=-1)),
        )
        for m in old.matches
    )
    pair = _wider(old.pair, old.pair_schema, pair_schema)
    encoder = PairEncoder(visitor, item, pair, matches, ids, item_schema, pair_schema, old.keys)
    features = in_columns(Described(policy.item_features, old.item_schema), item_schema)
    return replace(
        policy, scorer=Scorer(encoder, policy.scorer.params), schema=schema, item_features=features
    )


def _wider(side: SideEncoder, old: Schema, new: Schema) -> SideEncoder:
    """Each level or word of a known field that has no column gets one at the end."""
    if new.width == old.width and (side.place[len(old.numeric) :] >= 0).all():
        return side
    moved = old_columns_first(old, new)[: old.width]
    place, factor = np.full(new.width, -1, np.int32), np.ones(new.width, np.float32)
    place[moved], factor[moved] = side.place, np.where(side.place < 0, 1, side.factor)
    field = pd.Index(side.names).get_indexer(field_names(new))
    is_entry = np.isin(field, side.field[side.curves.width :]) & ~np.isin(
        np.arange(new.width), side.numeric
    )
    added = np.flatnonzero((place < 0) & is_entry)
    place[added] = side.width + np.arange(len(added))
    return side._replace(place=place, factor=factor, field=np.append(side.field, field[added]))
