"""A user's model is fitted, gridded, tested, saved and loaded like one of ours."""

import json
import subprocess
import sys
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import dualjax
from dualjax import InputError, fit, load_policy, losses, models, sim

ITEMS = 60  # enough for contexts to be packed as sparse


class Damped(NamedTuple):
    head: jax.Array
    bias: jax.Array

    def embed(self, contexts):
        assert isinstance(contexts, jax.Array)
        return jnp.log1p(contexts)

    @property
    def penalised(self):
        return (self.head,)


@jax.tree_util.register_dataclass
@dataclass
class Picky:
    """With arrays that are not to be trained, and a static field."""

    columns: jax.Array
    layers: dict
    bias: jax.Array
    power: float = field(metadata={"static": True})

    def embed(self, contexts):
        return contexts[:, self.columns] ** self.power

    head = property(lambda self: self.layers["last"][0])
    penalised = property(lambda self: self.layers["last"])


class Network(eqx.Module):
    body: eqx.nn.MLP
    head: jax.Array
    bias: jax.Array

    def __init__(self, n_features, n_items, seed=0, activation=jax.nn.tanh):
        self.body = eqx.nn.MLP(n_features, 4, 8, 1, activation, key=jax.random.key(seed))
        self.head, self.bias = jnp.zeros((4, n_items)), jnp.zeros(n_items)

    def embed(self, contexts):
        return jax.vmap(self.body)(jnp.log1p(contexts))

    @property
    def penalised(self):
        return (self.head,)


def starts():
    return {
        "damped": Damped(np.zeros((ITEMS, ITEMS), int), 0),
        "picky": Picky(
            np.arange(0, ITEMS, 2), {"last": [np.zeros((30, ITEMS))]}, np.zeros(ITEMS), 0.5
        ),
        "network": Network(ITEMS, ITEMS),
    }


@pytest.fixture(scope="module")
def log():
    return sim.simulate(sim.World(ITEMS), "uniform", 200)


@pytest.mark.slow
def test_it_reaches_the_optimum_of_the_same_model_built_in(log):
    mine = dualjax.fit_grid([log, log], "log_cb", model=starts()["damped"], l2=[10, 30])
    ours = dualjax.fit_grid([log, log], "log_cb", scale="log", l2=[10, 30])
    assert (mine.status == "converged").all()
    np.testing.assert_allclose(mine.loss, ours.loss, rtol=1e-4)


@pytest.mark.parametrize("solver", [{"max_iterations": 15}, {"solver": "minibatch", "epochs": 2}])
@pytest.mark.parametrize("name", ["damped", "picky", "network"])
@pytest.mark.slow
def test_it_learns_serves_and_survives_its_file(name, solver, log, tmp_path):
    start = starts()[name]
    policy = fit(log, "log_cb", model=start, l2=0.1, **solver)
    loss = losses.log_cb(policy.params, dualjax.pack(log))
    assert type(policy.params) is type(start) and loss < losses.log_cb(
        dualjax.Policy.from_params(start, log).params, dualjax.pack(log)
    )
    counts = log.contexts[:5].toarray()
    expected = policy.params.embed(jnp.asarray(counts)) @ policy.params.head + policy.params.bias
    policy.save(tmp_path / "p")
    for loaded in (load_policy(tmp_path / "p"), load_policy(tmp_path / "p", model=start)):
        np.testing.assert_allclose(loaded.scores(sparse.csr_array(counts)), expected, atol=1e-5)
        assert loaded.hparams == policy.hparams
    arms = sim.ab_test(sim.World(ITEMS), [policy, loaded], 50)
    assert arms[0] == arms[1]
    with zipfile.ZipFile(tmp_path / "p") as archive:
        assert all(name.endswith((".npy", ".json")) for name in archive.namelist())


def test_a_class_makes_a_start_for_each_seed_and_works_under_a_plain_vmap(log):
    grid = dualjax.fit_grid(log, "log_cb", model=Network, seed=[0, 1], max_iterations=1)
    assert grid.loss[0] != grid.loss[1]
    start, batch = Network(ITEMS, ITEMS), dualjax.pack(log)

    def solve(l2):
        return dualjax.minimise(losses.log_cb, start, batch, {"l2": l2}, max_iterations=10)

    found = jax.jit(jax.vmap(solve))(np.array([0.1, 1e4]))
    loose = jax.tree.map(lambda leaf: leaf[0], found).params
    assert found.loss[0] < found.loss[1] and loose.body.activation is jax.nn.tanh


def test_a_subclass_of_ours_is_not_taken_for_ours(log):
    class Squashed(models.Linear):
        def embed(self, contexts):
            return jnp.log1p(contexts)

    weights, batch = models.Linear.start(ITEMS, ITEMS), dualjax.pack(log)
    assert losses.likelihood(Squashed(*weights), batch) == losses.likelihood(
        Damped(*weights), batch
    )


def test_a_function_of_its_own_needs_an_instance_to_load_into(log, tmp_path):
    start = Network(ITEMS, ITEMS, activation=lambda x: x * jnp.abs(x))
    policy = fit(log, "log_cb", model=start, max_iterations=5)
    policy.save(path := tmp_path / "p")
    np.testing.assert_array_equal(load_policy(path, model=start).scores(log), policy.scores(log))
    for model, message in [
        (None, "holds functions or objects of its own; pass an instance"),
        (Network(ITEMS, ITEMS), "no longer scores as it did"),
        (Network(ITEMS, 7), "has arrays of shapes"),
    ]:
        with pytest.raises(InputError, match=message):
            load_policy(path, model=model)


@pytest.mark.slow
def test_the_command_is_told_where_the_class_is(log, tmp_path):
    policy = fit(log, "log_cb", model=Network, max_iterations=5)
    policy.save(tmp_path / "p")
    dualjax.write_log(log.select(slice(50)), tmp_path / "log.csv")
    command = [sys.executable, "-m", "dualjax", "recommend", tmp_path / "p", tmp_path / "log.csv"]
    folder = {"cwd": Path(__file__).parent, "capture_output": True, "text": True}
    refused = subprocess.run(command, **folder)
    assert (
        refused.returncode == 2
        and "has not imported" in refused.stderr
        and "--model" in refused.stderr
    )
    served = subprocess.run([*command, "--model", "test_own_model:Network"], **folder)
    assert served.stdout.splitlines()[1].split(",")[2] == str(
        policy.recommend(tmp_path / "log.csv")[0, 0]
    )


@pytest.mark.parametrize(
    "node",
    [
        {"class": "subprocess:Popen", "fields": {}},
        {"class": "this:s", "fields": {}},
        {"function": "eval"},
    ],
)
def test_a_file_cannot_name_anything_else(node, log, tmp_path):
    dualjax.Policy.from_params(starts()["damped"], log).save(tmp_path / "p")
    with zipfile.ZipFile(tmp_path / "p") as old, zipfile.ZipFile(tmp_path / "q", "w") as new:
        header = json.loads(old.read("header.json"))
        header["params"]["tree"]["fields"]["bias"] = node
        for name in old.namelist():
            new.writestr(name, json.dumps(header) if name == "header.json" else old.read(name))
    with pytest.raises(InputError):
        load_policy(tmp_path / "q")
    assert "this" not in sys.modules


class Bare(NamedTuple):
    head: jax.Array
    bias: float

    def embed(self, contexts):
        return contexts


class NoTree:
    head, bias, embed = np.zeros((ITEMS, ITEMS)), 0.0, Bare.embed


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"w": np.zeros(3)}, "it has no embed"),
        (NoTree(), "is no pytree"),
        (Bare(np.zeros((3, ITEMS)), 0.0), "must map 60 features to 60 items"),
        (Bare(np.zeros((ITEMS, ITEMS)), 0.0), "need the model's `penalised`"),
    ],
)
def test_what_a_model_lacks_is_named(model, message, log):
    with pytest.raises(InputError, match=message):
        fit(log, "log_cb", model=model, l2=1)
