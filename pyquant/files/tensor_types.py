"""The types that a tensor in a file can have."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import RAW_BFLOAT16, named_dtype
from ..core.registry import FORMATS, FormatLike


class TensorType(NamedTuple):
    name: str
    ggml_type: int | None  # None if GGUF has no such type
    block_size: int  # 0 if unknown
    block_bytes: int
    numpy_name: str | None = None  # None for blocks

    @property
    def dtype(self) -> np.dtype[Any]:
        return named_dtype(self.numpy_name or "uint8")

    @property
    def raw_dtype(self) -> np.dtype[Any]:
        """For values that go straight to a kernel or a file."""
        return RAW_BFLOAT16 if self.name == "bf16" else self.dtype

    @property
    def is_float(self) -> bool:
        return "float" in (self.numpy_name or "")

    @property
    def has_kernels(self) -> bool:
        return self.name in FORMATS

    @property
    def is_opaque(self) -> bool:
        return not self.numpy_name and not self.has_kernels

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_size * self.block_bytes


_NUMBERS = {  # name: ggml's number, bytes, NumPy's name
    "f32": (0, 4, "float32"),
    "f16": (1, 2, "float16"),
    "bf16": (30, 2, "bfloat16"),
    "f64": (28, 8, "float64"),
    "i8": (24, 1, "int8"),
    "i16": (25, 2, "int16"),
    "i32": (26, 4, "int32"),
    "i64": (27, 8, "int64"),
    "bool": (None, 1, "bool"),
    "u8": (None, 1, "uint8"),
    "u16": (None, 2, "uint16"),
    "u32": (None, 4, "uint32"),
    "u64": (None, 8, "uint64"),
    "c64": (None, 8, "complex64"),
    "f8_e4m3": (None, 1, "float8_e4m3fn"),
    "f8_e5m2": (None, 1, "float8_e5m2"),
    "f8_e4m3fnuz": (None, 1, "float8_e4m3fnuz"),
    "f8_e5m2fnuz": (None, 1, "float8_e5m2fnuz"),
    "f8_e8m0": (None, 1, "float8_e8m0fnu"),
}
_WITHOUT_KERNELS = {  # name: ggml's number, weights per block, bytes per block
    "q8_1": (9, 32, 36),
    "q8_k": (15, 256, 292),
}

TYPES = {
    **{name: TensorType(name, ggml, 1, size, dtype) for name, (ggml, size, dtype) in _NUMBERS.items()},
    **{name: TensorType(name, *layout) for name, layout in _WITHOUT_KERNELS.items()},
    **{name: TensorType(name, f.ggml_type, f.block_size, f.block_bytes) for name, f in FORMATS.items()},
}
_BY_NUMBER = {kind.ggml_type: kind for kind in TYPES.values()}
_BY_DTYPE = {kind.numpy_name: kind for kind in TYPES.values()}

# For types that GGUF lacks, one of its own that holds every value.
FP8 = ("f8_e4m3", "f8_e5m2", "f8_e4m3fnuz", "f8_e5m2fnuz")
WIDER = {"bool": "i8", "u8": "i16", "u16": "i32", "u32": "i64", "f8_e8m0": "f32", **dict.fromkeys(FP8, "f16")}


def type_of_number(ggml_type: int) -> TensorType:
    """A number from a newer ggml, or from a fork, is a type of unknown layout."""
    return _BY_NUMBER.get(ggml_type) or TensorType(f"type_{ggml_type}", ggml_type, 0, 0)


def type_of_dtype(dtype: np.dtype[Any]) -> TensorType:
    if dtype == RAW_BFLOAT16:
        return TYPES["bf16"]
    return _BY_DTYPE.get(dtype.name) or TensorType(dtype.name, None, 1, dtype.itemsize, dtype.str)


def type_name(given: FormatLike) -> str:
    name = getattr(given, "name", given)
    if not isinstance(name, str):
        raise TypeError(f"a type is a name such as 'q4_0', not {type(given).__name__}")
    return name.lower()


def check_in_gguf(kind: TensorType, what: str) -> None:
    if kind.ggml_type is not None:
        return
    if kind.has_kernels:
        raise ValueError(
            f"{what} is {kind.name}, a research format that GGUF has no type for, so no other program could "
            "read the file; use a format such as q4_0 or q3_k, or pickle the QTensor"
        )
    advice = f"; {TYPES[WIDER[kind.name]].numpy_name} holds the same values" if kind.name in WIDER else ""
    raise TypeError(
        f"{what} is {kind.dtype if kind.numpy_name else kind.name}, which GGUF has no type for{advice}"
    )
