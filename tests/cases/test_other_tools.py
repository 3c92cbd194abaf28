"""The logs of Vowpal Wabbit and of Open Bandit Pipeline."""

import json

import numpy as np
import pytest

import dualjax
from dualjax import InputError, read_log
from dualjax.cli import main
from dualjax.data.encoder import Encoder
from dualjax.io import read_contexts

CONTEXT = {"u": {"age": 3}, "_multi": [{"i": {"id": name}} for name in "xyz"]}
RANKED = {"a": [2, 1, 3], "c": CONTEXT, "p": [0.7, 0.2, 0.1]}
LABEL = {"_label_cost": -1, "_label_probability": 0.1, "_label_Action": 3, "_labelIndex": 2}
EVENT = LABEL | RANKED
OUTCOMES = [
    {"_label_cost": -1, "_a": [1, 0], "_p": [0.6, 0.4]},
    {"_label_cost": 0, "_a": 0, "_p": 1},
]
PAGE = {"c": CONTEXT | {"_slots": [{}, {}]}, "_outcomes": OUTCOMES}


def saved(tmp_path, *records):
    lines = (record if type(record) is str else json.dumps(record) for record in records)
    (path := tmp_path / "log").write_text("".join(line + "\n" for line in lines))
    return path


def events(log):
    return [*zip(log.items[log.action], log.reward, log.propensity, strict=True)]


def parsed(flags, text):
    theirs = pytest.importorskip("vowpalwabbit")
    return theirs.Workspace(f"{flags} --quiet --noconstant").parse(text)


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ({"RewardValue": 1.0, "EventId": "e9"}, "2 lines without actions"),
        (EVENT | {"c": {"u": 1, "_multi": []}}, "2 lines without actions"),
        (EVENT | {"c": {"u": 1}}, "2 lines without actions"),
        (EVENT | {"a": [], "p": []}, "2 lines without actions"),
        (EVENT | {"pdrop": 1}, "2 unlabelled examples"),
    ],
)
def test_lines_that_teach_nothing_are_skipped_and_counted(tmp_path, line, note):
    log = read_log(path := saved(tmp_path, line, EVENT, line))
    assert events(log) == [("|i id=z", 1, 0.1)] and f"skipped {note}" in log.notes
    assert main(["inspect", str(path)]) == 0
    assert len(parsed("--cb_adf --dsjson", json.dumps(line))) <= 1  # it sees no decision either


def test_a_request_without_actions_is_not_passed_over(tmp_path):
    encoder = Encoder.of(read_log(saved(tmp_path, EVENT)))
    with pytest.raises(InputError, match=r"line 2: .*no actions"):
        read_contexts(saved(tmp_path, {"c": CONTEXT}, {"c": {"_multi": []}}), encoder)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ({"_labelIndex": 2}, ("|i id=z", 1, 0.1)),
        ({"_label_Action": 1}, ("|i id=x", 1, 0.2)),
        ({}, ("|i id=y", 1, 0.7)),
    ],
)
def test_p_follows_a(tmp_path, label, expected):
    assert events(read_log(saved(tmp_path, {"_label_cost": -1} | label | RANKED))) == [expected]


OBJECT = {"Action": 3, "Cost": -1, "Probability": 0.25}


@pytest.mark.parametrize(
    "record",
    [
        {"_label": OBJECT, "_labelIndex": 2} | RANKED,
        {"_label": {name.lower(): value for name, value in OBJECT.items()}} | RANKED,
        {"_label": "3:-1:0.25"} | RANKED,
        RANKED | {"c": CONTEXT | LABEL | {"_label_probability": 0.25}},
        RANKED | {"c": {"_multi": [{"a": 1}, {"b": 1}, {"i": {"id": "z"}, "_label": OBJECT}]}},
    ],
)
def test_a_label_in_any_of_its_forms(tmp_path, record):
    ((item, reward, propensity),) = events(read_log(saved(tmp_path, record)))
    kind = pytest.importorskip("vowpalwabbit").LabelType.CONTEXTUAL_BANDIT
    lines = parsed("--cb_adf --dsjson", json.dumps(record))
    (cost,) = (c for line in lines for c in line.get_label(kind).costs if c.probability > 0)
    assert (item, -reward, propensity) == (f"|i id={'xyz'[cost.action - 1]}", cost.cost, 0.25)


def test_a_plain_event_among_pages_is_a_page_of_one_slot(tmp_path):
    log = read_log(saved(tmp_path, EVENT, PAGE, RANKED, EVENT))
    assert (log.page.tolist(), log.position.tolist()) == ([0, 1, 1, 2], [0, 0, 1, 0])
    kind = pytest.importorskip("vowpalwabbit").LabelType.CONDITIONAL_CONTEXTUAL_BANDIT
    first = LABEL | {"a": [3, 1, 2], "c": CONTEXT, "p": [0.1, 0.2, 0.7]}
    theirs = parsed("--ccb_explore_adf --dsjson", json.dumps(first))[-1].get_label(kind).outcome
    top = theirs.action_probs[0]
    assert events(log)[0] == (f"|i id={'xyz'[top.action]}", -theirs.cost, pytest.approx(top.score))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (EVENT | {"c": CONTEXT | {"tags": ["a", "b"]}}, "the list 'tags'"),
        (EVENT | {"c": CONTEXT | {"grid": [[1], [2]]}}, "the list 'grid'"),
        (PAGE | {"c": {"_multi": [{"_slot_id": 0, "a": 1}], "_slots": [{}]}}, "--slates"),
        ({"_label_ca": {"cost": 1, "pdf_value": 0.1, "action": 3.5}, "c": {"a": 1}}, "--cats"),
        (PAGE | {"_outcomes": [{"_a": 0, "_p": 1}]}, "lacks '_label_cost'"),
        (RANKED | {"_label_cost": 0, "_labelIndex": 0, "a": [2], "p": [1]}, "no probability"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, record, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_log(saved(tmp_path, record))


def test_an_action_is_one_item_however_it_is_spelt(tmp_path):
    one = {"i": {"id": "x", "size": 1}, "j": {"new": True}, "v": [1, 2]}
    other = {"v": [1.0, 2.0], "j": {"new": True}, "i": {"size": 1.0, "id": "x"}}
    turned = one | {"v": [2, 1]}
    records = [EVENT | {"c": {"_multi": [{"a": 1}, turned, action]}} for action in (one, other)]
    first, second = (read_log(saved(tmp_path, record)).items.tolist() for record in records)
    assert first == second and len(first) == 3 and not any("#" in item for item in first)
    text = "0:1:0.5 |i b a:1.0 |j c\n|hat\n\n0:1:0.5 |j c |i a:1 b\n|cap"
    assert read_log(saved(tmp_path, text)).items.tolist() == ["|cap", "|hat", "|i b a:1.0 |j c"]


@pytest.mark.parametrize(
    "text",
    [
        "1:0:0.33 2 3 |sky sun\n1 2 3:-1:0.33|sky rain",
        "shared |u a\n0:-1:0.5|i a\n|i b",
        "\nshared|u a\n0:-1:0.5 |i a\n|i b",
        "ccb action |i a\nccb slot 0:-1:0.5,1:0.5|s",
    ],
)
def test_a_label_that_touches_the_bar_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"line 2: .*touches the bar.*tag"):
        read_log(saved(tmp_path, text))


def slates(n_rounds=3000, n_items=5, n_slots=3):
    """A uniform logger's. Item j is clicked at the rate j / 10, in any slot."""
    random = np.random.default_rng(0)
    action = random.random((n_rounds, n_items)).argsort()[:, :n_slots].ravel()
    cascade = np.cumprod(1 / (n_items - np.arange(n_slots)))
    return {
        "n_rounds": n_rounds,
        "n_unique_action": n_items,
        "slate_id": np.repeat(np.arange(n_rounds), n_slots),
        "context": random.normal(size=(n_rounds, 2)),
        "action_context": np.eye(n_items),
        "action": action,
        "position": np.tile(np.arange(n_slots), n_rounds),
        "reward": (random.random(len(action)) < action / 10).astype(int),
        "pscore": np.full(len(action), cascade[-1]),
        "pscore_item_position": np.full(len(action), 1 / n_items),
        "pscore_cascade": np.tile(cascade, n_rounds),
    }


KINDS = {"marginal": [1 / 5] * 3, "conditional": [1 / 5, 1 / 4, 1 / 3], "list": [1 / 60] * 3}


@pytest.mark.parametrize("is_repeated", [False, True])
@pytest.mark.parametrize("kind", [None, *KINDS])
def test_a_slate_dict_is_pages(kind, is_repeated):
    feedback = slates(10)
    contexts = feedback["context"].repeat(3, axis=0)
    log = read_log(
        feedback | {"context": contexts} if is_repeated else feedback, propensity_kind=kind
    )
    kind = kind or "conditional"
    assert log.declared.propensity_kind == kind
    np.testing.assert_allclose(log.propensity, KINDS[kind] * 10)
    np.testing.assert_array_equal(log.contexts[:, :2], np.float32(contexts))
    assert (log.page.tolist(), log.n_items) == (feedback["slate_id"].tolist(), 5)
    served = read_contexts(feedback, Encoder.of(log)).matrix
    np.testing.assert_array_equal(served[:, :2], np.float32(feedback["context"]))


def test_a_slate_dict_that_lacks_some_propensities():
    feedback = slates(10) | {"pscore_item_position": None}
    with pytest.raises(InputError, match="marginal propensities need 'pscore_item_position'"):
        read_log(feedback, propensity_kind="marginal")
    assert read_log(feedback | {"pscore_cascade": None}).declared.propensity_kind == "list"
    repeats = read_log(slates(10) | {"action": np.zeros(30)})
    assert repeats.page is None and (repeats.propensity == 0.2).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, *KINDS])
def test_a_slate_dict_gives_the_true_value(kind):
    log = read_log(slates(20_000), propensity_kind=kind)
    best = dualjax.Policy.from_params(
        dualjax.models.Linear(np.zeros((5, 5)), np.arange(5.0)), log, scale="raw"
    )
    found = dualjax.evaluate(log, best, estimators=["ips"]).estimates["ips"]
    assert found.value == pytest.approx((0.4 + 0.3 + 0.2) / 3, rel=0.2)


def test_options_reach_the_action_context():
    feedback = {"context": np.eye(2), "action": [0, 1], "reward": [1, 0]}
    feedback["action_context"] = [[2, 0.5], [0, 1.5], [2, 2.5]]
    log = read_log(feedback, categorical=["z0", "x1"])
    schema = log.catalogue.items.schema
    assert (schema.numeric, schema.categorical) == (("z1",), {"z0": ("0", "2")})
    assert read_log(feedback, ignore=["z0"]).catalogue.items.schema.numeric == ("z1",)
    assert read_log(feedback, features=["x0"]).catalogue.items.schema.numeric == ("z0", "z1")
    with pytest.raises(InputError, match="categorical= names 'z2'"):
        read_log(feedback, categorical=["z2"])
