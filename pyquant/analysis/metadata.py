"""Differences in two models' metadata, and which of them change what a model computes."""

import numbers
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_ARCHITECTURE = "general.architecture"
# What llama.cpp reads to build a network or a tokenizer, besides the keys under the architecture's name.
_DEFINING = (
    _ARCHITECTURE,
    "general.type",
    "general.tensor_extra.",
    "tokenizer.",
    "adapter.",
    "clip.",
    "config.",
)
_DESCRIBING = ("general.", "quantize.", "pyquant.", "split.")

# What llama.cpp takes for a key that is absent, given a way to look up the architecture's other keys.
_DEFAULTS: dict[str, Callable[[Callable[[str], Any]], Any]] = {
    "general.type": lambda get: "model",
    "rope.freq_base": lambda get: 10000.0,
    "attention.head_count_kv": lambda get: get("attention.head_count"),
    "attention.key_length": lambda get: get("embedding_length") // get("attention.head_count"),
    "attention.value_length": lambda get: get("embedding_length") // get("attention.head_count"),
}


@dataclass(frozen=True)
class MetadataDifference:
    key: str
    expected: str  # in brief, or "absent"
    actual: str
    fails: bool

    def __str__(self) -> str:
        return f"{self.key} is {self.expected} in expected and {self.actual} in actual"


def _value(metadata: Mapping[str, Any], key: str) -> Any:
    """None if the key is absent and has no default."""
    prefix = f"{metadata.get(_ARCHITECTURE)}."
    try:
        if key in metadata:
            return metadata[key]
        return _DEFAULTS[key.removeprefix(prefix)](lambda name: metadata[prefix + name])
    except (KeyError, TypeError, ZeroDivisionError):
        return None


def _same(a: Any, b: Any) -> bool:
    """Whatever types hold them. GGUF keeps most fractions as float32."""
    if isinstance(a, list | tuple | np.ndarray) and isinstance(b, list | tuple | np.ndarray):
        return len(a) == len(b) and (list(a) == list(b) or all(map(_same, a, b)))
    if isinstance(a, numbers.Real) and isinstance(b, numbers.Real):
        is_whole = isinstance(a, numbers.Integral) and isinstance(b, numbers.Integral)
        return bool(a == b if is_whole else np.isclose(float(a), float(b), 2e-7, 0, equal_nan=True))
    return not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray) and bool(a == b)


def _in_brief(value: Any, other: Any) -> str:
    """Of two long values, the place where they first differ."""
    if isinstance(value, str) and isinstance(other, str) and len(value) > 60:
        at = next(
            (at for at, (a, b) in enumerate(zip(value, other, strict=False)) if a != b),
            min(len(value), len(other)),
        )
        return f"{value[at : at + 30]!r} from character {at:,}"
    if isinstance(value, list) and isinstance(other, list):
        at = next((at for at, pair in enumerate(zip(value, other, strict=False)) if not _same(*pair)), -1)
        return f"{len(value):,} items" if at < 0 else f"{reprlib.repr(value[at])} at [{at}]"
    return "absent" if value is None else repr(value[:60]) if isinstance(value, str) else reprlib.repr(value)


def _defines_the_model(key: str, values: tuple[Any, Any], architectures: tuple[str, ...]) -> bool:
    """Under a name that pyquant does not know, text is taken to describe and numbers to define."""
    if key.startswith(_DEFINING + architectures):
        return True
    texts = (value[0] if isinstance(value, list) and value else value for value in values)
    return not key.startswith(_DESCRIBING) and not all(isinstance(text, str | None) for text in texts)


def compare_metadata(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> list[MetadataDifference]:
    architectures = tuple(f"{side[_ARCHITECTURE]}." for side in (expected, actual) if _ARCHITECTURE in side)
    differences = []
    for key in {**expected, **actual}:
        a, b = _value(expected, key), _value(actual, key)
        if not _same(a, b):
            fails = _defines_the_model(key, (a, b), architectures)
            differences.append(MetadataDifference(key, _in_brief(a, b), _in_brief(b, a), fails))
    return differences
