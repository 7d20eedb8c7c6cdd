"""Torch's plain layers, with quantized weights. Any other module keeps its own class."""

from typing import Any

import torch
from torch import Tensor, nn

from ..core.tensor import QTensor, Quantized
from .state import add_state_hooks
from .weight import DEFAULT_ACTIVATIONS, QuantizedWeight, as_parameter, make_weight


def _set_matrix(layer: nn.Module, weight: QuantizedWeight) -> None:
    if weight.ndim != 2:
        raise ValueError(f"weight must be a matrix, not shape {tuple(weight.shape)}")
    layer.weight = as_parameter(weight)
    add_state_hooks(layer)


class QuantizedLinear(nn.Linear):
    """`x @ weight.T + bias`, as `pyquant.linear` computes it, in the dtype of `x`."""

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        *,
        activations: str = DEFAULT_ACTIVATIONS,
        activation_scale: float | None = None,
    ) -> None:
        nn.Module.__init__(self)
        _set_matrix(
            self,
            make_weight(weight, activations=activations, activation_scale=activation_scale),
        )
        self.out_features, self.in_features = weight.shape
        frozen = None if bias is None else nn.Parameter(torch.as_tensor(bias).detach(), requires_grad=False)
        if frozen is not None and frozen.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape {weight.shape[:1]}, not {tuple(frozen.shape)}")
        self.register_parameter("bias", frozen)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if isinstance(weight, QuantizedWeight):  # what F.linear would reach, a few microseconds sooner
            return weight.linear(input, self.bias)
        return super().forward(input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={getattr(self.weight, 'format', self.weight.dtype)}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "weight" in state:  # the first release kept these as plain attributes
            w, options = vars(self).pop("weight"), ("activations", "activation_scale")
            chosen = {name: vars(self).pop(name) for name in options}
            if chosen["activations"] == "int8":  # which then meant a scale for each 32
                chosen["activations"] = DEFAULT_ACTIVATIONS
            _set_matrix(self, make_weight(w, packed=not isinstance(w, QTensor), **chosen))


class QuantizedEmbedding(nn.Embedding):
    """Looks rows up, and decodes only those, to `dtype`."""

    def __init__(self, weight: QTensor, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(0, 0)
        _set_matrix(self, make_weight(weight, dtype, packed=False))
        self.num_embeddings, self.embedding_dim = weight.shape

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={getattr(self.weight, 'format', self.weight.dtype)}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "weight" not in state:
            super().__setstate__(state)  # type: ignore[no-untyped-call]
            return
        # The first release kept the weight as a plain attribute, and its dtype in a buffer.
        QuantizedEmbedding.__init__(self, state["weight"], state["_buffers"]["like"].dtype)
        self.training = state["training"]
