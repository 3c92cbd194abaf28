"""A loss as the solvers call it: with the penalties that any fit offers, and no stray hparam."""

import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from dualjax.base.errors import InputError, check_choice
from dualjax.data.log import Log
from dualjax.learners.options import OPTION_NAMES
from dualjax.losses import gaussian_prior, l2, weighted
from dualjax.losses.compose import HParams, LossFunction, as_loss
from dualjax.packing.batch import Batch

PENALTIES = {"l2": weighted(l2, "l2"), "prior": gaussian_prior}
RANGES = {
    "alpha": (0, 1),
    "k": (1, math.inf),
    "clip": (1e-30, math.inf),
    "ridge": (1e-6, math.inf),
    "prior": (1e-15, math.inf),
}
RANGES |= dict.fromkeys(["svp", "iml", "l2", "smoothing", "pessimism"], (0, math.inf))


@dataclass(frozen=True)
class Objective:
    """Equal for equal losses, so that a second fit finds the first one's compiled program."""

    loss: LossFunction
    penalise: bool = True

    def __call__(self, params: Any, data: tuple[Batch, HParams]) -> jax.Array:
        batch, hparams = data
        watched, loss = _Watched(hparams), as_loss(self.loss)
        try:
            value = loss(params, batch, watched)
        except KeyError as error:
            if error.args and error.args[0] in watched.asked:
                raise InputError(f"{loss.name} needs the hyperparameter {error}") from None
            raise
        if jax.numpy.ndim(value):
            raise InputError(f"{loss.name} must give one number, not shape {value.shape}")
        for name in sorted(set(hparams) - watched.asked):
            known = [*sorted(watched.asked), *PENALTIES, *OPTION_NAMES]
            check_choice(f"setting of {loss.name}", name, known)
            if self.penalise:
                value += PENALTIES[name](params, batch, hparams)
        return value


def check_hparam(name: str, value: Any) -> float:
    """NaN passes: in a grid it fails its own member and no other."""
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise InputError(f"{name} must be a number, not {value!r}")
    low, high = RANGES.get(name.removeprefix("--"), (-math.inf, math.inf))
    if value < low or value > high:
        bound = f"from {low:g} to {high:g}" if high < math.inf else f"at least {low:g}"
        raise InputError(f"{name} must be {bound}, not {value}")
    return float(value)


def check_rewards(log: Log, name: str, bounds: tuple[float, float]) -> None:
    if not (log.reward * log.count).any():
        raise InputError("the log has no clicks (every reward is 0), so there is nothing to learn")
    low, high = log.reward.min(), log.reward.max()
    if low < bounds[0] or high > bounds[1]:
        raise InputError(
            f"{name} takes rewards from {bounds[0]:g} to {bounds[1]:g}, and the log's run from "
            f"{low:g} to {high:g}; use auto, cb, snips or doubly_robust, which take any"
        )


class _Watched(Mapping[str, Any]):
    """Notes the names that a loss asks for while it is traced."""

    def __init__(self, hparams: HParams) -> None:
        self._hparams = hparams
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return self._hparams[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._hparams)

    def __len__(self) -> int:
        return len(self._hparams)
