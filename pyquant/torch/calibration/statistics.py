"""One tensor's Fisher information, gathered from its inputs and the gradients of its outputs."""

import numpy as np
import torch
from torch import Tensor

from ... import gptq
from ...core.registry import FORMATS
from ...sizing import Sensitivity, losses
from .matrices import Matrix, by_expert
from .moments import Moments, shrink

_SAMPLED_ROWS, _SAMPLED_EMBEDDING_ROWS = 32, 256
_STRIDE = 11  # of tokens or outputs, where a few give a mean as well as all
_PRIOR_TOKENS = 16  # typical ones, added to what an expert saw

# Measured on real models: the share of a loss that is left once later layers have made up for it, and the
# share of the loss with importance that GPTQ leaves in experts, whose Hessians are too costly to gather
# twice.
_LEFT_BY_LATER_LAYERS, _LEFT_IN_EXPERTS = 0.7, 0.7


def _rounding_noise(x: Tensor, block: int) -> Tensor:
    """The variance of each input's error in int8. An input that rounds to zero loses only itself."""
    squares = x.square().reshape(len(x), -1, block)
    return torch.minimum(squares, squares.amax(2, keepdim=True) / (127**2 * 12)).flatten(1)


class Statistics:
    """Sums over tokens. Hessians come in two parts, so that one can judge what is fitted to the other."""

    def __init__(
        self, matrix: Matrix, *, prices_types: bool, with_hessians: bool, head_size: int = 0
    ) -> None:
        experts, rows, columns = matrix.shape
        self.matrix, self._prices_types = matrix, prices_types
        self._rows, self._columns = torch.zeros(experts, rows), torch.zeros(experts, columns)
        self._counts = torch.zeros(experts, 1)
        self._gradients = torch.zeros(2)  # mean squares: on first tokens, and on the rest
        self._coherence = torch.zeros(2)
        blocks = losses.ACTIVATION_BLOCKS if prices_types else ()
        self._activations = {block: 0.0 for block in blocks if not columns % block}
        self._hessians = [Moments(columns), Moments(columns)] if with_hessians and experts == 1 else []
        self._heads = torch.zeros(2, rows // head_size, head_size, head_size) if head_size else None

    @property
    def has_run(self) -> bool:
        return bool(self._counts.any())

    def _add_inputs(self, x: Tensor, weights: Tensor, part: int, expert: int = 0) -> None:
        self._columns[expert] += weights @ x.square()
        self._counts[expert] += len(x)
        if self._hessians:
            self._hessians[part].add(x, weights)

    def add(self, x: Tensor, ids: Tensor | None, gradient: Tensor, x_gradient: Tensor, part: int) -> None:
        squares, energy = gradient.square(), x.norm(dim=1).square()
        weights = squares.sum(1)
        for expert, tokens in by_expert(ids):
            self._rows[expert] += energy[tokens] @ squares[tokens]
            self._add_inputs(x[tokens], weights[tokens], part, expert)
        sample = slice(min(_STRIDE, len(x)) - 1, None, _STRIDE)  # which does not favour first tokens
        for block in self._activations:
            prices, noise = x_gradient[sample].square(), _rounding_noise(x[sample], block)
            self._activations[block] += float(prices.flatten() @ noise.flatten()) * len(x) / len(noise) / 2

    def add_chunks(self, x: Tensor, gradient: Tensor, part: int) -> None:
        """What depends on the tokens' places. Each is (chunks, tokens, width)."""
        weights, lengths = gradient.norm(dim=2).square(), x.norm(dim=2, keepdim=True)
        self._gradients += torch.stack([weights[:, 0].mean(), weights[:, 1:].mean()])
        # A weight's error is the same for every token, so its effects can add up, or cancel, along a chunk.
        if self._prices_types and not self._hessians:
            some = gradient[..., ::_STRIDE]
            self._coherence += torch.stack([(some.mT @ x).square().sum(), (some * lengths).square().sum()])
        if self._heads is not None:
            heads = (gradient * lengths).reshape(-1, *self._heads.shape[1:3]).transpose(0, 1)
            self._heads[part] += heads.mT @ heads

    def add_lookups(self, tokens: Tensor, gradient: Tensor, part: int) -> None:
        """An embedding is a linear layer turned around: gradients weight its columns, and tokens its rows."""
        self._rows[0].index_add_(0, tokens, gradient.norm(dim=1).square())
        self._add_inputs(gradient, torch.ones(len(tokens)), part)

    def _across_rows(self, sensitivity: Sensitivity) -> float:
        """Sets the factors for feedback across rows, and returns the share of the loss that it leaves."""
        if self._heads is None or not (self._heads.isfinite().all() and self._heads[1].any()):
            return 1
        seen, unseen = self._heads.numpy()
        shares = np.minimum(1, [gptq.share_left(a, b) for a, b in zip(seen, unseen, strict=True)])
        sizes = np.trace(seen + unseen, axis1=1, axis2=2)
        if (left := float(shares @ sizes / sizes.sum())) > 0.9:
            return 1
        # A head that gains nothing keeps just its diagonal, and so gets no feedback.
        hessians = [
            h if share < 0.9 else np.diag(h.diagonal())
            for h, share in zip(seen + unseen, shares, strict=True)
        ]
        sensitivity.row_orders, sensitivity.row_factors = gptq.factorise_heads(hessians)
        return left

    def conclude(self, tokens: int, *, feedback: bool, is_end: bool = False) -> Sensitivity:
        if not (self._columns.isfinite().all() and self._rows.isfinite().all()):
            raise ValueError(f"the model's activations or gradients at {self.matrix.name} are not finite")
        total = float(self._columns.sum())
        typical = self._columns.sum(0) / self._counts.sum().clamp(min=1)
        # Inputs that this text left quiet may not be so in another.
        importance = self._columns + _PRIOR_TOKENS * typical * (len(self._columns) > 1)
        importance += 0.1 * importance.median(1, keepdim=True).values
        first, rest = self._gradients.tolist()
        result = Sensitivity(self.matrix.parameter, (importance / tokens).numpy())
        result.first_token = min(1e4, first / rest) if rest else 1.0
        left, across_rows = _LEFT_BY_LATER_LAYERS if feedback and not is_end else 1, self._across_rows(result)
        hessians = [moments.hessian() for moments in self._hessians if moments.hessian().any()]
        if is_end and hessians:
            result.hessian = shrink(sum(hessians, torch.zeros(())), tokens).numpy()
        if not self._prices_types:
            return result

        indices = losses.draw_rows(self._rows.numpy(), _SAMPLED_EMBEDDING_ROWS if is_end else _SAMPLED_ROWS)
        rows = self.matrix.rows(indices).numpy()
        if hessians:
            seen, unseen = (h * (total / tokens / h.trace()) for h in (hessians[0], hessians[-1]))
            damped = shrink(seen.clone(), self._hessians[0].tokens)
            found = losses.with_feedback(rows, damped.numpy(), seen.numpy(), unseen.numpy())
        else:
            together, apart = self._coherence.tolist()
            left *= _LEFT_IN_EXPERTS if feedback else together / apart if apart else 1
            steering = result.importance[indices // self.matrix.shape[1]]
            fisher = steering / steering.sum(1, keepdims=True).clip(1e-30) * (total / tokens)
            found = losses.with_importance(rows, steering, fisher)
        noise = {block: loss / tokens for block, loss in self._activations.items()}
        # Below 3 bits, the errors are too large for other rows to take on.
        found = {
            name: loss * left * (across_rows if FORMATS[name].bits > 2 else 1) for name, loss in found.items()
        }
        result.losses = losses.with_activations(found, noise)
        return result
