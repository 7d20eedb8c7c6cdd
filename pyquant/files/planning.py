"""A recipe and the user's options, applied to a model: what becomes of each tensor, and why."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Floats
from ..core.methods import METHODS, methods, prepare_importance
from ..core.registry import FORMATS, FormatLike
from . import imatrix, recipes
from .disk import PathLike
from .loading import Model, load
from .recipes import Place
from .stored import Layout
from .tensor_types import TYPES, WIDER, check_in_gguf, type_name

NOT_A_WEIGHT = "not named as a weight"
_TARGETS = [name for name in ("f32", "f16", "bf16", *FORMATS) if TYPES[name].ggml_type is not None]


class Options(NamedTuple):
    """What `plan` and `quantize_file` take as keywords."""

    pure: bool = False  # no mix: every matrix gets the type itself
    embedding_type: FormatLike | None = None
    output_type: FormatLike | None = None
    leave_output_tensor: bool = False
    tensor_types: (
        Mapping[str, FormatLike] | Iterable[tuple[str, FormatLike]]
    ) = ()  # by regex; the first counts
    imatrix: PathLike | Mapping[str, Any] | None = None  # a file, or importance by tensor name
    method: str | None = None
    allow_requantize: bool = False


class Choice(NamedTuple):
    """What becomes of one tensor."""

    source: str  # the type that it has
    type: str  # the type that it gets
    shape: tuple[int, ...]
    nbytes: int  # in the new type
    reason: str
    method: str | None = None  # None if it is not being quantized
    fallback_from: str | None = None  # the type that it would get, if that divided its rows
    has_importance: bool = False


def _target(given: FormatLike) -> str:
    name = type_name(given)
    if name in FORMATS:
        check_in_gguf(TYPES[name], "the type")
    if name not in _TARGETS:
        raise ValueError(f"{name!r} is not a type for one tensor; choose from {', '.join(_TARGETS)}")
    return name


def _pattern_and_type(pair: tuple[str, FormatLike]) -> tuple[re.Pattern[str], str]:
    if isinstance(pair, str):
        raise TypeError("tensor_types maps regular expressions to types, as in {'attn_v': 'q8_0'}")
    text, kind = pair
    try:
        return re.compile(text, re.IGNORECASE), _target(kind)
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None


def find_recipe(given: FormatLike) -> str:
    name = recipes.ALIASES.get(type_name(given), type_name(given))
    if name in FORMATS:
        check_in_gguf(TYPES[name], "the type")
    if name not in recipes.RECIPES:
        raise ValueError(f"pyquant cannot write the type {name!r}; choose from {', '.join(recipes.RECIPES)}")
    return name


def some(names: list[str]) -> str:
    """As in "5 tensors (a, b, c, ...)"."""
    listed = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
    return f"{len(names)} tensor{'s' * (len(names) != 1)} ({listed})"


class _Anatomy:
    """A model as the recipes see it. With no architecture in its metadata, names are read more freely."""

    def __init__(self, model: Model) -> None:
        self._metadata = model.raw_metadata
        architecture = self._metadata.get("general.architecture") if model.container == "gguf" else None
        self.architecture = architecture if isinstance(architecture, str) else None
        strict = self.architecture is not None

        numbered = re.compile(r"^blk\.(\d{1,9})" if strict else r"(?:^|\.)(\d{1,9})\.")
        layers = {name: int(found[1]) if (found := numbered.search(name)) else -1 for name in model}
        self.layers = {name: layers[name] for name in sorted(layers, key=lambda name: (layers[name], name))}

        patterns = {
            role: re.compile("|".join(names[: 1 if strict else 2])) for role, names in recipes.ROLES.items()
        }
        self.roles = {name: next((r for r, p in patterns.items() if p.search(name)), "") for name in model}
        self.totals = Counter(self.roles.values())

        self._kept = re.compile(
            "|".join(recipes.KEPT + recipes.KEPT_BY_ARCHITECTURE.get(self.architecture, ()))
        )
        self._endings: tuple[str, ...] = ("weight",)
        if not strict:
            self._endings = ("weight", "_proj") if any(name.endswith("weight") for name in model) else ("",)

        heads = self._number("attention.head_count", 0)
        key_heads = self._number("attention.head_count_kv", heads)
        self.queries_per_key = heads // key_heads if key_heads else 0
        self.experts = self._number("expert_count", 0)
        self.layer_count = self._number("block_count", max(layers.values(), default=0) + 1)

    def _number(self, key: str, default: int) -> int:
        """A hyperparameter; the first layer's, where layers differ."""
        value = self._metadata.get(f"{self.architecture}.{key}")
        value = value[0] if isinstance(value, list) and value else value
        return int(value) if isinstance(value, int) and value >= 0 else default

    def why_kept(self, name: str, layout: Layout) -> str | None:
        if not layout.type.is_float and not layout.type.has_kernels:
            return f"pyquant {'only copies' if layout.type.numpy_name else 'has no kernels for'} this type"
        if layout.size == 0 or layout.shape[-1:] in ((), (layout.size,)):
            return "not a matrix"
        if not name.endswith(self._endings):
            return NOT_A_WEIGHT
        return "small or sensitive" if self._kept.search(name) else None


class Planner:
    """Plans on construction, so that whatever is wrong with the options shows before any work."""

    def __init__(self, model: Model, type: FormatLike, **options: Any) -> None:
        for unknown in options.keys() - Options._fields:
            raise TypeError(f"{unknown!r} is not an option; choose from {', '.join(Options._fields)}")
        self.model, self.options = model, Options(**options)
        self.type = find_recipe(type)
        self.recipe = recipes.RECIPES[self.type]
        given = self.options
        self.method = None if given.method is None else str(given.method).lower()
        if self.method not in (None, *METHODS):
            raise ValueError(f"unknown method {given.method!r}; choose from {', '.join(METHODS)}")
        by_role = {"embedding": given.embedding_type, "output": given.output_type}
        self._by_role = {role: _target(kind) for role, kind in by_role.items() if kind is not None}
        pairs = given.tensor_types.items() if isinstance(given.tensor_types, Mapping) else given.tensor_types
        self._by_pattern = [_pattern_and_type(pair) for pair in pairs or ()]

        self.matrix = imatrix.ImportanceMatrix({}, {})
        if isinstance(given.imatrix, Mapping):
            self.matrix.importance.update(given.imatrix)
        elif given.imatrix is not None:
            self.matrix = imatrix.read(given.imatrix)
        if given.imatrix is not None and not self.matrix.importance.keys() & model.keys():
            raise ValueError(f"the importance matrix has no entry for any tensor of {model.path}")

        self.anatomy = _Anatomy(model)
        self._seen: Counter[str] = Counter()
        self.choices = {name: self._choose(name, model.stored[name].layout) for name in self.anatomy.layers}

    def _choose(self, name: str, layout: Layout) -> Choice:
        source = layout.type.name
        reason = self.anatomy.why_kept(name, layout)
        if self.options.leave_output_tensor and self.anatomy.roles[name] == "output":
            reason = "left, as asked"
        if reason and source in WIDER:
            kind = TYPES[WIDER[source]]
            return Choice(source, kind.name, layout.shape, kind.nbytes(layout.shape), f"GGUF has no {source}")
        if reason:
            check_in_gguf(layout.type, f"tensor {name!r}")
            return Choice(source, source, layout.shape, layout.nbytes, reason)

        columns = layout.shape[-1]
        wanted, reason = self._asked_for(name) or self._from_mix(name, columns)
        target = next(
            t
            for t in (wanted, recipes.FALLBACKS.get(wanted, "f16"), "f16")
            if not columns % TYPES[t].block_size
        )
        choice = Choice(source, target, layout.shape, TYPES[target].nbytes(layout.shape), reason)
        if target != wanted:
            reason = f"{wanted}'s blocks of {TYPES[wanted].block_size} do not divide rows of {columns}"
            choice = choice._replace(reason=reason, fallback_from=wanted)
        if target == source:
            return choice
        if (layout.type.has_kernels or source in WIDER) and not self.options.allow_requantize:
            raise ValueError(
                f"tensor {name!r} is already {source}, and quantizing twice adds the errors; start from the "
                "16-bit model, or pass --allow-requantize (allow_requantize=True)"
            )
        if target not in FORMATS:
            return choice
        weighted = self.importance(name, choice) is not None
        suited = methods(target, importance=weighted)
        return choice._replace(
            method=self.method if self.method in suited else suited[0], has_importance=weighted
        )

    def _asked_for(self, name: str) -> tuple[str, str] | None:
        role = self.anatomy.roles[name]
        matches = [(kind, f"matches {p.pattern}") for p, kind in self._by_pattern if p.search(name)]
        # A table per layer is an embedding, but one large enough to be named apart.
        if role in self._by_role and not (matches and name.startswith("per_layer")):
            return self._by_role[role], f"the {role} type asked for"
        return matches[0] if matches else None

    def _from_mix(self, name: str, columns: int) -> tuple[str, str]:
        base, anatomy, role = self.recipe.base, self.anatomy, self.anatomy.roles[name]
        if self.options.pure or base not in FORMATS:
            return base, "the file's type"
        if (pattern := recipes.ALWAYS_Q8_0.get(anatomy.architecture or "")) and re.search(pattern, name):
            return "q8_0", f"sensitive in {anatomy.architecture}"
        if role == "output" or (role == "embedding" and not anatomy.totals["output"]):
            eight_bits = (
                base == "q8_0" or anatomy.architecture == "falcon" or columns % TYPES[base].block_size
            )
            reason = "the output layer" + ", which is the embedding too" * (role == "embedding")
            return self._by_role.get("output", "q8_0" if eight_bits else "q6_k"), reason

        # llama-quantize counts the tensors that its rules have seen, save where a layer may have several.
        rank, total = self._seen[role], anatomy.layer_count if role == "down" else anatomy.totals[role]
        if role == "down" and (anatomy.experts > 1 or anatomy.architecture is None):
            rank = anatomy.layers[name]
        self._seen[role] += 1
        facts = anatomy.architecture, anatomy.layer_count, anatomy.experts, anatomy.queries_per_key
        place = Place(rank, total, *facts, bool(self.matrix.importance))
        for when, kind in self.recipe.rules.get(role, ()):
            if when.holds(place):
                return kind, f"{role.replace('_', ' ')} weights {when.description}"
        return base, "the file's type"

    def importance(self, name: str, choice: Choice) -> Floats | None:
        """One checked row, or one per expert."""
        if name not in self.matrix.importance:
            return None
        given = np.reshape(self.matrix.importance[name], -1)
        if self.anatomy.roles[name] == "embedding" and given.size != choice.shape[-1]:
            return None  # older llama-imatrix wrote entries here that mean something else
        try:
            return prepare_importance(given, FORMATS[choice.type], choice.shape)
        except ValueError as error:
            raise ValueError(f"the importance matrix does not fit tensor {name!r}: {error}") from None

    def unmatched_patterns(self) -> list[str]:
        return [p.pattern for p, _ in self._by_pattern if not any(map(p.search, self.choices))]


def plan(
    source: PathLike | Model, type: FormatLike, *, threads: int | None = None, **options: Any
) -> dict[str, Choice]:
    """What `quantize_file` would do with each tensor, given the same keywords, in the order of writing."""
    return Planner(source if isinstance(source, Model) else load(source), type, **options).choices
