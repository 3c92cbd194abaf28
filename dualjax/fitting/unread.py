"""Which of a batch's layouts a loss never reads. To pack one takes as long as 50 steps of a fit."""

from collections.abc import Hashable

import jax
import numpy as np

from dualjax.base.aliases import HParams, PyTree
from dualjax.fitting.problem import Problem
from dualjax.losses.compose import LossFunction
from dualjax.losses.hparams import used_inputs
from dualjax.losses.objective import Objective
from dualjax.packing.padding import to_batches

ASKED_FROM = 50_000  # events; fewer are packed sooner than a loss is traced
SIGNS = {"pairs": "pairs", "bands": "contexts"}  # what a loss that needs each reads of two rows

_known: dict[Hashable, set[str]] = {}  # an answer that misfits a later log can only cost time


def unread_layouts(loss: LossFunction, problem: Problem, hparams: HParams) -> set[str]:
    """From a trace of the loss on two of the rows."""
    if not problem.is_linear or len(problem.examples) < ASKED_FROM:
        return set()
    if (key := (loss, *hparams)) in _known:
        return _known[key]
    [few] = to_batches([problem.examples.select(np.arange(2))])
    if few.pairs is None:
        return set()
    numbers = {name: np.float32(value) for name, value in hparams.items()}
    _, (is_read, _) = used_inputs(Objective(loss), problem.start, (few, numbers))
    _known[key] = {name for name, sign in SIGNS.items() if not _any(getattr(is_read, sign))}
    return _known[key]


def _any(tree: PyTree) -> bool:
    return any(jax.tree.leaves(tree))
