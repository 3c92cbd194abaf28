"""A batch in sections gives the whole one's results, and devices keep to their own sections.

Run as a script, this file takes four CPU devices for GPUs, and also lowers each program for CUDA.
"""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import dualjax
from dualjax import losses, recipe, sim
from dualjax.base import devices
from dualjax.base.backend import compiler_options
from dualjax.data.examples import Examples
from dualjax.packing import bands
from dualjax.packing.padding import pad_alike, to_batches
from dualjax.packing.sections import joined
from experiments.bench.kernels import KERNELS, made_up

FOUR_DEVICES = "--xla_force_host_platform_device_count=4"


@losses.term
def worst_and_spread(scores, hparams):
    """A user's own, and no sum over rows."""
    is_real = scores.batch.count > 0
    return jnp.where(is_real, scores.logit, -9).max() * scores.variance(scores.weight)


def by_hand(params, batch, hparams):
    """A user's own, which knows nothing of sections."""
    logits = (batch.contexts @ params.weights)[batch.context, batch.action]
    return batch.count @ logits**2 / batch.total


@pytest.mark.parametrize(("n_events", "n_items"), [(2, 5), (900, 60)])
def test_any_loss_reads_sections_as_the_whole_log(n_events, n_items, monkeypatch):
    monkeypatch.setattr(bands, "BANDS_FROM", 20)
    monkeypatch.setattr(bands, "CONTEXTS_PER_BAND", 30)
    log = made_up(n_events, n_items, 0.1)
    [batch] = joined(pad_alike(to_batches([Examples.of(log)], n_sections=3)), 3)
    assert n_items < 60 or jax.default_backend() != "cpu" or batch.bands is not None
    params = dualjax.models.Linear(np.random.default_rng(0).normal(0, 0.2, (60, n_items)), 0.0)
    table, logged = log.contexts @ params.weights, (log.context, log.action)
    z, w = table[logged], special.softmax(table, axis=1)[logged] / log.propensity
    expected = z.max() * w.var(ddof=1) + np.mean(z**2) - w @ log.reward / w.sum()
    found = jax.jit(worst_and_spread + by_hand + losses.snips)(params, batch)
    assert found == pytest.approx(expected, rel=1e-4)


def test_accelerators_share_a_large_fit_once_members_have_theirs(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 8)
    monkeypatch.setattr(devices, "on_cpu", lambda: True)
    assert devices.team_size(None, 10**9) == 1
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert [devices.team_size(None, n) for n in (10**5, 3 * 10**7, 10**9)] == [1, 3, 8]
    assert [devices.team_size(None, 10**9, members) for members in (2, 3, 50)] == [4, 2, 1]
    with jax.default_device(jax.local_devices()[0]):
        assert devices.team_size(None, 10**9) == 1
    with pytest.raises(dualjax.InputError, match="devices is 9, but JAX finds only"):
        devices.team_size(9, 0)


@pytest.mark.parametrize("settings", [{}, {"method": "cb", "solver": "minibatch"}])
def test_devices_is_refused_where_it_would_have_no_effect(settings):
    with pytest.raises(dualjax.InputError, match="devices"):
        dualjax.fit(made_up(30, 3), devices=2, **settings)


@pytest.mark.slow
def test_four_devices_split_the_rows_and_all_programs_lower_for_cuda():
    options = compiler_options("brief") | {"xla_backend_optimization_level": 0}
    flags = " ".join(f"--{name}={value}".lower() for name, value in options.items())
    variables = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": f"{flags} {FOUR_DEVICES}"}
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True, timeout=600)


def run_split(function, params, batch):
    """Devices exchange nothing but sums, and no array has all the rows or all the contexts."""
    program = jax.jit(function).lower(params, batch).compile()
    text = program.as_text()
    assert "all-reduce" in text and not re.search("all-gather|all-to-all|collective-perm", text)
    # A device's list of sparse entries may happen to be as long as all the contexts.
    for n, rest in ((len(batch.action), "[],]"), (len(batch.contexts.block), r",\d\d")):
        whole = re.findall(rf"\[(?:{n}|4,{n // 4}){rest}.*", text)
        assert not whole and re.search(rf"\b{n // 4}{rest}|\[{n // 4}\]", text), whole[:1]
    return program(params, batch)


def check_kernels():
    for name, kernel in KERNELS.items():
        if name == "factors":  # its routes are those of `tiles`
            continue
        loss = kernel.loss if name == "tables" else worst_and_spread + losses.ips  # compiles sooner
        log = kernel.log(1300)  # at which the contexts are not as many as the shared items
        value, _ = run_split(jax.value_and_grad(loss), *kernel.problem(log, 4))
        np.testing.assert_allclose(value, jax.jit(loss)(*kernel.problem(log)), 1e-4, err_msg=name)


def check_fits():
    loss, logs = losses.norm_poem + losses.poem, [made_up(n, 10) for n in (1100, 700)]
    whole = dualjax.fit_grid(logs, loss, l2=[0.1, 0.3], devices=1)

    def solve(params, batch):
        return dualjax.minimise(loss, params, batch, {"l2": 0.1})

    start = dualjax.models.Linear.start(12, 10, intercept=True, mean_reward=logs[0].mean_reward)
    split = run_split(solve, start, dualjax.pack(logs[0], like=whole[0], devices=4))
    np.testing.assert_allclose(split.loss, whole.loss[0, 0], 1e-4)

    # Members by rows: two teams of two devices, each with a vmap of two members.
    teams, put = set(), devices.put
    devices.put = lambda tree, team, **specs: teams.add(team) or put(tree, team, **specs)
    grid = dualjax.fit_grid(logs, loss, l2=[0.1, 0.3], devices=2)
    np.testing.assert_allclose(grid.loss, whole.loss, 1e-4)
    assert teams == {tuple(jax.devices()[:2]), tuple(jax.devices()[2:])}


class LoweredError(Exception):
    """Ends work whose program would take long to compile."""


def check_with_cuda():
    from jax._src.interpreters import mlir  # JAX has no public hook that sees every program

    lower, last = mlir.lower_jaxpr_to_module, None

    def lower_twice(name, *arguments, **settings):
        lower(name, *arguments, **settings | {"platforms": ("cuda",), "backend": None})
        if name == f"jit({last})":
            raise LoweredError
        return lower(name, *arguments, **settings)

    mlir.lower_jaxpr_to_module, jax.default_backend = lower_twice, lambda: "gpu"
    check_kernels()
    check_fits()
    log, world = made_up(300, 10), sim.World(10)
    for last, work in {  # noqa: B007
        "_solve": lambda: recipe.fit_path(recipe.make_folds(log), "dual", policy_weight=0.3),
        "_table_slope": lambda: recipe.with_policy_term(dualjax.fit(log), log),
        "step": lambda: dualjax.fit(log, "log_cb", negatives=8),
        "_advance": lambda: sim.simulate(world, "popularity", 10),
        "_run": lambda: sim.ab_test(world, ["popularity"], 10),
    }.items():
        with pytest.raises(LoweredError):
            work()


if __name__ == "__main__":
    check_with_cuda()
