"""The learners that a shop would try first, on the same features of visitor, item and pair.

Each is tuned on held-out requests. On pages each gets the position as a feature, and ranks a
request's candidates as if all stood in the top slot.
"""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dualjax import InputError, Log, Policy
from dualjax.base.backend import cores
from dualjax.data.arrays import HostMatrix
from dualjax.data.catalogue import FeatureTable, candidate_table
from dualjax.data.encoder import catalogue_of, learn_pair_encoder
from dualjax.data.scaling import Scaling, learn_scaling
from dualjax.data.schema import Schema
from dualjax.serving.assortment import Requests
from dualjax.serving.blocks import Block
from dualjax.serving.engine import Scored
from dualjax.serving.requests import as_requests
from experiments.studies.tuned_peers import hold_out

TREE_GRID = {"num_leaves": (15, 63), "min_data_in_leaf": (20, 200), "cat_smooth": (10, 100)}
MAX_MEMBERS = 500
LOGISTIC_GRID = (0.003, 0.03, 0.3)
ADF_SEARCH = (
    ("-l 0.03", "-l 0.005", "-l 0.2"),
    ("-q vi", "-q vi -q vp", ""),
    ("--cb_type mtr", "--cb_type dm"),
    ("--passes 1", "--passes 3"),
)


class Sides(NamedTuple):
    """Raw features, with a row for each pair."""

    visitor: FeatureTable
    item: FeatureTable
    pair: FeatureTable
    id: np.ndarray  # the item's place in the training log's catalogue, or -1


@dataclass(frozen=True, eq=False, repr=False)
class PairPeer(Policy):
    """Its `params` is a function from `Sides` to scores."""

    def _scored(self, contexts: Any, allowed: Any, items: Any, candidates: Any) -> Scored:
        requests = as_requests(self.encoder, contexts, allowed, items, candidates)

        def blocks() -> Iterator[Block]:
            for first in range(0, requests.contexts.shape[0], 2000):
                yield self._block(requests.select(slice(first, first + 2000)))

        return Scored(requests.assortment.items, blocks, deviations=lambda: iter(()))

    def _block(self, requests: Requests) -> Block:
        contexts, (items, features, allowed, pair, pairs, _) = requests
        item, pair = candidate_table(allowed, pair, (contexts.shape[0], len(items)))
        row, own = np.nonzero(item >= 0)[0], item[item >= 0]
        of_pairs = np.zeros((len(row), 0)) if pair is None else pairs[pair[item >= 0]]  # type: ignore[index]
        values = contexts[row], features[own], of_pairs  # type: ignore[index]
        visitor, of_item, of_pair = map(
            FeatureTable, values, (self.schema, *self.encoder.side_schemas)
        )
        score = np.full(item.shape, -np.inf)
        score[item >= 0] = self.params(
            Sides(visitor, of_item, of_pair, np.where(own < self.n_items, own, -1))
        )
        return Block(score, item)


def pair_boosted(log: Log, seed: int) -> Policy:
    """LightGBM with native categories, stopped early, over a grid; with and without item ids.

    For revenue it has the Tweedie loss.
    """
    import lightgbm

    train, held = hold_out(log, seed)
    tables, categories = zip(*(_tree_table(_logged(part)) for part in (train, held)), strict=True)
    objective = "binary" if log.reward.max() <= 1 else "tweedie"
    base = {"objective": objective, "learning_rate": 0.05, "verbosity": -1, "seed": seed}

    def fitted(settings: dict[str, Any], width: int) -> tuple[float, Any, int]:
        named = [j for j in categories[0] if j < width]
        data = (
            lightgbm.Dataset(x[:, :width], part.reward, categorical_feature=named)
            for x, part in zip(tables, (train, held), strict=True)
        )
        stop: list[Any] = [lightgbm.early_stopping(30, verbose=False)]
        model = lightgbm.train(
            base | settings | {"num_threads": cores()},
            next(data),
            1000,
            [next(data)],
            callbacks=stop,
        )
        return min(model.best_score["valid_0"].values()), model, width

    grid = [
        dict(zip(TREE_GRID, values, strict=True))
        for values in itertools.product(*TREE_GRID.values())
    ]
    fits = [fitted(settings, tables[0].shape[1] - 1) for settings in grid]
    chosen = grid[int(np.argmin([each[0] for each in fits]))]
    _, model, width = min([*fits, fitted(chosen, tables[0].shape[1])], key=lambda each: each[0])
    return _peer(log, lambda sides: model.predict(_tree_table(sides)[0][:, :width]), str(chosen))


def pair_logistic(log: Log, seed: int) -> Policy:
    """On scaled numbers, levels and the item's id; with and without all visitor x item products."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    encode, held = _scaler(log), log.folds(5, seed) == 0

    def design(sides: Sides, crossed: float) -> sparse.csr_array:
        x, z, p, own = encode(sides)
        return sparse.hstack(
            [x, z, p, own, *[crossed * _products(x, z)] * bool(crossed)], format="csr"
        )

    def fitted(x: HostMatrix, reward: np.ndarray, strength: float) -> Any:
        with warnings.catch_warnings(action="ignore"):  # of iterations
            return LogisticRegression(C=strength, max_iter=100).fit(x, reward)

    losses = {}
    for crossed in (0.0, 0.3):
        x = design(_logged(log), crossed)
        for strength in LOGISTIC_GRID:
            model = fitted(x[~held], log.reward[~held], strength)
            losses[crossed, strength] = log_loss(log.reward[held], model.predict_proba(x[held]))
    crossed, strength = min(losses, key=losses.__getitem__)
    model = fitted(design(_logged(log), crossed), log.reward, strength)
    return _peer(
        log, lambda s: model.decision_function(design(s, crossed)), f"{crossed=} C={strength}"
    )


def pair_vw(log: Log, seed: int) -> Policy:
    """`--cb_adf` with interactions, searched one axis at a time by its correlation with held-out
    rewards. mtr and dm learn from the shown action alone, so an example lists no other."""
    from vowpalwabbit import Workspace

    if (propensity := log.propensity) is None:
        raise InputError("pair_vw needs propensities, and the log has none")
    encode, held = _scaler(log), log.folds(5, seed) == 0

    def texts(sides: Sides) -> list[tuple[str, str]]:
        x, z, p, own = map(_words, encode(sides), "xzpd")
        return [
            (f"shared |v {a}", f"|i {b} |p {c} |o {d}")
            for a, b, c, d in zip(x, z, p, own, strict=True)
        ]

    def predict(workspace: Any, pairs: list[tuple[str, str]]) -> np.ndarray:
        found = []
        for shared, group in itertools.groupby(pairs, lambda pair: pair[0]):
            found += workspace.predict([shared, *(action for _, action in group)])
        return -np.array(found)

    def learnt(rows: np.ndarray, flags: str) -> Any:
        with (
            tempfile.TemporaryDirectory() as folder,
            (data := Path(folder, "log")).open("w") as file,
        ):
            for j in np.random.default_rng(seed).permutation(rows):
                label = f"0:{-log.reward[j]:g}:{propensity[j]:g}"
                file.write(f"{logged[j][0]}\n{label} {logged[j][1]}\n\n")
            file.flush()
            files = ["-d", str(data), "--cache_file", f"{data}.cache"]
            return Workspace(f"--cb_adf {flags} -b 22 --holdout_off --quiet", arg_list=files)

    logged, choice, errors = (
        texts(_logged(log)),
        [axis[0] for axis in ADF_SEARCH],
        dict[str, float](),
    )
    judged = np.flatnonzero(held)[:10_000]
    for number, axis in enumerate(ADF_SEARCH):
        tried = {c: " ".join([*choice[:number], c, *choice[number + 1 :]]) for c in axis}
        for flags in set(tried.values()) - set(errors):
            found = predict(learnt(np.flatnonzero(~held), flags), [logged[j] for j in judged])
            errors[flags] = -np.nan_to_num(np.corrcoef(found, log.reward[judged])[0, 1])
        choice[number] = axis[int(np.argmin([errors[flags] for flags in tried.values()]))]
    workspace = learnt(np.arange(len(log)), " ".join(choice))
    return _peer(log, lambda sides: predict(workspace, texts(sides)), " ".join(choice))


def _peer(log: Log, score: Callable[[Sides], np.ndarray], note: str) -> Policy:
    """Of the encoder, only the schemas are used, to read requests."""
    return PairPeer(learn_pair_encoder(log.select(slice(100))), score, notes=(note,))


def _logged(log: Log) -> Sides:
    items, pairs = catalogue_of(log)[:2]
    of_pairs = np.zeros((len(log), 0))
    if log.pair is not None:
        of_pairs = pairs.values[log.pair[log.context, log.action] - 1]
    visitor = FeatureTable(log.contexts[log.context], log.schema)
    return Sides(
        visitor,
        items._replace(values=items.values[log.action]),
        pairs._replace(values=of_pairs),
        log.action,
    )


def _tree_table(sides: Sides) -> tuple[np.ndarray, list[int]]:
    """Numbers as they are and each category as a code, with the id last; and the codes' columns."""
    numbers, codes = [], []
    for values, schema in sides[:3]:
        values, start = sparse.csc_array(values), len(schema.numeric)
        numbers.append(values[:, :start].toarray())
        for name, levels in schema.categorical.items():
            own, start = values[:, start : start + len(levels)], start + len(levels)
            if name in schema.forms:  # a column for each tag or word, up to a limit
                numbers.append(own[:, :: 1 + len(levels) // MAX_MEMBERS].toarray())
            else:
                codes.append(own @ np.arange(1, len(levels) + 1) - 1)
    table = np.column_stack([*numbers, *codes, sides.id])
    return table, list(range(table.shape[1] - len(codes) - 1, table.shape[1]))


def _scaler(log: Log) -> Callable[[Sides], list[sparse.csr_array]]:
    """Numbers as z-scores, with gaps filled and flagged; levels and the id as 0/1 columns."""

    def of_numbers(values: HostMatrix, schema: Schema) -> np.ndarray:
        return sparse.csr_array(values)[:, : len(schema.numeric)].toarray()

    def learnt(side: FeatureTable) -> Scaling:
        numbers = of_numbers(*side)
        return learn_scaling(Log.from_arrays(numbers, log.action, log.reward), "standard")

    encoders = [learnt(side) for side in _logged(log)[:3]]

    def encode(sides: Sides) -> list[sparse.csr_array]:
        parts = []
        for encoder, (values, schema) in zip(encoders, sides[:3], strict=True):
            scaled = sparse.csr_array(encoder(of_numbers(values, schema)).clip(-5, 5))
            parts.append(
                sparse.hstack(
                    [scaled, sparse.csr_array(values)[:, len(schema.numeric) :]], format="csr"
                )
            )
        known = np.flatnonzero(sides.id >= 0)
        own = sparse.csr_array(
            (np.ones(len(known)), (known, sides.id[known])), (len(sides.id), log.n_items)
        )
        return [*parts, own]

    return encode


def _products(x: sparse.csr_array, z: sparse.csr_array) -> sparse.csr_array:
    """Each row's outer product."""
    x = x.tocoo()
    spread = sparse.coo_array(z[x.row])
    cell = x.col[spread.row].astype(np.int64) * z.shape[1] + spread.col
    entries = (x.data[spread.row] * spread.data).astype(np.float32), (x.row[spread.row], cell)
    return sparse.csr_array(entries, (x.shape[0], x.shape[1] * z.shape[1]))


def _words(matrix: sparse.csr_array, prefix: str) -> list[str]:
    words = [
        f"{prefix}{j}:{v:.3g}"
        for j, v in zip(matrix.indices.tolist(), matrix.data.tolist(), strict=True)
    ]
    return [" ".join(words[a:b]) for a, b in itertools.pairwise(matrix.indptr)]
