"""PYQUANT_CHECK=1: every call is made again on the scalar reference, and a mismatch raises."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import dot, packing
from ..core.arrays import FLOAT32, Array, as_floats
from ..core.checking import set_checker
from ..core.registry import ALL_ISAS, FORMATS, SCALAR, find_isa
from ..core.tensor import QTensor, wrap
from . import model
from .judge import Bound, dot_term_sizes, same_blocks, same_floats, sum_of_terms, term_sizes

Arguments = dict[str, Any]
Judge = Callable[[Arguments, Any, Any], str | None]  # of the call, the reference's result and the ISA's

_SLAB = 1 << 20  # weights whose sizes are held at a time


def _quantize(call: Arguments, expected: QTensor, actual: QTensor) -> str | None:
    return same_blocks(expected._spec, expected.data, actual.data)


def _floats(call: Arguments, expected: Array, actual: Array) -> str | None:
    return same_floats(call["q"]._spec if "q" in call else None, expected, actual)


def _pack(call: Arguments, expected: Any, actual: Any) -> str | None:
    return _quantize(call, expected.unpack(), actual.unpack())


def _float32(x: object) -> Array:
    return as_floats(x, "x").astype(FLOAT32)


def _dot(format: str, call: Arguments, expected: float, actual: float) -> str | None:
    a, b = dot._first_row(call["a"], FORMATS.get(format)), call["b"]
    if not a.size:
        return same_floats(None, np.array(expected), np.array(actual))
    b = dot._raw_second_row(b, a) if dot._is_raw(b) else b
    if isinstance(b, QTensor):
        a_sizes, b_sizes = dot_term_sizes(a, b)
    else:
        a_sizes, b_sizes = term_sizes(a), np.abs(_float32(b)).reshape(1, -1)
    bound = Bound.of(sum_of_terms(b_sizes, a_sizes), a.size, not isinstance(b, QTensor))
    return bound.judge(np.array([[expected]]), np.array([[actual]]))


def _sum_of_linear_terms(x_sizes: Array, w: QTensor, bias: Array | None) -> Array:
    step = _SLAB // w.shape[1] + 1
    total = np.hstack([sum_of_terms(x_sizes, term_sizes(w[r : r + step])) for r in range(0, len(w), step)])
    return total if bias is None else total + np.abs(bias)


def _linear(call: Arguments, expected: Array, actual: Array) -> str | None:
    w, floats = packing.unpack(call["w"]), call.get("activations") == "float32"
    if not w.size or not actual.size:
        return same_floats(None, expected, actual)
    x, columns = _float32(call["x"]), w.shape[-1]
    bias = None if call.get("bias") is None else _float32(call["bias"])
    ids = None if call.get("experts") is None else np.asarray(call["experts"])
    if ids is not None:  # a row of x for each expert that is used
        x = np.broadcast_to(x if x.ndim > ids.ndim else x[..., None, :], (*ids.shape, columns))
    x = x.reshape(-1, columns)
    per_32, static_scale = call.get("activations") == "int8_per_32", call.get("activation_scale")
    sizes = np.abs(x if floats else model.quantize_activations(x, w._spec, per_32, static_scale))
    if ids is None:
        rows = w.size // columns
        total = _sum_of_linear_terms(sizes, wrap(w.data.reshape(rows, -1), w._spec, (rows, columns)), bias)
    else:
        total = np.empty((ids.size, w.shape[1]))
        for expert in np.unique(ids).tolist():
            used = ids.ravel() == expert
            total[used] = _sum_of_linear_terms(sizes[used], w[expert], None if bias is None else bias[expert])
    return Bound.of(total, columns, floats).judge(expected.reshape(total.shape), actual.reshape(total.shape))


_JUDGES: dict[str, Judge] = {
    "quantize": _quantize,
    "dequantize": _floats,
    "convert": _floats,
    "linear": _linear,
    "pack": _pack,
}
_JUDGES |= {name: functools.partial(_dot, name.removeprefix("vec_dot_")) for name in dot.__all__}


def checked_call(function: Callable[..., Any], args: tuple[Any, ...], options: Arguments) -> Any:
    """The function's result, if the scalar reference agrees with it."""
    isa = find_isa(options.get("isa"))
    if isa == SCALAR:
        return function(*args, **options)
    again = {**options, "isa": "scalar"}
    try:
        actual = function(*args, **options)
    except ValueError as refusal:
        function(*args, **again)  # which raises the same, if the refusal was right
        problem: str | None = f"only the reference accepts the input: {refusal}"
    else:
        if isinstance(out := options.get("out"), np.ndarray | QTensor):
            again["out"] = np.empty_like(out) if isinstance(out, np.ndarray) else None
        expected = function(*args, **again)
        with np.errstate(all="ignore"):
            problem = _JUDGES[function.__name__](
                inspect.signature(function).bind(*args, **options).arguments, expected, actual
            )
    if problem:
        raise AssertionError(
            f"PYQUANT_CHECK: {function.__name__} on {ALL_ISAS[isa]} disagrees with the scalar reference: "
            f"{problem}. Run `pyquant verify`; PYQUANT_ISA chooses another path"
        )
    return actual


def check_every_call() -> None:
    set_checker(checked_call)
