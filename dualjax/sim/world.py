"""RecoGym v1's world: its settings, and the item factors that a seed gives."""

import heapq
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax.nn import sigmoid

from dualjax.base.errors import InputError, check_count
from dualjax.data.log import MAX_ITEMS


class Hidden(NamedTuple):
    """All that the simulator knows of a world, as a pytree. No learner sees it."""

    organic: np.ndarray  # [items, latent]
    organic_bias: np.ndarray  # [items]
    bandit: np.ndarray  # [items, latent]
    bandit_bias: np.ndarray  # [items]
    taste_spread: float
    drift: float
    organic_to_bandit: float
    bandit_to_organic: float
    leave_organic: float
    leave_bandit: float


@dataclass(frozen=True)
class World:
    """The settings of a simulated shop. The defaults are the KDD paper's.

    Attributes:
        n_items: the size of the catalogue.
        seed: of the items' factors and biases.
        latent: the dimension of tastes and factors.
        swaps: pairs of similar items that trade click factors (default: `n_items // 2`).
        bias_spread: standard deviation of the items' biases.
        taste_spread: standard deviation of a new user's taste.
        drift: standard deviation of a step of taste.
        organic_to_bandit: the probability of turning from views to recommendations.
        bandit_to_organic: the probability of turning back.
        leave_organic: the probability of leaving after a view.
        leave_bandit: the probability of leaving after a recommendation.
        drift_in_bandit: whether taste drifts after every event, not only before a view.
        unit_bandit_factors: whether click factors are scaled to length 1.

    Example:
        >>> sim.simulate(sim.World(n_items=25, seed=3), "uniform", 10).n_items
        25

    Internal: `hidden`, `n_swaps`, `recommendations_per_user`.
    """

    n_items: int = 10
    seed: int = 42
    latent: int = 5
    swaps: int | None = None
    bias_spread: float = 3.0
    taste_spread: float = 1.0
    drift: float = 0.1
    organic_to_bandit: float = 0.25
    bandit_to_organic: float = 0.05
    leave_organic: float = 0.01
    leave_bandit: float = 0.01
    drift_in_bandit: bool = False
    unit_bandit_factors: bool = False

    def __post_init__(self) -> None:
        check_count("n_items", self.n_items, 2, MAX_ITEMS)
        check_count("the world's seed", self.seed, 0, 2**32 - 1)
        check_count("latent", self.latent, 1, 1000)
        check_count("swaps", self.n_swaps, 0, self.n_items)
        for name in ("bias_spread", "taste_spread", "drift"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} must be 0 or more, not {getattr(self, name)}")
        for names in (
            ("organic_to_bandit", "leave_organic"),
            ("bandit_to_organic", "leave_bandit"),
        ):
            switch, leave = (getattr(self, name) for name in names)
            if not (switch >= 0 and leave >= 0 and switch + leave <= 1):
                raise InputError(f"{' and '.join(names)} must be probabilities of sum at most 1")
        if self.organic_to_bandit == 0:
            raise InputError("organic_to_bandit is 0, so nothing would ever be recommended")
        if self.leave_organic == 0 and self.leave_bandit == 0:
            raise InputError("leave_organic and leave_bandit are 0, so no user would ever leave")

    @property
    def n_swaps(self) -> int:
        return self.n_items // 2 if self.swaps is None else self.swaps

    @property
    def recommendations_per_user(self) -> float:
        """Roughly: clicks, which are rare, are left out."""
        reaches = self.organic_to_bandit / (self.organic_to_bandit + self.leave_organic)
        ends = self.leave_bandit + self.bandit_to_organic * (1 - reaches)
        return reaches / max(ends, 1e-6)

    @cached_property
    def hidden(self) -> Hidden:
        random = np.random.RandomState(self.seed)  # the generator and order of RecoGym's draws
        organic = random.normal(size=(self.n_items, self.latent))
        bias = random.normal(0, self.bias_spread, size=self.n_items)
        partner = _partners(organic, self.n_swaps)
        bandit = organic[partner]
        if self.unit_bandit_factors:
            bandit = bandit / np.linalg.norm(bandit, axis=1, keepdims=True)
        factors = (organic, bias, bandit, bias[partner])
        return Hidden._make(
            [array.astype(np.float32) for array in factors]
            + [float(getattr(self, name)) for name in Hidden._fields[len(factors) :]]
        )


def click_probability(affinity: jax.Array) -> jax.Array:
    """RecoGym's link from an item's affinity to its click probability, about 0.5% to 3%."""
    return sigmoid(5 * sigmoid(2 * sigmoid(0.3 * affinity) - 2) - 6)


def _partners(factors: np.ndarray, swaps: int) -> np.ndarray:
    """Pairs items greedily by falling inner product, without the items x items matrix.

    The heap holds an upper bound on each item's best product, made exact only when it is on top.
    """
    partner = np.arange(len(factors))
    free = np.ones(len(factors), bool)
    norms = np.linalg.norm(factors, axis=1)
    heap = [(-bound, item, item) for item, bound in enumerate(norms * norms.max())]
    heapq.heapify(heap)
    pool, columns = np.arange(len(factors)), np.ascontiguousarray(factors.T)
    while heap and swaps:
        _, item, other = heapq.heappop(heap)
        if not free[item]:
            continue
        free[item] = False
        if other != item and free[other]:
            partner[item], partner[other], free[other] = other, item, False
            swaps -= 1
            if swaps % 64 == 0:
                pool = np.flatnonzero(free)
                columns = np.ascontiguousarray(factors[pool].T)
            continue
        products = (factors[item] @ columns) * free[pool]
        # An item with no positive product meets the zeroed diagonal first, and keeps its place.
        if products.max() > 0:
            free[item] = True
            heapq.heappush(heap, (-products.max(), item, pool[products.argmax()]))
    return partner
