"""From the posterior of a large log's sample to that of all its events, which are on disk."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dualjax.base.passes import LogParts, Sums
from dualjax.data.encoder import Encoder
from dualjax.data.log import Log
from dualjax.serving.requests import aligned_log
from dualjax.solve.in_parts import Settled, measured, settle_in_parts, sums_of
from dualjax.solve.posterior import Posterior
from dualjax.solve.rows import Rows


def of_every_event(
    encoder: Encoder, start: Posterior, sample: Rows, parts: LogParts, **options: Any
) -> Settled:
    """The options are those of `settle_in_parts`."""
    return settle_in_parts(start, sample, partial(_add_up, encoder, parts), **options)


def measured_on_parts(encoder: Encoder, posterior: Posterior, parts: LogParts) -> Posterior:
    """The Laplace approximation where the weights are."""
    return measured(posterior, _add_up(encoder, parts, posterior, "for the posterior"))


def _add_up(encoder: Encoder, parts: LogParts, posterior: Posterior, number: int | str) -> Sums:
    terms = parts.map(partial(_sums, replace(encoder), posterior), f"pass {number}")
    point = *posterior.weights.values(), posterior.log_seen, np.array(posterior.likelihood)
    return parts.summed(terms, point)


def _sums(encoder: Encoder, posterior: Posterior, part: Log) -> Sums:
    return sums_of(posterior, Rows.of_log(aligned_log(part, encoder), encoder))
