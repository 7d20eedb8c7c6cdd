"""The torch layer: torch and transformers run the network, and pyquant its matrix products."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if _missing := [name for name in ("torch", "transformers", "accelerate", "gguf") if not find_spec(name)]:
    raise ImportError(
        f"running models needs {', '.join(_missing)}; in pyquant's clone, pip install '.[torch]'"
    )

from .weight import QuantizedWeight  # also registers the operators, which a saved graph needs

# These load on first use, as transformers' model code takes seconds to import.
_HOMES = {
    "Calibration": ".observing",
    "Perplexity": ".scoring",
    "QuantizationReport": ".report",
    "QuantizedEmbedding": ".layers",
    "QuantizedLinear": ".layers",
    "calibrate": ".observing",
    "load_model": ".loading",
    "load_scales": ".observing",
    "load_tokenizer": ".loading",
    "perplexity": ".scoring",
    "quantize_calibrated": ".calibration",
    "quantize_model": ".swapping",
    "quantize_to_size": ".calibration",
}
__all__ = ["QuantizedWeight"]
__all__ += list(_HOMES)

if TYPE_CHECKING:
    from .calibration import quantize_calibrated as quantize_calibrated
    from .calibration import quantize_to_size as quantize_to_size
    from .layers import QuantizedEmbedding as QuantizedEmbedding
    from .layers import QuantizedLinear as QuantizedLinear
    from .loading import load_model as load_model
    from .loading import load_tokenizer as load_tokenizer
    from .observing import Calibration as Calibration
    from .observing import calibrate as calibrate
    from .observing import load_scales as load_scales
    from .report import QuantizationReport as QuantizationReport
    from .scoring import Perplexity as Perplexity
    from .scoring import perplexity as perplexity
    from .swapping import quantize_model as quantize_model
else:  # hidden from type checkers, so that they catch a misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'pyquant.torch' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
