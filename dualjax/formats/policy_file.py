"""The policy file, as docs/file-formats.md describes it."""

import io
from typing import Any

import numpy as np

from dualjax import models
from dualjax.base.aliases import FilePath
from dualjax.base.archive import array_of, read_archive, write_archive
from dualjax.base.errors import InputError, check_choice, check_fraction, warn_of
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
from dualjax.data.sketch import MAX_HOURS, N_DIGESTS, Sketch, capacity_for, digest, run_hashes
from dualjax.data.versions import Versions
from dualjax.formats import privacy, version_3
from dualjax.formats.keys import Key, key_for_saving, key_path, keys_beside
from dualjax.formats.tree import ADVICE, Reader, Writer
from dualjax.models import additive, feature_maps, funnel, shapes, terms
from dualjax.models.protocol import is_model, is_ours, predict
from dualjax.serving.rules import item_columns, read_rules
from dualjax.solve.likelihood import Likelihood
from dualjax.solve.posterior import Gaussian, ItemGaussian, Posterior, Rest
from dualjax.solve.staged_posterior import Stages

POLICY_VERSION = 4
DETAILS = ("method", "hparams", "status", "loss", "iterations", "notes", "trained_on")
TREES = ("encoder", "params", "posterior", "position_bias", "likelihood")
RUN_STEP = 32  # so the runs that are stored in the clear lie end to end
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
        (Posterior, Gaussian, ItemGaussian, Rest, Likelihood),
    )
    for kind in kinds
}


def write(path: FilePath, policy: dict[str, Any]) -> None:
    """From the fields of a `Policy`."""
    params, seen = policy["params"], policy["training_hashes"]
    if not (is_model(params) or is_ours(params)):
        raise InputError(f"a policy file cannot hold a {type(params).__name__}, which is no model")
    key = key_for_saving(path)
    policy = policy | {"encoder": privacy.sealed(policy["encoder"], seen and seen.common, key)}
    header, exact = _described(policy)
    coarse = {"posterior": privacy.with_coarse_curvature(policy["posterior"])}
    arrays = _described(policy | coarse)[1]
    if seen is not None:
        header["seen"], exact["seen"] = _packed(seen, policy["posterior"] is not None)
        if len(seen.hours):
            exact["hours"] = np.pad(seen.hours, ((0, MAX_HOURS - len(seen.hours)), (0, 0)))
        arrays |= _coarse(seen, len(exact["seen"]))
    secrets = {n: a for n, a in exact.items() if not np.array_equal(a, arrays.get(n, ()), True)}
    arrays |= {f"sealed/{name}": _sealed(a, key) for name, a in secrets.items()}
    if policy["rules"]:
        header["rules"] = {"declared": policy["rules"], "items": policy["item_facts"]}
    arrays["check"] = _probe(policy["encoder"], params)[:, :64]
    write_archive(path, "policy", POLICY_VERSION, header | {"key": key.name}, arrays)


def read(path: FilePath, model: object) -> dict[str, Any]:
    """The fields of a `Policy`. `model` is for a user's own; see `tree.Reader`."""
    header, arrays = read_archive(path, "policy", POLICY_VERSION)
    try:
        keys = keys_beside(path)
        if (key := keys.get(header.get("key", ""))) is not None:
            secrets = (name for name in arrays if name.startswith("sealed/"))
            arrays |= {n.removeprefix("sealed/"): _opened(arrays[n], key) for n in secrets}
        if not all(np.isfinite(a).all() or n.startswith(MAY_HAVE_GAPS) for n, a in arrays.items()):
            raise ValueError("a weight is not finite")
        if header["version"] == POLICY_VERSION:
            trees = {name: Reader(CLASSES, arrays, model).build(header[name]) for name in TREES}
        else:
            trees = version_3.migrate(header, arrays, model)
        _check(trees["encoder"], trees["params"], arrays.get("check", arrays.get("params/check")))
        details = {name: header[name] for name in DETAILS} | {"reward": header.get("reward")}
        details |= {"notes": tuple(header["notes"]), "hparams": dict(header["hparams"])}
        seen = _unpacked(header["seen"], arrays) if "seen" in header else None
        if seen is not None and "key" in header:
            seen = seen._replace(common=frozenset(privacy.levels_of(trees["encoder"].schema)))
        trees["encoder"] = privacy.opened(trees["encoder"], keys)
        if lacking := privacy.lacking_keys(trees["encoder"], keys):
            cause = f"{path}: without {key_path(path, min(lacking.values()))}"
            note = f"{cause}, its ids and rare values of {', '.join(lacking)} count as unknown"
            warn_of([note])
        return trees | details | {"training_hashes": seen} | _rules_in(header)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, MemoryError, RecursionError, TypeError, ValueError) as e:
        raise InputError(f"{path}: damaged policy ({type(e).__name__}: {e})") from None


def _rules_in(header: dict[str, Any]) -> dict[str, Any]:
    if (entry := header.get("rules")) is None:
        return {}
    rules = read_rules(dict(entry["declared"]))
    return {"rules": rules, "item_facts": {n: dict(entry["items"][n]) for n in item_columns(rules)}}


def _described(policy: dict[str, Any]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    writer = Writer(CLASSES)
    trees = {name: writer.describe(policy[name], name) for name in TREES}
    return {name: policy[name] for name in (*DETAILS, "reward")} | trees, writer.arrays


def _sealed(array: np.ndarray, key: Key) -> np.ndarray:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return np.frombuffer(key.seal(file.getvalue()), np.uint8)


def _opened(sealed: np.ndarray, key: Key) -> np.ndarray:
    return array_of(key.open(sealed.tobytes()))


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
    if isinstance(model, models.TwoStage):  # its own would jump where rounding breaks a tie
        return np.vstack([_probe(encoder, part) for part in model.parts])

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
    counts: dict[str, Any] = {name: int(getattr(seen, name)) for name in SKETCH_COUNTS}
    counts |= {"awaited": seen.awaited} if seen.awaited else {}
    whole = np.concatenate(parts)
    return counts | {"lengths": [*map(len, parts)]}, np.pad(whole, (0, max(0, size - len(whole))))


def _coarse(seen: Sketch, room: int) -> dict[str, np.ndarray]:
    """What finds whole logs and long runs of rows again without the key. Zeros fill their room."""
    n_runs = room // RUN_STEP + 1
    runs = run_hashes(np.append(seen.earlier, seen.hashes))[1]
    runs = np.append(seen.runs, runs[::RUN_STEP])[-n_runs:]
    digests = seen.digests if len(seen.digests) else digest(seen.hashes)
    return {
        "coarse/runs": np.pad(runs, (0, n_runs - len(runs))),
        "coarse/digests": np.pad(digests, (0, N_DIGESTS - len(digests))),
    }


def _unpacked(entry: dict[str, Any], arrays: dict[str, np.ndarray]) -> Sketch:
    counts: dict[str, Any] = {name: int(entry[name]) for name in SKETCH_COUNTS}
    counts["awaited"] = float(entry.get("awaited", 0))
    if "hours" in arrays:
        hours = arrays["hours"].astype(np.uint64).reshape(-1, 3)
        counts["hours"] = hours[hours[:, 0] > 0]
    if "seen" not in arrays:  # the key is missing
        counts |= {name: np.trim_zeros(arrays[f"coarse/{name}"]) for name in ("runs", "digests")}
        return Sketch(np.zeros(0, np.uint64), **counts)
    parts = np.split(arrays["seen"].astype(np.uint64).ravel(), np.cumsum(entry["lengths"]))
    return Sketch(parts[0], earlier=parts[1], digests=parts[2], **counts)
