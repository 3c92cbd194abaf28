"""Newton's method on a log of which only a sample is in memory.

A pass adds up the slope and the curvature of all rows. `BlockNewton` then steps on the sample, with
one Gaussian for all that the sample misses, just as an earlier log enters an update. So the slope
is exact, and the sample only tells how the weights trade off (as in DANE, Shamir et al. 2014).
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dualjax.base.passes import Sums
from dualjax.solve.block_newton import SETTLED, BlockNewton
from dualjax.solve.diagonal_blocks import DiagonalBlocks
from dualjax.solve.item_block import ItemBlock
from dualjax.solve.line import noise_of
from dualjax.solve.posterior import SLOTS, Gaussian, ItemGaussian, Posterior
from dualjax.solve.rows import Rows

MAX_PASSES, FAR_PASSES = 5, 2
FEW_ROWS = 50  # of a weight's in the sample, below which they cannot tell how it trades off
OVERSHOT = 1.02  # times the loss at the start


class Settled(NamedTuple):
    posterior: Posterior
    loss: float  # for each event, at the last pass
    log_evidence: float  # likewise, of all events; without the complexity of independent weights
    n_passes: int
    converged: bool


def sums_of(posterior: Posterior, rows: Rows) -> Sums:
    """What these rows add to a pass."""
    solver = BlockNewton(posterior, rows)
    line = solver.line
    found: dict[str, Any] = {"value": line.value, "n_events": rows.count.sum(dtype=float)}
    for name, (slope, hessian) in solver.sums().items():  # the noise is that of all parts
        found |= {f"slope/{name}": line.noise * slope, f"hessian/{name}": line.noise * hessian}
    return found


def settle_in_parts(
    start: Posterior,
    sample: Rows,
    add_up: Callable[[Posterior, int], Sums],
    earlier: Posterior | None = None,
    after_first: Callable[[BlockNewton], object] | None = None,
) -> Settled:
    """From the sample's own fit. `add_up` makes the pass of a number, and `earlier` is what other
    logs have said. `after_first` may rearrange the weights after the first step."""
    found, sound, limit = Settled(start, np.inf, 0.0, 0, False), start, np.inf
    old = (earlier or start.times(0)).gaussians
    is_dense = all(isinstance(g, ItemGaussian) or not g.hessian.size for g in old.values())
    for number in range(1, MAX_PASSES + 1):
        sums = add_up(found.posterior, number)
        if not (loss := float(sums["value"] / sums["n_events"])) <= limit:
            return found._replace(posterior=sound)
        sound = measured(found.posterior, sums, old)
        limit = OVERSHOT * loss + 1e-6 if number == 1 else limit
        is_near = is_dense or number > FAR_PASSES
        solver = _solver(sound, sample, sums, old, is_near)
        moved = solver.step()  # a second would follow the sample's noise
        if number == 1 and after_first is not None:
            after_first(solver)
        misfit = loss if start.likelihood.is_logistic else (np.log(_noise(start, sums)) + 1) / 2
        fits = (block.fit for block in solver.blocks.values() if isinstance(block, ItemBlock))
        evidence = -misfit * float(sums["n_events"]) - sum(fit.complexity for fit in fits)
        found = Settled(solver.posterior, loss, evidence, number, is_near and moved < SETTLED)
        if found.converged:
            break
    return found


def measured(posterior: Posterior, sums: Sums, old: dict[str, Gaussian] | None = None) -> Posterior:
    """With the Gaussians of a pass at its weights."""
    old, whole = old or posterior.times(0).gaussians, _derivatives(posterior, sums)
    return posterior.with_gaussians({n: _gaussian(posterior, n, *whole[n], old) for n in whole})


def _solver(
    start: Posterior, sample: Rows, sums: Sums, old: dict[str, Gaussian], is_near: bool
) -> BlockNewton:
    """From `measured`. Where the sample says little of a weight, its step is damped."""
    whole, rest, damping = _derivatives(start, sums), dict(old), {}
    alone = BlockNewton(start, sample)
    few = FEW_ROWS * float(alone.line.curvature.sum()) / len(sample.action)
    for name, (slope, hessian) in alone.sums().items():
        missed = (exact := whole[name][1]) - hessian
        if isinstance(alone.blocks.get(name), DiagonalBlocks):
            damping[name] = np.maximum(-missed, 0) + exact * few / (exact + few)
        missed = missed + damping.get(name, 0)
        rest[name] = _gaussian(start, name, whole[name][0] - slope, missed, old)
    solver = BlockNewton(start, sample, earlier=rest)
    for name, block in solver.blocks.items():
        if name not in damping:
            block.n_prior_steps = 3
        elif is_near:  # long steps leave noise in the slopes, which damped evidence discounts
            block.damping = damping[name].astype(np.float32).ravel()
    return solver


def _gaussian(
    posterior: Posterior, name: str, slope: Any, hessian: Any, old: dict[str, Gaussian]
) -> Gaussian:
    """Of rows with these derivatives at the posterior's weights, and of the earlier logs."""
    own = replace(posterior.gaussians[name], hessian=hessian).at(_weights(posterior)[name])
    return replace(
        own,
        hessian=np.asarray(own.hessian + old[name].hessian, np.float32),
        information=np.asarray(own.information + slope + old[name].information, np.float32),
    )


def _weights(posterior: Posterior) -> dict[str, Any]:
    return posterior.weights | {SLOTS: posterior.log_seen}


def _derivatives(posterior: Posterior, sums: Sums) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    noise, names = _noise(posterior, sums), [n for n in posterior.gaussians if f"slope/{n}" in sums]
    return {
        name: (sums[f"slope/{name}"] / noise, sums[f"hessian/{name}"] / noise) for name in names
    }


def _noise(posterior: Posterior, sums: Sums) -> float:
    return 1.0 if posterior.likelihood.is_logistic else noise_of(sums["value"], sums["n_events"])
