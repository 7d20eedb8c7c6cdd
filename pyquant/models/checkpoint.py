"""A checkpoint as the GGUF that it would become: checked now, and read as it is written."""

import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.text import some
from ..files import Model
from ..files.scaled import with_scales_applied
from ..files.stored import Stored, in_memory
from . import about, streams
from .family import Family
from .links import Link
from .networks import check_shape, find_family, saying
from .settings import read_json
from .tokenizers import to_metadata

_HEAD = "lm_head.weight"
# Matrices that llama.cpp wants in float32, as it does every vector.
_FLOAT32 = re.compile(r"ffn_gate_inp|position_embd|token_types|ssm_conv1d|per_layer_model_proj|\.bias$")


def _parameters(family: type[Family], embedding: str, model: Model) -> tuple[dict[str, Stored], list[str]]:
    """The language model's tensors under the names of transformers' parameters, and the rest's names.

    Checkpoints differ in what they call the root, so it is found as whatever comes before the embedding.
    """
    root = next((root for root in ("model.", "transformer.") if embedding.startswith(root)), "")
    ending = embedding.removeprefix(root)
    found = [name.removesuffix(ending) for name in model if f".{name}".endswith(f".{ending}")]
    prefix = min(found, key=lambda name: (not re.search("language|text", name), len(name)), default=root)
    parameters, others = {}, []
    for original, stored in model.stored.items():
        name = original
        for pattern, replacement in family.renames.items():
            name = re.sub(pattern, replacement, name)
        if re.fullmatch(rf"((model|language_model)\.)*{_HEAD}", name):
            name = _HEAD
        elif name.startswith(prefix) and not name.startswith("mtp."):
            name = root + name.removeprefix(prefix)
        elif not name.startswith("mtp."):
            others.append(original)
            continue
        if name in parameters:
            raise ValueError(f"two of its tensors are both {name!r}")
        if not re.search(family.ignored, name):
            parameters[name] = stored
    return parameters, others


def _are_equal(first: Stored, second: Stored) -> bool:
    pairs = zip(first.pieces(), second.pieces(), strict=True)
    return first.layout == second.layout and all(np.array_equal(a(), b()) for (_, a), (_, b) in pairs)


class _Tensors:
    """Makes each link's tensor, and remembers which of the checkpoint's were used."""

    def __init__(self, parameters: Mapping[str, Stored]) -> None:
        self._parameters, self.used = parameters, set[str]()

    def _take(self, name: str, shape: tuple[int, ...], packed: bool = False) -> Stored:
        if name not in self._parameters:
            raise ValueError(f"it has no tensor {name!r}, which its settings call for")
        stored = self._parameters[name]
        kind = stored.layout.type
        if kind.name not in (("u8",) if packed else ("f32", "f16", "bf16", "f64")):
            if packed or not kind.is_float:
                raise ValueError(f"tensor {name!r} is {kind.name}, not {'u8' if packed else 'floats'}")
            stored = streams.as_float32(stored)
        check_shape(name, stored.layout.shape, shape)
        self.used.add(name)
        return streams.reshaped(stored, shape)

    def _in_order(self, link: Link) -> Stored:
        name, whole, owner = link.parameter, link.whole_shape, link.parameter.rpartition(".")[0]
        if link.per_expert and name not in self._parameters:
            experts, rows, columns = link.shape
            names = (f"{owner}.{e}.{module}.weight" for e in range(experts) for module in link.per_expert)
            shape = rows // len(link.per_expert), columns
            return streams.stacked([self._take(each, shape) for each in names], link.shape)
        if f"{name}_blocks" in self._parameters and len(whole) == 3:  # already with a row for each output
            count = whole[-1] // 32
            blocks = self._take(f"{name}_blocks", (*whole[:-1], count, 16), packed=True)
            tensor = streams.from_mxfp4(
                blocks, self._take(f"{name}_scales", (*whole[:-1], count), packed=True)
            )
            check_shape(f"{name}_blocks", tensor.layout.shape, whole)
        else:
            tensor = self._take(name, link.parameter_shape)
            tensor = streams.transposed(tensor) if link.transposed else streams.reshaped(tensor, whole)
        if (order := link.rows) is not None:
            tensor = streams.with_rows(tensor, order)
        return tensor if (order := link.columns) is None else streams.with_columns(tensor, order)

    def make(self, link: Link) -> Stored:
        tensor = self._in_order(link)
        if link.values or len(link.shape) == 1 or _FLOAT32.search(link.tensor):
            return streams.as_float32(tensor, link.values)
        tensor.keep = tensor.layout.type.has_kernels
        return tensor


def _network(
    family: type[Family], settings: dict[str, Any], parameters: dict[str, Stored], pools: bool
) -> Family:
    """The network, with an output layer of its own just if the checkpoint has one."""
    stated = family(settings)
    embedding = parameters.get(next(iter(stated.parameters)))
    if family.always_tied and embedding and _HEAD in parameters and _are_equal(embedding, parameters[_HEAD]):
        del parameters[_HEAD]
    is_tied = _HEAD not in parameters and (stated.tie_word_embeddings or pools)
    if family.always_tied and _HEAD in parameters:
        raise ValueError(f"its {_HEAD} is not its embedding, which llama.cpp would use instead")
    network = family(settings | {"tie_word_embeddings": is_tied} | family.settings_from_names(parameters))
    network.check_carried()
    return network


def _check_scheme(config: Mapping[str, Any], checkpoint: Model, tensors: Mapping[str, Stored]) -> None:
    """A scheme that left no trace in the tensors may still change what the layers do."""
    scheme = config.get("quantization_config")
    types = {stored.layout.type.name for stored in (*checkpoint.stored.values(), *tensors.values())}
    if scheme and not any(name == "mxfp4" or name.startswith("f8") for name in types):
        method = reprlib.repr(scheme.get("quant_method") if isinstance(scheme, dict) else scheme)
        raise ValueError(
            f"its quantization_config is for {method}, and its tensors are neither FP8 nor MXFP4; start from "
            "the 16-bit model, or remove that setting if this is one"
        )


def convert(checkpoint: Model, folder: Path, name: str, *, tokenizer: bool = True) -> Model:
    config = read_json(folder / "config.json")
    floats = with_scales_applied(checkpoint)
    with saying(f"cannot convert {name}"):
        family, settings = find_family(config)
        if (folder / "adapter_config.json").exists():
            raise ValueError("it has an adapter, which would be left out; merge the adapter first")
        pooling = about.pooling(folder)
        parameters, others = _parameters(family, next(iter(family(settings).parameters)), floats)
        network, source = _network(family, settings, parameters, bool(pooling)), _Tensors(parameters)
        owners = {name.rpartition(".experts.")[0] for name in parameters} - {""}
        tensors = {name: in_memory(name, values) for name, values in network.constants().items()}
        for link in network.links.values():
            if (
                not link.idle
                or link.parameter in parameters
                or link.parameter.rpartition(".experts.")[0] in owners
            ):
                tensors[link.tensor] = source.make(link)
        _check_scheme(config, checkpoint, tensors)

        notes = [*floats.notes, *network.notes]
        if others and config["model_type"] != family.model_type:
            parts = sorted({name.removeprefix("model.").partition(".")[0] for name in others})
            notes.append(f"only the language model was taken; left out: {some(parts, 'part')}")
            others = []
        others += sorted(parameters.keys() - source.used)
        if unused := [name for name in others if not re.search(family.left_out, name)]:
            raise ValueError(
                f"{some(unused)} would go unused, as {family.architecture} has no place for them"
            )
        notes += [f"no part of an embedding, and left out: {some(others)}"] if others else []

        metadata = network.metadata | about.general(folder, name, tensors)
        metadata |= {f"{family.architecture}.pooling_type": pooling} if pooling else {}
    if tokenizer:
        settings["vocab_size"] = network.vocab_size
        metadata |= to_metadata(folder, settings, family.architecture, notes.append)
    return Model(checkpoint.path, tensors, metadata, files=checkpoint.files, container="gguf", notes=notes)
