"""One rule for ids and levels, wherever two tables, or a table and a policy, meet."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualjax
from dualjax import InputError, read_log
from dualjax.cli import main
from dualjax.data.names import lookup, plain, plain_name

pytestmark = pytest.mark.filterwarnings("error::dualjax.DualjaxWarning")
SKUS, CITIES = ["0040017", "0040018", "Red Hat"], ["New York", "007", "Paris"]
WIDE = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
SPELLINGS = {
    "zeros": lambda name: name.lstrip("0"),
    "case": str.upper,
    "float": lambda name: str(float(name)) if name.isdigit() else name,
    "spaces": lambda name: f" {name}\t",
    "width": lambda name: name.translate(WIDE),
    "no-break space": lambda name: name.replace(" ", "\u00a0") + "\u00a0",
}
every_spelling = pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)


def shop(seed, n=600):
    """Each city clicks on its own item."""
    random = np.random.default_rng(seed)
    item, city = random.integers(3, size=(2, n))
    click = random.random(n) < np.where(item == city, 0.8, 0.05)
    names = {"item": np.array(SKUS)[item], "city": np.array(CITIES)[city]}
    return pd.DataFrame(names | {"click": 1 * click, "propensity": 1 / 3})


def respelt(frame, spell):
    return frame.assign(**{c: frame[c].map(spell) for c in ("item", "city") if c in frame})


@pytest.fixture(scope="module")
def policy():
    return dualjax.fit(shop(0), "pessimistic_ridge", ridge=1.0, pessimism=0.0)


@every_spelling
def test_visitors_and_candidates_are_served_alike(policy, spell):
    visitors = pd.DataFrame({"city": [*map(spell, CITIES), *CITIES]})
    assert policy.recommend(visitors)[:, 0].tolist() == SKUS * 2
    assert [policy.recommend({"city": spell(city)})[0, 0] for city in CITIES] == SKUS
    for side in ("items", "candidates"):
        served = policy.recommend({"city": "007"}, k=2, **{side: [*map(spell, SKUS[1:])]})
        assert served.tolist() == [SKUS[1:]]


@every_spelling
def test_a_log_is_judged_alike(policy, spell):
    day = shop(1)
    gains = day.click * (day["item"].map(SKUS.index) == day.city.map(CITIES.index)) * 3
    result = dualjax.evaluate(respelt(day, spell), policy, estimators=())
    assert result.estimates["ips"].value == pytest.approx(gains.mean())
    table = pd.DataFrame(np.eye(3)[day.city.map(CITIES.index)], columns=[*map(spell, SKUS)])
    result = dualjax.evaluate(day, table, estimators=(), groups=dict.fromkeys(table.columns, "a"))
    assert result.estimates["ips"].value == pytest.approx(gains.mean())


@pytest.mark.slow
def test_an_update_keeps_the_catalogue():
    def spell(name):
        return SPELLINGS["float"](name).upper()

    old = dualjax.fit(shop(0))
    new, clean = old.update(respelt(shop(1), spell)), old.update(shop(1))
    assert new.items.tolist() == SKUS and new.schema == clean.schema
    np.testing.assert_allclose(new.scores(shop(2)), clean.scores(shop(2)), atol=1e-4)


@pytest.mark.slow
def test_an_update_keeps_items_users_and_dated_features():
    def day(seed, spell):
        frame = respelt(shop(seed), spell).assign(time=pd.Timestamp(2024, 1, 1 + seed))
        users = [spell(f"00{j % 20}") for j in range(len(frame))]
        return frame.assign(user=users, seen=[[*map(spell, SKUS[: j % 3])] for j in frame.index])

    def table(spell):
        since = pd.to_datetime(["2023-01-01"] * 3 + ["2024-01-02"] * 3)
        return respelt(pd.DataFrame({"item": SKUS * 2, "since": since, "price": range(6)}), spell)

    def spell(name):
        return name.lstrip("0").upper() or "0"

    with warnings.catch_warnings(action="ignore"):
        old = dualjax.fit(read_log(day(0, str), items=table(str)))
        new, clean = (old.update(day(1, each), items=table(each)) for each in (spell, str))
        assert new.items.tolist() == SKUS and new.encoder.ids.tolist() == old.encoder.ids.tolist()
        assert new.schema == clean.schema
        expected = clean.scores(read_log(day(2, str), items=table(str)))
        found = new.scores(read_log(day(2, spell), items=table(spell)))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_an_id_that_could_be_two_known_ones_is_refused():
    frame = shop(0)
    policy = dualjax.fit(frame.replace({"0040018": "40017"}), "best_item")
    with pytest.raises(InputError, match="how the ids '040017' match"):
        policy.update(frame.replace({"0040017": "040017"}))


@every_spelling
def test_tables_and_files_are_joined_alike(spell, tmp_path):
    table = pd.DataFrame({"item": SKUS, "price": [1.0, 2.0, 3.0]})
    log = read_log(respelt(day := shop(0), spell), items=table)
    assert log.items[log.action].tolist() == day["item"].tolist()
    day.to_csv(tmp_path / "1.csv", index=False)
    respelt(day, spell).to_json(tmp_path / "2.json", orient="records", lines=True)
    log = read_log(tmp_path)
    assert log.items[log.action].tolist() == day["item"].tolist() * 2
    assert set(log.schema.categorical["city"]) == set(CITIES)


@every_spelling
def test_a_history_is_read_alike(spell):
    seen = [[SKUS[j % 3], SKUS[j % 2]][: 1 + j % 2] for j in range(600)]
    log = read_log(shop(0).assign(seen=[[*map(spell, ids)] for ids in seen]))
    assert log.schema.forms == {"seen": "history"}
    policy = dualjax.fit(shop(0).assign(seen=seen), "pessimistic_ridge", ridge=1.0, pessimism=0.0)
    one, other = ({"city": "Paris", "seen": [*map(f, SKUS[1:])]} for f in (str, spell))
    for asked in (other, pd.DataFrame([other])):
        np.testing.assert_allclose(policy.scores(asked), policy.scores(one), atol=1e-6)


def test_the_command_matches_alike(policy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    policy.save("policy")
    (tmp_path / "visitors").write_text("city\nNEW YORK\n7\n")
    (tmp_path / "items").write_text("item\n40017\n40018.0\nred hat\n")
    assert main(["recommend", "policy", "visitors", "--items", "items"]) == 0
    assert [line.split(",")[2] for line in capsys.readouterr().out.split()[1:]] == SKUS[:2]


def test_numbers_meet_text():
    table = pd.DataFrame({"item": ["007", "008"], "price": [1.0, 2.0]})
    log = read_log({"item": [8.0, 7.0], "click": [0, 1]}, items=table)
    assert log.items[log.action].tolist() == ["008", "007"]


def test_ids_that_differ_within_a_table_stay_apart():
    table = pd.DataFrame({"item": ["007", "7", "008"], "price": [1.0, 2.0, 3.0]})
    log = read_log({"item": ["7", "007"], "click": [0, 1]}, items=table)
    assert log.items[log.action].tolist() == ["7", "007"]
    assert lookup(["007"], ["7", "007"]).tolist() == [-1, 0]
    for doubtful in (["07", "008"], ["7", "8"]):
        with pytest.raises(InputError, match=r"how the ids '0?7' match '007', '7'.* or zeros"):
            read_log({"item": doubtful, "click": [0, 1]}, items=table)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text("0017.,+-' \t\u00a0aAß\uff17e\u0301", max_size=5), max_size=8, unique=True))
def test_no_two_ids_become_one(names):
    assert plain(names).tolist() == [*map(plain_name, names)]
    half, place = names[::2], lookup(names[::2], names[1::2])
    assert len(set(place[place >= 0])) == np.sum(place >= 0)
    assert lookup(half, half).tolist() == [*range(len(half))]
