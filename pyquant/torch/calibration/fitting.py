"""Calibrating a model from its embedding to its output layer, with checkpoints to resume from."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...core.tensor import QTensor
from ...files import load, save
from ...files.disk import atomic_output
from ...files.stored import Stored
from ...files.writing import Progress
from .blocks import Batch, StageSums, calibrate_block
from .matrices import Matrix, flat
from .network import Network
from .rounding import Objective, Rounder
from .shelf import Shelf, raw_bytes
from .stages import Aim

_BATCH_TOKENS = 1024
_CHECKPOINT_SHARE = 0.02  # of the time, at most


class _Store:
    """A folder of rounded tensors, and the hidden states as they were after one of the blocks."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._next_checkpoint = folder, 0.0

    def keep(self, part: str, tensors: Mapping[str, QTensor]) -> None:
        save(self._folder / f"{part}.gguf", tensors)

    def has(self, part: str) -> bool:
        return (self._folder / f"{part}.gguf").exists()

    def tensors(self) -> dict[str, Stored]:
        return {name: t for path in self._folder.glob("*.gguf") for name, t in load(path).stored.items()}

    def checkpoint(self, blocks: int, batches: Sequence[Batch]) -> None:
        if (start := time.monotonic()) < self._next_checkpoint:
            return
        older = list(self._folder.glob("*.states"))
        states = [state for batch in batches for state in (batch.exact, batch.rounded)]
        with atomic_output(self._folder / f"{blocks}.states", sum(state.nbytes for state in states)) as draft:
            for state in states:
                draft.write(draft.written, raw_bytes(state.get()).data)
        for path in older:
            path.unlink()
        self._next_checkpoint = start + (time.monotonic() - start) / _CHECKPOINT_SHARE

    def restore(self, batches: Sequence[Batch]) -> int:
        """Returns the number of blocks that the batches have now passed."""
        if blocks := max((int(path.stem) for path in self._folder.glob("*.states")), default=0):
            with (self._folder / f"{blocks}.states").open("rb") as file:
                for batch in batches:
                    states = torch.empty(batch.exact.shape), torch.empty(batch.exact.shape)
                    for state in states:
                        file.readinto(raw_bytes(state).data)
                    batch.exact, batch.rounded = map(batch.shelf.put, states)
        return blocks


def _enter(network: Network, tokens: Tensor, shelf: Shelf, tables: Mapping[str, Stored]) -> Batch:
    exact = network.enter(tokens)
    with network.looking_up(tables):
        return Batch(shelf, exact, network.enter(tokens))


def _head_objective(network: Network, batches: Sequence[Batch]) -> Objective:
    def inputs_from(hidden: Tensor) -> Tensor:
        seen = []

        def note(matrix: Matrix, x: Tensor, ids: Tensor | None) -> Tensor:
            seen.append(flat(x))
            return flat(x)

        network.leave(flat(hidden), note)
        return seen[0]

    sums = StageSums(network.head.shape[2], 1, Aim.INPUTS)
    for batch in batches:
        exact, x = inputs_from(batch.exact.get()), inputs_from(batch.rounded.get())
        sums.add(x, batch.context, exact - x)
    return sums.objective()


def fit(
    network: Network, chunks: Tensor, rounder: Rounder, folder: Path, shelf: Shelf, progress: Progress
) -> tuple[dict[str, Stored], int]:
    """The rounded tensors, and the number of blocks that an earlier run had finished.

    The embedding goes first, so that the blocks make up for its errors. If it is the output layer too, its
    Hessian is the sum of what each use needs.
    """
    store, embedding, head = _Store(folder), network.embedding, network.head
    if rounder.wants(embedding) and not store.has("embedding"):
        hessian = rounder.measurement[embedding.name].hessian
        objective = Objective(torch.eye(embedding.shape[2]) if hessian is None else torch.tensor(hessian))
        store.keep("embedding", {embedding.name: rounder.end(embedding, objective)})

    tables = store.tensors()
    batches = [
        _enter(network, rows, shelf, tables)
        for rows in torch.split(chunks, max(1, _BATCH_TOKENS // chunks.shape[1]))
    ]
    finished = store.restore(batches)
    for index in range(finished, len(network.blocks)):
        tensors = calibrate_block(network, index, batches, rounder, progress)
        store.keep(f"block-{index}", tensors)
        if not batches[0].exact_calls[index].carries_state:
            store.checkpoint(index + 1, batches)

    if head is not embedding and rounder.wants(head):
        store.keep("output", {head.name: rounder.end(head, _head_objective(network, batches))})
    return store.tensors(), finished
