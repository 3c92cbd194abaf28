"""The learners that are not losses, against linear algebra, scikit-learn and the simulator."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, sparse, special, stats

import dualjax
from dualjax import Log, sim
from dualjax.auto.regression import fit_slopes, with_ceiling
from dualjax.bayes import designs, reward_model
from dualjax.bayes.designs import principal_axes
from dualjax.data.examples import Examples
from dualjax.fitting.embedding import learn_embedding
from dualjax.solve import item_block
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.row_loss import RowLoss
from dualjax.solve.rows import Rows
from experiments.studies.rivals import RIVALS


def table_log(reward_of, n_events=4000, n_items=3, width=2, seed=0):
    random = np.random.default_rng(seed)
    x, action = random.normal(size=(n_events, width)), random.integers(0, n_items, n_events)
    return Log.from_arrays(x, action, reward_of(x, action, random))


def regress(log):
    design = designs.plain_design(log, log.contexts)
    return fit_slopes(design.prior(Likelihood.of(log.reward, log.count)), Rows.of(Examples.of(log)))


def test_the_posterior_mode_is_scipys():
    log = table_log(lambda x, a, r: r.random(len(a)) < 0.2 + 0.3 * (x[:, 0] * (a - 1) > 0), 500)
    found, x = regress(log), np.column_stack([np.ones(500), log.contexts - log.contexts.mean(0)])
    slopes, gaussian = found.posterior.model.terms["slopes"], found.posterior.gaussians["slopes"]

    def objective(flat):
        theta = flat.reshape(3, 3)
        z = (x * theta[log.action]).sum(1) + slopes.bias[0]
        penalty = ((theta - found.prior_mean) ** 2 / gaussian.prior_variance).sum() / 2
        return np.sum(np.logaddexp(0, z) - log.reward * z) + penalty

    best = optimize.minimize(objective, np.zeros(9)).x.reshape(3, 3)
    np.testing.assert_allclose(slopes.weights.T, best, atol=0.01)


@pytest.mark.parametrize("spread", [0.05, 1.0])
def test_the_evidence_finds_how_much_items_differ(spread):
    slopes = np.random.default_rng(1).normal(0, spread, 200)
    log = table_log(
        lambda x, a, r: 5 + slopes[a] * x[:, 0] + r.normal(0, 0.3, len(a)), 20_000, 200, 1
    )
    assert regress(log).spreads[1] == pytest.approx(slopes.std(), rel=0.25)


def test_pessimistic_ridge_formula(recogym_log):
    log = recogym_log
    policy = dualjax.fit(log, "pessimistic_ridge", ridge=2, pessimism=0.3)
    counts = log.contexts[log.context].toarray().astype(float)
    x = np.column_stack([counts / counts.sum(1, keepdims=True), np.ones(len(log))])
    for item in (0, 4, 9):
        rows = log.action == item
        inverse = np.linalg.inv(x[rows].T @ x[rows] + 2 * np.eye(11))
        bound = x @ inverse @ x[rows].T.dot(log.reward[rows]) - 0.3 * np.sqrt(
            (x @ inverse * x).sum(1)
        )
        np.testing.assert_allclose(policy.scores(counts)[:, item], bound, atol=1e-5)


def test_best_item_is_not_fooled_by_one_lucky_click():
    action = np.repeat([0, 1, 2], [1, 1000, 1000])
    reward = np.concatenate([[1], np.arange(1000) < 30, np.arange(1000) < 10])
    policy = dualjax.fit(Log.from_arrays(np.zeros((2001, 1)), action, reward), "best_item")
    assert policy.recommend([[0], [5]]).tolist() == [[1], [1]]


def test_principal_axes_are_the_singular_vectors():
    x = np.random.default_rng(0).normal(size=(500, 12)) * np.geomspace(10, 0.1, 12) + 3
    expected = np.linalg.svd(x - x.mean(0))[2][:3]
    for matrix in (x, sparse.csr_array(x)):
        axes = principal_axes(matrix.astype(np.float32), 3)
        np.testing.assert_allclose(
            np.abs(expected @ axes) / np.linalg.norm(axes, axis=0), np.eye(3), atol=0.01
        )


@pytest.mark.parametrize("n_items", [25, 300])
@pytest.mark.slow
def test_embeddings_recover_the_hidden_factors(n_items):
    world = sim.World(n_items, seed=1, bias_spread=0.5)
    log = sim.simulate(world, "uniform", 3000)
    learnt = learn_embedding(log, designs.scaled(log)[1].inputs, 8).items
    true = world.hidden.organic - world.hidden.organic.mean(0)
    residual = np.linalg.lstsq(learnt, true)[1].sum()
    assert residual < 0.25 * (true**2).sum()


@pytest.mark.slow
def test_auto_closes_most_of_the_gap_where_one_item_cannot():
    world = sim.World(25, seed=11, bias_spread=0.5)
    log = sim.simulate(world, "uniform", 8000)
    arms = {name: dualjax.fit(log, name) for name in ("auto", "best_item", "log_dual_bandit")}
    ctr = sim.ab_test(world, arms | {n: n for n in ("uniform", "skyline")}, 3000).to_frame()
    ctr = ctr.set_index("policy").ctr
    gap = (ctr - ctr.uniform) / (ctr.skyline - ctr.uniform)
    assert gap.auto > max(0.6, gap.log_dual_bandit, 2 * gap.best_item)
    assert "factors" in arms["auto"].notes[0]


def test_the_regression_bends_when_the_rewards_do(tmp_path):
    log = table_log(
        lambda x, a, r: 40 * a * np.sign(x[:, 0] * x[:, 1]) + r.normal(0, 20, len(a)), n_items=2
    )
    dualjax.recipe.regression(log).save(tmp_path / "p")
    policy, x = dualjax.load_policy(tmp_path / "p"), np.random.default_rng(5).normal(size=(1000, 2))
    assert np.mean(policy.recommend(x)[:, 0] == (x[:, 0] * x[:, 1] > 0)) > 0.9
    assert "linear regression" in policy.notes[0] and "hinges" in policy.notes[0]


def test_auto_without_features_picks_the_best_item():
    log = table_log(lambda x, a, r: r.random(len(a)) < 0.1 + 0.1 * (a == 1), width=0)
    assert dualjax.fit(log).recommend(np.zeros((1, 0))).tolist() == [[1]]


def test_cross_fitted_predictions_know_nothing_of_their_own_rewards():
    noise = table_log(lambda x, a, r: r.random(len(a)) < 0.5, 600, width=60)
    log = reward_model.with_predictions(Examples.of(noise), noise)
    left, right, _ = log.predicted
    own = (left @ right)[log.context, log.action]
    assert stats.pearsonr(own, log.reward, alternative="greater").pvalue > 0.01


@pytest.mark.parametrize("peer", ["sklearn_ipw", "vw_mtr", "vw_dr"])
def test_the_peers_at_their_defaults_learn(peer):
    pytest.importorskip("vowpalwabbit")
    x = np.random.default_rng(0).normal(size=(900, 3))
    best = x == x.max(axis=1, keepdims=True)
    people = sim.Observed(x[:600], best[:600], x[600:], best[600:])
    policy = RIVALS[peer].learner(people.simulate("uniform", 3000), 0)
    assert people.ab_test({peer: policy})[peer] > 0.6


def test_another_tools_model_is_called_back_in_the_simulator():
    class Outside:
        def scores(self, inputs):
            return np.asarray(inputs) @ np.eye(10)

    world = sim.World(10)
    log = sim.simulate(world, "uniform", 20)
    ours = dualjax.Policy.from_params(dualjax.models.Linear(np.eye(10), 0.0), log)
    theirs = replace(ours, params=Outside())
    arms = sim.ab_test(world, [ours, theirs], 300)
    assert arms[1].ctr == pytest.approx(arms[0].ctr, rel=0.02)


@pytest.mark.parametrize("step", ["ablation_factors", "ablation_auto_dual"])
@pytest.mark.slow
def test_ablation_steps_beat_the_logger(step):
    world = sim.World(10)
    policy = RIVALS[step].learner(sim.simulate(world, "uniform", 1000), 0)
    assert sim.ab_test(world, [policy], 1000)[0].ctr > 0.015


@pytest.mark.parametrize("ceiling", [0.05, 0.8])
def test_the_capped_link_is_a_binomial_likelihood_that_touches_the_plain_one(ceiling):
    events, reward = np.array([1.0, 30, 200]), np.array([1.0, 0, 7])
    link = Likelihood.of(reward / events, events)._replace(ceiling=ceiling)
    level, steepness, offset = (
        link.level,
        float(link.hparams["steepness"]),
        float(link.hparams["offset"]),
    )

    def rate(score):
        return ceiling * special.expit(steepness * score + offset)

    def slope(function, score):
        return (function(score + 1e-5) - function(score - 1e-5)) / 2e-5

    def likelihood(score):
        return stats.binom.logpmf(reward, events, rate(score)) - np.log(
            special.comb(events, reward)
        )

    score = np.array([-6.0, -4, -1])
    value, gradient, hessian = RowLoss.of(link, reward / events, events)(score)
    assert -value == pytest.approx(likelihood(score).sum(), rel=1e-4)
    np.testing.assert_allclose(-gradient, slope(likelihood, score), rtol=1e-3)
    fisher = events * slope(rate, score) ** 2 / (rate(score) * (1 - rate(score)))
    np.testing.assert_allclose(hessian.ravel(), fisher, rtol=1e-3)
    assert rate(level) == pytest.approx(special.expit(level), rel=1e-5)
    assert slope(rate, level) == pytest.approx(slope(special.expit, level), rel=1e-5)


@pytest.mark.parametrize("ceiling", [0.1, 1])
def test_auto_finds_a_ceiling_only_where_there_is_one(ceiling):
    def clicks(x, action, random):
        offset = -3 * (ceiling == 1)
        return random.random(len(x)) < ceiling * special.expit(offset + 2 * x[:, 0] * (action - 1))

    log = table_log(clicks, 30_000, width=1)
    found = with_ceiling(regress(log), Rows.of(Examples.of(log))).posterior.likelihood.ceiling
    assert found == pytest.approx(ceiling, rel=0.25)


def test_passing_over_a_few_items_at_a_time_changes_nothing(monkeypatch):
    log = table_log(lambda x, a, r: x[:, 0] * a + r.normal(size=len(a)), 900, 9)
    log = log.select((log.action != 0) & (log.action != 4))  # items without events
    whole = regress(log)
    monkeypatch.setattr(item_block, "NUMBERS_PER_CHUNK", 150)
    pieces = regress(log)
    found, expected = (each.posterior.weights["slopes"] for each in (pieces, whole))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert pieces.evidence == pytest.approx(whole.evidence, rel=1e-5)


@pytest.mark.parametrize("method", ["auto", "blob", "doubly_robust"])
def test_scaling_a_large_log_a_few_rows_at_a_time_changes_nothing(method, monkeypatch):
    log = table_log(lambda x, a, r: x[:, 0] * a + r.normal(size=len(a)), 400, width=3)
    log = replace(log, propensity=np.full(400, 1 / 3))
    whole = dualjax.fit(log, method).scores(log)
    monkeypatch.setattr(designs, "LAZY_FROM", 0)
    np.testing.assert_allclose(dualjax.fit(log, method).scores(log), whole, atol=1e-3)
