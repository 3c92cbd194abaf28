"""Bayesian regressions on a few sets of inputs, chosen by their evidence."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dualjax.data.log import Log
from dualjax.fitting.embedding import learn_embedding
from dualjax.learners import design as designs
from dualjax.learners.design import Design
from dualjax.learners.laplace import posterior_of
from dualjax.learners.latent import to_policy
from dualjax.learners.likelihoods import likelihood_of, smoothed_rate
from dualjax.learners.regression import Regression, regress
from dualjax.models import Linear
from dualjax.policy import Policy

RANK = 16  # an axis that predicts little is scaled down, so spare ones do no harm
N_COUNTS = 24
COUNTS_UP_TO = 256  # items; beyond, so few counts gain no clicks and triple the time
N_HINGES = 128
MAX_INPUTS = 50_000_000  # contexts x inputs, for the inputs that are optional
SATURATIONS = (0.2, 0.4)  # how far from the plain logistic link to a flat one


def regression(log: Log, seed: int = 0) -> Policy:
    """One Bayesian regression for each item, with its inputs and priors chosen by the evidence.

    It needs no folds and only a few passes, so it suits logs of any length. For view counts its
    inputs are factors learnt from the views, and its prior ties each item's clicks to its views.

    Args:
        log: Any log. Propensities are not read.
        seed: Of the factors, and of the random hinges that give curves.

    Example:
        >>> "factors learnt from the views" in recipe.regression(log).notes[0]
        True
    """
    name, design, posterior, rivals = select(log, seed)
    plain, posterior = posterior, with_ceiling(design, posterior)
    if posterior is not plain:
        name += f", levelling off at a reward of {posterior.ceiling:.2g}"
        rivals["no ceiling"] = posterior.evidence - plain.evidence
    scorer = design.scorer(posterior.model)
    spreads = ", ".join(f"{spread:.2g}" for spread in posterior.spread)
    kind = "logistic" if likelihood_of(design.examples).is_logistic else "linear"
    notes = (
        f"chose {kind} regression on {name}, served by the model {type(scorer.params).__name__}",
        f"prior spreads set by the evidence (intercepts first): {spreads}",
        *(f"log evidence {lead:,.2f} higher than with {other}" for other, lead in rivals.items()),
    )
    policy, mean = to_policy(log, design, posterior, notes), posterior.prior_mean.astype(np.float32)
    # Where the views say what to expect of an item, updates should keep to that.
    expected = (
        design.scorer(Linear(mean[:, 1:].T, mean[:, 0])).params if design.prior.ties.size else None
    )
    return replace(policy, posterior=posterior_of(policy, log, prior=expected))


def select(log: Log, seed: int) -> tuple[str, Design, Regression, dict[str, float]]:
    """The best candidate, and its lead in log evidence over each of the others."""
    fits = {
        name: (design, regress(design.examples, design.prior))
        for name, design in candidates(log, seed)
    }
    best = max(fits, key=lambda name: fits[name][1].evidence)
    design, posterior = fits.pop(best)
    leads = {name: posterior.evidence - other.evidence for name, (_, other) in fits.items()}
    return best, design, posterior, leads


def with_ceiling(design: Design, best: Regression) -> Regression:
    """Lowers the highest reward that the link can predict, while that raises the evidence.

    Without it, the steepest items promise rates that none reaches, and win by that promise.
    """
    examples = design.examples
    for saturation in SATURATIONS if likelihood_of(examples).is_logistic else ():
        mean = smoothed_rate(examples)
        ceiling = mean / (mean + saturation * (1 - mean))
        lower = regress(examples, design.prior, likelihood_of(examples, ceiling))
        if not (lower.converged and lower.evidence > best.evidence):
            break
        best = lower
    return best


def candidates(log: Log, seed: int) -> Iterator[tuple[str, Design]]:
    room = min(designs.affordable_width(log), MAX_INPUTS // log.contexts.shape[0])
    if log.schema.kind == "views":
        features, encoded = designs.scaled(log)
        embedding = learn_embedding(
            log, encoded.inputs, min(RANK, designs.affordable_width(log)), seed
        )
        name = f"{embedding.encoder.shape[1]} factors learnt from the views"
        yield name, designs.embedded_design(features, encoded, embedding)
        n_counts = min(N_COUNTS, log.n_items, room - RANK)
        if n_counts > 0 and log.n_items <= COUNTS_UP_TO:
            wider = designs.embedded_design(features, encoded, embedding, n_counts)
            yield f"{name} and the counts of {n_counts} items", wider
        return
    plain = designs.plain_design(log, seed)
    width = plain.examples.n_inputs
    name = f"{width} {'scaled features' if plain.encoder is None else 'principal components'}"
    yield name, plain
    if width and (n_hinges := min(N_HINGES, 16 * width, room - width)) >= 16:
        yield f"{name} and {n_hinges} hinges", designs.hinged_design(plain, n_hinges, seed)
