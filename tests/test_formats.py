"""Files that released versions wrote must open for good. Add samples; never change one."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import dualjax
from experiments import sweep


@pytest.mark.parametrize("name", ["linear", "low_rank", "mlp", "lower_bound", "table"])
def test_policy_version_1(data, name):
    expected = json.loads((data / "v1" / "policies.json").read_text())[name]
    policy = dualjax.load_policy(data / "v1" / f"{name}.policy")
    contexts = expected["contexts"]
    contexts = pd.DataFrame(contexts) if isinstance(contexts, dict) else contexts
    np.testing.assert_allclose(policy.scores(contexts), expected["scores"], rtol=1e-4, atol=1e-5)
    assert (policy.items.tolist(), policy.hparams) == (expected["items"], expected["hparams"])


def test_log_version_1(data):
    expected = json.loads((data / "v1" / "log.json").read_text())
    log = dualjax.read_log(data / "v1" / "log.csv")
    assert log.contexts[log.context].toarray().tolist() == expected["contexts"]
    assert (log.action.tolist(), log.fingerprint) == (expected["action"], expected["fingerprint"])


def test_checkpoint_version_1(data, tmp_path, recogym_log):
    path = shutil.copy(data / "v1" / "two_epochs.checkpoint", tmp_path)
    settings = {"solver": "minibatch", "model": "low_rank", "rank": 2, "holdout": 0}
    # Adam's path depends on the CPU that took it, so the oracle is the file and not a new run.
    encoder, weights = (np.load(path)[leaf] for leaf in ("10", "11"))
    stored = dualjax.fit(recogym_log, "log_cb", checkpoint=path, epochs=2, **settings)
    np.testing.assert_array_equal(stored.params.encoder, encoder)
    np.testing.assert_array_equal(stored.params.weights, weights)
    resumed = dualjax.fit(recogym_log, "log_cb", checkpoint=path, epochs=3, **settings)
    assert resumed.iterations == 3 and resumed.loss < stored.loss


def test_unfinished_sweep_version_1(data, tmp_path):
    folder = shutil.copytree(data / "v1" / "sweep", tmp_path / "sweep")
    stored = json.loads((folder / "cells" / "final-10-popularity-150-0.json").read_text())["runs"]
    sweep.main([f"--flagfile={folder / 'flags.cfg'}", f"--output_dir={folder}"])
    results = pd.read_csv(folder / "results.csv")
    assert set(results.seed) == {0, 1} and results.ctr.notna().all()
    np.testing.assert_allclose(
        results.query("seed == 0").ctr, [r["ctr"] for r in stored], rtol=1e-5
    )
