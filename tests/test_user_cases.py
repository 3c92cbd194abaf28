"""Faults that users of other bandit tools have reported, each as a small input."""

import json
import subprocess
import sys
import warnings
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest

import dualjax
from dualjax import DualjaxWarning, InputError, Log, evaluate, fit, fit_grid, ope, sim
from dualjax.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")


def own(n=20, seed=0):
    """`hat` is clicked exactly where x is positive, and `shoe` where it is negative."""
    x = np.random.default_rng(seed).normal(size=n)
    item = np.tile(["hat", "shoe"], n // 2)
    click = 1 * ((x > 0) == (item == "hat"))
    return pd.DataFrame({"x": x, "item": item, "click": click, "propensity": 0.5})


def test_the_bandit_leave_probability_has_its_effect():
    usual, hasty = (sim.simulate(sim.World(leave_bandit=p), "uniform", 300) for p in (0.01, 0.5))
    assert len(hasty) < len(usual) / 10


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": 1},
        {"swaps": 0},
        {"bias_spread": 1.0},
        {"taste_spread": 3.0},
        {"drift": 1.0},
        {"organic_to_bandit": 0.5},
        {"bandit_to_organic": 0.2},
        {"leave_organic": 0.1},
        {"unit_bandit_factors": True},
        {"drift_in_bandit": True},
        {"latent": 2},
    ],
    ids=str,
)
def test_every_setting_of_the_simulator_changes_something(setting):
    usual, other = (sim.simulate(sim.World(**s), "uniform", 100) for s in ({}, setting))
    assert usual.fingerprint != other.fingerprint


def test_a_20_row_csv_fits_and_evaluates(tmp_path, capsys):
    log, policy = str(tmp_path / "log.csv"), str(tmp_path / "policy")
    own().to_csv(log, index=False)
    assert main(["fit", log, "--out", policy]) == 0
    assert main(["evaluate", log, "--policy", policy, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "cannot tell"


def test_every_reward_1_gives_snips_1_with_no_width():
    frame = own(200).assign(click=1, propensity=np.geomspace(1e-3, 1, 200))
    assert evaluate(frame, "uniform").estimates["snips"] == pytest.approx((1, 1, 1), abs=1e-12)


def test_string_ids_come_back_as_written(tmp_path, capsys):
    log, policy = tmp_path / "log.csv", str(tmp_path / "policy")
    log.write_text("propensity,x,click,item\n" + ".3,1,1,007\n.3,2,0,7\n.3,3,0,NA\n.3,3,1,7\n")
    assert main(["fit", str(log), "--out", policy]) == 0
    assert main(["recommend", policy, str(log), "--k", "3"]) == 0
    lines = capsys.readouterr().out.splitlines()[1:4]
    assert sorted(line.split(",")[2] for line in lines) == ["007", "7", "NA"]


def test_an_item_never_logged_gives_a_warning_with_its_share():
    log = Log.from_arrays(np.zeros((200, 1)), [0, 1] * 100, [1, 0] * 100, [0.5] * 200, items=3)
    with pytest.warns(DualjaxWarning, match="support.* 30%"):
        assert evaluate(log, [0.35, 0.35, 0.3]).diagnostics.unsupported_mass == pytest.approx(0.3)


def test_one_click_at_a_tiny_propensity_gives_a_warning():
    frame = own(1000).assign(click=0)
    frame.loc[0, ["click", "propensity"]] = 1, 1e-6
    with pytest.warns(DualjaxWarning, match="effective sample size is 1 "):
        assert evaluate(frame, "uniform").verdict == "cannot tell"


@pytest.mark.slow
def test_propensities_are_never_assumed():
    bare = own().drop(columns="propensity")
    for method in ("auto", "best_item", "pessimistic_ridge", "likelihood"):
        assert fit(bare, method).status != "failed"
    for refused in (lambda: fit(bare, "log_cb"), lambda: evaluate(bare, "uniform")):
        with pytest.raises(InputError, match="propensit"):
            refused()
    assert "estimate" in " ".join(fit(bare, "log_cb", estimate_propensity=True).notes)
    with pytest.warns(DualjaxWarning, match="propensities are estimates"):
        result = evaluate(bare, "uniform", estimate_propensity=True)
    assert result.diagnostics.mean_weight == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("method", ["likelihood", "log_cb", "log_dual_bandit"])
def test_negative_rewards_are_refused_with_a_method_that_takes_them(method):
    frame = own().assign(click=np.arange(20) % 3 - 1)
    with pytest.raises(InputError, match="use auto"):
        fit(frame, method)
    assert fit(frame, "auto").status == "converged"


def test_the_logger_itself_gets_the_mean_reward():
    log = sim.simulate(sim.World(), "popularity", 100)
    counts = log.contexts.toarray()[log.context]
    result = evaluate(log, counts / counts.sum(1, keepdims=True))
    for name in ("ips", "snips"):
        assert result.estimates[name].value == pytest.approx(log.reward.mean(), rel=1e-5)
    assert result.verdict == "cannot tell" and not result.warnings


def test_switch_dr_runs_from_the_direct_method_to_dr():
    r, p, pi, q, expected = columns = np.random.default_rng(0).random((5, 50))
    ends = [ope.estimate(ope.switch_dr(ope.Feedback(*columns), t)).value for t in (0, np.inf)]
    assert ends == pytest.approx([expected.mean(), np.mean(expected + pi / p * (r - q))])


@pytest.mark.parametrize("method", ["auto", "log_cb"])
def test_a_constant_column_gives_no_nan(method):
    frame = own().assign(x=7.0)
    policy = fit(frame, method)
    assert np.isfinite(policy.probabilities(frame)).all()
    assert np.isfinite(evaluate(frame, policy).estimates["dr"]).all()


def test_a_new_category_gives_a_recommendation_and_one_warning():
    policy = fit(own().assign(country=["de"] * 10 + ["fr"] * 10))
    with warnings.catch_warnings(record=True, action="always") as said:
        found = policy.recommend(pd.DataFrame({"x": [3, -3], "country": ["it", "es"]}))
    assert found.tolist() == [["hat"], ["shoe"]] and len(said) == 1


def test_equal_choices_get_equal_validation_scores():
    frame = own(400).assign(click=lambda f: 1 * (f["item"] == "hat"))
    table = dualjax.tune(frame, ["auto", "best_item", "pessimistic_ridge"], estimator="snips")
    assert table.to_frame().value.tolist() == [1, 1, 1]
    assert dualjax.tune(frame, ["auto", "best_item"]).to_frame().value.nunique() == 1


def test_one_allowed_item_and_all_allowed():
    policy, x = fit(own()), [[-3], [3]]
    assert policy.recommend(x, allowed=[False, True]).tolist() == [["shoe"], ["shoe"]]
    assert np.array_equal(policy.scores(x, allowed=[True, True]), policy.scores(x))
    masked, plain = (evaluate(f, policy) for f in (own().assign(allowed="hat shoe"), own()))
    assert masked.estimates == plain.estimates


@pytest.mark.slow
def test_a_policy_loads_in_a_new_process(tmp_path):
    policy, x = fit(own()), [[-0.5], [2.0]]
    policy.save(tmp_path / "policy")
    code = (
        "import dualjax, json, sys; p = dualjax.load_policy(sys.argv[1]);"
        f"print(json.dumps([p.items.tolist(), p.probabilities({x}).tolist()]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "policy"])
    assert json.loads(printed) == [["hat", "shoe"], policy.probabilities(x).tolist()]


@pytest.mark.parametrize("settings", [{}, {"scale": "raw"}, {"scale": "raw", "max_iterations": 1}])
def test_a_separable_log_with_huge_features(settings):
    frame = own().assign(x=lambda f: np.float32(1e4 * f.x))
    policy = fit(frame, "log_cb", **settings)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy.params))
    if policy.status == "converged":
        clicked = frame[frame.click == 1]
        assert policy.loss < 1e-3  # the infimum is 0
        assert policy.recommend(clicked)[:, 0].tolist() == clicked["item"].tolist()
    else:
        assert policy.status in ("max_iterations", "stalled")


def test_a_grid_is_silent_and_equals_separate_fits(capfd):
    penalties = [0.01, 0.03, 0.1, 0.3, 1]
    grid = fit_grid(own(), "log_cb", l2=penalties)
    assert capfd.readouterr() == ("", "") and (grid.status == "converged").all()
    assert grid.loss == pytest.approx([fit(own(), "log_cb", l2=v).loss for v in penalties], 1e-3)


def test_a_second_fit_of_the_same_shape_compiles_nothing(caplog):
    log = dualjax.read_log(own())
    fit(log, "log_cb", l2=0.1)
    with jax.log_compiles():
        fit(replace(log, contexts=log.contexts**3), "log_cb", l2=0.2)
        assert not caplog.records
        jax.jit(lambda x: x + 1)(1.0)
    assert caplog.records  # so the first assertion could have failed


@pytest.mark.parametrize("method", ["auto", "poem"])
def test_no_click_is_refused_and_one_click_gives_no_nan(method):
    with pytest.raises(InputError, match="no clicks"):
        fit(own().assign(click=0), method)
    one = own().assign(click=1 * (np.arange(20) == 3))
    policy = fit(one, method)
    assert policy.status != "failed" and np.isfinite(policy.probabilities(one)).all()
    assert np.isfinite(evaluate(one, "uniform").to_frame().value).all()


@pytest.mark.slow
def test_every_shared_log_loads(shared, capsys):
    files = (path for path in shared.rglob("*") if path.is_file())
    for path in sorted(path for path in files if shared / "real" not in path.parents):  # no logs
        status = main(["evaluate", str(path), "--policy", "uniform", "--json"])
        printed = capsys.readouterr()
        if path.name == "item_context.csv":
            assert status == 2 and "log" in printed.err.replace(str(path), "")
        else:
            assert status == 0 and json.loads(printed.out)["verdict"], printed.err
