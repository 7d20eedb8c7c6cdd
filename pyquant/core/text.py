"""Reports as text. Users' text is only ever shown as text."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def some(names: Sequence[str], noun: str = "tensor") -> str:
    """As in "5 tensors (a, b, c, ...)"."""
    listed = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
    return f"{len(names)} {noun}{'s' * (len(names) != 1)} ({listed})"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN or infinity
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def to_json(report: Any) -> str:
    return json.dumps(_plain(report), indent=2, allow_nan=False)
