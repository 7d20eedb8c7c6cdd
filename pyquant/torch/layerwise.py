"""Quantizing a transformer one linear layer after another, each making up for the errors before it.

The text goes through the float model and the quantized one side by side, a block at a time, so memory holds
two sets of hidden states and one block's statistics, however deep the model is.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from ..files.writing import Progress
from .swapping import Linear, linear_layers, weight_of
from .text import evaluating

# encode(name, change, hessian) quantizes that layer's weights plus `change`, and returns them decoded.
Encode = Callable[[str, Tensor, Tensor], Tensor]

# The Hessian's diagonal is raised by this share, or it would fit the calibration text alone. It was tuned at
# the given number of tokens, and less text needs more.
_SHRINKAGE, _TUNED_TOKENS = 0.15, 16384


class _Seen(Exception):
    """Ends a forward pass that has shown what was wanted."""


class _Call(NamedTuple):
    """What the model passes to a block besides the hidden states: masks, positions and so on."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, block: nn.Module, hidden: Tensor) -> Tensor:
        output = block(hidden, *self.args, **self.kwargs)
        return output if isinstance(output, Tensor) else output[0]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def find_blocks(model: Any) -> dict[str, nn.Module]:
    """The transformer's blocks, by name."""
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return {f"{name}.{index}": block for index, block in enumerate(module)}
    raise ValueError(f"cannot calibrate a {type(model).__name__}: it has no list of blocks")


def _record_calls(model: Any, blocks: Sequence[nn.Module], batch: Tensor) -> tuple[Tensor, list[_Call]]:
    """The first block's input, and each block's other arguments. No block is really run."""
    inputs, calls = [], []

    def record(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        inputs.append(hidden)
        calls.append(_Call(args, kwargs))
        if len(calls) == len(blocks):
            raise _Seen
        return hidden

    with ExitStack() as stack, suppress(_Seen):
        for block in blocks:
            stack.enter_context(mock.patch.object(block, "forward", record))
        model(batch, use_cache=False)
    return inputs[0].float(), calls


def _trace(block: nn.Module, call: _Call, hidden: Tensor) -> tuple[list[list[str]], list[str]]:
    """The linear layers in running order, grouped by input; and those that add to the residual stream."""
    seen: list[tuple[str, Tensor, Tensor]] = []
    with ExitStack() as stack:
        for name, layer in linear_layers(block).items():
            hook = layer.register_forward_hook(
                lambda _, x, y, name=name: seen.append((name, x[0], y.clone()))
            )
            stack.enter_context(hook)
        added = _rows(call(block, hidden) - hidden)
    stages: dict[int, list[str]] = {}
    for name, x, _ in seen:
        stages.setdefault(id(x), []).append(name)
    writes = {
        name: _rows(y) for name, x, y in seen if len(stages[id(x)]) == 1 and _rows(y).shape == added.shape
    }
    # Not so where a norm or a factor comes between, as in Gemma 2.
    is_plain_sum = (added - sum(writes.values())).norm() < 0.01 * added.norm()
    return list(stages.values()), list(writes) if is_plain_sum else []


def _probe(
    block: nn.Module, call: _Call, hidden: Tensor, name: str, writers: list[str]
) -> tuple[Tensor, Tensor]:
    """Runs the block as far as one layer. Returns that layer's input, and the residual stream by then."""
    inputs, stream = [], [_rows(hidden)]

    def stop(_: nn.Module, x: tuple[Tensor, ...]) -> None:
        inputs.append(_rows(x[0]))
        raise _Seen

    with ExitStack() as stack, suppress(_Seen):
        stack.enter_context(block.get_submodule(name).register_forward_pre_hook(stop))
        for writer in map(block.get_submodule, writers if name in writers else ()):
            stack.enter_context(writer.register_forward_hook(lambda _, x, y: stream.append(_rows(y))))
        call(block, hidden)
    return inputs[0], sum(stream[1:], stream[0])


class _Moments:
    """Sums over tokens for the layers that share one input x, as the quantized model gives it."""

    def __init__(self) -> None:
        self.tokens = 0
        self.hessian = self.input_error = self.stream_error = torch.zeros(())  # each times x

    def add(self, x: Tensor, input_error: Tensor, stream_error: Tensor | None) -> None:
        self.tokens += len(x)
        self.hessian = (x.T @ x).float().add_(self.hessian)
        self.input_error = (input_error.T @ x).float().add_(self.input_error)
        if stream_error is not None:
            self.stream_error = (stream_error.T @ x).float().add_(self.stream_error)

    def shrunk_hessian(self) -> Tensor:
        energy = self.hessian.diagonal()
        if not energy.isfinite().all():
            raise ValueError("the model's activations hold a NaN or an infinity")
        share = _SHRINKAGE * (_TUNED_TOKENS / self.tokens) ** 0.5
        return self.hessian + torch.diag(share * energy + 1e-6 * (energy.median() or energy.max() or 1))


def _gather(
    pair: tuple[nn.Module, nn.Module],
    states: list[tuple[Tensor, Tensor]],
    calls: list[_Call],
    name: str,
    writers: list[str],
) -> _Moments:
    moments = _Moments()
    for (exact_hidden, hidden), call in zip(states, calls, strict=True):
        exact_x, exact_stream = _probe(pair[0], call, exact_hidden, name, writers)
        x, stream = _probe(pair[1], call, hidden, name, writers)
        if name not in writers:
            moments.add(x, exact_x - x, None)
            continue
        # Whatever reads the stream normalises it, so errors count relative to its size. Otherwise the first
        # token, where it is a thousand times larger, would decide everything.
        size = (exact_stream + pair[0].get_submodule(name)(exact_x)).norm(dim=1, keepdim=True)
        share = 1 / size.clamp(min=1e-12)
        moments.add(x * share.to(x.dtype), (exact_x - x) * share.to(x.dtype), (exact_stream - stream) * share)
    return moments


def _fit(layers: dict[str, Linear], moments: _Moments, encode: Encode) -> None:
    """Moves the weights to the least-squares fit of the float model's outputs, then has them rounded."""
    hessian = moments.shrunk_hessian()
    root = torch.linalg.cholesky(hessian)
    for name, layer in layers.items():
        weight = weight_of(layer)
        missed = weight @ moments.input_error + moments.stream_error
        weight.copy_(encode(name, torch.cholesky_solve(missed.T, root).T, hessian))


def quantize_in_turn(
    model: Any, batches: Sequence[Tensor], names: set[str], encode: Encode, progress: Progress
) -> None:
    """Calls `encode` for each of the blocks' linear layers that is in `names`. The model is not changed."""
    blocks = find_blocks(model)
    # Products run in the model's own type; weights and the residual stream are held in float32.
    fast = torch.autocast("cpu", torch.bfloat16, enabled=model.dtype == torch.bfloat16)
    with evaluating(model):
        recorded = [_record_calls(model, list(blocks.values()), batch) for batch in batches]
        states, all_calls = [(first, first) for first, _ in recorded], [calls for _, calls in recorded]
        del recorded
        for index, (prefix, block) in enumerate(blocks.items()):
            pair = copy.deepcopy(block).float(), copy.deepcopy(block).float()  # exact, and quantized
            calls, layers = [calls[index] for calls in all_calls], linear_layers(pair[1])
            with fast:
                stages, writers = _trace(pair[0], calls[0], states[0][0])
            for step, stage in enumerate(stages):
                if chosen := {f"{prefix}.{n}": layers[n] for n in stage if f"{prefix}.{n}" in names}:
                    with fast:
                        moments = _gather(pair, states, calls, stage[0], writers)
                    _fit(chosen, moments, encode)
                progress(index + (step + 1) / len(stages), len(blocks))
            with fast:
                for at, call in enumerate(calls):
                    states[at] = call(pair[0], states[at][0]), call(pair[1], states[at][1])
