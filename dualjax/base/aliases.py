"""The types that several folders speak of."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

if TYPE_CHECKING:
    import jax

Array: TypeAlias = Union["jax.Array", np.ndarray]
Scalar: TypeAlias = Array | np.number | float  # one number, which may be traced
PyTree: TypeAlias = Any  # JAX has no static type for these
HParams: TypeAlias = Mapping[str, Any]  # numbers by name; an array or a tracer may stand for one
Range: TypeAlias = tuple[float, float]  # the lowest and the highest value allowed
FilePath: TypeAlias = str | PathLike[str]
