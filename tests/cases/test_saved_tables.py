"""Tables as other programs save them: quotes, code pages, types of id, and folders."""

import csv
import gzip
import io
import json
import shutil
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualjax import InputError, read_log
from dualjax.cli import main
from dualjax.io.containers.opening import open_table

BIG = 2**53


def shown(source, **options):
    log = read_log(source, **options)
    return log.items[log.action].tolist()


def saved(tmp_path, content, name="log"):
    (path := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
    return path


def rows_of(path):
    sheet = open_table(path, ["title"])
    return [*zip(*(sheet[name].to_pylist() for name in sheet.columns), strict=True)]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "odd",
    [
        {5: '"Weird Al', 9: 'Disk 4"'},
        {5: '"Weird Al', 6: 'Disk 4"', 20: '"Heroes"'},
        {0: '"Never closed'},
        {1: '"a', 2: 'b\\"', 3: 'c"'},
        {3: '"Best" coffee', 39: 'a \\"b\\" c'},
        {3: '{"a": "x\\"y"}', 4: '5" by 7"'},
    ],
)
def test_a_tsv_without_quoting_keeps_its_rows_and_quotes(tmp_path, odd, end):
    rows = [(f"i{j}", odd.get(j, f"Title {j}"), str(j)) for j in range(40)]
    text = "".join("\t".join(row) + end for row in [("item_id", "title", "price"), *rows])
    assert rows_of(saved(tmp_path, text)) == rows


def test_stray_quotes_in_one_line_or_one_column(tmp_path):
    assert rows_of(saved(tmp_path, 'item\ttitle\n"a\t4"\n"b\t5"\n')) == [('"a', '4"'), ('"b', '5"')]
    assert rows_of(saved(tmp_path, '"item"\n"a\nb"\n')) == [("a\nb",)]
    assert rows_of(saved(tmp_path, 'v\n"[1 2\n 3]"\n')) == [("[1 2\n 3]",)]


@pytest.mark.parametrize(
    "text",
    [
        'item,title\na,x\nb,"Weird\nc,y\nd,Disk 4"\ne,"p, q"\n',
        'item\na\n"b\nc\nd"\n',
        'item;title\na;x\nb;"Best" coffee\n',
        '"item"\t"title"\n"a"\t"x"\n"b"\t"cut of',
    ],
)
def test_other_stray_quotes_are_refused_at_their_line(tmp_path, text):
    with pytest.raises(InputError, match="line 3: a quote is not closed"):
        rows_of(saved(tmp_path, text))


def test_a_workbooks_line_breaks_are_no_stray_quotes(tmp_path):
    pd.DataFrame({"item": ["a"], "title": ["b\nc, d"]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert rows_of(tmp_path / "t.xlsx") == [("a", "b\nc, d")]


TITLES = ['24" screen', 'say "hi", twice', '"', 'a",b', '{"a": 1, "b": "x"}', "C:\\a,\\", "x\ny"]


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("title", TITLES)
def test_quotes_escaped_by_a_backslash(tmp_path, title, delimiter):
    escaped = title.replace("\\", "\\\\").replace('"', '\\"')
    spark = [("item", "title"), ("a", f'"{escaped}"'), ("b", "C:\\dir"), ("c", '"5\\""')]
    text = "".join(delimiter.join(row) + "\n" for row in spark)
    assert rows_of(saved(tmp_path, text)) == [("a", title), ("b", "C:\\dir"), ("c", '5"')]


@settings(max_examples=60)
@given(
    st.lists(st.text('ab"\\,\t\n', max_size=5).map("<{}".format), min_size=1, max_size=4),
    st.sampled_from(",\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pythons_writer_quotes_comes_back(tmp_path_factory, titles, delimiter, quoting):
    rows = [(str(j), title.strip(), "1") for j, title in enumerate(titles)]
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("item", "title", "click"), *rows])
    assert rows_of(saved(tmp_path_factory.getbasetemp(), file.getvalue())) == rows


@pytest.mark.parametrize(
    ("codec", "item"),
    [("cp1251", "шапка"), ("gbk", "帽子"), ("euc-kr", "모자"), ("cp1252", "Größe")],
)
def test_a_code_page_is_named_and_never_guessed(tmp_path, capsys, codec, item):
    path = saved(tmp_path, f"item,click\ncap,0\n{item},1\n".encode(codec))
    assert shown(path, encoding=codec) == ["cap", item]
    assert main(["inspect", str(path)]) != 0
    assert "line 3: not utf-8" in (message := capsys.readouterr().err) and "encoding" in message


def test_one_row_in_another_encoding_is_named(tmp_path):
    content = "item,click\r".encode("utf-8-sig") + "Köln,1\r".encode() * 50 + b"\xc5rhus,0\r"
    with pytest.raises(InputError, match=r"line 52: .*encoding="):
        read_log(saved(tmp_path, content))


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_its_encoding(tmp_path, codec):
    assert shown(saved(tmp_path, "\ufeffitem,click\n帽子,1\n".encode(codec))) == ["帽子"]


@pytest.mark.parametrize("ids", [[0, 1], [BIG, BIG + 1], [10**25, 10**25 + 1]])
def test_decimal_ids_are_whole_numbers(tmp_path, ids):
    kind = pa.decimal128(38, 9)
    table = {"item": pa.array(ids, kind), "click": pa.array([1, 0], kind)}
    table["allowed"] = pa.array([ids, ids], pa.list_(kind))
    table["size"] = pa.array([Decimal("0.1"), Decimal(2)], kind)
    pq.write_table(pa.table(table), path := tmp_path / "log")
    for source in (path, pl.read_parquet(path), pd.read_parquet(path)):
        log = read_log(source, categorical=["size"])
        assert [*map(str, log.items)] == [*map(str, ids)] and log.allowed.sum() == 4
        assert log.schema.categorical == {"size": ("0.1", "2")}


@pytest.mark.parametrize("first", [BIG, 2**63, 2**64])
@pytest.mark.parametrize("frame", ["{}\n{}\n{}\n", "[{},{},{}]"])
def test_long_json_ids_stay_apart(tmp_path, first, frame):
    record = '{{"item":  {0}, "click": 1, "allowed": [5.0,\t{0}], "u": {{"id": {0}, "age": 3}}}}'
    text = frame.format(*map(record.format, (first, first + 1, "5.0")))
    log = read_log(saved(tmp_path, text))
    assert [*map(str, log.items[log.action])] == [str(first), str(first + 1), "5"]
    assert (log.n_items, log.schema.numeric) == (3, ("u.age",))


def test_long_ids_stay_apart_in_lists_and_across_parts(tmp_path):
    ids = [BIG, BIG + 1, 5.0]
    assert shown({"item": ids, "click": [1, 0, 0]}) == ids
    floats = pd.DataFrame({"item": [12345678901234.0], "click": 1})
    for other in (saved(tmp_path, f"item,click\n{BIG + 1},0\n"), {"item": [BIG + 1], "click": [0]}):
        assert shown([floats, other], item_labels=True) == [12345678901234, BIG + 1]


def test_feather_files_and_streams(tmp_path):
    frame = pl.DataFrame({"item": ["007", "7"], "click": [1, 0], "propensity": [0.5, 0.25]})
    for write in (pl.DataFrame.write_ipc, pl.DataFrame.write_ipc_stream):
        write(frame, path := tmp_path / "log", compression="zstd")
        content = path.read_bytes()
        assert shown(path) == shown(saved(tmp_path, gzip.compress(content))) == ["007", "7"]
        with pytest.raises(InputError, match="Arrow file is cut off"):
            read_log(saved(tmp_path, content[:-30]))
    assert main(["inspect", str(saved(tmp_path, content))]) == 0


@pytest.mark.parametrize(("start", "name"), [(b"Obj\x01", "Avro"), (b"ORC\n\x06\0", "ORC")])
def test_other_binary_files_are_refused_by_name(tmp_path, start, name):
    with pytest.raises(InputError, match=f"an {name} file"):
        read_log(saved(tmp_path, start + b"\xff"))
    assert shown(saved(tmp_path, "ORCID,item,click\n1,a,1\n")) == ["a"]


def test_a_map_is_read_as_an_object(tmp_path):
    numbers = [{"b": 2.0, "a": 1.0}, {"a": 3.0}, None, {}]
    words = [{"os": "ios"}, {"os": "web"}, {"os": "ios"}, {"os": "web"}]
    plain = {"item": [1, 2, 1, 2], "click": [1, 0, 0, 1]}
    maps = {"m": pa.array(numbers, pa.map_(pa.string(), pa.float64()))}
    maps["w"] = pa.array(words, pa.map_(pa.string(), pa.string()))
    pq.write_table(table := pa.table(plain | maps), path := tmp_path / "log", row_group_size=3)
    expected = [[1, 2, 1, 0], [3, np.nan, 0, 1], [np.nan, np.nan, 1, 0], [np.nan, np.nan, 0, 1]]
    for source in (path, pl.read_parquet(path), pd.read_parquet(path), [table[:1], table[1:]]):
        log = read_log(source)
        assert log.schema.numeric == ("m.a", "m.b")
        assert log.schema.categorical == {"w.os": ("ios", "web")}
        np.testing.assert_array_equal(log.contexts, expected)


def part(folder, name, item):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"item": [item], "click": [1]}), folder / name)


def commit(folder, version, *actions):
    (folder / "_delta_log").mkdir(exist_ok=True)
    text = "".join(json.dumps(action) + "\n" for action in actions)
    (folder / "_delta_log" / f"{version:020}.json").write_text(text)


@pytest.fixture
def delta(tmp_path):
    folder = tmp_path / "lake" / "clicks"
    for name, item in {"z": "first", "m": "dead", "a b": "second", "x": "never committed"}.items():
        part(folder, f"day=1/{name}.parquet", item)
    commit(folder, 0, {"add": {"path": "day=1/z.parquet"}}, {"add": {"path": "day=1/m.parquet"}})
    added = {"add": {"path": "day=1/a%20b.parquet"}}
    commit(folder, 1, {"remove": {"path": "day=1/m.parquet"}}, added)
    return folder


def test_a_delta_table_gives_its_live_files(delta):
    for source in (delta, delta.parent, delta / "day=1", f"{delta}/**/*.parquet"):
        assert shown(source) == ["first", "second"]
    with pytest.raises(InputError, match="holds a Delta Lake table"):
        read_log(shutil.make_archive(str(delta), "zip", delta))
    (delta / "_delta_log" / f"{0:020}.json").unlink()
    with pytest.raises(InputError, match=r"log lacks 0+\.json"):
        read_log(delta)
    kept = [{"add": {"path": f"day=1/{name}.parquet"}} for name in "zm"]
    pq.write_table(pa.Table.from_pylist(kept), delta / f"_delta_log/{0:020}.checkpoint.parquet")
    assert shown(delta) == shown(f"{delta}/**/*.parquet") == ["first", "second"]


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({"add": {"path": "day=1/z.parquet", "deletionVector": {"cardinality": 1}}}, "deletion"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "mapped columns"),
        ({"add": {"path": "gone.parquet"}}, "not in its folder"),
        ({"add": 3}, "damaged"),
    ],
)
def test_a_delta_table_that_needs_its_own_library(delta, action, cause):
    commit(delta, 2, action)
    with pytest.raises(InputError, match=cause):
        read_log(delta)


@pytest.mark.parametrize(
    ("mark", "name"), [("metadata/snap-1.avro", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
def test_other_lakes_are_refused_by_name(tmp_path, mark, name):
    part(tmp_path, "data/a.parquet", "a")
    part(tmp_path, mark, "")
    for source in (tmp_path, tmp_path / "data", f"{tmp_path}/data/*.parquet"):
        with pytest.raises(InputError, match=name):
            read_log(source)


def test_what_a_job_left_behind_is_passed_over(tmp_path):
    for name in ("a.parquet", "b.parquet", "_temporary/0/c.parquet", "a.parquet.bak", "d.tmp"):
        part(tmp_path, name, name[0])
    assert shown(tmp_path) == shown(f"{tmp_path}/**/*.parquet") == ["a", "b"]
    assert shown(f"{tmp_path}/_temporary/*/*") == ["_"]
    mark = saved(tmp_path, '{"added": ["b.parquet"], "removed": ["a.parquet"]}', "_committed_7")
    assert shown(tmp_path) == ["b"]
    mark.unlink()
    (tmp_path / "_spark_metadata").mkdir()
    saved(tmp_path, 'v1\n{"path": "s3://shop/log/a.parquet"}\n', "_spark_metadata/0")
    assert shown(tmp_path) == ["a"]
