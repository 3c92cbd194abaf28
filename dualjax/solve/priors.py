"""The terms that Newton's method fits, before any event: they predict the mean reward."""

from typing import Any

import numpy as np

from dualjax.data.encoder import Encoder
from dualjax.models.additive import Additive
from dualjax.models.crosses import Crosses
from dualjax.models.terms import Bias, Factors, Slopes
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import SLOTS, Gaussian, ItemGaussian, Posterior

MAINS = ("bias", "visitor", "item", "pair")


def of_terms(
    terms: dict[str, Any], fit: Likelihood, fields: tuple[np.ndarray, ...], log_seen: Any = ()
) -> Posterior:
    """Independent normal weights for each term that has `weights`, and for any slots."""
    shapes = {name: np.shape(t.weights) for name, t in terms.items() if hasattr(t, "weights")}
    shapes |= {SLOTS: np.shape(log_seen)} if len(log_seen) else {}
    gaussians = {name: Gaussian.blank(shape) for name, shape in shapes.items()}
    return Posterior(
        Additive(terms, fit.reward_scale), gaussians, fit, fields, np.asarray(log_seen, np.float32)
    )


def pair_terms(encoder: Encoder, level: float, rank: int = 0) -> dict[str, Any]:
    """Main effects, crosses, and factors if they have a rank."""
    x, z, p = encoder.widths
    terms = Crosses.start(x, z, n_pair_features=p, n_numbers=encoder.n_numbers).terms
    factors = {"factors": Factors(np.zeros((x + z, rank), np.float32), x)} if rank else {}
    return terms | factors | {"bias": Bias(np.array(level, np.float32))}


def of_slopes(features: Any, n_inputs: int, gaussian: ItemGaussian, fit: Likelihood) -> Posterior:
    """Each item's slopes along some features, of which the first is constant."""
    level = np.full(len(gaussian.offset), fit.level, np.float32)
    slopes = Slopes(np.zeros_like(gaussian.offset.T), level, features, 0, n_inputs)
    return Posterior(Additive({"slopes": slopes}, fit.reward_scale), {"slopes": gaussian}, fit)
