"""Rare and skewed rewards."""

import numpy as np
import pandas as pd
import pytest

import dualjax
from experiments.studies import raw_columns as study

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
CLICKS, ORDERS, SIZES = np.array([0.4, 0.2, 0.1]), np.array([0.2, 0.5, 0.2]), np.array([10, 30, 20])


def orders(seed, n=6000, click="click"):
    random = np.random.default_rng(seed)
    item = random.integers(3, size=n)
    clicked = random.random(n) < CLICKS[item]
    is_bought = clicked & (random.random(n) < ORDERS[item])
    revenue = is_bought * SIZES[item] * random.lognormal(-0.125, 0.5, n)
    return pd.DataFrame({"item": item, click: 1 * clicked, "revenue": revenue, "propensity": 1 / 3})


@pytest.mark.parametrize("click", ["click", "visit"])  # known by its name, and by the audit
def test_scores_are_the_expected_revenue(click, tmp_path):
    read = [dualjax.read_log(orders(seed, click=click), reward="revenue") for seed in range(2)]
    first, request = dualjax.fit(read[0]), pd.DataFrame({"request_id": [0]})
    assert first.notes[0].endswith(f"{click}, then any reward, then its size")
    assert not first.schema.width
    first.save(tmp_path / "policy")
    later = dualjax.load_policy(tmp_path / "policy").update(read[1])
    for policy in (first, later):
        error = policy.scores(request) - CLICKS * ORDERS * SIZES
        assert (np.abs(error) < 3 * policy.deviations(request)).all()
    assert (later.deviations(request) < first.deviations(request)).all()
    assert (later.deviations(request) < 0.2 * later.scores(request)).all()


def test_an_update_needs_the_earlier_outcome_too():
    policy = dualjax.fit(dualjax.read_log(orders(0), reward="revenue"))
    with pytest.raises(dualjax.InputError, match="also learns from the outcome 'click'"):
        policy.update(dualjax.read_log(orders(1).drop(columns="click"), reward="revenue"))


def test_the_unit_of_a_reward_changes_nothing():
    table = orders(0, 400).drop(columns="revenue").assign(x=np.arange(400) % 7)
    plain, tiny = (dualjax.fit(table.assign(click=unit * table["click"])) for unit in (1, 1e-4))
    np.testing.assert_allclose(tiny.scores(table), 1e-4 / (1 + np.exp(-plain.scores(table))), 1e-3)


@pytest.mark.slow
def test_a_revenue_policy_earns_more_than_a_click_policy():
    world = study.revenue(np.random.default_rng(1), 34_000)
    log = study.logged(world, reward="revenue")
    policy, clicks = dualjax.fit(log), dualjax.fit(study.logged(world, ignore="revenue"))
    assert study.value(world, policy) > 1.15 * study.value(world, clicks)
    more = study.logged(world, seed=1, reward="revenue")
    assert study.value(world, policy.update(more)) > 0.98 * study.value(world, policy)
