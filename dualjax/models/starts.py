"""The random numbers that the built-in models start from. They depend on the seed alone."""

import numpy as np

from dualjax.base.lazy import special


def uniform(random: np.random.Generator, shape: tuple[int, ...], n_inputs: int) -> np.ndarray:
    """Uniform in +-1/sqrt(inputs), as in the papers."""
    bound = max(n_inputs, 1) ** -0.5
    return np.asarray(random.uniform(-bound, bound, shape), np.float32)


def level(mean_reward: float, n_items: int, intercept: bool) -> np.ndarray:
    """A bias, or one for each item, that predicts the mean reward."""
    logit = special.logit(mean_reward) if 0 < mean_reward < 1 else 0
    return np.full(n_items if intercept else (), logit, np.float32)


def first_layer(seed: int, n_features: int, rank: int) -> tuple[np.random.Generator, np.ndarray]:
    """The generator, and [features, rank] weights drawn from it."""
    random = np.random.default_rng(seed)
    random.uniform()  # the first draw is a linear model's bias
    # A user has few of the features, however many there are.
    return random, uniform(random, (n_features, rank), min(n_features, 100))
