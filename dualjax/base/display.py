"""How results print, in a terminal and in a notebook."""

from typing import Any

import pandas as pd

_format = "{:.5g}".format


class Table:
    """A result that is a list of rows."""

    def _rows(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def to_frame(self) -> pd.DataFrame:
        """The result as a pandas DataFrame."""
        return pd.DataFrame(self._rows())

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False, float_format=_format, max_rows=60)

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(index=False, float_format=_format, max_rows=60, border=0)
