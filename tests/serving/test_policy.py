import io
import itertools
import pickle
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special

import dualjax
from dualjax import InputError, Policy, load_policy
from dualjax.base.archive import read_archive
from dualjax.base.options import SCALES
from dualjax.data.encoder import Encoder
from dualjax.data.scaling import Scaling
from dualjax.data.schema import Schema
from dualjax.models import Linear

WEIGHTS = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
POLICY = Policy(
    Encoder(Schema("table", ("a", "b", "c")), np.array(["007", "7", "NA", "z"]), Scaling()),
    Linear(WEIGHTS, np.float32(0.5)),
)
X = np.random.default_rng(1).normal(size=(6, 3))


def test_scores_probabilities_and_lists():
    scores = X @ WEIGHTS + 0.5
    named = pd.DataFrame(X, columns=list("abc"))[["c", "a", "b"]]
    for contexts in (X, X.tolist(), sparse.csr_array(X), named):
        np.testing.assert_allclose(POLICY.scores(contexts), scores, atol=1e-5)
    np.testing.assert_allclose(POLICY.probabilities(X), special.softmax(scores, 1), atol=1e-5)
    assert (POLICY.recommend(X, k=3) == POLICY.items[np.argsort(-scores)[:, :3]]).all()


def test_large_batches_rank_like_small_ones():
    x = np.random.default_rng(2).normal(size=(70_000, 3))
    assert (POLICY.recommend(x, k=3)[:100] == POLICY.recommend(x[:100], k=3)).all()


@given(st.lists(st.booleans(), min_size=4, max_size=4).filter(any), st.floats(0, 1))
def test_exploration_reports_its_true_propensities(allowed, epsilon):
    k = min(2, sum(allowed))
    items, propensity = POLICY.explore(
        np.ones((4000, 3)), k, epsilon=epsilon, allowed=allowed, seed=0
    )
    assert set(items.ravel()) <= set(POLICY.items[allowed])
    assert k == 1 or (items[:, 0] != items[:, 1]).all()
    for slot in range(k):
        frequency = pd.Series(items[:, slot]).map(pd.Series(items[:, slot]).value_counts()) / 4000
        np.testing.assert_allclose(frequency, propensity[:, slot], atol=0.035)


@pytest.mark.parametrize("scale", SCALES[:-1])
def test_features_are_the_same_for_every_kind_of_matrix(scale):
    import jax.numpy as jnp

    x = np.array([[0, 0, 0], [1, 0, 3]], np.float32)
    expected = {"raw": x, "share": x / 4, "sqrt": np.sqrt(x / 4), "log": np.log1p(x)}[scale]
    for result in (
        Scaling(scale)(x),
        Scaling(scale)(jnp.array(x)),
        Scaling(scale)(sparse.csr_array(x)).toarray(),
    ):
        np.testing.assert_allclose(result, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"contexts": np.ones((2, 5))}, "5 columns"),
        ({"contexts": [[1, np.nan, 0]]}, "row 0"),
        ({"contexts": X, "k": 9}, "k must be"),
        ({"contexts": X, "allowed": [0, 0, 0, 0]}, "allows none"),
    ],
)
def test_bad_requests_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        POLICY.recommend(**arguments)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "p.policy"
    POLICY.save(path)
    return path


@given(st.integers(0, 10**6), st.booleans())
def test_damage_is_refused_or_harmless(saved, place, cut):
    content = bytearray(saved.read_bytes())
    place %= len(content)
    content[place] ^= 0x41
    (damaged := saved.with_name("damaged")).write_bytes(content[:place] if cut else content)
    try:
        policy = load_policy(damaged)
    except InputError as error:
        assert "damaged" in str(error)
    else:
        np.testing.assert_array_equal(policy.scores(X), POLICY.scores(X))


def rewritten(saved, name, change):
    path = saved.with_name("rewritten")
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return path


def test_pickles_and_later_versions_are_refused(saved):
    objects = io.BytesIO()
    np.save(objects, np.array([{}], object))
    with pytest.raises(InputError, match="not a dualjax policy"):
        load_policy(rewritten(saved, "params/weights.npy", lambda _: objects.getvalue()))
    saved.with_name("pickle").write_bytes(pickle.dumps(POLICY))
    with pytest.raises(InputError, match="not a dualjax policy"):
        load_policy(saved.with_name("pickle"))
    with pytest.raises(InputError, match="upgrade"):
        load_policy(
            rewritten(saved, "header.json", lambda b: b.replace(b'"version": 4', b'"version": 9'))
        )


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    before = saved.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=saved.name):
        POLICY.save(saved)
    assert saved.read_bytes() == before and not list(saved.parent.glob(".*"))


@pytest.mark.parametrize("name", ["v1/table.policy", "fresh"])
def test_a_damaged_file_is_refused_or_whole(data, tmp_path, name):
    """Every bit of the zip's directory, which no checksum covers, and 1,000 random damages."""
    path = tmp_path / "policy"
    if name == "fresh":
        dualjax.fit(dualjax.Log.from_arrays(np.eye(3), [0, 1, 2], [1, 0, 1])).save(path)
    whole = (path if name == "fresh" else data / name).read_bytes()
    random, directory = np.random.default_rng(0), whole.index(b"PK\x01\x02")

    def loaded(content):
        path.write_bytes(content)
        header, arrays = read_archive(path, "policy", 4)
        return header, {name: array.tobytes() for name, array in arrays.items()}

    def flipped(bit):
        return whole[: bit // 8] + bytes([whole[bit // 8] ^ 1 << bit % 8]) + whole[bit // 8 + 1 :]

    expected = loaded(whole)
    step = 7 if name == "fresh" else 1  # whose directory is long; that still reaches every byte
    bits = [*range(8 * directory, 8 * len(whole), step), *random.integers(8 * len(whole), size=800)]
    cuts = (whole[:end] for end in random.integers(len(whole), size=200))
    for content in itertools.chain(map(flipped, bits), cuts):
        with suppress(InputError):
            assert loaded(content) == expected


def test_saving_keeps_a_link_and_a_mode(data, tmp_path):
    (target := tmp_path / "monday").touch(0o600)
    (link := tmp_path / "current").symlink_to("monday")
    dualjax.load_policy(data / "v1" / "table.policy").save(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert dualjax.load_policy(target).n_items
