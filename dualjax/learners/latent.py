"""A Bayesian click model on embeddings from organic views, after BLOB (Sakhi et al. 2020)."""

from collections.abc import Mapping

from dualjax.data.log import Log
from dualjax.learners.design import Design, affordable_width, embedded_design, scaled
from dualjax.learners.embedding import learn_embedding
from dualjax.learners.options import Options
from dualjax.learners.regression import Posterior, is_logistic, regress
from dualjax.serving.policy import Policy


def blob(log: Log, options: Options, hparams: Mapping[str, float]) -> Policy:
    """Items that are viewed alike share a prior. `prior` fixes the width of that prior."""
    features, encoded = scaled(log, options.decay)
    embedding = learn_embedding(encoded, min(options.rank, affordable_width(log)), options.seed)
    design = embedded_design(features, encoded, embedding)
    posterior = regress(design.log, design.prior, is_logistic(log), hparams.get("prior"))
    return to_policy(design, posterior, hparams=dict(hparams))


def to_policy(design: Design, posterior: Posterior, **details: object) -> Policy:
    return Policy(
        design.scorer(posterior.model),
        design.log.items,
        design.log.schema,
        status="converged" if posterior.converged else "max_iterations",
        loss=float(-posterior.evidence / design.log.count.sum()),
        **details,  # type: ignore[arg-type]
    )
