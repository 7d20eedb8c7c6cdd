"""How a GGUF tensor is made from a parameter of transformers' model, and the parameter from it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Array

Indices = NDArray[np.intp]


class Order(NamedTuple):
    """Which of a parameter's rows or columns a tensor takes. Lazy, as the sizes are not yet checked."""

    length: int  # of the parameter's axis
    indices: Callable[[], Indices]


def sliced(length: int, part: slice) -> Order:
    return Order(length, lambda: np.arange(length)[part])


def swapped(outer: int, first: int, second: int, inner: int, after: int = 0) -> Order:
    """Reads the axis as (outer, first, second, inner) and swaps the middle two. `after` items stay first."""
    length = after + outer * first * second * inner

    def indices() -> Indices:
        moved = np.arange(after, length).reshape(outer, first, second, inner).swapaxes(1, 2)
        return np.concatenate([np.arange(after), moved.reshape(-1)])

    return Order(length, indices)


class Values(NamedTuple):
    """A change to each value, and its inverse."""

    forward: Callable[[Array], Array]
    backward: Callable[[Array], Array]


PLUS_ONE = Values(lambda x: x + 1, lambda x: x - 1)  # for norms that multiply by 1 + weight


class Link(NamedTuple):
    """`tensor == values(P[..., rows, :][..., columns])`, where P is the parameter, `transposed` if so."""

    tensor: str
    parameter: str
    shape: tuple[int, ...]  # the tensor's
    row_order: Order | None = None
    column_order: Order | None = None
    transposed: bool = False
    values: Values | None = None
    unit_axis: int | None = None  # an axis of length 1 that only the parameter has
    per_expert: tuple[str, ...] = ()  # the modules that hold it, in checkpoints that store experts apart
    idle: bool = False  # carried if it is there, but no part of transformers' model

    @property
    def rows(self) -> Indices | None:
        return self.row_order.indices() if self.row_order else None

    @property
    def columns(self) -> Indices | None:
        return self.column_order.indices() if self.column_order else None

    @property
    def moves_only(self) -> bool:
        """Whether the tensor holds the parameter's own values, so that it can be used still quantized."""
        return self.values is None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """P's shape."""
        shape = list(self.shape)
        for axis, order in ((-2, self.row_order), (-1, self.column_order)):
            if order:
                shape[axis] = order.length
        return tuple(shape)

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        shape = list(self.whole_shape)
        if self.transposed:
            shape[-2:] = shape[-1], shape[-2]
        if self.unit_axis is not None:
            shape.insert(self.unit_axis, 1)
        return tuple(shape)

    def _view(self, parameter: Array) -> Array:
        matrices = parameter if self.unit_axis is None else parameter.squeeze(self.unit_axis)
        return matrices.swapaxes(-1, -2) if self.transposed else matrices

    def _index(self) -> tuple[Any, ...]:
        rows, columns = self.rows, self.columns
        if rows is None:
            return (...,) if columns is None else (..., columns)
        return (..., rows, slice(None)) if columns is None else (..., rows[:, None], columns)

    def to_tensor(self, parameter: Array) -> Array:
        moved = self._view(parameter)[self._index()]
        return self.values.forward(moved) if self.values else moved


def to_parameter(parts: Sequence[tuple[Link, Array]]) -> Array:
    """One parameter, from the floats of all the tensors that link to it."""
    parameter = np.empty(parts[0][0].parameter_shape, parts[0][1].dtype)
    if sum(tensor.size for _, tensor in parts) != parameter.size:
        raise ValueError(f"{[link.tensor for link, _ in parts]} do not make up {parts[0][0].parameter}")
    for link, tensor in parts:
        values = link.values.backward(tensor) if link.values else tensor
        link._view(parameter)[link._index()] = values.reshape(link.shape)
    return parameter


class Scope(NamedTuple):
    """Collects links under a prefix on each side."""

    links: list[Link]
    tensor_prefix: str = ""
    parameter_prefix: str = ""
    idle: bool = False

    def within(self, tensor_prefix: str, parameter_prefix: str) -> "Scope":
        return Scope(
            self.links,
            self.tensor_prefix + tensor_prefix,
            self.parameter_prefix + parameter_prefix,
            self.idle,
        )

    def idling(self, idle: bool = True) -> "Scope":
        return self._replace(idle=idle)

    def link(self, tensor: str, parameter: str, *shape: int, **how: Any) -> None:
        names = self.tensor_prefix + tensor, self.parameter_prefix + parameter
        self.links.append(Link(*names, shape, idle=self.idle, **how))

    def layer(self, tensor: str, module: str, *shape: int, bias: bool = False, **how: Any) -> None:
        """A module's weight, and its bias if it has one."""
        self.link(f"{tensor}.weight", f"{module}.weight", *shape, **how)
        if bias:
            self.link(f"{tensor}.bias", f"{module}.bias", shape[0], column_order=how.get("row_order"))
