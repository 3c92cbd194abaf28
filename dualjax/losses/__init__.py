"""Pure losses, `loss(params, batch, hparams)`, and the ways to compose them.

>>> from dualjax import losses
>>> losses.dual_bandit + losses.weighted(losses.variance_penalty, "svp")
Loss(dual_bandit + svp * (variance_penalty))
"""

from dualjax.losses.compose import Loss, mix, term, weighted
from dualjax.losses.objectives import (
    dual_bandit,
    log_dual_bandit,
    log_poem,
    norm_poem,
    pil_iml,
    poem,
    top_k,
)
from dualjax.losses.scores import Scores
from dualjax.losses.terms import (
    banditnet,
    beta_ips,
    cb,
    doubly_robust,
    exact_imitation,
    exp_smoothing,
    gaussian_prior,
    imitation,
    ips,
    ips_likelihood,
    l2,
    likelihood,
    log_cb,
    log_ips,
    log_smoothing,
    snips,
    snips_penalty,
    squared_error,
    variance_penalty,
)

__all__ = [
    "Loss",
    "Scores",
    "banditnet",
    "beta_ips",
    "cb",
    "doubly_robust",
    "dual_bandit",
    "exact_imitation",
    "exp_smoothing",
    "gaussian_prior",
    "imitation",
    "ips",
    "ips_likelihood",
    "l2",
    "likelihood",
    "log_cb",
    "log_dual_bandit",
    "log_ips",
    "log_poem",
    "log_smoothing",
    "mix",
    "norm_poem",
    "pil_iml",
    "poem",
    "snips",
    "snips_penalty",
    "squared_error",
    "term",
    "top_k",
    "variance_penalty",
    "weighted",
]
