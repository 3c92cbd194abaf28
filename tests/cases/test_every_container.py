"""One table gives one log and the same recommendations, whatever holds it."""

import datetime
import json
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dualjax
from dualjax.models import Linear

WORDS = [
    "007",
    "7",
    "NA",
    "null",
    "1e3",
    "a,b",
    'x"y',
    '"q"',
    "t\tu",
    "l\nm",
    "é",
    "帽",
    "a\\",
    "-x",
]


def integers(low, high):
    return lambda random: [low + int(n) for n in random.choice(high - low, 4, replace=False)]


def some(make, draw=None):
    return lambda random: [*map(make, (draw or integers(0, 100))(random))]


# Four ids, their type in Arrow, and how one is written as text.
IDS = {
    "small": (integers(-5, 100), pa.int8(), str),
    "above 2^53": (integers(2**53, 2**53 + 6), pa.int64(), str),
    "above 2^63": (integers(2**63, 2**63 + 6), pa.uint64(), str),
    "floats": (some(float), pa.float64(), lambda value: str(int(value))),
    "fractions": (some(lambda n: n + 0.5), pa.float64(), str),
    "decimals": (some(Decimal), pa.decimal128(38, 9), str),
    "long decimals": (some(Decimal, integers(10**20, 10**20 + 6)), pa.decimal128(38, 9), str),
    "zeros": (some("{:07}".format), pa.string(), str),
    "words": (lambda random: random.permutation(WORDS)[:4].tolist(), pa.string(), str),
    "categories": (some("c{}".format), pa.dictionary(pa.int32(), pa.string()), str),
    "bytes": (some(lambda n: b"b%d" % n), pa.binary(), bytes.decode),
    "uuids": (some(lambda n: uuid.UUID(int=n)), pa.uuid(), str),
    "dates": (some(lambda n: datetime.date.fromordinal(739_000 + n)), pa.date32(), str),
}


def containers(folder, columns, table, spell):
    """The table in each form. Text is written from the values, and the rest from Arrow's types."""
    as_json = {
        name: [v if isinstance(v, int | float | None) else spell(v) for v in values]
        for name, values in columns.items()
    }
    text = pd.DataFrame(as_json, dtype=object)
    text.to_csv(folder / "csv", index=False)
    text.to_csv(folder / "tsv", sep="\t")
    records = text.to_dict("records")
    (folder / "lines").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "array").write_text(json.dumps(records, indent=2))
    pq.write_table(table, folder / "parquet", row_group_size=7)
    with pa.ipc.new_file(folder / "feather", table.schema) as writer:
        writer.write(table)
    forms = {path.name: path for path in folder.iterdir()}
    forms |= {"pandas": pd.DataFrame(columns, dtype=object), "dict": columns, "arrow": table}
    forms |= {"typed pandas": table.to_pandas(types_mapper=pd.ArrowDtype)}
    return forms | {"polars": pl.from_arrow(table)}


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
@pytest.mark.parametrize("kind", IDS)
def test_ids_of_every_type_in_every_container(tmp_path, kind, seed):
    (draw, arrow_type, spell), random = IDS[kind], np.random.default_rng([seed, len(kind)])
    ids, picks = draw(random), [random.permutation(20) % 4 for _ in range(3)]
    items, users, shops = ([ids[j] for j in pick] for pick in picks)
    columns = {"item": items, "user": [None, *users[1:]], "shop": shops}
    stored = {name: [getattr(v, "bytes", v) for v in values] for name, values in columns.items()}
    arrays = {name: pa.array(values, arrow_type) for name, values in stored.items()}
    rest = {"click": random.integers(2, size=20).tolist(), "age": random.normal(size=20).tolist()}
    forms = containers(tmp_path, columns | rest, pa.table(arrays | rest), spell)
    policy = None
    for name, source in forms.items():
        log = dualjax.read_log(source, categorical=["shop"])
        assert [*map(str, log.items[log.action])] == [*map(spell, items)], name
        assert [log.user_ids[code] for code in log.user[1:]] == [*map(spell, users[1:])], name
        levels = log.schema.categorical["shop"]
        assert [levels[j] for j in log.contexts[:, 1:].argmax(1)] == [*map(spell, shops)], name
        assert log.contexts[:, 0].tolist() == np.float32(rest["age"]).tolist(), name
        assert log.reward.tolist() == rest["click"], name
        if policy is None:  # it recommends the item that has the shop's id
            same = np.equal.outer(levels, log.items.astype(str))
            weights = np.vstack([np.zeros(4), same], dtype=np.float32)
            policy = dualjax.Policy.from_params(
                Linear(weights, np.zeros(4, np.float32)), log, scale="raw"
            )
        assert [*map(str, policy.recommend(source)[:, 0])] == [*map(spell, shops)], name
