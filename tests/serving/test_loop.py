"""Updating, exploring, and serving one request."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special, stats

import dualjax
from dualjax import DualjaxWarning, InputError, sim
from dualjax.cli import main
from dualjax.serving.exploration import EXPLORATIONS, thompson

pytestmark = pytest.mark.filterwarnings("ignore:.*training never saw")
SLOPES = np.random.default_rng(0).normal(0, 0.6, (3, 7))
SHOP = sim.Shop(n_items=100, seed=3)


def truth(frame, shift=0):
    """[rows, items]. Tablets love item 2, and item 6 pleases everyone."""
    logit = frame[["a", "b", "c"]].to_numpy() @ np.roll(SLOPES, shift, axis=1) - 1.5
    logit[:, 2] += 4 * (frame.device == "tablet")
    return special.expit(logit + 2.5 * (np.arange(7) == 6))


def day(seed, n=450, n_items=6, devices=("phone", "desktop"), shift=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(n, 3)).round(4), columns=["a", "b", "c"])
    frame["device"], item = random.choice(devices, n), random.integers(n_items, size=n)
    click = random.random(n) < truth(frame, shift)[np.arange(n), item]
    return frame.assign(item=item, click=1 * click, propensity=1 / n_items)


def value(policy, shift=0):
    visitors = day(99, 3000)
    return truth(visitors, shift)[np.arange(3000), policy.recommend(visitors)[:, 0]].mean()


@pytest.fixture(scope="module")
def monday():
    return dualjax.fit(day(0))


@pytest.fixture(scope="module")
def in_shop():
    return dualjax.fit(SHOP.simulate("retrieval", 4000))


def test_six_updates_match_one_fit_and_the_file_keeps_its_size(monday, tmp_path):
    policy, before, sizes = monday, monday.scores(day(9)), []
    for seed in range(1, 7):
        policy.update(day(seed)).save(tmp_path / "policy")
        policy = dualjax.load_policy(tmp_path / "policy")
        sizes.append((tmp_path / "policy").stat().st_size)
    whole = dualjax.recipe.regression(dualjax.read_log(pd.concat(map(day, range(7)))))
    assert value(policy) > max(0.98 * value(whole), value(monday))
    assert max(sizes) < 1.001 * min(sizes)
    assert policy.deviations(day(9)).mean() < 0.6 * monday.deviations(day(9)).mean()
    np.testing.assert_array_equal(monday.scores(day(9)), before)
    assert "trained on this log" in dualjax.audit(day(3), policy).findings[0].evidence


def test_events_are_not_counted_twice(monday):
    tuesday = monday.update(day(1))
    with pytest.warns(DualjaxWarning, match="450 of the log's 450 events were learnt from"):
        assert tuesday.update(day(0).sample(frac=1, random_state=0)) is tuesday
    with pytest.warns(DualjaxWarning, match="200 of the log's 650 events"):
        overlapping = tuesday.update(pd.concat([day(1)[-200:], day(2)]))
    np.testing.assert_allclose(
        overlapping.scores(day(9)), tuesday.update(day(2)).scores(day(9)), atol=1e-4
    )


def test_a_long_history_is_thinned_but_its_logs_are_still_known(monday):
    policy = monday
    for seed in range(1, 25):
        policy = policy.update(day(seed))
    assert (
        len(policy.training_hashes.hashes) + len(policy.training_hashes.earlier)
        <= 4096
        < policy.training_hashes.n_earlier
    )
    for part in (day(1), day(24)[:300]):
        assert dualjax.audit(part, policy).findings[0].check == "overlap"
    assert not dualjax.audit(day(50), policy).findings


def test_new_items_and_categories(monday, tmp_path):
    monday.update(day(1, 3000, 7, ("phone", "tablet"))).update(day(2, devices=["tv"])).save(
        tmp_path / "p"
    )
    policy, plain = dualjax.load_policy(tmp_path / "p"), {"a": 0, "b": 0, "c": 0}
    shown = policy.recommend(
        pd.DataFrame([plain | {"device": d} for d in ("phone", "tablet", "tv")])
    )
    assert shown[:, 0].tolist() == [6, 2, 6] and policy.recommend(plain | {"device": "tablet"}) == 2


def test_new_users():
    def visits(first):
        random = np.random.default_rng(first)
        user, item = np.repeat(np.arange(first, first + 40), 60), random.integers(4, size=2400)
        click = random.random(2400) < np.where(item == user % 4, 0.8, 0.1)
        return pd.DataFrame({"user_id": user, "item": item, "click": click})

    policy = dualjax.fit(visits(0)).update(visits(100))
    users = np.r_[0:40, 100:140]
    assert np.mean(policy.recommend(pd.DataFrame({"user_id": users}))[:, 0] == users % 4) > 0.9


@pytest.mark.parametrize("method, price", [("likelihood", 1), ("squared_error", 40)])
def test_updates_find_the_few_words_that_matter(method, price):
    def texts(seed, n):
        """Item a is liked where word a stands, and a thousand other words mean nothing."""
        random = np.random.default_rng(seed)
        words, item = random.random((n, 1008)) < 0.03, random.integers(8, size=n)
        click = random.random(n) < np.where(words[np.arange(n), item], 0.6, 0.1)
        return dualjax.Log.from_arrays(sparse.csr_array(1.0 * words), item, price * click)

    first = texts(0, 200)
    policy = dualjax.recipe.with_posterior(dualjax.fit(first, method, prior=0.01), first, rank=8)
    for seed in range(1, 5):
        policy = policy.update(texts(seed, 2000))
    words = texts(9, 3000).contexts
    liked = words.toarray()[:, :8] > 0
    is_hit = liked[np.arange(len(liked)), policy.recommend(words)[:, 0]]
    assert is_hit[liked.any(axis=1)].mean() > 0.9


def test_forgetting_follows_a_change(monday):
    policies = dict.fromkeys((0, 0.7), monday.update(day(1, 3000)))
    for seed in (2, 3):
        policies = {f: p.update(day(seed, 900, shift=1), forget=f) for f, p in policies.items()}
    assert value(policies[0.7], shift=1) > 1.1 * value(policies[0], shift=1)


def test_a_policy_of_pairs_learns_its_new_items(in_shop, tmp_path):
    events, items, candidates = sim.Shop(100, 3, new_share=0).tables("uniform", 12_000, seed=1)
    in_shop.update(events, items=items, candidates=candidates).save(tmp_path / "policy")
    policy = dualjax.load_policy(tmp_path / "policy")
    found = SHOP.ab_test({"old": in_shop, "new": policy}, 2000)
    assert policy.n_items == len(policy.encoder.ids) == 100 and found["new"] > 1.03 * found["old"]


def test_what_cannot_be_updated_says_what_to_do(monday):
    with pytest.raises(InputError, match="none of the policy's items"):
        dualjax.fit(day(0), "best_item").update(day(1).assign(item="z"))
    with pytest.raises(InputError, match="rewards of 0 to 1"):
        monday.update(day(1).assign(click=5))
    with pytest.raises(InputError, match="forget must be"):
        monday.update(day(1), forget=2)


@pytest.mark.parametrize("seed", range(3))
def test_thompsons_probabilities_are_those_of_draws(seed):
    random = np.random.default_rng(seed)
    mean, deviation = random.normal(0, 0.3, 8), np.exp(random.normal(-1.5, 1, 8))
    drawn = random.normal(mean, deviation, (200_000, 8)).argmax(axis=1)
    expected = np.bincount(drawn, minlength=8) / len(drawn)
    np.testing.assert_allclose(thompson(mean[None], deviation[None])[0], expected, atol=0.006)


def assert_frequencies_agree(items, propensity):
    shown = pd.Series(propensity).groupby(items).agg(["size", "min", "max"])
    assert np.allclose(shown["min"], shown["max"], rtol=1e-3) and shown["max"].sum() < 1 + 1e-4
    tails = stats.binom.cdf(shown["size"], len(items), shown["max"].clip(upper=1 - 1e-12))
    assert (tails > 1e-5).all() and stats.binom.sf(
        shown["size"] - 1, len(items), shown["max"]
    ).min() > 1e-5


@pytest.mark.parametrize("method", EXPLORATIONS)
def test_items_come_as_often_as_their_propensities_say(method, monday):
    visitors = day(5)[:1].loc[np.zeros(40_000, int)]
    how = {"method": method, "temperature": 3, "epsilon": 0.05, "seed": 0}
    items, propensity = monday.explore(visitors, 2, allowed=np.arange(6) != 1, **how)
    assert 1 not in items and (items[:, 0] != items[:, 1]).all()
    assert_frequencies_agree(items[:, 0], propensity[:, 0])
    rows = (items[:, 0] == np.bincount(items[:, 0]).argmax()) | (method == "epsilon")
    assert_frequencies_agree(items[rows, 1], propensity[rows, 1])


@pytest.mark.parametrize("method", EXPLORATIONS)
def test_ips_on_an_explored_log_is_unbiased(method, monday):
    visitors = day(6, 20_000)
    items, propensity = monday.explore(visitors, method=method, epsilon=0.1, seed=1)
    terms = truth(visitors)[np.arange(20_000), items[:, 0]] / 6 / propensity[:, 0]
    assert abs(terms.mean() - truth(visitors)[:, :6].mean()) < 3.5 * stats.sem(terms)


def test_thompson_among_candidates(in_shop):
    visitor = SHOP.tables("top", 1).log.drop(columns="request_id").loc[np.zeros(10_000, int)]
    candidates = pd.DataFrame({"item_id": [3, 50, 7, 21], "retrieval_score": 0.0})
    items, propensity = in_shop.explore(
        visitor, method="thompson", temperature=9, seed=0, candidates=candidates
    )
    assert set(items[:, 0]) == {3, 50, 7, 21}
    assert_frequencies_agree(items[:, 0], propensity[:, 0])


def test_one_request_is_served_as_in_a_batch(monday, in_shop, compilations):
    visitors = day(7, 50).assign(a=lambda frame: frame.a.where(frame.b < 1))
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda v: monday.recommend(v, k=3)[0], visitors.to_dict("records")))
    np.testing.assert_array_equal(alone, monday.recommend(visitors, k=3))
    requests, _, candidates = SHOP.tables("top", 20)
    expected = in_shop.scores(requests, candidates=candidates)
    for j, request in enumerate(requests.to_dict("records")):
        offered = candidates[candidates.request_id == j]
        for form in (offered.to_dict("records"), offered.to_dict("list"), offered):
            np.testing.assert_allclose(
                in_shop.scores(request, candidates=form)[0], expected[j], atol=1e-4
            )
    assert not compilations


def test_an_unusual_request_gets_what_a_batch_would(monday):
    request = {"a": 1.0, "b": 2.0, "c": None, "device": "phone"}
    spelt = {"A": "1", "b": 2, "c": None, "Device": "phone"}
    np.testing.assert_allclose(monday.scores(spelt), monday.scores(request), rtol=1e-6)
    assert set(monday.recommend(request, 2, candidates=[4, 1])[0]) == {1, 4}
    assert monday.recommend(request | {"allowed": "3"}) == 3
    with pytest.warns(DualjaxWarning, match="device = fridge"):
        monday.recommend(request | {"device": "fridge"})
    with pytest.raises(InputError, match="needs the column b"):
        monday.recommend({"a": 1, "c": 1, "device": "phone"})


@pytest.mark.parametrize("k", [1, 2])
def test_what_the_command_writes_becomes_a_log(k, monday, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monday.save("policy")
    day(8).iloc[:, :4].to_csv("visitors.csv", index=False)
    assert main(["recommend", "policy", "visitors.csv", "--method", "thompson", "--k", str(k)]) == 0
    shown = pd.read_csv(io.StringIO(capsys.readouterr().out))
    shown.assign(click=np.random.default_rng(0).integers(2, size=len(shown))).to_csv(
        "log.csv", index=False
    )
    log = dualjax.read_log("log.csv")
    assert log.schema.numeric == ("a", "b", "c") and log.n_users == 450
    assert log.declared.propensity_kind == ("conditional" if k > 1 else "marginal")
    assert main(["update", "policy", "log.csv", "--out", "policy", "--forget", "0.1"]) == 0
    assert dualjax.load_policy("policy").notes[-1].startswith("updates: 1")
