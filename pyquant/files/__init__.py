"""Floor 3, model files: reading GGUF, safetensors and NumPy files, writing GGUF, and quantizing models."""

from .loading import Model, load
from .stored import OpaqueTensor
from .writing import save

__all__ = ["Model", "OpaqueTensor", "load", "save"]
