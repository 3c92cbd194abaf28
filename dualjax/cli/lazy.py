"""The modules that import JAX, which takes most of a second, and which half the commands lack."""

from typing import TYPE_CHECKING

import wrapt

if TYPE_CHECKING:
    from dualjax import sim
    from dualjax.workflows import built_in
    from dualjax.workflows import tune as tuning
else:
    sim, built_in, tuning = (
        wrapt.lazy_import(f"dualjax.{name}")
        for name in ("sim", "workflows.built_in", "workflows.tune")
    )

__all__ = ["built_in", "sim", "tuning"]
