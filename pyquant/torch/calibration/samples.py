"""Text that the model writes itself, which keeps calibration from suiting one kind of text only."""

import itertools
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from ...core.encoding import quantize
from ...core.packing import pack
from ...files.writing import Progress
from ..text import first_token
from .matrices import Matrix, quantized_product, times
from .network import Network
from .shelf import Shelf

# Every step reads all the weights and all the keys and values, so many short samples cost least.
_LONGEST, _SHORTEST, _FEWEST_TOGETHER = 128, 32, 32
_CACHE_BYTES = 3 << 28
_RESIDENT_BYTES = 1 << 28  # of weights; a model that needs more for 8 bits writes well enough in 4

# Every third sample starts with one of these, since a model left to itself writes mostly one kind of prose.
_OPENINGS = (
    "import os\nimport",
    "def ",
    "#include <",
    "class ",
    "function ",
    "/**\n * ",
    '"""',
    "## Usage\n\n",
    "Question:",
    "Theorem",
    "Chapter 1\n\n",
    "<div",
    '{\n  "',
    "    if ",
)


class _PreallocatedLayer(DynamicLayer):
    """Transformers' own copies all its keys and values at every step."""

    def __init__(self, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._length, self._buffers = length, list[Tensor]()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        states, start = (key_states, value_states), self.get_seq_length()
        if not self._buffers:
            self._buffers = [s.new_empty(*s.shape[:2], self._length, s.shape[3]) for s in states]
            self.is_initialized = True
        end = start + key_states.shape[2]
        for buffer, new in zip(self._buffers, states, strict=True):
            buffer[:, :, start:end] = new
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values


class _Writer:
    """The whole model in few bits. What does not fit in memory is read from the shelf at each step."""

    def __init__(self, network: Network, shelf: Shelf) -> None:
        matrices = [matrix for block in network.blocks for matrix in block.matrices]
        is_small = sum(matrix.stored.layout.size for matrix in matrices) <= _RESIDENT_BYTES
        self._kinds = {network.head: "q8_0"} | dict.fromkeys(matrices, "q8_0" if is_small else "q4_0")
        self._packed, self._shelved, spare = {}, {}, _RESIDENT_BYTES
        for matrix, kind in self._kinds.items():
            if matrix.shape[2] % 32:
                continue
            parts = (slab for _, slab in matrix.slabs()) if matrix is network.head else [matrix.floats()]
            data = torch.from_numpy(np.concatenate([quantize(part.numpy(), kind).data for part in parts]))
            if (spare := spare - data.nbytes) >= 0:
                self._packed[matrix] = pack(matrix.wrap(data.numpy(), kind))
            else:
                self._shelved[matrix] = shelf.put(data)

    def multiply(self, matrix: Matrix, x: Tensor, ids: Tensor | None) -> Tensor:
        if matrix in self._packed:
            return quantized_product(matrix.arrange(x), self._packed[matrix], ids)
        if matrix in self._shelved:
            weights = matrix.wrap(self._shelved[matrix].get().numpy(), self._kinds[matrix])
            return quantized_product(matrix.arrange(x), weights, ids)
        return times(matrix.arrange(x), matrix.floats(), ids)


def _starts(tokenizer: Any, vocabulary: int, count: int, length: int, random: torch.Generator) -> Tensor:
    """A random token or an opening for each sample, and -1 where the model is to write."""
    first = first_token(tokenizer)
    rows, at = torch.full((count, length), -1), int(first is not None)
    rows[:, :at] = first or 0
    rows[:, at] = torch.randint(min(len(tokenizer), vocabulary), (count,), generator=random)
    for row, opening in zip(rows[2::3], itertools.cycle(_OPENINGS)):
        tokens = tokenizer(opening, add_special_tokens=False).input_ids[: length // 2 - at]
        row[at : at + len(tokens)] = torch.tensor(tokens)
    return rows


def draw(probabilities: Tensor, random: torch.Generator) -> Tensor:
    """A token for each row. This is several times as fast as `torch.multinomial`."""
    totals = probabilities.cumsum(-1)
    drawn = torch.searchsorted(totals, torch.rand(len(totals), 1, generator=random) * totals[:, -1:])
    return drawn[:, 0].clamp(max=totals.shape[1] - 1)


def _continue(model: Any, rows: Tensor, random: torch.Generator, step: Callable[[], None]) -> None:
    cache: Any = DynamicCache(config=model.config)
    cache.layers = [_PreallocatedLayer(rows.shape[1]) if type(c) is DynamicLayer else c for c in cache.layers]
    for at in range(1, rows.shape[1]):
        logits = model(rows[:, at - 1 : at], cache=cache, use_cache=True).logits[:, -1]
        drawn = torch.cat([draw(part.softmax(-1), random) for part in logits.split(4)])  # which stay in cache
        rows[:, at] = torch.where(rows[:, at] < 0, drawn, rows[:, at])
        step()


def write_chunks(
    network: Network, tokenizer: Any, count: int, context: int, folder: Path, progress: Progress
) -> Tensor:
    """Each chunk is a few samples, end to end."""
    random = torch.Generator().manual_seed(0)
    cached_tokens = _CACHE_BYTES // (2 * 4 * len(network.blocks) * network.key_heads * network.head_size)
    length = min(
        context, _LONGEST, max(_SHORTEST, 1 << (cached_tokens // _FEWEST_TOGETHER).bit_length() >> 1)
    )
    per_chunk = -(-context // length)
    rows = _starts(tokenizer, network.head.shape[1], count * per_chunk, length, random)
    batches = rows.tensor_split(min(len(rows), -(-rows.numel() // max(cached_tokens, 1))))
    steps = itertools.count(1)
    with closing(Shelf(folder, 0)) as shelf, network.multiplying(_Writer(network, shelf).multiply):
        for batch in batches:
            _continue(
                network.model, batch, random, lambda: progress(next(steps), len(batches) * (length - 1))
            )
    return rows.view(count, -1)[:, :context]
