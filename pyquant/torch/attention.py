"""Causal attention over a whole chunk, without most of the work that the mask throws away."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Torch's kernel skips masked keys only in runs of 512, so at that length it skips none.
_QUERIES = 64
_LONGEST = 1024


@lru_cache(maxsize=64)
def _mask(start: int, end: int, group: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((end - start, end), -torch.inf).triu_(start + 1).repeat(group, 1)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Each run of queries sees only the keys up to its end. Heads that share their keys go as one."""
    batch, heads, length, _ = query.shape
    group = heads // key.shape[1]
    queries = query.unflatten(1, (-1, group))
    key, value = key.contiguous(), value.contiguous()
    result = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)  # the next layer's order
    results = result.unflatten(1, (-1, group))
    for start in range(0, length, _QUERIES):
        end = min(start + _QUERIES, length)
        run, mask = queries[:, :, :, start:end].flatten(2, 3), _mask(start, end, group)
        found = scaled_dot_product_attention(run, key[:, :, :end], value[:, :, :end], mask, scale=scale)
        results[:, :, :, start:end] = found.unflatten(2, (group, -1))
    return result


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
    is_plain = is_causal and attn_mask is None and not dropout_p and query.dtype == torch.float32
    if is_plain and query.is_cpu and query.ndim == 4 and _QUERIES < query.shape[2] <= _LONGEST:
        shapes = [(len(query), key.shape[1] if enable_gqa else query.shape[1], query.shape[2])] * 2
        if [key.shape[:-1], value.shape[:-1]] == shapes:
            return _causal(query, key, value, scale)
    return scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
