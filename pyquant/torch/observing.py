"""Watching each linear layer's inputs, for activation scales and an importance matrix."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..analysis.activations import DEVIATIONS, STATISTICS, ActivationStats, check_deviations
from ..core.arrays import Floats
from ..files import imatrix
from ..files.disk import PathLike
from ..files.writing import Progress
from .gguf_names import tensor_names
from .layers import QuantizedLinear
from .onednn import OneDnnLinear
from .swapping import ends_of, linear_layers
from .text import cut_chunks, evaluating

_KEY = "pyquant.activations."


@dataclass(repr=False)
class Calibration:
    """What `calibrate` saw. Everything goes by layer name."""

    layers: dict[str, ActivationStats]
    tensors: dict[str, str]  # llama.cpp's names, where it has them
    chunks: int
    context: int
    deviations: float

    @property
    def scales(self) -> dict[str, float]:
        """For `quantize_model(activation_scales=)`."""
        return {name: stats.scale(self.deviations) for name, stats in self.layers.items()}

    @property
    def clipped(self) -> dict[str, float]:
        return {name: stats.clipped(self.deviations) for name, stats in self.layers.items()}

    @property
    def importance(self) -> dict[str, Floats]:
        """For `quantize_model(importance=)`."""
        return {name: stats.importance for name, stats in self.layers.items()}

    def save(self, path: PathLike, datasets: Sequence[str] = ()) -> None:
        """Writes an importance matrix for llama.cpp. Its metadata has lists with one item per layer."""
        about: dict[str, Any] = {"layers": list(self.layers), "deviations": float(self.deviations)}
        about |= {"scale": list(self.scales.values()), "clipped": list(self.clipped.values())}
        summaries = [stats.summary() for stats in self.layers.values()]
        for name in STATISTICS:
            about |= {f"{name}.{kind}": [each[name][kind] for each in summaries] for kind in ("mean", "std")}
        imatrix.write(
            path,
            {
                self.tensors.get(name, f"{name}.weight"): (s.square_sums, s.rows)
                for name, s in self.layers.items()
            },
            datasets=datasets,
            chunk_count=self.chunks,
            chunk_size=self.context,
            metadata={_KEY + key: value for key, value in about.items()},
        )


def load_scales(path: PathLike) -> dict[str, float]:
    """The activation scales in a file from `pyquant calibrate`, for `quantize_model(activation_scales=)`."""
    metadata = imatrix.read(path).metadata
    if not {_KEY + "layers", _KEY + "scale"} <= metadata.keys():
        raise ValueError(f"{path} has no activation scales; `pyquant calibrate` writes them")
    return dict(zip(metadata[_KEY + "layers"], map(float, metadata[_KEY + "scale"]), strict=True))


def calibrate(
    model: Any,
    text: Any,
    tokenizer: Any = None,
    *,
    context: int | None = None,
    chunks: int | None = None,
    deviations: float = DEVIATIONS,
    progress: Progress | None = None,
) -> Calibration:
    """Runs the model on `text`, a string or token ids. Each chunk of `context` tokens (512) is one batch."""
    check_deviations(deviations)
    rows = cut_chunks(model, text, tokenizer, context, chunks)
    layers: dict[str, nn.Module] = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    layers |= linear_layers(model)
    seen: dict[str, ActivationStats] = {}

    def observe(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        try:
            if inputs[0].numel():  # an expert may get no token
                seen.setdefault(name, ActivationStats()).update(inputs[0])
        except ValueError as error:
            raise ValueError(f"the input of {name}: {error}") from None

    with evaluating(model), OneDnnLinear(), ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(observe, name)))
        if (head := ends_of(model)[1]) is not None:  # its input has been seen, and nothing needs the logits
            hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: inputs[0][..., :1, :]))
        for done, row in enumerate(rows, 1):
            model(row[None], use_cache=False)
            if progress:
                progress(done, len(rows))
    return Calibration(seen, tensor_names(model, seen), len(rows), rows.shape[1], deviations)
