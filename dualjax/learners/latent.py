"""A Bayesian click model on factors from organic views. Its prior's mean is that of BLOB."""

from dualjax.data.log import Log
from dualjax.fitting.embedding import learn_embedding
from dualjax.fitting.method import learner
from dualjax.learners.design import Design, affordable_width, embedded_design, scaled
from dualjax.learners.regression import Regression, regress
from dualjax.losses.shrinkage import PENALTY_RANGES
from dualjax.policy import Policy, provenance


@learner(prior=PENALTY_RANGES["prior"])
def blob(log: Log, *, rank: int, decay: float, seed: int, prior: float | None = None) -> Policy:
    """Items that are viewed alike share a prior. `prior` fixes the width of that prior."""
    features, examples = scaled(log, decay)
    embedding = learn_embedding(log, examples.inputs, min(rank, affordable_width(log)), seed)
    design = embedded_design(features, examples, embedding)
    return to_policy(log, design, regress(design.examples, design.prior, effect=prior))


def to_policy(
    log: Log, design: Design, posterior: Regression, notes: tuple[str, ...] = ()
) -> Policy:
    return Policy(
        design.scorer(posterior.model),
        log.items,
        log.schema,
        status="converged" if posterior.converged else "max_iterations",
        loss=float(-posterior.evidence / log.count.sum()),
        notes=notes,
        **provenance(log, log.schema),
    )
