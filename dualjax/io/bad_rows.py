"""The one rule for unusable rows: a few are set aside, unless that could bias a result."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from dualjax.base.errors import InputError
from dualjax.base.lazy import stats
from dualjax.data.declared import SetAside
from dualjax.data.log import Log
from dualjax.io import roles
from dualjax.io.layouts.lists import page_codes
from dualjax.io.roles import ReadOptions, Roles
from dualjax.io.sheet import BadRows, Sheet

MAX_SHARE = 0.05  # of the rows, and of the events that they stand for
MAX_OF_PAGES = 0.25  # with the rest of their pages, as a list is judged whole or not at all
MAX_UNKNOWN = 0.25  # rows of unknown reward, for each row with an uncommon one
FALSE_ALARMS = 0.002
SAME_PAGE = "on a page with such a row"


def read_usable(
    sheet: Sheet,
    parts: Roles,
    options: ReadOptions,
    read: Callable[[Sheet, Roles, ReadOptions], Log],
    is_event: np.ndarray | bool = True,
) -> Log:
    """Reads again without the rows that `read` objects to. Their `origin` numbers the rest."""
    kept: np.ndarray = np.arange(sheet.n_rows, dtype=np.int32)
    rest = sheet = replace(sheet, origin=kept)
    fault, errors = np.zeros(sheet.n_rows, np.int32), list[BadRows]()  # 1 + each row's error
    while True:
        try:
            log = read(rest, dict(parts), options)
            break
        except BadRows as error:
            if error.rows is None:
                raise
            errors.append(error.with_traceback(None))  # which would hold all that was read
            fault[error.rows] = len(errors)
        weight, page = _weights(sheet, parts) * is_event, page_codes(sheet, parts)
        is_lost = fault > 0 if page is None else np.bincount(page, fault)[page] > 0
        is_many = (
            np.mean(fault > 0) > MAX_SHARE or weight[fault > 0].sum() > MAX_SHARE * weight.sum()
        )
        if is_many or is_lost.mean() > MAX_OF_PAGES:
            many = f" ({is_lost.sum():,} of {len(fault):,} rows are too many to set aside)"
            commonest = errors[np.bincount(fault)[1:].argmax()]
            raise InputError(f"{commonest}{many if is_lost.sum() > 1 else ''}")
        rest = sheet.take(kept := np.flatnonzero(~is_lost))
    if not errors:
        return log
    rows, reward = np.flatnonzero(is_lost), _rewards(sheet, parts, page)
    is_own = weight > 0
    if "page_reward" in parts:  # a page has one reward, however many of its rows are at fault
        is_own &= ~pd.DataFrame({"page": page, "fault": fault}).duplicated().to_numpy()
    # Among a hundred parts of one log, the test for a bias would give false alarms.
    for number, first in enumerate([] if options.is_part else errors, 1):
        if bias := _bias(reward[is_own & (fault == number)], log.reward):
            raise InputError(f"{first} (such rows cannot be set aside, as {bias})")
    causes = np.array([SAME_PAGE, *(each.cause for each in errors)], object)[fault[rows]]
    known = reward[rows], _known(sheet, parts, "propensity")[rows]
    aside = SetAside(_table(sheet, rows, causes), *known, weight[rows] / weight[kept].sum())
    notes = (f"set aside {n:,} row{'s' * (n > 1)}: {cause}" for cause, n in Counter(causes).items())
    return replace(log, notes=(*log.notes, *notes), declared=replace(log.declared, set_aside=aside))


def _known(sheet: Sheet, parts: Roles, part: str) -> np.ndarray:
    """[rows] NaN where there is no usable number."""
    if part not in parts:
        return np.full(sheet.n_rows, np.nan)
    values = roles.known_values(sheet, parts, part)[0]
    return np.where(np.abs(values) < 1e30, values, np.nan)


def _weights(sheet: Sheet, parts: Roles) -> np.ndarray:
    given = _known(sheet, parts, "weight")
    usual = given[given >= 0].mean() if (given >= 0).any() else 1
    return np.where(given >= 0, given, usual) * (
        1 if sheet.stands_for is None else sheet.stands_for
    )


def _rewards(sheet: Sheet, parts: Roles, page: np.ndarray | None) -> np.ndarray:
    if "page_reward" in parts:
        pages = pd.Series(_known(sheet, parts, "page_reward")).groupby(page)
        return (pages.transform("first") / pages.transform("size")).to_numpy()
    return -_known(sheet, parts, "cost") if "cost" in parts else _known(sheet, parts, "reward")


def _table(sheet: Sheet, rows: np.ndarray, causes: np.ndarray) -> pd.DataFrame:
    columns = [[*map(sheet.place, rows.tolist())], causes]
    columns += [sheet.fetch(j).take(rows).to_pylist() for j in range(len(sheet.columns))]
    table = pd.concat([pd.Series(cells, rows, dtype=object) for cells in columns], axis=1)
    return table.set_axis(["place", "cause", *sheet.columns], axis=1)


def _bias(aside: np.ndarray, kept: np.ndarray) -> str | None:
    """Why rows with these rewards may not be like the others."""
    known, usual = aside[~np.isnan(aside)], np.median(kept)
    if len(aside) - len(known) > max(MAX_UNKNOWN * np.count_nonzero(kept != usual), 1):
        return "their rewards are unknown, and could be a large part of all"
    for is_beyond in (np.greater, np.less):
        ours, theirs = (int(is_beyond(each, usual).sum()) for each in (known, kept))
        chance = stats.hypergeom(len(known) + len(kept), ours + theirs, len(known))
        if min(chance.cdf(ours), chance.sf(ours - 1)) < FALSE_ALARMS / 2:
            return f"their mean reward is {known.mean():.3g}, and the others' {kept.mean():.3g}"
    return None
