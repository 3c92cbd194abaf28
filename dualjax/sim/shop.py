"""A shop with a known truth: visitors, a catalogue with features, and a retrieval stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from scipy import special

from dualjax.base.errors import InputError, check_choice, check_count, check_fraction
from dualjax.data.declared import PROPENSITY_KINDS
from dualjax.data.log import Log
from dualjax.io import read_log
from dualjax.policy import Policy
from dualjax.sim import shelves
from dualjax.sim.tastes import Tastes, Visitors, draw_tastes

Key = TypeVar("Key")
FEWEST_CANDIDATES, MOST_CANDIDATES = 20, 50
MAX_REQUESTS = 2_000_000


class Tables(NamedTuple):
    log: pd.DataFrame
    items: pd.DataFrame
    candidates: pd.DataFrame


class Traffic(NamedTuple):
    """Requests with their candidates, best retrieved first. The last two are hidden truths."""

    visitors: Visitors
    item: np.ndarray  # [requests, candidates], -1 for padding
    score: np.ndarray  # the retrieval's; -inf for padding
    relevance: np.ndarray  # the chance of a click, if the item is seen; 0 for padding


@dataclass(frozen=True)
class Shop:
    """An environment in which each request brings 20 to 50 candidates. docs/items.md describes it.

    The logger `uniform` shows any candidate alike. `retrieval` draws from a softmax of the
    retrieval score, or a fifth of the time uniformly. `top` is that score's best, and `skyline` the
    truth's.

    Attributes:
        n_items: The size of the catalogue, new items included.
        seed: Of the catalogue and of the tastes.
        new_share: The share of items that are candidates only in tests.
        n_slots: The length of a page.
        clicks: On a page: `position`, where slot k is seen at the rate k^-0.8; or `cascade`, where
            a visitor reads from the top, and leaves after a click or, one time in ten, after none.
        policies: The names above.

    Example:
        >>> shop = sim.Shop(n_items=100)
        >>> values = shop.ab_test({name: name for name in shop.policies}, 500)
        >>> values["uniform"] < values["retrieval"] < values["top"] < values["skyline"]
        True

    Internal: `frames`, `logged`, `traffic`, `value_of`.
    """

    n_items: int = 2000
    seed: int = 42
    new_share: float = 0.1
    n_slots: int = 1
    clicks: str = "position"

    policies: ClassVar[tuple[str, ...]] = ("uniform", "retrieval", "top", "skyline")

    def __post_init__(self) -> None:
        check_count("n_items", self.n_items, 100, 1_000_000)
        check_count("seed", self.seed, 0, 2**63 - 1)
        check_count("n_slots", self.n_slots, 1, FEWEST_CANDIDATES)
        check_choice("clicks", self.clicks, ("position", "cascade"))
        check_fraction("new_share", self.new_share)
        if self.new_share > 0.5:
            raise InputError(f"new_share must be at most 0.5, not {self.new_share}")

    def tables(
        self,
        policy: str,
        n_users: int,
        *,
        seed: int = 0,
        new: bool = False,
        propensity_kind: str = "marginal",
    ) -> Tables:
        """The DataFrames `log`, `items` and `candidates`, as a shop would export them.

        Args:
            policy: The logger's name.
            n_users: The number of requests.
            seed: Of the visitors and of all draws.
            new: Whether the new items are candidates too. The logger still never shows them.
            propensity_kind: Of a page's propensities, as in `read_log`.
        """
        check_choice("policy", policy, self.policies)
        check_choice("propensity_kind", propensity_kind, PROPENSITY_KINDS)
        traffic = self.traffic(n_users, seed, new)
        random = np.random.default_rng([seed, self.seed, 2])
        is_open = (traffic.item >= 0) & (traffic.item < self._n_old)
        is_open |= (traffic.item >= 0) & (is_open.sum(1, keepdims=True) < self.n_slots)
        logger = self._logger(policy, traffic, is_open)
        place, chance = shelves.draw_pages(logger, self.n_slots, propensity_kind, random)
        return self.logged(traffic, place, chance, new, random)

    def logged(
        self,
        traffic: Traffic,
        place: np.ndarray,
        chance: np.ndarray,
        new: bool,
        random: np.random.Generator,
    ) -> Tables:
        """With clicks on the candidates at these [requests, slots] places."""
        relevance, shown = (
            np.take_along_axis(x, place, 1) for x in (traffic.relevance, traffic.item)
        )
        clicks = shelves.draw_clicks(relevance, self.clicks, random).astype(int)
        visitors, items, candidates = self.frames(traffic, new)
        log = visitors.iloc[np.repeat(np.arange(len(place)), self.n_slots)].reset_index(drop=True)
        if self.n_slots > 1:
            log["position"] = np.tile(np.arange(1, self.n_slots + 1), len(place))
        log = log.assign(item_id=shown.ravel(), click=clicks.ravel(), propensity=chance.ravel())
        return Tables(log, items, candidates)

    def simulate(self, policy: str, n_users: int, *, seed: int = 0) -> Log:
        """The log that `read_log` makes of `tables`.

        Args:
            policy: The logger's name.
            n_users: The number of requests.
            seed: Of the visitors and of all draws.
        """
        log, items, candidates = self.tables(policy, n_users, seed=seed)
        return read_log(log, items=items, candidates=candidates)

    def ab_test(
        self,
        policies: Mapping[Key, Policy | str],
        n_users: int = 20_000,
        *,
        seed: int = 0,
        items: str = "all",
    ) -> dict[Key, float]:
        """Each policy's true mean reward for each slot, on visitors who are in no log.

        Args:
            policies: Learnt policies and names, under any keys.
            n_users: The number of requests.
            seed: Of the visitors.
            items: Whether `all` items are candidates, or only the `old` or the `new` ones.
        """
        check_choice("items", items, ("all", "old", "new"))
        traffic = self.traffic(n_users, seed + 2**40, items != "old")
        if items == "new":
            traffic = _only(traffic, traffic.item >= self._n_old, self.n_slots)
        return {key: self.value_of(policy, traffic) for key, policy in policies.items()}

    def value_of(self, policy: Policy | str, traffic: Traffic) -> float:
        if isinstance(policy, str):
            check_choice("policy", policy, self.policies)
            logger = self._logger(policy, traffic, traffic.item >= 0)
            place = shelves.draw_pages(logger, self.n_slots, None, np.random.default_rng(0))[0]
        else:
            visitors, items, candidates = self.frames(traffic, True)
            chosen = policy.recommend(visitors, self.n_slots, items=items, candidates=candidates)
            place = (traffic.item[:, None] == chosen[:, :, None]).argmax(2)
        relevance = np.take_along_axis(traffic.relevance, place, 1)
        return float(shelves.click_chances(relevance, self.clicks).mean())

    def traffic(self, n_requests: int, seed: int, new: bool) -> Traffic:
        check_count("n_users", n_requests, 1, MAX_REQUESTS)
        random, tastes = np.random.default_rng([seed, self.seed, 1]), self._tastes
        visitors = tastes.draw_visitors(n_requests, random)
        item = tastes.draw_candidates(
            n_requests, self.n_items if new else self._n_old, MOST_CANDIDATES, random
        )
        size = random.integers(FEWEST_CANDIDATES, MOST_CANDIDATES + 1, n_requests)
        item[np.arange(MOST_CANDIDATES) >= size[:, None]] = -1
        logit, score = tastes.judge(visitors, item, random)
        return _only(Traffic(visitors, item, score, special.expit(logit)), item >= 0, 1)

    @property
    def _n_old(self) -> int:
        return self.n_items - round(self.new_share * self.n_items)

    @cached_property
    def _tastes(self) -> Tastes:
        return draw_tastes(self.n_items, np.random.default_rng(self.seed))

    def _logger(self, name: str, traffic: Traffic, is_open: np.ndarray) -> shelves.Logger:
        score = traffic.relevance if name == "skyline" else traffic.score
        sharpness, epsilon = {"uniform": (0, 1), "retrieval": (1.5, 0.2)}.get(name, (None, 0))
        return shelves.Logger(np.where(is_open, score, -np.inf), sharpness, epsilon)

    def frames(self, traffic: Traffic, new: bool) -> Tables:
        row, column = np.nonzero(traffic.item >= 0)
        candidates = {"request_id": row, "item_id": traffic.item[row, column]}
        visitors = traffic.visitors.frame.reset_index(drop=True)
        return Tables(
            visitors.assign(request_id=visitors.index),
            self._tastes.items[: self.n_items if new else self._n_old],
            pd.DataFrame(candidates | {"retrieval_score": traffic.score[row, column]}),
        )


def _only(traffic: Traffic, is_kept: np.ndarray, at_least: int) -> Traffic:
    """These candidates, of the requests that have so many of them."""
    rows = np.flatnonzero(is_kept.sum(1) >= at_least)
    if not len(rows):
        raise InputError("no request has enough new items among its candidates")
    score = np.where(is_kept, traffic.score, -np.inf)[rows]
    order = np.argsort(-score, axis=1, kind="stable")
    item, relevance = np.where(is_kept, traffic.item, -1)[rows], (is_kept * traffic.relevance)[rows]
    tables = (np.take_along_axis(table, order, 1) for table in (item, score, relevance))
    return Traffic(traffic.visitors.select(rows), *tables)
