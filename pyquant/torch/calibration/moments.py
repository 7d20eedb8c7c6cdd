"""Second moments of activations, summed over tokens in int8, which is the fastest product on every CPU."""

import torch
from torch import Tensor

from ...core.encoding import quantize
from ...core.matmul import linear
from ...core.packing import pack

_BLOCK = 32  # tokens that share a scale
_STRIP = 384  # rows of a symmetric sum at a time; what lies above the diagonal is skipped

# The diagonal is raised by this share, or GPTQ would fit the calibration text alone. It was tuned at the
# given number of tokens, and less text needs more.
_SHRINKAGE, _TUNED_TOKENS = 0.15, 16384


def _transposed(x: Tensor, factors: Tensor) -> Tensor:
    """With zeros for more tokens, up to a whole block."""
    x = x * factors[:, None]
    return (torch.nn.functional.pad(x, (0, 0, 0, -len(x) % _BLOCK)) if len(x) % _BLOCK else x).T.contiguous()


class Moments:
    """Weighted sums of x' x, and of r' x for residuals r."""

    def __init__(self, columns: int) -> None:
        self._lower = torch.zeros(columns, columns)
        self.cross: Tensor | None = None
        self.tokens = 0

    def add(self, x: Tensor, weights: Tensor, residuals: Tensor | None = None) -> None:
        # Values near 1 keep the blocks' float16 scales exact enough.
        size = float((weights * x.norm(dim=1).square()).mean() / x.shape[1])
        if not size < torch.inf:
            raise ValueError("the model's activations hold a NaN or an infinity")
        self.tokens += len(x)
        if not size:
            return
        factors = (weights / size).sqrt()
        columns = _transposed(x, factors).numpy()
        q = quantize(columns, "q8_0")
        for start in range(0, len(columns), _STRIP):
            strip = slice(start, start + _STRIP)
            products = linear(columns[strip], q[: strip.stop])
            self._lower[strip, : strip.stop].add_(torch.from_numpy(products), alpha=size)
        if residuals is not None:
            cross = torch.from_numpy(linear(_transposed(residuals, factors).numpy(), pack(q)))
            self.cross = cross.mul_(size) if self.cross is None else self.cross.add_(cross, alpha=size)

    def hessian(self) -> Tensor:
        """The sum of x' x itself, not a copy."""
        for start in range(0, len(self._lower), _STRIP):
            strip = slice(start, start + _STRIP)
            self._lower[:start, strip] = self._lower[strip, :start].T
        return self._lower


def shrink(hessian: Tensor, tokens: int, energy: Tensor | None = None, least: float = 0) -> Tensor:
    """Raises the diagonal in place, by a share of `energy`, which by default is the diagonal itself."""
    diagonal = hessian.diagonal()
    share = max(least, _SHRINKAGE * (_TUNED_TOKENS / max(tokens, 1)) ** 0.5)
    floor = 0.003 * diagonal + (0.02 * diagonal.median() or 1e-6 * diagonal.max() or 1)
    diagonal += share * (diagonal if energy is None else energy) + floor
    return hessian


def shrink_expert(hessian: Tensor, tokens: int, typical: Tensor) -> Tensor:
    """For any number of tokens, even none. `typical` is one token's energy, over all the experts.

    Chance alone gives n tokens squared correlations of 1 / n. As in Ledoit and Wolf's estimator, correlations
    are trusted only as far as they exceed that, so with few tokens this tends to importance alone.
    """
    scales = hessian.diagonal().clamp(min=1e-30).rsqrt()
    size = len(hessian)
    observed = max(0, float((hessian * scales * scales[:, None]).square().sum()) - size) / size / (size - 1)
    noise = min(0.99, 1.5 / max(tokens * observed, 1e-9))
    hessian.diagonal().add_(typical, alpha=16)
    return shrink(hessian, tokens, least=noise / (1 - noise))
