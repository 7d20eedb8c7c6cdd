"""Floor 4, language models: torch and transformers run the network, and pyquant the linear layers."""

from importlib.util import find_spec

if _missing := [name for name in ("torch", "transformers", "accelerate", "gguf") if not find_spec(name)]:
    raise ImportError(
        f"running models needs {', '.join(_missing)}; in pyquant's clone, pip install '.[torch]'"
    )

from .calibrated_file import quantize_calibrated
from .layers import QuantizedEmbedding, QuantizedLinear
from .loading import load_model, load_tokenizer
from .observing import Calibration, calibrate, load_scales
from .scoring import Perplexity, perplexity
from .swapping import quantize_model

__all__ = [
    "Calibration",
    "Perplexity",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "calibrate",
    "load_model",
    "load_scales",
    "load_tokenizer",
    "perplexity",
    "quantize_calibrated",
    "quantize_model",
]
