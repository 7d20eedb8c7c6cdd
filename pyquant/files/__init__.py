"""Model files: reading GGUF, safetensors and NumPy files, and writing GGUF."""

from importlib import import_module
from typing import Any

from . import imatrix
from .loading import load
from .model import Model
from .stored import OpaqueTensor
from .writing import save

__all__ = ["Model", "OpaqueTensor", "imatrix", "load", "save"]


def __getattr__(name: str) -> Any:
    """`plan` is public here, though the layer that plans a model's types lies above this one."""
    if name != "plan":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("..quantizing", __name__).plan
