"""The ways of choosing a scale: which suit a format, and what each needs."""

import math
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from .._native import ffi, lib
from .arrays import Floats, as_array
from .registry import Format, FormatLike, find_format

METHODS = (
    "ggml",
    "full_range",
    "symmetric",
    "tie_break",
    "best_of_two",
    "min_max",
    "rmse",
    "mad",
    "weighted",
)
_IGNORE_ERROR = ("full_range", "symmetric", "tie_break", "min_max")  # so importance has nothing to weight

_MAX_PLAIN_BLOCK = 64  # weights, for the methods that choose one scale for a block

# Outside this range the searches' sums overflow or vanish, so importance is moved into it.
_USUAL_IMPORTANCE = 1e-10, 1e10
_NO_IMPORTANCE = 1e-30


class Rule(NamedTuple):
    method: str
    c: Any  # a pq_rule with no importance
    cost: float  # nanoseconds per weight on a vector path, roughly


def methods(format: FormatLike, *, importance: bool = False) -> list[str]:
    """The methods that suit a format, its default first; with `importance`, those that take one."""
    spec = find_format(format, or_activations=True)
    names = ["ggml"] if spec.ggml_type is not None else []
    if spec.is_for_activations:
        return [] if importance else names
    if spec.has_grid:
        names += ["rmse"]
    elif not spec.codebook and spec.block_size <= _MAX_PLAIN_BLOCK:
        if spec.has_offset:
            names += ["min_max", "rmse", "weighted"]
        else:
            names += ["full_range", "symmetric", "tie_break", "best_of_two", "rmse", "mad", "weighted"]
    if importance:
        names = [name for name in names if name not in _IGNORE_ERROR]
    # ggml's rule for q2_0 never uses the top code, so it suits only ternary weights.
    return sorted(names, key=lambda name: not (spec.name == "q2_0" and name == "best_of_two"))


def number(name: str, value: object, low: float, high: float) -> float:
    """An option that is one number: Python's, NumPy's or a tensor of no axes."""
    if not isinstance(value, SupportsFloat) or getattr(value, "ndim", 0) != 0:
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return float(value)


def find_rule(
    format: str, method: str | None, importance: bool, divisor: float | None, threshold: float | None
) -> Rule:
    spec, choices = find_format(format, or_activations=True), methods(format, importance=importance)
    if not choices:
        raise ValueError(f"{spec.name} is for activations, and cannot use importance")
    if method is not None and not isinstance(method, str):
        raise TypeError(f"method is a name such as {choices[0]!r}, not {type(method).__name__}")
    name = choices[0] if method is None else method.lower()
    if method is None and divisor is not None:
        name = "full_range"
    if name not in choices:
        fault = "cannot use importance" if name in methods(format) else f"is not a method for {format}"
        raise ValueError(f"{name!r} {fault}; choose from {', '.join(choices)}")
    if name == "ggml" and spec.needs_importance and not importance:
        raise ValueError(
            f"{spec.name} needs importance: pass importance=, one number for each column, such as the mean "
            "square of the layer's inputs. `pyquant calibrate` measures that for a model, and `--imatrix` "
            "reads its file. method='rmse' needs none, but makes a worse model without it"
        )
    for option, value, owner in (("divisor", divisor, "full_range"), ("threshold", threshold, "tie_break")):
        if value is not None and name != owner:
            raise ValueError(f"{option}= belongs to method={owner!r}, not {name!r}")

    parameter = 0.0
    if name == "full_range":
        end = 1 << (spec.bits - 1)
        parameter = end if divisor is None else number(f"divisor for {format}", divisor, end / 2, end * 2)
    elif name == "tie_break":
        parameter = 64 if threshold is None else number("threshold", threshold, 1e-30, math.inf)
    rule = ffi.new("pq_rule *", (getattr(lib, f"PQ_{name.upper()}"), parameter))
    return Rule(name, rule, _cost(spec, name, importance))


def _cost(spec: Format, method: str, importance: bool) -> float:
    """Nanoseconds per weight with AVX2, roughly. Too low a guess would keep Ctrl-C waiting."""
    if spec.has_grid:
        return 30.0
    if method in ("rmse", "mad", "weighted"):
        return 50.0 if spec.has_offset else 20.0
    if importance and spec.has_offset:
        return 8.0
    if importance or spec.has_sub_scales or spec.name == "iq4_nl":
        return 3.0
    return 0.5 if method in ("tie_break", "best_of_two") or spec.codebook else 0.1


def prepare_importance(importance: object, spec: Format, shape: tuple[int, ...]) -> Floats:
    """One row of importance, or one per expert. A group with none at all counts as having 1."""
    given = as_array(importance, "importance")
    if given.dtype.kind not in "fiub" and given.dtype.name != "bfloat16":
        raise TypeError(f"importance must be numbers, not {given.dtype}")
    columns, experts = shape[-1], shape[:-2]
    allowed = [(columns,), (*experts, columns), (1, columns), (math.prod(experts) * columns,)]
    if given.shape not in allowed:
        wanted = f"({columns},)" + (f" or, per expert, {allowed[1]}" if experts else "")
        raise ValueError(
            f"importance for weights of shape {shape} must have shape {wanted}, not {given.shape}"
        )
    values = given.astype(np.float64)
    wrong = ~((values >= 0) & np.isfinite(values))
    if wrong.any():
        where = tuple(np.argwhere(wrong)[0].tolist())
        raise ValueError(f"importance{list(where)} is {values[where]}; each must be finite and not negative")
    rows = values.reshape(-1, max(columns, 1))
    largest = rows.max(axis=1, keepdims=True)
    is_usual = (largest > _USUAL_IMPORTANCE[0]) & (largest < _USUAL_IMPORTANCE[1])
    rows = np.ldexp(rows, np.where(is_usual, 0, -np.frexp(largest)[1]))  # a power of two changes no choice
    groups = rows.astype(np.float32, order="C").reshape(-1, spec.group_size)
    groups[groups.max(axis=1) < _NO_IMPORTANCE] = 1
    return groups.reshape(rows.shape)
