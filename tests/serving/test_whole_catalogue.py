"""Many visitors who all meet a large catalogue get what each would get from a list of it."""

import io
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dualjax
from dualjax import Policy, sim
from dualjax.data.encoder import learn_pair_encoder
from dualjax.models import Additive
from dualjax.models.terms import Cross, Factors, main_effects
from dualjax.serving import blocks
from dualjax.serving.exploration import thompson
from dualjax.serving.ranking import best
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Gaussian, Posterior

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")


@cache
def shop(n_items):
    """Visitors, and a policy with random weights in every kind of term."""
    log, items, _ = sim.Shop(n_items=n_items, new_share=0).tables("uniform", 1000)
    random = np.random.default_rng(0)
    log["taste"] = [*random.normal(size=(len(log), 6))]  # which is matched with an item's style
    encoder = learn_pair_encoder(read := dualjax.read_log(log, items=items))
    assert len(encoder.matches) == 2

    def draw(*shape):
        return random.normal(0, 0.1, shape).astype(np.float32)

    x, z, p = encoder.widths
    terms = main_effects(draw(), draw(x), draw(z), draw(p))
    terms |= {"crossed": Cross(draw(60, 60), 1), "pair_crossed": Cross(draw(60, p), 2)}
    terms["factors"] = Factors(draw(x + z, 4), x)
    weights = Additive(terms).weights(terms)
    gaussians = {n: Gaussian(0 * w, 0 * w, draw(*w.shape) ** 2 / 10) for n, w in weights.items()}
    posterior = Posterior(Additive(terms), gaussians, Likelihood.of(read.reward, read.count))
    visitors = log.drop(columns=["item_id", "click", "propensity"])
    return visitors, items, Policy.of_posterior(encoder, posterior)


def listed_for_each(visitors, ids):
    pairs = pd.MultiIndex.from_product([visitors["request_id"], ids])
    return pairs.to_frame(index=False, name=["request_id", "item_id"])


def test_a_thousand_visitors_and_twenty_thousand_items():
    visitors, items, policy = shop(20_000)
    rows = np.arange(0, 1000, 333)
    some = visitors.iloc[rows]
    plain = policy.scores(some, candidates=listed_for_each(some, items["item_id"]))
    found = np.take_along_axis(plain, policy.recommend(visitors, 10)[rows], axis=1)
    np.testing.assert_allclose(found, -np.sort(-plain)[:, :10], atol=1e-4)


@pytest.mark.parametrize("measure", ["scores", "deviations"])
@pytest.mark.parametrize("step", [1, 3])
def test_every_tile_agrees_with_lists_of_candidates(measure, step, monkeypatch):
    visitors, items, policy = shop(200)
    visitors, items = visitors[:25], items[::step]
    plain = getattr(policy, measure)(
        visitors, candidates=listed_for_each(visitors, items["item_id"])
    )
    monkeypatch.setattr(blocks, "PAIRS_PER_BLOCK", 300)
    monkeypatch.setattr(blocks, "SHARING_ROWS", 8)
    found = getattr(policy.with_items(items), measure)(visitors)
    np.testing.assert_allclose(found, plain, atol=1e-4)


@given(st.integers(1, 40), st.integers(1, 200), st.integers(0, 99))
def test_the_best_are_those_of_a_stable_sort(k, n_values, seed):
    scores = np.random.default_rng(seed).integers(n_values, size=(30, 60)).astype(np.float32)
    scores[scores == 0] = -np.inf
    assert (best(scores, k) == np.argsort(-scores, axis=1, kind="stable")[:, :k]).all()


def test_thompson_passes_over_only_the_hopeless():
    random = np.random.default_rng(0)
    mean, deviation = random.normal(size=3000), np.exp(random.normal(-1.2, 0.3, 3000))
    drawn = (mean + deviation * random.standard_normal((5000, 3000), np.float32)).argmax(axis=1)
    chance = thompson(mean[None], deviation[None])[0]
    assert np.mean(chance > 0) < 0.2 and chance[drawn].all() and np.isclose(chance.sum(), 1)
    np.testing.assert_allclose(chance, np.bincount(drawn, minlength=3000) / 5000, atol=0.02)


@pytest.mark.parametrize(
    ("is_terminal", "patience", "is_shown"), [(True, 0, True), (False, 0, False), (True, 99, False)]
)
def test_progress_is_for_long_work_on_a_terminal(is_terminal, patience, is_shown, monkeypatch):
    visitors, _, policy = shop(200)
    monkeypatch.setattr("sys.stderr", screen := io.StringIO())
    monkeypatch.setattr(blocks, "PATIENCE", patience)
    screen.isatty = partial(bool, is_terminal)
    policy.recommend(visitors[:20])
    assert ("0/20" in screen.getvalue()) == is_shown
