"""Float layers that multiply in bfloat16, while the rest of the model stays in float32."""

from typing import Any

import torch
from torch import Tensor, nn

from .calibration.matrices import working_dtype
from .chunks import is_described
from .matrices import ends_of

_FEWEST_COLUMNS = 512  # narrower layers take little time, and average less of the rounding away


class _Bfloat16Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        product = nn.functional.linear(input.bfloat16(), self.weight).to(input.dtype)
        return product if self.bias is None else product.add_(self.bias)


def multiply_in_bfloat16(model: Any) -> int:
    """Changes the layers whose weights it holds exactly, if that is faster here. Returns their number."""
    # Other architectures may read a layer's weight themselves.
    if (
        working_dtype() != torch.bfloat16
        or not is_described(model)
        or model.config.hidden_size < _FEWEST_COLUMNS
    ):
        return 0
    head, count = ends_of(model)[1], 0
    for layer in model.modules():
        if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and layer is not head:
            rounded = layer.weight.detach().bfloat16()
            if layer.in_features >= _FEWEST_COLUMNS and torch.equal(rounded.float(), layer.weight):
                layer.__class__, layer.weight = _Bfloat16Linear, nn.Parameter(rounded, requires_grad=False)
                count += 1
    return count
