"""Rounding matrices with GPTQ, once their inputs' moments are known."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ... import gptq
from ...core.arrays import Array
from ...core.registry import FORMATS, Format
from ...core.tensor import QTensor
from ...quantizing import Choice
from ...sizing import Measurement
from .matrices import Matrix

_SOLVED_ROWS = 1024


class Objective:
    """One Hessian, and what the least-squares fit of the float model's outputs adds to the weights."""

    def __init__(self, hessian: Tensor, cross: Tensor | None = None, of_inputs: bool = False) -> None:
        """`cross` is the sum of r' x, where r is what the outputs lack, or with `of_inputs` what x lacks."""
        self._hessian, self._cross, self._of_inputs = hessian, cross, of_inputs
        self._runs: tuple[int, ...] | None = None
        self._is_solved = False

    def factor(self, spec: Format) -> gptq.Factor:
        if self._runs != (runs := gptq.runs_of(spec)):
            self._runs, self._factor = runs, gptq.factorise(self._hessian.numpy(), runs, damping=0)
        return self._factor

    def fitted(self, weights: Tensor, spec: Format) -> Array:
        if self._cross is None:
            return weights.numpy()
        if not self._is_solved:  # cross @ inverse(hessian), in place
            order, matrix, costs, scale = self.factor(spec)
            lower, columns = torch.from_numpy(matrix), torch.from_numpy(order).long()
            for rows in torch.split(self._cross, _SOLVED_ROWS):
                half = solve_triangular(lower, rows[:, columns], upper=False, left=False, unitriangular=True)
                half /= torch.from_numpy(costs) * scale
                rows[:, columns] = solve_triangular(lower.T, half, upper=True, left=False, unitriangular=True)
            self._is_solved = True
        changes = weights @ self._cross if self._of_inputs else self._cross
        return torch.from_numpy(gptq.limited(changes.numpy(), weights.numpy())).add_(weights).numpy()


class Rounder(NamedTuple):
    choices: Mapping[str, Choice]  # of the tensors to be calibrated
    measurement: Measurement
    method: str | None  # the user's, whose scales are then kept

    def wants(self, matrix: Matrix) -> bool:
        return matrix.name in self.choices

    def _round(self, matrix: Matrix, weights: Tensor, objective: Objective) -> Array:
        choice, known = self.choices[matrix.name], self.measurement[matrix.name]
        spec, method = FORMATS[choice.type], choice.method if choice.method == self.method else None
        x, factor = objective.fitted(weights, spec), objective.factor(spec)
        if known.row_orders is None or known.row_factors is None:
            return gptq.round_rows(x, spec, factor, method=method).data
        return gptq.round_heads(x, spec, factor, known.row_orders, known.row_factors, method=method).data

    def layer(self, matrix: Matrix, objectives: Iterable[Objective]) -> QTensor:
        """With an objective for each expert. The result is in the file's order."""
        data = np.stack([self._round(matrix, w, o) for w, o in zip(matrix.floats(), objectives, strict=True)])
        return matrix.wrap(matrix.in_file_order(data), self.choices[matrix.name].type)

    def end(self, matrix: Matrix, objective: Objective) -> QTensor:
        """An embedding or an output layer."""
        data = np.concatenate([self._round(matrix, slab, objective) for _, slab in matrix.slabs()])
        return matrix.wrap(data, self.choices[matrix.name].type)
