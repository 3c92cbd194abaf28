"""A policy file is safe to hand on: without its key it names no one, and tests no row."""

import shutil
import stat
import zipfile
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import dualjax
from dualjax import DualjaxWarning, InputError, recipe
from dualjax.data.crowds import landmarks_of
from dualjax.data.sketch import event_hashes

PEOPLE = pd.DataFrame(
    {
        "user_id": [f"person{j}@example.org" for j in range(40)],
        "full_name": [f"Given{j} Family{j % 4}" for j in range(40)],
        "contact": [f"+44 20 7946 0{j % 3:03}" for j in range(40)],  # a phone that many share
        "village": [f"hamlet{j // 2}x" for j in range(40)],
        "device": ["phone", "tablet"] * 20,
        "income": np.random.default_rng(0).lognormal(11, 0.5, 40).round() + 0.25,
    }
)
SECRETS = [text for name in PEOPLE.columns[:4] for text in PEOPLE[name]] + ["given1", "family1"]


def day(seed, n=2000):
    random = np.random.default_rng(seed)
    who, item = random.integers(40, size=n), random.integers(4, size=n)
    click = random.random(n) < 0.1 + 0.6 * (item == who * 7 // 3 % 4)
    extra = {"hour": random.integers(24, size=n), "item": item, "click": 1 * click}
    return PEOPLE.iloc[who].reset_index(drop=True).assign(**extra, propensity=0.25)


@cache
def learnt(kind="pairs"):
    items = pd.DataFrame({"item": range(4), "price": [1.0, 2, 4, 3]}) if kind == "pairs" else None
    return recipe.regression(dualjax.read_log(day(0), items=items))


def handed_on(policy, folder):
    policy.save(folder / "shop.policy")
    (folder / "elsewhere").mkdir()
    return shutil.copy(folder / "shop.policy", folder / "elsewhere")


@pytest.mark.parametrize("kind", ["table", "pairs"])
def test_the_file_names_no_one_and_the_key_restores_all(kind, tmp_path):
    policy = learnt(kind)
    data = open(handed_on(policy, tmp_path), "rb").read()  # noqa: SIM115
    assert b"tablet" in data and not [text for text in SECRETS if text.encode() in data]
    assert not any(np.float64(x).tobytes() in data for x in PEOPLE["income"])
    (tmp_path / "shop.policy").rename(tmp_path / "renamed.policy")
    again = dualjax.load_policy(tmp_path / "renamed.policy")
    assert again.schema == policy.schema
    np.testing.assert_array_equal(again.deviations(day(1, 50)), policy.deviations(day(1, 50)))
    [key] = tmp_path.glob("*.key")
    assert stat.S_IMODE(key.stat().st_mode) == 0o600


def test_people_are_sealed_under_any_column_name_and_without_ids(tmp_path):
    table = day(0).drop(columns=[*PEOPLE.columns[:4], "income"]).assign(kunde=day(0)["full_name"])
    log = dualjax.read_log(table, trust=["visitors"])
    recipe.regression(log.select(slice(1200))).update(log.select(slice(1200, None))).save(
        tmp_path / "p"
    )
    data = (tmp_path / "p").read_bytes()
    assert b"tablet" in data and b"Given" not in data


def test_tokens_that_name_someone_are_sealed(tmp_path):
    lines = (
        f"{row.item + 1}:{-row.click}:0.25 |u uid={row.user_id} {row.village} {row.device}\n"
        for row in day(0, 120).itertuples()
    )
    (tmp_path / "log.vw").write_text("".join(lines))
    policy = recipe.regression(tmp_path / "log.vw")
    data = open(handed_on(policy, tmp_path), "rb").read()  # noqa: SIM115
    assert b"tablet" in data and b"example.org" not in data and data.count(b"hamlet") <= 2
    assert dualjax.load_policy(tmp_path / "shop.policy").schema == policy.schema


@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
def test_without_the_key_people_are_strangers_and_nothing_is_lost(tmp_path, monkeypatch):
    path = handed_on(learnt(), tmp_path)
    with pytest.warns(DualjaxWarning, match=r"without .*dualjax-\w+\.key, its ids .*user_id"):
        policy = dualjax.load_policy(path)
    visitors = day(1, 50)
    strangers = visitors.assign(**dict.fromkeys(PEOPLE.columns[:4], "unknown"))
    np.testing.assert_allclose(policy.scores(visitors), learnt().scores(strangers), atol=1e-5)
    policy.save(path)
    monkeypatch.setenv("DUALJAX_KEY_DIR", str(tmp_path))
    np.testing.assert_array_equal(
        dualjax.load_policy(path).scores(visitors), learnt().scores(visitors)
    )


@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
def test_no_row_can_be_looked_up_but_a_reused_log_is_still_found(tmp_path):
    path, log = handed_on(learnt("table"), tmp_path), dualjax.read_log(day(0))
    data = open(path, "rb").read()  # noqa: SIM115
    hashes = event_hashes(log, learnt("table").schema)
    assert not any(each.tobytes() in data for each in hashes)
    policy = dualjax.load_policy(path)
    assert "trained on" not in str(dualjax.audit(day(2), policy))
    assert "trained on" in str(dualjax.audit(pd.concat([day(0)[900:], day(2)]), policy))


@pytest.mark.filterwarnings("ignore::dualjax.DualjaxWarning")
def test_the_curvature_of_a_rare_item_does_not_span_its_visitors(tmp_path):
    random = np.random.default_rng(0)
    x, action = random.normal(size=(1000, 12)), np.append([2] * 3, random.integers(2, size=997))
    policy = recipe.regression(dualjax.Log.from_arrays(x, action, random.random(1000) < 0.3))
    ranks = [
        np.linalg.matrix_rank(next(iter(each.posterior.gaussians.values())).hessian[2], 1e-4)
        for each in (policy, dualjax.load_policy(handed_on(policy, tmp_path)))
    ]
    assert ranks[0] == 3 and ranks[1] > 12


def test_no_landmark_is_a_row_or_has_one_rows_word():
    random = np.random.default_rng(0)
    x = np.repeat(random.normal(size=(60, 5)), 10, axis=0).astype(np.float32)
    marks = landmarks_of(x, 100, random)
    assert len(marks) > 15 and np.abs(marks[:, None] - x).max(axis=2).min() > 0.01
    words = sparse.hstack([sparse.eye_array(600), x], format="csr")
    assert not landmarks_of(words, 100, random)[:, :600].any()


def test_a_changed_sealed_part_is_refused(tmp_path):
    learnt().save(tmp_path / "good")
    with zipfile.ZipFile(tmp_path / "good") as old, zipfile.ZipFile(tmp_path / "bad", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, data[:-8] + bytes(8) if name == "sealed/seen.npy" else data)
    with pytest.raises(InputError, match="a sealed part has changed"):
        dualjax.load_policy(tmp_path / "bad")
