"""Position bias in a fit: where it starts, and what to tell the user of it."""

from dataclasses import replace

import numpy as np

from dualjax.data.log import Log
from dualjax.data.pages import comparable_slots, has_slots, n_slots
from dualjax.data.splitting import without_features


def without_position(log: Log) -> tuple[Log, bool]:
    """The log without its position as a feature, if it is of lists; and whether position bias is to
    stand in for that. A page's one reward says nothing of its slots."""
    if not has_slots(log):
        return log, False
    plain = without_features(replace(log, catalogue=None), ["position"])  # a candidate's is a rank
    return replace(plain, catalogue=log.catalogue), not log.declared.reward_per_page


def slot_start(log: Log) -> np.ndarray:
    """[slots] the logarithms of the rates of reward, with the top slot a little ahead of a tie."""
    assert log.position is not None
    size, slots = np.abs(log.reward) * log.count, n_slots(log)
    total, count = (np.bincount(log.position, each, slots) for each in (size, log.count))
    rate = (total + size.sum() / np.count_nonzero(size) / 2) / (count + 1)
    rate = np.where(count > 0, rate, rate[count > 0].min())
    return (np.log(rate / rate.max()) - 1e-3 * np.arange(slots)).astype(np.float32)


def slot_notes(log: Log, seen: np.ndarray | None) -> list[str]:
    """The bias that was learnt, and then any reason to doubt it."""
    if seen is None:
        return []
    notes = [f"position bias, from the first slot on: {', '.join(f'{s:.2f}' for s in seen)}"]
    if log.position is not None and not comparable_slots(log):
        notes.append(
            "position bias cannot be learnt from this log, as its items never move between some of "
            "the slots; it is mixed up with their relevance until the logger shuffles them"
        )
    return notes
