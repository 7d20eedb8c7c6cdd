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
    from . import testing as testing
    from .analysis import error_stats as error_stats
    from .analysis.activations import ActivationStats as ActivationStats
    from .checks import verify as verify
    from .core.dot import vec_dot as vec_dot
    from .files import load as load
    from .files import save as save
    from .quantizing import quantize_file as quantize_file
    from .testing import compare as compare

    # Made from the list of formats at run time, which a type checker cannot see.
    vec_dot_q4_0 = vec_dot_q4_1 = vec_dot_q5_0 = vec_dot_q5_1 = vec_dot_q8_0 = vec_dot
    vec_dot_q2_k = vec_dot_q3_k = vec_dot_q4_k = vec_dot_q5_k = vec_dot_q6_k = vec_dot
    vec_dot_iq4_nl = vec_dot_iq4_xs = vec_dot_mxfp4 = vec_dot_q2_0 = vec_dot_q4_2 = vec_dot
    vec_dot_q4_3 = vec_dot_q3_0 = vec_dot_iq1_s = vec_dot_iq1_m = vec_dot_iq2_xxs = vec_dot
    vec_dot_iq2_xs = vec_dot_iq2_s = vec_dot_iq3_xxs = vec_dot_iq3_s = vec_dot_tq1_0 = vec_dot
    vec_dot_tq2_0 = vec_dot_q1_0 = vec_dot_nvfp4 = vec_dot


__all__ = ["PackedTensor", "QTensor", "__version__", "dequantize", "formats", "isas", "linear", "methods"]
__all__ += ["pack", "quantize"]
__all__ += _dots
__all__ += list(_HOMES)


def _load(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f".{name}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'pyquant' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return value


if not TYPE_CHECKING:  # which would then accept any misspelt name
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})


if _checking.IS_ENABLED:
    import_module(".checks", __name__).check_every_call()
