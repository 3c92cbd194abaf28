"""Regressions on the things that recur in a log."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

import dualjax
from dualjax.solve.boosting import boost
from dualjax.solve.ridge import Targets, ridge

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_ridge_is_least_squares_with_a_level_for_each_group(kind):
    random = np.random.default_rng(0)
    x, group, weight = random.normal(size=(60, 5)), np.arange(60) % 6, random.uniform(1, 3, 60)
    value = x[:, 0] + group + random.normal(size=60)
    whole = np.hstack([x, np.eye(6)[group]])
    system = whole.T * weight @ whole + np.diag([2.0] * 5 + [0] * 6)
    found = ridge(kind(x), Targets(value, weight, group, group), np.array(2.0), np.ones((60, 1)))
    np.testing.assert_allclose(
        found[:, 0], np.linalg.solve(system, whole.T @ (weight * value))[:5], atol=2e-3
    )


def test_trees_find_a_product_and_nothing_in_noise():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(800, 5)).astype(np.float32), random.normal(size=800)
    truth, plain = (
        2.0 * (x[:, 1] > 0) * (x[:, 3] > 0),
        (np.ones(800), np.zeros(800, int), np.arange(800) % 4),
    )
    found = boost(x, Targets(truth + noise, *plain), random)
    assert {*np.argsort(found.gains)[-2:]} == {1, 3}
    scores = found.trees.scores(x)
    assert np.corrcoef(scores, truth)[0, 1] > 0.93
    np.testing.assert_allclose(jax.jit(found.trees.scores)(x), scores, atol=1e-5)
    assert boost(x, Targets(noise, *plain), random).held_out.std() < 0.1


def choices(random, x, rate, n, where):
    """Each request shows one of the rows. Their features are the item's, or the pair's."""
    shown = random.integers(len(x), size=n)
    events = pd.DataFrame(
        {"request_id": range(n), "item_id": shown, "click": random.random(n) < rate[shown]}
    )
    table = pd.DataFrame(x).add_prefix("x")
    if where == "items":
        return dualjax.read_log(events, items=table.assign(item_id=range(len(x))))
    events["item_id"] *= where == "pairs with ids"
    return dualjax.read_log(
        events, candidates=table.iloc[shown].assign(**events.iloc[:, :2].to_dict("list"))
    )


@pytest.mark.parametrize("where", ["items", "pairs", "pairs with ids"])
def test_an_interaction_carries_to_new_rows(where):
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 6))
    logit = 1.5 * np.sign(x[:, 0] * x[:, 1]) + 0.5 * random.normal(size=600) - 1
    policy = dualjax.fit(choices(random, x[:400], special.expit(logit[:400]), 6000, where))
    new = pd.DataFrame(x[400:]).add_prefix("x").assign(item_id=range(400, 600))
    given = {"items" if where == "items" else "candidates": new}
    scores = policy.scores(pd.DataFrame({"request_id": [0]}), **given)[0, -200:]
    assert np.corrcoef(scores, logit[400:])[0, 1] > 0.7
    assert any("shapes: " in note for note in policy.notes)


def headlines(random, first):
    """Stories differ far more than their headlines do, of which those with `wow` do better."""
    story, has_wow = first + np.arange(400) // 4, random.random(400) < 0.3
    filler = random.integers(150, size=(400, 4))
    text = [
        f"topic{s % 37} " + " ".join(f"w{j}" for j in row) + " wow" * int(wow)
        for s, row, wow in zip(story, filler, has_wow, strict=True)
    ]
    rate = special.expit(random.normal(size=100).repeat(4) + 0.2 * has_wow - 3)
    keys = pd.DataFrame({"request_id": story, "item_id": 4 * first + np.arange(400)})
    clicks = random.binomial(5000, rate)
    events = pd.concat(
        [keys.assign(click=1, weight=clicks), keys.assign(click=0, weight=5000 - clicks)]
    )
    items = keys[["item_id"]].assign(headline=text)
    return dualjax.read_log(events, items=items, candidates=keys, weight_kind="count"), has_wow


def test_headlines_are_compared_within_their_story_in_fits_and_updates():
    random = np.random.default_rng(0)
    (first, _), (second, _), (test, has_wow) = (headlines(random, 100 * j) for j in range(3))
    policy, wow = dualjax.fit(first), has_wow.reshape(100, 4)
    for each in (policy, policy.update(second)):
        picked = each.recommend(test)[:400:4, 0] - 800
        assert has_wow[picked].sum() >= 0.9 * wow.any(axis=1).sum()
