"""The models of one `pyquant perplexity` table: files as they are given, and a source quantized in memory."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig

from .. import models
from ..files import Model, imatrix
from ..files.tensor_types import TYPES
from ..models.tokenizers.vocabulary import KEY, SPACE
from ..quantizing import quantized
from ..quantizing.recipes import ALIASES, RECIPES
from .gguf_names import find_destinations
from .loading import load_language_model, load_model, load_tokenizer, open_gguf
from .matrices import find_matrices
from .swapping import quantize_model, set_activations
from .weight import QuantizedWeight


class Contestant(NamedTuple):
    name: str  # of the file, folder or hub model
    type: str
    method: str | None
    model: Any
    nbytes: int
    bits_per_weight: float


def _bits_per_weight(file: Model) -> float:
    layouts = [stored.layout for stored in file.stored.values()]
    return 8 * sum(layout.nbytes for layout in layouts) / sum(layout.size for layout in layouts)


def as_given(source: str, label: str = "as given") -> Contestant:
    """A GGUF's size is that of its files, and a checkpoint's that of its weights as they are stored."""
    if (file := open_gguf(source)) is not None:
        nbytes = sum(part.size for part in file.files)
        return Contestant(source, label, None, load_model(file), nbytes, _bits_per_weight(file))
    model = load_language_model(source)
    width, parameters = (_stored_dtype(source) or model.dtype).itemsize, list(model.parameters())
    nbytes = sum(
        each.nbytes if isinstance(each, QuantizedWeight) else each.numel() * width for each in parameters
    )
    return Contestant(source, label, None, model, nbytes, 8 * nbytes / sum(map(Tensor.numel, parameters)))


def _stored_dtype(source: str) -> Any:
    return AutoConfig.from_pretrained(source, trust_remote_code=False).dtype


def _vocabulary(source: str) -> dict[int, str]:
    if (file := open_gguf(source)) is not None:
        return dict(enumerate(file.metadata.get(KEY + "tokens", ())))
    with suppress(ValueError, OSError):  # a reference need not have a tokenizer
        return {index: token for token, index in load_tokenizer(source).get_vocab().items()}
    return {}


def check_same_tokens(source: str, tokenizer: Any, rows: Tensor) -> None:
    """Refuses a model for which the ids in `rows` would mean other tokens."""
    theirs, ids = _vocabulary(source), torch.unique(rows).tolist()
    for index, token in zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True):
        if theirs and theirs.get(index, "").replace(SPACE, " ") != (token or "").replace(SPACE, " "):
            raise ValueError(
                f"{source} has another vocabulary: its token {index} is {theirs.get(index)!r}, not {token!r}"
            )


class Quantizer:
    """Quantizes a source as `pyquant quantize` would, or as `quantize_model` where that could not be run."""

    def __init__(self, source: str, options: Mapping[str, Any]) -> None:
        self.source, self.notes = source, list[str]()
        self._options = {name: value for name, value in options.items() if value}
        self._file: Model | None = None
        try:
            file = open_gguf(source) or models.load(source)
            models.from_gguf(file)
            self._file, self._obstacle = file, ""
        except ValueError as error:
            self._obstacle = str(error)

    def as_file(self, type: str, method: str | None) -> Contestant | None:
        """None for a format that only `as_layers` can run. The model is not yet loaded: it is a `Model`."""
        if type in TYPES and ALIASES.get(type, type) not in RECIPES:
            return None
        if self._file is None:
            if type in TYPES and not TYPES[type].numpy_name:
                return None
            raise ValueError(f"the mix {type} needs a model that pyquant converts and runs: {self._obstacle}")
        file, report = quantized(self._file, type, method=method, allow_requantize=True, **self._options)
        self.notes += [f"{type}: {note}" for note in report.notes]
        return Contestant(self.source, type, method, file, report.nbytes, report.bits_per_weight)

    def as_layers(self, model: Any, format: str, method: str | None) -> Contestant:
        twin = copy.deepcopy(model, {id(weights): weights for weights in model.parameters()})  # shares them
        embedding = self._options.get("embedding_type", "q8_0")
        embedding = None if TYPES[embedding].numpy_name else embedding
        quantize_model(
            twin, format, method=method, embedding_type=embedding, importance=self._importance(twin)
        )
        set_activations(twin, "int8")  # as in a GGUF
        report = twin.quantization_report
        self.notes.append(
            f"{format}: only the layers were quantized, and no GGUF would be like this. {report}"
        )
        return Contestant(self.source, format, method, twin, report.nbytes, report.bits_per_weight)

    def _importance(self, model: Any) -> dict[str, Any]:
        if "imatrix" not in self._options:
            return {}
        entries = imatrix.read(self._options["imatrix"]).importance
        names = {owner.key: owner.name for owners in find_matrices(model) for owner in owners}
        found = {}
        for parameter, (tensors, columns) in find_destinations(model, names)[0].items():
            if tensors[0] in entries and parameter in names:
                values = entries[tensors[0]] if columns is None else entries[tensors[0]][:, columns.argsort()]
                found[names[parameter]] = values[0] if len(values) == 1 else values
        if not found:
            raise ValueError(f"{self._options['imatrix']} has no entry for any layer of {self.source}")
        return found
