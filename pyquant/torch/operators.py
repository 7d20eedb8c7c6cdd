"""The kernels as torch operators, which autograd, `torch.compile`, `torch.export` and tracing understand.

An operator takes weights as a uint8 tensor of blocks, with the names of their format and their layout.
"""

from typing import Any

import torch
from torch import Tensor

from ..core.decoding import dequantize
from ..core.matmul import linear
from ..core.packing import wrap_packed
from ..core.registry import ALL_ISAS, FORMATS, find_isa
from ..core.tensor import Quantized, wrap
from ..version import __version__

GGML_LAYOUT = "ggml"


def packed_layout() -> str:
    """A saved graph keeps this name, so that no other CPU or release misreads its packed bytes."""
    return f"{ALL_ISAS[find_isa(None)]} by pyquant {__version__}"


def decoded_shape(blocks: Tensor, format: str) -> tuple[int, ...]:
    spec = FORMATS[format]
    return (*blocks.shape[:-1], blocks.shape[-1] // spec.block_bytes * spec.block_size)


def as_quantized(blocks: Tensor, format: str, layout: str) -> Quantized:
    """The same memory, as the kernels take it."""
    spec, data = FORMATS[format], blocks.contiguous().numpy()
    if blocks.dtype != torch.uint8 or not data.ndim or data.shape[-1] % spec.block_bytes:
        raise ValueError(f"{format} takes uint8 rows of whole blocks, not {data.dtype} of shape {data.shape}")
    if layout == GGML_LAYOUT:
        return wrap(data, spec, decoded_shape(blocks, format))
    if layout != packed_layout():
        raise ValueError(
            f"this graph's weights were packed for {layout}, not for {packed_layout()}; export it again"
        )
    return wrap_packed(data, spec, decoded_shape(blocks, format))


def _for_numpy(x: Tensor) -> Any:
    """NumPy has no bfloat16, so that is left to the core's slower look at its argument."""
    return x if x.dtype is torch.bfloat16 else (x.detach() if x.requires_grad else x).numpy()


def multiply(
    x: Tensor,
    w: Quantized,
    bias: Tensor | None,
    experts: Tensor | None,
    activations: str,
    activation_scale: float | None,
) -> Tensor:
    """`pyquant.linear` on tensors, in the dtype of `x`. Torch records nothing of it."""
    y = linear(
        _for_numpy(x),
        w,
        None if bias is None else _for_numpy(bias),
        experts=None if experts is None else experts.numpy(),
        activations=activations,
        activation_scale=activation_scale,
    )
    return torch.from_numpy(y) if x.dtype is torch.float32 else torch.from_numpy(y).to(x.dtype)


# ---- pyquant::dequantize


def _dequantize(blocks: Tensor, format: str, layout: str) -> Tensor:
    return torch.from_numpy(dequantize(as_quantized(blocks, format, layout)))


def _fake_dequantize(blocks: Tensor, format: str, layout: str) -> Tensor:
    return blocks.new_empty(decoded_shape(blocks, format), dtype=torch.float32)


# ---- pyquant::linear


def _linear(
    x: Tensor,
    blocks: Tensor,
    bias: Tensor | None,
    experts: Tensor | None,
    format: str,
    layout: str,
    *options: Any,
) -> Tensor:
    return multiply(x, as_quantized(blocks, format, layout), bias, experts, *options)


def _fake_linear(x: Tensor, blocks: Tensor, bias: Tensor | None, experts: Tensor | None, *_: Any) -> Tensor:
    return x.new_empty((*(x.shape[:-1] if experts is None else experts.shape), blocks.shape[-2]))


def _input_gradient(
    gradient: Tensor, blocks: Tensor, experts: Tensor | None, format: str, layout: str
) -> Tensor:
    """`gradient @ w` sums across blocks, so the weights are decoded, one matrix at a time."""
    if experts is None:
        return gradient @ _dequantize(blocks, format, layout).to(gradient.dtype)
    result = _fake_input_gradient(gradient, blocks, experts, format, layout)
    for expert in torch.unique(experts):
        chosen = experts == expert
        result[chosen] = _input_gradient(gradient[chosen], blocks[expert], None, format, layout)
    return result


def _fake_input_gradient(
    gradient: Tensor, blocks: Tensor, _: Tensor | None, format: str, layout: str
) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], decoded_shape(blocks, format)[-1]))


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.blocks, _, ctx.experts, ctx.format, ctx.layout, *_ = inputs
    ctx.has_shared_input = x.ndim < output.ndim


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The weights are frozen, and the rounding of activations passes gradients straight through."""
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = torch.ops.pyquant.input_gradient(gradient, ctx.blocks, ctx.experts, ctx.format, ctx.layout)
        of_x = of_x.sum(-2) if ctx.has_shared_input else of_x
    if ctx.needs_input_grad[2]:
        rows = gradient.reshape(-1, gradient.shape[-1])
        if ctx.experts is None:
            of_bias = rows.sum(0)
        else:
            of_bias = rows.new_zeros(ctx.blocks.shape[:2]).index_add(0, ctx.experts.flatten(), rows)
    return of_x, None, of_bias, None, None, None, None, None


_LIBRARY = torch.library.Library("pyquant", "DEF")  # type: ignore[no-untyped-call]


def _define(name: str, arguments: str, kernel: Any, fake: Any) -> None:
    torch.library.define(f"pyquant::{name}", f"({arguments}) -> Tensor", lib=_LIBRARY)
    torch.library.impl(f"pyquant::{name}", "cpu", kernel, lib=_LIBRARY)
    torch.library.register_fake(f"pyquant::{name}", fake, lib=_LIBRARY)


_define("dequantize", "Tensor blocks, str format, str layout", _dequantize, _fake_dequantize)
_define(
    "linear",
    "Tensor x, Tensor blocks, Tensor? bias, Tensor? experts, str format, str layout, str activations, "
    "float? activation_scale",
    _linear,
    _fake_linear,
)
_define(
    "input_gradient",
    "Tensor gradient, Tensor blocks, Tensor? experts, str format, str layout",
    _input_gradient,
    _fake_input_gradient,
)
torch.library.register_autograd("pyquant::linear", _backward, setup_context=_keep_for_backward, lib=_LIBRARY)
