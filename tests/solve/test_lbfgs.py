import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from dualjax import Status
from dualjax.solve.lbfgs import minimise


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_rosenbrock_in_about_scipys_evaluations():
    start = np.full(3, -1.2, np.float32)  # from 4 dimensions on, rounding may pick a second minimum
    ours = jax.jit(lambda x: minimise(rosenbrock, x))(start)
    theirs = optimize.minimize(optimize.rosen, start, jac=optimize.rosen_der, method="L-BFGS-B")
    np.testing.assert_allclose(ours.params, 1, atol=1e-2)
    assert ours.evaluations < 2 * theirs.nfev


@jax.jit
def solve_quadratic(matrix, target):
    return minimise(lambda x: jnp.sum((jnp.sum(matrix * x, 1) - target) ** 2), jnp.zeros(5))


@given(st.integers(0, 10_000), st.sampled_from([1e-3, 1, 1e3]))
def test_least_squares_at_any_scale(seed, scale):
    random = np.random.default_rng(seed)
    matrix, target = random.normal(size=(20, 5)) * scale, random.normal(size=20) * scale
    solution = solve_quadratic(matrix, target)
    np.testing.assert_allclose(solution.params, np.linalg.lstsq(matrix, target)[0], atol=2e-3)
    assert solution.status == Status.CONVERGED


@jax.jit
def solve_bumpy(start, iterations):
    return minimise(lambda x: jnp.sum(jnp.sin(5 * x) + jnp.abs(x)), start, iterations)


@given(st.integers(0, 10_000))
def test_no_step_raises_the_loss(seed):
    start = np.random.default_rng(seed).normal(0, 3, 4).astype(np.float32)
    values = [np.sum(np.sin(5 * start) + np.abs(start)) + 1e-5]
    values += [solve_bumpy(start, n).loss for n in range(1, 10)]
    assert (np.diff(values) <= 0).all()


def test_a_failed_member_stops_at_once_and_spoils_nothing():
    solve = jax.jit(jax.vmap(lambda c: minimise(lambda x: jnp.sum((x - c) ** 2), jnp.zeros(2))))
    solution = solve(np.array([1, np.nan, 3], np.float32))
    assert solution.status.tolist() == [Status.CONVERGED, Status.FAILED, Status.CONVERGED]
    assert solution.evaluations[1] == 1
    np.testing.assert_allclose(solution.params[:, 0], [1, 0, 3], atol=1e-4)


def test_steps_back_from_where_the_loss_is_undefined():
    solution = minimise(lambda x: jnp.sum(100 * x - jnp.log(x)), jnp.ones(1))
    assert solution.params[0] == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_either_precision_with_x64_enabled(dtype):
    with jax.enable_x64():
        solution = minimise(lambda x: jnp.sum((x - 3) ** 2), np.zeros(2, dtype))
        assert solution.params.dtype == dtype
        np.testing.assert_allclose(solution.params, 3, rtol=1e-5)
