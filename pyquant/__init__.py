"""Block quantization with hand-written SIMD kernels: ggml's bytes, faster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .api import quantize
from .core import checking as _checking
from .core.decoding import dequantize
from .core.dot import *  # noqa: F403 - vec_dot, and one vec_dot_<format> per format
from .core.dot import __all__ as _dots
from .core.matmul import linear
from .core.methods import methods
from .core.packing import PackedTensor, pack
from .core.registry import formats, isas
from .core.tensor import QTensor
from .version import __version__

# The upper layers load on first use, so that importing pyquant needs numpy and cffi alone.
_HOMES = {
    "verify": ".checks",
    "compare": ".testing",
    "error_stats": ".analysis",
    "ActivationStats": ".analysis.activations",
    "load": ".files",
    "save": ".files",
    "quantize_file": ".quantizing",
}
_SUBMODULES = ("testing", "torch")

if TYPE_CHECKING:
    from .analysis import error_stats as error_stats
    from .analysis.activations import ActivationStats as ActivationStats
    from .checks import verify as verify
    from .files import load as load
    from .files import save as save
    from .quantizing import quantize_file as quantize_file
    from .testing import compare as compare

__all__ = ["PackedTensor", "QTensor", "__version__", "dequantize", "formats", "isas", "linear", "methods"]
__all__ += ["pack", "quantize"]
__all__ += _dots
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'pyquant' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})


if _checking.IS_ENABLED:
    import_module(".checks", __name__).check_every_call()
