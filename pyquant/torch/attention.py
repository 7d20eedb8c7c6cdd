"""Torch's causal attention on pyquant's kernel. Torch's own skips masked keys only 512 at a time."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..core.attention import causal_attention
from ..core.registry import SCALAR, find_isa

_LONGEST = 8192  # tokens


def _suits_kernel(x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad
    return is_plain and x.ndim == 4 and x.numel() > 0 and x.shape[2] <= _LONGEST


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `scaled_dot_product_attention`."""
    is_simple = is_causal and attn_mask is None and not dropout_p and find_isa(None) != SCALAR
    if is_simple and all(map(_suits_kernel, (query, key, value))):
        shape = len(query), key.shape[1] if enable_gqa else query.shape[1], query.shape[2]
        if key.shape[:-1] == value.shape[:-1] == shape:
            factor = query.shape[-1] ** -0.5 if scale is None else scale
            each = zip(query.numpy(), key.numpy(), value.numpy(), strict=True)
            results = [torch.from_numpy(causal_attention(*arrays, factor)).transpose(0, 1) for arrays in each]
            return (results[0][None] if len(results) == 1 else torch.stack(results)).transpose(1, 2)
    return scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
