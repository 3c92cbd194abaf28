"""Gradients through `minimise`, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualjax import Status, losses, minimise, models, pack
from dualjax.base.backend import on_cpu
from dualjax.losses import forward
from dualjax.packing import bands
from dualjax.solve import minimise as minimising
from dualjax.solve.implicit import conjugate_residuals
from experiments.bench.kernels import made_up

RANDOM = np.random.default_rng(0)
X, Y, COUNT = RANDOM.normal(size=(20, 3)), RANDOM.normal(size=20), RANDOM.uniform(1, 2, 20)


def ridge(l2, count, centre, **settings):
    """A hyperparameter, a batch and a closure. The last weight changes nothing."""

    def loss(w, count, hparams):
        penalty = hparams["ridge"] * jnp.sum((w[:3] - centre) ** 2)
        return count @ (X @ w[:3] - Y) ** 2 + penalty

    return minimise(loss, np.zeros(4), count, {"ridge": l2}, **settings)


def by_formula(l2, count, centre):
    """The gradients of sum(params) + loss."""
    matrix = X.T * count @ X + l2 * np.eye(3)
    w = np.linalg.solve(matrix, X.T * count @ Y + l2 * centre)
    u, error, away = np.linalg.solve(matrix, np.ones(3)), X @ w - Y, w - centre
    return away @ (away - u), error * (error - X @ u), l2 * (u - 2 * away)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(
            {"solver": optax.sgd(0.05), "scale": np.arange(3, 7) / 15}, marks=pytest.mark.slow
        ),
    ],
)
def test_gradients_reach_hyperparameters_rows_and_closures(settings):
    def outer(*inputs):
        found = ridge(*inputs, **settings)
        return found.params.sum() + found.loss

    inputs = 5.0, COUNT, np.array([1.0, 0.0, -1.0])
    found = jax.jit(jax.grad(outer, (0, 1, 2)))(*inputs)
    for ours, theirs in zip(found, by_formula(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-3 * np.abs(theirs).max())


@pytest.mark.slow
@pytest.mark.parametrize("in_turn_from", [0, 10**9])
def test_a_failed_member_leaves_a_shared_gradient_alone(in_turn_from, monkeypatch):
    monkeypatch.setattr(minimising, "IN_TURN_FROM", in_turn_from)

    def outer(l2s, centre):
        found = jax.vmap(lambda l2: ridge(l2, COUNT, centre))(l2s)
        return jnp.where(found.status == Status.FAILED, 0, found.params.sum(1) + found.loss).sum()

    of_l2, of_centre = jax.jit(jax.grad(outer, (0, 1)))(np.array([2, np.nan, 9]), np.ones(3))
    first, last = (by_formula(l2, COUNT, np.ones(3)) for l2 in (2, 9))
    np.testing.assert_allclose(of_l2, [first[0], 0, last[0]], rtol=5e-3)
    np.testing.assert_allclose(of_centre, first[2] + last[2], rtol=5e-3)


@pytest.mark.slow
def test_a_held_out_loss_matches_finite_differences_under_vmap(recogym_log):
    train, held = (pack(recogym_log.select(recogym_log.folds(2, 0) == j)) for j in (0, 1))
    start = models.Linear.start(10, 10, intercept=True)

    def held_out(log_l2, start=start):
        found = minimise(losses.log_cb, start, train, {"l2": jnp.exp(log_l2)}, max_iterations=2000)
        return losses.log_cb(found.params, held)

    places = np.log([0.1, 0.3, 100])
    found = jax.jit(jax.vmap(jax.grad(held_out)))(places)
    with jax.enable_x64():
        exact = jax.jit(lambda x: held_out(x, jax.tree.map(np.float64, start)))
        expected = [float(exact(x + 1e-3) - exact(x - 1e-3)) / 2e-3 for x in places]
    np.testing.assert_allclose(found, expected, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("density", [0.1, 1], ids=["tiles and bands", "blocks"])
def test_second_derivatives_pass_through_the_kernels(density, monkeypatch):
    monkeypatch.setattr(bands, "BANDS_FROM", 20)
    monkeypatch.setattr(bands, "CONTEXTS_PER_BAND", 30)
    monkeypatch.setattr(forward, "BLOCKS_FROM", 70)
    log, loss = made_up(600, 70, density), losses.likelihood + losses.log_cb
    start, batch = models.Linear.start(log.n_features, 70), pack(log)
    assert density == 1 or not on_cpu() or None not in (batch.pairs, batch.clicked.bands)

    @jax.jit
    @jax.value_and_grad
    def fitted(log_l2, batch):
        return loss(minimise(loss, start, batch, {"l2": jnp.exp(log_l2)}).params, batch)

    below, at, above = (fitted(x, batch) for x in (-0.1, 0.0, 0.1))
    np.testing.assert_allclose(at[1], (above[0] - below[0]) / 0.2, rtol=0.02)


@jax.jit
def solve(matrix, target):
    return conjugate_residuals(lambda x: jnp.sum(matrix * x, 1), target, 200)


@given(st.integers(0, 999), st.integers(0, 7), st.sampled_from([1e-12, 1, 1e12]))
def test_flat_directions_do_not_spoil_the_linear_solve(seed, n_curved, unit):
    random = np.random.default_rng(seed)
    axes = np.linalg.qr(random.normal(size=(8, 8)))[0][:, : n_curved + 1]
    curvatures, target = unit * random.uniform(0.1, 1, n_curved + 1), random.normal(size=8)
    found, expected = solve(axes * curvatures @ axes.T, target), target @ axes / curvatures
    np.testing.assert_allclose(np.array(found) @ axes, expected, atol=0.03 / unit)
    assert np.abs(found).max() < 200 / unit


def test_the_linear_solve_takes_one_step_where_there_is_no_minimum_and_hides_no_nan():
    for curvature, step in ((0, 1), (-4, 0.25)):
        np.testing.assert_allclose(solve(curvature * np.eye(8), np.ones(8)), step, rtol=1e-5)
    assert not solve(np.eye(8), np.zeros(8)).any()
    assert np.isnan(solve(np.full((8, 8), np.nan), np.ones(8))).all()
