"""Mixtures of experts, which transformers keeps in 3-D parameters, on `pyquant.linear(x, w, experts=ids)`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .weight import QuantizedWeight

# Called with a parameter's name, the inputs that it is about to multiply, and the experts chosen for them.
Observer = Callable[[str, Tensor, Tensor], None]


def is_experts(module: nn.Module) -> bool:
    """Whether the module follows transformers' interface for experts, which `run_experts` implements."""
    return all(hasattr(module, name) for name in ("down_proj", "has_gate", "has_bias", "is_transposed"))


def project(module: Any, name: str, x: Tensor, ids: Tensor) -> Tensor:
    """Each token's chosen experts in one parameter, times `x`: (tokens, k), or (tokens, used, k)."""
    weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
    if isinstance(weight, QuantizedWeight):
        return weight.linear(x, bias, ids)

    from transformers.integrations.moe import _grouped_linear

    experts, order = ids.flatten().sort()
    rows = x[order // ids.shape[1]] if x.ndim == 2 else x.flatten(0, 1)[order]
    ends = torch.searchsorted(experts, torch.arange(len(weight)), right=True, out_int32=True)
    y = _grouped_linear(rows, weight, ends, None if bias is None else bias[experts], module.is_transposed)
    return torch.unflatten(y[order.argsort()], 0, ids.shape)


def run_experts(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    observe: Observer | None = None,
    multiply: Callable[[Any, str, Tensor, Tensor], Tensor] = project,
) -> Tensor:
    """The module's `forward`, under transformers' names for its arguments."""

    def product(name: str, x: Tensor) -> Tensor:
        if observe:
            observe(name, x, top_k_index)
        return multiply(module, name, x, top_k_index).flatten(0, 1)

    if module.has_gate:
        inner = module._apply_gate(product("gate_up_proj", hidden_states))
    else:
        inner = module.act_fn(product("up_proj", hidden_states))
    outputs = product("down_proj", torch.unflatten(inner, 0, top_k_index.shape))
    if getattr(module, "has_post_expert_norm", False):
        outputs = module._apply_post_expert_norm(outputs, top_k_index.flatten())
    weighted = torch.unflatten(outputs, 0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)
