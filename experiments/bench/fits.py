"""Fitting at 100 items and 5,000 users, against scikit-learn, SciPy and the machine's limits."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import dualjax
from dualjax import losses, sim
from dualjax.base.backend import compiler_options
from dualjax.data.examples import Examples
from dualjax.data.merge import merge_events
from experiments.bench import peers
from experiments.bench.measure import on_one_core, peak_gb, timed

FITTED_WORLD, USERS = sim.World(100), 5000
ALPHAS = (1 - np.geomspace(0.5, 1e-4, 16)).tolist()
CAPS = (10, 15, 20, 30, 45, 70, 100, 150, 220, 330, 500)  # on the iterations
NEAR = 1e-3  # of the minimum


def grid() -> Iterator[str]:
    on_one_core()
    log = sim.simulate(FITTED_WORLD, "popularity", USERS)
    work = partial(dualjax.fit_grid, log, "log_dual_bandit", alpha=ALPHAS)
    cold, (warm, fitted) = timed(work)[0], timed(work, 2)
    ours = warm / sum(policy.iterations for policy in fitted)
    yield f"16 alphas of log_dual_bandit: {warm:.2f} s, {1e3 * ours:.2f} ms a member and iteration"
    yield f"compilation: {cold - warm:.1f} s more, once; peak memory: {peak_gb():.2f} GB"
    lone = timed(lambda: [dualjax.fit(log, "log_dual_bandit", alpha=a) for a in ALPHAS])[0]
    yield f"a member takes {warm / lone:.2f} of the time of a lone fit"
    start, batch = dualjax.models.Linear.start(log.n_features, log.n_items), dualjax.pack(log)
    solve = partial(dualjax.minimise, losses.log_dual_bandit, start)
    mapped = partial(jax.jit(jax.vmap(solve, (None, 0))), batch, {"alpha": np.array(ALPHAS)})
    yield f"the same grid as a vmap of minimise: {timed(mapped, 2)[0]:.2f} s"
    events = Examples.of(log)
    merged = merge_events(events)
    for name, rows in (("the log's events", events), ("our merged rows", merged)):
        halves = [
            fit.seconds / fit.iterations for fit in (peers.likelihood(rows), peers.log_cb(rows))
        ]
        parts = " + ".join(f"{1e3 * half:.1f}" for half in halves)
        yield f"scikit-learn (CPU) on {name}: {parts} ms, {sum(halves) / ours:.1f} times ours"
    excess = [
        policy.loss / peers.scipy_loss(merged, alpha, start, policy.iterations) - 1  # type: ignore[operator]
        for alpha, policy in zip(ALPHAS, fitted, strict=True)
    ]
    yield f"our losses against SciPy's at that iteration: {min(excess):+.2%} to {max(excess):+.2%}"


def regularised() -> Iterator[str]:
    on_one_core()
    log = sim.simulate(FITTED_WORLD, "popularity", USERS)
    for method, strongest in (("likelihood", 1e-2), ("log_cb", 1.0)):
        penalties = np.geomspace(strongest, strongest / 1000, 16).tolist()

        def ours(iterations: int) -> tuple[float, np.ndarray]:
            work = partial(dualjax.fit_grid, log, method, l2=penalties, warm_start=True)  # noqa: B023
            seconds, fitted = timed(partial(work, max_iterations=iterations))
            return seconds, fitted.loss

        enough = ours(500)[1] * (1 + NEAR)
        theirs = partial(peers.path, method, merge_events(Examples.of(log)), penalties)
        (seconds, n), (other, m) = (_first_within(each, enough) for each in (ours, theirs))
        yield (
            f"{method}, 16 values of l2 to within {NEAR:.1%}: {seconds:.2f} s ({n} iterations); "
            f"scikit-learn on merged rows {other:.2f} s ({m}), {other / seconds:.1f} times ours"
        )


def _first_within(
    fit: Callable[[int], tuple[float, np.ndarray]], enough: np.ndarray
) -> tuple[float, int]:
    """The seconds of the lowest cap on the iterations under which every loss is low enough."""
    for iterations in CAPS:
        seconds, found = fit(iterations)
        if (found <= enough).all():
            return seconds, iterations
    return math.inf, CAPS[-1]


def single() -> Iterator[str]:
    on_one_core()
    for logging in ("popularity", "uniform"):
        log = sim.simulate(FITTED_WORLD, logging, USERS)
        for method in ("likelihood", "log_cb"):
            theirs: peers.PeerFit = getattr(peers, method)(Examples.of(log))
            (fit := partial(dualjax.fit, log, method, precondition=True))(max_iterations=1)
            for iterations in CAPS:
                seconds, ours = timed(partial(fit, max_iterations=iterations), 2)
                if ours.loss <= theirs.loss:
                    break
            yield (
                f"{method}, {logging}: {seconds:.2f} s to {ours.loss:.6f} ({ours.iterations} "
                f"iterations); scikit-learn {theirs.seconds:.2f} s to {theirs.loss:.6f} "
                f"({theirs.iterations}), {theirs.seconds / seconds:.1f} times ours"
            )


def limits() -> Iterator[str]:
    on_one_core()
    log = sim.simulate(FITTED_WORLD, "popularity", USERS)
    batch, start = (
        dualjax.pack(log),
        jax.device_put(dualjax.models.Linear.start(log.n_features, log.n_items)),
    )
    assert batch.clicked is not None
    jit = partial(jax.jit, compiler_options=compiler_options())  # as in a fit
    big = jax.device_put(np.ones((2, 2**26), np.float32))
    bandwidth = big.nbytes / timed(partial(jax.jit(jnp.vdot), *big), 5)[0]
    yield f"one core reads {bandwidth / 1e9:.0f} GB/s from memory"
    n_scores = len(batch.clicked.contexts.block) * log.n_items
    read = batch.pairs or batch.contexts, batch.reward, batch.count
    exponentials = partial(jit(jnp.exp), jnp.zeros(n_scores))
    floors = {
        "likelihood": (
            sum(x.nbytes for x in jax.tree.leaves(read)) / bandwidth,
            "reading its data",
        ),
        "log_cb": (timed(exponentials, 30)[0], "its exponentials"),
    }
    members = jax.tree.map(lambda x: jnp.stack([x] * len(ALPHAS)), start)
    for name, (floor, cause) in floors.items():
        gradient = jax.value_and_grad(getattr(losses, name))
        seconds = timed(partial(jit(gradient), start, batch), 30)[0]
        yield f"{name}'s gradient: {1e3 * seconds:.2f} ms, {seconds / floor:.1f} times {cause}"
        together = timed(partial(jit(jax.vmap(gradient, (0, None))), members, batch), 5)[0]
        yield f"with 16 members in one pass: {1e3 * together / len(ALPHAS):.2f} ms each"
