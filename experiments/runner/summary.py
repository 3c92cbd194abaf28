"""Means and intervals over seeds, from a sweep's table."""

from collections.abc import Mapping

import pandas as pd
from scipy import special

SETTING = ["world_seed", "n_items", "logging", "train_users"]


def over_seeds(table: pd.DataFrame, by: list[str], value: str = "ctr") -> pd.DataFrame:
    """`mean`, and `half` the width of Student's 95% interval (NaN for one seed)."""
    result = table.groupby(by, sort=False)[value].agg(["mean", "sem", "count"])
    return result.assign(
        half=result["sem"] * special.stdtrit(result["count"] - 1, 0.975)
    ).reset_index()


def has_gaps(table: pd.DataFrame) -> bool:
    return {"logging", "skyline"} <= set(table.method) and bool(table.ctr.notna().all())


def gap_closed(table: pd.DataFrame) -> pd.DataFrame:
    """The table with `gap`: 0 at the logging policy's CTR, and 1 at the skyline's."""
    means = table.pivot_table("ctr", SETTING, "method")[["logging", "skyline"]]
    joined = table.join(means.add_suffix("_ctr"), on=SETTING)
    gap = (joined.ctr - joined.logging_ctr) / (joined.skyline_ctr - joined.logging_ctr)
    return table.assign(gap=gap)


def report(table: pd.DataFrame) -> str:
    """A block for each catalogue and logging policy: methods down, training sizes across."""
    rows = over_seeds(table, [*SETTING, "method"])
    rows["text"] = [
        "-"
        if pd.isna(mean)
        else f"{100 * mean:.3f}" + ("" if pd.isna(half) else f" +-{100 * half:.3f}")
        for mean, half in zip(rows["mean"], rows["half"], strict=True)
    ]
    blocks = []
    for (world, n_items, logging), part in rows.groupby(SETTING[:-1], sort=False):
        grid = part.pivot(index="method", columns="train_users", values="text")
        grid = grid.loc[part.method.unique()].rename_axis(index=None, columns="training users")
        title = f"{n_items} items, {logging} logging: CTR in %, with its 95% interval over seeds"
        title = f"World {world}, {title}" if table.world_seed.nunique() > 1 else title
        blocks.append(f"{title}\n{grid.to_string()}")
    trouble = table.status[table.status.isin(["failed", "no_clicks", "error"])].value_counts()
    blocks += [f"{count} runs have no result: {status}" for status, count in trouble.items()]
    if table.groupby(SETTING).ngroups > 1 and has_gaps(table):
        gaps = gap_closed(table).groupby("method").gap.mean().drop(["logging", "skyline"])
        lines = [f"{name:24}{gap:5.0%}" for name, gap in gaps.sort_values(ascending=False).items()]
        blocks.append(
            "\n".join(["Share of the gap from logging to skyline closed, on average", *lines])
        )
    return "\n\n".join(blocks)


def task_scores(table: pd.DataFrame) -> pd.DataFrame:
    """The table with `gap`: 0 at a random item's mean reward, and 1 at the skyline's."""
    means = table.pivot_table("ctr", "task", "method")
    low, high = (table.task.map(means[name]) for name in ("random", "skyline"))
    return table.assign(gap=(table.ctr - low) / (high - low))


def task_report(table: pd.DataFrame, seconds: Mapping[str, float]) -> str:
    """Tasks down, methods across. `seconds` are each method's, for one seed of all tasks."""
    rows = task_scores(table).query("method not in ('random', 'skyline')")
    by = ["task", "logging", "train_users"]
    scores = 100 * rows.pivot_table("gap", by, "method", sort=False)
    means = scores.groupby(level="logging", sort=False).mean()
    means.loc["all"], means.loc["CPU seconds"] = scores.mean(), pd.Series(seconds, dtype=float)
    title = "Share of the way from a random item to the skyline, in %, as the mean over seeds"
    shown = (each.to_string(float_format="{:.1f}".format, na_rep="-") for each in (scores, means))
    return "\n\n".join([title, *shown])
