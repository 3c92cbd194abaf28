"""From a log and a fit's options to the model's inputs and its starting point."""

from dataclasses import replace

from dualjax.base.aliases import PyTree
from dualjax.base.errors import InputError
from dualjax.base.options import Options
from dualjax.data.encoder import Encoder, learn_scaling
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.pair_encoder import PairEncoder, PairSource, catalogue_of, learn_pair_encoder
from dualjax.fitting import starts
from dualjax.fitting.embedding import learn_embedding, pretrained
from dualjax.fitting.problem import Problem
from dualjax.fitting.propensity import with_estimated_propensity
from dualjax.fitting.reward_model import with_predictions
from dualjax.fitting.slots import slot_start, without_position
from dualjax.models import Positioned
from dualjax.policy import Policy
from dualjax.serving.origins import Origin
from dualjax.serving.requests import aligned_log


def prepare(log: Log, options: Options, reward_model: bool) -> tuple[Problem, Origin]:
    """The problem to solve, and what turns its solution into a policy."""
    source, origin, has_bias = log, starts.origin_of(options), False
    options = starts.for_kind_of_log(options, log.schema.kind == "views")
    if options.estimate_propensity:
        log = with_estimated_propensity(log, options.seed)
    if log.page is not None and (origin is None or "position" not in origin.schema.categorical):
        log, has_bias = without_position(log)
    encoder: Encoder | PairEncoder
    if origin is not None:
        encoder, log = origin.encoder, _in_terms_of(origin, log, isinstance(options.model, Policy))
        encoder.check(log.contexts)
    elif starts.scores_pairs(options):
        encoder = learn_pair_encoder(log, matches=log.allowed is not None)
    else:
        encoder = learn_encoder(log, options)
    examples = encoded(log, encoder)
    start: PyTree = starts.initial_params(examples, options)
    if options.pretrain:
        start = pretrained(start, log, examples.inputs, options.seed)
    if reward_model:
        examples = with_predictions(examples, log, options.seed)
    start = Positioned(start, slot_start(log)) if has_bias else start
    features = None if examples.source is None else catalogue_of(log).items.values
    return Problem(examples, start, source), Origin(encoder, log.schema, log.items, features)


def encoded(log: Log, encoder: Encoder | PairEncoder) -> Examples:
    """Of a log that is in the encoder's own columns."""
    if isinstance(encoder, PairEncoder):
        return Examples.of_pairs(log, PairSource.of(encoder, log)).as_lists(log)
    return encoder.encode(log).as_lists(log)


def learn_encoder(log: Log, options: Options) -> Encoder:
    assert options.scale is not None
    encoder = learn_scaling(log, options.scale, options.decay)
    if not options.embedding:
        return encoder
    embedding = learn_embedding(log, encoder.encode(log).inputs, options.embedding, options.seed)
    return replace(encoder, embedding=embedding.encoder)


def _in_terms_of(origin: Origin, log: Log, by_name: bool) -> Log:
    """Bare parameters may also go on with a log whose columns or items have other names."""
    try:
        return aligned_log(log, origin)
    except InputError:
        if by_name or (log.n_features, log.n_items) != (origin.schema.width, len(origin.items)):
            raise
        return log
