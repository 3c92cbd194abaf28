"""Observed people as an environment, and the data sets' readers on files of our own."""

import gzip

import numpy as np
import pandas as pd
import pytest

from dualjax import InputError, sim
from experiments import figures, sweep

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(260, 5)).round(3)
LABELS = 1 * (X @ RANDOM.normal(size=(5, 20)) > 1)
PEOPLE = sim.Observed(X[:200], LABELS[:200], X[:200], LABELS[:200])


@pytest.mark.parametrize(
    ("logger", "odds"),
    [
        ("uniform", np.ones(20)),
        ("skewed", np.arange(1, 21) ** -2.0),
        ("truncated", 1 / np.arange(1, 5)),
    ],
)
def test_a_logger_draws_as_it_says_and_earns_its_exact_value(logger, odds):
    log = PEOPLE.simulate(logger, 60_000, seed=1)
    np.testing.assert_allclose(np.unique(log.propensity), np.unique(odds / odds.sum()))
    assert np.mean(1 / log.propensity) == pytest.approx(len(odds), rel=0.05)
    assert log.mean_reward == pytest.approx(PEOPLE.ab_test({0: logger}, seed=1)[0], abs=0.008)
    assert np.bincount(log.user).tolist() == [300] * 200


def arff(rows, as_sparse):
    head = "% ours\n@relation r\n" + "".join(f"@attribute a{j} numeric\n" for j in range(11))
    if as_sparse:
        lines = ("{" + ",".join(f"{j} {v}" for j, v in enumerate(row) if v) + "}" for row in rows)
    else:
        lines = (",".join(map(str, row)) for row in rows)
    return head + "@DATA\r\n\r\n" + "\r\n".join(lines)


@pytest.fixture
def folder(tmp_path):
    table = np.hstack([X, LABELS[:, :6]])
    for name in ("mulan", "msweb", "jester"):
        (tmp_path / name).mkdir()
    (tmp_path / "mulan" / "scene-train.arff").write_text(arff(table[:200], False), "utf-8-sig")
    (tmp_path / "mulan" / "scene-test.arff.gz").write_bytes(
        gzip.compress(arff(table[200:], True).encode())
    )
    return tmp_path


def test_dense_and_sparse_arff(folder):
    people = sim.Observed.read("scene", folder)
    np.testing.assert_allclose(people.train_contexts, X[:200], atol=1e-6)
    np.testing.assert_allclose(people.test_contexts.toarray(), X[200:], atol=1e-6)
    assert people.test_rewards.tolist() == LABELS[200:, :6].tolist()


def test_visits_are_halved_and_jokes_are_the_most_rated(folder):
    visits = {1: [10, 11, 12, 13], 2: [10], 3: [11, 12, 13]}
    lines = [f'C,"{u}",{u}\n' + "".join(f"V,{a},1\n" for a in areas) for u, areas in visits.items()]
    (folder / "msweb" / "anonymous-msweb.data").write_text('A,10,1,"x","/x"\n' + "".join(lines))
    people = sim.Observed.read("msweb", folder)
    whole = np.vstack(
        [people.train_contexts + people.train_rewards, people.test_contexts + people.test_rewards]
    )
    assert sorted(whole.tolist()) == [[0, 1, 1, 1], [1, 1, 1, 1]]

    ratings = np.full((5, 100), 99.0)
    ratings[:, 30:70], ratings[4, 30], ratings[0, 0] = np.arange(40) / 4, 99, 1
    np.savetxt(folder / "jester" / "jester-data-1.csv", np.insert(ratings, 0, 40, 1), delimiter=",")
    people = sim.Observed.read("jester8", folder)
    assert people.train_rewards.tolist() == [(np.arange(32, 40) / 4).tolist()] * 2


def test_faults_name_the_file_and_line(folder):
    path = folder / "mulan" / "scene-train.arff"
    path.write_text(arff([[0] * 11, [0] * 10 + ["?"]], False))
    with pytest.raises(InputError, match=r"scene-train.arff, line 17: '\?' is not a usable number"):
        sim.Observed.read("scene", folder)
    with pytest.raises(InputError, match=r"yeast-train.arff: No such file"):
        sim.Observed.read("yeast", folder)
    with pytest.raises(InputError, match="train_contexts has 5 people, but train_rewards has 6"):
        sim.Observed(X[:5], LABELS[:6], X, LABELS)


@pytest.mark.slow
def test_the_sweep_runs_the_tuned_peers_on_a_task(folder, capsys):
    pytest.importorskip("lightgbm"), pytest.importorskip("vowpalwabbit")
    flags = (
        "--flagfile=real --tasks=scene --logging=uniform --seeds=1 --workers=1 --train_users=2000"
    )
    methods = "--methods=ridge,boosted,classifier,vowpal_wabbit"
    sweep.main([*flags.split(), methods, f"--data_dir={folder}", f"--output_dir={folder / 'out'}"])
    value = pd.read_csv(folder / "out" / "results.csv").set_index("method").ctr
    assert value["random"] == pytest.approx(LABELS[200:, :6].mean(), rel=1e-5)
    assert (value.iloc[3:] > (value["random"] + value["skyline"]) / 2).all()
    assert "CPU seconds" in capsys.readouterr().out
    figures.main([f"--results_dir={folder / 'out'}"])


@pytest.mark.parametrize(
    ("task", "random"), [("yeast", 0.3037), ("jester8", 2.5667), ("msweb", 0.0213)]
)
def test_the_published_files(shared, task, random):
    people = sim.Observed.read(task, shared / "real")
    assert people.ab_test({0: "uniform"})[0] == pytest.approx(random, rel=0.02)
