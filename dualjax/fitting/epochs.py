"""Training by minibatches: the held-out users, the order of the epochs, and checkpoints."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from dualjax.base.aliases import HParams, PyTree
from dualjax.base.errors import InputError, warn_of
from dualjax.base.options import Options
from dualjax.base.passes import Folder
from dualjax.base.trees import Parts
from dualjax.data.merge import content_digest
from dualjax.fitting.packed_parts import PackedParts
from dualjax.fitting.problem import Problem
from dualjax.fitting.starts import for_kind_of_log
from dualjax.losses.compose import LossFunction, as_loss
from dualjax.losses.objective import Objective
from dualjax.models import LowRank
from dualjax.packing import shards
from dualjax.packing.batch import Batch
from dualjax.solve import minibatch
from dualjax.solve.descent import ADAM, Optimiser
from dualjax.solve.solution import Solution

Step = tuple[Parts, Batch, HParams]  # the model without its weights, and what the loss reads


@dataclass(frozen=True)
class OfWeights:
    """An objective as a function of the model's floats, which are all that an optimiser may see."""

    objective: Objective

    def __call__(self, floats: PyTree, step: Step) -> jax.Array:
        parts, batch, hparams = step
        return self.objective(parts.having(jax.tree.leaves(floats)).join(), (batch, hparams))


_judge = jax.jit(OfWeights.__call__, static_argnums=0)


def by_minibatches(
    problem: Problem,
    loss: LossFunction,
    members: Sequence[HParams],
    options: Options,
    optimiser: Optimiser | None,
) -> list[Solution]:
    """Of a large log, the first part has the held-out users, and the others wait on disk."""
    parts, seed, negatives = problem.parts, options.seed, options.negatives
    examples = problem.examples if parts is None else parts.read(0)
    if as_loss(loss).whole_log:
        message = (
            f"{as_loss(loss).name} is not a sum over events, so its minibatch gradient is biased"
        )
        warn_of([message])
    if negatives and examples.allowed is not None:
        raise InputError("a sampled softmax (negatives) cannot respect allowed items")
    if negatives and (examples.source is not None or examples.listed is not None):
        raise InputError("a sampled softmax (negatives) is not for pages, or for a model of pairs")
    held = examples.folds(1000, seed) < options.holdout * min(1000, examples.n_users)
    if not (examples.reward[held].any() and examples.reward[~held].any()):
        held[:] = False  # too small a log to stop early on
    size = options.batch_size or shards.default_size(examples, negatives, problem.width)

    def deal(mask: np.ndarray) -> list[Batch]:
        return shards.to_shards(examples.rows(mask), size, problem.is_linear, seed)

    training, chance, start = deal(~held), shards.proposal(examples), Parts.of(problem.start)
    if parts is not None:
        scratch = Folder(within=parts.folder)
        packed = PackedParts.of(parts, scratch, size, problem.is_linear)
        training = [*map(packed.as_share, training)]
    judged = deal(held) if held.any() else training
    measure, rest = OfWeights(Objective(loss, penalise=not held.any())), start.having([])

    def solve(hparams: HParams) -> Solution:
        traced = {key: np.float32(value) for key, value in hparams.items()}

        def epoch(batches: list[Batch], number: int, part: int = 0) -> Iterator[Step]:
            for batch in shards.shuffled(batches, chance, negatives, [seed, number, part]):
                yield rest, batch, traced

        def over_all_parts(number: int) -> Iterator[Step]:
            n_parts = 1 if parts is None else parts.n_parts
            for j in np.random.default_rng([seed, number]).permutation(n_parts):
                yield from epoch(packed.batches(j) if j else training, number + 1, j)

        solution = minibatch.minimise(
            OfWeights(Objective(loss)),
            start.floats(),
            over_all_parts,
            lambda weights: float(np.mean([_judge(measure, weights, s) for s in epoch(judged, 0)])),
            epochs=options.epochs,
            optimiser=optimiser or ADAM,
            rate=1.0 if optimiser else options.learning_rate,
            held_out=bool(held.any()),
            checkpoint=_checkpoint(problem, as_loss(loss).name, hparams, options, optimiser),
            progress=options.progress,
        )
        return replace(solution, parts=start.having(solution.parts.weights))

    return [solve(hparams) for hparams in members]


def _checkpoint(
    problem: Problem, name: str, hparams: HParams, options: Options, optimiser: Optimiser | None
) -> minibatch.Checkpoint | None:
    """The file, with this fit's identity as each version of the format computes it."""
    if not options.checkpoint:
        return None
    (examples, start, log, _), settings = problem, options.changed()
    assert log is not None
    settings.pop("epochs", None)
    encoded = replace(
        log, contexts=examples.inputs, context=examples.context, propensity=examples.propensity
    )
    # A start that we draw follows from the seed. One that the user brings does not.
    parts, table = Parts.of(start), start.item_features if isinstance(start, LowRank) else None
    untrained = [j for j, weight in enumerate(parts.weights) if weight is table]
    if optimiser is not None:
        settings["solver"] = minibatch.signature(optimiser, parts.floats())
    given = [] if isinstance(options.model, str | None) else parts.weights + parts.fixed
    arrays = [hashlib.sha256(np.asarray(array).tobytes()).hexdigest() for array in given]
    resolved = for_kind_of_log(options, log.schema.kind == "views")
    implied = {"scale": resolved.scale, "intercept": bool(resolved.intercept)}
    implied |= {"model": "linear"} if options.model is None else {}
    identities = {
        1: [encoded.fingerprint, name, dict(hparams), settings | implied],
        2: [content_digest(log), name, dict(hparams), settings, arrays],
    }
    digests = {
        version: hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        for version, identity in identities.items()
    }
    return minibatch.Checkpoint(options.checkpoint, digests, untrained)
