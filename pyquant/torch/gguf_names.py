"""Where a torch model's linear layers are in llama.cpp's files."""

from collections.abc import Iterable
from typing import Any

import gguf
import numpy as np

from ..core.arrays import Array


def tensor_names(model: Any, layers: Iterable[str]) -> dict[str, str]:
    """Layer name -> GGUF tensor name, for the layers that llama.cpp has a name for."""
    kind = model.config.model_type.removesuffix("_text").replace("_", "")
    known = {name.replace("-", ""): architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    table = gguf.get_tensor_name_map(known.get(kind, gguf.MODEL_ARCH.LLAMA), model.config.num_hidden_layers)
    names = {layer: table.get_name(layer) or table.get_name(layer.partition(".")[2]) for layer in layers}
    return {layer: f"{name}.weight" for layer, name in names.items() if name}


def row_order(stored: Array, loaded: Array) -> Array | None:
    """Indices for which `stored == loaded[order]`, or None if there are none.

    llama.cpp's converter reorders the rows of some weights, such as Llama's queries and keys. Matching rows
    by their contents needs no rule per architecture, and proves that the tensor is the layer's.
    """
    if stored.shape != loaded.shape:
        return None
    first, second = (
        np.argsort([hash(row.tobytes()) for row in side], kind="stable") for side in (stored, loaded)
    )
    order = second[np.argsort(first)]
    return order if np.array_equal(stored, loaded[order]) else None
