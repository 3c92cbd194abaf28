"""Does a log that was joined elsewhere end in events whose outcomes had not come yet?"""

from itertools import product

import numpy as np
from scipy import special

from dualjax.data.log import Log
from dualjax.data.pages import page_times
from dualjax.data.times import DAY, as_duration, is_calendar
from dualjax.ope.result import Finding

CHECK = "late outcomes"
# The lowest ordinary rate: as a share of that of the same hours on earlier days, or of any hours.
USUAL_DIP, DAILY_DIP = 0.7, 0.4
RISK = 0.005  # of an alarm on a log that dips so low; on most logs it is far smaller
MISSING = 0.02  # of its outcomes, which the youngest event that is kept may lack
MIN_REWARDS = 30


def ripe_rows(log: Log) -> tuple[np.ndarray | None, list[Finding]]:
    """[events] whether it is old enough; or None if the log has no unripe tail."""
    if log.time is None or log.time.dtype.kind not in "Mfiu" or np.mean(log.reward != 0) > 0.8:
        return None, []
    time = page_times(log)
    if not is_calendar(time) or np.count_nonzero(log.reward) < MIN_REWARDS:
        return None, []
    first, last = np.quantile(time, [0.001, 0.999])  # a few may be of a wrong clock
    if not (span := last - first):
        return None, []
    step = 3600 / 2 ** np.clip(np.ceil(np.log2(1000 * 3600 / span)), 0, 20)
    place = (np.clip(last - time, 0, span) / step).astype(int)
    shown, won = (np.bincount(place, log.count * x) for x in (1, log.reward != 0))
    # Rewards that have weights are worth fewer than their sum.
    weights = log.count[log.reward != 0]
    if log.declared.weight_kind != "count":
        size = max(weights @ weights / max(weights.sum(), 1e-9), 1)
        shown, won = shown / size, won / size
    age = step * np.arange(len(shown))
    tails = np.unique(np.geomspace(1, len(age) // 2, 24).astype(int))
    p_value, tail, rate, usual = min(_dip(shown, won, age, tail) for tail in tails)
    if p_value > RISK:
        return None, []
    wait = _ripening_time(shown, won, age + step / 2)
    held = min(wait, span / 2)
    is_ripe = time <= last - held
    evidence = (
        f"the log ends in events that seem too young to have their outcomes: {rate:.2%} of those "
        f"in the last {as_duration(tail * step)} have a reward, against {usual:.2%} before"
    )
    remedy = (
        f"the {np.sum(~is_ripe):,} events of the last {as_duration(held)} are left "
        f"out{', and earlier ones may lack some too' * bool(wait > held)}; give them again "
        "when they are older, and say how long with window=, or overrule this with trust="
    )
    return is_ripe, [Finding(CHECK, log.declared.time_column, evidence, remedy)]


def _dip(
    shown: np.ndarray, won: np.ndarray, age: np.ndarray, tail: int
) -> tuple[float, int, float, float]:
    """The p-value of so few rewards in the last `tail` steps; that number; and the two rates."""
    is_earlier = age >= age[tail]
    is_alike, dip = is_earlier & (age % DAY < age[tail]), USUAL_DIP
    n, k = shown[:tail].sum(), won[:tail].sum()
    if shown[is_alike].sum() < n / 2:
        is_alike, dip = is_earlier, DAILY_DIP
    n_before, k_before = shown[is_alike].sum(), won[is_alike].sum()
    # Bursts and returning users make counts scatter more than chance does. Earlier stretches of
    # as many events show by how much, and second differences leave out the smooth daily cycle.
    stretch = (np.cumsum(shown[tail:]) // max(n, 1)).astype(int)
    sizes, sums = (np.bincount(stretch, x[tail:])[:-1] for x in (shown, won))
    counts = n * sums[sizes > 0] / sizes[sizes > 0]
    if not n or not k_before or len(counts) < 3 or not counts.any():
        return 1.0, tail, 0.0, 0.0
    scatter = max(np.mean(np.diff(counts, 2) ** 2) / 6 / counts.mean(), 1)
    share = dip * n / (dip * n + n_before)
    p_value = special.betaincc(k / scatter + 0.5, k_before / scatter + 0.5, share)
    return float(p_value), tail, k / n, k_before / n_before


def _ripening_time(shown: np.ndarray, won: np.ndarray, age: np.ndarray) -> float:
    """Of the curve of outcomes by age that fits best, beside a rate for each hour of the day."""
    hour = (age % DAY // 3600).astype(int) * (age[-1] > 1.5 * DAY)
    totals = np.bincount(hour, won)

    def fit(curve: tuple[float, float, float]) -> float:
        wait, late_share, steepness = curve
        ripeness = 1 - late_share * (MISSING / late_share) ** ((age / wait) ** steepness)
        due = np.bincount(hour, shown * ripeness)
        return special.xlogy(won, ripeness).sum() - special.xlogy(totals, due).sum()

    waits = np.geomspace(2 * age[0], 2 * age[-1], 60)
    return float(max(product(waits, (0.5, 0.75, 0.999), (0.7, 1, 2, 8)), key=fit)[0])
