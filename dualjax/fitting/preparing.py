"""From a log and a fit's options to the model's inputs and its starting point."""

from dataclasses import replace

from dualjax.base.aliases import PyTree
from dualjax.base.options import Options
from dualjax.bayes.enriching import enriched
from dualjax.bayes.reward_model import with_predictions
from dualjax.data.encoder import Encoder, in_catalogue_of, learn_pair_encoder
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.scaling import learn_scaling
from dualjax.data.slots import slot_start, without_position
from dualjax.fitting import starts
from dualjax.fitting.embedding import learn_embedding, pretrained
from dualjax.fitting.problem import Problem
from dualjax.fitting.propensity import with_estimated_propensity
from dualjax.models import Positioned
from dualjax.serving.requests import aligned_log


def prepare(log: Log, options: Options, reward_model: bool) -> tuple[Problem, Encoder]:
    """The problem to solve, and what turns its solution into a policy."""
    source, kept, has_bias = log, starts.kept_encoder(options), False
    options = starts.for_kind_of_log(options, log.schema.kind == "views")
    if options.estimate_propensity:
        log = with_estimated_propensity(log, options.seed)
    if log.page is not None and (kept is None or "position" not in kept.schema.categorical):
        log, has_bias = without_position(log)
    if kept is None and (starts.scores_pairs(options) or options.scale != "raw"):
        log = enriched(log)
    if kept is not None:
        log = aligned_log(log, kept)
        kept.visitor.check(log.contexts)
        encoder = in_catalogue_of(log, kept)
    elif starts.scores_pairs(options):
        encoder = learn_pair_encoder(log, matches=log.allowed is not None)
    else:
        encoder = learn_encoder(log, options)
    examples = Examples.encoded(log, encoder).as_lists(log)
    start: PyTree = starts.initial_params(encoder, examples.mean_reward, options)
    if options.pretrain:
        start = pretrained(start, log, examples.inputs, options.seed)
    if reward_model:
        examples = with_predictions(examples, log, options.seed)
    start = Positioned(start, slot_start(log)) if has_bias else start
    return Problem(examples, start, source), encoder


def learn_encoder(log: Log, options: Options) -> Encoder:
    assert options.scale is not None
    encoder = Encoder.of(log, learn_scaling(log, options.scale, options.decay))
    if not options.embedding:
        return encoder
    inputs = Examples.encoded(log, encoder).inputs
    embedding = learn_embedding(log, inputs, options.embedding, options.seed).encoder
    return replace(encoder, visitor=replace(encoder.visitor, embedding=embedding))
