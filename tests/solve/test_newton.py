"""The Newton solver, against SciPy and against itself on other arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import dualjax
from dualjax import InputError, losses, models, recipe, sim
from dualjax.solve.rows import Rows

X = np.random.default_rng(0).normal(size=(1200, 2))
ITEM = np.random.default_rng(1).integers(3, size=1200)
SLOPES = np.array([[1.0, -1, 0], [0.5, 0, -1]])
START = models.Linear(np.zeros((2, 3), np.float32), 0.0)


def packed(reward, rows=slice(None)):
    log = dualjax.Log.from_arrays(X, ITEM, reward, np.full(1200, 1 / 3))
    return dualjax.pack(log.select(rows))


@losses.term(rewards=(0, 1))
def probit(scores, hparams):
    sign = 2 * scores.reward - 1
    return -scores.mean(jax.scipy.stats.norm.logcdf(hparams["steepness"] * sign * scores.logit))


@losses.term
def poisson(scores, hparams):
    return scores.mean(jnp.exp(scores.logit) - scores.reward * scores.logit)


TRUTH = (X @ SLOPES)[np.arange(1200), ITEM]
CLICKS = np.random.default_rng(2).random(1200) < special.expit(TRUTH)
COUNTS = np.random.default_rng(3).poisson(np.exp(TRUTH))


@pytest.mark.parametrize(
    "loss, hparams, reward, formula",
    [
        (probit, {"steepness": 0.5}, CLICKS, lambda z, r: -stats.norm.logcdf((r - 0.5) * z)),
        (poisson, {}, COUNTS, lambda z, r: np.exp(z) - r * z),
        (losses.squared_error, {}, 50 * TRUTH + 9, lambda z, r: (z - r) ** 2 / 2),
        (losses.ips_likelihood, {}, CLICKS, lambda z, r: 3 * (np.logaddexp(0, z) - r * z)),
    ],
    ids=["probit", "poisson", "squared_error", "ips_likelihood"],
)
def test_it_nears_scipys_optimum_of_the_loss_that_it_is_handed(loss, hparams, reward, formula):
    found = dualjax.newton(loss, START, batch := packed(reward), hparams)

    def objective(flat):
        z = (X @ flat[:6].reshape(2, 3) + flat[6:])[np.arange(1200), ITEM]
        return formula(z, reward).mean()

    best = optimize.minimize(objective, np.zeros(9)).x  # which the prior shrinks a little
    ours = np.append(found.params.weights, found.params.bias)
    np.testing.assert_allclose(ours, best, atol=0.1 * np.abs(best).max())
    assert found.status == dualjax.Status.CONVERGED and type(found.params) is models.Linear
    assert found.loss == pytest.approx(
        float(loss(found.params, batch, hparams)), rel=1e-3, abs=1e-3
    )


def test_a_posterior_stands_for_its_events():
    first = dualjax.newton(losses.likelihood, START, packed(CLICKS, slice(600)))
    rest = packed(CLICKS, slice(600, None))
    both = dualjax.newton(losses.likelihood, first.params, rest, earlier=first.posterior)
    whole = dualjax.newton(losses.likelihood, START, packed(CLICKS))
    np.testing.assert_allclose(both.params.weights, whole.params.weights, atol=0.04)


def test_crosses_and_slots_come_back_in_their_own_types():
    log = sim.Shop(100, 3, n_slots=3).simulate("uniform", 1500)
    like = recipe.regression(log)
    x, z, p = like.encoder.widths
    crosses = models.Crosses.start(x, z, n_pair_features=p, n_numbers=like.encoder.n_numbers)
    start = models.Positioned(crosses, np.zeros(3, np.float32))
    found = dualjax.newton(losses.likelihood, start, batch := dualjax.pack(log, like=like))
    level = crosses._replace(bias=np.float32(special.logit(log.mean_reward)))
    assert jax.tree.structure(found.params) == jax.tree.structure(start)
    np.testing.assert_allclose(found.params.seen, like.position_bias, atol=0.05)
    assert found.loss == pytest.approx(float(losses.likelihood(found.params, batch)), rel=1e-3)
    assert found.loss < 0.97 * losses.likelihood(start._replace(model=level), batch)


@pytest.mark.parametrize(
    "loss, params, hparams, message",
    [
        (losses.log_cb, START, {}, "for a policy term, l2 or prior, use minimise"),
        (losses.likelihood, START, {"l2": 1.0}, "use minimise"),
        (probit, START, {}, "needs the hyperparameter 'steepness'"),
        (losses.likelihood, models.MLP.start(2, 3), {}, "newton takes no MLP"),
    ],
)
def test_what_it_cannot_solve_is_refused(loss, params, hparams, message):
    with pytest.raises(InputError, match=message):
        dualjax.newton(loss, params, packed(CLICKS), hparams)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["slopes", "crosses"])
def test_its_passes_give_the_same_on_jax_arrays(kind, monkeypatch):
    """As they run on an accelerator."""
    random = np.random.default_rng(0)
    columns = {"age": X[:, 0], "town": random.choice(["a", "b"], 1200), "item": ITEM}
    log = dualjax.read_log(pd.DataFrame(columns | {"click": CLICKS}))
    in_numpy = recipe.regression(log, terms=kind)
    monkeypatch.setattr(Rows, "xp", jnp)
    in_jax = recipe.regression(log, terms=kind)
    np.testing.assert_allclose(in_jax.scores(log), in_numpy.scores(log), atol=0.02)
    np.testing.assert_allclose(in_jax.deviations(log), in_numpy.deviations(log), atol=0.01)
