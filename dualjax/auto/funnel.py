"""A rare reward in stages. The first gets all that a click would; the others a plain regression."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dualjax.auto.crosses import solve_crosses
from dualjax.auto.regression import fit_slopes
from dualjax.bayes.designs import plain_design
from dualjax.bayes.stages import stage_logs, with_targets
from dualjax.data.encoder import Encoder
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.subsampling import subsample
from dualjax.policy import Policy, provenance
from dualjax.serving.requests import aligned_log
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Posterior
from dualjax.solve.rows import Rows, unscaled
from dualjax.solve.staged_posterior import SIZE, Stages

MAX_WIDTH = 32  # of a later stage's slopes, which have few events to go by


def in_stages(
    log: Log, names: tuple[str, ...], learn: Callable[[Log], Policy], seed: int
) -> Policy:
    staged = with_targets(log, names)
    # A policy term would bend a stage towards its own best item, which need not earn most.
    first = learn(replace(staged, propensity=None) if len(names) > 1 else staged)
    assert isinstance(first.posterior, Posterior)
    parts = [replace(first.posterior, model=unscaled(first.posterior.model))]
    size = (log.reward @ log.count) / ((log.reward > 0) @ log.count)
    for name, own in [*zip(names, stage_logs(staged, names), strict=True)][1:]:
        assert own is not None
        own = aligned_log(subsample(own, seed), first.encoder)
        fit = (Likelihood.linear if name == SIZE else Likelihood.of)(own.reward, own.count)
        parts.append(_regression(first.encoder, own, fit, seed))
        if name == SIZE:  # the mean of a logarithm falls short of the logarithm of the mean
            predicted = np.exp(Rows.of_log(own, first.encoder).scores(parts[-1].model), dtype=float)
            size /= np.average(predicted, weights=own.count)
    is_binary = np.isin(log.reward, [0, 1]).all()
    fit = (Likelihood.of if is_binary else Likelihood.linear)(log.reward, log.count)
    found = Stages(names, tuple(parts), float(size), fit)
    note = f"the reward is learnt in stages: {', then '.join(names)}"
    notes = (n for n in first.notes if len(names) == 1 or not n.startswith("no policy term"))
    stamp: dict[str, Any] = provenance(log, first.schema) | {"likelihood": fit}
    return replace(first, params=found.model, posterior=found, notes=(note, *notes), **stamp)


def _regression(encoder: Encoder, log: Log, fit: Likelihood, seed: int) -> Posterior:
    if encoder.reads_items:
        return solve_crosses(encoder, log, fit, (), seed)[0]
    examples = Examples.encoded(log, encoder)
    design = plain_design(log, examples.inputs, seed, MAX_WIDTH)
    return fit_slopes(design.prior(fit), Rows.of(examples)).posterior
