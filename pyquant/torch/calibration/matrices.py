"""A GGUF's matrices as the layers of a model see them, read only when they are needed."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear as float_linear

from ...core.arrays import Array
from ...core.matmul import linear
from ...core.packing import PackedTensor, pack
from ...core.tensor import QTensor
from ...files.stored import Stored, to_float32
from ...models.links import Link

_SLAB_WEIGHTS = 1 << 22  # of an output layer at a time, since it can be larger than a block


def working_dtype() -> torch.dtype:
    """bfloat16 is twice as fast as float32 with instructions for it, and far slower without."""
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return torch.bfloat16 if native else torch.float32


def flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def by_expert(ids: Tensor | None) -> Iterator[tuple[int, Any]]:
    """Each expert that was chosen, and the index of its tokens. A plain layer is one expert."""
    if ids is None:
        yield 0, slice(None)
        return
    for expert, tokens in enumerate(torch.split(ids.argsort(stable=True), ids.bincount().tolist())):
        if len(tokens):
            yield expert, tokens


def times(x: Tensor, weights: Tensor, ids: Tensor | None = None) -> Tensor:
    """x @ weights.mT in float32, by way of the weights' own type. They are (experts, outputs, inputs)."""
    x = x.to(weights.dtype)
    if ids is None:
        return float_linear(x, weights[0]).float()
    y = torch.empty(len(x), weights.shape[1])
    for expert, tokens in by_expert(ids):
        y[tokens] = float_linear(x[tokens], weights[expert]).float()
    return y


class Matrix:
    """One tensor. Here its rows are in the layer's order, and its columns in the file's."""

    def __init__(self, link: Link, stored: Stored) -> None:
        self.name, self.parameter, self.stored = link.tensor, link.parameter, stored
        self.shape = (1, *link.shape)[-3:]
        rows, columns = link.rows, link.columns
        self.columns = None if columns is None else torch.from_numpy(columns)
        self.outputs = None if rows is None else torch.from_numpy(np.sort(rows))  # its share of the layer's
        self._file_rows: Any = slice(None) if rows is None else np.argsort(rows)
        self.module: Any = None  # the linear layer, if this is all of its weight
        self.dtype = torch.float32
        self.quantized: QTensor | PackedTensor | None = None

    def arrange(self, x: Tensor) -> Tensor:
        """The layer's inputs as rows, in the order of the columns."""
        return flat(x) if self.columns is None else flat(x)[:, self.columns]

    def floats(self) -> Tensor:
        return torch.from_numpy(self.stored.float32().reshape(self.shape)[:, self._file_rows])

    def rows(self, indices: Array) -> Tensor:
        """Counted through all the experts. They are read one by one, since the tensor may be an embedding."""
        experts, rows = np.divmod(indices, self.shape[1])
        return look_up(self.stored, experts * self.shape[1] + np.arange(self.shape[1])[self._file_rows][rows])

    def slabs(self) -> Iterator[tuple[slice, Tensor]]:
        """An embedding's or output layer's rows, a few at a time."""
        read, (_, rows, columns) = self.stored.row_reader(), self.shape
        step = max(1, _SLAB_WEIGHTS // columns)
        for first in range(0, rows, step):
            yield (
                slice(first, first + step),
                torch.from_numpy(to_float32(read(first, min(step, rows - first)))),
            )

    def multiply_by_slabs(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        y = torch.empty(len(x := flat(x)), self.shape[1])
        for rows, weights in self.slabs():
            y[:, rows] = times(x, weights[None])
        return y

    @cached_property
    def weights(self) -> Tensor:
        return self.floats().to(self.dtype)

    def wrap(self, data: Array, format: str) -> QTensor:
        shape = self.stored.layout.shape
        return QTensor(np.ascontiguousarray(data).reshape(*shape[:-1], -1), format, shape)

    def in_file_order(self, data: Array) -> Array:
        """Of (experts, rows, bytes)."""
        return data if self.outputs is None else data[:, np.argsort(self._file_rows)]

    def use(self, q: QTensor) -> None:
        """From now on, products are with these weights, which are in the file's order."""
        self.release()
        self.quantized = pack(self.wrap(q.data.reshape(*self.shape[:2], -1)[:, self._file_rows], q.format))

    def release(self) -> None:
        self.__dict__.pop("weights", None)
        self.quantized = None

    def multiply(self, x: Tensor, ids: Tensor | None) -> Tensor:
        if self.quantized is None:
            return times(self.arrange(x), self.weights, ids)
        return quantized_product(self.arrange(x), self.quantized, ids)


def quantized_product(x: Tensor, weights: QTensor | PackedTensor, ids: Tensor | None) -> Tensor:
    y = linear(x.numpy(), weights, experts=None if ids is None else ids.numpy()[:, None])
    return torch.from_numpy(y.reshape(len(x), -1))


def look_up(stored: Stored, indices: Array) -> Tensor:
    read = stored.row_reader()
    unique, places = np.unique(indices, return_inverse=True)
    return torch.from_numpy(np.concatenate([to_float32(read(row, 1)) for row in unique.tolist()])[places])
