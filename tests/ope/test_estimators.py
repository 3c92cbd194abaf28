"""Estimators, intervals and SLOPE, on arrays."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dualjax import InputError, ope
from dualjax.ope import Estimate, Feedback, Values


def value(values, count=None):
    return ope.estimate(values, count=count).value


def drawn(seed, n=60):
    random = np.random.default_rng(seed)
    p, pi, q, expected = random.uniform(0.05, 1, (4, n))
    return Feedback(random.integers(0, 2, n), p, pi, q, expected)


EVERY = [
    *(ope.ips, ope.snips, ope.dm, ope.dr, ope.sndr, ope.beta_ips),
    *(ope.implicit_exploration, ope.log_smoothing),
    lambda f: ope.switch_dr(f, 2),
    lambda f: ope.shrinkage_dr(f, 5),
    lambda f: ope.subgaussian_ips(f, 0.2),
    lambda f: ope.subgaussian_dr(f, 0.2),
]


def test_open_bandit_pipelines_values_are_matched(data):
    case = json.loads((data / "estimators.json").read_text())
    pi, q = np.array(case["target_probabilities"]), np.array(case["predicted_rewards"])
    logged = np.arange(len(pi)), case["action"]
    f = Feedback(case["reward"], case["propensity"], pi[logged], q[logged], (pi * q).sum(1))
    ours = {
        "ips": ope.ips(f),
        "ips clip=2": ope.ips(f, 2),
        "snips": ope.snips(f),
        "dm": ope.dm(f),
        "dr": ope.dr(f),
        "dr clip=2": ope.dr(f, 2),
        "sndr": ope.sndr(f),
        "switch_dr threshold=2": ope.switch_dr(f, 2),
        "dr_shrinkage lambda=5": ope.shrinkage_dr(f, 5),
        "subgaussian_ips lambda=0.2": ope.subgaussian_ips(f, 0.2),
        "subgaussian_dr lambda=0.2": ope.subgaussian_dr(f, 0.2),
    }
    assert {k: value(v) for k, v in ours.items()} == pytest.approx(case["values"], abs=1e-12)


def test_later_estimators_by_hand():
    f = Feedback([1, 0, 1, 0], [0.25, 0.5, 0.5, 0.25], [0.75, 1, 0.5, 0])  # w = 3, 2, 1, 0
    b = 6 / (6 + 2)
    assert value(ope.beta_ips(f)) == pytest.approx(b + (4 - 6 * b) / 4)
    assert value(ope.implicit_exploration(f)) == pytest.approx((0.75 / 0.5 + 0.5 / 0.75) / 4)
    smooth = (np.log(2.5) + np.log(1.5)) / 0.5 / 4
    assert value(ope.log_smoothing(f)) == pytest.approx(smooth)
    assert ope.log_smoothing_bound(f) == pytest.approx(
        2 * (np.exp(smooth / 2 - np.log(20) / 4) - 1)
    )


@given(st.integers(0, 1000))
def test_parameters_at_their_limits(seed):
    f = drawn(seed)
    for same in (ope.shrinkage_dr(f, np.inf), ope.subgaussian_dr(f, 0), ope.switch_dr(f, np.inf)):
        assert value(same) == pytest.approx(value(ope.dr(f)))
    for same in (ope.shrinkage_dr(f, 0), ope.dr(f, 0), ope.cab(f, 0, f.expected)):
        assert value(same) == pytest.approx(f.expected.mean())
    for same in (
        ope.log_smoothing(f, 0),
        ope.implicit_exploration(f, 0),
        ope.subgaussian_ips(f, 0),
    ):
        assert value(same) == pytest.approx(np.mean(f.reward * f.target / f.propensity))


@given(st.integers(0, 1000), st.sampled_from(EVERY))
def test_a_count_is_that_many_rows(seed, estimator):
    f, count = drawn(seed, 20), np.random.default_rng(seed).integers(1, 5, 20)
    columns = f.reward, f.propensity, f.target, f.predicted, f.expected
    merged = ope.estimate(estimator(Feedback(*columns, count)), count=count)
    spelt = ope.estimate(estimator(Feedback(*(np.repeat(c, count) for c in columns))))
    assert merged == pytest.approx(spelt, rel=1e-3)


def test_beta_ips_at_the_logger_is_the_mean_reward():
    f = Feedback([1, 0, 0, 0], [0.5] * 4, [0.5] * 4)
    assert value(ope.beta_ips(f)) == pytest.approx(0.25)


def test_the_snips_interval_is_scipys():
    f = drawn(0, 300)
    theirs = stats.bootstrap(
        (f.weight * f.reward, f.weight),
        lambda top, bottom, axis: top.sum(axis) / bottom.sum(axis),
        paired=True,
        rng=0,
    ).confidence_interval
    assert ope.estimate(ope.snips(f))[1:] == pytest.approx(theirs, abs=0.05 * np.ptp(theirs))


@pytest.mark.parametrize("n_users", [500, 20_000])
def test_copies_of_a_users_event_add_nothing(n_users):
    x = np.random.default_rng(0).normal(size=n_users)
    found = ope.estimate(Values(np.tile(x, 9)), user=np.tile(np.arange(n_users).astype(str), 9))
    assert found.high - found.low == pytest.approx(2 * 1.96 * stats.sem(x), rel=0.08)


@pytest.mark.parametrize(("rows", "each"), [(1, 1e9), (20_000, 500), (600_000, 30)])
def test_heavy_rows_get_the_binomial_interval(rows, each):
    count = np.tile([each * 0.1, each * 0.9], rows)
    found = ope.estimate(Values(np.tile([1.0, 0.0], rows)), count=count)
    assert found.high - found.low == pytest.approx(2 * 1.96 * (0.09 / rows / each) ** 0.5, rel=0.08)


def test_heavy_events_without_a_click_still_widen_the_interval():
    """Half of the target's mass is on 10 events. At the log's 2%, they usually hold no click."""
    reward = np.append(np.arange(10_000) % 50 == 0, np.zeros(10))
    f = Feedback(reward, np.repeat([0.999, 0.001], [10_000, 10]), np.full(10_010, 0.5))
    found = ope.estimate(ope.ips(f))
    assert found.value == pytest.approx(0.01, rel=0.01) and 0.008 < found.low < 0.02 < found.high


def test_one_user_gives_no_interval():
    found = ope.estimate(Values(np.array([1.0, 0.0])), user=[7, 7])
    assert found.value == 0.5 and np.isnan([found.low, found.high]).all()


def test_slope_stops_before_the_first_disagreement():
    def around(centre, half):
        return Estimate(centre, centre - half, centre + half)

    edge = 0.5 + (6**0.5 - 1)
    assert ope.slope([around(0, 1), around(edge - 0.01, 0.5)]) == 1
    assert ope.slope([around(0, 0.1), around(edge + 0.01, 0.5), around(0, 1)]) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: Feedback([1], [0], [1]),
        lambda: Feedback([1, 0], [0.5], [1, 1]),
        lambda: Feedback([np.nan], [0.5], [1]),
        lambda: ope.dr(Feedback([1], [0.5], [1])),
        lambda: ope.log_smoothing(Feedback([-1], [0.5], [1])),
        lambda: ope.estimate(Values(np.ones(2)), level=95),
        lambda: ope.estimate(Values(np.ones(2)), user=[1]),
        lambda: ope.estimate(Values(np.ones(2)), count=[1, -1]),
    ],
)
def test_bad_arrays_are_refused(call):
    with pytest.raises(InputError):
        call()


@given(st.integers(0, 1000), st.sampled_from([0.5, 2, 1e9]))
def test_cab_errs_only_by_the_models_error_on_what_it_clips(seed, clip):
    """By enumeration: one event for each item, counted by its propensity."""
    random = np.random.default_rng(seed)
    (logger, target), (truth, model) = random.dirichlet([1] * 5, 2), random.random((2, 5))
    kept = np.minimum(clip * logger / target, 1)
    remainder = np.full(5, np.maximum(target - clip * logger, 0) @ model)
    found = ope.cab(Feedback(truth, logger, target, count=logger), clip, remainder).value
    assert found - target @ truth == pytest.approx((target * (1 - kept)) @ (model - truth))
