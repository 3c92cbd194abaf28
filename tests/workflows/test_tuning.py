import json
from dataclasses import replace

import numpy as np
import pytest

from dualjax import InputError, Log, tune
from dualjax.workflows import tune as tuning

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")


def tastes(n=3000, seed=0):
    """The item on the side of x is clicked 40% of the time, the other 10%."""
    random = np.random.default_rng(seed)
    x, action = random.normal(size=(n, 1)), random.integers(2, size=n)
    reward = random.random(n) < np.where(action == (x[:, 0] > 0), 0.4, 0.1)
    return Log.from_arrays(x, action, reward, np.full(n, 0.5), user=np.arange(n) // 5)


def test_the_candidate_that_reads_the_context_wins():
    log = tastes()
    result = tune(log, {"best_item": {}, "log_dual_bandit": {"alpha": [0.5, 0.9], "l2": 1e-4}})
    table = result.to_frame()
    assert table.method.tolist() == ["log_dual_bandit", "log_dual_bandit", "best_item"]
    assert table.value.tolist() == pytest.approx([0.4, 0.4, 0.25], abs=0.04)
    assert f"alpha={result.policy.hparams['alpha']}" in table.settings[0]
    assert result.policy.recommend([[-1], [1]]).tolist() == [[0], [1]]
    assert result.policy.trained_on == log.fingerprint
    assert result.evaluation.verdict == "better" and not result.evaluation.warnings
    assert result.evaluation.estimates["dr"].low < 0.4 < result.evaluation.estimates["dr"].high
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["chosen"]["settings"]["l2"]
    assert "Chosen: log_dual_bandit" in repr(result) and "<table" in result._repr_html_()


def test_the_reported_users_take_no_part_in_the_choice(monkeypatch):
    log, judged, target = tastes(), [], tuning.as_target
    monkeypatch.setattr(tuning, "as_target", lambda log, p: judged.append(log) or target(log, p))
    methods = ["best_item", "pessimistic_ridge"]
    first = tune(log, methods)
    held = np.isin(log.user, judged[-1].user)
    assert held.sum() == len(judged[-1]) == 900  # whole users
    second = tune(replace(log, reward=np.where(held, 1 - log.reward, log.reward)), methods)
    assert first.to_frame().equals(second.to_frame())
    assert (first.evaluation.verdict, second.evaluation.verdict) == ("better", "worse")


def test_a_candidate_gains_nothing_by_memorising():
    random, n = np.random.default_rng(0), 1500
    user = np.arange(n) // 30
    action = random.integers(2, size=n)
    reward = action == random.integers(2, size=50)[user]  # only the user's identity tells
    log = Log.from_arrays(np.eye(50)[user], action, reward, np.full(n, 0.5), user=user)
    assert tune(log, {"pessimistic_ridge": {"ridge": 0.1}}).to_frame().value[0] < 0.75


@pytest.mark.slow
def test_defaults_skip_what_the_rewards_do_not_suit(monkeypatch):
    monkeypatch.setattr(tuning, "DEFAULT_METHODS", ("auto", "log_dual_bandit"))
    log = replace(tastes(), reward=tastes().reward - 1)
    result = tune(log)
    assert result.policy.method == "auto" and "skipped log_dual_bandit" in result.notes[0]
    with pytest.raises(InputError, match="takes rewards"):
        tune(log, ["log_dual_bandit"])


def test_a_failed_member_is_last():
    table = tune(tastes(), {"log_dual_bandit": {"alpha": [np.nan, 0.9], "l2": 1e-4}}).to_frame()
    assert "alpha=0.9" in table.settings[0] and np.isnan(table.value[1])


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (replace(tastes(), propensity=None), {}, "no propensities"),
        (replace(tastes(), reward=1.0 * (np.arange(3000) == 7)), {}, "too few users have clicks"),
        (tastes(5), {}, "empty"),
        (tastes(), {"methods": ["peom"]}, "did you mean 'poem'"),
        (tastes(), {"methods": []}, "at least one"),
        (tastes(), {"estimator": "cab"}, "unknown estimator"),
    ],
)
def test_refusals(log, options, message):
    with pytest.raises(InputError, match=message):
        tune(log, **options)
