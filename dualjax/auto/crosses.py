"""A Bayesian regression of the reward on a visitor's, an item's and a pair's fields."""

from typing import Any

import numpy as np

from dualjax.base.errors import warn_of
from dualjax.bayes.notes import pair_notes
from dualjax.bayes.shaping import with_shapes
from dualjax.data.encoder import Encoder, learn_pair_encoder
from dualjax.data.identities import MIN_USER_VISITS, has_new_user_field, ids_of, with_user_feature
from dualjax.data.log import Log
from dualjax.data.slots import slot_notes, slot_start, without_position
from dualjax.data.subsampling import subsample
from dualjax.policy import Policy, provenance
from dualjax.solve import priors
from dualjax.solve.block_newton import BlockNewton
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Posterior
from dualjax.solve.priors import MAINS
from dualjax.solve.rows import Rows

RANK = 8
MAX_VISITORS = 200_000  # whose ids are a feature
FEW_CELLS = 1000


def fit_crosses(log: Log, seed: int) -> Policy:
    sample, has_bias = without_position(_with_visitors(subsample(log, seed)))
    encoder, fit = learn_pair_encoder(sample), Likelihood.of(sample.reward, sample.count)
    found, loss = solve_crosses(encoder, sample, fit, slot_start(sample) if has_bias else (), seed)
    warn_of((of_slots := slot_notes(sample, found.position_bias))[1:])
    chosen = f"chose a {fit.name} regression on pairs of a visitor and an item, by its evidence"
    return Policy.of_posterior(
        encoder,
        found,
        method="regression",
        loss=loss,
        notes=(chosen, *pair_notes(encoder, found), *of_slots),
        **provenance(log, encoder.schema),
    )


def solve_crosses(
    encoder: Encoder, log: Log, fit: Likelihood, log_seen: Any, seed: int
) -> tuple[Posterior, float]:
    """Also the loss. Crosses come before factors, which could not grow from 0."""
    terms, rows = priors.pair_terms(encoder, fit.level, RANK), Rows.of_log(log, encoder)
    solver = BlockNewton(priors.of_terms(terms, fit, encoder.fields, log_seen), rows)
    solver.step(MAINS)
    solver.step(set(terms) - {"factors"})
    if solver.blocks["crossed"].mean.any():
        _move_crosses_to_factors(solver)
        solver.settle([*MAINS, "factors"])
    solver.settle()
    found = with_shapes(solver.posterior, encoder, log, rows, seed)
    return found, solver.line.value / log.count.sum()


def _move_crosses_to_factors(solver: BlockNewton) -> None:
    """By their leading singular vectors. A small table of two categories stays as it is."""
    blocks, crosses = solver.blocks, solver.blocks["crossed"]
    rows, columns = (
        np.sqrt(blocks[side].hessian[:n] / blocks["bias"].hessian)[:, None] + 1e-6
        for side, n in zip(("visitor", "item"), crosses.shape, strict=True)
    )
    kept = np.zeros_like(crosses.mean)
    for block in filter(None, (each.made() for each in crosses.blocks)):
        if block.index.shape[1] == 1 and len(block.index) <= FEW_CELLS:
            kept[block.index] = crosses.mean[block.index]
    rest = (crosses.mean - kept).reshape(crosses.shape)
    u, size, v = np.linalg.svd(rows * rest * columns.T, full_matrices=False)
    root, factors = np.sqrt(size[:RANK]), blocks["factors"].weights
    left, right = np.split(factors, [blocks["factors"].n_left])
    left[: len(rows), : len(root)] = u[:, :RANK] * root / rows
    right[: len(columns), : len(root)] = v[:RANK].T * root / columns
    crosses.prior[:] = 0
    solver.restart({"crossed": kept, "factors": factors})


def _with_visitors(log: Log) -> Log:
    """The ids of users who return are one more category."""
    if not has_new_user_field(log) or log.schema.kind != "table":
        return log
    assert log.user is not None
    is_first = slice(None) if log.page is None else np.unique(log.page, return_index=True)[1]
    visits = np.bincount(log.user[is_first])
    active = np.argsort(-visits, kind="stable")[:MAX_VISITORS]
    if not len(users := np.sort(active[visits[active] >= MIN_USER_VISITS])):
        return log
    return with_user_feature(log, log.user_column, ids_of(log, users))
