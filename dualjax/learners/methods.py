"""The methods that `fit`, the command and the sweep know by name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dualjax import losses
from dualjax.data.log import Log
from dualjax.learners import auto, baselines, latent
from dualjax.learners.options import Options
from dualjax.serving.policy import Policy


class Learner(NamedTuple):
    """A method that is more than one loss to minimise."""

    learn: Callable[[Log, Options, Mapping[str, float]], Policy]
    hparams: tuple[str, ...] = ()
    options: tuple[str, ...] = ()  # those it honours, besides `seed` and `progress`


PAPER_METHODS = (
    "likelihood", "ips_likelihood", "cb", "log_cb",
    "poem", "log_poem", "dual_bandit", "log_dual_bandit",
)  # fmt: skip
OTHER_LOSSES = (
    "banditnet", "pil_iml", "snips", "norm_poem", "ips", "log_ips", "squared_error",
    "doubly_robust", "beta_ips", "log_smoothing", "exp_smoothing", "top_k",
)  # fmt: skip

METHODS: dict[str, Any] = {name: getattr(losses, name) for name in PAPER_METHODS + OTHER_LOSSES} | {
    "best_item": Learner(baselines.best_item),
    "pessimistic_ridge": Learner(
        baselines.pessimistic_ridge, ("ridge", "pessimism"), ("scale", "decay", "embedding")
    ),
    "blob": Learner(latent.blob, ("prior",), ("rank", "decay")),
    "auto": Learner(auto.auto),
}

# The hyperparameter that is worth tuning, for the methods that have one.
TUNED = {
    "poem": "svp",
    "log_poem": "svp",
    "norm_poem": "svp",
    "dual_bandit": "alpha",
    "log_dual_bandit": "alpha",
    "banditnet": "baseline",
    "pil_iml": "iml",
    "pessimistic_ridge": "pessimism",
}
