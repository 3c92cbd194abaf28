"""Which solver a fit gets, by its options and its size."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from dualjax.base.aliases import HParams
from dualjax.base.errors import InputError
from dualjax.base.options import Options, is_optimiser, optax_optimisers, solver_name
from dualjax.fitting.problem import Problem
from dualjax.solve.descent import Optimiser
from dualjax.solve.minimise import Steps

FULL_BATCH_SCORES = 100_000_000  # contexts x items, past which minibatches are the default
MAX_SCORES = 600_000_000
MAX_PASS_WIDTH = 4096  # scores for each context, past which a pass for each step takes too long
MIN_PRECONDITIONED = 1000  # weights; fewer converge before the probes have been compiled
WHOLE_BATCH_OPTIONS = ("max_iterations", "precondition", "warm_start", "devices")
MINIBATCH_OPTIONS = ("epochs", "batch_size", "holdout")


def steps_for(problem: Problem, hparams: HParams, options: Options) -> Steps:
    """A fit without a penalty is not preconditioned unasked: only its slow steps keep it from
    overfitting, and the papers' methods rely on that."""
    optimiser, inputs = optimiser_of(options), problem.examples.inputs
    if options.precondition is not None:
        return Steps(optimiser, bool(options.precondition))
    has_counts = sparse.issparse(inputs) and inputs.data.min(initial=0) >= 0
    is_large = problem.is_linear and np.size(problem.model.head) >= MIN_PRECONDITIONED
    is_suited = is_penalised(hparams) and has_counts and is_large
    return Steps(optimiser, bool(optimiser is None and is_suited))


def is_penalised(hparams: HParams) -> bool:
    return bool(hparams.get("l2", 0) > 0 or hparams.get("prior", math.inf) < math.inf)


def by_epochs(problem: Problem, options: Options) -> bool:
    """Whether a large log is learnt in minibatches, and not by a pass for each step."""
    is_asked = options.solver == "minibatch" or options.negatives or options.checkpoint
    is_asked = is_asked or (options.batch_size and not options.has_our_solver)
    return bool(is_asked) or (problem.width > MAX_PASS_WIDTH and options.solver != "lbfgs")


def choose_solver(problems: Sequence[Problem], options: Options) -> str:
    """`minibatch`; or for the whole batch `lbfgs`, or `optax` if an optimiser takes its place."""
    n_scores = most_scores(problems) // (options.devices or 1)  # on each device
    sampling = bool(options.negatives or options.checkpoint)
    needs_minibatches = sampling or n_scores > FULL_BATCH_SCORES
    if not options.has_our_solver:
        return "minibatch" if needs_minibatches or options.batch_size else "optax"
    solver: str = options.solver or ("minibatch" if needs_minibatches else "lbfgs")
    if solver == "lbfgs" and sampling:
        raise InputError("negatives and checkpoint need the minibatch solver")
    if solver == "lbfgs" and n_scores > MAX_SCORES:
        raise InputError(
            f"L-BFGS would hold {n_scores:,} scores, and the limit is {MAX_SCORES:,}; "
            "use the minibatch solver"
        )
    return solver


def idle_solver_options(options: Options, solver: str | None) -> dict[str, str]:
    """The options that this choice of `choose_solver` does not read, and why. None is any."""
    idle: dict[str, str] = {}
    if solver == "minibatch":
        idle = dict.fromkeys(
            WHOLE_BATCH_OPTIONS, "it is for solver='lbfgs', and this fit uses minibatch"
        )
    elif solver == "lbfgs":
        reason = "it is for solver='minibatch', and this fit uses lbfgs"
        idle = dict.fromkeys([*MINIBATCH_OPTIONS, "learning_rate"], reason)
    elif solver == "optax":
        idle = dict.fromkeys(
            MINIBATCH_OPTIONS, "without batch_size=, each step takes the whole log"
        )
    if not (options.has_our_solver or _takes_rate(_maker(options))):
        idle["learning_rate"] = "this optimiser sets its own"
    return idle


def optimiser_of(options: Options) -> Optimiser | None:
    """The optax optimiser that `solver` is, names or makes. None stands for one of our solvers."""
    if options.has_our_solver:
        return None
    maker = _maker(options)
    return maker if is_optimiser(maker) else _made(maker, float(options.learning_rate))


def _maker(options: Options) -> Any:
    return optax_optimisers()[options.solver] if isinstance(options.solver, str) else options.solver


def _takes_rate(maker: Any) -> bool:
    return callable(maker) and "learning_rate" in inspect.signature(maker).parameters


@lru_cache  # the same object each time, which finds its compiled program
def _made(maker: Callable[..., Optimiser], learning_rate: float) -> Optimiser:
    needed = f"solver {solver_name(maker)} must make an optax optimiser, from learning_rate at most"
    try:
        made = maker(learning_rate=learning_rate) if _takes_rate(maker) else maker()
    except TypeError as error:
        raise InputError(f"{needed} ({error})") from error
    if not is_optimiser(made):
        raise InputError(f"{needed}, and makes a {type(made).__name__}")
    return made


def most_scores(problems: Sequence[Problem]) -> int:
    return max(problem.examples.n_contexts * problem.width for problem in problems)
