"""The validated event log: the one place that checks data values."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from dualjax.errors import EventError, InputError, check_count
from dualjax.schema import Schema

MAX_ITEMS = 1_000_000
MAX_EVENTS = 200_000_000
MIN_PROPENSITY = 1e-30  # its inverse, times a count, must stay finite in float32

HostMatrix: TypeAlias = Any  # a 2-D numpy array or a scipy.sparse.csr_array


class Views(NamedTuple):
    """Organic views in order. Context row c counts `item[start[c]:stop[c]]`."""

    user: np.ndarray  # [views], ascending
    item: np.ndarray  # [views]
    start: np.ndarray  # [contexts]
    stop: np.ndarray  # [contexts]

    def counts(self, n_items: int, decay: float = 1.0) -> sparse.csr_array:
        """[contexts, items] view counts, each view weighted by `decay` ** (views since)."""
        lengths = (self.stop - self.start).astype(np.int64)
        # Spelling out every history at once would take many times the memory of the result.
        cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // 4_000_000)) + 1
        blocks = []
        for stop, length in zip(np.split(self.stop, cuts), np.split(lengths, cuts), strict=True):
            bounds = np.concatenate([[0], np.cumsum(length)])
            age = np.repeat(bounds[1:], length) - np.arange(bounds[-1]) - 1
            seen = self.item[np.repeat(stop, length) - 1 - age]
            weight = np.ones(len(age), np.float32) if decay == 1 else np.float32(decay) ** age
            block = sparse.csr_array(
                (weight.astype(np.float32), seen.astype(np.int32), bounds.astype(np.int32)),
                shape=(len(stop), n_items),
            )
            block.sum_duplicates()
            blocks.append(block)
        return sparse.vstack(blocks, format="csr")


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Logged recommendations. Get one from `read_log`, `sim.simulate` or `Log.from_arrays`."""

    contexts: HostMatrix  # [contexts, features] float32, raw
    context: np.ndarray  # [events] row of `contexts`
    action: np.ndarray  # [events] index into `items`
    reward: np.ndarray  # [events]
    propensity: np.ndarray | None  # [events]
    user: np.ndarray | None  # [events] codes from 0; None if events are independent
    weight: np.ndarray | None  # [events] how many events the row stands for
    position: np.ndarray | None  # [events] slot on the page, from 0
    allowed: HostMatrix | None  # [contexts, items] sparse bool
    logging: HostMatrix | None  # [contexts, items] sparse, the logger's whole distribution
    items: np.ndarray  # [items] ids as the user wrote them: integers or strings
    schema: Schema
    views: Views | None
    notes: tuple[str, ...]  # what the reader used, skipped or assumed

    @classmethod
    def from_arrays(
        cls,
        contexts: Any,
        action: Any,
        reward: Any,
        propensity: Any = None,
        *,
        context: Any = None,
        user: Any = None,
        weight: Any = None,
        position: Any = None,
        allowed: Any = None,
        logging: Any = None,
        items: Any = None,
        schema: Schema | None = None,
        views: Views | None = None,
        notes: tuple[str, ...] = (),
    ) -> "Log":
        """Checks arrays and makes a log of them.

        `contexts`, `allowed` and `logging` have a row per event, unless `context` says which
        row each event has. `action` indexes `items`, which is a list of ids or their number.

        >>> Log.from_arrays([[1.0], [0.0]], action=[0, 2], reward=[1, 0], propensity=[0.5, 0.2])
        Log(2 events, 3 items, 1 features, mean reward 0.5)
        """
        n_events = np.size(action)
        if not 0 < n_events <= MAX_EVENTS:
            raise InputError(f"a log needs 1 to {MAX_EVENTS:,} recommendations, not {n_events:,}")
        contexts = as_matrix(contexts, "contexts")
        n_contexts, n_features = contexts.shape
        if context is None and n_contexts != n_events:
            raise InputError(f"contexts has {n_contexts:,} rows for {n_events:,} events")
        action = _indices("action", action, n_events, MAX_ITEMS)
        if items is None:
            table = allowed if allowed is not None else logging
            items = int(action.max()) + 1 if table is None else np.shape(table)[-1]
        check_count("the number of items", len(items) if np.ndim(items) else items, 1, MAX_ITEMS)
        items = np.asarray(items) if np.ndim(items) else np.arange(items)
        shape = (n_contexts, len(items))
        log = cls(
            contexts=contexts,
            context=np.arange(n_events, dtype=np.int32)
            if context is None
            else _indices("context", context, n_events, n_contexts),
            action=action,
            reward=_numbers("reward", reward, n_events),
            propensity=None if propensity is None else _numbers("propensity", propensity, n_events),
            user=None if user is None else _codes("user", user, n_events),
            weight=None if weight is None else _numbers("weight", weight, n_events),
            position=None if position is None else _indices("position", position, n_events, 10**4),
            allowed=_item_table("allowed", allowed, shape, bool),
            logging=_item_table("logging", logging, shape, np.float32),
            items=items if items.dtype.kind in "iu" else items.astype(str),
            schema=schema or Schema("table", tuple(f"x{j}" for j in range(n_features))),
            views=views,
            notes=notes,
        )
        _check(log)
        return log

    def __len__(self) -> int:
        return len(self.action)

    def __repr__(self) -> str:
        users = "" if self.user is None else f"{self.n_users:,} users, "
        return (
            f"Log({len(self):,} events, {users}{self.n_items:,} items, "
            f"{self.n_features:,} features, mean reward {self.mean_reward:.4g})"
        )

    @property
    def n_items(self) -> int:
        return len(self.items)

    @property
    def n_features(self) -> int:
        return self.contexts.shape[1]

    @property
    def n_users(self) -> int:
        return len(self) if self.user is None else int(np.count_nonzero(np.bincount(self.user)))

    @property
    def count(self) -> np.ndarray:
        """[events] the row weights, or ones."""
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def mean_reward(self) -> float:
        return float(np.average(self.reward, weights=self.weight))

    @cached_property
    def fingerprint(self) -> str:
        """Recognises these events again, in any row order and from any file format."""
        propensity = self.reward if self.propensity is None else self.propensity
        size = np.asarray(abs(self.contexts).sum(axis=1, dtype=np.float64))[self.context]
        shown = np.bincount(self.action)[self.action]
        key = np.stack([self.reward, propensity, size], dtype=np.float32).view(np.uint32) >> 8
        mixed = (key[0] * np.uint64(1_000_003) + key[1]) * np.uint64(998_244_353) + key[2]
        return hashlib.sha256(np.sort(mixed * shown.astype(np.uint64)).data).hexdigest()[:16]

    def select(self, events: Any) -> "Log":
        """The log of some events (a mask, indices or a slice), with their users' views alone."""
        rows, context = np.unique(self.context[events], return_inverse=True)
        if not len(rows):
            raise InputError("the selection holds no events")

        def pick(array: Any, rows: Any) -> Any:
            return None if array is None else array[rows]

        views = self.views
        if views is not None and self.user is not None:
            kept = np.isin(views.user, self.user[events])
            before = np.concatenate([[0], np.cumsum(kept)])
            start, stop = before[views.start[rows]], before[views.stop[rows]]
            views = Views(views.user[kept], views.item[kept], start, stop)
        per_event = ("action", "reward", "propensity", "user", "weight", "position")
        return replace(
            self,
            context=context.astype(np.int32),
            views=views,
            **{name: pick(getattr(self, name), events) for name in per_event},
            **{n: pick(getattr(self, n), rows) for n in ("contexts", "allowed", "logging")},
        )

    def folds(self, n_folds: int, seed: int = 0) -> np.ndarray:
        """[events] a random fold for each event, the same for all events of one user."""
        user = np.arange(len(self)) if self.user is None else self.user
        present = np.flatnonzero(np.bincount(user))
        fold = np.zeros(present[-1] + 1, np.int32)
        fold[present] = np.random.default_rng(seed).permutation(len(present)) % n_folds
        return fold[user]


def as_matrix(values: Any, name: str) -> HostMatrix:
    """A float32 matrix, sparse if it came sparse."""
    if sparse.issparse(values):
        matrix = sparse.csr_array(values, dtype=np.float32)
        matrix.sum_duplicates()
        return matrix
    try:
        with np.errstate(over="ignore"):  # what overflows is reported as not finite
            matrix = np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a table of numbers ({error})") from None
    if matrix.ndim != 2:
        raise InputError(f"{name} must have rows and columns, but has shape {matrix.shape}")
    return matrix


def bad_rows(matrix: HostMatrix, is_good: Any = np.isfinite) -> np.ndarray:
    """[rows] whether a row holds a value that `is_good` refuses."""
    if not sparse.issparse(matrix):
        return ~is_good(matrix).all(axis=1)
    bad = np.zeros(matrix.shape[0], bool)
    bad[np.searchsorted(matrix.indptr, np.flatnonzero(~is_good(matrix.data)), "right") - 1] = True
    return bad


def _refuse(bad: np.ndarray, cause: str, values: np.ndarray | None = None) -> None:
    if bad.any():
        event = int(bad.argmax())
        raise EventError(event, cause if values is None else cause.format(f"{values[event]:.10g}"))


def _column(name: str, values: Any, n_events: int) -> np.ndarray:
    column = np.asarray(values)
    if column.shape != (n_events,):
        raise InputError(f"{name} has shape {column.shape}, but there are {n_events:,} events")
    return column


def _numbers(name: str, values: Any, n_events: int) -> np.ndarray:
    column = _column(name, values, n_events)
    try:
        column = column.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers ({error})") from None
    _refuse(np.isnan(column), f"{name} is missing or NaN")
    _refuse(np.abs(column) > 1e30, name + " is {}, which is too large", column)
    return column


def _indices(name: str, values: Any, n_events: int, limit: int) -> np.ndarray:
    column = _column(name, values, n_events)
    if column.dtype.kind not in "iu":
        column = _numbers(name, column, n_events)
        _refuse(column != np.floor(column), name + " {} is not a whole number", column)
    _refuse((column < 0) | (column >= limit), f"{name} {{}} is outside 0 to {limit - 1:,}", column)
    return column.astype(np.int32, copy=False)


def _codes(name: str, values: Any, n_events: int) -> np.ndarray:
    column = _column(name, values, n_events)
    if column.dtype.kind not in "iu" or column.min() < 0 or column.max() >= MAX_EVENTS:
        column = np.unique(column.astype(str), return_inverse=True)[1]
    return column.astype(np.int32, copy=False)


def _item_table(name: str, values: Any, shape: tuple[int, int], dtype: Any) -> HostMatrix | None:
    if values is None:
        return None
    table = sparse.csr_array(as_matrix(values, name), dtype=dtype, copy=True)
    if table.shape != shape:
        raise InputError(f"{name} has shape {table.shape}, but contexts x items is {shape}")
    table.eliminate_zeros()
    return table


def _check(log: Log) -> None:
    if log.schema.width != log.n_features:
        raise InputError(f"the schema names {log.schema.width} of {log.n_features} features")
    if len(np.unique(log.items)) < log.n_items:
        raise InputError("an item id appears twice in the list of items")
    _refuse(log.action >= log.n_items, f"action {{}} is outside 0 to {log.n_items - 1}", log.action)
    _refuse(bad_rows(log.contexts)[log.context], "a feature is missing, NaN or infinite")
    if (p := log.propensity) is not None:
        _refuse((p <= 0) | (p > 1), "propensity {} must be above 0 and at most 1", p)
        _refuse(p < MIN_PROPENSITY, f"propensity {{}} is below the limit of {MIN_PROPENSITY}", p)
    if log.weight is not None:
        _refuse(log.weight < 0, "weight {} is negative", log.weight)
        if not log.weight.any():
            raise InputError("every row has weight 0")
    if log.allowed is not None:
        _refuse(~log.allowed[log.context, log.action], "the shown item is not among those allowed")
    if log.logging is not None:
        negative = bad_rows(log.logging, lambda p: p >= 0)
        _refuse(negative[log.context], "a logging probability is negative or NaN")
        total = log.logging.sum(axis=1)[log.context]
        _refuse(np.abs(total - 1) > 0.01, "the logging probabilities sum to {}, not 1", total)
