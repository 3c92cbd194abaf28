"""The list that a policy serves, against the one that the log shows."""

from typing import NamedTuple

import numpy as np

from dualjax.base.errors import InputError
from dualjax.data.log import Log
from dualjax.data.pages import joint_propensity, page_events


class Served(NamedTuple):
    """One list for each event's page or, with probability `epsilon`, a uniformly random one."""

    items: np.ndarray  # [events, slots] indices into the log's items, or -1
    n_open: np.ndarray  # [events] how many items the policy may show
    epsilon: float

    def take(self, rows: np.ndarray) -> "Served":
        return Served(self.items[rows], self.n_open[rows], self.epsilon)

    def anywhere(self, log: Log) -> np.ndarray:
        """[events, slots] the probability that the shown item stands in each slot."""
        is_there = self.items == log.action[:, None]
        return (1 - self.epsilon) * is_there + self.epsilon / np.maximum(self.n_open, 1)[:, None]

    def joint(self, log: Log, whole: bool) -> np.ndarray:
        """[events] the probability of the shown items down to each, or of the whole page."""
        agrees = self.items[np.arange(len(log)), log.position] == log.action
        random = running(log, uniform_conditional(log, self.n_open), whole)
        return (1 - self.epsilon) * running(log, agrees, whole) + self.epsilon * random


def running(log: Log, values: np.ndarray, whole: bool) -> np.ndarray:
    """[events] the product over a page's slots, down to each or over them all."""
    table, row = page_events(log)
    return np.cumprod(np.where(table < 0, 1.0, values[table]), axis=1)[
        row, -1 if whole else log.position
    ]


def uniform_conditional(log: Log, n_open: np.ndarray) -> np.ndarray:
    return 1 / np.maximum(n_open - log.position, 1)


def open_counts(log: Log) -> np.ndarray:
    """[events] how many items the logger could choose from."""
    if log.allowed is None:
        return np.full(len(log), log.n_items)
    return np.diff(log.allowed.indptr)[log.context]


def is_uniform(log: Log) -> bool:
    """Whether the propensities are those of uniformly random lists, of which all kinds follow."""
    n_open, kind = open_counts(log), log.declared.propensity_kind
    uniform = 1 / n_open if kind == "marginal" else uniform_conditional(log, n_open)
    uniform = running(log, uniform, True) if kind == "list" else uniform
    return log.propensity is not None and np.allclose(log.propensity, uniform, 1e-3, 0)


def weighing(log: Log) -> str:
    """The kind of probabilities by whose ratio a slot's reward is weighted."""
    return "list" if log.declared.reward_per_page else log.declared.propensity_kind


def logger_probability(log: Log) -> np.ndarray:
    """[events] the propensity for `weighing`: of the slots down to each, if conditional."""
    assert log.propensity is not None
    if (kind := weighing(log)) == "marginal":
        return log.propensity
    if log.declared.propensity_kind != "marginal":
        return joint_propensity(log, kind == "list")
    if not is_uniform(log):
        raise InputError(
            "a page's one reward is judged by whole_list_ips, which needs conditional or list "
            "propensities, and the log's are marginal; propensity_kind= says which they are"
        )
    return running(log, uniform_conditional(log, open_counts(log)), True)
