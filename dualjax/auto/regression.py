"""One Bayesian regression, with its features, priors and link chosen by the evidence."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from dualjax.auto.crosses import fit_crosses
from dualjax.auto.plan import has_item_inputs
from dualjax.base.errors import check_choice
from dualjax.bayes import designs
from dualjax.bayes.designs import Design
from dualjax.bayes.enriching import enriched
from dualjax.bayes.every_event import measured_on_parts, of_every_event
from dualjax.bayes.niches import niche_terms
from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import Encoder
from dualjax.data.log import Log
from dualjax.data.subsampling import at_its_worth, is_sample
from dualjax.fitting.embedding import learn_embedding
from dualjax.io import LogSource, read_log
from dualjax.policy import Policy, provenance
from dualjax.solve.block_newton import BlockNewton
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Posterior
from dualjax.solve.rows import Rows

RANK = 16  # an axis that predicts little is scaled down, so spare ones do no harm
N_COUNTS = 24
COUNTS_UP_TO = 256  # items; beyond, so few counts gain no clicks and triple the time
N_HINGES = 128
MAX_FEATURE_VALUES = 50_000_000  # contexts x features, for the features that are optional
SATURATIONS = (0.2, 0.4)  # how far from the plain logistic link to a flat one
MAX_STEPS = 30


class SlopesFit(NamedTuple):
    posterior: Posterior
    evidence: float  # the log marginal likelihood
    spreads: np.ndarray  # [groups] of the scores between items, from the intercepts and each group
    prior_mean: np.ndarray  # [items, features]
    converged: bool


def regression(log: LogSource, seed: int = 0, terms: str | None = None) -> Policy:
    """One Bayesian regression, with its features and priors chosen by the evidence.

    It needs no folds and only a few passes, so it suits logs of any length. Its policy has a
    posterior.

    Args:
        log: Any log. Propensities are not read.
        seed: Of the factors, of the random hinges that give curves, and of any sample.
        terms: `slopes` are each item's own. For view counts their features are factors learnt from
            the views, and their prior ties an item's clicks to its views. `crosses`, the default
            with item features, candidates or positions, are those of a visitor's and an item's
            fields, with factors and any position bias.

    Example:
        >>> "factors learnt from the views" in recipe.regression(log).notes[0]
        True
    """
    log = enriched(read_log(log, parts=True))
    terms = terms or ("crosses" if has_item_inputs(log) else "slopes")
    check_choice("terms", terms, ("slopes", "crosses"))
    if terms == "crosses":
        return fit_crosses(log, seed)
    encoder, examples = designs.scaled(log)
    sample = at_its_worth(log)
    rows = Rows.of(examples if sample is log else replace(examples, count=sample.count))
    name, plain, leads = best_design(log, rows, seed)
    best, passes = with_ceiling(plain, rows), []
    if is_capped := best is not plain:
        name += f", levelling off at a reward of {best.posterior.likelihood.ceiling:.2g}"
        leads["no ceiling"] = best.evidence - plain.evidence
    parts = log.parts if is_sample(log) else None
    if parts:
        found = of_every_event(encoder, best.posterior, Rows.of(examples), parts)
        passes = [parts.note(found.n_passes)]
        best = best._replace(
            posterior=found.posterior, evidence=found.log_evidence, converged=found.converged
        )
    if is_capped:  # a later log may bring rates above that ceiling, so the posterior has none
        uncapped = replace(best.posterior, likelihood=plain.posterior.likelihood)
        if parts:
            best = best._replace(posterior=measured_on_parts(encoder, uncapped, parts))
        else:
            best = best._replace(posterior=BlockNewton(uncapped, rows, kept=0).measure())
    if log.schema.kind != "views":  # views already tell the prior who likes an item
        niches = niche_terms(best.posterior.model, rows, best.posterior.likelihood.level)
        best = best._replace(posterior=best.posterior.with_terms(**niches))
    spreads = ", ".join(f"{spread:.2g}" for spread in best.spreads)
    notes = (
        f"chose {best.posterior.likelihood.name} regression on {name}",
        f"prior spreads set by the evidence (intercepts first): {spreads}",
        *(f"log evidence {lead:,.2f} higher than with {other}" for other, lead in leads.items()),
        *passes,
    )
    return to_policy(log if parts else sample, encoder, best, notes)


def fit_slopes(start: Posterior, rows: Rows, spread: float | None = None) -> SlopesFit:
    """`spread` fixes that of every group."""
    solver = BlockNewton(start, rows, kept=0)
    block = solver.blocks["slopes"]
    block.spread = spread
    converged = solver.settle(most=MAX_STEPS) is not None
    evidence = solver.line.log_likelihood - block.fit.complexity
    spreads = start.likelihood.reward_scale * block.spreads
    return SlopesFit(solver.posterior, evidence, spreads, block.fit.prior_mean, converged)


def to_policy(log: Log, encoder: Encoder, fit: SlopesFit, notes: tuple[str, ...] = ()) -> Policy:
    status = "converged" if fit.converged else "max_iterations"
    loss = -fit.evidence / log.count.sum()
    details = {"status": status, "loss": float(loss), "notes": notes} | provenance(log, log.schema)
    return Policy.of_posterior(encoder, fit.posterior, method="regression", **details)


def best_design(log: Log, rows: Rows, seed: int) -> tuple[str, SlopesFit, dict[str, float]]:
    """The best candidate, and its lead in log evidence over each of the others."""
    link, tried = Likelihood.of(log.reward, log.count), _candidates(log, rows.inputs[0], seed)
    fits = {name: fit_slopes(design.prior(link), rows) for name, design in tried}
    name = max(fits, key=lambda name: fits[name].evidence)
    best = fits.pop(name)
    return name, best, {other: best.evidence - fit.evidence for other, fit in fits.items()}


def with_ceiling(best: SlopesFit, rows: Rows) -> SlopesFit:
    """Lowers the highest reward that the link can predict, while that raises the evidence.

    Without it, the steepest items promise rates that none reaches, and win by that promise.
    """
    link = best.posterior.likelihood
    for saturation in SATURATIONS if link.is_logistic else ():
        mean = special.expit(link.level)
        capped = link._replace(ceiling=float(mean / (mean + saturation * (1 - mean))))
        lower = fit_slopes(replace(best.posterior, likelihood=capped), rows)
        if not (lower.converged and lower.evidence > best.evidence):
            break
        best = lower
    return best


def _candidates(log: Log, inputs: HostMatrix, seed: int) -> Iterator[tuple[str, Design]]:
    room = min(designs.affordable_width(log), MAX_FEATURE_VALUES // inputs.shape[0])
    if log.schema.kind == "views":
        embedding = learn_embedding(log, inputs, min(RANK, designs.affordable_width(log)), seed)
        name = f"{embedding.encoder.shape[1]} factors learnt from the views"
        yield name, designs.embedded_design(inputs, log.n_items, embedding)
        n_counts = min(N_COUNTS, log.n_items, room - RANK)
        if n_counts > 0 and log.n_items <= COUNTS_UP_TO:
            wider = designs.embedded_design(inputs, log.n_items, embedding, n_counts)
            yield f"{name} and the counts of {n_counts} items", wider
        return
    plain = designs.plain_design(log, inputs, seed)
    width = len(plain.group) - 1
    name = f"{width} {'scaled features' if width == inputs.shape[1] else 'principal components'}"
    yield name, plain
    if width and (n_hinges := min(N_HINGES, 16 * width, room - width)) >= 16:
        yield f"{name} and {n_hinges} hinges", designs.hinged_design(plain, inputs, n_hinges, seed)
