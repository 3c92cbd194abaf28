"""Vowpal Wabbit's text formats."""

import pytest

from dualjax.base.errors import InputError
from dualjax.io import read_log


def read(tmp_path, text, **options):
    (path := tmp_path / "log.csv").write_text(text)
    return read_log(path, **options)


def tokens(log):
    names = log.schema.numeric
    return [{n: x for n, x in zip(names, row, strict=True) if x} for row in log.contexts.toarray()]


def test_cb(tmp_path):
    log = read(tmp_path, "3:2:0.5 'tag| a a b:0.5\n| skipped\n\n1:-1:0.25 |n:2 a:3 c:red |m a\n")
    assert (log.items.tolist(), log.items[log.action].tolist()) == ([1, 2, 3], [3, 1])
    assert (log.reward.tolist(), log.propensity.tolist()) == ([-2, 1], [0.5, 0.25])
    assert tokens(log) == [{"a": 2, "b": 0.5}, {"n^a": 6, "n^c:red": 2, "m^a": 1}]
    assert (log.schema.kind, log.allowed) == ("tokens", None)
    assert "skipped 1 unlabelled example" in log.notes


def test_cb_lists_the_allowed_actions(tmp_path):
    log = read(tmp_path, "1:9 3:1:0.5 | a\n2:0:1 | a\n", n_items=4)
    assert (log.action.tolist(), log.reward.tolist()) == ([2, 1], [-1, 0])
    assert log.allowed.toarray().tolist() == [[1, 0, 1, 0], [1, 1, 1, 1]]


@pytest.mark.parametrize("shared_line", ["shared |u tom\n", ""])
def test_cb_adf(tmp_path, shared_line):
    blocks = ["|i a\n0:-1:0.5 |i  b \n", "|i a\n|i z\n", "1:0:0.25 |i c\n |i b\n"]
    log = read(tmp_path, "\n".join(shared_line + block for block in blocks))
    assert log.items.tolist() == ["|i a", "|i b", "|i c"]
    assert (log.action.tolist(), log.reward.tolist()) == ([1, 2], [1, 0])
    assert log.allowed.toarray().tolist() == [[1, 1, 0], [0, 1, 1]]
    assert tokens(log) == [{"u^tom": 1} if shared_line else {}] * 2
    assert "skipped 1 unlabelled example" in log.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1:1:0.5 | a\n\n| b\n1:1:0.5 | b\n2:1:0 | a\n", "line 5: propensity 0"),
        ("1:1:0.5 | a\n1000000000:1:0.5 | a\n", "line 2: item id 1000000000 is outside"),
        ("1:1:0.5 | a\n2:x:0.5 | a\n", "line 2: the label '2:x:0.5'"),
        ("1:1:0.5 | a\n2:1:0.", "line 2: .*cut off"),
        ("Title\n1:1:0.5 | a\n", "line 1: .*no VW example"),
        ("1:1:0.5 | a:nan\n", "line 1: the feature 'a:nan'"),
        ("1:1:0.5 2:1:0.5 | a\n", "line 1: more than one"),
        ("| a\n| b\n", "no example has a label"),
        ("shared | u\n0:1:0.5 | a\n0:1:0.5 | b\n", "line 3: a second label"),
        ("shared | u\n0:1:0.5 | a\n| a\n", "line 2: .*same features"),
        ("shared | u\n0:1:0.5 | a\n\nshared | u\n", "line 4: .*cut off"),
    ],
)
def test_bad_examples(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_column_options_are_refused(tmp_path):
    with pytest.raises(InputError, match="reward= does not apply"):
        read(tmp_path, "1:1:0.5 | a\n", reward="cost")


def test_vowpal_wabbits_own_files(shared):
    for path in (shared / "vw").glob("*.ldf"):
        log = read_log(path)
        assert (log.reward.tolist(), log.n_items) == ([-1, 0], 5)
        assert "skipped 1 unlabelled example" in log.notes
    assert read_log(shared / "vw/cb_multi_cost.dat").reward.tolist() == [-1, -2, -3, -4, -2]
    path = shared / "vw/cb_load.dat"
    assert len(read_log(path)) == path.read_text().count("\n0:")
