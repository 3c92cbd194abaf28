"""A loss as the solvers call it: with its penalties, and with no hyperparameter left unread."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from dualjax.base.aliases import HParams, PyTree
from dualjax.base.errors import InputError, check_choice
from dualjax.base.options import OPTION_NAMES
from dualjax.losses.compose import LossFunction, as_loss, run
from dualjax.losses.hparams import MissingHParam, Reads
from dualjax.losses.scores import Scores
from dualjax.losses.shrinkage import PENALTIES
from dualjax.packing.batch import Batch


@dataclass(frozen=True)
class Objective:
    """Equal for equal losses, so that a second fit finds the first one's compiled program."""

    loss: LossFunction
    penalise: bool = True

    def __call__(self, params: PyTree, data: tuple[Batch, HParams]) -> jax.Array:
        loss, (batch, hparams) = as_loss(self.loss), data
        try:
            value, unread = run(
                loss, Scores(params, batch), hparams, reads := Reads(), self.penalise
            )
        except MissingHParam as error:
            clash = ", as its parts' defaults differ" if error.args[0] in loss.clashes else ""
            raise InputError(f"{loss.name} needs the hyperparameter {error}{clash}") from None
        if jnp.ndim(value):
            raise InputError(f"{loss.name} must give one number, not shape {value.shape}")
        for name in sorted(unread.intersection(hparams)):
            known = [*sorted(reads.asked), *PENALTIES, *OPTION_NAMES]
            check_choice(f"setting of {loss.name}", name, known)
        return value
