"""Environments with a known truth: RecoGym v1 in JAX, the real package, and observed people."""

from dualjax.sim import recogym
from dualjax.sim.abtest import ABResult, ABTest, ab_test
from dualjax.sim.environment import Environment
from dualjax.sim.logs import simulate
from dualjax.sim.observed import Observed
from dualjax.sim.policies import epsilon_greedy
from dualjax.sim.world import World

__all__ = [
    "ABResult",
    "ABTest",
    "Environment",
    "Observed",
    "World",
    "ab_test",
    "epsilon_greedy",
    "recogym",
    "simulate",
]
