"""Contexts for serving a policy."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dualjax.base.errors import DualjaxWarning, InputError
from dualjax.data.encoder import Encoder
from dualjax.data.scaling import Scaling
from dualjax.data.schema import Schema
from dualjax.io import read_contexts, read_log

pytestmark = pytest.mark.filterwarnings("error")
TABLE = Schema("table", ("age",), {"city": ("NA", "Oslo"), "position": ("1", "2")}), ["a", "b"]
COUNTS = Schema("views", ("0", "1", "2")), [0, 1, 2]
NAMED = Schema("views", ("hat", "shoe")), ["hat", "shoe"]
CB = Schema("tokens", ("a", "u^b")), [1, 2, 3]
ADF = Schema("tokens", ("a", "u^b")), ["| x", "| y"]


def encoder_of(schema, items):
    return Encoder(schema, np.array(items), Scaling())


@pytest.fixture
def read(tmp_path):
    def read(text, policy):
        (path := tmp_path / "contexts").write_text(text)
        return read_contexts(path, encoder_of(*policy))

    return read


def rows(matrix):
    return (matrix.toarray() if sparse.issparse(matrix) else matrix).tolist()


def test_columns_are_matched_by_name(read):
    found = read("Report\nreward;CITY;Age;allowed\n1;Oslo;30,5;b\n0;NA;7;a b\n", TABLE)
    assert rows(found.matrix) == [[30.5, 0, 1, 1, 0], [7, 1, 0, 1, 0]]
    assert (rows(found.allowed), found.views) == ([[0, 1], [1, 1]], None)


def test_new_categories_give_zeros_and_one_warning(read):
    with pytest.warns(DualjaxWarning, match="Rome") as caught:
        found = read("age,city,position,allowed\n1,Rome,2,a z\n2,,9,b\n", TABLE)
    assert len(caught) == 1
    assert rows(found.matrix) == [[1, 0, 0, 0, 1], [2, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    "text, policy",
    [
        ("visitor,age\nv1,30\nv2,40\nTotal:,70\n", (Schema("table", ("age",)), ["a", "b"])),
        ("visitor,hat,shoe\nv1,1,0\nv2,2,5\nTOTAL,3,5\n", NAMED),
    ],
)
def test_a_row_of_totals_is_left_out(read, text, policy):
    with pytest.warns(DualjaxWarning, match="line 4: left out, as a row of totals"):
        assert len(rows(read(text, policy).matrix)) == 2


def test_a_category_called_total_is_no_row_of_totals(read):
    policy = Schema("table", (), {"brand": ("Shell", "Total")}), ["a", "b"]
    assert rows(read("brand\nShell\nTotal\n", policy).matrix) == [[1, 0], [0, 1]]


@pytest.mark.parametrize("n_levels", [3, 100])
def test_a_log_serves_as_its_own_contexts(n_levels):
    levels = [None, *(f"c{i}" for i in range(n_levels))] * 2
    frame = pd.DataFrame({"city": levels, "action": 1, "reward": 0, "position": 2, "shop": 3.0})
    frame["ctx"] = [{"e": [i, 1.0]} for i in range(len(frame))]
    log = read_log(frame, categorical=["shop"])
    assert rows(read_contexts(frame, Encoder.of(log)).matrix) == rows(log.contexts)


@pytest.mark.parametrize(
    "text",
    [
        "3,0,1\n0,0,2\n",
        "0,1,2\n3,0,1\n0,0,2\n",
        "0.0,1.0,2.0\n3.0,0.0,1.0\n0.0,0.0,2.0\n",
        ",0,1,2\n0,3,0,1\n1,0,0,2\n",
        "user;2;1;0\nann;1;0;3\nbob;2;0;0\n",
        "item_0,item_1,item_2\n3,0,1\n0,0,2\n",
    ],
)
def test_counts_with_or_without_a_header(read, text):
    assert rows(read(text, COUNTS).matrix) == [[3, 0, 1], [0, 0, 2]]


def test_counts_of_named_items(read):
    assert rows(read("Shoe,Hat\n1,2\n", NAMED).matrix) == rows(read("2,1\n", NAMED).matrix)
    assert rows(read_contexts(pd.DataFrame([[4, 0, 1]]), encoder_of(*COUNTS)).matrix) == [[4, 0, 1]]


def test_a_list_of_views_gives_a_row_per_user(read):
    with pytest.warns(DualjaxWarning, match="sock"):
        found = read("user,item,time\nz,hat,5\nb,sock,1\nz,shoe,2\na,hat,1\nz,hat,9\n", NAMED)
    assert rows(found.matrix) == [[2, 1], [0, 0], [1, 0]]
    assert found.views.item.tolist() == [1, 0, 0, 0]
    assert (found.views.start.tolist(), found.views.stop.tolist()) == ([0, 3, 3], [3, 3, 4])


def test_a_recogym_log_gives_each_users_final_counts(data):
    log = read_log(path := data / "recogym_ps_all_10.csv.gz")
    frame = pd.read_csv(path)
    expected = pd.crosstab(frame.u, frame.v).reindex(columns=np.arange(10.0), fill_value=0)
    assert rows(read_contexts(path, Encoder.of(log)).matrix) == expected.values.tolist()


def test_vw_text_with_or_without_labels(read):
    found = read("| a:2\n1:0:0.5 3 |u b\n", CB)
    assert (rows(found.matrix), rows(found.allowed)) == ([[2, 0], [0, 1]], [[1, 1, 1], [1, 0, 1]])
    with pytest.warns(DualjaxWarning, match="new") as caught:
        found = read("shared | a new\n| y\n| z\n\n| x\n| y\n", ADF)
    assert len(caught) == 1
    assert (rows(found.matrix), rows(found.allowed)) == ([[1, 0], [0, 0]], [[0, 1], [1, 1]])


@pytest.mark.parametrize(
    ("text", "policy", "message"),
    [
        ("city\nOslo\n", TABLE, "needs the column age"),
        ("age,city\n1,Oslo\nold,Oslo\n", TABLE, "line 3: 'old' in 'age' is not a number"),
        ("age,city,allowed\n1,Oslo,z\n", TABLE, "line 2: .*no item that the policy knows"),
        ("age,city\n", TABLE, "no rows"),
        ("| a\n", TABLE, "where a table is needed"),
        ("a,b\n1,2\n", CB, "line 1: .*no VW example"),
        ("shared | a\n| x\n", CB, "line 1: this is --cb_adf"),
        ("| x\n\n| z\n", ADF, "line 3: the policy knows none"),
        ("2,0,1\n1,1,1\n", COUNTS, "could be item ids or counts"),
        ("5,7\n1,1\n", COUNTS, "a column of view counts for each of 3 items"),
        ("4,0\n1,1\n", COUNTS, "a column of view counts for each of 3 items"),
        ("0,0\n1,1\n", COUNTS, "a column of view counts for each of 3 items"),
        ("1,1,1\n1,-1,1\n", COUNTS, "line 2: '-1' in '1' is not a count"),
        ("1;1;1\n1;1.200;1\n", COUNTS, "line 2: '1.200' in '1' is not a count"),
    ],
)
def test_bad_contexts(read, text, policy, message):
    with pytest.raises(InputError, match=message):
        read(text, policy)
