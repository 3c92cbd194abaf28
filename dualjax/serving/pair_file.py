"""What a policy that scores pairs adds to the policy file."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy import sparse

from dualjax.data.arrays import HostMatrix
from dualjax.data.catalogue import Keys
from dualjax.data.curves import Curves
from dualjax.data.pair_encoder import Match, PairEncoder
from dualjax.data.schema import Schema
from dualjax.data.side_encoder import SideEncoder
from dualjax.models.crossed_towers import CrossedTowers
from dualjax.models.pair_posterior import PairPosterior
from dualjax.models.positioned import Positioned

SIDES = ("visitor", "item", "pair")
SIDE_ARRAYS = ("numeric", "place", "factor", "codes", "field")
Arrays = Mapping[str, np.ndarray]


def describe_encoder(encoder: PairEncoder, features: HostMatrix) -> tuple[dict[str, Any], Arrays]:
    """The header's entry and the arrays, with the raw `features` of the policy's items."""
    header = {
        "fields": [getattr(encoder, side).names for side in SIDES],
        "matches": [match.name for match in encoder.matches],
        "ids": encoder.ids.tolist(),
        "schemas": [asdict(schema) for schema in encoder.side_schemas],
        "keys": encoder.keys,
    }
    table = sparse.csr_array(features)
    arrays = {f"catalogue/{name}": getattr(table, name) for name in ("data", "indices", "indptr")}
    arrays |= {f"matches/{j}": match.twin for j, match in enumerate(encoder.matches)}
    for name in SIDES:
        side: SideEncoder = getattr(encoder, name)
        own = {array: getattr(side, array) for array in SIDE_ARRAYS} | side.curves._asdict()
        arrays |= {f"{name}/{array}": values for array, values in own.items()}
    return header, arrays


def rebuild_encoder(header: dict[str, Any], arrays: Arrays) -> tuple[PairEncoder, HostMatrix]:
    sides = [
        SideEncoder(
            curves=Curves(*(arrays[f"{name}/{array}"] for array in Curves._fields)),
            names=tuple(fields),
            **{array: arrays[f"{name}/{array}"] for array in SIDE_ARRAYS},
        )
        for name, fields in zip(SIDES, header["fields"], strict=True)
    ]
    matches = tuple(Match(n, arrays[f"matches/{j}"]) for j, n in enumerate(header["matches"]))
    item_schema, pair_schema = map(rebuild_schema, header["schemas"])
    ids, keys = np.array(header["ids"], str), Keys(*header["keys"])
    parts = tuple(arrays[f"catalogue/{name}"] for name in ("data", "indices", "indptr"))
    table = sparse.csr_array(parts, (len(parts[2]) - 1, item_schema.width))
    table.check_format()
    return PairEncoder(*sides, matches, ids, item_schema, pair_schema, keys), table  # type: ignore[call-arg,arg-type]


def rebuild_schema(stored: dict[str, Any]) -> Schema:
    levels = {name: tuple(values) for name, values in stored["categorical"].items()}
    dropped = tuple(map(int, stored.get("dropped", ())))
    return Schema(stored["kind"], tuple(stored["numeric"]), levels, stored.get("user"), dropped)


def posterior_arrays(posterior: PairPosterior) -> dict[str, np.ndarray]:
    arrays = {"unit": posterior.unit}
    for name, (model, slots) in zip(posterior._fields, posterior[:3], strict=False):
        arrays |= {f"{name}/{part}": w for part, w in (model._asdict() | {"slots": slots}).items()}
    return arrays


def rebuild_posterior(arrays: Arrays) -> PairPosterior:
    def tree(name: str) -> Positioned:
        model = CrossedTowers(*(arrays[f"{name}/{part}"] for part in CrossedTowers._fields))
        return Positioned(model, arrays[f"{name}/slots"])

    return PairPosterior(
        tree("hessian"), tree("information"), tree("prior_variance"), arrays["unit"]
    )
