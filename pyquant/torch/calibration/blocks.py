"""Calibrating one block: each stage in turn is fitted to the float model's outputs, and rounded.

A stage needs the inputs of all the text before it can run on any. So each batch runs the quantized block as a
coroutine, which pauses at every stage until that is rounded. No activation is computed twice.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]
from torch import Tensor

from ...core.tensor import QTensor
from ...files.writing import Progress
from .matrices import Matrix, by_expert, flat, times, working_dtype
from .moments import Moments, shrink, shrink_expert
from .network import Block, Call, Network
from .rounding import Objective, Rounder
from .shelf import Shelf, Shelved, return_free_memory
from .stages import Aim, Stage, find_stages

_WIDE = 4096  # columns, from which a Hessian and its factor set the peak of memory
_SINK = 8  # times the median token's size


class Batch:
    """Some chunks on their way through the float model and the quantized one."""

    def __init__(
        self, shelf: Shelf, exact: tuple[Tensor, list[Call]], rounded: tuple[Tensor, list[Call]]
    ) -> None:
        self.shelf, self.context = shelf, exact[0].shape[-2]
        self.exact, self.rounded = shelf.put(exact[0]), shelf.put(rounded[0])  # the hidden states
        self.exact_calls, self.rounded_calls = exact[1], rounded[1]


def token_weights(sizes: Tensor, context: int, first_token: float) -> Tensor:
    """Errors count relative to a token's size, since what reads them normalises it.

    A chunk's first token can be a thousand times larger than the rest, and all attend to it. So its weight is
    the one that was measured.
    """
    weights = (sizes.median() / sizes.clamp(min=1e-30)).square().clamp(max=1)
    weights[::context] = first_token
    return weights


class StageSums:
    """Over all batches, for a stage of plain matrices."""

    def __init__(self, columns: int, first_token: float, aim: Aim) -> None:
        self._moments, self._first_energy = Moments(columns), torch.zeros(columns)
        self._first_token, self._aim = first_token, aim

    def add(self, x: Tensor, context: int, residuals: Tensor, sizes: Tensor | None = None) -> None:
        sizes = x.norm(dim=1) if sizes is None else sizes
        # An attention sink's error is as huge as it is, and harmless. Fitting that would take huge weights.
        residuals[sizes > _SINK * sizes.median()] = 0
        self._moments.add(x, token_weights(sizes, context, self._first_token), residuals)
        self._first_energy += x[::context].square().sum(0) * self._first_token

    def objective(self) -> Objective:
        hessian = self._moments.hessian()
        energy = (hessian.diagonal() - self._first_energy).clamp(min=0)
        return Objective(
            shrink(hessian, self._moments.tokens, energy), self._moments.cross, self._aim is Aim.INPUTS
        )


class _Run:
    """One batch in one block."""

    def __init__(
        self, network: Network, batch: Batch, index: int, stages: Sequence[Stage], waiting: set[Matrix]
    ) -> None:
        self._network, self.batch, self._index, self._waiting = network, batch, index, waiting
        self._aims = {stage.matrices[0]: stage.aim for stage in stages}
        self._wanted: dict[Matrix, Shelved] = {}  # the float model's inputs or outputs
        self._sizes: dict[Matrix, Tensor] = {}  # of the stream, once a matrix has added to it
        self._drift: Shelved | None = None  # the float model's stream less the quantized model's
        self._parked: list[tuple[Tensor, Shelved]] = []
        self._coroutine = greenlet(self._run_quantized)

    def _keep(self, x: Tensor) -> Shelved:
        return self.batch.shelf.put(x.bfloat16())

    def run_float(self) -> None:
        batch = self.batch
        stream = flat(hidden := batch.exact.get())

        def multiply(matrix: Matrix, x: Tensor, ids: Tensor | None) -> Tensor:
            nonlocal stream
            y, aim = matrix.multiply(x, ids), self._aims.get(matrix, Aim.NOTHING)
            if aim is not Aim.NOTHING and matrix not in self._wanted:
                self._wanted[matrix] = self._keep(matrix.arrange(x) if aim is Aim.INPUTS else y)
            if aim is Aim.STREAM:
                self._sizes[matrix] = (stream := stream + y).norm(dim=1)
            return y

        if Aim.STREAM in self._aims.values():
            self._drift = self._keep(flat(hidden - batch.rounded.get()))
        with self._network.multiplying(multiply):
            batch.exact = batch.shelf.put(batch.exact_calls[self._index](hidden))

    def _run_quantized(self) -> None:
        self._hidden = self.batch.rounded.get()
        del self.batch.rounded
        self.batch.rounded = self.batch.shelf.put(self.batch.rounded_calls[self._index](self._hidden))
        del self._hidden

    def _multiply(self, matrix: Matrix, x: Tensor, ids: Tensor | None) -> Tensor:
        while matrix in self._waiting:
            getcurrent().parent.switch((matrix, x, ids))
        y, wanted = matrix.multiply(x, ids), self._wanted.pop(matrix, None)
        if self._sizes.pop(matrix, None) is not None and self._drift and wanted:
            self._drift = self._keep(self._drift.get() + (wanted.get() - y)) if self._sizes else None
        return y

    def resume(self) -> tuple[Matrix, Tensor, Tensor | None]:
        """Runs as far as the next matrix that is not yet rounded, and returns that and its inputs."""
        for tensor, shelved in self._parked:
            tensor.data = shelved.get()
        self._parked = []
        with self._network.multiplying(self._multiply):
            return self._coroutine.switch()  # type: ignore[no-any-return]

    def park(self, x: Tensor) -> None:
        """Moves what the paused block holds to the shelf. The block's own variables see it come back."""
        for tensor in [x] if x is self._hidden else [x, self._hidden]:
            self._parked.append((tensor, self.batch.shelf.put(tensor)))
            tensor.data = torch.empty(0)

    def add_to(self, sums: StageSums, matrix: Matrix, x: Tensor) -> None:
        wanted = self._wanted[matrix].get()
        residuals = wanted - (x if self._aims[matrix] is Aim.INPUTS else times(x, matrix.weights))
        if matrix in self._sizes and self._drift:
            residuals += self._drift.get()
        sums.add(x, self.batch.context, residuals, self._sizes.get(matrix))


def _gather(
    runs: Sequence[_Run], stage: Stage, rounder: Rounder, step: Callable[[], None]
) -> list[Objective]:
    """An objective for each expert."""
    first, (count, _, columns) = stage.matrices[0], stage.matrices[0].shape
    first_token = max(
        rounder.measurement[matrix.name].first_token for matrix in stage.matrices if rounder.wants(matrix)
    )
    sums = None if stage.aim is Aim.NOTHING else StageSums(columns, first_token, stage.aim)
    experts = [] if sums else [Moments(columns) for _ in range(count)]
    for run in runs:
        _, inputs, ids = run.resume()
        x = first.arrange(inputs)
        if sums:
            run.add_to(sums, first, x)
        else:
            sizes = x.norm(dim=1)
            weights = (
                (4 * sizes.median() / sizes.clamp(min=1e-30)).square().clamp(max=1)
            )  # tames the outliers
            for expert, tokens in by_expert(ids):
                experts[expert].add(x[tokens], weights[tokens])
        run.park(inputs)
        step()
    if sums:
        return [sums.objective()]
    typical = sum(each.hessian().diagonal() for each in experts) / torch.tensor(
        sum(each.tokens for each in experts)
    )
    return [Objective(shrink_expert(each.hessian(), each.tokens, typical)) for each in experts]


def calibrate_block(
    network: Network,
    index: int,
    batches: Sequence[Batch],
    rounder: Rounder,
    progress: Progress,
) -> dict[str, QTensor]:
    """Moves the batches past the block, and returns its tensors."""
    block: Block = network.blocks[index]
    rounded: dict[str, QTensor] = {}
    with block.loaded(working_dtype()):
        probe = batches[-1]  # the shortest
        stages = find_stages(network, block, probe.exact_calls[index], probe.exact.get())
        chosen = [stage for stage in stages if any(map(rounder.wants, stage.matrices))]
        waiting = {matrix for stage in chosen for matrix in stage.matrices}
        runs = [_Run(network, batch, index, stages, waiting) for batch in batches]
        steps, total = itertools.count(1), len(runs) * (1 + len(chosen))

        def step() -> None:
            progress(index + next(steps) / total, len(network.blocks))

        for run in runs:
            run.run_float()
            step()
        for stage in chosen:
            objectives = _gather(runs, stage, rounder, step)
            if stage.matrices[0].shape[2] >= _WIDE:
                return_free_memory()
            for matrix in filter(rounder.wants, stage.matrices):
                rounded[matrix.name] = rounder.layer(matrix, objectives)
                matrix.use(rounded[matrix.name])
            waiting -= set(stage.matrices)
            del objectives
        for run in runs:
            run.resume()
    return rounded
