"""The page says what the result says, keeps text as text, and names no visitor."""

import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import dualjax
from dualjax import InputError, Policy, models
from dualjax.data.encoder import Encoder

pytestmark = pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
ODD = '<script>"$_$"&amp;</script> 国 بلد'
TAGS = "html head meta title style body h1 h2 h3 p b div i bdi small figure details summary ul li"
TAGS += " table thead tbody tr th td"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.words = path.read_text("utf-8"), [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        assert tag in TAGS.split() and not {"src", "href"} & {*dict(attrs)}
        self.tags.append(dict(attrs))

    def handle_data(self, data):
        self.words.append(data)


@pytest.fixture(scope="module")
def log():
    random, n = np.random.default_rng(0), 900
    item, town = random.integers(3, size=(2, n))
    user = np.arange(n) % 30
    frame = {
        "user_id": np.where(user == 1, "ANN.0@X.ORG", [f"ann.{u}@x.org" for u in user]),
        "session_id": [f"mayor{u}" for u in user],
        "income": 10_007 + 1000 * user,
        ODD: np.take([ODD, "\u202eb", "c" * 5000], town),
        "job": np.where(user == 2, "mayor", np.where(user == 3, "Mayor", "other")),
        "item": item,
        "click": random.random(n) < np.where(item == town, 0.7, 0.1),
    }
    return dualjax.read_log(pd.DataFrame(frame).assign(propensity=1 / 3), categorical=[ODD])


@pytest.fixture(scope="module")
def policy(log):
    levels = [level for _, level in log.schema.columns]
    weights = np.array([[(v or "")[:1] == first for first in "<\u202ec"] for v in levels], float)
    return Policy(Encoder.of(log), models.Linear(weights, 0.0))


@pytest.fixture
def report(log, policy, tmp_path, monkeypatch):
    monkeypatch.setattr("dualjax.explaining.importance.BATCHES", (64,))

    def report(result, judged=policy):
        dualjax.write_report(result, tmp_path / "r.html", log, judged, name=ODD)
        return Page(tmp_path / "r.html")

    return report


def test_text_stays_text_and_nothing_is_fetched(log, policy, report):
    page = report(dualjax.evaluate(log, policy, by=ODD, estimators=()))
    assert {"Better", f"Judged on {ODD}.", f"{ODD} = {ODD}", f"{ODD} × item"} <= set(page.words)
    assert not re.search(r"url\(|@import|//|\u202e|c{201}", page.source)
    assert "may be biased or rest on more assumptions; the intervals allow for bias." in page.source


def test_an_interval_is_drawn_where_it_lies(log, policy, report):
    result = dualjax.evaluate(log, policy, estimators=())
    marks = [tag["style"] for tag in report(result).tags if "style" in tag][:3]
    drawn = [float(number) / 100 for number in re.findall(r"([\d.]+)%", " ".join(marks))]
    value, low, high = result.differences["dr"]
    assert drawn == pytest.approx([0, value / high, low / high, 1 - low / high], abs=1e-3)


@pytest.mark.parametrize(
    ("by", "shown"),
    [
        ("job", "job = other"),
        ("income", "income = up to"),
        ("session_id", "session_id no. 1 (not named)"),
    ],
)
def test_no_visitor_is_named(log, policy, report, by, shown):
    assert "ann.0" in " ".join(log.notes)
    page = report(dualjax.evaluate(log, policy, by=by, estimators=())).source
    assert shown in page and not re.search("(?i)x.org|mayor|10007|39007", page)


def test_a_comparison(log, policy, report):
    policies = {"old": "uniform", ODD: policy}
    result = dualjax.compare(log, policies, periods=2, sequential=True, estimators=())
    words = report(result, policies).words
    assert f"{ODD} against old: better" in words
    counts = map(words.count, ["By period", "As the log grew", "What matters to the policy"])
    assert [*counts] == [2, 2, 1] and "What matters to the policy" not in report(result, None).words
    with pytest.raises(InputError, match="as compare got them: old"):
        report(result, policy)
    with pytest.raises(InputError, match="not of a Policy"):
        report(policy)


def test_the_audits_findings_are_shown(tmp_path):
    halved = pd.DataFrame({"item": [0, 1] * 100, "click": [1, 0] * 100, "propensity": 0.25})
    dualjax.write_report(dualjax.evaluate(halved, "uniform"), tmp_path / "r.html", halved)
    words = Page(tmp_path / "r.html").words
    assert {"Cannot tell", "Propensities (this rules out a verdict)"} <= set(words)


def test_a_token_that_is_someones_name_is_not_named(tmp_path):
    who = ["ann@x.org", "sunny", "rainy"]
    lines = (f"{1 + j % 2}:{-(j % 5 == 0)}:0.5 | {who[j % 3]}\n" for j in range(90))
    (tmp_path / "log.vw").write_text("".join(lines))
    log = dualjax.read_log(tmp_path / "log.vw")
    policy = Policy(Encoder.of(log), models.Linear(np.array([[1.0, -1], [2, 0], [0, 3]]), 0.0))
    dualjax.write_report(dualjax.evaluate(log, policy), tmp_path / "r.html", log, policy)
    page = Page(tmp_path / "r.html")
    assert {"sunny × item", "(not named) × item"} <= set(page.words) and "ann@" not in page.source


def test_a_gain_in_clicks_that_costs_purchases_shows(tmp_path):
    item, luck = np.arange(2000) % 2, np.random.default_rng(0).random((2, 2000))
    frame = pd.DataFrame({"item": item, "propensity": 0.5, "click": luck[0] < 0.2 + 0.6 * item})
    frame["bought"] = luck[1] < 0.3 - 0.2 * item
    log = dualjax.read_log(frame, reward={"click": 1, "bought": 1})
    result = dualjax.compare(log, [[0.5, 0.5], [0.1, 0.9]], estimators=())
    dualjax.write_report(result, tmp_path / "r.html", log)
    words, lift = Page(tmp_path / "r.html").words, result.outcomes[1].lift
    assert words.count("By outcome") == 3 and words.count("An outcome loses") == 2
    assert "b against a: bought" in words and f"{lift.value:+.0%} (" in " ".join(words)
