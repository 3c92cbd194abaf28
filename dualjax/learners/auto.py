"""The default learner, as a recipe of the parts in `dualjax.recipe`."""

from scipy import sparse

from dualjax.data.log import Log
from dualjax.data.pages import has_slots
from dualjax.fitting.method import learner
from dualjax.learners.blending import blend
from dualjax.learners.encoders import kernel_features
from dualjax.learners.evidence import regression
from dualjax.learners.laplace import with_posterior
from dualjax.learners.pair_regression import pair_regression
from dualjax.learners.paths import WIDTHS, walk
from dualjax.learners.posing import Posed, pose
from dualjax.learners.returning import with_users
from dualjax.policy import Policy

POLICY_WEIGHT = 0.3  # per click, in the curved family
MIN_CURVED = 32  # distinct contexts, below which a curve has nothing to add
# A blend takes about a hundred fits. It needs folds that are not tiny, and a log that is not
# vast. Outside these sizes, one regression is chosen by its evidence.
MIN_BLEND_EVENTS, MAX_BLEND_EVENTS = 500, 1_000_000
MIN_BLEND_USERS = 10
MIN_WIDE = 64  # features, from which the regression is the slower even on a small log
MAX_BLEND_CONTEXTS = 150_000
MAX_BLEND_SCORES = 12_000_000  # contexts x items
MAX_BLEND_WEIGHTS = 5_000_000  # features x items


@learner()
def auto(log: Log, *, seed: int) -> Policy:
    if log.catalogue is not None or has_slots(log):
        return pair_regression(log, seed)
    posed = _posed_if_affordable(log, seed)
    policy = regression(log, seed) if posed is None else with_posterior(_blended(posed, seed), log)
    return with_users(policy, log, seed)


def _blended(posed: Posed, seed: int) -> Policy:
    members = walk(posed, "linear", prior="adapted")
    # No family wants a much narrower prior than the linear one, so the others start near it.
    best = min(members, key=lambda member: member.loss)
    widths = [width for width in WIDTHS if width >= best.width / 2]
    if _may_have_low_rank(posed):
        members += walk(posed, "low-rank", prior="low_rank", widths=widths)
    if posed.inputs.shape[0] >= MIN_CURVED:
        curves = kernel_features(posed.inputs, seed)
        members += walk(
            posed, "curved", features=curves, policy_weight=POLICY_WEIGHT, widths=widths
        )
    return blend(posed, members)


def _may_have_low_rank(posed: Posed) -> bool:
    """Factors help with dense numbers and with wide categories. With words they gain nothing."""
    is_words = sparse.issparse(posed.inputs) and not posed.log.schema.categorical
    return min(*posed.inputs.shape, posed.log.n_items) > 2 and not is_words


def _posed_if_affordable(log: Log, seed: int) -> Posed | None:
    """None too for view counts, where the regression's prior learns from the views themselves."""
    is_small = len(log) < MIN_BLEND_EVENTS and log.n_features < MIN_WIDE
    if log.schema.kind == "views" or is_small or log.n_users < MIN_BLEND_USERS:
        return None
    if len(log) > MAX_BLEND_EVENTS or not 0 < log.n_features * log.n_items <= MAX_BLEND_WEIGHTS:
        return None
    posed = pose(log, seed=seed)
    most = min(MAX_BLEND_CONTEXTS, MAX_BLEND_SCORES // log.n_items)
    return posed if posed.inputs.shape[0] <= most else None
