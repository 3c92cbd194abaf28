"""A broken day, a wild value or a delisted item must not harm a policy in silence."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import special

import dualjax
from dualjax import DualjaxWarning, InputError, Policy, models, sim
from dualjax.cli import main
from experiments.studies.broken_days import BROKEN, HARMLESS, day, value, visitors

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")


@cache
def first(method="regression"):
    log = dualjax.read_log(day(0, 6000))
    return dualjax.recipe.regression(log) if method == "regression" else dualjax.fit(log, method)


@cache
def served(seed=1):
    return day(seed, 4000, first())


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_day_is_refused_with_its_cause(name):
    change, cause = BROKEN[name]
    with pytest.raises(InputError, match=cause):
        first().update(change(served()))


def test_a_policy_without_a_posterior_refuses_a_day_without_clicks_too():
    with pytest.raises(InputError, match=r"mean reward is 0, where the policy expects 0\.1"):
        first("likelihood").update(served().assign(click=0))


@pytest.mark.parametrize("name", HARMLESS)
def test_a_flawed_day_costs_under_one_percent(name):
    clean = value(first().update(served()))
    assert value(first().update(HARMLESS[name](served()))) > 0.99 * clean


def test_a_real_change_of_level_is_accepted_on_purpose_and_does_no_harm():
    quiet = served().assign(click=served()["click"] * (np.arange(4000) % 4 == 0))
    later = first().update(quiet, accept="level")
    assert value(later) > 0.99 * value(first())
    shown = special.expit(later.scores(quiet))[np.arange(4000), quiet["item"]]
    assert shown.mean() == pytest.approx(quiet["click"].mean(), rel=0.2)
    older = served().assign(age=served()["age"] + 100)
    assert first().update(older, accept=["age", "level"]).encoder.ranges[0].high[0] >= 179


@pytest.mark.parametrize("wild", [-999, 1.7e9])
def test_wild_values_in_the_first_log_cost_under_one_percent(wild):
    table = day(0, 6000)
    table.loc[:: 100 if wild < 0 else 6000, "age"] = wild
    with pytest.warns(DualjaxWarning, match="'age' .* count as missing"):
        policy = dualjax.recipe.regression(table)
    assert value(policy) > 0.99 * value(first())


@pytest.mark.parametrize("column, change", [("income", 100), ("income", 0.01), ("age", None)])
def test_another_unit_is_served_as_a_gap_and_says_so(column, change):
    table = visitors(5, 50)
    odd = table.assign(**{column: table[column] * change if change else 2026 - table[column]})
    expected = first().scores(table.assign(**{column: np.nan}))
    with pytest.warns(DualjaxWarning, match=f"'{column}' was from .* count as missing"):
        np.testing.assert_allclose(first().scores(odd), expected, atol=1e-5)
    with pytest.warns(DualjaxWarning, match="count as missing"):
        np.testing.assert_allclose(first().scores(odd.iloc[0].to_dict())[0], expected[0], atol=1e-4)


@pytest.mark.parametrize("code", [0, -999])
def test_a_value_that_most_rows_have_is_no_fault(code):
    def table(seed):
        rating = 4 + np.random.default_rng(seed).random(700)
        return day(seed, 700).assign(rating=np.where(np.arange(700) % 4, code, rating))

    policy = dualjax.recipe.regression(table(0)).update(table(1))
    ranges = policy.encoder.ranges[0]
    assert ranges.low[ranges.names.index("rating")] == (4 if code else 0)


def test_a_number_that_grows_day_by_day_is_no_fault():
    policy = dualjax.recipe.regression(day(0, 700).assign(day_number=np.arange(700) // 100))
    for number in range(7, 30, 3):
        policy = policy.update(day(number, 100).assign(day_number=number))
    assert policy.notes[-1].startswith("updates: 8")


def test_what_todays_catalogue_lacks_is_not_served(tmp_path):
    shop = sim.Shop(n_items=100)
    events, items, candidates = shop.tables("uniform", 600)
    policy = dualjax.fit(dualjax.read_log(events, items=items))
    today, asked = items[::2], events[:100]
    later = shop.tables("uniform", 600, seed=1).log
    policy.with_items(today).save(tmp_path / "policy")
    stored = dualjax.load_policy(tmp_path / "policy")
    updated = policy.update(later[later["item_id"].isin(today["item_id"])], items=today)
    lists = [
        stored.recommend(asked, 3),
        stored.recommend(asked, 3, candidates=candidates),
        stored.recommend(asked.iloc[0].to_dict(), 3),
        stored.recommend(asked.iloc[0].to_dict(), 3, candidates=items["item_id"].tolist()),
        stored.update(later).recommend(asked, 3),
        updated.recommend(asked, 3),
        policy.recommend(asked, 3, items=today, candidates=candidates),
    ]
    assert all(np.isin(each, today["item_id"]).all() for each in lists)
    for whole in (policy.with_items(today, add=True), stored.with_items(items)):
        np.testing.assert_array_equal(whole.scores(asked), policy.scores(asked))


@pytest.mark.parametrize("method", ["epsilon", "thompson"])
def test_a_request_with_few_candidates_gets_those(method):
    allowed = np.arange(6) < np.array([[6], [2], [0]])
    items, chance = first().explore(visitors(0, 3), 3, allowed=allowed, method=method)
    assert pd.notna(items).sum(axis=1).tolist() == np.isfinite(chance).sum(axis=1).tolist()
    assert pd.notna(items).sum(axis=1).tolist() == [3, 2, 0] and {*items[1]} == {0, 1, None}


def test_given_parameters_are_not_said_to_have_converged():
    log = dualjax.Log.from_arrays(np.eye(2), [0, 1], [0, 1])
    assert Policy.from_params(models.Linear.start(2, 2), log, scale="raw").status == "given"


def test_the_command_keeps_the_good_policy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first().save("shop.policy")
    good = (tmp_path / "shop.policy").read_bytes()
    served().assign(click=0).to_csv("day.csv", index=False)
    line = ["update", "shop.policy", "day.csv", "--out", "shop.policy"]
    assert main(line) == 2 and "--accept=level" in capsys.readouterr().err
    assert (tmp_path / "shop.policy").read_bytes() == good
    assert main([*line, "--accept", "level"]) == 0


@pytest.mark.parametrize("reward", ["saved", "click + 2*saved", {"saved": 1, "click": -0.5}])
def test_a_policy_remembers_which_reward_it_learnt(reward, tmp_path):
    one, two = (day(seed, 400).assign(saved=lambda t: 1 * (t["item"] == 3)) for seed in (0, 1))
    dualjax.recipe.regression(dualjax.read_log(one, reward=reward)).save(tmp_path / "policy")
    policy = dualjax.load_policy(tmp_path / "policy")
    told = policy.update(dualjax.read_log(two, reward=reward))
    np.testing.assert_array_equal(policy.update(two).scores(two), told.scores(two))


@pytest.mark.parametrize("has_features", [False, True])
@pytest.mark.parametrize("rate, n_events", [(0.4, 400), (0.0, 20_000)])
def test_an_item_that_was_hardly_shown_may_turn_out_a_hit_or_a_dud(rate, n_events, has_features):
    random = np.random.default_rng(0)
    items = pd.DataFrame({"item": np.arange(200), "price": random.random(200)})

    def log(shown, rates):
        columns = {"item": shown, "age": random.random(len(shown)), "propensity": 0.005}
        table = pd.DataFrame(columns | {"click": 1 * (random.random(len(shown)) < rates)})
        return dualjax.read_log(table, items=items if has_features else None)

    policy = dualjax.recipe.regression(log(np.arange(2000) % 200, 0.02))
    shown = np.where(np.arange(n_events) % 2, 7, random.integers(200, size=n_events))
    later = policy.update(log(shown, np.where(shown == 7, rate, 0.02)))
    scores = later.scores({"age": 0.5}).ravel()
    assert later.items[scores.argmax() if rate else scores.argmin()] == 7
    with pytest.raises(InputError, match="mean reward is 0,"):
        policy.update(log(np.arange(4000) % 200, 0.0))
