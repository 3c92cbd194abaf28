"""A posterior for any policy, and from it a step toward the Dual Bandit's optimum."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from dualjax.auto.fold_batches import summing_batch
from dualjax.auto.folds import TEMPER, click_sizes
from dualjax.base.aliases import Array
from dualjax.base.backend import brief_jit
from dualjax.base.errors import InputError, check_count
from dualjax.bayes.laplace import laplace
from dualjax.data.arrays import own_random
from dualjax.data.catalogue import candidate_table, places_of
from dualjax.data.examples import Examples
from dualjax.data.subsampling import subsample
from dualjax.io import LogSource, read_log
from dualjax.losses import Loss, log_cb
from dualjax.losses.given_scores import TableScores
from dualjax.models.protocol import predict
from dualjax.packing.batch import Batch
from dualjax.packing.padding import longest, pad_alike
from dualjax.policy import Policy
from dualjax.serving.requests import aligned_log
from dualjax.solve.block_newton import BlockNewton
from dualjax.solve.posterior import Posterior
from dualjax.solve.rows import Rows, unscaled

SHARES = (0.1, 0.3, 1.0, 3.0, 10.0)  # of the given weight, which are tried
MAX_SCORES = 200_000  # clicks x candidates; of more, a sample is used
PAIRS_PER_CLICK = 6  # of the candidates, in a sample that leaves the gradient unbiased
CAUTION = 2.0  # standard errors by which held-out requests must favour a weight


def with_posterior(policy: Policy, log: LogSource, rank: int = 256) -> Policy:
    """Adds a posterior, so that the policy can give `deviations` and explore by them.

    It also lets `update` know what the log said. For a model of pairs it covers every main effect
    and cross. For any other it covers each item's intercept, and its slopes along the leading
    directions of the model's inputs: fewer for large catalogues. The other directions add to the
    deviations alone. A policy that has a posterior keeps it.

    Args:
        policy: Learnt from this log, by any method.
        log: What it was learnt from.
        rank: The most directions.

    Example:
        >>> learnt = recipe.with_posterior(dualjax.fit(log, "likelihood", prior=0.1), log)
        >>> learnt.deviations(np.ones(10)).shape
        (1, 10)
    """
    log = read_log(log)
    check_count("rank", rank, 0, 256)
    if policy.posterior is not None:
        return policy
    found = laplace(policy.encoder, policy.params, policy.position_bias, log, rank)
    return replace(policy, posterior=found)


def with_policy_term(
    policy: Policy, log: LogSource, policy_term: Loss = log_cb, weight: float = 0.3, seed: int = 0
) -> Policy:
    """Adds a policy term to a regression, as far as held-out requests gain by it.

        likelihood + weight * policy_term + normal prior

    To first order, the optimum lies at -weight * covariance @ the term's gradient from the mode. A
    quarter of the requests are left out of that gradient. Their IPS value then chooses a weight
    from a tenth of the given one to ten times it, or none; the policy's `notes` say which. As the
    mode was fitted to them too, that choice leans to none.

    Args:
        policy: Learnt from this log, as by `regression`.
        log: With propensities.
        policy_term: A loss over the clicks, such as `losses.log_cb` or `losses.cb`. It is given
            the square roots of the propensities.
        weight: Per click.
        seed: Of the held-out requests.

    Example:
        >>> shop = sim.Shop(n_items=100).simulate("uniform", 2000)
        >>> recipe.with_policy_term(recipe.regression(shop), shop).notes[-1][:15]
        'the policy term'
    """
    log = read_log(log)
    if log.propensity is None or not weight > 0:
        raise InputError("a policy term needs a log with propensities, and a weight above 0")
    policy = replace(policy, posterior=policy.plain_posterior)
    whole, encoder = with_posterior(policy, log).plain_posterior, policy.encoder
    assert whole is not None
    log = aligned_log(subsample(log, seed), encoder)
    held, examples = log.folds(4, seed) == 0, Examples.encoded(log, encoder).as_lists(log)
    fit = whole.likelihood
    gain = click_sizes(log.reward / fit.reward_scale, fit) * (log.count > 0)
    best = 0.0
    if gain[held].any() and gain[~held].any():
        most = MAX_SCORES // examples.n_columns + 1
        clicks, share = _sample(np.flatnonzero(gain * ~held), most, seed)
        tempered = _tempered(examples.select(clicks), gain[clicks], weight / share)
        step = _newton_step(whole, tempered, policy_term, seed)
        judged = _sample(np.flatnonzero((log.reward != 0) & held), most, seed)[0]
        marginal = replace(examples, propensity=log.propensity, position=log.position)
        best = _best_share(whole, step, marginal.select(judged))
    note = f"the policy term has a weight of {best * weight:.2g} a click, by held-out requests"
    if best:
        moved = whole.moved({name: np.float32(best) * change for name, change in step.items()})
        policy = replace(policy, params=moved.model, posterior=moved)
    return replace(policy, notes=(*policy.notes, note))


def _sample(rows: np.ndarray, most: int, seed: int) -> tuple[np.ndarray, float]:
    kept = np.sort(own_random(seed).permutation(rows)[:most])
    return kept, len(kept) / len(rows)


def _tempered(clicks: Examples, gain: np.ndarray, weight: float) -> Examples:
    """With rewards such that a click has this weight on average."""
    assert clicks.propensity is not None
    propensity = clicks.propensity**TEMPER
    gain = gain * weight * clicks.count.sum() / (clicks.count @ (gain / propensity))
    return replace(clicks, reward=gain, propensity=propensity, logging=None)


def _newton_step(posterior: Posterior, clicks: Examples, loss: Loss, seed: int) -> dict[str, Any]:
    """JAX gives the loss's slope along the candidates' scores, and the solver's blocks the rest."""
    item, [table] = _candidate_scores(clicks, unscaled(posterior.model))
    bare = replace(clicks, inputs=table[:, :0], source=None, by_candidates=True)
    batch = summing_batch(bare)
    # To the longest that a sample can be, so that all logs of one shop share a program.
    most = min(MAX_SCORES // clicks.n_columns + 1, 2 ** max(12, len(clicks).bit_length()))
    [batch] = pad_alike([batch], dict.fromkeys(longest([batch]), most))
    shape = len(batch.contexts.block), batch.offers.is_open.shape[1]  # type: ignore[union-attr]
    padded = np.pad(table, [(0, n - own) for n, own in zip(shape, table.shape, strict=True)])
    slope = np.asarray(_table_slope(loss, padded, batch))[: len(table), : table.shape[1]]
    chance = np.abs(slope) * (PAIRS_PER_CLICK * len(clicks) / (np.abs(slope).sum() + 1e-30))
    row, column = np.nonzero(own_random(seed).random(chance.shape) < chance)
    if not len(row):
        return {}
    ones = np.ones(len(row), np.float32)
    pairs = replace(clicks, context=row, action=item[row, column], reward=ones, count=ones)
    solver = BlockNewton(posterior, Rows.of(replace(pairs, position=None)))
    slopes = solver.pull_back(slope[row, column] / np.minimum(chance[row, column], 1))
    return {name: -posterior.gaussians[name].covariance_times(slopes[name]) for name in slopes}


@partial(brief_jit, n_static=1)
def _table_slope(loss: Loss, table: Array, batch: Batch) -> jax.Array:
    return jax.grad(lambda table: loss.of(TableScores(table, batch), {}))(table)


def _best_share(posterior: Posterior, step: dict[str, Any], judged: Examples) -> float:
    """The one of `SHARES` whose gain in the IPS value has the highest lower bound; or 0."""
    model = unscaled(posterior.model)
    moved = model.with_weights({name: posterior.weights[name] + step[name] for name in step})
    item, (before, after) = _candidate_scores(judged, model, moved)
    place = places_of(item, judged.context, judged.action)[:, None]
    slot, hits = 0 if judged.position is None else judged.position, []
    for share in (0, *SHARES):
        table = np.where(item < 0, -np.inf, before + share * (after - before))[judged.context]
        hits.append((table > np.take_along_axis(table, place, 1)).sum(axis=1) == slot)
    value = np.array(hits) * judged.reward / judged.propensity
    gains = value[1:] - value[0]
    bounds = gains @ judged.count - CAUTION * np.sqrt(gains**2 @ judged.count)
    return SHARES[bounds.argmax()] if bounds.max() > 0 else 0.0


def _candidate_scores(examples: Examples, *models: object) -> tuple[np.ndarray, list[np.ndarray]]:
    """[contexts, candidates] the items, with -1 for padding, and each model's scores of them."""
    shape, source = (examples.n_contexts, examples.n_items), examples.source
    item, pair = candidate_table(examples.allowed, examples.pair, shape)
    if source is None:
        tables = (np.asarray(predict(model, examples.inputs)) for model in models)
        return item, [np.take_along_axis(table, item, 1) for table in tables]
    inputs = source.inputs(examples.inputs, item, pair)
    return item, [np.broadcast_to(predict(model, *inputs), item.shape) for model in models]
