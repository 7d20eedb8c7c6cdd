"""Watching the inputs of each matrix, for activation scales and an importance matrix."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..analysis.activations import (
    DEVIATIONS,
    STATISTICS,
    ActivationStats,
    BatchSums,
    check_deviations,
    measure_batch,
)
from ..core.arrays import Array, Floats
from ..files import imatrix, load, save
from ..files.disk import PathLike
from ..files.writing import Progress
from .chunks import count_workers, forward, map_chunks
from .experts import is_experts, run_experts
from .gating import replacing_forward
from .gguf_names import Destination, find_destinations
from .matrices import ends_of, linear_layers
from .text import cut_chunks

_KEY = "pyquant.activations."


class SquareSums(NamedTuple):
    """Of the inputs of each expert, or of a single matrix."""

    sums: Array  # (experts, columns)
    counts: Array  # (experts,), of tokens

    @property
    def means(self) -> Floats:
        """As in llama.cpp, an expert that no token reached has 1 throughout."""
        counts = self.counts[:, None]
        return np.where(counts, self.sums / np.maximum(counts, 1), 1).astype(np.float32)


@dataclass(repr=False)
class Calibration:
    """What `calibrate` saw. Linear layers go by their names, and experts and routers by their parameters'."""

    layers: dict[str, ActivationStats]
    chunks: int
    context: int
    deviations: float
    experts: dict[str, SquareSums] = field(default_factory=dict)
    routers: dict[str, SquareSums] = field(default_factory=dict)
    destinations: dict[str, Destination] = field(default_factory=dict)  # by parameter
    incomplete: str | None = None  # why no importance matrix for llama.cpp can be written

    @property
    def tensors(self) -> dict[str, str]:
        """llama.cpp's names for the layers, where it has them."""
        found = {name: self.destinations.get(f"{name}.weight") for name in self.layers}
        return {name: destination.tensors[0] for name, destination in found.items() if destination}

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
        return {name: stats.importance for name, stats in self.layers.items()} | {
            name: each.means for name, each in self.experts.items()
        }

    def entries(self) -> dict[str, SquareSums]:
        """The importance matrix, under llama.cpp's names and in its order of columns."""
        if self.incomplete:
            raise ValueError(f"cannot make llama.cpp's importance matrix: {self.incomplete}")
        seen = {
            f"{n}.weight": SquareSums(s.square_sums[None], np.array([s.rows])) for n, s in self.layers.items()
        }
        entries: dict[str, SquareSums] = {}
        for parameter, each in (seen | self.experts | self.routers).items():
            tensors, columns = self.destinations.get(parameter) or ((parameter,), None)
            entries |= dict.fromkeys(
                tensors, each if columns is None else each._replace(sums=each.sums[:, columns])
            )
        return entries

    def save(self, path: PathLike, datasets: Sequence[str] = (), *, scales_only: bool = False) -> None:
        """Writes an importance matrix for llama.cpp. Its metadata has lists with one item per layer."""
        about: dict[str, Any] = {"layers": list(self.layers), "deviations": float(self.deviations)}
        about |= {"scale": list(self.scales.values()), "clipped": list(self.clipped.values())}
        summaries = [stats.summary() for stats in self.layers.values()]
        for name in STATISTICS:
            about |= {f"{name}.{kind}": [each[name][kind] for each in summaries] for kind in ("mean", "std")}
        metadata = {_KEY + key: value for key, value in about.items()}
        if scales_only:
            save(path, {}, metadata)
        else:
            sizes = {"chunk_count": self.chunks, "chunk_size": self.context}
            imatrix.write(path, self.entries(), datasets=datasets, metadata=metadata, **sizes)


def load_scales(path: PathLike) -> dict[str, float]:
    """The activation scales in a file from `pyquant calibrate`, for `quantize_model(activation_scales=)`."""
    metadata = load(path).metadata
    if not {_KEY + "layers", _KEY + "scale"} <= metadata.keys():
        raise ValueError(f"{path} has no activation scales; `pyquant calibrate` writes them")
    return dict(zip(metadata[_KEY + "layers"], map(float, metadata[_KEY + "scale"]), strict=True))


class _Watcher(threading.local):
    """Collects what the chunk that this thread is running gives to each matrix."""

    def __init__(self) -> None:
        self.seen: list[tuple[str, BatchSums | SquareSums]] = []
        self._last: tuple[Tensor, int, BatchSums] | None = None

    def layer(self, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        if not x.numel():  # an expert may get no token
            return
        version = 0 if x.is_inference() else x._version
        if (
            self._last is None or self._last[0] is not x or self._last[1] != version
        ):  # q, k and v share theirs
            try:
                self._last = x, version, measure_batch(x)
            except ValueError as error:
                raise ValueError(f"the input of {name}: {error}") from None
        self.seen.append((name, self._last[2]))

    def experts(self, path: str, module: nn.Module, parameter: str, x: Tensor, ids: Tensor) -> None:
        squares, count = x.double().square(), len(getattr(module, parameter))
        sums = squares.new_zeros(count, x.shape[-1])
        for place, chosen in enumerate(ids.T):
            sums.index_add_(0, chosen, squares if x.ndim == 2 else squares[:, place])
        counts = torch.bincount(ids.flatten(), minlength=count)
        self.seen.append((f"{path}.{parameter}", SquareSums(sums.numpy(), counts.numpy())))

    def take(self) -> list[tuple[str, BatchSums | SquareSums]]:
        seen, self.seen, self._last = self.seen, [], None
        return seen


def _routers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that choose experts, where they are not linear layers. By their parameters' names."""
    return {
        f"{path}.weight": module
        for path, module in model.named_modules()
        if type(module).__name__.endswith(("Router", "Gate"))
        and not isinstance(module, nn.Linear)
        and getattr(module._parameters.get("weight"), "ndim", 0) == 2
    }


@contextmanager
def _watching(model: nn.Module) -> Iterator[_Watcher]:
    watcher = _Watcher()
    with ExitStack() as undo:
        for name, layer in (linear_layers(model) | _routers(model)).items():
            undo.enter_context(layer.register_forward_pre_hook(partial(watcher.layer, name)))
        for path, module in model.named_modules():
            if is_experts(module):
                forward = partial(run_experts, module, observe=partial(watcher.experts, path, module))
                undo.enter_context(replacing_forward(module, forward))
        if (head := ends_of(model)[1]) is not None:  # its input has been seen, and nothing needs the logits
            undo.enter_context(head.register_forward_pre_hook(lambda _, inputs: inputs[0][..., :0, :]))
        yield watcher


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
    """Runs the model on `text`: a string, the `Path` of a file, or token ids.

    Each chunk of `context` tokens (512) is one batch.
    """
    check_deviations(deviations)
    rows = cut_chunks(model, text, tokenizer, context, chunks)
    result, routers = Calibration({}, len(rows), rows.shape[1], deviations), _routers(model)
    workers = count_workers([model], rows)
    with _watching(model) as watcher:

        def run(row: Tensor) -> list[tuple[str, BatchSums | SquareSums]]:
            forward(model, row)
            return watcher.take()

        for done, seen in enumerate(map_chunks(run, rows, [model], workers), 1):
            for name, each in seen:
                if isinstance(each, BatchSums) and name not in routers:
                    if name not in result.layers:
                        result.layers[name] = ActivationStats()
                    result.layers[name].add(each)
                    continue
                if isinstance(each, BatchSums):
                    each = SquareSums(each.square_sums[None], np.array([each.rows]))
                totals = result.routers if name in routers else result.experts
                totals[name] = SquareSums._make(map(np.add, each, totals.get(name, (0, 0))))
            if progress:
                progress(done, len(rows))
    watched = {*(f"{name}.weight" for name in result.layers), *result.experts, *result.routers}
    result.destinations, result.incomplete = find_destinations(model, watched)
    return result
