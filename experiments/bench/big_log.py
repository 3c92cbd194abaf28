"""Time and memory of the command on Parquet parts: python -m experiments.bench.big_log"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import special

N_ITEMS, N_FEATURES = 100, 20
ROWS_PER_WRITE, ROWS_PER_FILE = 250_000, 2_000_000
LIMIT_GB = 4  # of a log that is read in parts
IN_PARTS_FROM = 12_000_000  # rows


def write(folder: Path, n_rows: int, seed: int) -> None:
    """Ten rows a user, items shown by popularity, and clicks from one logistic model."""
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    slopes = world.normal(0, 0.1, (N_ITEMS, N_FEATURES))
    popularity = special.softmax(world.normal(0, 0.7, N_ITEMS))

    def block(first: int) -> pa.Table:
        rows = np.arange(first, min(first + ROWS_PER_WRITE, n_rows))
        x = random.standard_normal((N_FEATURES, len(rows)), np.float32)
        action = random.choice(N_ITEMS, len(rows), p=popularity)
        chance = special.expit(np.einsum("ij,ji->i", slopes[action], x) - 4)
        columns = {"user": rows // 10, "action": action, "propensity": popularity[action]}
        columns["reward"] = (random.random(len(rows)) < chance).astype(np.int8)
        return pa.table(columns | {f"x{j}": values for j, values in enumerate(x)})

    folder.mkdir(exist_ok=True)
    for part in range(0, n_rows, ROWS_PER_FILE):
        blocks = map(block, range(part, min(part + ROWS_PER_FILE, n_rows), ROWS_PER_WRITE))
        path = folder / f"part-{part // ROWS_PER_FILE:05}.parquet"
        pq.write_table(pa.concat_tables(blocks), path, use_dictionary=False, row_group_size=10**6)


def measure(*arguments: str | Path) -> tuple[float, float, float, str]:
    """The seconds, CPU seconds, peak GB and output of one `dualjax` command."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "dualjax", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"dualjax {arguments[0]} ended with status {process.returncode}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak / 1e9, output


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--workers", help="processes, or a Dask scheduler's address")
    flags = parser.parse_args(argv)
    workers = ["--workers", flags.workers] * bool(flags.workers)
    if flags.rows < 1:
        parser.error("--rows must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        log, policy = Path(folder, "log"), Path(folder, "policy")
        write(log, flags.rows, seed=1)
        runs = {"fit": measure("fit", log, "--method", flags.method, "--out", policy, *workers)}
        write(log, flags.rows, seed=2)  # a policy is not judged on its own training log
        runs["evaluate"] = measure("evaluate", log, "--policy", policy, "--json", *workers)
    print(f"{flags.rows:,} rows, {N_ITEMS} items, {N_FEATURES} features, method {flags.method}")
    for name, (seconds, cpu, peak, _) in runs.items():
        print(f"{name:<9}{seconds:7.1f} s{cpu:7.1f} CPU s{peak:7.2f} GB")
    result = json.loads(runs["evaluate"][3])
    print(f"verdict: {result['verdict']}; {result['reason']}")
    dr, n_events = result["estimates"]["dr"], result["diagnostics"]["events"]
    print(f"dr's interval is {dr['high'] - dr['low']:.3g} wide, on {n_events:,.0f} events")
    if flags.rows >= IN_PARTS_FROM and max(run[2] for run in runs.values()) > LIMIT_GB:
        sys.exit(f"the peak memory is above {LIMIT_GB} GB")


if __name__ == "__main__":
    main()
