"""Floor 3, model files: reading GGUF, safetensors and NumPy files, writing GGUF, and quantizing models."""

from . import imatrix
from .loading import Model, load
from .planning import Choice, plan
from .quantizing import Report, quantize_file
from .stored import OpaqueTensor
from .writing import save

__all__ = ["Choice", "Model", "OpaqueTensor", "Report", "imatrix", "load", "plan", "quantize_file", "save"]
