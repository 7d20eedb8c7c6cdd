"""What `quantize_model` did, and what it left."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from .weight import QuantizedWeight


def _by_reason(reasons: Mapping[str, str], outcome: str) -> list[str]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return [
        f"{first}{f' and {len(more)} more' if more else ''} {outcome}: {reason}."
        for reason, (first, *more) in names.items()
    ]


@dataclass(frozen=True)
class QuantizationReport:
    """The three tables go by layer name. The totals count every parameter, and tied ones once."""

    formats: dict[str, str]
    fallbacks: dict[str, str]  # why a layer has another format than the one asked for
    floats: dict[str, str]  # why a matrix stayed in floats; biases and norms always do
    weights: int
    float_weights: int
    nbytes: int

    @property
    def float_share(self) -> float:
        return self.float_weights / self.weights

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def notes(self) -> list[str]:
        """A line for each reason."""
        return _by_reason(self.fallbacks, "fell back") + _by_reason(self.floats, "stayed in floats")

    def __str__(self) -> str:
        size = f"{self.nbytes / 1e6:.1f} MB at {self.bits_per_weight:.2f} bits a weight"
        return "\n".join([f"{size}, with {self.float_share:.1%} of the weights in floats.", *self.notes])


def make_report(
    model: nn.Module, formats: dict[str, str], fallbacks: dict[str, str], floats: dict[str, str]
) -> QuantizationReport:
    parameters = list(model.parameters())
    return QuantizationReport(
        formats,
        fallbacks,
        floats,
        weights=sum(each.numel() for each in parameters),
        float_weights=sum(each.numel() for each in parameters if not isinstance(each, QuantizedWeight)),
        nbytes=sum(each.nbytes for each in parameters),
    )
