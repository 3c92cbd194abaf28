"""`auto` on tables, and its parts, against SciPy and against logs whose truth is known."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, special

import dualjax
from dualjax import InputError, Log, fit, load_policy, losses, models, recipe
from experiments.studies import tables


def drawn(x, rates, seed=0):
    random = np.random.default_rng(seed)
    n, n_items = rates.shape
    action = random.integers(n_items, size=n)
    click = random.random(n) < rates[np.arange(n), action]
    return Log.from_arrays(x, action, click, np.full(n, 1 / n_items))


X = np.random.default_rng(1).normal(size=(2000, 4))
LINEAR = drawn(X, special.expit(X - 1))


def test_a_step_of_a_path_reaches_scipys_optimum_of_the_dual_bandit():
    folded = recipe.make_folds(LINEAR)
    *_, step, _ = recipe.fit_path(folded, "dual", policy_weight=0.3, widths=[0.5] * 8)
    x, rows, a, r = (
        X / X.std(axis=0) / 2 - (X / X.std(axis=0) / 2).mean(0),
        np.arange(2000),
        LINEAR.action,
        LINEAR.reward,
    )

    def objective(flat):
        own, shared = flat[:16].reshape(4, 4), flat[16:].reshape(4, 1)
        table = x @ (own + shared) + step.model.bias
        z = table[rows, a]
        policy = -r @ special.log_softmax(table, axis=1)[rows, a]
        prior = (own**2).sum() / 0.5**2 + (shared**2).sum() / 0.25**2
        return np.sum(np.logaddexp(0, z) - r * z) + 0.3 * policy + prior / 2

    best = optimize.minimize(objective, np.zeros(20)).x
    np.testing.assert_allclose(
        step.model.head, best[:16].reshape(4, 4) + best[16:, None], atol=0.02
    )


def test_held_out_scores_know_nothing_of_their_own_rewards():
    wide = np.random.default_rng(2).normal(size=(2000, 4))
    folded = recipe.make_folds(drawn(wide, np.full((2000, 4), 0.5)))
    curves = recipe.kernel_features(folded.inputs)
    [step] = recipe.fit_path(folded, "loose", features=curves, widths=[30.0])
    assert step.loss > np.log(2) + 0.05  # its training loss is far below


def test_auto_is_its_public_parts_and_survives_its_file(tmp_path):
    folded = recipe.make_folds(LINEAR)
    fits = recipe.fit_path(folded, "linear", prior="adapted")
    narrowest = min(fits, key=lambda each: each.loss).width / 2
    widths = [width for width in 0.125 * 2.0 ** np.arange(11) if width >= narrowest]
    fits += recipe.fit_path(folded, "low-rank", prior="low_rank", widths=widths)
    curves = recipe.kernel_features(folded.inputs)
    fits += recipe.fit_path(folded, "curved", features=curves, policy_weight=0.3, widths=widths)
    policy = fit(LINEAR)
    np.testing.assert_allclose(recipe.blend(folded, fits).scores(X), policy.scores(X), atol=1e-4)
    assert np.mean(policy.recommend(X)[:, 0] == X.argmax(1)) > 0.85
    assert "the policy term has a mean weight" in policy.notes[-1]
    policy.save(tmp_path / "p")
    loaded = load_policy(tmp_path / "p")
    np.testing.assert_array_equal(loaded.scores(X), policy.scores(X))
    np.testing.assert_array_equal(loaded.deviations(X), policy.deviations(X))
    assert "no propensities" in fit(replace(LINEAR, propensity=None)).notes[-1]


def test_the_blend_leans_to_the_family_that_is_right():
    checks = 0.1 + 0.6 * ((X[:, :1] * X[:, 1:2] > 0) == (np.arange(4) % 2))
    policy = fit(drawn(X, checks))
    share = {note.partition(":")[0]: note.split()[1] for note in policy.notes[1:4]}
    assert int(share["curved"].rstrip("%,")) > 50
    assert checks[np.arange(2000), policy.recommend(X)[:, 0]].mean() > 0.58


def test_wide_sparse_inputs_stay_sparse_and_dense_copies_agree():
    words = sparse.random_array((2000, 400), density=0.02, rng=0, format="csr").sign()
    rates = 0.05 + 0.8 * (words[:, :40].toarray().reshape(2000, 4, 10).sum(2) > 0)
    log = drawn(words, rates)
    assert sparse.issparse(recipe.make_folds(log).inputs)
    assert sparse.issparse(recipe.make_folds(drawn(words.toarray(), rates)).inputs)
    policy = fit(log)
    assert rates[np.arange(2000), policy.recommend(words)[:, 0]].mean() > 0.9 * rates.max(1).mean()
    np.testing.assert_allclose(policy.scores(words.toarray()), policy.scores(words), atol=5e-3)


def shop(n=6000, seed=0):
    """Revenue that depends on a wide category, on a number, and on whether that number is there."""
    random = np.random.default_rng(seed)
    town = np.minimum(random.zipf(1.3, n), 3000 + random.integers(2000, size=n))
    income, item = random.lognormal(10, 0.3, n), random.integers(3, size=n)
    income[random.random(n) < 0.3] = np.nan
    best = np.where(np.isnan(income), 0, np.where((town == 1) | (income > 30_000), 1, 2))
    revenue = (random.random(n) < np.where(item == best, 0.5, 0.1)) * random.lognormal(3, 0.5, n)
    columns = {"town": [f"t{j}" for j in town], "income": income, "item": item, "reward": revenue}
    return pd.DataFrame(columns | {"propensity": 1 / 3}), best


@pytest.mark.filterwarnings("ignore:.*training never saw")
@pytest.mark.slow
def test_gaps_wide_categories_and_revenue(tmp_path):
    (training, _), (test, best) = shop(), shop(seed=1)
    training.to_csv(tmp_path / "log.csv", index=False)
    fit(tmp_path / "log.csv").save(tmp_path / "p")
    policy = load_policy(tmp_path / "p")
    assert policy.schema.width > 400 and np.mean(policy.recommend(test)[:, 0] == best) > 0.85
    logged = policy.scores(test)[np.arange(len(test)), test["item"]]
    assert logged.mean() == pytest.approx(test.reward.mean(), rel=0.2)  # scores are revenues
    assert dualjax.evaluate(test, policy, estimators=()).verdict == "better"


@pytest.mark.parametrize("method", ["log_cb", "best_item", "pessimistic_ridge", "blob"])
@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_every_kind_of_method_takes_gaps_in_training_and_in_serving(method, form):
    x = np.where(np.arange(2000)[:, None] % 7 == [0, 9, 9, 9], np.nan, X)
    policy = fit(replace(LINEAR, contexts=form(x.astype(np.float32))), method)
    gap, mean = [[0, np.nan, 0, 0]], [[0, X[:, 1].mean(), 0, 0]]
    np.testing.assert_allclose(policy.scores(form(np.array(gap))), policy.scores(mean), atol=1e-5)
    assert np.isfinite(policy.scores(x)).all()


@pytest.mark.slow
def test_returning_users_beat_an_svd_of_the_true_rank(monkeypatch):
    monkeypatch.setattr("dualjax.auto.users.PILOT_EVENTS", 9000)  # so that one runs
    ctr = tables.returning_users(tables.click_tables(0, 300, 20)["logistic of factors"], 0, 60)
    assert ctr["auto"] > max(ctr["SVD of clicks"], ctr["SVD of rates"], 1.3 * ctr["best item"])


def visits(seed, by_user=True):
    random = np.random.default_rng(seed)
    user, item = random.integers(40, size=4000), random.integers(3, size=4000)
    click = random.random(4000) < np.where(by_user & (item == user % 3), 0.6, 0.1 + 0.02 * item)
    ids = np.where(user == 39, None, [f"u{j}" for j in user])
    return pd.DataFrame({"Visitor": ids, "item": item, "click": click, "propensity": 1 / 3})


def test_an_id_is_known_in_every_kind_of_request_and_a_stranger_gets_the_prior(tmp_path):
    log, later = (dualjax.read_log(visits(seed), user="Visitor") for seed in (0, 1))
    fit(log).save(tmp_path / "p")
    policy = load_policy(tmp_path / "p")
    with warnings.catch_warnings(action="error", category=dualjax.DualjaxWarning):
        for column in ("visitor", "user_id"):
            known = pd.DataFrame({column: ["u3", "u4", "u5"]})
            assert policy.recommend(known)[:, 0].tolist() == [0, 1, 2]
        prior = fit(replace(log, user=None)).scores(np.zeros((1, 0)))
        for stranger in (
            pd.DataFrame({"Visitor": ["new"]}),
            pd.DataFrame({"a": [1]}),
            np.zeros((1, 0)),
        ):
            np.testing.assert_allclose(policy.scores(stranger), prior, atol=1e-5)
    np.testing.assert_array_equal(policy.scores(later), policy.scores(visits(1)))
    assert dualjax.evaluate(later, policy).estimates["dr"].value == pytest.approx(0.59, abs=0.05)
    shared = replace(later, contexts=later.contexts[:1], context=0 * later.context)
    np.testing.assert_array_equal(policy.scores(shared), policy.scores(later))
    assert "predict nothing" in fit(dualjax.read_log(visits(0, False), user="Visitor")).notes[-1]


def test_the_posterior_is_the_inverse_hessian_and_covers_the_truth():
    random = np.random.default_rng(3)
    truth = X[:, :2] @ random.normal(0, 0.7, (2, 20)) + random.normal(-1, 0.5, 20)
    log = drawn(X[:, :2], special.expit(truth))
    policy = recipe.with_posterior(fit(log, "likelihood", prior=0.7), log)
    error = (policy.scores(log) - truth) / policy.deviations(log)
    assert 0.88 < np.mean(np.abs(error) < 1.96) < 0.995

    rows, rate = log.action == 0, special.expit(policy.scores(log)[:, 0])
    x = policy.posterior.model.terms["correction"].embed(policy.encoder.visitor(log.contexts))
    prior_variance = policy.posterior.gaussians["correction"].prior_variance
    precision = (x.T * rows * rate * (1 - rate)) @ x + np.diag(1 / prior_variance)
    expected = np.sqrt((x @ np.linalg.inv(precision) * x).sum(1))
    np.testing.assert_allclose(policy.deviations(log)[:, 0], expected, rtol=1e-3)
    with pytest.raises(InputError, match="no posterior"):
        fit(log, "best_item").deviations(log)


def test_a_part_can_be_swapped_for_ones_own(tmp_path):
    folded = recipe.make_folds(LINEAR)
    hinges = models.MLP.start(4, 4, rank=4)._replace(
        encoder=np.eye(4), offset=np.zeros(4), weights=np.eye(4)
    )
    fits = recipe.fit_path(
        folded, "hinges", features=hinges, policy_weight=0.1, policy_term=losses.cb
    )
    recipe.blend(folded, fits).save(tmp_path / "p")
    assert np.mean(load_policy(tmp_path / "p").recommend(X)[:, 0] == X.argmax(1)) > 0.75


@pytest.mark.parametrize(
    "change",
    [
        {"reward": np.ones(2000)},
        {"reward": 1.0 * (np.arange(2000) == 5)},
        {"reward": -1e9 * LINEAR.reward},
        {"contexts": np.full((2000, 4), 7, np.float32)},
        {"contexts": np.full((2000, 4), np.nan, np.float32)},
        {"action": np.zeros(2000, np.int32)},
        {"weight": 1.0 * (np.arange(2000) % 2)},
        {"propensity": np.full(2000, 1e-20)},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.slow
def test_odd_logs_give_finite_scores(change):
    policy = fit(replace(LINEAR, **change))
    assert np.isfinite([policy.scores(X[:5]), policy.deviations(X[:5])]).all()
