"""The solver under the user's own `jit` and `vmap`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dualjax
from dualjax import InputError, Policy, Status, losses, minimise, models, pack, sim


@pytest.fixture(scope="module", params=[10, 60], ids=["dense", "sparse"])
def logs(request):
    world = sim.World(request.param)
    raw = [sim.simulate(world, "uniform", users, seed=users) for users in (60, 100, 170)]
    return [replace(log, contexts=log.contexts.sqrt() / 4) for log in raw]  # well conditioned


@pytest.mark.slow
def test_nested_vmaps_over_logs_and_hyperparameters_match_fit_grid(logs):
    n_items, alphas = logs[0].n_items, np.array([0.9, np.nan, 0.99])

    def solve(batch, alpha):
        start = models.Linear.start(n_items, n_items)
        return minimise(losses.log_dual_bandit, start, batch, {"alpha": alpha, "l2": 0.1})

    found = jax.jit(jax.vmap(jax.vmap(solve, (None, 0)), (0, None)))(pack(logs), alphas)
    grid = dualjax.fit_grid(logs, "log_dual_bandit", alpha=alphas, l2=0.1)
    assert (found.status == np.array([Status.CONVERGED, Status.FAILED, Status.CONVERGED])).all()
    np.testing.assert_allclose(found.loss, grid.loss, rtol=1e-4)

    policy = Policy.from_params(jax.tree.map(lambda x: x[1, 2], found.params), logs[1])
    np.testing.assert_allclose(policy.scores(logs[1]), grid[1, 2].scores(logs[1]), atol=0.05)
    arms = sim.ab_test(sim.World(n_items), [policy, grid[1, 2]], 500)
    assert arms[0].ctr == pytest.approx(arms[1].ctr, rel=0.03)
    with pytest.raises(InputError, match="the model must map"):
        Policy.from_params(found.params, logs[1])


@pytest.mark.parametrize("form", [{}, {"pad": False}, {"merge": False}, {"reward_model": True}])
@pytest.mark.slow
def test_stacking_changes_no_loss(logs, form):
    loss = (
        losses.dual_bandit
        + losses.norm_poem
        + (losses.doubly_robust if "reward_model" in form else losses.l2)
    )
    params = models.Linear.start(logs[0].n_items, logs[0].n_items)
    mixed = [*logs[:2], replace(logs[2], contexts=logs[2].contexts.toarray())]
    together = jax.jit(jax.vmap(loss, (None, 0)))(params, pack(mixed, **form))
    apart = [jax.jit(loss)(params, pack(log, **form)) for log in mixed]
    np.testing.assert_allclose(together, apart, rtol=1e-4)


def test_any_pytree_and_any_data_will_do(compilations):
    def squares(params, data, hparams):
        return jnp.sum((params["x"][params["order"]] - hparams["times"] * data) ** 2)

    start = {"x": np.zeros(2), "order": np.array([1, 0]), "label": "mine"}
    first = minimise(squares, start, np.array([1.0, 2.0]), {"times": 2.0})
    np.testing.assert_allclose(first.params["x"], [4, 2], atol=1e-4)
    compilations.clear()
    second = minimise(squares, start, np.array([3.0, 2.0]), {"times": 1.0}, max_iterations=1)
    assert not compilations and second.params["label"] == "mine" and second.iterations == 1


def test_what_cannot_be_packed_or_minimised_is_named(recogym_log):
    log, params = recogym_log, models.Linear.start(10, 10)
    for call, message in [
        (lambda: pack([]), "at least one log"),
        (lambda: pack([log, sim.simulate(sim.World(5), "uniform", 9)]), "log 1 has 5 and 5"),
        (lambda: pack([log, replace(log, propensity=None)]), "only one has propensities"),
        (lambda: minimise(losses.cb, params, pack([log, log])), "map over them with jax.vmap"),
        (lambda: minimise("cb", params, pack(log)), "takes a loss"),
        (lambda: minimise(losses.cb, params, log), "dualjax.pack"),
        (lambda: minimise(losses.cb, params, pack(log), max_iterations=0), "max_iterations"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
