"""The policy file, as docs/file-formats.md describes it."""

from typing import Any

import numpy as np

from dualjax import models
from dualjax.base.aliases import FilePath
from dualjax.base.archive import read_archive, write_archive
from dualjax.base.errors import InputError, check_choice, check_fraction
from dualjax.base.options import SCALES
from dualjax.data.ages import Ages
from dualjax.data.catalogue import Keys
from dualjax.data.curves import Curves
from dualjax.data.encoder import Encoder, PairSource
from dualjax.data.field_map import FieldMap
from dualjax.data.matches import Match
from dualjax.data.ranges import Ranges
from dualjax.data.scaling import Scaling
from dualjax.data.schema import Schema
from dualjax.data.sketch import N_DIGESTS, Sketch, capacity_for
from dualjax.data.versions import Versions
from dualjax.formats import version_3
from dualjax.formats.tree import ADVICE, Reader, Writer
from dualjax.models import additive, feature_maps, funnel, shapes, terms
from dualjax.models.protocol import is_model, is_ours, predict
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Gaussian, ItemGaussian, Posterior
from dualjax.solve.staged_posterior import Stages

POLICY_VERSION = 4
DETAILS = ("method", "hparams", "status", "loss", "iterations", "notes", "trained_on")
TREES = ("encoder", "params", "posterior", "position_bias", "likelihood")
SKETCH_COUNTS = ("n_events", "n_earlier", "n_logs", "capacity")
MAY_HAVE_GAPS = (
    "check", "encoder/item_features", "encoder/constants", "params/check", "pairs/catalogue/data",
)  # fmt: skip
# Files hold these names and the classes' fields, so a change to either needs a migration.
CLASSES: dict[str, type] = models.STORED | {
    models.snake_case(kind.__name__): kind
    for kinds in (
        (Encoder, Schema, Keys, Scaling, FieldMap, Curves, Match, Ages, Ranges),
        (additive.Additive, additive.Fixed, terms.Bias, terms.Main, terms.Cross, terms.Factors),
        (terms.Slopes, feature_maps.Hidden, feature_maps.Projection, feature_maps.Hinges),
        (shapes.Shapes, shapes.Trees, shapes.Ramps, shapes.Bumps, funnel.Funnel, Stages),
        (Posterior, Gaussian, ItemGaussian, Likelihood),
    )
    for kind in kinds
}


def write(path: FilePath, policy: dict[str, Any]) -> None:
    """From the fields of a `Policy`."""
    if not (is_model(params := policy["params"]) or is_ours(params)):
        raise InputError(f"a policy file cannot hold a {type(params).__name__}, which is no model")
    writer = Writer(CLASSES)
    header = {name: policy[name] for name in DETAILS}
    header |= {name: writer.describe(policy[name], name) for name in TREES}
    arrays = writer.arrays | {"check": _probe(policy["encoder"], params)[:, :64]}
    if (seen := policy["training_hashes"]) is not None:
        header["seen"], arrays["seen"] = _packed(seen, policy["posterior"] is not None)
    write_archive(path, "policy", POLICY_VERSION, header, arrays)


def read(path: FilePath, model: object) -> dict[str, Any]:
    """The fields of a `Policy`. `model` is for a user's own; see `tree.Reader`."""
    header, arrays = read_archive(path, "policy", POLICY_VERSION)
    try:
        if not all(np.isfinite(a).all() or n.startswith(MAY_HAVE_GAPS) for n, a in arrays.items()):
            raise ValueError("a weight is not finite")
        if header["version"] == POLICY_VERSION:
            trees = {name: Reader(CLASSES, arrays, model).build(header[name]) for name in TREES}
        else:
            trees = version_3.migrate(header, arrays, model)
        _check(trees["encoder"], trees["params"], arrays.get("check", arrays.get("params/check")))
        details = {name: header[name] for name in DETAILS}
        details |= {"notes": tuple(header["notes"]), "hparams": dict(header["hparams"])}
        seen = _unpacked(header["seen"], arrays["seen"]) if "seen" in header else None
        return trees | details | {"training_hashes": seen}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, MemoryError, RecursionError, TypeError, ValueError) as e:
        raise InputError(f"{path}: damaged policy ({type(e).__name__}: {e})") from None


def _check(encoder: Encoder, params: Any, then: np.ndarray | None) -> None:
    """`then` is what the model gave when it was saved, by which a change to its code shows."""
    if isinstance(visitor := encoder.visitor, Scaling):
        check_choice("scale", visitor.scale, SCALES)
        check_fraction("decay", visitor.decay)
    if then is not None:
        try:
            now, scale = _probe(encoder, params)[:, :64], np.abs(np.nan_to_num(then)).max()
            is_same = np.allclose(now, then, 1e-3, 1e-3 * scale + 1e-6, True)
        except (AttributeError, TypeError, ValueError):
            is_same = False
        if not is_same:
            raise InputError(
                f"its model, {type(params).__name__}, no longer scores as it did when it was "
                f"saved; if its code is the same, {ADVICE}"
            )
    if encoder.item_features is not None:
        shape = 1, encoder.item_features.shape[0] * (_probe(encoder, params).ndim == 2)
    else:
        shape = predict(params, visitor(np.ones((1, encoder.schema.width), np.float32))).shape  # type: ignore[assignment]
    if shape != (1, *encoder.items.shape) or encoder.items.dtype.kind not in "iuU":
        raise ValueError("the weights do not fit the items")


def _probe(encoder: Encoder, model: Any) -> np.ndarray:
    """The scores of two fixed contexts."""

    def fixed(n_rows: int, width: int) -> np.ndarray:
        return (np.arange(n_rows * width, dtype=np.float32).reshape(n_rows, width) % 7 + 1) / 4

    if encoder.item_features is None:
        return np.asarray(predict(model, fixed(2, encoder.widths[0])))
    item, width = Versions.of(encoder.items[:1], encoder.item_features[:1]), encoder.schema.width
    source = PairSource.of(encoder, item, fixed(1, encoder.pair_schema.width))
    first, contexts = np.zeros((2, 1), np.int32), fixed(2, width) * (np.arange(width) < 64)
    return np.broadcast_to(predict(model, *source.inputs(contexts, first, first)), (2, 1))


def _packed(seen: Sketch, has_room: bool) -> tuple[dict[str, Any], np.ndarray]:
    """With room for later logs, so that updates do not make the file grow."""
    parts = seen.hashes, seen.earlier, seen.digests
    size = (seen.capacity or capacity_for(seen.n_events)) + N_DIGESTS if has_room else 0
    counts = {name: int(getattr(seen, name)) for name in SKETCH_COUNTS}
    whole = np.concatenate(parts)
    return counts | {"lengths": [*map(len, parts)]}, np.pad(whole, (0, max(0, size - len(whole))))


def _unpacked(entry: dict[str, Any], whole: np.ndarray) -> Sketch:
    parts = np.split(whole.astype(np.uint64).ravel(), np.cumsum(entry["lengths"]))
    counts: dict[str, Any] = {name: int(entry[name]) for name in SKETCH_COUNTS}
    return Sketch(parts[0], earlier=parts[1], digests=parts[2], **counts)
