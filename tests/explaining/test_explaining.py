"""Terms add up to what a policy serves, and equal those of models that can be worked by hand."""

import importlib
import json
import re
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import dualjax
from dualjax import InputError, Policy, models, sim
from dualjax.data.encoder import learn_pair_encoder

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
INTERNAL = re.compile(r"curves of|gaps in|matching|as a category|of the request|meaning|\[|: ")


def check(policy, requests, names=None, **sides):
    """Returns the names of the columns that it spoke of."""
    scores = policy.scores(requests, **sides).astype(float)
    found = dualjax.explain(policy, requests, 2, rows=[1, 0], **sides).to_frame()
    served = policy.recommend(requests, 2, **sides)
    assert found.groupby(["row", "rank"]).ngroups == 4
    for (row, rank), terms in found.groupby(["row", "rank"]):
        offered = np.sort(scores[row, np.isfinite(scores[row])])[::-1]
        near = {"abs": 1e-5 * (1 + abs(offered).max())}
        assert terms.contribution.sum() == pytest.approx(offered[rank - 1], **near)
        assert terms.contribution.sum() == pytest.approx(terms.score.iloc[0], **near)
        assert terms["item"].iloc[0] == served[row, rank - 1]
        lead = terms.contribution[terms.affects == "choice"].sum()
        assert lead == pytest.approx(offered[rank - 1] - offered.mean(), abs=0.05 * offered.std())
    overall = dualjax.importance(policy, requests, **sides).to_frame()
    said = {n for f in (found, overall) for n in (*f.visitor_column, *f.item_column)} - {""}
    assert not any(map(INTERNAL.search, said)) and said <= set(names or said)
    return said


@pytest.fixture(autouse=True)
def small_samples(monkeypatch, request):
    if "variance" not in request.node.name:
        monkeypatch.setattr("dualjax.explaining.importance.BATCHES", (64,))


def stored(data, version, name):
    file = "policies.json" if version == "v1" else "expected.json"
    expected = json.loads((data / version / file).read_text())[name]
    requests = expected.get("requests", expected.get("contexts"))
    requests = pd.DataFrame(requests) if isinstance(requests, dict) else np.array(requests)
    return dualjax.load_policy(data / version / f"{name}.policy"), requests


STORED = {
    "v1": "linear low_rank mlp lower_bound table",
    "v3": "users views revenue positions priced twice crosses laplace",
    "v4": "blend hinges loss pages",
}


@pytest.mark.parametrize(("version", "name"), [(v, n) for v in STORED for n in STORED[v].split()])
def test_stored_policies(data, version, name):
    assert check(*stored(data, version, name))


def test_stored_policies_of_pairs_and_of_a_users_model(data, monkeypatch):
    expected = json.loads((data / "v3" / "policies.json").read_text())
    visitors, candidates = (pd.DataFrame(expected[name]) for name in ("visitors", "candidates"))
    check(
        dualjax.load_policy(data / "v3" / "pages.policy"), visitors[["age"]], candidates=candidates
    )
    check(dualjax.load_policy(data / "v3" / "updated.policy"), visitors)
    monkeypatch.syspath_prepend(data / "v3")
    importlib.import_module("sample_code")
    check(dualjax.load_policy(data / "v3" / "own.policy"), np.eye(10)[:2])


def by_hand(columns, weights, bias):
    frame = pd.DataFrame(columns).assign(click=1)
    log = dualjax.read_log(frame.assign(item=np.resize(["a", "b", "c"], len(frame))))
    model = models.Linear(np.array(weights, float), np.array(bias, float))
    return Policy.from_params(model, log, scale="raw")


def test_a_linear_models_terms_are_its_weights_less_their_means():
    columns = {"age": [1.0, 2, 3], "town": ["x", "y", "y"]}
    policy = by_hand(columns, [[3, 0, 0], [0, 0, 9], [1, 2, 6]], [4, 1, -2])
    found = dualjax.explain(policy, {"age": 2, "town": "y"}).to_frame()
    assert found.drop(columns=["row", "rank", "item", "score"]).round(5).values.tolist() == [
        ["age × item", "choice", "age", "2", "item", "a", 4],
        ["item", "choice", "", "", "item", "a", 3],
        ["town × item", "choice", "town", "y", "item", "a", -2],
        ["town", "level", "town", "y", "", "", 3],
        ["age", "level", "age", "2", "", "", 2],
        ["baseline", "baseline", "", "", "", "", 1],
    ]
    other = dualjax.explain(policy, {"age": 2, "town": "y"}, item="b", candidates=["b", "c"])
    [found] = json.loads(json.dumps(other.to_dict(), allow_nan=False))["explained"]
    assert (found["rank"], found["item"], found["score"]) == (2, "b", 3)
    assert "town (y) × item (b)" in str(other) and "-0.5 from the average" in str(other)


def test_under_rules_the_served_items_are_explained():
    plain = by_hand({"age": [1.0, 2, 3]}, [[3, 2, 1]], [0, 0, 0])
    policy = plain.with_rules(
        {"seen": {"exclude_ids_in": "seen"}, "ad": {"boost": ["c"], "by": 1.5}}
    )
    requests = pd.DataFrame({"age": [1, 2, 2], "seen": [["a"], [], ["a", "b"]]})
    found = dualjax.explain(policy, requests, rows=[1, 0]).to_frame()
    sums = found.groupby(["row", "item"]).contribution.sum().to_dict()
    assert sums == pytest.approx({(0, "c"): 1, (1, "a"): 6})
    assert dualjax.explain(policy, {"age": 2, "seen": ["a"]}).to_frame()["item"][0] == "b"


def test_sizes_are_those_of_an_analysis_of_variance():
    random = np.random.default_rng(0)
    visitors = pd.DataFrame({"age": random.normal(2, 1, 300), "idle": random.normal(size=300)})
    visitors["mood"] = random.normal(size=300)
    policy = by_hand(visitors, [[1, 0, -1], [0, 0, 0], [2, 2, 2]], [0, 3, 0])
    scores = policy.scores(visitors)
    both = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    expected = {
        "item": scores.mean(0).std(),
        "age × item": both.std(),
        "mood": scores.mean(1).std(),
    }
    found = dualjax.importance(policy, visitors).to_frame().set_index("term")
    assert found["size"][found["size"] > 0.1].to_dict() == pytest.approx(expected, rel=0.05)
    assert found.affects[[*expected]].tolist() == ["choice", "choice", "level"]
    assert not found.visitor_column.eq("idle").any()


class Product(NamedTuple):
    head: np.ndarray
    bias: np.ndarray

    def embed(self, contexts):
        return contexts.prod(axis=1, keepdims=True)


def test_what_columns_do_together_is_shared_evenly():
    log = dualjax.Log.from_arrays(np.eye(3), [0, 1, 1], [1, 0, 0])
    policy = Policy.from_params(Product(np.array([[1.0, -1]]), np.zeros(2)), log, scale="raw")
    found = dualjax.explain(policy, [1, 2, 3]).to_frame()
    assert found.contribution.tolist() == pytest.approx([2, 2, 2, 0])


def test_a_request_is_explained_alike_alone_and_among_others(data):
    policy, requests = stored(data, "v4", "blend")
    among = dualjax.explain(policy, requests).to_frame().query("row == 2")
    alone = dualjax.explain(policy, requests.iloc[2].to_dict()).to_frame()
    assert alone.term.tolist() == among.term.tolist() and "u23" in set(alone.visitor_value)
    np.testing.assert_allclose(alone.contribution, among.contribution, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": [6]}, "rows= must be .* 0 to 5, not 6"),
        ({"rows": []}, "not 0"),
        ({"k": 0}, "k must be"),
        ({"k": 5000}, "choose requests with rows="),
        ({"item": "absent"}, "row 0: the item 'absent' is not among its candidates"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(InputError, match=message):
        dualjax.explain(*stored(data, "v4", "blend"), **options)


def test_one_request_says_nothing_of_what_matters_overall(data):
    policy, requests = stored(data, "v4", "blend")
    with pytest.raises(InputError, match="for one, use explain"):
        dualjax.importance(policy, requests[:1])


def test_names_stay_text_in_a_plot(tmp_path):
    names = [r"$\oops{$ <b>&", "年齢\x07", "w" * 3000]
    visitors = pd.DataFrame(np.eye(3), columns=names)
    found = dualjax.importance(by_hand(visitors, np.eye(3), [0, 0, 0]), visitors)
    found.plot(tmp_path / "a.svg")
    texts = [node.text for node in ElementTree.parse(tmp_path / "a.svg").iter() if node.text]
    assert {f"{names[0]} × item", "年齢  × item"} <= set(texts)
    assert any(re.fullmatch("w{30,40}…w+ × item", text) for text in texts)
    assert "<b>&" not in found._repr_html_()
    with pytest.raises(InputError, match=r"a\.doc: .* \.png"):
        found.plot(tmp_path / "a.doc")


def news(n=1500):
    """Readers click on the topic that their query names, and on fresh stories."""
    random, topics = np.random.default_rng(0), np.array(["golf", "jazz", "tax", "rain"])
    start, topic = pd.Timestamp("2024-03-01"), topics[np.arange(24) % 4]
    items = pd.DataFrame({"story": [f"s{j}" for j in range(24)], "topic": topic})
    items["title"] = [f"all about {word} and more" for word in topic]
    items["published"] = start - pd.to_timedelta(age := random.uniform(0, 30, 24), "D")
    wish, shown = random.choice(topics, n), random.integers(24, size=n)
    log = pd.DataFrame({"story": items.story[shown].values, "user_id": np.arange(n) % 100})
    log["timestamp"] = start + pd.to_timedelta(np.arange(n) * 5, "min")
    log["query"] = [f"what is new in {word} today" for word in wish]
    log["tags"] = [[*random.choice([*"abcde"], random.integers(1, 4), False)] for _ in wish]
    log["seen"] = [[*random.choice(items.story, random.integers(4), False)] for _ in wish]
    log["joined"] = start - pd.to_timedelta(random.integers(900, size=n), "D")
    log["click"] = random.random(n) < 0.05 + 0.5 * (wish == topic[shown]) + 0.3 * (age[shown] < 9)
    return log, items


@pytest.mark.slow
def test_words_sets_histories_and_dates_go_by_their_own_columns():
    events, items = news()
    log = dualjax.read_log(events, items=items, action="story", text=["query", "title"])
    policy, names = dualjax.fit(log), [*events, *items]
    assert {"query", "published"} <= check(policy, events[:50], names)
    check(policy, log.select(slice(99)), names)
    first = (
        dualjax.explain(policy, events[:1]).to_frame().query("visitor_column == 'query'").iloc[0]
    )
    assert events["query"][0].split()[-2] in first.visitor_value.split()


def test_towers_with_new_items_and_candidates():
    shop = sim.Shop(100)
    encoder = learn_pair_encoder(shop.simulate("uniform", 300))
    towers = models.Towers.start(*encoder.widths[:2], n_pair_features=encoder.widths[2])
    policy = Policy(encoder, towers._replace(pair=towers.pair + 0.1))
    visitors, items, candidates = shop.tables("top", 4, new=True)
    names = [*visitors, *items, *candidates]
    said = check(policy, visitors, names, items=items, candidates=candidates)
    assert {"age", "style", "item_id", "retrieval_score"} <= said


def test_a_product_of_stages_is_sized_in_logarithms():
    columns = {"mood": np.linspace(-1, 1, 30)}
    policy = by_hand(columns, [[1, 1, 1]], [0, 1, 2])
    staged = Policy(policy.encoder, models.funnel.Funnel((policy.params,), 0, 5.0, False))
    assert check(staged, pd.DataFrame(columns)) == {"mood", "item"}
    found = dualjax.importance(staged, pd.DataFrame(columns))
    assert found.to_frame().term.tolist() == ["item", "mood"] and "logarithm" in found.unit
