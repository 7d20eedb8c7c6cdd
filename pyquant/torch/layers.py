"""Layers that keep their weights quantized, and call pyquant's kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.decoding import dequantize
from ..core.matmul import linear
from ..core.packing import pack, unpack
from ..core.registry import find_format
from ..core.tensor import QTensor, Quantized, check_weights


def stored_weight(state: dict[str, Tensor], prefix: str) -> QTensor:
    """The weights that a quantized layer put in a state dict."""
    spec, data = find_format(bytes(state[prefix + "format"].tolist()).decode()), state[prefix + "weight"]
    return QTensor(data.numpy(), spec.name, (len(data), data.shape[-1] // spec.block_bytes * spec.block_size))


class QuantizedLayer(nn.Module):
    """Its state dict has `weight`, in ggml's bytes whatever the CPU, and `format`, the name in ASCII."""

    def __init__(self, weight: Quantized) -> None:
        super().__init__()
        if check_weights(weight, "weight").ndim != 2:
            raise ValueError(f"weight must be a matrix, not shape {weight.shape}")
        self.weight = weight

    def extra_repr(self) -> str:
        return repr(self.weight)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        data = unpack(self.weight).data
        destination[prefix + "weight"] = torch.from_numpy(np.require(data, requirements="W"))
        destination[prefix + "format"] = torch.tensor(list(self.weight.format.encode()), dtype=torch.uint8)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        _, _, missing, _, errors = rest
        if absent := [key for key in (prefix + "weight", prefix + "format") if key not in state]:
            missing += absent
        elif (weight := stored_weight(state, prefix)).shape != self.weight.shape:
            errors.append(f"{prefix}weight has shape {weight.shape}, and the layer {self.weight.shape}")
        else:
            self.weight = weight if isinstance(self.weight, QTensor) else pack(weight)
            del state[prefix + "weight"], state[prefix + "format"]
        super()._load_from_state_dict(state, prefix, *rest)


class QuantizedLinear(QuantizedLayer):
    """`x @ weight.T + bias`, as `pyquant.linear` computes it, in the dtype of `x`.

    The weights are packed for this CPU, unless `packed=False` lets them be shared with an embedding.
    """

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        *,
        activations: str = "int8",
        activation_scale: float | None = None,
        packed: bool = True,
    ) -> None:
        super().__init__(weight)
        self.out_features, self.in_features = weight.shape
        self.weight = pack(unpack(weight)) if packed else weight
        self.bias = (
            None if bias is None else nn.Parameter(torch.as_tensor(bias).detach(), requires_grad=False)
        )
        self.activations, self.activation_scale = activations, activation_scale
        self._product(torch.empty(0, self.in_features))  # refuses wrong options now

    def _product(self, x: Tensor) -> Tensor:
        options: dict[str, Any] = {"activations": self.activations, "activation_scale": self.activation_scale}
        return torch.from_numpy(linear(x, self.weight, self.bias, **options)).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _Product.apply(x, self)  # type: ignore[no-any-return, no-untyped-call]
        return self._product(x)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.activation_scale is not None:
            destination[prefix + "activation_scale"] = torch.tensor(
                self.activation_scale, dtype=torch.float64
            )
        if self.activations == "float32":
            destination[prefix + "float_activations"] = torch.tensor(True)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state:
            scale = state.pop(prefix + "activation_scale", None)
            self.activation_scale = None if scale is None else float(scale)
            self.activations = "float32" if state.pop(prefix + "float_activations", False) else "int8"
        super()._load_from_state_dict(state, prefix, *rest)


class _Product(torch.autograd.Function):
    """Lets gradients reach what comes before the layer. The layer itself stays frozen."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        context.weight = layer.weight
        return layer._product(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ torch.from_numpy(dequantize(context.weight)).to(gradient.dtype), None


class QuantizedEmbedding(QuantizedLayer):
    """Looks rows up, and decodes only those, to `dtype`."""

    weight: QTensor
    like: Tensor

    def __init__(self, weight: QTensor, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weight)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)  # follows model.to(dtype)

    def forward(self, ids: Tensor) -> Tensor:
        if ids.numel() and ids.min() < 0:  # NumPy would count from the end
            raise IndexError(f"token {int(ids.min())} is out of range")
        return torch.from_numpy(dequantize(self.weight[ids.numpy()])).to(self.like.dtype)
