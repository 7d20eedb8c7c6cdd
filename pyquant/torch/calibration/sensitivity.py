"""Measuring how much each tensor matters: a forward and a backward pass, one block at a time.

The labels are drawn from the model's own predictions, so squared gradients estimate the Fisher information.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...files.writing import Progress
from ...sizing import Measurement
from ..onednn import OneDnnLinear
from .matrices import Matrix, flat, times, working_dtype
from .network import Multiply, Network
from .samples import draw
from .shelf import Shelf
from .statistics import Statistics

_LOGITS = 1 << 24  # at a time
_BATCH_TOKENS = 1024
_BACKWARD_COST = 3  # times the forward pass's
_BY_HEAD = re.compile(
    r"\.attn_(q|k|qkv)\.weight$"
)  # whose rows' errors are worth feeding back, within a head


class _Product(torch.autograd.Function):
    """A product whose gradient is whatever `backward` returns."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor]
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.find_gradient = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with OneDnnLinear():
            return ctx.find_gradient(ctx.saved_tensors[0].detach(), gradient), None, None


def _observing_layers(statistics: dict[Matrix, Statistics], chunks: int, part: int) -> Multiply:
    def multiply(matrix: Matrix, x: Tensor, ids: Tensor | None) -> Tensor:
        def backward(rows: Tensor, gradient: Tensor) -> Tensor:
            x_gradient = times(gradient, matrix.weights.mT, ids)
            statistics[matrix].add(rows, ids, gradient, x_gradient, part)
            if ids is None and not len(rows) % chunks:
                shape = chunks, len(rows) // chunks, -1
                statistics[matrix].add_chunks(rows.reshape(shape), gradient.reshape(shape), part)
            return x_gradient

        return _Product.apply(matrix.arrange(x), lambda rows: times(rows, matrix.weights, ids), backward)  # type: ignore[no-any-return, no-untyped-call]

    return multiply


def _last_gradient(
    network: Network, hidden: Tensor, head: Statistics, part: int, random: torch.Generator
) -> Tensor:
    """With respect to the last block's output."""

    def backward(rows: Tensor, gradient: Tensor) -> Tensor:
        x_gradient = torch.zeros_like(rows)
        for outputs, weights in network.head.slabs():
            x_gradient += times(gradient[:, outputs].contiguous(), weights.T[None])
        head.add(rows, None, gradient, x_gradient, part)
        return x_gradient

    def multiply(matrix: Matrix, x: Tensor, ids: Tensor | None) -> Tensor:
        return _Product.apply(flat(x), matrix.multiply_by_slabs, backward)  # type: ignore[no-any-return, no-untyped-call]

    gradients: list[Tensor] = []
    for rows in flat(hidden).tensor_split(-(-len(flat(hidden)) * network.head.shape[1] // _LOGITS)):
        with torch.enable_grad():
            logits = network.leave(rows := rows.detach().requires_grad_(), multiply)
        errors = logits.detach().softmax(-1)
        errors[torch.arange(len(rows)), draw(errors, random)] -= 1
        gradients += torch.autograd.grad(logits, rows, errors)
    return torch.cat(gradients).view_as(hidden)


def _head_size(network: Network, matrix: Matrix) -> int:
    size = min(128, network.head_size)
    return size if _BY_HEAD.search(matrix.name) and not matrix.shape[1] % size else 0


def measure(
    network: Network, chunks: Tensor, shelf: Shelf, progress: Progress, *, prices_types: bool, feedback: bool
) -> Measurement:
    """With `feedback`, types are priced for the error that GPTQ leaves, and what it needs is gathered."""
    batches = torch.split(chunks, max(1, min(_BATCH_TOKENS // chunks.shape[1], len(chunks) // 4)))
    parts = [int(index % 4 == 1) for index in range(len(batches))]  # a quarter is set aside
    steps, total = itertools.count(1), len(network.blocks) * (1 + _BACKWARD_COST)

    states, calls = zip(*map(network.enter, batches), strict=True)
    inputs = []
    for index, block in enumerate(network.blocks):
        inputs.append(list(map(shelf.put, states)))
        with block.loaded(working_dtype()):
            states = tuple(call[index](hidden) for call, hidden in zip(calls, states, strict=True))
        progress(next(steps), total)

    ends = {
        matrix: Statistics(matrix, prices_types=prices_types, with_hessians=feedback)
        for matrix in (network.embedding, network.head)
    }
    random, measurement = torch.Generator().manual_seed(0), Measurement()
    gradients = [
        _last_gradient(network, h, ends[network.head], part, random)
        for h, part in zip(states, parts, strict=True)
    ]
    del states

    for index, block in reversed(list(enumerate(network.blocks))):
        statistics = {
            matrix: Statistics(
                matrix,
                prices_types=prices_types,
                with_hessians=feedback and prices_types,
                head_size=feedback * _head_size(network, matrix),
            )
            for matrix in block.matrices
        }
        with block.loaded(working_dtype()):
            for at, shelved in enumerate(inputs.pop()):
                hidden = shelved.get().detach().requires_grad_()
                with (
                    torch.enable_grad(),
                    network.multiplying(_observing_layers(statistics, len(hidden), parts[at])),
                ):
                    (gradients[at],) = torch.autograd.grad(calls[at][index](hidden), hidden, gradients[at])
        for matrix in block.matrices:
            if (each := statistics.pop(matrix)).has_run:
                measurement[matrix.name] = each.conclude(chunks.numel(), feedback=feedback)
        for _ in range(_BACKWARD_COST):
            progress(next(steps), total)

    table = network.model.get_input_embeddings()
    for tokens, gradient, part in zip(batches, gradients, parts, strict=True):
        with torch.enable_grad():
            (looked_up,) = torch.autograd.grad(network.enter(tokens)[0], table.weight, gradient)
        ends[network.embedding].add_lookups(tokens.flatten(), looked_up, part)
    for matrix, each in ends.items():
        measurement[matrix.name] = each.conclude(chunks.numel(), is_end=True, feedback=feedback)
    return measurement
