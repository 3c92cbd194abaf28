"""How the time to join outcomes to impressions grows.

python -m experiments.bench --only=outcomes
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import dualjax
from experiments.bench.measure import peak_gb

SIZES, REPEATS = (200_000, 2_000_000), 3


def outcomes() -> Iterator[str]:
    """All of `read_log`, on Parquet files with ids as text. 5% are clicked, and 1% bought."""
    seconds = []
    for n_rows in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            files = _written(n_rows, Path(folder))
            seconds.append(min(_cpu_seconds(files) for _ in range(REPEATS)))
        yield f"{n_rows:,} impressions: {seconds[-1]:.2f} CPU seconds, {peak_gb():.1f} GB at most"
    yield f"ten times the impressions take {seconds[1] / seconds[0]:.1f} times the time"


def _cpu_seconds(files: list[Path]) -> float:
    started = time.process_time()
    dualjax.read_log(files[0], outcomes=files[1:])
    return time.process_time() - started


def _written(n_rows: int, folder: Path) -> list[Path]:
    random = np.random.default_rng(0)

    def ids(prefix: str, numbers: np.ndarray) -> pd.Series:
        return prefix + pd.Series(numbers).astype(str)

    def later(rows: pd.DataFrame, hours: float) -> pd.DataFrame:
        delay = random.exponential(3600 * hours, len(rows)).astype(int)
        return rows.assign(time=rows["time"] + delay).sort_values("time")

    shown = pd.DataFrame(
        {
            "request_id": ids("r", random.permutation(n_rows)),
            "user_id": ids("u", random.integers(n_rows // 10, size=n_rows)),
            "item_id": ids("sku", random.integers(1000, size=n_rows)),
            "time": np.sort(1_741_000_000 + random.integers(7 * 86_400, size=n_rows)),
            "age": random.integers(18, 80, n_rows),
            "propensity": 0.001,
        }
    )
    clicks = later(shown[random.random(n_rows) < 0.05], 1)
    orders = later(clicks.sample(frac=0.2, random_state=0), 3).assign(value=9.99)
    tables = {
        "impressions": shown[random.random(n_rows) < 0.999],  # so that some outcomes are orphans
        "clicks": clicks[["request_id", "item_id", "time"]],
        "purchases": orders[["user_id", "item_id", "time", "value"]],
    }
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet", index=False)
    return [folder / f"{name}.parquet" for name in tables]
