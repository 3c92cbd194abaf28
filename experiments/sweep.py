"""Tunes, trains and A/B tests methods over catalogues, logging policies, log sizes and seeds.

    python -m experiments.sweep --flagfile=experiments/configs/quick.cfg

The same command resumes a sweep that was stopped.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

from absl import flags
from tqdm import tqdm

from experiments.runner import flagfiles, offline, plan, store, summary, sweep_flags, workers
from experiments.runner.plan import Plan, Results
from experiments.runner.sweep_flags import INCIDENTAL, Protocol

PROGRESS = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left"


def main(argv: Sequence[str]) -> None:
    values = flagfiles.parse(sweep_flags.define(), argv, __doc__)
    folder, started = Path(values.output_dir).expanduser(), time.monotonic()
    protocol = sweep_flags.check(values)
    if values.log is not None:
        return offline.sweep(values, protocol, folder)
    if values.dry_run:
        store.check_settings(folder, store.describe(protocol))
        return _list_work(values, store.load(folder))
    from experiments.plotting import plots

    with store.claim(folder, store.describe(protocol)):
        results = store.load(folder)
        store.write_text(folder / "flags.cfg", flagfiles.serialise(values, INCIDENTAL))
        _compute(values, protocol, folder, results)
        table = plan.table(plan.final(values, results), results)
        tuning = plan.table(plan.tuning(values), results)
        for name, frame in (("results", table), ("tuning", tuning)):
            store.write_text(folder / f"{name}.csv", frame.to_csv(index=False, float_format="%.6g"))
        figures = plots.draw_sweep(folder, table, tuning)
    print(summary.report(table))
    written = ", ".join(str(path) for path in [folder / "results.csv", *figures])
    print(f"\nWrote {written} in {time.monotonic() - started:.0f} s")


def _compute(values: flags.FlagValues, protocol: Protocol, folder: Path, results: dict) -> None:
    if not (work := _work(values, results)):
        return
    if values.scheduler is None:
        place = workers.local(values.workers, values.cache_dir)
    else:
        place = workers.dask(values.scheduler, values.cache_dir)
    total = sum(plan.cost(*task) for task in work.items())
    pause = 0.5 if sys.stderr.isatty() else 10
    with (
        place as run,
        tqdm(
            desc="starting", total=total, bar_format=PROGRESS, mininterval=pause, smoothing=0
        ) as bar,
    ):
        for phase, name in (("tune", "tuning"), ("final", "final runs")):
            todo = {
                cell: runs for cell, runs in _work(values, results).items() if cell.phase == phase
            }
            if todo:
                bar.set_description_str(name)
            for cell, finished in run(protocol, todo):
                results[cell] = results.get(cell, {}) | finished
                store.save(folder, cell, results[cell])
                bar.update(min(plan.cost(cell, todo[cell]), total - bar.n))
        bar.update(total - bar.n)


def _work(values: flags.FlagValues, results: Results) -> Plan:
    return plan.missing(plan.tuning(values) | plan.final(values, results), results)


def _list_work(values: flags.FlagValues, results: Results) -> None:
    work = _work(values, results)
    for cell, runs in work.items():
        methods = ", ".join(dict.fromkeys(run.method for run in runs))
        print(
            f"{cell.phase}: {cell.n_items} items, {cell.logging}, {cell.train_users} users, "
            f"seed {cell.seed}: {len(runs)} runs ({methods})"
        )
    print(f"{sum(map(len, work.values()))} runs in {len(work)} cells are left to do")


if __name__ == "__main__":
    flagfiles.run(main)
