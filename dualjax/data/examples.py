"""What a model learns from: encoded inputs, and the events that refer to them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dualjax.base.aliases import Array
from dualjax.data.arrays import HostMatrix, deal_users, pick
from dualjax.data.encoder import Encoder, PairSource, catalogue_of, versions_of
from dualjax.data.log import Log
from dualjax.data.pages import covered_events, joint_propensity
from dualjax.data.scaling import recent_counts
from dualjax.data.side import NO_SIDE, SideData

FEW_ITEMS = 64  # up to which a mask over the catalogue is as cheap as a table of candidates
SMALL = 400_000  # scores in one pass, below which a fit takes less time than optimising its program
PER_ROW = ("context", "action", "reward", "count", "propensity", "user", "position", "listed")


class Predicted(NamedTuple):
    """A reward model's prediction for every context and item, in factors: link(left @ right)."""

    left: Array  # [contexts, k]
    right: Array  # [k, items]
    logistic: Array | np.bool_  # whether the link is the logistic function, or none


@dataclass(frozen=True, eq=False)
class Examples:
    """A log without the user's ids and columns. A row stands for `count` equal events.

    Nothing is checked here: the values come from a `Log`, or from our own code.
    """

    inputs: HostMatrix  # [contexts, inputs]
    n_items: int
    context: np.ndarray  # [rows] row of `inputs`
    action: np.ndarray  # [rows]
    reward: np.ndarray  # [rows]
    count: np.ndarray  # [rows]
    propensity: np.ndarray | None = None  # [rows]
    user: np.ndarray | None = None  # [rows] codes from 0; None if rows are independent
    allowed: HostMatrix | None = None  # [contexts, items]
    logging: HostMatrix | None = None  # [contexts, items]
    predicted: Predicted | None = None
    by_candidates: bool = False  # whether tables have a column for each candidate, not each item
    source: PairSource | None = None  # for a model of pairs, whose `inputs` are still raw
    pair: HostMatrix | None = None  # [contexts, items] as in `Log`
    position: np.ndarray | None = None  # [rows] where a term of position bias is to read it
    listed: np.ndarray | None = None  # [rows, slots] the items of its page that count, else -1
    is_joint: bool = False  # whether `propensity` is that of all listed items, or of the last
    side: SideData = NO_SIDE

    @classmethod
    def of(cls, log: Log, inputs: HostMatrix | None = None) -> "Examples":
        """`inputs` has a row for each of the log's contexts, which it defaults to."""
        shared = "context", "action", "reward", "propensity", "allowed", "logging", "side"
        columns: dict[str, Any] = {name: getattr(log, name) for name in shared}
        columns["user"] = log.cluster
        is_long = log.catalogue is not None and log.n_items > FEW_ITEMS
        columns["by_candidates"] = is_long and log.allowed is not None
        count = np.broadcast_to(1.0, len(log)) if log.weight is None else log.weight  # no memory
        return cls(log.contexts if inputs is None else inputs, log.n_items, count=count, **columns)

    @classmethod
    def encoded(cls, log: Log, encoder: Encoder) -> "Examples":
        """Of a log that is in the encoder's own columns."""
        if not encoder.reads_items:
            return cls.of(log, encoder.visitor(recent_counts(log, encoder.visitor.decay)))
        source = PairSource.of(encoder, versions_of(log), catalogue_of(log).pairs.values)
        return replace(cls.of(log), by_candidates=True, source=source, pair=log.pair)

    def as_lists(self, log: Log) -> "Examples":
        """With what a list policy and position bias read, if this log of theirs has pages."""
        if log.page is None:
            return self
        kind, per_page = log.declared.propensity_kind, log.declared.reward_per_page
        is_joint = kind != "marginal"
        whole = kind == "list" or (per_page and is_joint)
        events = covered_events(log, whole)
        is_known = is_joint and log.propensity is not None
        return replace(
            self,
            position=None if per_page else log.position,
            listed=np.where(events < 0, -1, log.action[events]),
            is_joint=is_joint,
            propensity=joint_propensity(log, whole).clip(1e-30) if is_known else log.propensity,
        )

    def __len__(self) -> int:
        return len(self.action)

    @property
    def n_contexts(self) -> int:
        return self.inputs.shape[0]

    @property
    def is_small(self) -> bool:
        """A row, a weight and an entry of sparse inputs each cost about as much as 10 scores."""
        n_entries = self.inputs.nnz if sparse.issparse(self.inputs) else 0
        n_scores, n_weights = (n * self.n_items for n in (len(self), self.n_inputs))
        return n_scores + 10 * (len(self) + n_weights + n_entries) < SMALL

    @property
    def n_inputs(self) -> int:
        return self.inputs.shape[1]

    @property
    def n_columns(self) -> int:
        """Of a table of scores."""
        if not self.by_candidates or self.allowed is None:
            return self.n_items
        return int(np.diff(self.allowed.indptr).max())

    @property
    def has_varying_offers(self) -> bool:
        """Whether a model of pairs meets other items, or other inputs of them, in each context."""
        if (source := self.source) is None:
            return False
        inputs_vary = source.encoder.widths[2] > 0 or len(source.versions.since) > 0
        return self.allowed is not None or inputs_vary

    @property
    def n_users(self) -> int:
        return len(self) if self.user is None else int(np.count_nonzero(np.bincount(self.user)))

    @property
    def mean_reward(self) -> float:
        return float(np.average(self.reward, weights=self.count))

    def folds(self, n_folds: int, seed: int = 0) -> np.ndarray:
        """[rows] a random fold for each row, the same for all rows of one user."""
        return deal_users(np.arange(len(self)) if self.user is None else self.user, n_folds, seed)

    def rows(self, rows: np.ndarray) -> "Examples":
        """Some rows, with all of the contexts, which are not copied."""
        columns = {name: pick(getattr(self, name), rows) for name in PER_ROW}
        return replace(self, side=self.side.of_events(rows), **columns)

    def contexts(self, kept: np.ndarray, context: np.ndarray) -> "Examples":
        """The same rows, each now referring to place `context` among the `kept` contexts."""
        predicted = self.predicted and self.predicted._replace(left=self.predicted.left[kept])
        tables = {n: pick(getattr(self, n), kept) for n in ("inputs", "allowed", "logging", "pair")}
        tables |= {"predicted": predicted, "side": self.side.of_contexts(kept)}
        return replace(self, context=context.astype(np.int32), **tables)

    def select(self, rows: np.ndarray) -> "Examples":
        """Some rows, with only the contexts that they use."""
        return self.rows(rows).contexts(*np.unique(self.context[rows], return_inverse=True))
