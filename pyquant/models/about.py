"""Metadata from beside the config: the model's name and size, how to sample from it, and how to pool."""

import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..files.stored import Stored
from .settings import MAX_NUMBER, Count, checked, read_json

FILES = ("generation_config.json", "modules.json", "*_Pooling/config.json", "adapter_config.json")

_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temperature": "temp"}
_POOLING = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}  # llama.cpp's numbers


def _title(source: str) -> str:
    path = Path(os.path.abspath(source))
    is_cached = path.parent.name == "snapshots"  # as in models--owner--name/snapshots/commit
    name = path.parent.parent.name.rpartition("--")[2] if is_cached else path.name
    # llama.cpp changes the tokenizer of a model with "phi-3" or "phi3" in its name, or fails to load it.
    return re.sub(r"(?i)-|(?<=phi)(?=3)", " ", name)


def general(name: str, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    count = sum(tensor.layout.size for tensor in tensors.values())
    unit, letter = next((u, s) for u, s in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (0, "")) if count >= u)
    size = count / (unit or 1)
    return {
        "general.type": "model",
        "general.name": _title(name),
        "general.size_label": f"{size:.{1 if size < 9.95 else 0}f}{letter}",
    }


def sampling(folder: Path, with_suppressed: bool) -> dict[str, Any]:
    """The defaults for generating text."""
    path, keys = folder / "generation_config.json", dict[str, Any]()
    settings = read_json(path) if path.is_file() else {}
    for setting, key in _SAMPLING.items():
        if type(settings.get(setting)) in (int, float) and abs(settings[setting]) <= MAX_NUMBER:
            keys[f"general.sampling.{key}"] = (np.int32 if key == "top_k" else float)(settings[setting])
    if with_suppressed and (tokens := checked("suppress_tokens", settings.get("suppress_tokens"), list)):
        keys["tokenizer.ggml.suppress_tokens"] = [
            checked("each of suppress_tokens", t, Count) for t in tokens
        ]
    return keys


def pooling(folder: Path) -> int | None:
    """How sentence-transformers makes one embedding of a text's tokens."""
    path, found = folder / "modules.json", None
    for entry in read_json(path, list) if path.is_file() else ():
        module = checked("each of modules.json", entry, dict)
        kind, place = str(module.get("type")).rpartition(".")[2], Path(str(module.get("path")))
        if kind not in ("Transformer", "Pooling", "Normalize") or place.anchor or ".." in place.parts:
            raise ValueError(f"modules.json has the step {reprlib.repr(kind)}, which llama.cpp would not run")
        if kind == "Pooling":
            settings = read_json(folder / place / "config.json")
            modes = [
                n.removeprefix("pooling_mode_") for n, on in settings.items() if on and "pooling_mode_" in n
            ]
            modes = modes or [str(settings.get("pooling_mode"))]
            if len(modes) > 1 or modes[0] not in _POOLING:
                raise ValueError(
                    f"it pools by {reprlib.repr(modes)}, and llama.cpp by mean, cls or lasttoken"
                )
            found = _POOLING[modes[0]]
    return found
