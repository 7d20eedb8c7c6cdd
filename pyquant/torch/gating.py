"""Gated feed-forward layers without their two widest temporaries, which cost a tenth of a chunk's time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

# Transformers' classes that compute down(act(gate(x)) * up(x)), and nothing else.
_GATED = {f"{family}MLP" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3_5", "Gemma2", "Gemma3")}


@contextmanager
def replacing_forward(module: nn.Module, forward: Any) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own


def _gate_in_place(module: Any, x: Tensor) -> Tensor:
    gates = module.gate_proj(x)
    is_silu = type(module.act_fn).__name__.startswith("SiLU")
    gates = nn.functional.silu(gates, inplace=True) if is_silu else module.act_fn(gates)
    result: Tensor = module.down_proj(gates.mul_(module.up_proj(x)))
    return result


def _has_hooks(module: nn.Module) -> bool:
    return any(each._forward_hooks for each in module.modules())


@contextmanager
def gating_in_place(*models: nn.Module) -> Iterator[None]:
    """For passes without gradients. A layer whose outputs a hook may keep is left as it is."""
    with ExitStack() as undo:
        for module in (module for model in models for module in model.modules()):
            is_known = type(module).__name__ in _GATED and type(module).__module__.startswith("transformers.")
            if is_known and not ("forward" in vars(module) or _has_hooks(module)):
                undo.enter_context(replacing_forward(module, partial(_gate_in_place, module)))
        yield
