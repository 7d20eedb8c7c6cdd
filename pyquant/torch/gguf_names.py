"""Where a torch model's weights are in llama.cpp's files. A family says so; for others they are inferred."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from .. import models
from ..core.arrays import Array

# llama.cpp's names, where they are not transformers' less the punctuation.
_ARCHITECTURES = {"gptbigcode": "starcoder", "cohere": "commandr", "phi": "phi2", "deepseekv2": "deepseek2"}
_EXPERTS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}
# Layers that llama.cpp's converter splits, or whose columns it reorders.
_RESHAPED = re.compile(r"kv_b_proj|linear_attn|input_linear")
_TEXT_MODEL = re.compile(r"^bert\.|language_model\.")


class Destination(NamedTuple):
    """The tensors that a parameter becomes, and which of its columns is each of theirs."""

    tensors: tuple[str, ...]
    columns: Array | None = None


def tensors_of(model: Any, architecture: str | None = None) -> dict[str, list[str]]:
    """The GGUF tensors of each parameter that llama.cpp has a name for."""
    import gguf

    kind = (architecture or model.config.model_type).removesuffix("_text").replace("_", "").replace("-", "")
    known = {name.replace("-", "").replace("_", ""): each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    chosen = known.get(_ARCHITECTURES.get(kind, kind), gguf.MODEL_ARCH.LLAMA)
    table = gguf.get_tensor_name_map(chosen, model.config.get_text_config().num_hidden_layers)
    found = {}
    for parameter, value in model.state_dict().items():
        owner, _, last = parameter.rpartition(".")
        if last in _EXPERTS and value.ndim == 3:
            block = next(part for part in owner.split(".") if part.isdigit())
            found[parameter] = [f"blk.{block}.ffn_{role}_exps.weight" for role in _EXPERTS[last]]
        elif last == "e_score_correction_bias":
            found[parameter] = [f"blk.{owner.split('.')[2]}.exp_probs_b.bias"]
        else:
            spellings = (parameter, parameter.partition(".")[2], "transformer." + parameter)
            names = (table.get_name(each, (".weight", ".bias")) for each in spellings)
            if name := next(filter(None, names), None):
                found[parameter] = [name]
    return found


def _described(model: Any, parameters: Collection[str]) -> dict[str, Destination]:
    family = models.from_config(model.config.to_dict())
    found = {"lm_head.weight": Destination(("output.weight",))}  # tied or not
    for parameter in parameters:
        if links := family.parameters.get(_TEXT_MODEL.sub("", parameter)):
            found[parameter] = Destination(tuple(link.tensor for link in links), links[0].columns)
    return found


def find_destinations(model: Any, watched: Collection[str]) -> tuple[dict[str, Destination], str | None]:
    """Where the watched parameters go, and why they would not make a whole importance matrix, if so."""
    try:
        return _described(model, watched), None
    except ValueError:
        tensors = tensors_of(model)
    found = {name: Destination(tuple(tensors[name])) for name in watched if name in tensors}
    for name in sorted(watched):
        if name not in found or _RESHAPED.search(name):
            return found, f"pyquant does not know how llama.cpp stores {name} of a {model.config.model_type}"
    blocks = {name.partition(".0.")[0] + "." for name in watched if ".0." in name}
    for path, module in model.named_modules():
        for name, value in module.named_parameters(path, recurse=False):
            is_multiplied = isinstance(module, nn.Linear) or "expert" in name
            if is_multiplied and value.ndim > 1 and name.startswith(tuple(blocks)) and name not in watched:
                return found, f"the inputs of {name} cannot be watched"
    return found, None


def row_order(stored: Array, loaded: Array) -> Array | None:
    """Indices for which `stored == loaded[order]`, or None if there are none.

    llama.cpp's converter reorders the rows of some weights, such as Llama's queries and keys. Matching rows
    by their contents needs no rule per architecture, and proves that the tensor is the layer's.
    """
    if stored.shape != loaded.shape:
        return None
    first, second = (
        np.argsort([hash(row.tobytes()) for row in side], kind="stable") for side in (stored, loaded)
    )
    order = second[np.argsort(first)]
    return order if np.array_equal(stored, loaded[order]) else None
