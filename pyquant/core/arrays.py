"""Turning what users pass into arrays that the kernels can read and write."""

import math
import os
import sys
from typing import Any

import numpy as np
from numpy import ndarray  # by name on hot paths: Python does not cache look-ups in numpy's namespace
from numpy.typing import DTypeLike, NDArray

from .._native import ffi, lib

Array = NDArray[Any]
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

FLOAT32 = np.dtype(np.float32)
UINT8 = np.dtype(np.uint8)
# bfloat16 for the kernels alone. NumPy cannot compute with it, but ml_dtypes can take 0.6 s to import.
RAW_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
# ml_dtypes' bfloat16 joins on first sight.
DTYPE_IDS: dict[np.dtype[Any], int] = {
    FLOAT32: lib.PQ_FLOAT32,
    np.dtype(np.float16): lib.PQ_FLOAT16,
    np.dtype(np.float64): lib.PQ_FLOAT64,
    RAW_BFLOAT16: lib.PQ_BFLOAT16,
}
_KINDS = "float32, float16, bfloat16 or float64"

BYTE_ARRAY = ffi.typeof("char[]")
_INTEGER = ffi.typeof("uintptr_t")
from_buffer = ffi.from_buffer


def named_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401 - teaches NumPy these names
    return np.dtype(name)


def bfloat16() -> np.dtype[Any]:
    return named_dtype("bfloat16")


def computable(x: Array) -> Array:
    """`x` in a dtype that NumPy can compute with."""
    return x.view(bfloat16()) if x.dtype == RAW_BFLOAT16 else x


def dtype_id(dtype: np.dtype[Any], what: str) -> int:
    """The C name of a float type in this machine's byte order."""
    if dtype not in DTYPE_IDS:
        if dtype.name != "bfloat16" or not dtype.isnative:
            raise TypeError(f"{what} must be {_KINDS}, not {dtype}")
        DTYPE_IDS[dtype] = lib.PQ_BFLOAT16
    return DTYPE_IDS[dtype]


def float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if dtype is FLOAT32:
        return FLOAT32
    return bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)


def as_array(x: object, what: str) -> Array:
    """`x` as a NumPy array, without a copy where its memory allows. A quantized tensor is refused."""
    if isinstance(x, np.ma.MaskedArray if "numpy.ma" in sys.modules else ()):
        raise TypeError(f"{what} is a masked array; choose what masked values become, with .filled()")
    if getattr(x, "__array_ufunc__", True) is None and hasattr(x, "format"):
        raise TypeError(f"{what} is already quantized; call pyquant.dequantize on it first")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        if x.device.type != "cpu":
            raise TypeError(f"{what} is on {x.device}; move it with .cpu()")
        tensor = x.detach().resolve_neg()
        name = str(tensor.dtype).removeprefix("torch.")
        if name.startswith(("bfloat16", "float8")):  # NumPy has these only from ml_dtypes
            bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
            return np.asarray(bits.numpy()).view(named_dtype(name))
        return np.asarray(tensor.numpy())
    return np.asarray(x)


def as_floats(x: object, what: str) -> Array:
    """`x` as an array of one of the four float types, with its own strides and byte order."""
    if type(x) is ndarray and x.dtype in DTYPE_IDS:
        return x
    if isinstance(x, str | os.PathLike):
        raise TypeError(f"{what} must be floats, not the name {x!r}; load and quantize_file take files")
    array = as_array(x, what)
    if isinstance(x, list | tuple) and array.dtype.kind in "iu":
        return array.astype(np.float64)
    dtype_id(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype, what)
    return array


def contiguous(x: Array) -> Array:
    """`x` in C order and this machine's byte order; itself if it already is."""
    dtype = x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")
    if x.size < 1 << 16 or x.size < 64 * x.shape[-1] or abs(x.strides[-1]) < 256:
        return np.asarray(x, dtype, order="C")
    # Transposed. NumPy would fetch a cache line for every value; in strips, each line is used up.
    copy = empty(x.shape, dtype)
    for start in range(0, x.shape[-1], 16):
        copy[..., start : start + 16] = x[..., start : start + 16]
    return copy


def address(x: Array) -> Any:
    """A byte pointer to a contiguous array, which keeps the array alive."""
    return from_buffer(BYTE_ARRAY, x)


def read_floats(x: Any, what: str) -> tuple[Array, int, Any]:
    """`x` as a contiguous float array, with the C name of its type and a pointer to it."""
    if type(x) is ndarray:
        try:
            return x, DTYPE_IDS[x.dtype], from_buffer(BYTE_ARRAY, x)
        except (KeyError, ValueError):  # another type, or not contiguous
            pass
    x = contiguous(as_floats(x, what))
    return x, dtype_id(x.dtype, what), address(x)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """np.empty, but on a cache line where the array is large enough for split stores to cost more."""
    size = math.prod(shape) * dtype.itemsize
    if size < 32768:
        return np.empty(shape, dtype)
    memory = np.empty(size + 64, UINT8)
    return np.ndarray(shape, dtype, memory, -int(ffi.cast(_INTEGER, address(memory))) % 64)


def check_out(out: object, shape: tuple[int, ...], dtype: np.dtype[Any], *inputs: Array | None) -> Array:
    """`out`, if a kernel can write the result straight into it."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
    if out.dtype != dtype:
        raise TypeError(f"out must be {dtype}, not {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, not {out.shape}")
    flags = out.flags
    if not flags.writeable:
        raise ValueError("out is read-only")
    if not (flags.c_contiguous and flags.aligned):
        raise ValueError("out must be C-contiguous and aligned for its dtype")
    for array in inputs:
        if array is not None and np.may_share_memory(out, array):
            raise ValueError("out overlaps an input; give it memory of its own")
    return out
