"""Lists: each estimator against enumeration, position bias, and the list that is served."""

import itertools
import json
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special

import dualjax
from dualjax import InputError, losses, models, ope, sim
from dualjax.ope.list_estimators import uniform_pseudo_inverse
from experiments.studies.carousel import RELEVANCE, SEEN, carousel

LISTS = np.array(list(itertools.permutations(range(5), 3)))
MARKS = np.eye(5)[LISTS].transpose(0, 2, 1)  # [lists, items, slots]


def probabilities(chance, kind):
    """[lists, slots] of each list's own items, under a distribution over the lists."""
    same = LISTS[:, None] == LISTS
    if kind == "marginal":
        return np.einsum("abk,b->ak", same, chance)
    joint = np.einsum("abk,b->ak", same.cumprod(axis=2), chance)
    return joint[:, [-1] * 3] if kind == "list" else joint / np.c_[np.ones(60), joint[:, :-1]]


@pytest.mark.parametrize("seed", range(3))
def test_each_expectation_is_the_truth_under_its_own_assumption(seed):
    random = np.random.default_rng(seed)
    logger, target = random.dirichlet(np.ones(60), 2)
    relevance, seen = random.random(5)[LISTS], random.random(3)
    clicks = {
        "any": random.random((60, 3)),
        "cascade": relevance * np.c_[np.ones(60), np.cumprod(1 - relevance, axis=1)[:, :2]],
        "item and slot": random.random((5, 3))[LISTS, range(3)],
        "position": relevance * seen,
    }

    def pages(model, kind):
        return ope.Pages(
            clicks[model], probabilities(logger, kind), probabilities(target, kind), kind
        )

    guess, same_above = random.random((5, 3))[LISTS, range(3)], (LISTS[:, None] == LISTS).cumprod(2)
    given_above = (
        np.concatenate([np.ones((60, 60, 1)), same_above[..., :2]], axis=2) * target[:, None]
    )
    expected = (given_above * guess).sum(1) / given_above.sum(1)
    ours, theirs = (np.einsum("l,lak->ak", each, MARKS) for each in (target, logger))
    together, total = (
        np.einsum("l,lak,lbj->akbj", logger, MARKS, MARKS),
        clicks["item and slot"].sum(1),
    )
    modelled = ope.position_based(
        clicks["position"], seen, theirs[LISTS], ours[LISTS], 0.5 + 0 * guess
    )
    for model, values in [
        ("any", ope.whole_list_ips(pages("any", "list"))),
        ("any", ope.whole_list_ips(pages("any", "conditional"))),
        ("cascade", ope.reward_interaction_ips(pages("cascade", "conditional"))),
        ("cascade", ope.cascade_dr(pages("cascade", "conditional"), guess, expected)),
        ("item and slot", ope.item_position_ips(pages("item and slot", "marginal"))),
        ("position", ope.position_based(clicks["position"], seen, theirs[LISTS], ours[LISTS])),
        ("position", modelled._replace(base=0.5 * seen.sum())),
        ("item and slot", ope.pseudo_inverse(total, LISTS, ours, together)),
    ]:
        assert values._replace(counts=logger).value == pytest.approx(target @ clicks[model].sum(1))
    uniform = np.einsum("lak,lbj->akbj", MARKS, MARKS) / 60
    closed = uniform_pseudo_inverse(total, ours[LISTS], np.full(60, 5), np.full(60, 3))
    np.testing.assert_allclose(
        closed.numerator, ope.pseudo_inverse(total, LISTS, ours, uniform).numerator
    )
    with pytest.raises(InputError, match="cascade_dr needs conditional propensities, not marginal"):
        ope.cascade_dr(pages("any", "marginal"), guess, guess)


def every_list(logger, kind, reward):
    """A log in which each list has the weight of its probability, so that means are exact."""
    frame = {"request_id": np.repeat(range(60), 3), "position": np.tile([1, 2, 3], 60)}
    frame |= {
        "item_id": LISTS.ravel(),
        "click": reward.ravel(),
        "weight": np.repeat(1e4 * logger, 3),
    }
    frame["propensity"] = probabilities(logger, kind).ravel().clip(max=1)
    return dualjax.read_log(pd.DataFrame(frame), propensity_kind=kind, weight_kind="count")


def plackett_luce(logits):
    odds = np.exp(logits)[LISTS]
    return (odds / (np.exp(logits).sum() - np.cumsum(odds, axis=1) + odds)).prod(axis=1)


@pytest.mark.parametrize("kind", ["conditional", "list"])
def test_the_ips_loss_is_the_value_of_the_plackett_luce_policy(kind):
    random = np.random.default_rng(0)
    logits, reward = 2 * random.normal(size=5), random.random(5)[LISTS] * SEEN
    log = every_list(random.dirichlet(np.ones(60)), kind, reward)
    model = models.Linear(np.zeros((3, 5)), logits)
    found = jax.jit(losses.ips)(model, dualjax.pack(log))
    assert -found == pytest.approx(plackett_luce(logits) @ reward.mean(1), rel=1e-4)


@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
@pytest.mark.parametrize("kind", ["marginal", "conditional", "list"])
@pytest.mark.parametrize("is_uniform", [True, False])
def test_evaluate_is_exact_for_the_served_list(kind, is_uniform):
    random = np.random.default_rng(0)
    logger = np.full(60, 1 / 60) if is_uniform else random.dirichlet(np.ones(60))
    log = every_list(logger, kind, reward := random.random(5)[LISTS] * SEEN)
    policy = dualjax.Policy.from_params(
        models.Linear(np.zeros((3, 5)), np.array([0, 3, 1, 0.5, 2])), log, scale="raw"
    )
    best = (policy.recommend(pd.DataFrame({"anyone": [1]}), k=3) == LISTS).all(axis=1)
    result = dualjax.evaluate(log, policy, epsilon=0.3)
    exact = {
        "ips",
        "snips",
        "whole_list_ips",
        "reward_interaction_ips",
        "item_position_ips",
        "pseudo_inverse",
    }
    assert len(exact & set(result.estimates)) == (6 if is_uniform else 3 + (kind == "conditional"))
    for name in exact & set(result.estimates):
        assert result.estimates[name].value == pytest.approx(
            0.7 * reward[best].mean() + 0.3 * reward.mean()
        )
    assert set(result.assumptions) == set(result.estimates) and "assumes" in str(result)
    if not is_uniform and kind != "conditional":
        with pytest.raises(InputError, match="cascade_dr needs conditional propensities"):
            dualjax.evaluate(log, policy, estimators=["cascade_dr"])


@pytest.mark.parametrize("method", ["auto", "likelihood", "log_dual_bandit"])
@pytest.mark.slow
def test_the_best_list_and_the_bias_are_learnt(method, tmp_path):
    settings = {"alpha": 0.99} if method == "log_dual_bandit" else {}
    dualjax.fit(carousel(6000, seed=0), method, **settings).save(tmp_path / "policy")
    policy = dualjax.load_policy(tmp_path / "policy")
    best = np.argsort(-RELEVANCE)[:3].tolist()
    assert policy.recommend(pd.DataFrame({"anyone": [1]}), k=3).tolist() == [best]
    np.testing.assert_allclose(policy.position_bias, SEEN, rtol=0.15)
    assert "position bias" in str(policy)


@pytest.mark.parametrize("dropped", [[], ["request_id"]])
def test_the_list_that_is_judged_is_the_list_that_is_served(dropped):
    """Slot by slot, a policy with the position as a feature would show its best item thrice."""
    policy = dualjax.fit(carousel(3000, seed=0).drop(columns="request_id"), "likelihood")
    served = policy.recommend(pd.DataFrame({"anyone": [1]}), k=3)[0]
    result = dualjax.evaluate(carousel(20_000, seed=1).drop(columns=dropped), policy)
    truth = np.mean(RELEVANCE[served] * SEEN)
    assert result.estimates["dr"].value == pytest.approx(truth, rel=0.04)
    assert result.diagnostics.users == (60_000 if dropped else 20_000)


def test_every_estimator_is_near_the_truth_under_a_uniform_logger():
    policy = dualjax.fit(carousel(3000, seed=0))
    result = dualjax.evaluate(carousel(20_000, seed=1, sharpness=0), policy)
    truth = np.mean(np.sort(RELEVANCE)[::-1][:3] * SEEN)
    assert {"cascade_dr", "position_based", "pseudo_inverse"} <= set(result.estimates)
    for name, (value, low, high) in result.estimates.items():
        assert abs(value - truth) < max(high - low, 0.01), name


def test_items_that_never_move_are_remarked_on():
    frame = carousel(300, seed=0).assign(item_id=lambda f: 2 * f.position + f.item_id % 2)
    with pytest.warns(dualjax.DualjaxWarning, match="position bias cannot be learnt"):
        dualjax.fit(frame.drop(columns="propensity"))


def test_one_reward_for_a_page():
    frame = carousel(8000, seed=0, sharpness=0)
    frame["page_reward"] = (
        frame.groupby("request_id").click.transform("sum").where(frame.position == 1)
    )
    frame = frame.drop(columns="click")
    policy = dualjax.fit(frame[:12_000])
    served = policy.recommend(pd.DataFrame({"anyone": [1]}), k=3)[0]
    assert policy.position_bias is None and set(served) == set(np.argsort(-RELEVANCE)[:3])
    with warnings.catch_warnings(action="ignore"):
        found = dualjax.evaluate(frame[12_000:], policy).estimates
    assert found["pseudo_inverse"].value == pytest.approx(
        np.mean(RELEVANCE[served] * SEEN), rel=0.15
    )
    assert "item_position_ips" not in found
    with pytest.raises(InputError, match="needs conditional or list propensities"):
        dualjax.evaluate(frame.assign(propensity=0.3), policy)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"position": [0, 1, 1, 0, 1, 2]}, "marginal", "row 2: .*same request has this position"),
        ({"item_id": [0, 1, 0, 0, 1, 2]}, "marginal", "row 2: .*same request has this item"),
        (
            {"position": [0, 1, 3, 0, 1, 2]},
            "conditional",
            "row 2: a slot above this one has no row",
        ),
        ({"propensity": [0.1, 0.2, 0.1, 0.1, 0.1, 0.1]}, "list", "row 1: .*whole list differs"),
    ],
)
def test_rows_that_are_no_page(change, kind, message):
    frame = carousel(2, seed=0).assign(**change)
    with pytest.raises(InputError, match=message):
        dualjax.read_log(frame, propensity_kind=kind)
    assert len(dualjax.read_log(frame)) == 6  # as before there were pages


@pytest.mark.parametrize("kind", ["marginal", "conditional", "list"])
def test_the_shops_propensities_are_exact(kind):
    """The uniform policy's weights average 1."""
    frame, _, candidates = sim.Shop(100, new_share=0, n_slots=2).tables(
        "retrieval", 20_000, propensity_kind=kind
    )
    log = dualjax.read_log(frame, candidates=candidates, propensity_kind=kind, features=[])
    found = dualjax.evaluate(log, "uniform", estimators=()).diagnostics
    assert found.mean_weight == pytest.approx(1, abs=0.05)


def test_pages_with_candidates():
    shop = sim.Shop(200, seed=1, n_slots=3)
    log = shop.simulate("retrieval", 8000)
    policy = dualjax.fit(log)
    np.testing.assert_allclose(policy.position_bias, np.arange(1, 4) ** -0.8, rtol=0.25)
    rows = log.select(slice(300))
    logits = policy.scores(rows)
    for j in (1, 2):
        logits[
            np.flatnonzero(rows.position >= j), rows.action[np.flatnonzero(rows.position >= j) - j]
        ] = -np.inf
    left = special.log_softmax(logits, axis=1)[np.arange(300), rows.action]
    found = jax.jit(losses.imitation)(policy.params, dualjax.pack(rows, like=policy))
    assert found == pytest.approx(np.mean(np.log(rows.propensity) - left), rel=1e-3)


def test_the_open_bandit_sample_is_judged_as_lists(shared):
    policy = dualjax.fit(shared / "obd/bts/men/men.csv")
    with warnings.catch_warnings(action="ignore"):
        result = dualjax.evaluate(shared / "obd/random/men/men.csv", policy)
    assert len(policy.position_bias) == 3 and result.verdict == "cannot tell" and result.assumptions


def test_open_bandit_pipelines_point_estimates(data):
    stored = json.loads((data / "list_estimators.json").read_text())
    pages = ope.Pages(*(np.array(stored[name]) for name in ope.Pages._fields[:3]), "conditional")
    found = {
        "whole_list_ips": ope.whole_list_ips(pages),
        "item_position_ips": ope.item_position_ips(pages._replace(kind="marginal")),
        "reward_interaction_ips": ope.reward_interaction_ips(pages),
        "cascade_dr": ope.cascade_dr(pages, *np.array([stored["predicted"], stored["expected"]])),
    }
    assert {name: values.value for name, values in found.items()} == pytest.approx(stored["values"])
