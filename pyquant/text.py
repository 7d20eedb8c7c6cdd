"""Reports as text and as JSON. Users' text is only ever shown as text."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain(value: Any) -> Any:
    """`value` in the types that JSON has."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN or infinity
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def to_json(report: Any) -> str:
    return json.dumps(plain(report), indent=2, allow_nan=False)
