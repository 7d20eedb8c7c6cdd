"""pyquant quantize --calibrate"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..api import quantize
from ..core.arrays import FLOAT32, Array, as_array
from ..core.decoding import convert, dequantize
from ..core.registry import FormatLike
from ..core.tensor import QTensor
from ..core.text import some
from ..core.threads import default_threads
from ..files import load
from ..files.disk import PathLike
from ..files.writing import Progress
from ..quantizing import Report, plan, quantize_file
from .gguf_names import row_order, tensor_names
from .layerwise import find_blocks, quantize_in_turn
from .loading import load_model, load_tokenizer
from .swapping import linear_layers, torch_threads, weight_of
from .text import cut_chunks, longest_context, read_text, sample_chunks

_SAMPLE_LENGTH = 256
_BATCH_TOKENS = 1024
_SAMPLING_SHARE = 0.15  # of the progress bar


def _working_dtype() -> torch.dtype:
    """bfloat16 is four times as fast as float32 with instructions for it, and far slower without."""
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return torch.bfloat16 if native else torch.float32


def _batches(
    model: Any, tokenizer: Any, text: str | None, chunks: int, samples: int, progress: Progress
) -> list[Tensor]:
    parts = []
    if text is not None:
        rows = cut_chunks(model, text, tokenizer, None, None)
        count = min(chunks, len(rows))
        parts.append(rows[torch.arange(count) * len(rows) // count])  # from all over the text
    if samples:
        length = min(_SAMPLE_LENGTH, longest_context(model))
        parts.append(sample_chunks(model, tokenizer, samples, length, progress))
    return [batch for rows in parts for batch in torch.split(rows, max(1, _BATCH_TOKENS // rows.shape[1]))]


def _floats(tensor: Any) -> Array:
    return dequantize(tensor) if isinstance(tensor, QTensor) else convert(tensor, FLOAT32)


def quantize_calibrated(
    source: PathLike,
    target: PathLike,
    type: FormatLike,
    text: PathLike | None = None,
    *,
    chunks: int = 32,
    samples: int = 64,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """`quantize_file` for a llama.cpp GGUF, with codes chosen to keep the model's outputs as they were.

    The model runs on `chunks` chunks of the file `text`, if there is one, and on `samples` that it writes.
    """
    if chunks < 1 or samples < (text is None):
        raise ValueError(
            "calibrating needs text: chunks must be 1 or more, and without a file so must samples"
        )
    file, advance = load(source), progress or (lambda done, total: None)
    file.check_target(target, text, options.get("imatrix"))
    if file.container != "gguf":
        raise ValueError(
            f"calibrating needs a GGUF; make one of {source} with llama.cpp's convert_hf_to_gguf.py"
        )
    choices = {name: choice for name, choice in plan(source, type, **options).items() if choice.method}
    if not choices:
        raise ValueError("these options quantize no tensor, so there is nothing to calibrate")
    words = None if text is None else read_text(text)
    tokenizer, model = load_tokenizer(file.files[0].path), load_model(file.files[0].path, _working_dtype())
    blocks = tuple(f"{name}." for name in find_blocks(model))
    layers = {name: layer for name, layer in linear_layers(model).items() if name.startswith(blocks)}

    places: dict[str, tuple[str, Array]] = {}  # a layer's tensor in the file, and the order of its rows there
    for layer, name in tensor_names(model, layers).items():
        if name in choices:
            stored = torch.tensor(_floats(file[name])).to(model.dtype)
            order = row_order(as_array(stored, name), as_array(weight_of(layers[layer]), layer))
            if order is not None:
                places[layer] = name, order
    if not places:
        raise ValueError(f"none of the tensors to be quantized in {source} is a linear layer of a block")

    encoded: dict[str, QTensor] = {}

    def encode(layer: str, change: Tensor, hessian: Tensor) -> Tensor:
        name, order = places[layer]
        choice = choices[name]
        method = choice.method if choice.method == str(options.get("method")).lower() else None
        weights = _floats(file[name]) + change.numpy()[order]
        encoded[name] = quantize(weights, choice.type, hessian=hessian, method=method, threads=threads)
        return torch.from_numpy(dequantize(encoded[name])[np.argsort(order)])

    def stretch(start: float, end: float) -> Progress:
        return lambda done, total: advance(start + (end - start) * done / total, 1)

    with torch_threads(threads or min(default_threads(), torch.get_num_threads())):
        batches = _batches(model, tokenizer, words, chunks, samples, stretch(0, _SAMPLING_SHARE))
        quantize_in_turn(model, batches, set(places), encode, stretch(_SAMPLING_SHARE, 1))
    report = quantize_file(file, target, type, encoded=encoded, threads=threads, **options)
    report.notes.append(f"calibrated {len(encoded)} tensors on {sum(map(Tensor.numel, batches)):,} tokens")
    if rest := [name for name in choices if name not in encoded]:
        report.notes.append(f"not a block's linear layer, so rounded as usual: {some(rest)}")
    return report
