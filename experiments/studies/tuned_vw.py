"""Vowpal Wabbit's `--cb`, with the search that its users would run."""

import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from dualjax import Log, Policy
from dualjax.base.errors import InputError
from dualjax.data.arrays import HostMatrix
from dualjax.data.encoder import Encoder
from dualjax.data.scaling import learn_scaling
from experiments.studies.tuned_peers import held_out_value, hold_out

# One axis at a time, keeping the best of each. The search starts from each one's first value.
SEARCH = {
    "learning rate": ("-l 0.03", "-l 0.003", "-l 0.5"),
    "reduction": ("--cb_type mtr", "--cb_type dr"),
    "passes": ("--passes 1", "--passes 4"),
    "interactions": ("", "-q xx"),
}
MAX_PRODUCTS = 5e8  # events x items x pairs of a context's features, for interactions to be tried


@dataclass(frozen=True, eq=False)
class Wabbit:
    """A trained workspace. It gives the item of its choice a score of 1."""

    workspace: Any
    n_items: int

    def scores(self, inputs: HostMatrix) -> np.ndarray:
        chosen = [self.workspace.predict(text) - 1 for text in _texts(inputs)]
        return np.eye(self.n_items, dtype=np.float32)[chosen]


def vowpal_wabbit(log: Log, seed: int) -> Policy:
    """Searches by held-out SNIPS, and then learns from the whole log."""
    if log.propensity is None:
        raise InputError("vowpal_wabbit needs propensities, and the log has none")
    encoder = learn_scaling(log, "sqrt" if log.schema.kind == "views" else "standard")
    training, held = hold_out(log, seed)
    inputs, judged = encoder(training.contexts), encoder(held.contexts)
    n_values = sparse.csr_array(inputs).nnz / inputs.shape[0]
    search = dict(SEARCH)
    if len(log) * log.n_items * n_values**2 / 2 > MAX_PRODUCTS:
        del search["interactions"]
    best = {axis: choices[0] for axis, choices in search.items()}
    values: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        data = _write(training, inputs, Path(folder, "training"), seed)
        for axis, choices in search.items():
            tried = {choice: " ".join((best | {axis: choice}).values()) for choice in choices}
            for flags in set(tried.values()) - set(values):
                values[flags] = held_out_value(
                    held, _learn(data, log.n_items, flags).scores(judged)
                )
            best[axis] = max(choices, key=lambda choice, tried=tried: values[tried[choice]])  # type: ignore[misc]
        flags = " ".join(best.values()).strip()
        data = _write(log, encoder(log.contexts), Path(folder, "whole"), seed)
        model = _learn(data, log.n_items, flags)
    return Policy(Encoder.of(log, encoder), model, notes=(flags,))


def _learn(data: Path, n_items: int, flags: str) -> Wabbit:
    from vowpalwabbit import Workspace

    files = ["-d", str(data), "--cache_file", f"{data}.cache"]
    return Wabbit(
        Workspace(f"--cb {n_items} {flags} -b 22 --holdout_off --quiet", arg_list=files), n_items
    )


def _write(log: Log, inputs: HostMatrix, path: Path, seed: int) -> Path:
    """The events in random order, with minus the reward as their cost."""
    assert log.propensity is not None
    texts, order = _texts(inputs), np.random.default_rng(seed).permutation(len(log))
    columns = (c[order].tolist() for c in (log.action, log.reward, log.propensity, log.context))
    with path.open("w") as file:
        for action, reward, propensity, context in zip(*columns, strict=True):
            file.write(f"{action + 1}:{-reward:g}:{propensity:g} {texts[context]}\n")
    return path


def _texts(inputs: HostMatrix) -> list[str]:
    x = sparse.csr_array(inputs if sparse.issparse(inputs) else np.asarray(inputs))
    entries = [
        f"f{j}:{value:.4g}" for j, value in zip(x.indices.tolist(), x.data.tolist(), strict=True)
    ]
    return ["|x " + " ".join(entries[a:b]) for a, b in itertools.pairwise(x.indptr)]
