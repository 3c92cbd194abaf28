"""An item that the logger showed only in a niche is not taken for everyone's favourite."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dualjax
from dualjax import recipe
from dualjax.bayes.niches import NICHES, exposure
from dualjax.solve.rows import Rows


def exposure_of(x, action, n_items):
    n = len(action)
    rows = Rows((x,), np.arange(n), action, np.zeros(n), np.ones(n), np.zeros(n, int))
    return exposure(rows, n_items, x)


@pytest.mark.parametrize("seed", range(3))
def test_nearness_runs_from_everyone_to_the_items_own_visitors(seed):
    x = np.random.default_rng(seed).normal(3, 1, (5000, 4)).astype("f")
    x[:200, 0] += 9
    action = np.append(np.ones(200, int), np.zeros(4800, int))
    nearness, n_ordinary = exposure_of(x, action, 3)
    near = (x @ nearness.weights + nearness.bias)[:, 1]
    assert [near.mean(), near[:200].mean()] == pytest.approx([0, 1], abs=1e-4)
    assert n_ordinary[1] < 0.5 and n_ordinary[2] == np.inf
    action[200:230] = 1  # as by exploration
    assert 20 < exposure_of(x, action, 3)[1][1] <= 30


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_a_logger_that_ignores_the_context_has_no_niches(kind):
    random = np.random.default_rng(0)
    x, action = random.poisson(0.2, (3000, 40)), random.zipf(1.5, 3000) % 200
    n_ordinary = exposure_of(kind(x.astype("f")), action, 200)[1]
    assert np.isinf(n_ordinary[np.bincount(action, minlength=200) >= 5]).all()


def test_rounding_makes_no_niche_among_equal_visitors():
    action = np.random.default_rng(0).integers(3, size=300_000)
    assert np.isinf(exposure_of(np.full((len(action), 2), 0.3, "f"), action, 3)[1]).all()


def niches(n, seed, explore=0.0):
    """A log, and the true click rates. Each of 6 items pleases its own 1% of the people, who use
    its words. Two more please a third of everyone, and the logger shows them to all the others."""
    random = np.random.default_rng(seed)
    niche = random.choice(7, n, p=[0.01] * 6 + [0.94])
    is_fan = niche[:, None] == np.arange(6)
    words = random.random((n, 60)) < np.where(is_fan.repeat(10, axis=1), 0.7, 0.05)
    rate = np.column_stack([np.where(is_fan, 0.9, 0.01), np.full((n, 2), 1 / 3)])
    action = np.where(niche < 6, niche, random.integers(6, 8, n))
    action = np.where(random.random(n) < explore, random.integers(8, size=n), action)
    reward = random.random(n) < rate[np.arange(n), action]
    return dualjax.Log.from_arrays(words, action, reward), rate


def share_of_best(policy):
    log, rate = niches(5000, 100)
    return rate[np.arange(len(log)), policy.recommend(log)[:, 0]].mean() / rate.max(axis=1).mean()


@pytest.mark.parametrize("learn", [dualjax.fit, recipe.regression], ids=["blend", "regression"])
def test_an_item_that_only_its_fans_saw_stays_with_them(learn, tmp_path):
    policy = learn(niches(3000, 0)[0])
    assert share_of_best(policy) > 0.9  # taking the click rates at their word gives 0.06
    policy.update(niches(30_000, 1)[0]).save(tmp_path / "a.policy")
    assert share_of_best(dualjax.load_policy(tmp_path / "a.policy")) > 0.9


def test_exploration_leaves_nothing_to_doubt():
    explored = niches(3000, 1, explore=0.1)[0]
    assert NICHES not in recipe.regression(explored).params.terms
    careful = recipe.regression(niches(3000, 0)[0])
    assert share_of_best(careful.update(explored)) > 0.9


def test_updates_free_an_item_that_pleases_everyone_after_all():
    policy, (log, _) = recipe.regression(niches(3000, 0)[0]), niches(3000, 1, explore=0.1)
    is_loved = (log.action == 0) & (np.random.default_rng(0).random(len(log)) < 0.9)
    loved = dualjax.Log.from_arrays(log.contexts, log.action, np.maximum(log.reward, is_loved))
    assert np.mean(policy.recommend(log) == 0) < 0.05
    assert np.mean(policy.update(loved).recommend(log) == 0) > 0.9


def test_a_rule_that_gives_each_segment_its_item_is_not_traded_for_the_keenest_segments_item():
    random, n = np.random.default_rng(0), 20_000
    segment = random.choice(4, n, p=[0.7, 0.2, 0.07, 0.03])
    reward = random.random(n) < np.array([0.05, 0.08, 0.15, 0.3])[segment]
    table = pd.DataFrame({"segment": np.array(list("abcd"))[segment], "action": segment})
    policy = recipe.regression(table.assign(reward=reward))
    assert policy.recommend(pd.DataFrame({"segment": list("abcd")})).ravel().tolist() == [
        0,
        1,
        2,
        3,
    ]
