"""What a user may ask of `quantize_file`, and reading it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from ..core.registry import FORMATS, FormatLike
from ..files import imatrix
from ..files.disk import PathLike
from ..files.tensor_types import TYPES, check_in_gguf, type_name
from .recipes import ALIASES, RECIPES

_FOR_ACTIVATIONS = ("q8_1", "q8_k")
# The types that one tensor can be given.
TARGETS = [
    name
    for name in ("f32", "f16", "bf16", *FORMATS)
    if TYPES[name].ggml_type is not None and name not in _FOR_ACTIVATIONS
]


class Options(TypedDict, total=False):
    """The keywords of `plan` and `quantize_file`. docs/files.md describes them."""

    pure: bool
    embedding_type: FormatLike | None
    output_type: FormatLike | None
    leave_output_tensor: bool
    tensor_types: Mapping[str, FormatLike] | Iterable[tuple[str, FormatLike]]
    assigned: Mapping[str, FormatLike] | None  # by exact name, in place of the mix
    imatrix: PathLike | Mapping[str, Any] | None
    include_weights: Iterable[str]
    exclude_weights: Iterable[str]
    method: str | None
    allow_requantize: bool
    prune_layers: Iterable[int]
    override_kv: Mapping[str, Any] | None
    keep_split: bool
    max_buffer_size: int | None  # MiB
    keep_names: bool


def check_names(options: Options) -> None:
    for unknown in options.keys() - Options.__optional_keys__:
        raise TypeError(f"{unknown!r} is not an option; choose from {', '.join(Options.__annotations__)}")


def find_target(given: FormatLike) -> str:
    name = type_name(given)
    if name in FORMATS:
        check_in_gguf(TYPES[name], "the type")
    if name not in TARGETS:
        raise ValueError(f"{name!r} is not a type for one tensor; choose from {', '.join(TARGETS)}")
    return name


def find_recipe(given: FormatLike | int) -> str:
    """The name of a mix, given that, an alias or its number in llama-quantize."""
    name = str(given) if type(given) is int else type_name(given)  # type: ignore[arg-type]
    name = ALIASES.get(name, name)
    if name in FORMATS:
        check_in_gguf(TYPES[name], "the type")
    if name not in RECIPES:
        raise ValueError(f"pyquant cannot write the type {name!r}; choose from {', '.join(RECIPES)}")
    return name


# llama-quantize's patterns are C++'s, which have these within brackets. Python would read them as letters.
_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
    "d": r"\d",
    "s": r"\s",
    "w": r"\w",
}


def _compile(text: str) -> re.Pattern[str]:
    def expand(match: re.Match[str]) -> str:
        if match[1].lower() not in _POSIX_CLASSES:
            raise re.error(f"no class is called {match[0]}")
        return _POSIX_CLASSES[match[1].lower()]

    try:
        return re.compile(re.sub(r"\[:(\w+):\]", expand, text), re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{text[:200]!r} is not a regular expression: {error}") from None


def read_patterns(options: Options) -> list[tuple[str, re.Pattern[str], str]]:
    """For each of `tensor_types`: its text, its pattern and its type."""
    given = options.get("tensor_types") or ()
    pairs = list(given.items() if isinstance(given, Mapping) else given)
    if any(isinstance(pair, str) for pair in pairs):
        raise TypeError("tensor_types maps regular expressions to types, as in {'attn_v': 'q8_0'}")
    return [(text, _compile(text), find_target(kind)) for text, kind in pairs]


def _parts(given: Iterable[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())


class Importance:
    """The importance matrix that the options give, less the entries that they leave out."""

    def __init__(self, options: Options) -> None:
        self.source = source = options.get("imatrix")
        self._included = _parts(options.get("include_weights"))
        self._excluded = _parts(options.get("exclude_weights"))
        if self._included and self._excluded:
            raise ValueError("give --include-weights or --exclude-weights, not both")
        if source is None and (self._included or self._excluded):
            raise ValueError(
                "--include-weights and --exclude-weights choose among the entries of an --imatrix"
            )
        self.all: Mapping[str, Any]
        self.all, self.metadata = (
            (source or {}, {}) if isinstance(source, Mapping | None) else imatrix.read(source)
        )
        self.names = set(filter(self.is_wanted, self.all))

    def is_wanted(self, name: str) -> bool:
        if self._included:
            return any(part in name for part in self._included)
        return not any(part in name for part in self._excluded)

    def unmatched(self) -> list[str]:
        return [part for part in self._included + self._excluded if not any(part in n for n in self.all)]
