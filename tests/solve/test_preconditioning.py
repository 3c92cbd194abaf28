"""Preconditioning changes the way to the minimum, and not where it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import dualjax
from dualjax import InputError, losses, models, sim
from dualjax.solve import lbfgs
from dualjax.solve.preconditioning import in_rounds


@pytest.mark.parametrize("seed", range(3))
def test_curvatures_that_differ_a_thousandfold_take_a_few_steps(seed):
    random = np.random.default_rng(seed)
    curvature, best = 1000 ** random.random((30, 8)), random.normal(size=(30, 8))
    found = _solved(curvature.astype("f"), best.astype("f"))
    assert found.params == pytest.approx(best, abs=1e-3)


@jax.jit
def _solved(curvature, best):
    def loss(weights):
        return jnp.sum(curvature * (weights - best) ** 2)

    return in_rounds(lbfgs.minimise, loss, jnp.zeros_like(best), 10, None)


def test_near_the_minimum_the_curvature_is_probed_only_once():
    random = np.random.default_rng(0)
    factor, best = random.random((60, 40)).astype("f"), random.normal(0, 0.01, 40).astype("f")

    @jax.jit
    def spare_evaluations(height):
        def loss(weights):
            return height + jnp.sum((factor @ (weights - best)) ** 2)

        found = in_rounds(lbfgs.minimise, loss, jnp.zeros(40), 12, None)
        return found.iterations, found.evaluations - found.iterations

    (n_far, far), (n_near, near) = spare_evaluations(0.0), spare_evaluations(1.0)
    assert n_far == n_near == 12
    assert near < far


@pytest.mark.slow
def test_a_penalised_fit_to_counts_gets_to_scikit_learns_minimum_sooner():
    peer = pytest.importorskip("sklearn.linear_model")
    log, l2 = sim.simulate(sim.World(40), "popularity", 1000), 1e-5
    x = log.contexts[log.context].astype(float)
    cell = x.indices * 40 + np.repeat(log.action, np.diff(x.indptr))
    x = sparse.csr_array((x.data, cell, x.indptr), (len(log), 1600))
    model = peer.LogisticRegression(C=1 / (l2 * len(log)), solver="newton-cholesky", tol=1e-9)
    z = model.fit(x, log.reward).decision_function(x)
    lowest = np.mean(np.logaddexp(0, z) - log.reward * z) + l2 * np.sum(model.coef_**2) / 2
    ours, bare = dualjax.fit_grid(log, "likelihood", l2=[l2, 0], max_iterations=100)
    plain = dualjax.fit_grid(log, "likelihood", l2=[l2, 0], max_iterations=100, precondition=False)
    assert ours.loss < 1.001 * lowest < plain[0].loss
    assert dualjax.fit(log, "likelihood", l2=l2).loss == pytest.approx(lowest, rel=1e-4)
    assert bare.loss == plain[1].loss


def test_a_scale_of_ones_own_is_not_overruled():
    batch, start = (
        dualjax.pack(sim.simulate(sim.World(), "uniform", 20)),
        models.Linear.start(10, 10),
    )
    with pytest.raises(InputError, match="one or the other"):
        dualjax.minimise(losses.log_cb, start, batch, scale=start, precondition=True)
