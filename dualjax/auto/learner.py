"""The default learner: a plan, carried out by the parts in `dualjax.recipe`."""

from dataclasses import replace
from functools import cache, partial

from dualjax.auto.blending import blend
from dualjax.auto.features import kernel_features
from dualjax.auto.folds import make_folds
from dualjax.auto.funnel import in_stages
from dualjax.auto.paths import WIDTHS, FoldGrid, PathFit
from dualjax.auto.plan import Plan, plan, stages_of
from dualjax.auto.policy_term import with_policy_term, with_posterior
from dualjax.auto.regression import regression
from dualjax.auto.users import with_users
from dualjax.bayes.enriching import enriched
from dualjax.bayes.notes import form_notes
from dualjax.data.log import Log
from dualjax.fitting.method import learner
from dualjax.policy import Policy

PRIOR_OF = {"linear": "adapted", "low-rank": "low_rank", "curved": "normal"}


@learner()
def auto(log: Log, *, seed: int) -> Policy:
    if stages := stages_of(log):
        policy = in_stages(log, stages, partial(_one_stage, seed=seed), seed)
    else:
        policy = _one_stage(log, seed)
    notes = *policy.notes[:1], *form_notes(policy.encoder), *policy.notes[1:]
    return replace(policy, notes=notes)


def _one_stage(log: Log, seed: int) -> Policy:
    log = enriched(log)
    how = plan(log)
    if how.widths == "folds":
        return with_users(with_posterior(_by_folds(log, how, seed), log), log, seed)
    policy = regression(log, seed)
    if how.policy_weight:
        policy = with_policy_term(policy, log, weight=how.policy_weight, seed=seed)
    return with_users(policy, log, seed)


def _by_folds(log: Log, how: Plan, seed: int) -> Policy:
    """As by `fit_path` for each family, whose programs are compiled side by side."""
    folded = make_folds(log, seed=seed)
    dual = "curved" if "curved" in how.terms else "linear"  # one family has the policy term
    grids, plain = {}, cache(partial(FoldGrid, folded))
    for name in how.terms:
        features = kernel_features(folded.inputs, seed) if name == "curved" else None
        grids[name] = FoldGrid(folded, features, how.policy_weight) if name == dual else plain()
    for name in sorted(grids, key=lambda name: grids[name].examples.is_small):  # the slow first
        grids[name].compile_ahead(PRIOR_OF[name])
    fits: list[PathFit] = []
    widths = list(WIDTHS)
    for name, grid in grids.items():
        fits += grid.path(name, PRIOR_OF[name], widths)
        if name == "linear":  # no family wants a much narrower prior, so the others start near it
            best = min(fits, key=lambda fit: fit.loss)
            widths = [width for width in WIDTHS if width >= best.width / 2]
    return blend(folded, fits)
