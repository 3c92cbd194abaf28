"""An A/B test keeps a linear policy's scores up to date, and must choose as if it scored anew."""

from dataclasses import replace

import numpy as np
import pytest

import dualjax
from dualjax import sim
from dualjax.data.scaling import Scaling
from dualjax.sim.policies import as_actor, quickest_actor

WORLD = sim.World(50)


def encoded(policy, **how):
    return replace(policy, encoder=replace(policy.encoder, visitor=Scaling(**how)))


@pytest.mark.parametrize("decay", [1, 0.8])
def test_running_scores_choose_the_same_items(decay):
    log, random = sim.simulate(WORLD, "uniform", 50), np.random.default_rng(0)
    model = dualjax.models.Linear(random.normal(size=(50, 50)) - 5, random.normal(size=50))
    policy = encoded(dualjax.Policy.from_params(model, log), decay=decay)
    assert quickest_actor(policy, 50).per_view is not None
    running, anew = sim.ab_test(WORLD, [policy, as_actor(policy, 50)], 500).values()
    assert running.ctr == pytest.approx(anew.ctr, rel=1e-4) and running.events == anew.events


def test_scaled_counts_are_scored_anew():
    log = sim.simulate(WORLD, "uniform", 50)
    policy = dualjax.Policy.from_params(dualjax.models.Linear.start(50, 50), log)
    assert quickest_actor(encoded(policy, scale="sqrt"), 50).per_view is None
