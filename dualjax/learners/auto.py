"""The default learner: Bayesian regressions on a few sets of inputs, chosen by their evidence."""

from collections.abc import Iterator, Mapping

from dualjax.embedding import learn_embedding
from dualjax.learners import design as designs
from dualjax.learners.design import Design
from dualjax.learners.latent import to_policy
from dualjax.learners.regression import Posterior, is_logistic, regress
from dualjax.log import Log
from dualjax.options import Options
from dualjax.policy import Policy

RANK = 8
N_COUNTS = 24
N_HINGES = 128
MAX_INPUTS = 50_000_000  # contexts x inputs, for the inputs that are optional


def auto(log: Log, options: Options, hparams: Mapping[str, float]) -> Policy:
    name, design, posterior, rivals = select(log, options.seed)
    scorer = design.scorer(posterior.model)
    spreads = ", ".join(f"{spread:.2g}" for spread in posterior.spread)
    notes = (
        f"chose {'logistic' if is_logistic(log) else 'linear'} regression on {name}, "
        f"served by the model {type(scorer.params).__name__}",
        f"prior spreads set by the evidence (intercepts first): {spreads}",
        *(f"log evidence {lead:.1f} higher than with {other}" for other, lead in rivals.items()),
    )
    return to_policy(design, posterior, notes=notes)


def select(log: Log, seed: int) -> tuple[str, Design, Posterior, dict[str, float]]:
    """The best candidate, and its lead in log evidence over each of the others."""
    fits = {
        name: (design, regress(design.log, design.prior, is_logistic(log)))
        for name, design in candidates(log, seed)
    }
    best = max(fits, key=lambda name: fits[name][1].evidence)
    design, posterior = fits.pop(best)
    leads = {name: posterior.evidence - other.evidence for name, (_, other) in fits.items()}
    return best, design, posterior, leads


def candidates(log: Log, seed: int) -> Iterator[tuple[str, Design]]:
    room = min(designs.widest(log), MAX_INPUTS // log.contexts.shape[0])
    if log.schema.kind == "views":
        features, encoded = designs.scaled(log)
        embedding = learn_embedding(encoded, RANK, seed)
        name = f"{embedding.encoder.shape[1]} factors learnt from the views"
        yield name, designs.embedded_design(features, encoded, embedding)
        if (n_counts := min(N_COUNTS, log.n_items, room - RANK)) > 0:
            wider = designs.embedded_design(features, encoded, embedding, n_counts)
            yield f"{name} and the counts of {n_counts} items", wider
        return
    plain = designs.plain_design(log, seed)
    width = plain.log.n_features
    name = f"{width} {'scaled features' if plain.encoder is None else 'principal components'}"
    yield name, plain
    if width and (n_hinges := min(N_HINGES, 16 * width, room - width)) >= 16:
        yield f"{name} and {n_hinges} hinges", designs.hinged_design(plain, n_hinges, seed)
