"""A recipe and the user's options, applied to a model: what becomes of each tensor, and why."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..core.arrays import Floats
from ..core.methods import METHODS, methods, prepare_importance
from ..core.registry import FORMATS, FormatLike
from ..files import Model
from ..files.scaled import refuse_packed_weights, with_scales_applied
from ..files.stored import InFile, Layout
from ..files.tensor_types import TYPES, WIDER, check_in_gguf
from . import recipes
from .anatomy import Anatomy
from .options import Importance, Options, check_names, find_recipe, find_target, read_patterns
from .pruning import prune

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FILE_TYPE = "the file's type"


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


class Planner:
    """Plans on construction, so that whatever is wrong with the options shows before any work.

    `type` may be None if `assigned` gives the types; the mix then follows the commonest of them.
    """

    def __init__(self, model: Model, type: FormatLike | int | None, **options: Unpack[Options]) -> None:
        check_names(options)
        refuse_packed_weights(model)
        self.options, self._given, self.model = options, model, with_scales_applied(model)
        self.source_names, self.changes = prune(self.model, options.get("prune_layers") or ())
        self.stored = {name: self.model.stored[old] for name, old in self.source_names.items()}

        self._assigned = {name: find_target(kind) for name, kind in (options.get("assigned") or {}).items()}
        for unknown in self._assigned.keys() - self.stored.keys():
            raise ValueError(f"assigned has a tensor {unknown!r}, and the source does not")
        self.type = self._commonest_assigned() if type is None else find_recipe(type)
        self.recipe = recipes.RECIPES[self.type]
        self.method = None if options.get("method") is None else str(options["method"]).lower()
        if self.method not in (None, *METHODS):
            raise ValueError(f"unknown method {options['method']!r}; choose from {', '.join(METHODS)}")
        by_role = {"embedding": options.get("embedding_type"), "output": options.get("output_type")}
        self._by_role = {role: find_target(kind) for role, kind in by_role.items() if kind is not None}
        self._by_pattern = read_patterns(options)

        self.matrix = Importance(options)
        if self.matrix.source is not None and not any(name in self.matrix.all for name in model):
            raise ValueError(f"the importance matrix has no entry for any tensor of {model.path}")

        # As in llama-quantize, overrides steer the mix, and pruned layers still count.
        overrides = options.get("override_kv") or {}
        metadata = {**model.raw_metadata, **overrides} if model.container == "gguf" else {}
        self.anatomy = Anatomy(list(self.stored), metadata)
        self.shards = self._find_shards() if options.get("keep_split") else [list(self.anatomy.layers)]
        self.free: list[str] = []  # the tensors whose type the mix, or `assigned`, decides
        self._seen: Counter[str] = Counter()
        self.choices = {name: self._choose(name) for shard in self.shards for name in shard}

    def _commonest_assigned(self) -> str:
        if not self._assigned:
            raise TypeError("a type is a name such as 'q4_0', not None")
        weights: Counter[str] = Counter()
        for name, kind in self._assigned.items():
            weights[kind] += self.stored[name].layout.size
        return recipes.recipe_like(weights.most_common(1)[0][0])

    def _find_shards(self) -> list[list[str]]:
        """The tensors of each of the source's files, in their order there."""
        homes = {name: self._given.stored[old] for name, old in self.source_names.items()}
        in_files = {name: home for name, home in homes.items() if isinstance(home, InFile)}
        if len(in_files) < len(homes):
            return [list(self.anatomy.layers)]
        shards: dict[object, list[str]] = {file: [] for file in self.model.files}
        for name in sorted(in_files, key=lambda name: in_files[name].offset):
            shards[in_files[name].file].append(name)
        found = list(shards.values())
        while len(found) > 1 and not found[-1]:
            found.pop()
        return found

    def _why_kept(self, name: str) -> str | None:
        stored = self.stored[name]
        if self.type == recipes.COPY:
            return "copied, as asked"
        if self.options.get("leave_output_tensor") and self.anatomy.roles[name] == "output":
            return "left, as asked"
        if stored.keep and not self.options.get("allow_requantize") and not self._asked_for(name):
            return "quantized by its makers"
        return self.anatomy.why_kept(name, stored.layout)

    def _choose(self, name: str) -> Choice:
        layout = self.stored[name].layout
        source = self._given.stored[self.source_names[name]].layout.type.name  # before any scales are applied
        if reason := self._why_kept(name):
            kind = TYPES.get(WIDER.get(layout.type.name, ""), layout.type)
            check_in_gguf(kind, f"tensor {name!r}")
            if kind.name == source:
                return Choice(source, source, layout.shape, layout.nbytes, reason)
            return Choice(source, kind.name, layout.shape, kind.nbytes(layout.shape), f"GGUF has no {source}")

        wanted, reason = self._asked_for(name) or self._from_mix(name, layout)
        target = recipes.fitting_type(wanted, layout.columns)
        if target != wanted:
            reason = f"{wanted}'s blocks of {TYPES[wanted].block_size} do not divide rows of {layout.columns}"
            # f16 would round bf16 and save nothing, but it is what llama-quantize writes.
            if (source, target) == ("bf16", "f16") and self.anatomy.architecture is None:
                target = source
        choice = Choice(source, target, layout.shape, TYPES[target].nbytes(layout.shape), reason)
        choice = choice._replace(fallback_from=wanted if target != wanted else None)
        if target == source:
            return choice
        if (source in FORMATS or source in WIDER) and not self.options.get("allow_requantize"):
            raise ValueError(
                f"tensor {name!r} is already {source}, and quantizing twice adds the errors; start from the "
                "16-bit model, or pass --allow-requantize (allow_requantize=True)"
            )
        if target not in FORMATS:
            return choice
        weighted = self.importance(name, choice) is not None
        suited = methods(target, importance=weighted)
        if FORMATS[target].needs_importance and not weighted and self.is_unobserved(name):
            suited.remove("ggml")
        return choice._replace(
            method=self.method if self.method in suited else suited[0], has_importance=weighted
        )

    def _asked_for(self, name: str) -> tuple[str, str] | None:
        role = self.anatomy.roles[name]
        match = next(
            ((kind, f"matches {text}") for text, p, kind in self._by_pattern if p.search(name)), None
        )
        # A table per layer is an embedding, but one large enough to be named apart.
        if role in self._by_role and not (match and name.startswith("per_layer")):
            return self._by_role[role], f"the {role} type asked for"
        return match

    def _from_mix(self, name: str, layout: Layout) -> tuple[str, str]:
        base, anatomy, role = self.recipe.base, self.anatomy, self.anatomy.roles[name]
        is_output = role == "output" or (role == "embedding" and not anatomy.totals["output"])
        output_reason = "the output layer" + ", which is the embedding too" * (role == "embedding")
        is_mixed = not self.options.get("pure") and base not in ("f32", "f16", "bf16")
        if is_output and "output" in self._by_role and (is_mixed or self._assigned):
            return self._by_role["output"], output_reason
        self.free.append(name)
        if name in self._assigned:
            return self._assigned[name], "chosen for this tensor"
        if not is_mixed:
            return base, _FILE_TYPE
        if (pattern := recipes.ALWAYS_Q8_0.get(anatomy.architecture or "")) and re.search(pattern, name):
            return "q8_0", f"sensitive in {anatomy.architecture}"
        if is_output:
            eight_bits = anatomy.architecture == "falcon" or layout.columns % TYPES[base].block_size
            return "q8_0" if eight_bits else self.recipe.output, output_reason
        facts = self._facts(name, layout)
        for when, kind in self.recipe.rules.get(role, self.recipe.other_roles):
            if when.holds(facts):
                return kind, f"{role.replace('_', ' ') or 'other'} weights {when.description}"
        return base, _FILE_TYPE

    def _facts(self, name: str, layout: Layout) -> recipes.TensorFacts:
        """llama-quantize counts the tensors that its rules have seen, save where a layer may have several."""
        anatomy, role = self.anatomy, self.anatomy.roles[name]
        rank = seen = self._seen[role]
        self._seen[role] += 1
        total = anatomy.totals[role]
        if role in ("up", "gate", "down"):
            total = anatomy.layer_count
            if anatomy.architecture is None:
                rank = seen = anatomy.layers[name]
            elif anatomy.experts > 1:
                rank = anatomy.layers[name]
        is_stack = len(layout.shape) > 2 and layout.shape[-3] > 1
        facts = anatomy.architecture, anatomy.layer_count, anatomy.experts, anatomy.queries_per_key
        return recipes.TensorFacts(rank, seen, total, is_stack, *facts, bool(self.matrix.names))

    def importance(self, name: str, choice: Choice) -> Floats | None:
        """One checked row, or one per expert."""
        if (entry := self.source_names[name]) not in self.matrix.names:
            return None
        given = np.reshape(self.matrix.all[entry], -1)
        if self.anatomy.roles[name] == "embedding" and given.size != choice.shape[-1]:
            return None  # older llama-imatrix wrote entries here that mean something else
        try:
            return prepare_importance(given, FORMATS[choice.type], choice.shape)
        except ValueError as error:
            raise ValueError(f"the importance matrix does not fit tensor {name!r}: {error}") from None

    def is_unobserved(self, name: str) -> bool:
        """Whether importance matrices leave the tensor out, as llama-imatrix does by default."""
        return self.anatomy.roles[name] in ("embedding", "output")

    def needs_importance(self, name: str) -> bool:
        kind, method = self.choices[name].type, self.choices[name].method
        is_fragile = kind in recipes.NEED_IMPORTANCE or (kind, self.type) == ("q2_k", "q2_k_s")
        return is_fragile and method == "ggml" and not self.is_unobserved(name)

    def unmatched_patterns(self) -> list[str]:
        return [text for text, pattern, _ in self._by_pattern if not any(map(pattern.search, self.choices))]
