"""Logs and contexts from files, and back."""

from typing import Any

import pandas as pd

from dualjax.io import stream
from dualjax.io.roles import Options
from dualjax.io.sheet import from_frame
from dualjax.log import Log


def read_log(source: Any, *, n_items: int | None = None) -> Log:
    """Reads RecoGym's frame or its CSV."""
    if isinstance(source, Log):
        return source
    if not isinstance(source, pd.DataFrame):
        source = pd.read_csv(source, dtype=str, keep_default_na=False)
    sheet, options = from_frame(source), Options(n_items=n_items)
    return stream.read_stream(sheet, stream.stream_roles(sheet, options) or {}, options)
