"""One path for every kind of log: views, a table, pairs and pages."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special

import dualjax
from dualjax import InputError, Policy, losses, models, recipe, sim

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
KINDS = ["views", "table", "pairs", "pages"]
WORLD = sim.World(6, seed=3)
SHOPS = {"pairs": sim.Shop(100, 3), "pages": sim.Shop(100, 3, n_slots=3)}


def frame(seed, n=1500):
    """Each of three items is liked in its own range of incomes. Each seed has its own towns."""
    random = np.random.default_rng(seed)
    income, item = random.uniform(20_000, 80_000, n), random.integers(3, size=n)
    click = random.random(n) < np.where(item == (income - 20_000) // 20_000, 0.6, 0.1)
    town = random.choice([f"t{j}" for j in range(3 + seed)], n)
    columns = {"income": income, "town": town, "item": item, "click": click}
    return pd.DataFrame(columns | {"propensity": 1 / 3})


@cache
def log_of(kind, seed):
    if kind == "table":
        return dualjax.read_log(frame(seed))
    if kind == "views":
        return sim.simulate(WORLD, "uniform", 400, seed=seed)
    return SHOPS[kind].simulate("uniform", 2500 if kind == "pairs" else 1000, seed=seed)


def lift(kind, policy):
    """Its true value, over that of a random choice."""
    if kind == "table":
        visitors = frame(0)
        best = (visitors.income - 20_000) // 20_000
        return np.where(policy.recommend(visitors)[:, 0] == best, 0.6, 0.1).mean() / (0.8 / 3)
    if kind == "views":
        arms = sim.ab_test(WORLD, {"ours": policy, "any": "uniform"}, 500)
        return arms["ours"].ctr / arms["any"].ctr
    value = SHOPS[kind].ab_test({"ours": policy, "any": "uniform"}, 500, items="old")
    return value["ours"] / value["any"]


@losses.term
def tempered(scores, hparams):
    clicked = scores.clicked
    return -clicked.mean(clicked.log_probability / clicked.propensity ** hparams["power"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_of_ones_own_goes_the_whole_way(kind, tmp_path):
    logs, settings = [log_of(kind, seed) for seed in range(2)], {"l2": 0.3, "max_iterations": 30}
    policy = dualjax.fit(logs[0], tempered, power=0.5, **settings)
    assert lift(kind, policy) > 1.1

    grid = dualjax.fit_grid(logs, tempered, power=[0.5, 1], **settings)
    assert grid.loss[0, 0] == pytest.approx(policy.loss, rel=1e-2)
    assert grid[1, 0].schema == logs[1].schema or kind == "pages"  # whose position is no feature

    def solve(batch, power):
        hparams = {"power": power, "l2": 0.3}
        return dualjax.minimise(tempered, policy.params, batch, hparams, max_iterations=30)

    over_both = jax.jit(jax.vmap(jax.vmap(solve, (None, 0)), (0, None)))
    found = over_both(dualjax.pack(logs, like=policy), np.array([0.5, 1.0]))
    alone = solve(dualjax.pack(logs[0], like=policy), 0.5)
    assert found.loss[0, 0] == pytest.approx(float(alone.loss), rel=1e-2)
    assert alone.loss <= policy.loss + 1e-4  # it goes on from where `fit` stopped
    other = jax.tree.map(lambda leaf: leaf[1, 0], found).params
    assert lift(kind, Policy.from_params(other, logs[1], like=policy)) > 1.1

    recipe.with_posterior(policy, logs[0]).save(tmp_path / "policy")
    loaded = dualjax.load_policy(tmp_path / "policy")
    np.testing.assert_allclose(loaded.scores(logs[0]), policy.scores(logs[0]), atol=1e-5)
    assert 0 < loaded.explore(logs[0], method="thompson", seed=0)[1].min() < 0.9

    # With and without a posterior, and by the likelihood or by the loss itself.
    for later in (policy.update(logs[1]), loaded.update(logs[1], loss=tempered)):
        later.save(tmp_path / "later")
        later = dualjax.load_policy(tmp_path / "later")
        assert lift(kind, later) > 0.97 * lift(kind, policy)
        assert not np.allclose(later.scores(logs[0]), policy.scores(logs[0])[:, :1])
        assert 0 < later.explore(logs[0], method="thompson", seed=0)[1].min() < 0.9
    found, logged = dualjax.evaluate(log_of(kind, 2), later, estimators=()), log_of(kind, 2)
    assert found.estimates["dr"].low <= lift(kind, later) * logged.mean_reward
    assert found.estimates["dr"].high >= logged.mean_reward


class Waves(NamedTuple):
    head: np.ndarray
    bias: np.ndarray

    @classmethod
    def start(cls, n_features, n_items):
        return cls(np.zeros((n_features, n_items), np.float32), np.zeros(n_items, np.float32))

    def embed(self, contexts):
        return jnp.cos(2 * contexts)

    @property
    def penalised(self):
        return (self.head,)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_term_and_a_feature_map_of_ones_own(kind, tmp_path):
    log, usual = log_of(kind, 0), "crosses" if kind in SHOPS else "linear"
    model = models.Additive({"usual": usual, "mine": Waves})
    with_term = dualjax.fit(log, "likelihood", model=model, prior=0.1, max_iterations=30)
    assert np.abs(with_term.params.terms["mine"].head).max() > 1e-3
    folded = recipe.make_folds(log)
    waves = Waves(np.eye(folded.inputs.shape[1], dtype=np.float32), np.float32(0))
    fits = recipe.fit_path(folded, "waves", features=waves, policy_weight=0.3, widths=[0.25, 1])
    for policy in (with_term, recipe.blend(folded, fits)):
        policy.update(log_of(kind, 1)).save(tmp_path / "policy")
        later = dualjax.load_policy(tmp_path / "policy")
        assert lift(kind, later) > 1.05 and np.nanmin(later.deviations(log)) > 0


def choices(n, n_slots):
    """Each of four items is liked where its own number is the highest."""
    random = np.random.default_rng(0)
    x = np.repeat(random.normal(size=(n, 4)), n_slots, axis=0)
    item, best = random.random((n, 4)).argsort(axis=1)[:, :n_slots].ravel(), x.argmax(axis=1)
    events = pd.DataFrame(x).add_prefix("x").assign(item_id=item, propensity=0.25)
    seen = 0.2 ** (np.arange(len(x)) % n_slots)
    events["click"] = random.random(len(x)) < np.where(item == best, 0.5, 0.1) * seen
    slots = {"request_id": np.arange(len(x)) // n_slots, "position": np.arange(len(x)) % n_slots}
    return events.assign(**slots) if n_slots > 1 else events, best


@pytest.mark.parametrize("kind", ["table", "pairs", "pages"])
def test_held_out_requests_weigh_the_policy_term(kind):
    """It must mend a regression that is unduly fond of one item, and leave noise alone."""
    events, best = choices(12_000, 2 if kind == "pages" else 1)
    items = {"items": pd.DataFrame({"item_id": range(4), "price": [1, 5, 2, 3]})}
    log, noise = (
        dualjax.read_log(each, **(items if kind == "pairs" else {}))
        for each in (events, events.assign(click=events.click.to_numpy()[::-1]))
    )
    fond = log.reward + 0.2 * (log.action == 0) * (1 - log.reward) * (
        events.get("position", 0) == 0
    )
    wrong = recipe.regression(replace(log, reward=np.asarray(fond)))
    mended = recipe.with_policy_term(wrong, log)
    before, after = (np.mean(p.recommend(log)[:, 0] == best) for p in (wrong, mended))
    assert after > before + 0.05 and "a weight of 0 a" not in mended.notes[-1]
    assert (
        "a weight of 0 a click"
        in recipe.with_policy_term(recipe.regression(noise), noise).notes[-1]
    )
    if kind != "table":
        assert dualjax.fit(log).notes[-1].startswith("the policy term has a weight")


def test_parameters_are_plain_and_their_inputs_are_never_guessed():
    log = log_of("table", 0)
    policy = dualjax.fit(log, "likelihood", prior=1.0)
    for params in (
        policy.params,
        jax.device_put(policy.params),
        jax.tree.map(np.copy, policy.params),
    ):
        again = Policy.from_params(params, log, like=policy)
        np.testing.assert_array_equal(again.scores(log), policy.scores(log))
        with pytest.raises(InputError, match="say which inputs these parameters read"):
            Policy.from_params(params, log)
    raw = Policy.from_params(policy.params, log, scale="raw")
    expected = np.ones(log.n_features) @ policy.params.weights + policy.params.bias
    np.testing.assert_allclose(raw.scores(np.ones(log.n_features))[0], expected, rtol=1e-5)


def test_a_grid_over_shops_whose_levels_differ():
    logs = [sim.Shop(n_items=100).simulate("uniform", 300, seed=seed) for seed in range(2)]
    assert logs[0].n_features != logs[1].n_features
    grid = dualjax.fit_grid(logs, "auto")
    for log, policy in zip(logs, grid, strict=True):
        np.testing.assert_array_equal(policy.scores(log), dualjax.fit(log).scores(log))
    with pytest.raises(InputError, match="pack them like= a policy"):
        dualjax.pack([log_of("table", 0), log_of("table", 1)])


@pytest.mark.slow
def test_users_and_a_posterior_are_added_to_crosses(tmp_path):
    random = np.random.default_rng(0)
    user, item = random.integers(40, size=4000), random.integers(3, size=4000)
    click = random.random(4000) < np.where(item == user % 3, 0.6, 0.1)
    events = pd.DataFrame({"user_id": user, "age": random.normal(size=4000), "item_id": item})
    items = pd.DataFrame({"item_id": range(3), "price": [1.0, 4, 2]})
    log = dualjax.read_log(events.assign(click=click), items=items)
    crosses = recipe.with_posterior(dualjax.fit(log, "likelihood", prior=0.1), log)
    assert 0.01 < crosses.deviations(events).mean() < 0.3
    recipe.with_users(crosses, log).save(tmp_path / "policy")
    for policy in (
        dualjax.load_policy(tmp_path / "policy"),
        recipe.with_users(dualjax.fit(log), log),
    ):
        later = policy.update(events[:50].assign(age=0.5, click=click[:50]))
        assert np.mean(later.recommend(events)[:, 0] == user % 3) > 0.9


@pytest.mark.parametrize("value", [0.0, 7.0])
@pytest.mark.parametrize("items", [None, pd.DataFrame({"item": [0, 1], "price": [1.0, 2]})])
def test_an_update_learns_a_feature_that_was_constant(value, items, tmp_path):
    def day(seed, n, varies):
        random = np.random.default_rng(seed)
        heat, item = random.normal(size=n), random.integers(2, size=n)
        click = random.random(n) < special.expit(2 * heat * (2 * item - 1) * varies)
        heat = value + 0.01 * heat if varies else value
        columns = {"age": random.normal(size=n), "heat": heat, "item": item, "click": click}
        return pd.DataFrame(columns)

    dualjax.fit(dualjax.read_log(day(0, 400, False), items=items)).save(tmp_path / "policy")
    policy = dualjax.load_policy(tmp_path / "policy")
    policy = policy.update(day(1, 600, True)).update(day(2, 600, True))
    visitors = day(3, 500, True)
    is_hot = visitors.heat > value
    assert np.mean(policy.recommend(visitors)[:, 0] == is_hot) > 0.9
    assert policy.recommend({"age": 0.0, "heat": value + 0.02}) == 1
    assert np.abs(policy.scores({"age": 0.0, "heat": 1e6})).max() < 20


@pytest.mark.parametrize("method", ["cb", "likelihood", "pessimistic_ridge"])
def test_a_few_events_do_not_undo_a_policy_without_a_posterior(method):
    policy = dualjax.fit(frame(0, 6000), method)
    later, visitors = policy.update(frame(1, 12)), frame(0)
    assert np.mean(later.recommend(visitors) == policy.recommend(visitors)) > 0.95


def test_an_option_that_nothing_reads_is_refused():
    with pytest.raises(InputError, match="scale= would have no effect: the model crosses"):
        dualjax.fit(log_of("pairs", 0), "likelihood", scale="raw")


@pytest.mark.parametrize("method, price", [("cb", 1), ("likelihood", 1), ("squared_error", 40)])
@pytest.mark.parametrize("click", [0, 1])
def test_a_short_first_update_does_not_set_the_rewards_kind_or_scale(method, price, click):
    days = [frame(seed).assign(click=lambda day: price * day.click) for seed in range(3)]
    policy = dualjax.fit(days[0], method).update(days[1][:1].assign(click=price * click))
    scores = policy.update(days[1][1:]).update(days[2]).scores(days[0])
    predicted = special.expit(scores) if price == 1 else scores
    assert predicted.mean() == pytest.approx(days[0].click.mean(), rel=0.15)


def test_a_model_without_layers_learns_the_features_in_an_update():
    assert lift("table", dualjax.fit(frame(0), "best_item").update(frame(1))) > 1.5
    with pytest.raises(InputError, match="no loss can train"):
        dualjax.fit(frame(0), "pessimistic_ridge").update(frame(1), loss=losses.cb)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["crosses", "towers"])
def test_a_model_of_pairs_keeps_a_fair_doubt_and_takes_a_reward_model(model):
    policy = dualjax.fit(frame(0), "doubly_robust", model=model, l2=0.1, max_iterations=20)
    updates = policy.update(frame(1)), policy.update(frame(1), loss=losses.doubly_robust)
    shrunk = dualjax.fit(frame(0), "likelihood", model=model, l2=0.1, max_iterations=20)
    for each in (*updates, recipe.with_posterior(shrunk, frame(0)), shrunk.update(frame(1))):
        assert 0.01 < each.deviations(frame(0)).mean() / each.posterior.model.scale < 1


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda p: p.update(frame(1), loss=losses.squared_error), "scores are logits"),
        (lambda p: dualjax.fit(frame(0), "cb", model=models.Additive({})), "one or more terms"),
        (
            lambda p: dualjax.newton(
                losses.likelihood, p.params, dualjax.pack(frame(0)), earlier=p
            ),
            "takes a posterior",
        ),
        (
            lambda p: dualjax.fit(frame(0, 300).assign(click=lambda f: 9 * f.click)).update(
                frame(1).assign(click=lambda f: 9 * f.click), loss=losses.likelihood
            ),
            "takes rewards from 0 to 1",
        ),
    ],
)
def test_what_makes_no_sense_is_refused(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt(recipe.regression(frame(0, 300)))
