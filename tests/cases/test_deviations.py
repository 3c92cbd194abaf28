"""Deviations of wide inputs, against the exact posterior of a ridge regression."""

import numpy as np
import pytest
from scipy import sparse

import dualjax
from dualjax import models, recipe


@pytest.mark.parametrize("density", [1.0, 0.1])
def test_the_directions_that_are_left_out_still_count(density):
    random, (n, width) = np.random.default_rng(0), (3000, 200)
    x = random.normal(size=(n + 50, width)) * (random.random((n + 50, width)) < density)
    x, action = np.float32(x / np.sqrt(width * density)), random.integers(10, size=n)
    reward = (x[:n] @ random.normal(size=(width, 10)))[np.arange(n), action]
    reward += 2 * random.normal(size=n)
    precision = [x[:n][action == a].T @ x[:n][action == a] / 4 + np.eye(width) for a in range(10)]
    covariance = np.linalg.inv(precision)
    pull = x[:n].T @ (reward[:, None] * (action[:, None] == np.arange(10))) / 4
    exact = np.sqrt(np.einsum("ri,aij,rj->ra", x[n:], covariance, x[n:]))

    log = dualjax.Log.from_arrays(sparse.csr_array(x[:n]) if density < 1 else x[:n], action, reward)
    mode = models.Linear(np.einsum("aij,ja->ia", covariance, pull), 0.0)
    policy = recipe.with_posterior(dualjax.Policy.from_params(mode, log, scale="raw"), log, rank=30)
    assert policy.deviations(x[n:]).mean() == pytest.approx(exact.mean(), rel=0.2)
