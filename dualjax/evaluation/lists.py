"""Logs of lists: the list that a policy serves against the one shown, and their estimators."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from dualjax.base.errors import InputError
from dualjax.data.log import Log
from dualjax.data.pages import joint_propensity, n_slots, page_events
from dualjax.ope import list_estimators as formulas
from dualjax.ope.feedback import Feedback, Values
from dualjax.ope.list_estimators import Pages

ASSUMPTIONS = {
    "whole_list_ips": "nothing",
    "reward_interaction_ips": "a click depends on the slots at or above it",
    "item_position_ips": "a click depends on its item and its slot alone",
    "cascade_dr": "a click depends on the slots at or above it",
    "position_based": "a click is its item's relevance times its slot's rate",
    "pseudo_inverse": "a page's reward is a sum over its slots",
}
_EQUIVALENT = {
    "marginal": "item_position_ips",
    "conditional": "reward_interaction_ips",
    "list": "whole_list_ips",
}


class Served(NamedTuple):
    """One list for each event's page or, with probability `epsilon`, a uniformly random one."""

    items: np.ndarray  # [events, slots] indices into the log's items, or below 0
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
        random = page_product(log, uniform_propensity(log, "conditional", self.n_open), whole)
        return (1 - self.epsilon) * page_product(log, agrees, whole) + self.epsilon * random


def page_product(log: Log, values: np.ndarray, whole: bool) -> np.ndarray:
    """[events] the product over a page's slots, down to each or over them all."""
    table, row = page_events(log)
    products = np.cumprod(np.where(table < 0, 1.0, values[table]), axis=1)
    return products[row, -1 if whole else log.position]


def uniform_propensity(log: Log, kind: str, n_open: np.ndarray) -> np.ndarray:
    """[events] the propensities of this kind, if lists are uniformly random."""
    if kind == "marginal":
        return 1 / n_open
    conditional = 1 / np.maximum(n_open - log.position, 1)
    return page_product(log, conditional, True) if kind == "list" else conditional


def open_counts(log: Log) -> np.ndarray:
    """[events] how many items the logger could choose from."""
    if log.allowed is None:
        return np.full(len(log), log.n_items)
    return np.diff(log.allowed.indptr)[log.context]


def is_uniform(log: Log) -> bool:
    """Whether the propensities are those of uniformly random lists, of which all kinds follow."""
    uniform = uniform_propensity(log, log.declared.propensity_kind, open_counts(log))
    return log.propensity is not None and np.allclose(log.propensity, uniform, 1e-3, 0)


def ratio_kind(log: Log) -> str:
    """The kind of probabilities by whose ratio a slot's reward is weighted."""
    return "list" if log.declared.reward_per_page else log.declared.propensity_kind


def logger_probability(log: Log) -> np.ndarray:
    """[events] the propensity for `ratio_kind`: of the slots down to each, if conditional."""
    assert log.propensity is not None
    if (kind := ratio_kind(log)) == "marginal":
        return log.propensity
    if log.declared.propensity_kind != "marginal":
        return joint_propensity(log, kind == "list")
    if not is_uniform(log):
        raise InputError(
            "a page's one reward is judged by whole_list_ips, which needs conditional or list "
            "propensities, and the log's are marginal; propensity_kind= says which they are"
        )
    return uniform_propensity(log, "list", open_counts(log))


def assumptions(log: Log, names: list[str]) -> dict[str, str]:
    """The estimators that are not for lists alone weigh slots by the log's own propensities."""
    default = ASSUMPTIONS[_EQUIVALENT[ratio_kind(log)]]
    return {name: ASSUMPTIONS.get(name, default) for name in names}


def unfit_for(log: Log, has_list: bool) -> dict[str, str]:
    """The estimators of lists that this log cannot give, and what each needs."""
    if log.page is None:
        return dict.fromkeys(ASSUMPTIONS, "pages (a request_id and a position)")
    if not has_list:
        return dict.fromkeys(ASSUMPTIONS, "a policy that serves lists, and no table of marginals")
    kind, unfit = log.declared.propensity_kind, {}
    if not is_uniform(log):
        needs = {
            "whole_list_ips": ("conditional", "list"),
            "reward_interaction_ips": ("conditional",),
            "cascade_dr": ("conditional",),
            "item_position_ips": ("marginal",),
        }
        unfit = {n: f"{' or '.join(k)} propensities" for n, k in needs.items() if kind not in k}
        unfit["pseudo_inverse"] = "the propensities of a uniform logger"
        if log.logging is None or kind != "marginal":
            unfit["position_based"] = "a uniform logger, or the marginal propensities of every item"
    table = page_events(log)[0]
    if ((table[:, 1:] >= 0) & (table[:, :-1] < 0)).any():
        unfit |= {n: "a row for every slot" for n in ASSUMPTIONS if n != "item_position_ips"}
    if log.declared.reward_per_page:
        whole = ("whole_list_ips", "pseudo_inverse")
        unfit |= {name: "a reward for each slot" for name in ASSUMPTIONS if name not in whole}
    return unfit


class ListEstimates:
    """Each public method is the estimator of that name. `feedback` has the predicted rewards."""

    def __init__(self, log: Log, served: Served, feedback: Feedback, fold: np.ndarray) -> None:
        self.log, self.served, self.feedback, self.fold = log, served, feedback, fold
        self.table, self.row = page_events(log)
        self.size = (self.table >= 0).sum(axis=1)

    def values(self, name: str) -> Values:
        """Each row gets an equal share of its page's, so that means are those of a slot."""
        found: Values = getattr(self, name)()
        numerator, base = ((part / self.size)[self.row] for part in (found.numerator, found.base))
        return Values(numerator, base=base, is_heavy=self.feedback.is_heavy)

    def whole_list_ips(self) -> Values:
        kind = "list" if self.log.declared.propensity_kind == "list" else "conditional"
        return formulas.whole_list_ips(self._pages(kind))

    def reward_interaction_ips(self) -> Values:
        return formulas.reward_interaction_ips(self._pages("conditional"))

    def item_position_ips(self) -> Values:
        return formulas.item_position_ips(self._pages("marginal"))

    def cascade_dr(self) -> Values:
        """From the last slot up, the model's rewards are rescaled to fit the weighted events of the
        other fold. Weights vanish off the served list, so its items are all that count."""
        pages = self._pages("conditional")
        weight = np.cumprod(pages.target / pages.propensity, 1)
        expected = self._by_slot(self.feedback.expected, 0)
        predicted = self._by_slot(self.feedback.predicted, 0)
        page_fold = self.fold[self.table.max(axis=1)]
        shrinkage = 10 * weight.max(axis=0) * np.abs(pages.reward).max() + 1e-30  # ten heavy clicks
        for fold in np.unique(page_fold):
            others = page_fold != fold
            observed, fitted = ((weight * x)[others].sum(0) for x in (pages.reward, predicted))
            expected[~others] *= 1 + (observed - fitted) / (np.abs(fitted) + shrinkage)
        to_come = np.cumsum(expected[:, ::-1], axis=1)[:, ::-1]
        return formulas.cascade_dr(pages, to_come, to_come)

    def position_based(self) -> Values:
        """A slot's rate is what the uniform policy would earn there."""
        log, slots, page = self.log, n_slots(self.log), self.table[self.row]
        weight = log.count / self._logger("marginal") / open_counts(log)
        earned, total = (np.bincount(log.position, weight * x, slots) for x in (log.reward, 1))  # type: ignore[arg-type]
        seen = np.maximum(np.abs(earned) / np.maximum(total, 1e-30), 1e-9)
        if is_uniform(log):
            logger = np.repeat(1 / open_counts(log)[:, None], slots, axis=1)
        else:
            contexts, item = np.broadcast_arrays(log.context[page], log.action[:, None])
            logger = log.logging[contexts, item].toarray()  # type: ignore[index]
        logger = self._by_slot(logger * (page >= 0), 1.0)
        relevance = self._by_slot(self.feedback.predicted, 0) / seen
        found = formulas.position_based(self._reward, seen, logger, self._anywhere, relevance)
        return found._replace(base=self._by_slot(self.feedback.expected, 0).sum(axis=1))

    def pseudo_inverse(self) -> Values:
        n_open = open_counts(self.log)[self.table[:, 0]]
        reward = self._reward.sum(axis=1)
        return formulas.uniform_pseudo_inverse(reward, self._anywhere, n_open, self.size)

    @cached_property
    def _reward(self) -> np.ndarray:
        return self._by_slot(self.log.reward, 0)

    @cached_property
    def _anywhere(self) -> np.ndarray:
        return self._by_slot(self.served.anywhere(self.log) * (self.table[self.row] >= 0), 0)

    def _pages(self, kind: str) -> Pages:
        if kind == "marginal":
            target = self.served.anywhere(self.log)[np.arange(len(self.log)), self.log.position]
        else:
            target = self.served.joint(self.log, kind == "list")
        target = self._by_slot(target, 1)
        if kind == "conditional":
            target[:, 1:] /= np.maximum(target[:, :-1], 1e-300)
            target[self.table < 0] = 1
        return Pages(self._reward, self._by_slot(self._logger(kind), 1), target, kind)

    def _logger(self, kind: str) -> np.ndarray:
        """The log's own propensities, or else a uniform logger's."""
        if kind == self.log.declared.propensity_kind:
            return self.log.propensity  # type: ignore[return-value]
        return uniform_propensity(self.log, kind, open_counts(self.log))

    def _by_slot(self, values: object, empty: float) -> np.ndarray:
        """[pages, slots, ...] from [events, ...]"""
        table = np.asarray(values, float)[self.table]
        table[self.table < 0] = empty
        return table
