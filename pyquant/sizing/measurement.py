"""What running a model shows about its tensors, and keeping that in a file."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..core.arrays import Array, Floats
from ..files import load, save


@dataclass
class Sensitivity:
    """Of one tensor."""

    parameter: str  # tensors that share one run as one matrix, and so get one type
    importance: Floats  # (experts, columns)
    losses: dict[str, float] = field(default_factory=dict)  # the KL divergence that each type would add
    first_token: float = 1.0  # how much an error on a chunk's first token matters, against one on any other
    hessian: Floats | None = None  # an embedding's; those of other tensors are gathered as they are fitted
    # For feedback across rows: the order and the Cholesky factor of each head's rows.
    row_orders: Array | None = None
    row_factors: Floats | None = None


Measurement = dict[str, Sensitivity]


def save_measurement(path: Path, measurement: Measurement) -> None:
    arrays, rest = dict[str, Array](), {}
    for index, (name, sensitivity) in enumerate(measurement.items()):
        fields = vars(sensitivity)
        arrays |= {f"{index}.{key}": value for key, value in fields.items() if isinstance(value, np.ndarray)}
        rest[name] = {key: value for key, value in fields.items() if not isinstance(value, np.ndarray)}
    save(path, arrays, {"measurement": json.dumps(rest)})


def load_measurement(path: Path) -> Measurement:
    file = load(path)
    fields = json.loads(file.metadata["measurement"])
    names = list(fields)
    for key in file:
        index, _, attribute = key.partition(".")
        fields[names[int(index)]][attribute] = file[key]
    return {name: Sensitivity(**values) for name, values in fields.items()}
