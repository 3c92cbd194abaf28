"""Every estimator under `jit`, `vmap` and `grad`, against itself in NumPy's float64."""

import inspect

import jax
import numpy as np
import pytest

import dualjax
from dualjax import InputError, losses, ope

RANDOM = np.random.default_rng(0)
P, TARGET, Q, EXPECTED = RANDOM.uniform(0.1, 1, (4, 40))
REWARD, COUNT = RANDOM.integers(0, 2, 40), RANDOM.integers(0, 4, 40)
NAMES = [n for n in ope.__all__ if getattr(ope, n).__module__ == "dualjax.ope.estimators"]


def value(name, target, parameter):
    estimator = getattr(ope, name)
    arguments = ope.Feedback(REWARD, P, target, Q, EXPECTED, COUNT), parameter, EXPECTED
    found = estimator(*arguments[: len(inspect.signature(estimator).parameters)])
    return getattr(found, "value", found)


@pytest.mark.parametrize("name", NAMES)
def test_it_traces(name):
    parameters, h = np.array([0.3, 0.9]), 1e-6
    exact = [value(name, TARGET, parameter) for parameter in parameters]
    assert np.asarray(exact).dtype == np.float64
    over_parameters = jax.jit(jax.vmap(lambda parameter: value(name, TARGET, parameter)))
    np.testing.assert_allclose(over_parameters(parameters), exact, rtol=1e-4)
    found, gradient = jax.jit(jax.value_and_grad(lambda t: value(name, t, 0.9)))(TARGET)
    slopes = [(value(name, TARGET + h * step, 0.9) - exact[1]) / h for step in np.eye(40)]
    assert found == pytest.approx(exact[1], rel=1e-4)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-3, atol=1e-5)


def test_feedback_is_a_pytree_and_estimate_traces_its_value():
    many = [ope.Feedback(REWARD, P, target, count=COUNT) for target in (TARGET, Q)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *many)
    found = jax.jit(jax.vmap(lambda feedback: ope.estimate(ope.snips(feedback))))(stacked)
    weights = COUNT * np.stack([TARGET, Q]) / P
    np.testing.assert_allclose(found.value, weights @ REWARD / weights.sum(1), rtol=1e-5)
    assert found.value[0] == pytest.approx(ope.estimate(ope.snips(many[0])).value, rel=1e-5)
    assert np.isnan(found.low).all()


def test_plain_arrays_are_still_checked_beside_traced_ones():
    for propensity, message in ((0 * P, "above 0"), (P[1:], "for each event")):
        with pytest.raises(InputError, match=message):
            jax.jit(lambda target, p=propensity: ope.Feedback(REWARD, p, target))(TARGET)


def test_an_estimator_is_a_loss(recogym_log):
    @losses.term
    def smooth_ips(scores, hparams):
        return -ope.subgaussian_ips(scores.feedback, hparams["power"]).value

    log = recogym_log
    policy = dualjax.fit(log, smooth_ips, power=0.1, max_iterations=20)
    w = policy.probabilities(log)[np.arange(len(log)), log.action] / log.propensity
    assert -policy.loss == pytest.approx(np.mean(log.reward * w / (0.9 + 0.1 * w)), rel=1e-4)
    assert -policy.loss > log.mean_reward
