"""Swapping a model's float weights for quantized ones."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..core.encoding import quantize
from ..core.methods import methods
from ..core.registry import FORMATS, FormatLike, find_format
from ..core.tensor import QTensor
from ..quantizing.recipes import fitting_type
from .experts import is_experts, run_experts
from .layers import QuantizedEmbedding, QuantizedLinear
from .matrices import Linear, Owner, ends_of, find_matrices, why_float
from .report import make_report
from .state import add_state_hooks
from .weight import DEFAULT_ACTIVATIONS, QuantizedWeight, as_parameter, make_weight

Model = TypeVar("Model", bound=nn.Module)

_FEW_TOKENS = 128
_SKIPPED, _NO_EMBEDDING_TYPE = ("named in skip", "embedding_type is None")
_log = logging.getLogger(__package__)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _has_few_tokens(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    names = ("input_ids", "inputs_embeds", "decoder_input_ids")
    first = args[0] if args else next((kwargs[name] for name in names if kwargs.get(name) is not None), None)
    if not isinstance(first, Tensor) or kwargs.get("input_features") is not None:
        return False
    return first.shape[: -1 if first.is_floating_point() else None].numel() <= _FEW_TOKENS


def _run_politely(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Torch's threads spin after each operation, on the cores that the next product needs.

    So it gets only one, unless there are enough tokens for its own share of the work to matter.
    Pickled models refer to this function by name.
    """
    if torch.compiler.is_compiling() or torch._C._is_tracing() or not _has_few_tokens(args, kwargs):
        return forward(*args, **kwargs)
    with torch_threads(1):
        return forward(*args, **kwargs)


def adapt(model: Any) -> None:
    """What a model needs once it has quantized weights."""
    for module in model.modules():
        if hasattr(module, "save_pretrained"):  # or it would rename and split tensors as the source had them
            module._weight_conversions = []
    if getattr(model.forward, "func", None) is not _run_politely:
        model.forward = update_wrapper(partial(_run_politely, model.forward), model.forward)


def _prepare(owners: Sequence[Owner], w: QTensor, **options: Any) -> Any:
    """The parameter that `owners` will share. Nothing changes yet."""
    first = owners[0]
    old = getattr(first.module, first.attribute)
    shape = tuple((old.mT if first.is_transposed else old).shape)
    if w.shape != shape:
        raise ValueError(f"{first.key} has shape {shape}, with one row per output, not {w.shape}")
    is_transposed = first.is_transposed and any(type(owner.module) is not Conv1D for owner in owners)
    packed = all(owner.is_multiplied_whole for owner in owners)
    return as_parameter(make_weight(w, old.dtype, packed=packed, is_transposed=is_transposed, **options))


def _put(owners: Sequence[Owner], weight: Any) -> None:
    """Modules change in place, so their hooks, and references to them, stay good."""
    is_conv1d = all(type(owner.module) is Conv1D for owner in owners)
    for owner in owners:
        module = owner.module
        owner.set(weight)
        add_state_hooks(module)
        if type(module) is nn.Linear or is_conv1d:
            module.__class__ = QuantizedLinear
            module.out_features, module.in_features = weight.shape
        elif type(module) is nn.Embedding:
            module.__class__ = QuantizedEmbedding
        elif is_experts(module):
            module.forward = partial(run_experts, module)
        if isinstance(module, Linear) and isinstance(module.bias, nn.Parameter):
            module.bias.requires_grad_(False)


def _scale_of(owners: Sequence[Owner], scales: Mapping[str, float] | None) -> float | None:
    """Of tied layers' static scales, the smallest clips least."""
    return min((scales[owner.name] for owner in owners if scales and owner.name in scales), default=None)


def install(
    model: nn.Module,
    weights: Mapping[str, QTensor],
    *,
    activations: str = DEFAULT_ACTIVATIONS,
    activation_scales: Mapping[str, float] | None = None,
) -> None:
    """Puts `weights`, which have one row per output, in place of the parameters that they are named after.

    Each is fetched once, when it is needed. Modules that are tied to a named parameter share its weight.
    """
    groups = find_matrices(model)
    if unknown := set(weights) - {owner.key for owners in groups for owner in owners}:
        raise ValueError(f"the model has no matrix {min(unknown)!r}")
    names = set(weights)
    for owners in groups:
        given = {owner.key: weights[owner.key] for owner in owners if owner.key in names}
        first = next(iter(given.values()), None)
        for w in {id(w): w for w in given.values()}.values():
            sharing = [owner for owner in owners if given.get(owner.key, first) is w]
            scale = _scale_of(sharing, activation_scales)
            _put(sharing, _prepare(sharing, w, activations=activations, activation_scale=scale))
    adapt(model)


def set_activations(model: nn.Module, activations: str, scales: Mapping[str, float] | None = None) -> None:
    """How every quantized layer of the model treats its inputs."""
    groups = find_matrices(model)
    _check_names([owner for owners in groups for owner in owners], (), scales or {})
    for owners in groups:
        weight = getattr(owners[0].module, owners[0].attribute)
        if isinstance(weight, QuantizedWeight):
            scale = _scale_of(owners, scales)
            weight.encoding = weight.encoding._replace(activations=activations, activation_scale=scale)


def _is_inside(owner: Owner, name: str) -> bool:
    return f"{owner.key}.".startswith(f"{name}.")


def _check_names(owners: Sequence[Owner], skip: Collection[str], *tables: Mapping[str, Any]) -> None:
    if isinstance(skip, str):
        raise TypeError(f"skip is a list of names, such as [{skip!r}]")
    if not all(isinstance(table, Mapping) for table in tables):
        raise TypeError("importance and scales map layer names to values, as calibrate(...).importance does")
    unknown = {name for table in tables for name in table} - {owner.name for owner in owners}
    unknown |= {name for name in skip if not any(_is_inside(owner, name) for owner in owners)}
    if unknown:
        raise ValueError(f"the model has no linear layer {min(unknown)!r}; the first is {owners[0].name!r}")


def _why_kept(model: nn.Module, owners: Sequence[Owner], skip: Collection[str]) -> str | None:
    is_skipped = any(_is_inside(owner, name) for owner in owners for name in skip)
    return _SKIPPED if is_skipped else why_float(model, owners)


def quantize_model(
    model: Model,
    format: FormatLike,
    *,
    method: str | None = None,
    embedding_type: FormatLike | None = "q8_0",
    skip: Collection[str] = (),
    importance: Mapping[str, Any] | None = None,
    activations: str = DEFAULT_ACTIVATIONS,
    activation_scales: Mapping[str, float] | None = None,
) -> Model:
    """Quantizes the model's linear layers, experts and embeddings, in place, and returns it.

    Embeddings and the output layer take `embedding_type`, or stay floats for None. `skip`, `importance` and
    `activation_scales` go by layer name. `model.quantization_report` then says what fell back to another
    format or stayed in floats, and why. After an error the model is as it was.
    """
    format, embedding_type = find_format(format).name, embedding_type and find_format(embedding_type).name
    if method is not None and method not in methods(format):
        raise ValueError(
            f"method {method!r} does not suit {format}; choose from {', '.join(methods(format))}"
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, not {type(model).__name__}; load_model opens one")
    groups, head, importance = find_matrices(model), ends_of(model)[1], importance or {}
    everyone = [owner for owners in groups for owner in owners]
    if not groups:
        raise ValueError("the model has no linear layers, experts or embeddings to quantize")
    if any(each.is_meta for each in model.parameters()):
        raise ValueError("the model has parameters on the meta device, which hold no values; load them first")
    _check_names(everyone, skip, importance, activation_scales or {})

    formats: dict[str, str] = {}
    fallbacks: dict[str, str] = {}
    floats: dict[str, str] = {}
    made = []
    for owners in groups:
        first = owners[0]
        old = first.module._parameters.get(first.attribute)
        if isinstance(old, QuantizedWeight) and not getattr(model, "is_from_gguf", False):
            formats |= {owner.name: old.format for owner in owners}
            continue
        is_end = any(isinstance(owner.module, nn.Embedding) or owner.module is head for owner in owners)
        wanted = embedding_type if is_end else format
        if (reason := _why_kept(model, owners, skip)) or wanted is None:
            if isinstance(old, QuantizedWeight):
                formats[first.name] = old.format
            else:
                floats[first.name] = reason or _NO_EMBEDDING_TYPE
            continue
        values = first.values()
        chosen = fitting_type(wanted, values.shape[-1])
        misfit = f"{wanted}'s blocks of {FORMATS[wanted].block_size} do not divide rows of {values.shape[-1]}"
        if chosen not in FORMATS:
            floats[first.name] = misfit
            continue
        if chosen != wanted:
            fallbacks[first.name] = f"{misfit}, so {chosen} is used"
        rule = {} if is_end else {"importance": importance.get(first.name)}
        if not is_end and method in methods(chosen):
            rule["method"] = method
        try:
            options = {"activations": activations, "activation_scale": _scale_of(owners, activation_scales)}
            made.append((owners, _prepare(owners, quantize(values, chosen, **rule), **options)))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{first.name}: {error}") from None
        formats |= {owner.name: chosen for owner in owners}

    if not made and formats and not floats:
        raise ValueError("the model is already quantized; start from its float weights")
    for owners, weight in made:
        _put(owners, weight)
    adapt(model)
    report = make_report(model, formats, fallbacks, floats)
    vars(model).update(quantization_report=report, is_from_gguf=False)
    if fallbacks or set(floats.values()) - {_SKIPPED, _NO_EMBEDDING_TYPE}:
        _log.warning("pyquant: %s", report)
    return model
