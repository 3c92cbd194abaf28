"""New events into a policy that scores items by their ids, through its posterior."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from dualjax.data.encoder import recent_counts
from dualjax.data.log import Log
from dualjax.io.cells import lookup
from dualjax.learners.laplace import in_factors
from dualjax.learners.likelihoods import likelihood_in
from dualjax.learners.regression import Prior, Resumed, regress
from dualjax.learners.returning import MIN_EVENTS
from dualjax.learners.weight_table import fitted_table
from dualjax.learners.widening import old_columns_first, regular_users, widened
from dualjax.models.factors import Projection
from dualjax.models.posterior import Posterior
from dualjax.models.updated import Updated
from dualjax.policy import Policy
from dualjax.serving.alignment import as_ids
from dualjax.serving.assortment import appended
from dualjax.serving.requests import aligned_log
from dualjax.serving.scorer import Scorer

MAX_TABLE = 2_000_000  # inputs x items
UPDATE_PASSES = 5


def update_items(policy: Policy, log: Log, kept: float) -> Policy:
    """`kept` is the share of the earlier logs' weight that remains."""
    policy = _with_new_columns(_with_new_items(_updatable(policy, log), log), log)
    log, old = aligned_log(log, policy.origin), policy.posterior
    assert isinstance(old, Posterior)
    fit = likelihood_in(float(old.unit), float(old.level))
    examples, offset = in_factors(policy, log, Projection(old.basis, old.centre), old.mode, fit)
    model, prior, table = policy.scorer.params, Prior(old.group, old.ties), old.table
    statistics = kept * old.hessian, kept * old.information, old.prior_variance
    earlier = Resumed(old.mode, offset, *statistics, n_passes=UPDATE_PASSES)
    found = regress(examples, prior, fit, resumed=earlier)
    if len(model.table):
        along = np.einsum("ek,ek->e", examples.inputs[log.context], found.mode[log.action, 1:])
        score = offset + fit.level + along + found.mode[log.action, 0]
        last = model.last_inputs(
            sparse.csr_array(policy.encoder(recent_counts(log, policy.encoder.decay)))
        )
        table = table * np.array([kept, kept, 1], np.float32)[:, None, None]
        weights, table, moved = fitted_table(log, last, score, model.table / fit.unit, table, fit)
        model = model._replace(table=np.float32(fit.unit) * weights)
        found = regress(
            examples,
            prior,
            fit,
            resumed=earlier._replace(mode=found.mode, offset=offset + moved, n_passes=2),
        )
    change = (fit.unit * (found.mode - old.mode)).astype(np.float32)
    model = model._replace(slopes=model.slopes + change[:, 1:].T, bias=model.bias + change[:, 0])
    now = {"mode": found.mode, "hessian": found.hessian, "information": found.information}
    now |= {"prior_variance": found.prior_variance / fit.unit**2, "table": table}
    posterior = replace(old, **{name: array.astype(np.float32) for name, array in now.items()})
    return replace(policy, scorer=Scorer(policy.encoder, model), posterior=posterior)


def _updatable(policy: Policy, log: Log) -> Policy:
    """The same scores, from an `Updated` model."""
    (encoder, model), old = policy.scorer, policy.posterior
    if isinstance(model, Updated):
        return policy
    assert isinstance(old, Posterior)
    n_inputs, n_items = encoder.width(policy.schema.width), policy.n_items
    is_wide = policy.schema.kind != "views" and sparse.issparse(log.contexts)
    is_wide = is_wide and n_inputs - encoder.n_ids > len(old.centre)
    fitting = [n for n in (n_inputs * is_wide, encoder.n_ids, 0) if 0 < n * n_items <= MAX_TABLE]
    slopes, table = (
        np.zeros((n, n_items), np.float32) for n in (len(old.centre), [*fitting, 0][0])
    )
    model = Updated(
        model, n_inputs, old.basis, old.centre, slopes, table, np.zeros(n_items, np.float32)
    )
    posterior = replace(old, table=np.zeros((3, *table.shape), np.float32))
    return replace(policy, scorer=Scorer(encoder, model), posterior=posterior)


def _with_new_items(policy: Policy, log: Log) -> Policy:
    """Each starts as the average item."""
    (encoder, model), old = policy.scorer, policy.posterior
    assert isinstance(old, Posterior)
    if not len(new := log.items[lookup(as_ids(policy.items), as_ids(log.items)) < 0]):
        return policy
    average, unit = old.mode.mean(axis=0), old.unit or np.float32(1)

    def longer(array: np.ndarray, axis: int, fill: np.ndarray | float = 0.0) -> np.ndarray:
        shape = [len(new) if j == axis else n for j, n in enumerate(array.shape)]
        return np.concatenate([array, np.broadcast_to(fill, shape)], axis, dtype=np.float32)

    model = model._replace(
        slopes=longer(model.slopes, 1, unit * average[1:, None]),
        table=longer(model.table, 1),
        bias=longer(model.bias, 0, unit * (average[0] + old.level)),
    )
    nothing = {name: longer(getattr(old, name), 0) for name in ("hessian", "information", "ties")}
    posterior = replace(
        old, mode=longer(old.mode, 0, average), table=longer(old.table, 2), **nothing
    )
    return replace(
        policy,
        scorer=Scorer(encoder, model),
        items=appended(policy.items, new),
        posterior=posterior,
    )


def _with_new_columns(policy: Policy, log: Log) -> Policy:
    """They pass the encoder untouched, after all others, and only the table reads them."""
    (encoder, model), old = policy.scorer, policy.posterior
    assert isinstance(old, Posterior)
    room = MAX_TABLE // policy.n_items - len(model.table)
    schema = widened(policy.schema, log.schema, room, regular_users(log, policy.schema, MIN_EVENTS))
    if not (n_new := schema.width - policy.schema.width):
        return policy
    order = old_columns_first(policy.schema, schema)
    if encoder.order is not None:
        order[:-n_new] = order[encoder.order]
    encoder = replace(encoder, order=order, n_ids=encoder.n_ids + n_new)
    model = model._replace(table=np.pad(model.table, ((0, n_new), (0, 0))))
    posterior = replace(old, table=np.pad(old.table, ((0, 0), (0, n_new), (0, 0))))
    return replace(policy, scorer=Scorer(encoder, model), schema=schema, posterior=posterior)
