"""Learning, from a log and a fit's options, what the model's inputs will be."""

from dataclasses import replace

from dualjax.data.encoder import Encoder, learn_scaling
from dualjax.data.log import Log
from dualjax.learners.embedding import learn_embedding
from dualjax.learners.options import Options


def learn_inputs(log: Log, options: Options) -> Encoder:
    assert options.scale is not None
    features = learn_scaling(log, options.scale, options.decay)
    if not options.embedding:
        return features
    embedding = learn_embedding(features.encode(log), options.embedding, options.seed)
    return replace(features, embedding=embedding.encoder)
