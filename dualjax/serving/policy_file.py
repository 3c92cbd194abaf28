"""The policy file, as docs/file-formats.md describes it."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from dualjax import models
from dualjax.base.aliases import FilePath
from dualjax.base.archive import read_archive, write_archive
from dualjax.base.errors import InputError, check_choice, check_fraction
from dualjax.base.options import SCALES
from dualjax.data.encoder import Encoder
from dualjax.data.schema import Schema
from dualjax.data.sketch import Sketch
from dualjax.models.posterior import Posterior
from dualjax.serving import own_model
from dualjax.serving.scorer import Scorer

POLICY_VERSION = 2
DETAILS = ("method", "hparams", "status", "loss", "iterations", "notes", "trained_on")
ENCODER_ARRAYS = ("shift", "factor", "embedding", "fill", "gaps")


def write(
    path: FilePath, scorer: Scorer, items: np.ndarray, schema: Schema, details: dict[str, Any]
) -> None:
    encoder, params = scorer
    model = next((name for name, kind in models.STORED.items() if type(params) is kind), None)
    if model is not None and not isinstance(params, models.Blend):  # which holds other models
        weights = params._asdict()  # type: ignore[union-attr]
    elif hasattr(params, "embed"):
        model, weights = own_model.take_apart(params, encoder.width(schema.width))  # type: ignore[arg-type]
    else:
        raise InputError(f"a policy file cannot hold a {type(params).__name__}, which is no model")
    header = {
        "model": model,
        "scale": encoder.scale,
        "decay": encoder.decay,
        "length": encoder.length,
        "n_ids": encoder.n_ids,
        **{name: details[name] for name in DETAILS},
        "schema": asdict(schema),
        "items": items.tolist(),
    }
    arrays = {f"params/{name}": array for name, array in weights.items()}
    arrays |= {f"features/{name}": getattr(encoder, name) for name in ENCODER_ARRAYS}
    if details["posterior"] is not None:
        arrays |= {f"posterior/{name}": a for name, a in details["posterior"]._asdict().items()}
    if details["seen"] is not None:
        arrays["seen"], header["n_seen"] = details["seen"]
    present = {name: array for name, array in arrays.items() if array is not None}
    write_archive(path, "policy", POLICY_VERSION, header, present)


def read(path: FilePath, model: object) -> tuple[Scorer, np.ndarray, Schema, dict[str, Any]]:
    """`model` is for a file that holds a user's own; see `own_model.rebuild`."""
    header, arrays = read_archive(path, "policy", POLICY_VERSION)

    def group(prefix: str) -> dict[str, np.ndarray]:
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

    try:
        check_choice("scale", header["scale"], SCALES)
        check_fraction("decay", header["decay"])
        fields = {name: header.get(name, 0) for name in ("length", "n_ids")}  # none in version 1
        fields |= group("features/")
        encoder = Encoder(header["scale"], header["decay"], **fields)
        items, stored = np.array(header["items"]), header["schema"]
        levels = {name: tuple(values) for name, values in stored["categorical"].items()}
        schema = Schema(stored["kind"], tuple(stored["numeric"]), levels, stored.get("user"))
        schema = replace(schema, dropped=tuple(map(int, stored.get("dropped", ()))))
        details = {name: header[name] for name in DETAILS} | {"notes": tuple(header["notes"])}
        details["hparams"] = dict(header["hparams"])
        if isinstance(kind := header["model"], str):
            params = models.STORED[kind](**group("params/"))
        else:
            params = own_model.rebuild(kind, group("params/"), encoder.width(schema.width), model)
        scorer, unsure = Scorer(encoder, params), group("posterior/")
        details["posterior"] = Posterior(**unsure) if unsure else None
        if "n_seen" in header:
            details["seen"] = Sketch(arrays["seen"].astype(np.uint64).ravel(), header["n_seen"])
        probe = scorer(np.ones((1, schema.width), np.float32))
        if probe.shape != (1, *items.shape) or items.dtype.kind not in "iuU":
            raise ValueError("the weights do not fit the items")
        if not all(np.isfinite(a).all() for name, a in arrays.items() if name != "params/check"):
            raise ValueError("a weight is not finite")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged policy ({type(error).__name__}: {error})") from None
    return scorer, items, schema, details
