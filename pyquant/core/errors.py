"""The error for a weight that cannot be quantized."""

import math
from typing import Any

import numpy as np

from .arrays import Array


class BadValueError(ValueError):
    """`value`, at `index` of the array called `name`, is not finite or is too large for `format`."""

    def __init__(self, index: tuple[int, ...], value: float, format: str, name: str = "x") -> None:
        self.index, self.value, self.format, self.name = index, value, format, name
        fault = f"too large for a {format} scale; rescale the weights, or keep them in floats"
        if not math.isfinite(value):
            fault = "and only finite weights can be quantized"
        super().__init__(f"{name}[{', '.join(map(str, index))}] is {value:g}, {fault}")

    def __reduce__(self) -> tuple[Any, ...]:
        return BadValueError, (self.index, self.value, self.format, self.name)


def worst_value(values: Array) -> int:
    """The flat index of the first value that is not finite or, if all are, of the largest in magnitude."""
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values.astype(np.float64).reshape(-1))
    finite = np.isfinite(sizes)
    return int(sizes.argmax() if finite.all() else finite.argmin())
