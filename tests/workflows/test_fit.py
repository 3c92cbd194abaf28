import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
from scipy import optimize, special

import dualjax
from dualjax import DualjaxWarning, InputError, Log, fit, fit_grid, losses, sim
from dualjax.data.examples import Examples
from dualjax.packing.shards import to_shards
from dualjax.workflows.built_in import METHODS


def easy_log(n_events=3000, seed=0, n_items=4):
    """Each context has one good item: that of its largest feature."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(n_events, n_items))
    action = random.integers(0, n_items, n_events)
    reward = random.random(n_events) < np.where(action == x.argmax(1), 0.7, 0.1)
    return Log.from_arrays(x, action, reward, np.full(n_events, 1 / n_items))


def accuracy(policy):
    x = np.random.default_rng(99).normal(size=(1000, 4))
    return np.mean(policy.recommend(x)[:, 0] == x.argmax(1))


@pytest.mark.parametrize("method", [m for m in METHODS if m != "best_item"])
@pytest.mark.slow
def test_every_method_learns(method):
    policy = fit(easy_log(), method, **({"k": 2} if method == "top_k" else {}))
    assert accuracy(policy) > 0.75
    assert policy.method == method and policy.status != "failed"


@pytest.mark.parametrize("solver", ["lbfgs", "minibatch"])
@pytest.mark.parametrize("model", ["low_rank", "mlp"])
@pytest.mark.slow
def test_other_models_learn(model, solver):
    policy = fit(easy_log(), "log_dual_bandit", model=model, rank=6, solver=solver, prior=0.3)
    assert accuracy(policy) > 0.75


def test_item_features_stay_fixed_and_share_parameters():
    table = np.eye(4, 6, dtype=np.float32)
    policy = fit(easy_log(), "log_cb", model="low_rank", item_features=table, l2=1e-3)
    np.testing.assert_array_equal(policy.params.item_features, table)
    assert policy.params.weights.shape == (16, 6) and accuracy(policy) > 0.8


def test_likelihood_with_a_prior_reaches_scipys_optimum():
    log = easy_log(500)

    def objective(flat):
        weights, bias = flat[:-1].reshape(4, 4), flat[-1]
        z = (log.contexts * weights.T[log.action]).sum(1) + bias
        return (np.sum(np.logaddexp(0, z) - log.reward * z) + (weights**2).sum() / 2 / 0.25) / 500

    best = optimize.minimize(objective, np.zeros(17), tol=1e-10)
    policy = fit(log, "likelihood", prior=0.5, scale="raw", intercept=False)
    assert policy.status == "converged" and policy.loss == pytest.approx(best.fun, rel=1e-5)
    np.testing.assert_allclose(policy.params.weights.ravel(), best.x[:-1], atol=5e-3)


# Two runs agree on any CPU only at an optimum: on the way, rounding sends them apart.
WELL_POSED = {"scale": "sqrt", "l2": 0.01}


@pytest.mark.slow
def test_a_grid_over_logs_compiles_once_and_matches_separate_fits(compilations):
    world, alphas = sim.World(10), np.linspace(0.5, 0.99, 10)
    logs = [sim.simulate(world, "uniform", 300 + 25 * seed, seed=seed) for seed in range(5)]
    loss = losses.log_dual_bandit.named("fresh")  # so that no earlier test has compiled it
    compilations.clear()
    grid = fit_grid(logs, loss, alpha=alphas, **WELL_POSED)
    assert len(compilations) == 1 and len({len(log) for log in logs}) == 5
    separate = [fit(log, loss, alpha=alpha, **WELL_POSED) for log in logs for alpha in alphas]
    assert {policy.status for policy in [*grid, *separate]} == {"converged"}
    np.testing.assert_allclose(grid.loss.ravel(), [policy.loss for policy in separate], rtol=1e-4)
    assert grid[3, 2] is grid[32] and grid[3, 2].hparams["alpha"] == alphas[2]
    assert grid.to_frame().log.tolist() == np.repeat(range(5), 10).tolist()


def test_options_are_grid_axes_too():
    grid = fit_grid(easy_log(), "likelihood", prior=[0.001, 1], intercept=[False, True])
    assert [np.ndim(policy.params.bias) for policy in grid] == [0, 1, 0, 1]
    assert (grid.loss[0] > grid.loss[1]).all()


def test_one_failed_member_leaves_the_others_alone():
    grid = fit_grid(easy_log(), "log_dual_bandit", alpha=[0.5, np.nan, 0.9], l2=0.01)
    assert grid.status.tolist() == ["converged", "failed", "converged"] and grid[1].iterations == 0
    alone = fit(easy_log(), "log_dual_bandit", alpha=0.9, l2=0.01)
    assert grid.loss[2] == pytest.approx(alone.loss, rel=1e-4)


SHARDED = """
import jax, numpy as np, dualjax
from dualjax.base import parallel
from dualjax.fitting import training
assert jax.local_device_count() == 3
seen, put = set(), jax.device_put
parallel.jax.device_put = lambda x, device=None: seen.add(device) or put(x, device)
log, alphas = dualjax.read_log({path!r}), np.linspace(0.5, 0.9, 7)
one_by_one = dualjax.fit_grid(log, "log_dual_bandit", alpha=alphas, **{settings}).loss
training.on_cpu = lambda: False  # the accelerators' way: vmapped chunks
chunked = dualjax.fit_grid([log, log], "log_dual_bandit", alpha=alphas, **{settings}).loss
assert seen >= set(jax.local_devices())
print(*one_by_one, *chunked.ravel())
"""


@pytest.mark.slow
def test_grids_spread_over_devices(data, recogym_log):
    flags = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=3"}
    script = SHARDED.format(path=str(data / "recogym_popularity_10.csv.gz"), settings=WELL_POSED)
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | flags)
    expected = fit_grid(
        recogym_log, "log_dual_bandit", alpha=np.linspace(0.5, 0.9, 7), **WELL_POSED
    )
    assert (expected.status == "converged").all()
    np.testing.assert_allclose(
        np.array(output.split(), float), np.tile(expected.loss, 3), rtol=1e-4
    )


@pytest.mark.parametrize("method", ["likelihood", "log_dual_bandit"])
@pytest.mark.slow
def test_minibatches_reach_the_full_batch_loss(method):
    exact = fit(easy_log(), method, l2=1e-3)
    stochastic = fit(easy_log(), method, l2=1e-3, solver="minibatch", holdout=0)
    batch = dualjax.pack(easy_log(), like=exact)
    reached = (getattr(losses, method) + 1e-3 * losses.l2)(stochastic.params, batch)
    assert reached == pytest.approx(exact.loss, rel=0.01)
    assert stochastic.loss == pytest.approx(float(reached), rel=1e-4)


def test_minibatches_average_to_the_whole_log(recogym_log):
    shards = to_shards(Examples.of(recogym_log), 2000, True, 0)
    params = dualjax.models.Linear(np.eye(10, dtype=np.float32) / 10, -3.0)
    mean = np.mean([losses.log_dual_bandit(params, shard) for shard in shards])
    whole = losses.log_dual_bandit(params, dualjax.pack(recogym_log))
    assert len(shards) == 12 and mean == pytest.approx(float(whole), rel=1e-4)


def test_a_checkpoint_resumes_where_it_stopped(tmp_path):
    path, settings = tmp_path / "run.checkpoint", {"solver": "minibatch", "negatives": 3}
    undisturbed = fit(easy_log(), "log_cb", epochs=5, **settings)
    assert fit(easy_log(), "log_cb", epochs=2, checkpoint=path, **settings).iterations == 2
    resumed = fit(easy_log(), "log_cb", epochs=5, checkpoint=path, **settings)
    np.testing.assert_allclose(resumed.params.weights, undisturbed.params.weights, atol=1e-5)
    with pytest.raises(InputError, match="another log or other settings"):
        fit(easy_log(seed=1), "log_cb", epochs=5, checkpoint=path, **settings)


def test_losses_that_minibatches_bias_say_so():
    with pytest.warns(DualjaxWarning, match="biased"):
        fit(easy_log(), "poem", solver="minibatch", epochs=1)
    with warnings.catch_warnings(action="error", category=DualjaxWarning):
        fit(easy_log(), "cb", solver="minibatch", epochs=1)


def test_estimated_propensities_are_near_the_true_ones():
    from dualjax.fitting.propensity import with_estimated_propensity

    random = np.random.default_rng(0)
    x = random.normal(size=(5000, 3))
    true = special.softmax(x, axis=1)
    action = (true.cumsum(1) < random.random((5000, 1))).sum(1)
    log = with_estimated_propensity(Log.from_arrays(x, action, np.ones(5000)))
    assert np.abs(log.propensity - true[np.arange(5000), action]).mean() < 0.02


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("dual_bandits", {}, "did you mean 'dual_bandit'"),
        ("cb", {"alpha": 0.5}, "unknown setting of cb 'alpha'"),
        ("poem", {"svpp": 0.5}, "did you mean 'svp'"),
        ("dual_bandit", {"alpha": 1.5}, "alpha must be from 0 to 1"),
        ("dual_bandit", {"alpha": [0.5, 0.6]}, "use fit_grid"),
        ("dual_bandit", {"alpha": "high"}, "must be a number"),
        ("cb", {"model": "forest"}, "unknown model"),
        ("cb", {"decay": 0.9}, "order of each user's views"),
        ("cb", {"scale": "sqrt"}, "is for counts"),
        ("auto", {"alpha": 0.9}, "unknown setting of auto"),
        (losses.weighted(losses.cb, "beta"), {}, "needs the hyperparameter 'beta'"),
    ],
)
def test_bad_settings_are_named(method, settings, message):
    with pytest.raises(InputError, match=message):
        fit(easy_log(50), method, **settings)


def test_a_linear_model_that_cannot_fit_is_refused_with_the_way_out():
    log = Log.from_arrays(np.ones((2, 10_000)), [0, 9999], [1, 0], [0.5, 0.5])
    with pytest.raises(InputError, match="low_rank"):
        fit(log, "log_dual_bandit")


def test_a_warning_points_at_the_users_line_however_deep_its_cause():
    action = np.arange(600) % 3
    log = dualjax.Log.from_arrays(np.ones((600, 1)), action, action == 0, np.full(600, 0.05))
    for call in (dualjax.fit, dualjax.fit_grid):
        with pytest.warns(dualjax.DualjaxWarning, match="propensities") as caught:
            call(log, "best_item")
        assert {warning.filename for warning in caught} == {__file__}
