"""A grid's members start from their neighbours only where that cannot change what they find."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualjax
from dualjax import losses, models, sim
from dualjax.base.options import Options
from dualjax.base.trees import Parts
from dualjax.data.examples import Examples
from dualjax.fitting.problem import Problem
from dualjax.fitting.unread import unread_layouts
from dualjax.fitting.warm_starts import along, find_paths
from dualjax.solve.solution import Solution

LINEAR = Problem(None, models.Linear.start(2, 2))
PENALTIES = [{"l2": l2} for l2 in (0.1, 10, 1)]


def test_a_path_runs_from_the_strongest_penalty_to_the_weakest():
    [path] = find_paths([LINEAR], losses.log_dual_bandit, PENALTIES, Options())
    assert list(path) == [(0, 1), (0, 2), (0, 0)]
    widths = [{"prior": 2.0}, {"prior": 0.5}]
    assert [*find_paths([LINEAR], losses.likelihood, widths, Options())[0]] == [(0, 1), (0, 0)]


@pytest.mark.parametrize(
    ("problem", "loss", "members", "options"),
    [
        (LINEAR, losses.cb, PENALTIES, {}),
        (LINEAR, losses.likelihood - losses.log_cb, PENALTIES, {}),
        (LINEAR, lambda params, batch, hparams: 0, PENALTIES, {}),
        (Problem(None, models.LowRank.start(2, 2)), losses.likelihood, PENALTIES, {}),
        (LINEAR, losses.log_dual_bandit, [{"alpha": a} for a in (0.5, 0.9, 1)], {}),
        (LINEAR, losses.likelihood, PENALTIES, {"max_iterations": 20}),
        (LINEAR, losses.likelihood, PENALTIES, {"warm_start": False}),
    ],
)
def test_where_the_start_matters_each_member_has_its_own(problem, loss, members, options):
    assert list(map(len, find_paths([problem], loss, members, Options(**options)))) == [1, 1, 1]


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(1, 3), st.integers(1, 5))
def test_solutions_on_a_line_are_foreseen(n_members, n_problems, n_at_once):
    members = [{"l2": 2.0**-m} for m in range(n_members)]
    paths, errors = find_paths([LINEAR] * n_problems, losses.log_cb, members, Options()), []

    def solve(wave):
        errors.append([start and start.weights[0] - 100 * p - m for (p, m), start in wave.items()])
        return [Solution(Parts.of(np.float32(100 * p + m)), 0, 1, 0, 0) for p, m in wave]

    assert len(along(paths, n_at_once, solve)) == n_members * n_problems == sum(map(len, errors))
    assert set(errors[0]) == {None} and all(np.allclose(e, 0, atol=1e-4) for e in errors[2:])


def test_a_warm_grid_finds_the_same_minima_in_fewer_steps(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "1")
    log, l2 = sim.simulate(sim.World(), "uniform", 300), np.geomspace(100, 10, 6)
    warm, cold = (dualjax.fit_grid(log, "log_cb", l2=l2, warm_start=w) for w in (None, False))
    np.testing.assert_allclose(warm.loss, cold.loss, 1e-5)
    np.testing.assert_allclose(warm[-1].params.weights, cold[-1].params.weights, atol=2e-3)
    assert sum(p.iterations for p in warm) < sum(p.iterations for p in cold)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (losses.log_cb, {"pairs", "bands"}),
        (losses.banditnet, {"pairs"}),
        (lambda params, batch, hparams: losses.likelihood(params, batch), {"bands"}),
        (losses.likelihood + losses.snips, set()),
    ],
)
def test_a_fit_packs_only_what_its_loss_reads(loss, expected, monkeypatch):
    monkeypatch.setattr("dualjax.fitting.unread.ASKED_FROM", 0)
    monkeypatch.setattr("dualjax.fitting.unread._known", {})
    examples = Examples.of(sim.simulate(sim.World(60), "uniform", 5))
    assert unread_layouts(loss, Problem(examples, models.Linear.start(60, 60)), {}) == expected
