"""Quantized weights in a state dict, which holds only plain tensors so that safetensors can save it.

`weight` has ggml's bytes, with one row per output, whatever the CPU. Beside it, `format` is the format's
name in ASCII, and the rest of `FIELDS` are there if they apply. For a parameter of another
name, such as `down_proj`, these are `down_proj_format` and so on.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from ..core.packing import unpack
from ..core.registry import find_format
from ..core.tensor import QTensor, Quantized
from .operators import decoded_shape
from .weight import DEFAULT_ACTIVATIONS, QuantizedWeight, remake_weight

_FLAGS = {"float32": "float_activations", "int8": "ggml_activations"}  # the default has none
FIELDS = ("format", "activation_scale", *_FLAGS.values(), "multiplier")
_UNPACKED: WeakKeyDictionary[Quantized, ref[Tensor]] = WeakKeyDictionary()


def field_key(key: str, field: str) -> str:
    """The key of one of `FIELDS`, given the weight's."""
    return key.removesuffix("weight") + field if key.rpartition(".")[2] == "weight" else f"{key}_{field}"


def stored_weight(state: Mapping[str, Tensor], key: str) -> QTensor:
    spec, data = find_format(bytes(state[field_key(key, "format")].tolist()).decode()), state[key]
    if data.dtype != torch.uint8 or data.ndim < 2 or data.shape[-1] % spec.block_bytes:
        raise ValueError(
            f"{key} should hold rows of {spec.name} blocks, not {data.dtype} {tuple(data.shape)}"
        )
    return QTensor(data.numpy(), spec.name, decoded_shape(data, spec.name))


def stored_options(state: Mapping[str, Tensor], key: str) -> dict[str, Any]:
    scale = state.get(field_key(key, "activation_scale"))
    return {
        "activations": next(
            (kind for kind, flag in _FLAGS.items() if state.get(field_key(key, flag))), DEFAULT_ACTIVATIONS
        ),
        "activation_scale": None if scale is None else float(scale),
        "multiplier": float(state.get(field_key(key, "multiplier"), 1)),
    }


def _quantized_parameters(module: nn.Module, prefix: str) -> dict[str, QuantizedWeight]:
    parameters: dict[str, Any] = module._parameters
    return {prefix + name: w for name, w in parameters.items() if isinstance(w, QuantizedWeight)}


def _ggml_bytes(w: Quantized) -> Tensor:
    """One tensor for all the modules that share `w`, so that it is saved once."""
    data = _UNPACKED[w]() if w in _UNPACKED else None
    if data is None:
        data = torch.from_numpy(unpack(w).data)
        _UNPACKED[w] = ref(data)
    return data


def _save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key, weight in _quantized_parameters(module, prefix).items():
        if state.get(key) is weight:  # keep_vars=True, by which torch's own tracers find the parameters
            continue
        state[key] = _ggml_bytes(weight.quantized)
        state[field_key(key, "format")] = torch.tensor(list(weight.format.encode()), dtype=torch.uint8)
        if (scale := weight.encoding.activation_scale) is not None:
            state[field_key(key, "activation_scale")] = torch.tensor(scale, dtype=torch.float64)
        if (multiplier := weight.encoding.multiplier) != 1:
            state[field_key(key, "multiplier")] = torch.tensor(multiplier, dtype=torch.float64)
        if flag := _FLAGS.get(weight.encoding.activations):
            state[field_key(key, flag)] = torch.tensor(True)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    errors = rest[-1]
    for key, weight in _quantized_parameters(module, prefix).items():
        if key in state and field_key(key, "format") in state:
            encoding = weight.encoding._replace(**stored_options(state, key))
            state[key] = state[key].clone()  # or an unpacked weight would share the caller's memory
            state[key] = remake_weight(stored_weight(state, key), encoding)
        elif key in state and not isinstance(state[key], QuantizedWeight):
            errors.append(
                f"{key} is quantized here, but has no format in the state; load floats before quantizing"
            )
            state[key] = weight
        for field in FIELDS:
            state.pop(field_key(key, field), None)


def add_state_hooks(module: nn.Module) -> None:
    if _save not in module._state_dict_hooks.values():
        module._register_state_dict_hook(_save)  # type: ignore[no-untyped-call]
        module.register_load_state_dict_pre_hook(_load)  # type: ignore[no-untyped-call]
