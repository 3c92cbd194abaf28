"""Files as people save them, and files that are damaged."""

import bz2
import gzip
import io
import lzma
import pickle
import re
import zipfile
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualjax.base.errors import InputError
from dualjax.io import read, read_log
from dualjax.io.containers import files

CLEAN = "action,reward,propensity,income,city\n007,1,0.25,1250.5,Köln\n7,0,0.125,-3,Århus\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FRAME = pd.read_csv(io.StringIO(CLEAN), dtype={"action": str})
JSONL = FRAME.to_json(orient="records", lines=True)


def workbook(**sheets):
    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as writer:
        for title, frame in sheets.items():
            frame.to_excel(writer, sheet_name=title, index=False, startrow=2)
    return file.getvalue()


def feather(frame):
    with pa.ipc.new_file(file := io.BytesIO(), (table := pa.table(frame)).schema) as writer:
        writer.write(table)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return file.getvalue()


SAVED = {
    "clean": CLEAN.encode(),
    "decimal commas": GERMAN.encode(),
    "thousands": GERMAN.replace("1250", "1.250").encode(),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"').encode(),
    "percent": CLEAN.replace("0.25", "25%").encode(),
    "truth": CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",FALSE,").encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "bars": CLEAN.replace(",", "|").encode(),
    "spaces": CLEAN.replace(",", ", ").replace("Köln", '"Köln"').encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 zipped": gzip.compress(CLEAN.encode("utf-16")),
    "Windows": GERMAN.replace("\n", "\r\n").encode(),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "header case": CLEAN.replace("action,reward", "Action , REWARD").encode(),
    "blank rows": ("\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n")).encode(),
    "titles": ("sep=;\nClicks, by day;;;;\nuser;Zoë;;;\n\n" + GERMAN).encode(),
    "trailing commas": CLEAN.replace("ln\n", "ln,\n").encode(),
    "no last line end": CLEAN.strip().encode(),
    "JSON Lines": JSONL.encode("utf-8-sig"),
    "Parquet": FRAME.to_parquet(),
    "Feather": feather(FRAME),
    "JSON array": FRAME.to_json(orient="records", indent=2).encode(),
    "JSON columns": FRAME.to_json().encode(),
    "workbook": workbook(about=pd.DataFrame({"Exported": ["today"]}), log=FRAME),
    "zip": zipped({"a.csv": CLEAN[: CLEAN.index("\n7,0") + 1], "b": JSONL.split()[1], "_DONE": ""}),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "Y and N": CLEAN.replace(",1,", ",Y,").replace(",0,", ",n,").encode(),
    "dollars": CLEAN.replace("1250.5", '"$1,250.50"').replace("-3", "-$3").encode(),
    "euros": GERMAN.replace("1250,5", "1.250,50 €").replace("-3", "-3,00 €").encode(),
    "a cost": CLEAN.replace("reward", "Cost").replace(",1,", ",-1,").encode(),
    "Ctrl-Z": CLEAN.encode() + b"\x1a",
}


def refusal(tmp_path, content):
    (path := tmp_path / "log.csv").write_bytes(
        content.encode() if type(content) is str else content
    )
    with pytest.raises(InputError) as caught:
        read_log(path)
    message = str(caught.value)
    assert message.startswith(str(path))
    assert "\n" not in message
    return message


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_the_clean_files_result(tmp_path, content):
    (path := tmp_path / "log").write_bytes(content)
    log = read_log(path)
    assert log.items[log.action].tolist() == ["007", "7"]
    assert (log.reward.tolist(), log.propensity.tolist()) == ([1, 0], [0.25, 0.125])
    assert log.schema.categorical == {"city": ("Köln", "Århus")}
    assert log.contexts.tolist() == [[1250.5, 1, 0], [-3, 0, 1]]


REFUSED = {
    "empty": ("", "is empty"),
    "blank": ("\n,,\n", "is empty"),
    "header alone": ("action,reward\n", "no rows"),
    "no reward": ("action,x\n1,2\n", "no log: it has no reward column"),
    "same name": ("action,reward,x,x\n1,1,2,3\n", "two columns are named 'x'"),
    "similar names": ("Action,ACTION,reward\n1,1,2\n", "could be any of"),
    "same key": ('{"action": 1, "reward": 1, "reward": 0}\n', "line 1: .* twice"),
    "cut row": (CLEAN[:-12], "line 3: 3 of 5 cells: the file is cut off"),
    "cut letter": (CLEAN.encode()[:-6], "line 3: .*cut off"),
    "cut UTF-16": (CLEAN.encode("utf-16")[:-3], "line 3: .*cut off"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], "gzip file is cut off"),
    "cut Parquet": (FRAME.to_parquet()[:-9], "Parquet file is cut off"),
    "cut JSON": (JSONL[:-9], "line 2: .*cut off"),
    "short row": (CLEAN.replace(",Köln", ""), "line 2: 4 cells"),
    "long row": (CLEAN.replace("1250.5", "1250,5"), "line 2: 6 cells"),
    "open quote": (CLEAN.replace("Köln", '"Köln'), "line 2: a quote is not closed"),
    "two open quotes": (CLEAN.replace("Köln", '"K').replace("Århus", '"A'), "line 2: a quote"),
    "either mark": (CLEAN.replace("1250.5", '"1,250"'), "line 2: '1,250' .*thousands"),
    "either point": (GERMAN.replace("1250,5", "1.250"), "line 2: '1.250' .*thousands"),
    "line in editor": (
        "Title\n\n" + CLEAN.replace("\n7,0,0.125", "\n\n,,,,\n7,0,2"),
        "line 7: prop",
    ),
    "JSON line": ("\n\n" + JSONL.replace("0.125", "0"), "line 4: propensity 0"),
    "JSON comment": ("# export\n" + JSONL, "line 1: not a whole JSON object"),
    "JSON array": ('[{"action": 1}, 3]', "record 2: not a JSON object"),
    "fenced JSON": ('```\n[\n  {\n "item": 1}\n]\n```\n', "line 1: not a whole JSON object"),
    "deep in JSON": ('[\n{"item": 1},\n{"item" 2}\n]\n', "line 3: not a whole JSON object"),
    "cut zstd": (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-9], "zstd file is cut off"),
    "two sheets": (workbook(a=FRAME, b=FRAME), r"2 sheets could be the table \(a, b\)"),
    "event types": ("action,item_id\nclick,1\nimpression,2\n", "'action' holds .* 'item_id'"),
    "two currencies": ("action,reward\n1,$5\n2,€5\n", "line 2: .*not a number"),
    "Parquet row": (FRAME.assign(propensity=[1, 2]).to_parquet(), "row 2: propensity 2"),
    "pickle": (pickle.dumps(FRAME), "pickle"),
    "zipped pickle": (gzip.compress(pickle.dumps(FRAME)), "pickle"),
    "workbook": (b"PK\x03\x04" + bytes(20), "workbook"),
    "junk in a row": (CLEAN.encode().replace(b"-3", b"\x01\x02\xff"), "line 3: .*damaged"),
    "binary": (bytes(range(256)), "binary"),
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_the_cause_is_named(tmp_path, content, cause):
    assert re.search(cause, refusal(tmp_path, content))


def test_what_is_no_file(tmp_path):
    for source, cause in [(tmp_path / "gone", "No such file"), (tmp_path, "irectory"), (3, "path")]:
        with pytest.raises(InputError, match=cause):
            read_log(source)


def test_a_named_encoding(tmp_path):
    for codec, names, encoding in (("cp932", "赤青緑黒", "cp932"), ("cp1251", "шапк", "cp1251")):
        text = "action,reward\n" + "".join(f"{name},1\n" for name in names)
        (path := tmp_path / codec).write_bytes(text.encode(codec))
        log = read_log(path, encoding=encoding)
        assert "".join(log.items[log.action]) == names
    for encoding, cause in (("utf-8", "line 2: .*encoding="), ("klingon", "not the name of one")):
        with pytest.raises(InputError, match=cause):
            read_log(path, encoding=encoding)


def test_one_odd_id_among_much_ascii(tmp_path):
    item = "é\x1f\x1bb"
    (path := tmp_path / "log").write_bytes(
        ("item,click\n" + "a,1\n" * 3000 + item + ",0\n").encode()
    )
    assert read_log(path).items.tolist() == sorted(["a", item])


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 5000)
    for content in (CLEAN * 100, gzip.compress(CLEAN.encode() * 100)):
        assert "limit of 5,000 bytes" in refusal(tmp_path, content)
    monkeypatch.setattr(read, "MAX_EVENTS", 1)
    assert "2 rows are more than the limit" in refusal(tmp_path, FRAME.to_parquet())


def test_rows_without_their_last_empty_cells(tmp_path):
    (path := tmp_path / "log").write_text("user,view,action,reward\nu,a\nu,a\nu,,b,1\n")
    assert read_log(path).contexts.toarray().tolist() == [[2, 0]]


SAMPLES = [
    *(SAVED[name] for name in ("clean", "titles", "UTF-16 zipped", "JSON Lines", "Parquet")),
    *(SAVED[name] for name in ("JSON array", "JSON columns", "zip", "xz", "euros", "workbook")),
    SAVED["Feather"],
    b'item\tclick\n"a\t1\nb"\t0\n',
    b'item,click\n"a\\"b",1\n',
    b'action,cost,v,o\n1,2,"[1, 2]","{\'a\': 1}"\n',
    b't,u,z,v,a,c,ps,ps-a\n0,0,organic,1,,,,\n1,0,bandit,,1,0,0.5,"[0.5\n 0.5]"\n',
    b"shared |u a:1\n0:1:0.5 |i x\n |i y\n\n",
    b"1:1:0.5 2 'tag| a:2 b\n2:0:0.5 |n:2 c\n",
]


@pytest.mark.parametrize("content", SAMPLES, ids=range(len(SAMPLES)))
@given(at=st.floats(0, 1), cut=st.sampled_from([0, 1, 5, 9999]), junk=st.binary(max_size=2))
@pytest.mark.slow
def test_damage_raises_nothing_else(tmp_path_factory, content, at, cut, junk):
    at = int(at * len(content))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[:at] + junk + content[at + cut :])
    with suppress(InputError):
        read_log(path)
