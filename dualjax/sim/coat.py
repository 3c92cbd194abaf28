"""Real ratings of coats, with features of the shoppers and of the coats."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
import pandas as pd

from dualjax.base.aliases import FilePath
from dualjax.base.errors import check_choice, check_count
from dualjax.data.log import Log
from dualjax.io import read_log
from dualjax.policy import Policy
from dualjax.sim.coat_files import CoatData, read_coat
from dualjax.sim.data_sets import held_out

Key = TypeVar("Key")
LIKED = 4  # stars, of 5


@dataclass(frozen=True, eq=False, repr=False)
class Coat:
    """An environment from the Coat data (Schnabel, Swaminathan, Singh, Chandak and Joachims 2016).

    The log holds the coats that shoppers chose to rate, with a reward for 4 or 5 stars. A policy is
    tested among each shopper's 16 random coats, which the log never holds for that shopper.

    Attributes:
        n_events: In the whole log.
        policies: `self_selected` makes the log. In a test it stands for the mean reward of the log;
            `uniform` takes any of the 16 coats, and `skyline` the best.

    Example:
        >>> sim.Coat.read("nowhere")
        Traceback (most recent call last):
        dualjax.base.errors.InputError: nowhere/coat/train.ascii: No such file, gzipped or not; \
docs/real-data.md says where to get it

    Internal: `data`, `n_items`.
    """

    data: CoatData

    policies: ClassVar[tuple[str, ...]] = ("self_selected", "uniform", "skyline")

    @classmethod
    def read(cls, folder: FilePath) -> "Coat":
        """From your copy of the published files.

        Args:
            folder: Holds the folder `coat`.
        """
        return cls(read_coat(folder))

    @property
    def n_items(self) -> int:
        return len(self.data.items)

    @property
    def n_events(self) -> int:
        return int(self._is_logged.sum())

    def simulate(self, policy: str, n_users: int, *, seed: int = 0) -> Log:
        """The ratings in a random order, with the publishers' estimated propensities.

        Args:
            policy: `self_selected`.
            n_users: The most events.
            seed: Of the order.
        """
        check_choice("logging policy", policy, self.policies[:1])
        check_count("n_users", n_users)
        data, random = self.data, np.random.default_rng(seed)
        user, item = random.permutation(np.argwhere(self._is_logged))[:n_users].T
        chance = data.propensity / data.propensity.sum(axis=1, keepdims=True)
        events = {
            "item_id": item,
            "click": data.train[user, item] >= LIKED,
            "propensity": chance[user, item],
        }
        log = data.users.iloc[user].reset_index(drop=True).assign(**events)
        return read_log(
            log, items=data.items, categorical=["user_id"], trust=["propensities", "item feature"]
        )

    def ab_test(
        self, policies: Mapping[Key, Policy | str], n_users: int = 0, *, seed: int = 0
    ) -> dict[Key, float]:
        """The share of shoppers who like the coat that each policy picks for them.

        Args:
            policies: Learnt policies and names, under any keys.
            n_users, seed: Not read.
        """
        return {key: float(self._liked(policy).mean()) for key, policy in policies.items()}

    def validation(self, seed: int) -> "Coat":
        """Where a sweep tunes: a quarter of the log's ratings stand in for the random coats.

        Args:
            seed: Of that quarter.
        """
        stars, held = self.data.train * self._is_logged, self._is_logged
        held[held] = held_out(np.arange(self.n_events), seed)
        return Coat(self.data._replace(train=stars * ~held, test=stars * held))

    def _liked(self, policy: Policy | str) -> np.ndarray:
        data, is_liked = self.data, self.data.test >= LIKED
        is_tested = data.test.any(axis=1)
        if isinstance(policy, str):
            check_choice("policy", policy, self.policies)
            logged = data.train[self._is_logged] >= LIKED
            by_name = logged, is_liked[data.test > 0], is_liked[is_tested].any(axis=1)
            return np.asarray(by_name[self.policies.index(policy)])
        candidates = pd.DataFrame(np.argwhere(data.test), columns=["request_id", "item_id"])
        requests = data.users.assign(request_id=data.users.index)[is_tested]
        return is_liked[requests.index, policy.recommend(requests, candidates=candidates)[:, 0]]

    @property
    def _is_logged(self) -> np.ndarray:
        return (self.data.train > 0) & (self.data.test == 0)
