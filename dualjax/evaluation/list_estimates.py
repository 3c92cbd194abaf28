"""The estimators of lists on a log of pages, as values for each slot."""

from functools import cached_property

import numpy as np

from dualjax.data.log import Log
from dualjax.data.pages import n_slots, page_events
from dualjax.evaluation.list_targets import (
    Served,
    is_uniform,
    open_counts,
    uniform_conditional,
    weighing,
)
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
_LIKE = {
    "marginal": "item_position_ips",
    "conditional": "reward_interaction_ips",
    "list": "whole_list_ips",
}


def assumptions(log: Log, names: list[str]) -> dict[str, str]:
    """The estimators that are not for lists alone weigh slots by the log's own propensities."""
    return {name: ASSUMPTIONS.get(name, ASSUMPTIONS[_LIKE[weighing(log)]]) for name in names}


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
        weight, expected = (
            np.cumprod(pages.target / pages.propensity, 1),
            self._by_slot(self.feedback.expected, 0),
        )
        predicted, fold = (
            self._by_slot(self.feedback.predicted, 0),
            self.fold[self.table.max(axis=1)],
        )
        for own in np.unique(fold):
            others = weight[fold != own]
            doubt = 10 * weight.max(axis=0) * np.abs(pages.reward).max() + 1e-30  # ten heavy clicks
            earned, foreseen = ((others * x[fold != own]).sum(0) for x in (pages.reward, predicted))
            expected[fold == own] *= 1 + (earned - foreseen) / (np.abs(foreseen) + doubt)
        to_come = np.cumsum(expected[:, ::-1], axis=1)[:, ::-1]
        return formulas.cascade_dr(pages, to_come, to_come)

    def position_based(self) -> Values:
        """A slot's rate is what the uniform policy would earn there."""
        log, slots = self.log, n_slots(self.log)
        weight = log.count / self._logger("marginal") / open_counts(log)
        earned, total = (np.bincount(log.position, weight * x, slots) for x in (log.reward, 1))  # type: ignore[arg-type]
        seen = np.maximum(np.abs(earned) / np.maximum(total, 1e-30), 1e-9)
        if is_uniform(log):
            logger = np.repeat(1 / open_counts(log)[:, None], slots, axis=1)
        else:
            contexts, item = np.broadcast_arrays(
                log.context[self.table[self.row]], log.action[:, None]
            )
            logger = log.logging[contexts, item].toarray()  # type: ignore[index]
        logger = self._by_slot(logger * (self.table[self.row] >= 0), 1.0)
        relevance = self._by_slot(self.feedback.predicted, 0) / seen
        found = formulas.position_based(self._reward, seen, logger, self._anywhere, relevance)
        return found._replace(base=self._by_slot(self.feedback.expected, 0).sum(axis=1))

    def pseudo_inverse(self) -> Values:
        n_open = open_counts(self.log)[self.table[:, 0]]
        return formulas.uniform_pseudo_inverse(
            self._reward.sum(1), self._anywhere, n_open, self.size
        )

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
        n_open = open_counts(self.log)
        return 1 / n_open if kind == "marginal" else uniform_conditional(self.log, n_open)

    def _by_slot(self, values: object, empty: float) -> np.ndarray:
        """[pages, slots, ...] from [events, ...]"""
        table = np.asarray(values, float)[self.table]
        table[self.table < 0] = empty
        return table
