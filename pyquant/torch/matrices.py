"""Finding a model's matrices: which modules share each, what it is for, and how it is laid out."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from transformers.pytorch_utils import Conv1D

from .weight import QuantizedWeight

Linear = nn.Linear | Conv1D

_POSITIONS = re.compile(r"(^|_)(pos|positions?|positional|wpe|type|relative|rel|bias)(_|$)")
_NO_KERNEL = "not the weight of an nn.Linear, an nn.Embedding or experts"
_TASK_HEADS = ("classifier", "score", "qa_outputs")  # in transformers; peft trains them in full
_TRANSPOSED_EXPERTS = ("Llama4TextExperts",)  # others say so themselves, by `is_transposed`


def linear_layers(model: nn.Module) -> dict[str, Linear]:
    """By name: float or quantized, subclasses included."""
    found: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    return {name: layer for name, layer in found.items() if isinstance(layer, Linear)}


def weight_of(layer: Linear) -> Tensor:
    """A view with one row per output. GPT-2's Conv1D stores the transpose."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


def ends_of(model: Any) -> tuple[Any, Any]:
    """A language model's token embedding and output layer; None for what it lacks."""
    embedding = head = None
    with suppress(AttributeError, NotImplementedError):
        embedding = model.get_input_embeddings()
    with suppress(AttributeError, NotImplementedError):
        head = model.get_output_embeddings()
    return embedding, head


class Owner(NamedTuple):
    """A module that holds a matrix."""

    path: str
    module: Any
    attribute: str

    @property
    def key(self) -> str:
        """The matrix's name in a state dict."""
        return f"{self.path}.{self.attribute}".removeprefix(".")

    @property
    def name(self) -> str:
        """The name that users give: the layer's, or the parameter's if the module has several."""
        return self.path if self.attribute == "weight" and self.path else self.key

    @property
    def holds_experts(self) -> bool:
        is_experts = "Expert" in type(self.module).__name__ or hasattr(self.module, "has_gate")
        return is_experts and "bias" not in self.attribute

    @property
    def is_transposed(self) -> bool:
        """Whether the module stores (inputs, outputs)."""
        if self.holds_experts:
            return getattr(self.module, "is_transposed", type(self.module).__name__ in _TRANSPOSED_EXPERTS)
        return isinstance(self.module, Conv1D)

    @property
    def is_multiplied_whole(self) -> bool:
        """If not, rows may be looked up or sliced, which the packed layout does not allow."""
        if isinstance(self.module, Linear):
            return True
        return self.holds_experts and getattr(self.module, self.attribute).ndim == 3

    def _recomputing_hooks(self) -> dict[int, Any]:
        """Torch's hooks that compute this matrix from other parameters before each call."""
        return {
            key: hook
            for key, hook in self.module._forward_pre_hooks.items()
            if (isinstance(hook, WeightNorm | SpectralNorm) and hook.name == self.attribute)
            or (isinstance(hook, prune.BasePruningMethod) and hook._tensor_name == self.attribute)
        }

    @property
    def can_be_parameter(self) -> bool:
        if parametrize.is_parametrized(self.module, self.attribute):
            return len(self.module.parametrizations) == 1
        return self.attribute in self.module._parameters or bool(self._recomputing_hooks())

    @torch.no_grad()
    def values(self) -> Tensor:
        """What the module would use if it were called now, with one row per output."""
        for hook in self._recomputing_hooks().values():
            hook(self.module, ())
        values: Tensor = getattr(self.module, self.attribute)
        values = values.dequantize() if isinstance(values, QuantizedWeight) else values.detach()
        return values.mT if self.is_transposed else values

    def set(self, parameter: nn.Parameter) -> None:
        """Also drops whatever the matrix was computed from."""
        for hook in self._recomputing_hooks().values():
            if isinstance(hook, WeightNorm):
                nn.utils.remove_weight_norm(self.module, self.attribute)
            elif isinstance(hook, SpectralNorm):
                nn.utils.remove_spectral_norm(self.module, self.attribute)
            else:
                prune.remove(self.module, self.attribute)  # type: ignore[no-untyped-call]
        if parametrize.is_parametrized(self.module, self.attribute):
            # Torch's remove_parametrizations would edit the class, which copies of the module share.
            self.module.__class__ = parametrize.type_before_parametrizations(self.module)
            del self.module.parametrizations
        setattr(self.module, self.attribute, parameter)


def _owners(model: nn.Module) -> Iterator[tuple[Owner, Any]]:
    """Each with a value that is equal for those that share a matrix."""
    for path, module in model.named_modules(remove_duplicate=False):
        held = {name: value for name, value in module._parameters.items() if value is not None}
        if isinstance(module, Linear | nn.Embedding) and "weight" not in module._parameters:
            yield Owner(path, module, "weight"), id(module)  # computed from other parameters
        elif not isinstance(module, parametrize.ParametrizationList):
            for attribute, value in held.items():
                if nn.parameter.is_lazy(value):
                    raise ValueError(f"{path} has no weights yet; run the model once first")
                if value.ndim >= 2:
                    yield Owner(path, module, attribute), id(value)


def find_matrices(model: nn.Module) -> list[list[Owner]]:
    """The owners of each weight of two or more axes."""
    groups: dict[Any, list[Owner]] = {}
    for owner, identity in _owners(model):
        groups.setdefault(identity, []).append(owner)
    return list(groups.values())


def _is_router(model: nn.Module, owner: Owner) -> bool:
    parent, _, name = owner.path.rpartition(".")
    if "Router" in type(owner.module).__name__ or "router" in owner.path.split("."):
        return True
    return name == "gate" and hasattr(model.get_submodule(parent), "experts")


def _why_float(model: nn.Module, owner: Owner) -> str | None:
    module, attribute = owner.module, owner.attribute
    if _is_router(model, owner):
        return "a router is small, and rounding it would change which experts are chosen"
    if any(part.startswith("lora_") for part in owner.key.split(".")):
        return "an adapter stays trainable"
    if owner.path.partition(".")[0] in _TASK_HEADS and hasattr(model, "base_model_prefix"):
        return "a task's head stays trainable"
    if isinstance(module, Linear | nn.Embedding) and attribute == "weight":
        if not owner.can_be_parameter:
            return "the module computes this weight itself"
        if isinstance(module, Linear):
            return None
        if _POSITIONS.search(owner.path.rpartition(".")[2]) or "Position" in type(module).__name__:
            return "a table of positions or token types is small and sensitive"
        return None if module.max_norm is None else "max_norm rewrites the rows that are looked up"
    if isinstance(module, nn.MultiheadAttention) and attribute.endswith("proj_weight"):
        return None
    if owner.holds_experts and getattr(module, attribute).ndim <= 3:
        return None
    if isinstance(module, nn.modules.conv._ConvNd):
        return "there is no kernel for convolutions"
    return _NO_KERNEL


def why_float(model: nn.Module, owners: Sequence[Owner]) -> str | None:
    """Why a matrix should stay in floats, or None. A module of an unknown kind follows those tied to it."""
    reasons = [_why_float(model, owner) for owner in owners]
    objection = next((reason for reason in reasons if reason not in (None, _NO_KERNEL)), None)
    return objection or (None if None in reasons else _NO_KERNEL)
