"""The order in which a block's matrices run, and what each adds to."""

from contextlib import ExitStack
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from .matrices import Matrix, flat
from .network import Block, Call, Network


class Aim(Enum):
    """What a stage is fitted to, from the float model."""

    INPUTS = auto()  # its outputs, by way of its inputs, which are narrower
    OUTPUTS = auto()
    STREAM = auto()  # the residual stream that it adds to, so that it makes up for the error already there
    NOTHING = auto()  # experts, since the two models may send a token to different ones


class Stage(NamedTuple):
    """The matrices that share an input."""

    matrices: list[Matrix]
    aim: Aim


def find_stages(network: Network, block: Block, call: Call, hidden: Tensor) -> list[Stage]:
    """Runs the block once, and watches."""
    inputs: dict[Matrix, Tensor] = {}
    outputs: dict[Matrix, Tensor] = {}
    seen: list[Tensor] = []  # whatever a part of the block was given that could be the residual stream

    def multiply(matrix: Matrix, x: Tensor, ids: Tensor | None) -> Tensor:
        y = matrix.multiply(x, ids)
        inputs.setdefault(matrix, x)
        if matrix.module is not None and y.shape == flat(hidden).shape:
            outputs[matrix] = y + (0 if matrix.module.bias is None else matrix.module.bias)
        return y

    def note(_: object, given: tuple[object, ...]) -> None:
        seen.extend(x for x in given[:1] if isinstance(x, Tensor) and x.shape == hidden.shape)

    with ExitStack() as hooks, network.multiplying(multiply):
        for module in block.module.modules():
            hooks.enter_context(module.register_forward_pre_hook(note))
        seen.append(call(hidden))

    groups: dict[int, list[Matrix]] = {}
    for matrix, x in inputs.items():
        groups.setdefault(id(x), []).append(matrix)

    # The outputs that sum to something seen were added to the stream as they are. That is not so where a norm
    # or a factor comes between, as in Gemma 2.
    alone = [group[0] for group in groups.values() if len(group) == 1 and group[0] in outputs]
    added, adders = torch.zeros_like(flat(hidden)), []
    for count, matrix in enumerate(alone, 1):
        added += outputs[matrix]
        if any((flat(x - hidden) - added).norm() < 0.01 * added.norm() for x in seen):
            adders = alone[:count]

    def aim(first: Matrix, *others: Matrix) -> Aim:
        if len(first.stored.layout.shape) > 2:
            return Aim.NOTHING
        if first in adders:
            return Aim.STREAM
        return Aim.INPUTS if others or first.shape[1] > first.shape[2] else Aim.OUTPUTS

    return [Stage(group, aim(*group)) for group in groups.values()]
