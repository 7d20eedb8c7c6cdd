"""The formats and ISAs that the C tables list, and finding them by name."""

import os
from enum import Enum
from typing import NamedTuple

from .._native import ffi, lib

lib.pq_init()

FormatLike = str | Enum  # a name in any case, or a gguf.GGMLQuantizationType


class Format(NamedTuple):
    id: int
    name: str
    ggml_type: int | None  # None for the research formats
    block_size: int
    block_bytes: int
    group_size: int  # weights that share one scale
    bits: int  # of a code; for a grid format, the number in its name
    zero_point: int  # the code that means 0
    codebook: tuple[int, ...] | None  # what each code means, where that is not code - zero_point
    has_offset: bool
    has_sub_scales: bool
    has_grid: bool  # stores codewords of several weights, and a code is only what a weight decodes to
    needs_importance: bool  # ggml's quantizer refuses to run without it
    is_for_activations: bool  # only a row for vec_dot, and never weights

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    @property
    def values(self) -> tuple[int, ...]:
        """What each code means, in units of its group's scale."""
        return self.codebook or tuple(range(-self.zero_point, (1 << self.bits) - self.zero_point))

    def data_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the bytes that hold weights of this shape."""
        if not shape:
            raise ValueError(f"{self.name} needs an array with at least one axis, not a single number")
        if shape[-1] % self.block_size:
            fits = [name for name, spec in FORMATS.items() if shape[-1] % spec.block_size == 0]
            raise ValueError(
                f"the last axis of shape {shape} is {shape[-1]}, which is not a multiple of {self.name}'s "
                f"block size, {self.block_size}; pad it"
                + (f", or use a format whose blocks divide it: {', '.join(fits)}" if fits else "")
            )
        return (*shape[:-1], shape[-1] // self.block_size * self.block_bytes)


def _describe(index: int) -> Format:
    c = lib.pq_describe_format(index)
    return Format(
        index,
        ffi.string(c.name).decode(),
        c.ggml_type if c.ggml_type >= 0 else None,
        c.block_size,
        c.block_bytes,
        c.group_size,
        c.bits,
        c.zero_point,
        tuple(c.codebook[0 : c.codebook_size]) if c.codebook else None,
        bool(c.has_offset),
        bool(c.has_sub_scales),
        bool(c.has_grid),
        bool(c.needs_importance),
        bool(c.is_for_activations),
    )


_ALL_FORMATS = {spec.name: spec for spec in map(_describe, range(lib.pq_format_count()))}
FORMATS = {name: spec for name, spec in _ALL_FORMATS.items() if not spec.is_for_activations}
ACTIVATION_FORMATS = {name: spec for name, spec in _ALL_FORMATS.items() if spec.is_for_activations}


def formats() -> list[str]:
    """The formats' names."""
    return list(FORMATS)


def activation_format_for(spec: Format) -> Format | None:
    """The activation format whose stored sums make a dot with these weights quicker than q8_0 does."""
    if spec.has_sub_scales and not spec.has_grid:
        return ACTIVATION_FORMATS["q8_k"]
    return ACTIVATION_FORMATS["q8_1"] if spec.has_offset and spec.block_size == 32 else None


def find_format(format: FormatLike, *, or_activations: bool = False) -> Format:
    name = format.name if isinstance(format, Enum) else format
    if not isinstance(name, str):
        raise TypeError(f"a format is a name such as 'q4_0', not {type(format).__name__}")
    spec = _ALL_FORMATS.get(name.lower())
    if spec is None:
        mix = ", which is a mix for whole files" if name.lower()[:-2] in FORMATS else ""
        raise ValueError(f"unknown format {name!r}{mix}; choose from {', '.join(FORMATS)}")
    if spec.is_for_activations and not or_activations:
        raise ValueError(f"{spec.name} is for the second row of vec_dot, and not for weights; use q8_0")
    return spec


# Every ISA that pyquant knows, best first. A name's position is its id in C.
ALL_ISAS = [ffi.string(lib.pq_isa_name(index)).decode() for index in range(lib.pq_isa_count())]
SCALAR = ALL_ISAS.index("scalar")
SCALAR_SLOWDOWN = 40  # against a vector path, roughly

_WHY_NOT = {
    lib.PQ_CPU_LACKS_IT: "this CPU lacks it",
    lib.PQ_COMPILER_LACKED_IT: "this build left it out, as one does if its compiler is too old",
    lib.PQ_OTHER_ARCHITECTURE: "it is for another architecture",
}
_STATES = {name: lib.pq_isa_status(index) for index, name in enumerate(ALL_ISAS)}
UNAVAILABLE = {name: _WHY_NOT[state] for name, state in _STATES.items() if state != lib.PQ_RUNNABLE}
_RUNNABLE = {name: index for index, name in enumerate(ALL_ISAS) if name not in UNAVAILABLE}

PACK_LANES = {index: lib.pq_pack_lanes(index) for index in _RUNNABLE.values()}

# `isa=` -> id, each value that has been used. A wrong PYQUANT_ISA fails the first call, not the import.
ISA_IDS: dict[str | None, int] = {}


def find_isa(isa: str | None) -> int:
    """The id of the ISA that a call runs on."""
    try:
        return ISA_IDS[isa]
    except (KeyError, TypeError):
        if isa is not None and not isinstance(isa, str):
            raise TypeError(f"isa is a name such as 'scalar', not {type(isa).__name__}") from None
    given = isa if isa is not None else os.environ.get("PYQUANT_ISA") or next(iter(_RUNNABLE))
    name = given.strip().lower()
    if name not in _RUNNABLE:
        source = "PYQUANT_ISA" if isa is None else "isa"
        reason = UNAVAILABLE.get(name, "no ISA has that name")
        raise ValueError(f"{source}={given!r} cannot run: {reason}; choose from {', '.join(_RUNNABLE)}")
    ISA_IDS[isa] = _RUNNABLE[name]
    return ISA_IDS[isa]


def isas() -> list[str]:
    """The ISAs that this CPU runs: the default first, and "scalar" last unless it is the default."""
    default = ALL_ISAS[find_isa(None)]
    return sorted(_RUNNABLE, key=lambda name: name != default)
