"""`dualjax explain`: what matters overall, or why an item was chosen."""

from argparse import Namespace
from typing import Any

import numpy as np

import dualjax
from dualjax.cli.flags import FILE, given
from dualjax.cli.output import as_csv, show, write_text
from dualjax.explaining.plots import figure_format
from dualjax.io import read_contexts
from dualjax.policy import Policy


def print_explanation(policy: Policy, flags: Namespace) -> None:
    if flags.plot is not None:
        figure_format(flags.plot)  # a refusal comes before the work
    how: dict[str, Any] = given(flags, FILE) | {"sides": (flags.items, flags.candidates)}
    contexts = read_contexts(flags.contexts, policy.encoder, **how)
    found: dualjax.Explanation | dualjax.Importance
    if (asked := given(flags, ["rows", "k", "item"])) or contexts.matrix.shape[0] == 1:
        found = dualjax.explain(policy, contexts, items=flags.items, **asked)  # rules read those
    else:
        found = dualjax.importance(policy, contexts, seed=flags.seed)
    if flags.plot is not None:
        found.plot(flags.plot)
    if flags.csv:
        write_text(as_csv(found.to_frame().replace({np.nan: None})))
    else:
        show(found, flags.json, spell_as_flags=False)  # its names are the user's own
