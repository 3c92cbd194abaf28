"""Logs with an exact truth, from people whose reward for every item is known."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, TypeVar

import numpy as np
from scipy import linalg, sparse

from dualjax.base.aliases import FilePath
from dualjax.base.errors import InputError, check_choice, check_count
from dualjax.data.arrays import HostMatrix, as_matrix, bad_rows
from dualjax.data.log import MAX_EVENTS, Log
from dualjax.models import Linear, scores
from dualjax.policy import Policy
from dualjax.sim.data_sets import held_out, read_task

WEAK_PEOPLE = 50  # all that the loggers' ranking is learnt from
WEAK_PENALTY, SKYLINE_PENALTY = 100.0, 1000.0  # for features of mean variance 1

Key = TypeVar("Key")


@dataclass(frozen=True, eq=False, repr=False)
class Observed:
    """An environment: logs are drawn from the training people, and scored on the test people.

    The logger `uniform` shows every item alike. `skewed` shows the item that a weak model ranks
    k-th in proportion to 1 / k^2. `truncated` does so in proportion to 1 / k, but only for the top
    fifth of the items (at least 3). The weak model is a ridge regression on 50 people, whom the
    seed picks. `skyline` is a ridge regression that saw every reward of the training people.

    Attributes:
        train_contexts: [people, features], dense or sparse.
        train_rewards: [people, items].
        test_contexts: [other people, features].
        test_rewards: [other people, items].
        n_events: The size of its logs in a sweep that gives none; by default one for each person.
        n_items: The number of items.
        policies: The names above.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(600, 3))
        >>> liked = x == x.max(axis=1, keepdims=True)
        >>> people = sim.Observed(x[:500], liked[:500], x[500:], liked[500:])
        >>> learnt = dualjax.fit(people.simulate("skewed", 2000), "log_cb", l2=0.01)
        >>> people.ab_test({"learnt": learnt})["learnt"] > 0.8
        True
    """

    train_contexts: HostMatrix
    train_rewards: np.ndarray
    test_contexts: HostMatrix
    test_rewards: np.ndarray
    n_events: int | None = None

    policies: ClassVar[tuple[str, ...]] = ("uniform", "skewed", "truncated", "skyline")

    @classmethod
    def read(cls, task: str, folder: FilePath) -> "Observed":
        """A public data set, from your copy of its files; docs/real-data.md lists them.

        Args:
            task: `jester8`, `jester20`, `scene`, `yeast`, `msweb`, `tmc2007-500` or `bibtex`.
            folder: Holds the folders `jester`, `mulan` and `msweb`.
        """
        train, test, n_events = read_task(task, folder)
        return cls(*train, *test, n_events)

    def __post_init__(self) -> None:
        for part in ("train", "test"):
            contexts, rewards = (_checked(self, f"{part}_{x}") for x in ("contexts", "rewards"))
            _check_same("people", f"{part}_contexts", contexts, f"{part}_rewards", rewards, 0)
            rewards = rewards.toarray() if sparse.issparse(rewards) else rewards
            object.__setattr__(self, f"{part}_contexts", contexts)
            object.__setattr__(self, f"{part}_rewards", rewards)
        _check_same("features", "train", self.train_contexts, "test", self.test_contexts, 1)
        _check_same("items", "train", self.train_rewards, "test", self.test_rewards, 1)
        object.__setattr__(self, "n_events", self.n_events or len(self.train_rewards))

    @property
    def n_items(self) -> int:
        return self.train_rewards.shape[1]

    def simulate(self, policy: str, n_users: int, *, seed: int = 0) -> Log:
        """A log whose events cycle through the training people, in a random order.

        Args:
            policy: The logger's name.
            n_users: The number of events.
            seed: Of that order, of the logger's draws, and of its weak model.
        """
        check_count("n_users", n_users, 1, MAX_EVENTS)
        random = np.random.default_rng(seed)
        people = random.permutation(len(self.train_rewards))[:n_users]
        contexts, user = self.train_contexts[people], np.arange(n_users) % len(people)
        order, chances = self._ranking(policy, contexts, seed)
        rank = random.choice(self.n_items, n_users, p=chances)
        action = order[user, rank]
        reward = self.train_rewards[people[user], action]
        return Log.from_arrays(
            contexts, action, reward, chances[rank], context=user, user=user, items=self.n_items
        )

    def ab_test(
        self, policies: Mapping[Key, Policy | str], n_users: int = 0, *, seed: int = 0
    ) -> dict[Key, float]:
        """Each policy's exact mean reward on all of the test people.

        Args:
            policies: Learnt policies and names, under any keys.
            n_users: Not read.
            seed: Of the loggers' weak model.
        """
        return {key: self._value(policy, seed) for key, policy in policies.items()}

    def validation(self, seed: int) -> "Observed":
        """Where a sweep tunes: a quarter of the training people stand in for the test people.

        Args:
            seed: Of that quarter.
        """
        x, y = self.train_contexts, self.train_rewards
        held = held_out(np.arange(len(y)), seed)
        return Observed(x[~held], y[~held], x[held], y[held])

    def _value(self, policy: Policy | str, seed: int) -> float:
        if isinstance(policy, str):
            order, chances = self._ranking(policy, self.test_contexts, seed)
        elif not np.array_equal(policy.items, np.arange(self.n_items)):
            raise InputError(f"the policy's items must be 0 to {self.n_items - 1}, in that order")
        else:
            order, chances = policy.recommend(self.test_contexts), np.ones(1)
        return float(np.mean(np.take_along_axis(self.test_rewards, order, axis=1) @ chances))

    def _ranking(
        self, policy: str, contexts: HostMatrix, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """[people, ranks] the items, best first, and [ranks] how often each rank is shown."""
        check_choice("policy", policy, self.policies)
        model = self._skyline if policy == "skyline" else self._weak(seed)
        order = np.argsort(-np.asarray(scores(model, contexts)), axis=1, kind="stable")
        rank = np.arange(1.0, self.n_items + 1)
        odds = {
            "uniform": np.ones(self.n_items),
            "skewed": rank**-2,
            "truncated": (rank <= max(3, self.n_items // 5)) / rank,
            "skyline": rank == 1,
        }[policy]
        return order, odds / odds.sum()

    def _weak(self, seed: int) -> Linear:
        few = np.random.default_rng([seed, 1]).permutation(len(self.train_rewards))[:WEAK_PEOPLE]
        return ridge(self.train_contexts[few], self.train_rewards[few], WEAK_PENALTY)

    @cached_property
    def _skyline(self) -> Linear:
        return ridge(self.train_contexts, self.train_rewards, SKYLINE_PENALTY)


def ridge(contexts: HostMatrix, rewards: np.ndarray, penalty: float) -> Linear:
    """With free intercepts. The penalty follows the features' variance, so units do not matter."""
    contexts, level = contexts.astype(float), rewards.mean(axis=0, dtype=float)
    mean, gram = contexts.mean(axis=0), contexts.T @ contexts
    gram = (gram.toarray() if sparse.issparse(gram) else gram) - len(rewards) * np.outer(mean, mean)
    variance = max(np.trace(gram) / (len(rewards) * max(len(gram), 1)), 1e-12)
    gram[np.diag_indices_from(gram)] += penalty * variance
    weights = linalg.solve(gram, contexts.T @ (rewards - level), assume_a="sym")
    return Linear(weights, level - mean @ weights)


def _checked(observed: Observed, name: str) -> HostMatrix:
    matrix = as_matrix(getattr(observed, name), name)
    if not matrix.shape[0] or (name.endswith("rewards") and not matrix.shape[1]):
        raise InputError(f"{name} is empty")
    if (bad := bad_rows(matrix)).any():
        raise InputError(f"{name}, row {bad.argmax()}: a value is missing, NaN or infinite")
    return matrix


def _check_same(what: str, name: str, a: HostMatrix, other: str, b: HostMatrix, axis: int) -> None:
    if a.shape[axis] != b.shape[axis]:
        raise InputError(f"{name} has {a.shape[axis]:,} {what}, but {other} has {b.shape[axis]:,}")
