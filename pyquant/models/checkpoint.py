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
from .networks import check_shape, find_family, from_config, saying
from .settings import checked, read_json
from .tokenizers import to_metadata

_HEAD = "lm_head.weight"
# Those that may hold FP8 or MXFP4. What else they hold is refused when the tensors are seen.
_SCHEMES = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4")
# Matrices that llama.cpp wants in float32, as it does every vector.
_FLOAT32 = re.compile(r"ffn_gate_inp|position_embd|token_types|ssm_conv1d|per_layer_model_proj|\.bias$")


def _parameters(family: Family, model: Model) -> tuple[dict[str, Stored], list[str]]:
    """The language model's tensors under the names of transformers' parameters, and the rest's names.

    Checkpoints differ in what they call the root, so it is found as whatever comes before the embedding.
    """
    root = next((root for root in ("model.", "transformer.") if family.embedding.startswith(root)), "")
    ending = family.embedding.removeprefix(root)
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
        self._transposer = streams.Transposer()

    def wants(self, link: Link) -> bool:
        """An idle tensor is carried only if it is there."""
        first_expert = (
            f"{link.parameter.rpartition('.')[0]}.0.{module}.weight" for module in link.per_expert
        )
        return not link.idle or any(name in self._parameters for name in (link.parameter, *first_expert))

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
            tensor = (
                self._transposer.transposed(tensor) if link.transposed else streams.reshaped(tensor, whole)
            )
        if (order := link.rows) is not None:
            tensor = streams.with_rows(tensor, order)
        return tensor if (order := link.columns) is None else streams.with_columns(tensor, order)

    def make(self, link: Link) -> Stored:
        tensor = self._in_order(link)
        if link.values or len(link.shape) == 1 or _FLOAT32.search(link.tensor):
            return streams.as_float32(tensor, link.values)
        tensor.keep = tensor.layout.type.has_kernels
        return tensor


def _as_tensors_have_it(stated: Family, parameters: dict[str, Stored], pools: bool) -> Family:
    """The network, with an output layer of its own just if the checkpoint has one."""
    is_tied = _HEAD not in parameters and (stated.tie_word_embeddings or pools)
    if stated.always_tied and _HEAD in parameters:
        head, is_tied = parameters.pop(_HEAD), True
        if not _are_equal(parameters.get(stated.embedding, head), head):
            raise ValueError(f"its {_HEAD} is not its embedding, which llama.cpp would use instead")
    settings = stated.given | {"tie_word_embeddings": is_tied} | stated.settings_from_names(parameters)
    network = type(stated)(settings)
    network.check_carried()
    return network


def _check_folder(folder: Path, config: Mapping[str, Any]) -> None:
    scheme = checked("quantization_config", config.get("quantization_config"), dict)
    if scheme and scheme.get("quant_method") not in _SCHEMES:
        method = reprlib.repr(scheme.get("quant_method"))
        raise ValueError(f"it is already quantized with {method}; start from the 16-bit model")
    if (folder / "adapter_config.json").exists():
        raise ValueError("it has an adapter, which would be left out; merge the adapter first")


def _account_for(network: Family, unused: list[str], outside: list[str], is_multimodal: bool) -> list[str]:
    """Notes on the tensors that are left out. Those `outside` are not under the language model's root."""
    notes = []
    if outside and is_multimodal:
        parts = sorted({name.removeprefix("model.").partition(".")[0] for name in outside})
        notes.append(f"only the language model was taken; left out: {some(parts, 'part')}")
    else:
        unused = outside + unused
    if strays := [name for name in unused if not re.search(network.left_out, name)]:
        raise ValueError(f"{some(strays)} would go unused, as {network.architecture} has no place for them")
    return notes + ([f"no part of an embedding, and left out: {some(unused)}"] if unused else [])


def _tokenizer(folder: Path, network: Family, notes: list[str]) -> dict[str, Any]:
    settings = network.given | {"vocab_size": network.vocab_size}
    return to_metadata(folder, settings, network.architecture, notes.append)


def check_without_weights(folder: Path, name: str, tokenizer: bool) -> None:
    """Refuses what `convert` would refuse for its other files, so that no download is wasted."""
    if (folder / "config.json").exists():
        config = read_json(folder / "config.json")
        with saying(f"cannot convert {name}"):
            network = from_config(config)
            _check_folder(folder, config)
            about.pooling(folder)
        if tokenizer:
            _tokenizer(folder, network, [])


def convert(checkpoint: Model, folder: Path, name: str, tokenizer: bool) -> Model:
    config = read_json(folder / "config.json")
    floats = with_scales_applied(checkpoint)
    with saying(f"cannot convert {name}"):
        family, settings = find_family(config)
        _check_folder(folder, config)
        pooling, stated = about.pooling(folder), family(settings)
        parameters, outside = _parameters(stated, floats)
        network, source = _as_tensors_have_it(stated, parameters, bool(pooling)), _Tensors(parameters)
        tensors = {link.tensor: source.make(link) for link in network.links.values() if source.wants(link)}
        tensors |= {tensor: in_memory(tensor, values) for tensor, values in network.constants().items()}
        unused, is_multimodal = (
            sorted(parameters.keys() - source.used),
            config["model_type"] != family.model_type,
        )
        notes = [*floats.notes, *network.notes, *_account_for(network, unused, outside, is_multimodal)]
        metadata = network.metadata | about.general(name, tensors)
        metadata |= about.sampling(folder, family.suppresses_tokens)
        metadata |= {f"{family.architecture}.pooling_type": pooling} if pooling else {}
    metadata |= _tokenizer(folder, network, notes) if tokenizer else {}
    return Model(checkpoint.path, tensors, metadata, files=checkpoint.files, container="gguf", notes=notes)
