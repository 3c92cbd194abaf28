"""RecoGym v1 in JAX: worlds, logs and A/B tests. `sim.recogym` drives the real package."""

from dualjax.sim import recogym
from dualjax.sim.abtest import ABResult, ABTest, ab_test
from dualjax.sim.environment import Environment
from dualjax.sim.logs import simulate
from dualjax.sim.policies import epsilon_greedy
from dualjax.sim.world import World

__all__ = [
    "ABResult",
    "ABTest",
    "Environment",
    "World",
    "ab_test",
    "epsilon_greedy",
    "recogym",
    "simulate",
]
