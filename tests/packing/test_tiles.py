"""The tiled product against SciPy's, under every transformation that a user may apply."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special

import dualjax
from dualjax import losses, sim
from dualjax.packing import bands
from dualjax.packing.matrix import pair_scores, to_pairs
from dualjax.packing.padding import padded_length, stack
from dualjax.packing.tiles import Tiled
from dualjax.solve import minimise as minimising


def counts(seed, shape, largest=9):
    random = np.random.default_rng(seed)
    return random.integers(1, largest + 1, shape) * (random.random(shape) < 0.3)


@settings(max_examples=8)
@given(
    st.integers(1, 70),
    st.sampled_from([1, 16]),
    st.sampled_from([(255, 1), (256, 1), (70_000, 1), (9, -0.5)]),
)
def test_pair_scores_and_their_gradient(n_rows, lanes, values):
    x, random = counts(n_rows, (n_rows, 20)).astype(float), np.random.default_rng(0)
    x[0, 0] = values[0]
    x *= values[1]
    action, weights = random.integers(3, size=n_rows), random.normal(size=(20, 3))
    context, bias, slope = random.permutation(n_rows), random.random(3), random.normal(size=n_rows)
    pairs, x = to_pairs(sparse.csr_array(x), context, action, 3, lanes), x[context]
    scores, back = jax.vjp(lambda w, b: pair_scores(w, b, n_rows, pairs), weights, bias)
    np.testing.assert_allclose(scores, (x @ weights + bias)[np.arange(n_rows), action], 1e-4, 1e-3)
    by_item, found = np.eye(3)[action] * slope[:, None], back(jnp.asarray(slope))
    np.testing.assert_allclose(found[0], x.T @ by_item, 1e-4, 1e-3)
    np.testing.assert_allclose(found[1], by_item.sum(0), 1e-4, 1e-3)


@pytest.mark.parametrize("largest", [256, 510, 511, 3000])
def test_a_rare_large_count_leaves_the_values_in_bytes(largest):
    x = counts(0, (40, 20))
    x[7, 3] = largest
    tiled, table = Tiled.of(sparse.csr_array(x)), np.random.default_rng(0).normal(size=(20, 2))
    assert tiled.backward.value[0].dtype == np.uint8
    product, back = jax.vjp(lambda table: tiled.times(table, 40), table)
    np.testing.assert_allclose(product, x @ table, 1e-4, 1e-4)
    np.testing.assert_allclose(back(product)[0], x.T @ x @ table, 1e-3, 1e-2)


def test_members_share_one_pass_or_bring_their_own_matrix():
    x, tables = counts(0, (30, 20)), np.random.default_rng(1).normal(size=(2, 20, 3, 5))
    tiled = Tiled.of(sparse.csr_array(x))

    def square(table, tiled=tiled):
        return (tiled.times(table, 30) ** 2).sum() / 2

    nested = jax.vmap(jax.vmap(jax.grad(square), 1, 1))
    expected = np.einsum("ij,ajbk->aibk", x.T @ x, tables)
    np.testing.assert_allclose(nested(tables), expected, 1e-3, 1e-2)
    assert str(jax.make_jaxpr(nested)(tables)).count("tiled_product") == 2
    both, table = stack([tiled, Tiled.of(sparse.csr_array(2 * x))]), tables[0, :, 0]
    summed = jax.grad(lambda table: jax.vmap(square, (None, 0))(table, both).sum())
    np.testing.assert_allclose(summed(table), 5 * x.T @ x @ table, 1e-3, 1e-2)
    np.testing.assert_allclose(jax.hessian(square)(table[:, :1])[:, 0, :, 0], x.T @ x, 1e-5)


@pytest.mark.parametrize("n_items", [10, 70])
def test_strips_of_view_counts_give_the_dense_result(n_items):
    log = sim.simulate(sim.World(n_items), "popularity", 60)
    columns = log.action, log.reward, log.propensity
    dense = dualjax.Log.from_arrays(log.contexts[log.context].toarray(), *columns, items=n_items)
    in_strips, plain = dualjax.pack(log), dualjax.pack(dense, merge=False)
    assert plain.pairs is None and (jax.default_backend() != "cpu" or in_strips.pairs.lanes == 16)
    gradient = jax.jit(jax.value_and_grad(losses.log_dual_bandit + losses.banditnet))
    start = dualjax.models.Linear.start(n_items, n_items)
    ours, theirs = (jax.tree.leaves(gradient(start, batch)) for batch in (in_strips, plain))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=1e-4)


def test_a_vmap_in_turn_stops_paying_for_a_finished_member(recogym_log, monkeypatch):
    monkeypatch.setattr(minimising, "IN_TURN_FROM", 0)
    batch, start, calls = dualjax.pack(recogym_log), dualjax.models.Linear.start(10, 10), []

    def solve(pull, iterations):
        def loss(params, batch, hparams):  # it closes over what is mapped
            jax.debug.callback(calls.append, params.bias)
            return losses.log_cb(params, batch) + pull * (params.weights**2).sum()

        return dualjax.minimise(loss, start, batch, max_iterations=iterations)

    found = jax.block_until_ready(jax.vmap(solve)(np.array([1.0, 0.1]), np.array([2, 30])))
    jax.effects_barrier()
    assert jax.default_backend() != "cpu" or len(calls) == found.evaluations.sum()
    np.testing.assert_allclose(found.loss[1], solve(0.1, 30).loss, rtol=1e-3)


@pytest.mark.parametrize("pad", [False, True])
def test_contexts_without_any_count(pad):
    log = dualjax.Log.from_arrays(sparse.csr_array((3, 60)), [0, 1, 1], [1, 0, 1], [0.5] * 3)
    start = dualjax.models.Linear(np.ones((60, 2), np.float32), 0.0)
    value, slope = jax.value_and_grad(losses.log_dual_bandit)(start, dualjax.pack(log, pad=pad))
    assert value == pytest.approx(1.05 * np.log(2), rel=1e-5) and not slope.weights.any()


@pytest.mark.parametrize("n_items", [10, 70])
@pytest.mark.parametrize("pad", [False, True])
def test_each_route_to_the_softmax_gives_scipys(n_items, pad, monkeypatch):
    monkeypatch.setattr(bands, "BANDS_FROM", 20)
    monkeypatch.setattr(bands, "CONTEXTS_PER_BAND", 20)
    logs = [sim.simulate(sim.World(n_items), "uniform", n_users) for n_users in (60, 90)]
    both, random = dualjax.pack(logs, pad=pad), np.random.default_rng(0)
    if n_items == 70 and jax.default_backend() == "cpu":
        assert both.bands is not None and both.clicked.bands is not None
    params = dualjax.models.Linear(random.normal(0, 0.1, (n_items,) * 2), random.random(n_items))
    gradient = jax.vmap(jax.value_and_grad(losses.pil_iml), (None, 0, None))
    values, slopes = jax.jit(gradient)(params, both, {"iml": 2.0})
    for j, log in enumerate(logs):
        x, shown = log.contexts[log.context].toarray(), np.eye(n_items)[log.action]
        table = special.log_softmax(x @ params.weights + params.bias, axis=1)
        weight = log.reward / log.propensity / log.reward.sum() + 2 / len(log)
        expected = 2 * np.log(log.propensity).mean() - weight @ (table * shown).sum(1)
        residual = weight[:, None] * (np.exp(table) - shown)
        np.testing.assert_allclose(values[j], expected, 1e-4)
        np.testing.assert_allclose(slopes.weights[j], x.T @ residual, 1e-3, 1e-3)
        np.testing.assert_allclose(slopes.bias[j], residual.sum(0), 1e-3, 1e-3)


def test_a_sum_in_one_pass_has_the_derivatives_of_the_plain_one(monkeypatch):
    monkeypatch.setattr(bands, "BANDS_FROM", 20)
    monkeypatch.setattr(bands, "CONTEXTS_PER_BAND", 20)
    batch = dualjax.pack(sim.simulate(sim.World(60), "popularity", 40))
    assert batch.bands is not None or jax.default_backend() != "cpu"
    start = dualjax.models.Linear.start(60, 60, intercept=True)

    def plain(params, batch, hparams):
        scores = losses.Scores(params, batch)
        weight = jnp.exp(scores.logged(scores.log_probabilities)) / scores.propensity
        return -scores.sum((scores.reward - hparams["baseline"]) * weight) / scores.clicked.total

    def derivatives(loss):
        gradient = jax.value_and_grad(lambda p, b: loss(p, batch, {"baseline": b}), (0, 1))
        return jax.tree.leaves(jax.jit(lambda *x: jax.jvp(gradient, x, x))(start, 0.1))

    for ours, theirs in zip(derivatives(losses.banditnet), derivatives(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-4)


@given(st.integers(512, 10**7), st.sampled_from([4, 16]))
def test_rows_and_their_strips_pad_alike(n_strips, per_doubling):
    padded = padded_length(n_strips, per_doubling)
    assert n_strips <= padded <= n_strips * (1 + 1 / per_doubling)
    assert padded_length(16 * n_strips - 7, per_doubling) == 16 * padded


def test_no_bands_where_one_context_would_pad_them_all():
    even = np.arange(20_000)
    assert bands.band_count(even) == 16
    assert bands.band_count(np.append(even, np.zeros(5000, int))) == 0
