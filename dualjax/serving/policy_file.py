"""The policy file, as docs/file-formats.md describes it."""

import os
from dataclasses import asdict
from typing import Any

import numpy as np

from dualjax import models
from dualjax.base.archive import read_archive, write_archive
from dualjax.base.errors import InputError, check_choice, check_fraction
from dualjax.data.encoder import SCALES, Encoder
from dualjax.data.schema import Schema

POLICY_VERSION = 1
DETAILS = ("method", "hparams", "status", "loss", "iterations", "notes", "trained_on")
MODELS: dict[str, Any] = {
    "linear": models.Linear,
    "low_rank": models.LowRank,
    "mlp": models.MLP,
    "lower_bound": models.LowerBound,
}
FEATURE_ARRAYS = ("shift", "factor", "embedding")


def write(
    path: str | os.PathLike[str],
    features: Encoder,
    params: Any,
    items: np.ndarray,
    schema: Schema,
    details: dict[str, Any],
) -> None:
    model = next((name for name, kind in MODELS.items() if type(params) is kind), None)
    if model is None:
        raise InputError(f"a policy file cannot hold a model of type {type(params).__name__}")
    header = {
        "model": model,
        "scale": features.scale,
        "decay": features.decay,
        **details,
        "schema": asdict(schema),
        "items": items.tolist(),
    }
    arrays = {f"params/{name}": array for name, array in params._asdict().items()}
    arrays |= {f"features/{name}": getattr(features, name) for name in FEATURE_ARRAYS}
    present = {name: array for name, array in arrays.items() if array is not None}
    write_archive(path, "policy", POLICY_VERSION, header, present)


def read(path: str | os.PathLike[str]) -> tuple[Encoder, Any, np.ndarray, Schema, dict[str, Any]]:
    header, arrays = read_archive(path, "policy", POLICY_VERSION)

    def group(prefix: str) -> dict[str, np.ndarray]:
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

    try:
        check_choice("scale", header["scale"], SCALES)
        check_fraction("decay", header["decay"])
        features = Encoder(header["scale"], header["decay"], **group("features/"))
        params = MODELS[header["model"]](**group("params/"))
        items, stored = np.array(header["items"]), header["schema"]
        levels = {name: tuple(values) for name, values in stored["categorical"].items()}
        schema = Schema(stored["kind"], tuple(stored["numeric"]), levels)
        details = {name: header[name] for name in DETAILS} | {"notes": tuple(header["notes"])}
        details["hparams"] = dict(header["hparams"])
        probe = models.scores(params, features(np.ones((1, schema.width), np.float32)))
        if probe.shape != (1, *items.shape) or items.dtype.kind not in "iuU":
            raise ValueError("the weights do not fit the items")
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("a weight is not finite")
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged policy ({type(error).__name__}: {error})") from None
    return features, params, items, schema, details
