"""How large a file may be."""

import math
import re
from decimal import Decimal
from typing import NamedTuple

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {_prefix: 1000**_power, f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


class Budget(NamedTuple):
    """One of `nbytes`, for the whole file, and `bits_per_weight`, for its tensors."""

    label: str  # as it goes into a file's name
    nbytes: int | None = None
    bits_per_weight: float | None = None


def parse_size(size: str | int) -> Budget:
    """A number of bytes, or one with a unit: 80MB is 80,000,000, and 80MiB is 80 * 2**20."""
    match = re.fullmatch(
        r"(\d{1,18}(?:\.\d{1,18})?)([a-z]*)", label := "".join(str(size).split()), re.I | re.A
    )
    if not match or match[2].lower() not in _UNITS:
        raise ValueError(f"{size!r} is not a size; give a number of bytes, or one such as 80MB or 1.5GiB")
    return Budget(label, nbytes=int(Decimal(match[1]) * _UNITS[match[2].lower()]))


def parse_bits(bits: str | float) -> Budget:
    try:
        value = float(bits)
    except ValueError:
        value = math.nan
    if not 0 < value <= 64:
        raise ValueError(f"{bits!r} is not a number of bits per weight; give one such as 4.5")
    return Budget(f"{value:g}bpw", bits_per_weight=value)
