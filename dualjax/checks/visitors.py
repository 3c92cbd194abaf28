"""Do events come in clusters, such as a visitor's, that the log does not declare?"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from dualjax.checks.findings import FALSE_ALARMS
from dualjax.checks.sample import Sample
from dualjax.data.arrays import gaps_apart
from dualjax.data.columns import column_values
from dualjax.data.log import Log
from dualjax.data.sketch import event_hashes
from dualjax.ope.intervals import FEW_USERS
from dualjax.ope.result import Finding
from dualjax.ope.verdict import MIN_USERS

MIN_FEATURE_VALUES = 30  # a feature with fewer is a kind of visitor, and not one visitor
HINT_Z, CLEAR_Z = 2.0, 4.0
NOTABLE_EFFECT = 1.2


class Clustering(NamedTuple):
    column: str
    effect: float  # how many times the variance of independent events
    z: float


def find_visitors(sample: Sample, leaks: Collection[str]) -> Clustering | None:
    """The column whose clusters add most variance. A feature or a timestamp needs clear evidence,
    and an id only a hint; or none if it has so many values that resampling by it costs nothing."""
    log, found = sample.log, []
    residual = log.reward - _item_means(log)[log.action]
    features = [name for name in _features(sample) if name not in leaks]
    for name in [*log.ids, *features]:
        group, is_ordered = cluster_codes(log, name)
        fewest = MIN_USERS if name in log.ids else MIN_FEATURE_VALUES
        if not fewest <= group.max() + 1 < len(log) or _follows_item(log, group):
            continue
        scores = []
        for within in (0 * log.action, log.action):  # a visitor's level, then their tastes
            alike = _Pairs.of(group, within, residual)
            if is_ordered:
                neighbours = [_Pairs.of((group + k) // 2, within, residual) for k in (0, 1)]
                alike = alike.beyond(neighbours)
            effect = 1 + alike.product / (residual @ residual + 1e-300) / sample.share
            scores.append(Clustering(name, effect, alike.product / alike.noise))
        sizes = np.bincount(group)
        least_z = -np.inf if len(log) ** 2 >= FEW_USERS * (sizes @ sizes) else HINT_Z
        found += [s for s in scores if is_clear(s) or (name in log.ids and s.z > least_z)]
    # A feature that visitors share, such as their city, must not stand in for their ids.
    return max(found, key=lambda c: (is_clear(c), c.column in log.ids, c.effect), default=None)


def is_clear(found: Clustering) -> bool:
    return found.z > CLEAR_Z and found.effect > NOTABLE_EFFECT


def visitors_finding(found: Clustering) -> Finding:
    evidence = (
        f"events with the same {found.column!r} are alike, as a visitor's or repeated rows are: "
        f"they have {found.effect:.3g} times the variance of separate events"
    )
    return Finding("visitors", found.column, evidence, "they are resampled together; user= says so")


def check_duplicates(sample: Sample) -> list[Finding]:
    """Rows that repeat only where there is a reward add to it, which no resampling undoes."""
    log, rewarded = sample.log, sample.rewarded
    if log.weight is not None or not 0 < rewarded.mean() < 0.5:
        return []
    columns = {"row": event_hashes(log, log.schema), "user": log.user, "time": log.time}
    repeats = pd.DataFrame(columns | dict(enumerate(log.ids.values()))).duplicated().to_numpy()
    with_reward, without = repeats[rewarded].mean(), repeats[~rewarded].mean()
    chance = special.bdtrc(repeats[rewarded].sum() - 1, repeats.sum(), rewarded.mean())
    if without > 0.05 or with_reward < 3 * without or chance > FALSE_ALARMS / 10:
        return []
    evidence = (
        f"{with_reward:.1%} of the rows with a reward repeat another exactly, and {without:.1%} of "
        "those without, as when a join multiplies clicks"
    )
    remedy = "keep one row for each recommendation"
    return [Finding("duplicates", None, evidence, remedy, blocks=True)]


def cluster_codes(log: Log, name: str) -> tuple[np.ndarray, bool]:
    """[events] codes from 0, with one of its own for each gap; and whether they are in order."""
    is_ordered = name not in log.ids and name not in log.schema.categorical
    values = column_values(log, name)
    codes = pd.factorize(values, sort=is_ordered)[0]
    return gaps_apart(codes), is_ordered


class _Pairs(NamedTuple):
    """Over all pairs of events in one cluster, the products of their residuals."""

    product: float
    n_pairs: float
    noise: float  # the product's standard deviation, if events are separate

    @classmethod
    def of(cls, group: np.ndarray, within: np.ndarray, residual: np.ndarray) -> "_Pairs":
        cell = pd.factorize(group.astype(np.int64) * (int(within.max()) + 1) + within)[0]
        size, sums, squares, fourths = (np.bincount(cell, residual**k) for k in (0, 1, 2, 4))
        product = sums @ sums - squares.sum()
        # Rare clicks seldom meet, so the variance is that of events dealt out at random.
        n_pairs, variance = float(size @ (size - 1)), np.mean(residual**2)
        noise = 2 * max(squares @ squares - fourths.sum(), n_pairs * variance**2)
        return cls(product, n_pairs, (noise + 1e-300) ** 0.5)

    def beyond(self, wider: list["_Pairs"]) -> "_Pairs":
        """Less what neighbouring values share. Equal values of a measurement are alike only because
        near ones are, which is not so for an id."""
        product, n_pairs, _ = np.mean(wider, axis=0) - np.array(self)
        shared = max(product, 0) * self.n_pairs / max(n_pairs, 1)
        return self._replace(product=(self.product - shared) * (shared < self.product / 2))


def _features(sample: Sample) -> Iterator[str]:
    """The categories, the time, and a few numbers whose values repeat."""
    log = sample.log
    yield from (name for name in log.schema.categorical if name not in log.schema.forms)
    if log.time is not None:
        yield log.declared.time_column
    n_values = np.array([len(pd.unique(values)) for values in sample.numbers.T])
    repeating = np.flatnonzero((n_values >= MIN_FEATURE_VALUES) & (n_values < 0.99 * len(log)))
    yield from (log.schema.numeric[j] for j in repeating[np.argsort(-n_values[repeating])][:8])


def _item_means(log: Log) -> np.ndarray:
    """Each with one event of the mean reward, so that a rare item keeps its residuals."""
    total = np.bincount(log.action, log.reward, log.n_items) + log.reward.mean()
    return total / (np.bincount(log.action, minlength=log.n_items) + 1)


def _follows_item(log: Log, group: np.ndarray) -> bool:
    """Whether it is the item's own id in another form, such as its brand's or its picture's."""
    n_pairs = len(pd.unique(group.astype(np.int64) * log.n_items + log.action))
    return n_pairs <= 1.1 * len(pd.unique(log.action)) < len(log) / 2
