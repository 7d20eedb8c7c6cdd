"""A quantized weight that stands in for a float tensor, so that any module's own code runs on it.

Products and look-ups run on the kernels, and views stay quantized. Any other operation gets a decoded copy.
A handler below returns None for arguments that it has no kernel for.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ..core.blocks import check_weights
from ..core.matmul import linear
from ..core.packing import pack, unpack
from ..core.tensor import QTensor, Quantized
from .operators import GGML_LAYOUT, as_quantized, decoded_shape, multiply, packed_layout

aten = torch.ops.aten
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_count_dispatch_modes = torch._C._len_torch_dispatch_stack

_DESCRIBING = ("__get__", "__len__", "size", "dim", "numel", "t", "transpose")  # these read no values
_IN_PLACE = re.compile(r"[a-z_]*[a-z]_|__setitem__|__i(add|sub|mul|truediv|div|pow)__")


# ggml's one scale for 256 activations is faster, but outliers make it far less accurate in some models.
DEFAULT_ACTIVATIONS = "int8_per_32"


def _for_linear(activations: str, scale: float | None) -> str:
    """A static scale replaces those of either kind of int8."""
    return "int8" if scale is not None and activations == DEFAULT_ACTIVATIONS else activations


class Encoding(NamedTuple):
    """All that describes a weight, but for its bytes."""

    format: str
    layout: str
    dtype: torch.dtype  # of the tensor that it stands for
    is_transposed: bool  # that tensor's last two axes are (inputs, outputs)
    activations: str
    activation_scale: float | None
    multiplier: float = 1.0  # of every value, after `mul_` or `div_`


class QuantizedWeight(Tensor):
    """A frozen tensor whose values are held in `blocks`, which have one row per output."""

    blocks: Tensor
    encoding: Encoding

    def __new__(cls, blocks: Tensor, encoding: Encoding) -> QuantizedWeight:
        *stack, rows, columns = decoded_shape(blocks, encoding.format)
        shape = (*stack, columns, rows) if encoding.is_transposed else (*stack, rows, columns)
        if type(blocks) is not Tensor or _count_dispatch_modes():  # the compiler's stand-ins
            strides = (0,) * len(shape)
            return Tensor._make_wrapper_subclass(
                cls, shape, strides, dtype=encoding.dtype, device=blocks.device
            )
        # Some of torch's C++ reads storage directly, and would crash on a wrapper's null pointer.
        nans = torch.full((), torch.nan, dtype=encoding.dtype, device="cpu").expand(shape)
        return Tensor._make_subclass(cls, nans)

    def __init__(self, blocks: Tensor, encoding: Encoding) -> None:
        self.blocks, self.encoding = blocks, encoding

    @property
    def format(self) -> str:
        return self.encoding.format

    @cached_property
    def quantized(self) -> Quantized:
        """The same bytes, as a `QTensor` or a `PackedTensor`."""
        return as_quantized(self.blocks, self.encoding.format, self.encoding.layout)

    @property
    def same_in_blocks(self) -> Quantized | None:
        """`quantized`, if it has this tensor's own values. `compare` then judges it by its format."""
        return None if self.encoding.is_transposed or self.encoding.multiplier != 1 else self.quantized

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.blocks.nbytes

    def dequantize(self) -> Tensor:
        decoded = self._decode(self.blocks)
        return decoded.mT.contiguous() if self.encoding.is_transposed else decoded

    def _decode(self, blocks: Tensor) -> Tensor:
        format, layout, dtype, *_ = self.encoding
        decoded: Tensor = torch.ops.pyquant.dequantize(blocks, format, layout)
        return (decoded if self.encoding.multiplier == 1 else decoded * self.encoding.multiplier).to(dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None, experts: Tensor | None = None) -> Tensor:
        """`pyquant.linear(x, w, bias, experts=experts)`, however the weight is transposed."""
        format, layout, _, _, activations, scale, multiplier = self.encoding
        activations = _for_linear(activations, scale)
        if multiplier != 1:
            scaled = self._with(multiplier=1.0).linear(x, None, experts) * multiplier
            return scaled if bias is None else scaled + (bias if experts is None else bias[experts])
        if _is_recorded(x, bias):
            y: Tensor = torch.ops.pyquant.linear(
                x, self.blocks, bias, experts, format, layout, activations, scale
            )
            return y
        return multiply(x, self.quantized, bias, experts, activations, scale)

    def _with(self, blocks: Tensor | None = None, **changes: Any) -> QuantizedWeight:
        return QuantizedWeight(self.blocks if blocks is None else blocks, self.encoding._replace(**changes))

    def _become(self, other: QuantizedWeight) -> QuantizedWeight:
        """Changes in place, so that every module that shares this weight follows."""
        self.blocks, self.encoding = other.blocks, other.encoding._replace(dtype=self.dtype)
        vars(self).pop("quantized", None)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight(format={self.format!r}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (self.quantized, self.encoding, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self._with(self.blocks.clone())
        return as_parameter(twin) if isinstance(self, nn.Parameter) else twin

    # ---- What torch asks of a tensor subclass

    def __tensor_flatten__(self) -> tuple[list[str], Encoding]:
        return ["blocks"], self.encoding

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], encoding: Encoding, *_: Any) -> QuantizedWeight:
        return QuantizedWeight(parts["blocks"], encoding)

    def _stable_hash_for_caching(self) -> str:
        return f"{tuple(self.shape)} {self.encoding}"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Sees a call as Python made it, before torch breaks a product up or picks a fused float kernel."""
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = _FUNCTIONS[func](*args, **kwargs) if func in _FUNCTIONS else None
            if result is not None:
                return result
            if _is_compiling():
                return func(*args, **kwargs)
            if _is_tracing() and func.__name__ not in _DESCRIBING:  # a saved trace cannot hold a subclass
                args, kwargs = tree_map_only(QuantizedWeight, _floats, (args, kwargs))
            return _freeze_views(func(*args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Sees whatever remains, as ATen's operators."""
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False):  # a view shares the version counter of its base
                return _dispatch(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})


class _DecodedView(Tensor):
    """A view of a weight that had to be decoded. A write to it would never reach the weight."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _IN_PLACE.fullmatch(func.__name__) and isinstance(args[0] if args else kwargs.get("tensor"), cls):
            _refuse_change()
        if QuantizedWeight in types:
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            return _freeze_views(func(*args, **kwargs))


def _freeze_views(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_freeze_views, result))
    is_decoded_view = type(result) is Tensor and isinstance(result._base, QuantizedWeight)
    return result.as_subclass(_DecodedView) if is_decoded_view else result


def make_weight(
    w: Quantized,
    dtype: torch.dtype = torch.float32,
    *,
    packed: bool = True,
    is_transposed: bool = False,
    activations: str = DEFAULT_ACTIVATIONS,
    activation_scale: float | None = None,
) -> QuantizedWeight:
    """`w` has one row per output. Packed weights multiply faster, but their rows cannot be looked up."""
    if check_weights(w, "weight").ndim not in (2, 3):
        raise ValueError(f"weight must be a matrix, or one for each expert, not shape {w.shape}")
    nothing = QTensor(b"", w.format, (0, w.shape[-1]))  # a product with it refuses wrong options now
    kind = _for_linear(activations, activation_scale)
    linear(np.empty((0, w.shape[-1])), nothing, activations=kind, activation_scale=activation_scale)
    data = (pack(unpack(w)) if packed else unpack(w))._bytes
    scale = None if activation_scale is None else float(activation_scale)
    layout = packed_layout() if packed else GGML_LAYOUT
    with torch.inference_mode(False):  # or the weight could never take part in training
        blocks = torch.from_numpy(np.require(data, requirements="W"))
        return QuantizedWeight(blocks, Encoding(w.format, layout, dtype, is_transposed, activations, scale))


def as_parameter(weight: QuantizedWeight) -> Any:
    with torch.inference_mode(False):
        return nn.Parameter(weight, requires_grad=False)


def remake_weight(w: Quantized, encoding: Encoding) -> QuantizedWeight:
    """`w`, to be used as `encoding` says. It is packed for this CPU if `encoding` was packed for any."""
    weight = make_weight(
        w, encoding.dtype, packed=encoding.layout != GGML_LAYOUT, is_transposed=encoding.is_transposed
    )
    weight.encoding = encoding._replace(format=w.format, layout=weight.encoding.layout)
    return weight


def _rebuild(w: Quantized, encoding: Encoding, is_parameter: bool) -> Any:
    weight = remake_weight(w, encoding)
    return as_parameter(weight) if is_parameter else weight


def _is_recorded(x: Tensor, bias: Tensor | None) -> bool:
    """Whether torch must see the product. If not, going round its dispatcher saves most of a small call."""
    if _is_compiling() or type(x) is not Tensor or _is_tracing() or _count_dispatch_modes():
        return True
    return torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))


# ---- Products


def _is_weight(w: Any, ndim: int, *, transposed: bool) -> bool:
    return isinstance(w, QuantizedWeight) and w.blocks.ndim == ndim and w.encoding.is_transposed == transposed


def _floats(x: Any) -> Any:
    return x.dequantize() if isinstance(x, QuantizedWeight) else x


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if _is_weight(weight, 2, transposed=False) and (bias is None or bias.shape == weight.shape[:1]):
        return weight.linear(_floats(input), _floats(bias))
    return None


def _matmul(input: Any, other: Any, *, out: Tensor | None = None) -> Any:
    if out is not None:
        return None
    if _is_weight(other, 2, transposed=True):
        return other.linear(_floats(input))
    if _is_weight(input, 2, transposed=False):
        x = _floats(other)
        return input.linear(x) if x.ndim == 1 else input.linear(x.mT).mT.contiguous()
    if _is_weight(other, 3, transposed=True) and input.ndim == 3 and len(input) == len(other):
        everyone = torch.arange(len(other)).expand(input.shape[1], -1)
        return other.linear(_floats(input).transpose(0, 1), experts=everyone).transpose(0, 1).contiguous()
    return None


def _addmm(bias: Tensor, x: Tensor, w: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    if not _is_weight(w, 2, transposed=True) or (beta, alpha) != (1, 1):
        return None
    return w.linear(_floats(x)) + _floats(bias)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Torch would multiply strided inputs as a batch, by an expanded and therefore decoded weight."""
    if _is_tracing():
        return None
    q = query.contiguous()
    k = q if key is query else key.contiguous()
    v = k if value is key else value.contiguous()
    return functional.multi_head_attention_forward(q, k, v, *args, **kwargs)


# ---- Rows


def _has_rows(w: Any) -> bool:
    """Whether indexing the first axis of the blocks indexes that of the weight."""
    if not isinstance(w, QuantizedWeight):
        return False
    return w.blocks.ndim == 3 or (w.encoding.layout == GGML_LAYOUT and not w.encoding.is_transposed)


def _embedding(w: Any, ids: Tensor, *_: Any) -> Tensor | None:
    return w._decode(aten.embedding(w.blocks, ids)) if _has_rows(w) and w.ndim == 2 else None


def _look_up(ids: Tensor, w: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any) -> Any:
    return _embedding(w, ids) if max_norm is None else None


def _view_of_rows(w: QuantizedWeight, blocks: Tensor) -> Tensor:
    return w._with(blocks) if blocks.ndim > 1 else w._decode(blocks)


def _select(w: Any, dim: int, index: int) -> Tensor | None:
    return _view_of_rows(w, w.blocks[index]) if dim == 0 and _has_rows(w) else None


def _slice(w: Any, dim: int = 0, *bounds: Any) -> Tensor | None:
    return _view_of_rows(w, aten.slice(w.blocks, 0, *bounds)) if dim == 0 and _has_rows(w) else None


def _split(w: Any, sizes: Any, dim: int = 0) -> list[Tensor] | None:
    return [w._with(part) for part in w.blocks.split(sizes)] if dim == 0 and _has_rows(w) else None


def _index(w: Any, indices: Sequence[Tensor]) -> Tensor | None:
    if not _has_rows(w) or len(indices) > 1 or indices[0].dtype in (torch.bool, torch.uint8):
        return None
    decoded = w._decode(w.blocks[indices[0]])
    return decoded.mT.contiguous() if w.encoding.is_transposed else decoded  # type: ignore[no-any-return]


def _index_select(w: Any, dim: int, index: Tensor) -> Tensor | None:
    return _index(w, [index.reshape(-1)]) if dim == 0 else None


def _view(w: QuantizedWeight, shape: Sequence[int]) -> Tensor | None:
    keeps_rows = len(shape) in (2, 3) and shape[-1] == w.shape[-1]
    if not keeps_rows or w.encoding.layout != GGML_LAYOUT or w.encoding.is_transposed:
        return None
    return w._with(w.blocks.view(*shape[:-1], w.blocks.shape[-1]))


def _transpose(w: QuantizedWeight, first: int = -2, second: int = -1) -> Tensor | None:
    is_last_two = {first % w.ndim, second % w.ndim} == {w.ndim - 2, w.ndim - 1}
    return w._with(is_transposed=not w.encoding.is_transposed) if is_last_two else None


def _permute(w: QuantizedWeight, axes: Sequence[int]) -> Tensor | None:
    return _transpose(w) if [axis % w.ndim for axis in axes] in ([1, 0], [0, 2, 1]) else None


# ---- Copies and changes


def _convert(w: QuantizedWeight, *, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    if device is not None and device.type != "cpu":
        raise ValueError(f"pyquant's kernels run on the CPU, so a quantized weight cannot move to {device}")
    return w._with(dtype=dtype or w.dtype) if (dtype or w.dtype).is_floating_point else None


def _refuse_change(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a quantized weight is frozen; change the float model, or merge adapters into it, and quantize that"
    )


def _refuse_training(w: Any, requires_grad: bool = True) -> None:
    """An optimizer would take the weight, and never change it."""
    if requires_grad:
        raise RuntimeError("a quantized weight is frozen; to train a layer, name it in quantize_model's skip")


def _scale(w: Any, factor: Any, power: int = 1) -> Tensor | None:
    """RWKV, for one, rescales its weights in place when it starts to infer."""
    if not (
        isinstance(w, QuantizedWeight) and isinstance(w, nn.Parameter) and isinstance(factor, int | float)
    ):
        return None
    w.encoding = w.encoding._replace(multiplier=w.encoding.multiplier * factor**power)
    return w


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Tensor | None:
    """For `load_state_dict`."""
    is_whole = isinstance(target, QuantizedWeight) and isinstance(target, nn.Parameter)  # a view would not do
    if not is_whole or not isinstance(source, QuantizedWeight) or target.shape != source.shape:
        return None
    return target._become(source) if target.encoding.is_transposed == source.encoding.is_transposed else None


def _set_data(target: Any, source: Any) -> None:
    """Torch then copies the dtype and the shape, but knows nothing of the blocks."""
    if not isinstance(target, QuantizedWeight) or not isinstance(source, QuantizedWeight):
        _refuse_change()
    target._become(source).encoding = source.encoding


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func in _OPERATORS and (result := _OPERATORS[func](*args, **kwargs)) is not None:
        return result
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # in inference mode torch has not
        return result
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written = args[index] if index < len(args) else kwargs.get(argument.name)
            tree_map_only(QuantizedWeight, _refuse_change, written)
    args, kwargs = tree_map_only(QuantizedWeight, _floats, (args, kwargs))
    return func(*args, **kwargs)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _look_up,
    functional.multi_head_attention_forward: _attention,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    Tensor.__setitem__: lambda target, *_: _refuse_change() if isinstance(target, QuantizedWeight) else None,
    Tensor.contiguous: lambda w, **_: w,
    Tensor.copy_: _copy,
    Tensor.requires_grad_: _refuse_training,
    Tensor.requires_grad.__set__: _refuse_training,  # type: ignore[attr-defined]
    Tensor.mul_: _scale,
    Tensor.div_: lambda w, divisor, **mode: None if mode else _scale(w, divisor, -1),
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    # These would reach for float storage, which holds only a NaN.
    Tensor.numpy: lambda w, **options: w.dequantize().numpy(**options),
    Tensor.tolist: lambda w: w.dequantize().tolist(),
    Tensor.__array__: lambda w, *args, **options: w.dequantize().__array__(*args, **options),
    Tensor.__dlpack__: lambda w, **options: w.dequantize().__dlpack__(**options),
}

_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.mm.default: _matmul,
    aten.mv.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.view.default: _view,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.detach.default: QuantizedWeight._with,
    aten.alias.default: QuantizedWeight._with,
    aten._to_copy.default: _convert,
}
