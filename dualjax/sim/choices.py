"""Real things to choose among, each with its features: rows of a table, or headlines."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np
import pandas as pd

from dualjax.base.aliases import FilePath
from dualjax.base.errors import InputError, check_choice, check_count
from dualjax.data.log import MAX_EVENTS, Log
from dualjax.io import read_log
from dualjax.policy import Policy
from dualjax.sim.choice_files import Things, read_headlines, read_things
from dualjax.sim.data_sets import held_out
from dualjax.sim.observed import ridge

Key = TypeVar("Key")
N_CANDIDATES, N_TESTS = 8, 5000
WEAK_REQUESTS, WEAK_PENALTY = 40, 100.0  # all that the logger's ranking is learnt from


@dataclass(frozen=True, eq=False, repr=False)
class Choices:
    """An environment in which a request offers 8 rows of a real table, as its pairs' features.

    Logs offer the training rows, and tests the others. Items are only the places 0 to 7.

    Attributes:
        n_events: The size of its logs in a sweep that gives none.
        policies: `skewed` shows the row that a ridge regression on 40 requests ranks k-th in
            proportion to 1 / k. `uniform` shows any, and `skyline` the best.

    Example:
        >>> sim.Choices.read("nothing", "anywhere")
        Traceback (most recent call last):
        dualjax.base.errors.InputError: unknown data set 'nothing'; choose from: yeast_rows, \
scene_rows, jester_rows, search

    Internal: `n_items`, `test`, `train`.
    """

    train: Things
    test: Things

    n_events: ClassVar[int] = 20_000
    n_items: ClassVar[int] = N_CANDIDATES
    policies: ClassVar[tuple[str, ...]] = ("uniform", "skewed", "skyline")

    @classmethod
    def read(cls, task: str, folder: FilePath) -> "Choices":
        """From your copy of the published files; docs/real-data.md lists them.

        Args:
            task: `yeast_rows`, `scene_rows`, `jester_rows` or `search`.
            folder: Holds the folders `mulan`, `jester` and `search`.
        """
        return cls(*read_things(task, folder))

    def simulate(self, policy: str, n_users: int, *, seed: int = 0) -> Log:
        """A log with its candidates.

        Args:
            policy: The logger's name.
            n_users: The number of requests.
            seed: Of the requests, of the clicks and of the logger.
        """
        check_count("n_users", n_users, 1, MAX_EVENTS)
        random, request = np.random.default_rng([seed, 0]), np.arange(n_users)
        rows = _offers(self.train, n_users, random)
        chance = self._chances(policy, self.train, rows, seed)
        place = (chance.cumsum(axis=1) < random.random((n_users, 1))).sum(axis=1)
        place = place.clip(max=N_CANDIDATES - 1)
        click = random.random(n_users) < self.train.rate[rows[request, place]]
        events = {"request_id": request, "item_id": place, "click": click}
        events["propensity"] = chance[request, place]
        return read_log(events, candidates=_candidates(self.train, rows))

    def ab_test(
        self, policies: Mapping[Key, Policy | str], n_users: int = 0, *, seed: int = 0
    ) -> dict[Key, float]:
        """The true click rate of the rows that each policy picks in 5,000 requests.

        Args:
            policies: Learnt policies and names, under any keys.
            n_users: Not read.
            seed: Of the requests, and of the logger.
        """
        rows = _offers(self.test, N_TESTS, np.random.default_rng([seed, 1]))
        requests = pd.DataFrame({"request_id": np.arange(N_TESTS)})

        def chances(policy: Policy | str) -> np.ndarray:
            if isinstance(policy, str):
                return self._chances(policy, self.test, rows, seed)
            picked = policy.recommend(requests, candidates=_candidates(self.test, rows))
            return picked == np.arange(N_CANDIDATES)

        rate = self.test.rate[rows]
        return {key: float(np.sum(chances(p) * rate) / N_TESTS) for key, p in policies.items()}

    def validation(self, seed: int) -> "Choices":
        """Where a sweep tunes: a quarter of the training rows, or of their queries, is tested on.

        Args:
            seed: Of that quarter.
        """
        group = self.train.group
        held = held_out(group if np.ptp(group) else np.arange(len(group)), seed)
        return Choices(*(Things(*(part[rows] for part in self.train)) for rows in (~held, held)))

    def _chances(self, policy: str, things: Things, rows: np.ndarray, seed: int) -> np.ndarray:
        """[requests, candidates]"""
        check_choice("policy", policy, self.policies)
        few = _offers(self.train, WEAK_REQUESTS, np.random.default_rng([seed, 2])).ravel()
        weak = ridge(self.train.features[few], self.train.rate[few, None], WEAK_PENALTY)
        score = things.rate if policy == "skyline" else things.features @ weak.weights[:, 0]
        rank = 1 + np.argsort(np.argsort(-score[rows], axis=1), axis=1)
        odds = {"uniform": rank**0, "skewed": 1 / rank, "skyline": rank == 1}[policy]
        return odds / odds.sum(axis=1, keepdims=True)


def _offers(things: Things, n_requests: int, random: np.random.Generator) -> np.ndarray:
    """[requests, candidates] different rows of one group, drawn among those large enough."""
    order, size = np.argsort(things.group, kind="stable"), np.bincount(things.group)
    if size.max() < N_CANDIDATES:
        raise InputError(f"a request offers {N_CANDIDATES} rows, and the files have too few")
    group = random.choice(np.flatnonzero(size >= N_CANDIDATES), n_requests)
    # Sorted draws from a shorter range, each moved on by its place, never coincide.
    draws = random.integers(size[group, None] - N_CANDIDATES + 1, size=(n_requests, N_CANDIDATES))
    places = random.permuted(np.sort(draws, axis=1) + np.arange(N_CANDIDATES), axis=1)
    turn = random.integers(size[group, None])
    return order[(np.cumsum(size) - size)[group, None] + (places + turn) % size[group, None]]


def _candidates(things: Things, rows: np.ndarray) -> pd.DataFrame:
    request, place = np.divmod(np.arange(rows.size), N_CANDIDATES)
    table = pd.DataFrame(things.features[rows.ravel()]).add_prefix("x")
    return table.assign(request_id=request, item_id=place)


@dataclass(frozen=True, eq=False, repr=False)
class Headlines:
    """An environment from Upworthy's randomised tests (Matias, Munger, Aubin Le Quere and Ebersole
    2021). A request's candidates are the headlines of one story, and their clicks are real.

    A policy is tested on other stories, whose headlines are all new to it.

    Attributes:
        n_events: The stories in the whole log.
        policies: `uniform` makes the log. `skyline` picks by the very clicks that judge it.

    Example:
        >>> sim.Headlines.read("nowhere")
        Traceback (most recent call last):
        dualjax.base.errors.InputError: nowhere/upworthy/headlines.csv: No such file, gzipped or \
not; docs/real-data.md says where to get it

    Internal: `n_items`, `test`, `text_model`, `train`.
    """

    train: pd.DataFrame  # request_id, item_id, headline, impressions, clicks
    test: pd.DataFrame
    text_model: str | None = None

    policies: ClassVar[tuple[str, ...]] = ("uniform", "skyline")

    @classmethod
    def read(cls, folder: FilePath, text_model: str | None = None) -> "Headlines":
        """From a table of the tests; docs/real-data.md describes it.

        Args:
            folder: Holds the folder `upworthy`.
            text_model: As in `read_log`.
        """
        return cls(*read_headlines(folder), text_model)

    @property
    def n_items(self) -> int:
        return len(self.train)

    @property
    def n_events(self) -> int:
        return int(self.train["request_id"].nunique())

    def simulate(self, policy: str, n_users: int, *, seed: int = 0) -> Log:
        """Two rows for each headline, whose weights count its clicks and its misses.

        Args:
            policy: `uniform`.
            n_users: The most stories.
            seed: Of their choice.
        """
        check_choice("logging policy", policy, self.policies[:1])
        check_count("n_users", n_users)
        stories = np.random.default_rng(seed).permutation(self.train["request_id"].unique())
        arms = self.train[self.train["request_id"].isin(stories[:n_users])]
        keys = arms[["request_id", "item_id"]]
        shown = keys.assign(propensity=1 / keys.groupby("request_id")["item_id"].transform("size"))
        counts = {1: arms["clicks"], 0: arms["impressions"] - arms["clicks"]}
        return read_log(
            pd.concat([shown.assign(click=click, weight=n) for click, n in counts.items()]),
            items=arms[["item_id", "headline"]],
            candidates=keys,
            weight_kind="count",
            text_model=self.text_model,
        )

    def ab_test(
        self, policies: Mapping[Key, Policy | str], n_users: int = 0, *, seed: int = 0
    ) -> dict[Key, float]:
        """The mean click rate of the headline that each policy picks for each story.

        Args:
            policies: Learnt policies and names, under any keys.
            n_users, seed: Not read.
        """
        return {key: float(self._rates(policy).mean()) for key, policy in policies.items()}

    def validation(self, seed: int) -> "Headlines":
        """Where a sweep tunes: a quarter of the training stories is tested on.

        Args:
            seed: Of that quarter.
        """
        held = held_out(self.train["request_id"].to_numpy(), seed)
        return replace(self, train=self.train[~held], test=self.train[held])

    def _rates(self, policy: Policy | str) -> pd.Series:
        arms = self.test.set_index("item_id", drop=False)
        rate = arms["clicks"] / arms["impressions"]
        if isinstance(policy, str):
            check_choice("policy", policy, self.policies)
            return rate.groupby(arms["request_id"]).agg("max" if policy == "skyline" else "mean")
        keys, items = self.test[["request_id", "item_id"]], self.test[["item_id", "headline"]]
        stories = keys[["request_id"]].drop_duplicates()
        return rate[policy.recommend(stories, items=items, candidates=keys)[:, 0]]
