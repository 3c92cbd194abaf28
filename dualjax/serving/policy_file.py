"""The policy file, as docs/file-formats.md describes it."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np

from dualjax import models
from dualjax.base.aliases import Array, FilePath
from dualjax.base.archive import read_archive, write_archive
from dualjax.base.errors import InputError, check_choice, check_fraction
from dualjax.base.options import SCALES
from dualjax.data.encoder import Encoder
from dualjax.data.pair_encoder import PairEncoder, PairSource
from dualjax.data.sketch import N_DIGESTS, Sketch, capacity_for
from dualjax.models.pair_posterior import PairPosterior
from dualjax.models.posterior import Posterior
from dualjax.models.protocol import is_model
from dualjax.serving import own_model, pair_file
from dualjax.serving.own_model import Probe
from dualjax.serving.scorer import Scorer

POLICY_VERSION = 3
DETAILS = ("method", "hparams", "status", "loss", "iterations", "notes", "trained_on")
ENCODER_ARRAYS = ("shift", "factor", "embedding", "fill", "gaps", "order")
SKETCH_COUNTS = ("n_events", "n_earlier", "n_logs", "capacity")
MAY_HAVE_GAPS = ("params/check", "pairs/catalogue/data")


def write(path: FilePath, policy: dict[str, Any]) -> None:
    """From the fields of a `Policy`."""
    (encoder, params), posterior = policy["scorer"], policy["posterior"]
    model = next((name for name, kind in models.STORED.items() if type(params) is kind), None)
    if model is not None and not isinstance(params, models.Blend | models.Updated):  # nested
        weights = params._asdict()
    elif is_model(params):
        model, weights = own_model.take_apart(params, _probe(encoder, policy))
    else:
        raise InputError(f"a policy file cannot hold a {type(params).__name__}, which is no model")
    header = {"model": model, **{name: policy[name] for name in DETAILS}}
    header |= {"schema": asdict(policy["schema"]), "items": policy["items"].tolist()}
    groups = {"params/": weights, "": {"position_bias": policy["position_bias"]}}
    if isinstance(encoder, PairEncoder):
        header["pairs"], groups["pairs/"] = pair_file.describe_encoder(
            encoder, policy["item_features"]
        )
    else:
        header |= {name: getattr(encoder, name) for name in ("scale", "decay", "length", "n_ids")}
        groups["features/"] = {name: getattr(encoder, name) for name in ENCODER_ARRAYS}
    if isinstance(posterior, PairPosterior):
        groups["posterior/"] = pair_file.posterior_arrays(posterior)
    elif posterior is not None:
        groups["posterior/"] = {
            each.name: getattr(posterior, each.name) for each in fields(posterior)
        }
    if policy["seen"] is not None:
        header["seen"], groups[""]["seen"] = _packed(policy["seen"], posterior is not None)
    arrays = {prefix + name: a for prefix, group in groups.items() for name, a in group.items()}
    present = {name: array for name, array in arrays.items() if array is not None}
    write_archive(path, "policy", POLICY_VERSION, header, present)


def read(path: FilePath, model: object) -> dict[str, Any]:
    """The fields of a `Policy`. `model` is for a user's own; see `own_model.rebuild`."""
    header, arrays = read_archive(path, "policy", POLICY_VERSION)
    try:
        if not all(np.isfinite(a).all() for name, a in arrays.items() if name not in MAY_HAVE_GAPS):
            raise ValueError("a weight is not finite")
        return _rebuild(header, arrays, model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path}: damaged policy ({type(error).__name__}: {error})") from None


def _rebuild(header: dict[str, Any], arrays: dict[str, Any], model: object) -> dict[str, Any]:
    def group(prefix: str) -> dict[str, Any]:
        return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}

    policy: dict[str, Any] = {name: header[name] for name in DETAILS} | {
        "notes": tuple(header["notes"]),
        "hparams": dict(header["hparams"]),
        "items": (items := np.array(header["items"])),
        "schema": pair_file.rebuild_schema(header["schema"]),
        "position_bias": arrays.get("position_bias"),
    }
    encoder: Encoder | PairEncoder
    if "pairs" in header:
        encoder, policy["item_features"] = pair_file.rebuild_encoder(
            header["pairs"], group("pairs/")
        )
    else:
        check_choice("scale", header["scale"], SCALES)
        check_fraction("decay", header["decay"])
        later = {name: header.get(name, 0) for name in ("length", "n_ids")}  # none in version 1
        encoder = Encoder(header["scale"], header["decay"], **later, **group("features/"))
    probe = _probe(encoder, policy)
    if isinstance(kind := header["model"], str):
        params = models.STORED[kind](**group("params/"))
    else:
        params = own_model.rebuild(kind, group("params/"), probe, model)
    if (unsure := group("posterior/")) and header["version"] > 2:  # which could not be updated
        is_of_pairs = "pairs" in header
        policy["posterior"] = (
            pair_file.rebuild_posterior(unsure) if is_of_pairs else Posterior(**unsure)
        )
    if "seen" in header:
        policy["seen"] = _unpacked(header["seen"], arrays["seen"].astype(np.uint64).ravel())
    elif "n_seen" in header:
        policy["seen"] = Sketch(arrays["seen"].astype(np.uint64).ravel(), header["n_seen"])
    scorer = Scorer(encoder, params)
    if isinstance(encoder, PairEncoder):
        shape = 1, policy["item_features"].shape[0] * (probe(params).ndim == 2)
    else:
        shape = scorer(np.ones((1, policy["schema"].width), np.float32)).shape  # type: ignore[assignment]
    if shape != (1, *items.shape) or items.dtype.kind not in "iuU":
        raise ValueError("the weights do not fit the items")
    return policy | {"scorer": scorer}


def _packed(seen: Sketch, is_updatable: bool) -> tuple[dict[str, Any], np.ndarray]:
    parts = seen.hashes, seen.earlier, seen.digests
    size = (seen.capacity or capacity_for(seen.n_events)) + N_DIGESTS if is_updatable else 0
    counts = {name: int(getattr(seen, name)) for name in SKETCH_COUNTS}
    whole = np.concatenate(parts)
    return counts | {"lengths": [*map(len, parts)]}, np.pad(whole, (0, max(0, size - len(whole))))


def _unpacked(entry: dict[str, Any], whole: np.ndarray) -> Sketch:
    hashes, earlier, digests, _ = np.split(whole, np.cumsum(entry["lengths"]))
    counts: dict[str, Any] = {name: int(entry[name]) for name in SKETCH_COUNTS}
    return Sketch(hashes, earlier=earlier, digests=digests, **counts)


def _probe(encoder: Encoder | PairEncoder, policy: dict[str, Any]) -> Probe:
    """What gives a model's scores of two fixed contexts."""
    width = policy["schema"].width

    def fixed(n_rows: int, n_columns: int) -> np.ndarray:
        return (
            np.arange(n_rows * n_columns, dtype=np.float32).reshape(n_rows, n_columns) % 7 + 1
        ) / 4

    def of_items(model: Any) -> Array:
        assert isinstance(encoder, Encoder)
        return Scorer(Encoder(), model)(fixed(2, encoder.width(width)))

    def of_pairs(model: Any) -> Array:
        assert isinstance(encoder, PairEncoder)
        items = encoder.of_items(policy["item_features"][:1], policy["items"][:1])
        source = PairSource(encoder, items, fixed(1, encoder.pair_schema.width))
        first, contexts = np.zeros((2, 1), np.int32), fixed(2, width) * (np.arange(width) < 64)
        return Scorer(encoder, model).pairs(*source.inputs(contexts, first, first))

    return of_pairs if isinstance(encoder, PairEncoder) else of_items
