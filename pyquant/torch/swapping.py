"""Finding a model's linear layers, and putting quantized ones in their place."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..core.encoding import quantize
from ..core.registry import FormatLike
from .layers import QuantizedEmbedding, QuantizedLinear

Model = TypeVar("Model", bound=nn.Module)
Linear = nn.Linear | Conv1D

_FEW_TOKENS = 128


def linear_layers(model: nn.Module) -> dict[str, Linear]:
    """By name. Subclasses are left out: they compute something else, or their owner reads their weights."""
    found: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    return {name: layer for name, layer in found.items() if type(layer) in (nn.Linear, Conv1D)}


def weight_of(layer: Linear) -> Tensor:
    """A view with one row per output. GPT-2's Conv1D stores the transpose."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


def ends_of(model: Any) -> tuple[Any, Any]:
    """A language model's token embedding and output layer; None for what it lacks."""
    if not hasattr(model, "get_output_embeddings"):
        return None, None
    return model.get_input_embeddings(), model.get_output_embeddings()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _run_politely(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Torch's threads spin after each operation, on the cores that the next product needs.

    So it gets only one, unless there are enough tokens for its own share of the work to matter.
    """
    first = args[0] if args else kwargs.get("input_ids", kwargs.get("inputs_embeds"))
    if (
        isinstance(first, Tensor)
        and first.shape[: -1 if first.is_floating_point() else None].numel() > _FEW_TOKENS
    ):
        return forward(*args, **kwargs)
    with torch_threads(1):
        return forward(*args, **kwargs)


def adapt(model: Any) -> None:
    """What a model needs once it has quantized layers."""
    model._weight_conversions = []  # or save_pretrained would rename tensors as the original files had them
    model.forward = update_wrapper(partial(_run_politely, model.forward), model.forward)


def quantize_model(
    model: Model,
    format: FormatLike,
    *,
    method: str | None = None,
    embedding_type: FormatLike | None = "q8_0",
    skip: Collection[str] = (),
    importance: Mapping[str, Any] | None = None,
    activations: str = "int8",
    activation_scales: Mapping[str, float] | None = None,
) -> Model:
    """Swaps the model's linear layers for `QuantizedLinear`, in place, and returns it.

    The token embedding and the output layer take `embedding_type`, or stay floats for None. `skip`,
    `importance` and `activation_scales` go by layer name. After an error the model is as it was.
    """
    layers, (embedding, head) = linear_layers(model), ends_of(model)
    if "" in layers or not layers:
        raise ValueError("the model has no float linear layers inside it; for one layer, use QuantizedLinear")
    importance, scales = importance or {}, activation_scales or {}
    if unknown := sorted({*skip, *importance, *scales} - set(layers)):
        raise ValueError(f"the model has no linear layer {unknown[0]!r}; the first is {next(iter(layers))!r}")
    tied = type(embedding) is nn.Embedding and head is not None and head.weight is embedding.weight

    made: dict[nn.Module, nn.Module] = {}
    for name, layer in layers.items():
        if name in skip or layer in made or (layer is head and embedding_type is None):
            continue
        try:
            if layer is head and embedding_type is not None:
                weight = quantize(weight_of(layer), embedding_type)
            else:
                weight = quantize(weight_of(layer), format, method=method, importance=importance.get(name))
            shared = tied and layer is head
            made[layer] = QuantizedLinear(
                weight,
                layer.bias,
                activations=activations,
                activation_scale=scales.get(name),
                packed=not shared,
            )
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if shared:
            made[embedding] = QuantizedEmbedding(weight, embedding.weight.dtype)
    if type(embedding) is nn.Embedding and not tied and embedding_type is not None:
        made[embedding] = QuantizedEmbedding(
            quantize(embedding.weight, embedding_type), embedding.weight.dtype
        )

    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in made:
            model.set_submodule(name, made[module])
    adapt(model)
    return model
