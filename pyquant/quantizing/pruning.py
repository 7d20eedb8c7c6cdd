"""Leaving whole layers out of a model."""

import operator
import re
from collections.abc import Iterable
from copy import copy
from typing import Any

from ..files import Model

_LAYER = re.compile(r"(?<=blk\.)\d{1,9}(?=\.)")
# Hyperparameters that may be a list with an item for each layer.
_BY_LAYER = re.compile(r".*\.(head_count(_kv)?|feed_forward_length|sliding_window_pattern|recurrent_layers)")


def prune(model: Model, layers: Iterable[int]) -> tuple[dict[str, str], dict[str, Any]]:
    """The old name of each tensor that stays, by its new one, and the metadata that changes."""
    dropped = set(map(operator.index, layers))
    if not dropped:
        return {name: name for name in model}, {}
    numbers = {name: int(found[0]) if (found := _LAYER.search(name)) else None for name in model}
    present = {number for number in numbers.values() if number is not None}
    for absent in sorted(dropped - present):
        raise ValueError(f"{model.path} has no layer {absent} to prune: no tensor is named blk.{absent}.*")
    if dropped == present:
        raise ValueError(f"that would prune every layer of {model.path}")
    kept = {old: new for new, old in enumerate(sorted(present - dropped))}
    names = {
        name if number is None else _LAYER.sub(str(kept[number]), name, count=1): name
        for name, number in numbers.items()
        if number not in dropped
    }
    metadata = model.raw_metadata
    changes: dict[str, Any] = {}
    if architecture := metadata.get("general.architecture"):
        changes[f"{architecture}.block_count"] = len(kept)
    for key in filter(_BY_LAYER.fullmatch, metadata):
        if isinstance(items := metadata[key], list) and len(items) == len(present):
            changes[key] = copy(items)  # which keeps its GGUF type
            changes[key][:] = [item for layer, item in enumerate(items) if layer not in dropped]
    return names, changes
