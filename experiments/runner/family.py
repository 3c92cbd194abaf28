"""The paper's eight methods as settings of one loss, so that one compiled program fits them all.

Compiling takes longer than most fits. It also shows which runs are the same: `dual_bandit` at
alpha 0, `poem` at svp 0 and `banditnet` at baseline 0 all have the setting of `cb`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from dualjax import losses
from dualjax.base.aliases import HParams
from dualjax.base.backend import on_cpu
from dualjax.fitting.method import of_loss
from dualjax.losses import Loss, Scores
from dualjax.losses.reward_terms import cross_entropy
from dualjax.workflows.built_in import METHODS
from experiments.runner.plan import GRIDS, Run, Value

POLICY = losses.mix(losses.cb, losses.log_cb, "log") + losses.weighted(
    losses.variance_penalty, "svp"
)


class Mixture(NamedTuple):
    alpha: float = 0
    ips: float = 0
    log: float = 0
    svp: float = 0


def hparams_of(run: Run) -> dict[str, Value] | None:
    """The run's settings as those of the family; None for a run outside it."""
    others = {name: value for name, value in run.hparams.items() if name not in GRIDS}
    if run.method not in METHODS:
        return None
    mixture = _mixture(
        run.method, next((float(run.hparams[n]) for n in GRIDS if n in run.hparams), 0)
    )
    return None if mixture is None else mixture._asdict() | others


def _mixture(method: str, value: float) -> Mixture | None:
    log = float(method.startswith("log_"))
    match method.removeprefix("log_"):
        case "likelihood" | "ips_likelihood":
            return Mixture(alpha=1, ips=float(method == "ips_likelihood"))
        case "cb" | "poem":
            return Mixture(log=log, svp=value)
        case "dual_bandit":
            return Mixture(alpha=value, log=log * (value != 1))
        case "banditnet" | "pil_iml" if value == 0:
            return Mixture(log=float(method == "pil_iml"))
    return None


@losses.term
def reward_loss(scores: Scores, hparams: HParams) -> jax.Array:
    """`likelihood` or `ips_likelihood`, in one sum over the rows."""
    weight = jnp.where(hparams["ips"], 1 / scores.propensity, 1)
    return scores.mean(weight * cross_entropy(scores))


@losses.term(rewards=(0, 1))
def family(scores: Scores, hparams: HParams) -> jax.Array:
    alpha = hparams["alpha"]
    return _part(1 - alpha, POLICY, scores, hparams) + _part(alpha, reward_loss, scores, hparams)


FAMILY = of_loss(family)


def _part(weight: jax.Array, loss: Loss, scores: Scores, hparams: HParams) -> jax.Array:
    """A CPU skips a half that has no weight. Under an accelerator's vmap that saves nothing."""
    if not on_cpu():
        return weight * loss.of(scores, hparams)
    # Differentiating through a cond would copy the batch out of it, so the gradient is taken
    # inside, and handed on by a term that is zero but has that gradient.
    fixed = jax.lax.stop_gradient(scores.params)
    value, gradient = jax.lax.cond(
        weight != 0,
        lambda: jax.value_and_grad(loss)(fixed, scores.batch, hparams),
        lambda: jax.tree.map(jnp.zeros_like, (weight, fixed)),
    )
    carriers = jax.tree.map(lambda g, p, f: jnp.sum(g * (p - f)), gradient, scores.params, fixed)
    return weight * (value + sum(jax.tree.leaves(carriers)))
