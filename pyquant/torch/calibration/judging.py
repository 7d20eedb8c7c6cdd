"""A file's KL divergence from its source, one block at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...core.tensor import QTensor
from ...files.stored import Stored
from ...files.writing import Progress
from ..scoring import Perplexity, Tally
from .matrices import Matrix, flat, quantized_product
from .network import Network


def _head_product(tensor: Stored, matrix: Matrix, x: Tensor) -> Tensor:
    if not tensor.layout.type.has_kernels:
        return matrix.multiply_by_slabs(x)
    weights = tensor.fetch()
    assert isinstance(weights, QTensor)
    return quantized_product(flat(x), weights, None)


def judge(network: Network, written: Mapping[str, Stored], chunks: Tensor, progress: Progress) -> Perplexity:
    """As llama-perplexity does, this scores the second half of each chunk, with activations in int8."""
    exact = [network.enter(row[None]) for row in chunks]
    with network.looking_up(written):
        rounded = [network.enter(row[None]) for row in chunks]
    for index, block in enumerate(network.blocks):
        with block.loaded(torch.float32):
            exact = [(calls[index](hidden), calls) for hidden, calls in exact]
            for matrix in block.matrices:
                if isinstance(weights := written[matrix.name].fetch(), QTensor):
                    matrix.use(weights)
            rounded = [(calls[index](hidden), calls) for hidden, calls in rounded]
        progress(index + 1, len(network.blocks))

    tally, start, head = Tally(), chunks.shape[1] // 2, written[network.head.name]
    for row, (expected, _), (actual, _) in zip(chunks, exact, rounded, strict=True):
        logits = network.leave(flat(actual)[start:-1], lambda matrix, x, _: _head_product(head, matrix, x))
        tally.add(logits, row[start + 1 :], network.leave(flat(expected)[start:-1], Matrix.multiply_by_slabs))
    return tally.result
