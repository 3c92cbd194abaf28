"""Which worker runs which cell, and how."""

from experiments.runner import workers
from experiments.runner.plan import Cell


def cell(users, seed, phase="final"):
    return Cell(phase, 10, "uniform", users, seed, 42)


def test_a_worker_stays_with_a_setting_and_else_takes_one_that_nobody_has():
    waiting = [cell(9, 1), cell(5, 1), cell(1, 0)]
    assert workers.next_cell(waiting, cell(5, 0), [cell(9, 0)]) == cell(5, 1)
    assert workers.next_cell(waiting, cell(7, 0), [cell(9, 0), cell(5, 0)]) == cell(1, 0)
    assert workers.next_cell(waiting[:2], None, [cell(9, 0), cell(5, 0)]) == cell(9, 1)


def test_a_cluster_judges_the_cells_of_a_benchmark_of_estimators(monkeypatch):
    monkeypatch.setattr(workers, "_join", lambda *_: "")
    monkeypatch.setattr(workers, "judge_cell", lambda *_: "judged")
    monkeypatch.setattr(workers, "run_cell", lambda *_: "tested")
    jobs = ((None, None, {}, None, cell(1, 0, phase), []) for phase in ("judge", "final"))
    assert [workers._run_on_dask(*job) for job in jobs] == ["judged", "tested"]
