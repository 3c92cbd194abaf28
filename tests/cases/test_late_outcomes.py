"""Daily updates learn from each event once, though its outcomes come later."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dualjax
from dualjax import sim
from dualjax.data import hours
from dualjax.data.sketch import Sketch
from experiments.studies.late_outcomes import joined_elsewhere, read

FEED = sim.Feed(n_items=4, per_day=1500)


def timed(seed, n=4000):
    """Rows of few values, of which equal ones prove nothing."""
    random = np.random.default_rng(seed)
    log = dualjax.Log.from_arrays(np.zeros((n, 1)), random.integers(2, size=n), random.random(n))
    return replace(log, time=1_741_000_000 + 60 * np.arange(n))


@given(st.lists(st.integers(1, 3999), min_size=1, max_size=6, unique=True), st.integers(0, 3))
def test_hours_know_their_events_whatever_the_rewards(cuts, back):
    log, seen, bounds = timed(0), None, [0, *sorted(cuts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hours, "MAX_HOURS", 32)
        for start, stop in pairwise(bounds):
            part = log.select(slice(start, stop))
            seen = hours.with_hours(Sketch(np.zeros(0, np.uint64), 0), seen, part, log.schema)
    first = max(bounds[-1] - 200 * back, 0) if back else 0
    again = replace(log, reward=1 - log.reward).select(slice(first, None))
    is_known, is_later = hours.known_rows(again, seen, log.schema)
    assert np.array_equal(is_known, np.arange(first, 4000) < bounds[-1])
    assert np.array_equal(is_later, ~is_known)
    assert bounds[-1] < 60 or hours.known_rows(timed(1), seen, log.schema)[0].sum() == 0


def n_learnt(policy):
    return policy.training_hashes.n_events + policy.training_hashes.n_earlier


@pytest.mark.slow
def test_no_event_is_lost_or_counted_twice(tmp_path):
    def log(start, stop):
        return read(FEED, start, stop, 0, ignore="city")

    dualjax.fit(log(0, 2), "best_item").save(tmp_path / "p")
    first, times = dualjax.load_policy(tmp_path / "p"), FEED.tables(0, 5).impressions["time"]
    with pytest.raises(dualjax.InputError, match=r"from 2025-03-04 .* too young.*accept='gap'"):
        first.update(log(2, 4))
    with_gap = first.update(log(2, 4), accept="gap")
    for policy in (with_gap.update(last := log(0, 5)), first.update(log(1, 4)).update(last)):
        assert n_learnt(policy) == np.sum(times <= last.time.max())


@pytest.mark.slow
def test_an_unripe_tail_is_learnt_from_when_it_comes_again():
    today, ripe = (joined_elsewhere(1, 10_000, 2, delay) for delay in (3, 0))
    with pytest.warns(dualjax.DualjaxWarning, match="too young"):
        policy = dualjax.fit(ripe[:5000], "best_item").update(today[5000:])
    assert n_learnt(policy) < 18_000
    with pytest.warns(dualjax.DualjaxWarning, match="learnt from before"):
        assert n_learnt(policy.update(ripe)) == len(ripe)
