"""The sweep on a user's own log, where an offline estimate stands in for the A/B test."""

import json
from pathlib import Path
from typing import Any

from absl import flags

import dualjax
from dualjax.base.errors import check_choice
from dualjax.learners.methods import METHODS, TUNED
from dualjax.losses import Loss
from experiments.runner import flagfiles, store
from experiments.runner.sweep_flags import INCIDENTAL, Protocol


def sweep(values: flags.FlagValues, protocol: Protocol, folder: Path) -> None:
    candidates: dict[str, dict[str, Any]] = {}
    for method in values.methods:
        check_choice("--methods, with --log,", method, METHODS)
        candidates[method] = dict(protocol.options) if isinstance(METHODS[method], Loss) else {}
        if method in TUNED:
            candidates[method][TUNED[method]] = values[TUNED[method]].value
    log = dualjax.read_log(values.log)
    print(log, *log.notes, sep="\n")
    if values.dry_run:
        print(*(f"{method}: {grid or 'defaults'}" for method, grid in candidates.items()), sep="\n")
        return
    with store.claim(folder, {"log": f"(the log of fingerprint {log.fingerprint})"}):
        tuned = dualjax.tune(log, candidates)
        tuned.policy.save(folder / "best.policy")
        store.write_text(folder / "results.csv", tuned.to_frame().to_csv(index=False))
        store.write_text(
            folder / "evaluation.json", json.dumps(tuned.evaluation.to_dict(), indent=1)
        )
        store.write_text(folder / "flags.cfg", flagfiles.serialise(values, INCIDENTAL))
    print(f"{tuned}\n\nWrote results.csv, evaluation.json and best.policy to {folder}")
