"""Going on from a policy or a checkpoint keeps what it was learnt for, or is refused."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dualjax
from dualjax import InputError, fit, losses


def shop(n=1500, seed=0):
    random = np.random.default_rng(seed)
    age, land = random.normal(40, 12, n), random.choice(["de", "fr", "it"], n)
    item = random.choice(["cap", "hat", "shoe"], n)
    best = np.where(land == "fr", "hat", np.where(age > 40, "shoe", "cap"))
    click = random.random(n) < np.where(item == best, 0.6, 0.1)
    return pd.DataFrame({"age": age, "land": land, "item": item, "click": click, "prob": 1 / 3})


@losses.term
def nothing(scores, hparams):
    return 0 * scores.mean(scores.logit)


@pytest.mark.parametrize("start", ["policy", "loaded"])
@pytest.mark.parametrize("source", ["views", "table"])
@pytest.mark.slow
def test_a_start_from_a_policy_keeps_its_inputs(source, start, recogym_log, tmp_path):
    first = recogym_log if source == "views" else shop()
    # Other users, other means, and the columns in another order.
    second = (
        first.select(slice(5000))
        if source == "views"
        else shop(seed=1).query("age > 35").iloc[:, ::-1]
    )
    policy = fit(first)
    policy.save(tmp_path / "p")
    model = policy if start == "policy" else dualjax.load_policy(tmp_path / "p")
    continued = fit(second, nothing, model=model)
    np.testing.assert_allclose(continued.scores(second), policy.scores(second), atol=1e-5)


def test_a_start_from_a_policy_matches_items_by_name():
    policy, fewer = (
        fit(shop(), "log_cb", l2=0.01),
        shop(seed=1).query("item != 'cap' and land != 'de'"),
    )
    continued = fit(fewer, "likelihood", model=policy, max_iterations=1)
    assert continued.items.tolist() == ["cap", "hat", "shoe"]
    np.testing.assert_array_equal(continued.params.weights[:, 0], policy.params.weights[:, 0])
    with pytest.raises(InputError, match="the item 'boot', which the policy does not know"):
        fit(shop().replace("hat", "boot"), "likelihood", model=policy)
    with pytest.raises(InputError, match="keeps its inputs, so leave out scale="):
        fit(shop(), "likelihood", model=policy, scale="raw")


TABLE = np.eye(3, 4, dtype=np.float32)
SETTINGS = {"model": "low_rank", "item_features": TABLE, "solver": "minibatch"}


@pytest.mark.parametrize(
    "change",
    [
        lambda log: (replace(log, action=(log.action + 1) % 3), {}),
        lambda log: (replace(log, contexts=log.contexts[:, ::-1]), {}),
        lambda log: (replace(log, weight=1.0 + log.action), {}),
        lambda log: (log, {"item_features": TABLE[::-1]}),
        lambda log: (log, {"method": (2 * losses.log_cb).named("log_cb")}),
        lambda log: (log, {"method": losses.log_cb.named("log_cb", l2=1.0), "holdout": 0}),
    ],
)
def test_a_checkpoint_of_anything_else_is_refused(change, tmp_path):
    log, settings = (
        dualjax.read_log(shop()),
        SETTINGS | {"method": "log_cb", "checkpoint": tmp_path / "c"},
    )
    other, changed = change(log)
    settings |= {name: changed[name] for name in changed.keys() & {"holdout"}}
    fit(log, epochs=1, **settings)
    with pytest.raises(InputError, match="another log or other settings"):
        fit(other, epochs=2, **settings | changed)
    assert fit(log, epochs=2, **settings).iterations == 2


def test_a_version_1_checkpoint_of_relabelled_actions_is_refused(data, recogym_log, tmp_path):
    path = shutil.copy(data / "v1" / "two_epochs.checkpoint", tmp_path)
    other = replace(recogym_log, action=9 - recogym_log.action)
    assert other.fingerprint == recogym_log.fingerprint  # all that version 1 recorded
    with pytest.raises(InputError, match="another log"):
        fit(
            other,
            "log_cb",
            checkpoint=path,
            solver="minibatch",
            model="low_rank",
            rank=2,
            holdout=0,
        )
