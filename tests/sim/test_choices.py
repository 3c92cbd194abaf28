"""Real tasks with candidates, on small files of our own."""

import gzip

import numpy as np
import pandas as pd
import pytest

import dualjax
from dualjax import InputError, sim
from experiments import rounds, sweep

RANDOM = np.random.default_rng(0)
GRADES = RANDOM.integers(5, size=(30, 10))  # [queries, documents]
RATES = 0.02 + 0.98 * (2.0**GRADES - 1) / 15
X = RANDOM.normal(size=(90, 3)).round(2)
ARMS = pd.DataFrame({"test": np.repeat(np.arange(12), 3), "impressions": 100}).assign(
    headline=[f"Story {j // 3} is {('dull', 'fine', 'great')[j % 3]}" for j in range(36)],
    clicks=np.tile([0, 3, 9], 12),
    part=np.repeat(["train", "test"], [24, 12]),
)


@pytest.fixture
def folder(tmp_path):
    """A document's first feature is its grade, and its second is its query."""
    for name in ("search", "upworthy", "mulan"):
        (tmp_path / name).mkdir()
    for part, queries in (("train", range(25)), ("test", range(25, 30))):
        lines = "".join(f"{g} 1:{g} 7:{q / 100}\n" for q in queries for g in GRADES[q])
        (tmp_path / "search" / f"rank.{part}.gz").write_bytes(gzip.compress(lines.encode()))
        (tmp_path / "search" / f"rank.{part}.query").write_text("10\n" * len(queries))
    for part, x in (("train", X[:60]), ("test", X[60:])):
        rows = (",".join(map(str, [*row, 0, 0, 0, 0, 1 * (row[0] > 0), 0])) for row in x)
        text = "@attribute a numeric\n" * 9 + "@data\n" + "\n".join(rows)
        (tmp_path / "mulan" / f"scene-{part}.arff").write_text(text)
    ARMS.to_csv(tmp_path / "upworthy" / "headlines.csv", index=False)
    return tmp_path


def test_rows_have_the_click_rates_of_their_labels(folder):
    search, scene = (sim.Choices.read(task, folder) for task in ("search", "scene_rows"))
    np.testing.assert_allclose(search.train.rate, RATES[:20].ravel())
    np.testing.assert_allclose(search.test.features[:, 0], GRADES[20:].ravel())
    np.testing.assert_allclose(scene.test.rate, np.where(X[60:, 0] > 0, 0.52, 0.02))
    value = search.ab_test({"any": "uniform", "best": "skyline"})
    assert value["any"] == pytest.approx(RATES[20:].mean(), abs=0.01)
    ranked = np.sort(RATES[20:])  # the best of 8 is one of the best three of 10
    assert value["best"] == pytest.approx(np.mean(ranked[:, -3:] @ [1, 8, 36]) / 45, abs=0.01)


def test_the_skewed_logger_draws_as_it_says(folder):
    log = sim.Choices.read("search", folder).simulate("skewed", 4000)
    odds = 1 / np.arange(8, 0, -1)
    chance, count = np.unique(log.propensity.round(9), return_counts=True)
    np.testing.assert_allclose(chance, odds / odds.sum(), rtol=1e-6)
    np.testing.assert_allclose(count / 4000, chance, atol=0.03)
    assert np.mean(log.reward / log.propensity) / 8 == pytest.approx(RATES[:20].mean(), abs=0.03)


def test_headlines_count_their_real_clicks(folder):
    stories = sim.Headlines.read(folder)
    log = stories.simulate("uniform", stories.n_events)
    assert (stories.n_events, log.weight.sum(), log.weight @ log.reward) == (8, 2400, 96)
    assert stories.simulate("uniform", 2).weight.sum() == 600
    assert stories.ab_test({0: "uniform", 1: "skyline"}) == pytest.approx({0: 0.04, 1: 0.09})


def test_faults_name_their_place(folder):
    (folder / "search" / "rank.test.query").write_text("10\nten\n")
    with pytest.raises(InputError, match=r"rank.test.query, line 2"):
        sim.Choices.read("search", folder)
    (folder / "search" / "rank.test.query").write_text("10\n")
    with pytest.raises(InputError, match="26 queries list 260 documents, of 300"):
        sim.Choices.read("search", folder)
    for table, message in ((ARMS.assign(clicks=101), "no count"), (ARMS[:24], "not for all")):
        table.to_csv(folder / "upworthy" / "headlines.csv", index=False)
        with pytest.raises(InputError, match=message):
            sim.Headlines.read(folder)


@pytest.mark.parametrize(
    ("flags", "listed"),
    [
        ("--flagfile=pairs --tasks=search", "search, 8 items, skewed, 20000 users"),
        ("--flagfile=headlines", "headlines, 24 items, uniform, 8 users"),
    ],
)
def test_a_task_brings_its_own_size_to_a_sweep(folder, capsys, flags, listed):
    places = f"--data_dir={folder}", f"--output_dir={folder / 'out'}"
    sweep.main([*flags.split(), "--methods=auto", "--dry_run", *places])
    assert listed in capsys.readouterr().out


@pytest.mark.slow
def test_a_learnt_policy_is_tested_on_rows_and_headlines_that_are_new_to_it(folder):
    search, stories = sim.Choices.read("search", folder), sim.Headlines.read(folder)
    value = search.ab_test({0: dualjax.fit(search.simulate("skewed", 1000)), 1: "skyline"})
    assert value[0] == pytest.approx(value[1], rel=0.03)
    assert 0 <= stories.ab_test({0: dualjax.fit(stories.simulate("uniform", 8))})[0] <= 0.09
    flags = "--environment=real --task=search --users=100 --methods=best_item --seeds=1"
    with pytest.raises(InputError, match="requests have candidates"):
        rounds.main([*flags.split(), f"--data_dir={folder}", f"--output_dir={folder / 'out'}"])
