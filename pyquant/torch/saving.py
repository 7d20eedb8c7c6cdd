"""Opening what `save_pretrained` wrote, in floats or after `quantize_model`, as the class that was saved."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..core.tensor import QTensor
from ..files.disk import PathLike
from .matrices import find_matrices
from .state import FIELDS, field_key, stored_options, stored_weight
from .swapping import install


def model_class(config: Any) -> Any:
    """The class that was saved. If the config names none of transformers' own, its causal language model."""
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and isinstance(config, getattr(found, "config_class", None) or ()):
            return found
    return transformers.AutoModelForCausalLM


def _from_pretrained(cls: Any, source: str | None, **options: Any) -> tuple[Any, dict[str, Any]]:
    return cls.from_pretrained(source, output_loading_info=True, trust_remote_code=False, **options)  # type: ignore[no-any-return]


def _empty_model(cls: Any, config: Any) -> Any:
    with torch.device("meta"):
        return (getattr(cls, "from_config", None) or cls)(copy.deepcopy(config))


def _build(empty: Any, floats: Mapping[str, Tensor], quantized: Mapping[str, QTensor], dtype: Any) -> Any:
    shapes = {name: each.shape for name, each in empty.named_parameters(remove_duplicate=False)}
    # transformers ties weights and makes buffers. For quantized weights it gets stand-ins of no size.
    stand_ins = {
        name: torch.zeros((), dtype=dtype).expand(shapes[name]) for name in quantized if name in shapes
    }
    state = {**floats, **stand_ins}
    model, found = _from_pretrained(type(empty), None, config=empty.config, state_dict=state, dtype=dtype)
    install(model, quantized)
    if missing := set(found["missing_keys"]) & {name for name, _ in model.named_parameters()}:
        raise ValueError(f"there are no weights for {min(missing)}")
    if found["unexpected_keys"]:
        raise ValueError(f"{type(model).__name__} has no use for {min(found['unexpected_keys'])}")
    return model


def build_model(
    cls: Any, config: Any, floats: Mapping[str, Tensor], quantized: Mapping[str, QTensor], dtype: torch.dtype
) -> Any:
    """A model with exactly these weights, by state dict name. Quantized ones are never held as floats."""
    return _build(_empty_model(cls, config), floats, quantized, dtype)


def _shards(folder: Path) -> list[Path]:
    """The files of the last save, if it was sharded.

    Any save deletes older shards, but neither an older index nor an older single file.
    """
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if not index.is_file():
        return []
    shards = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    is_stale = (folder / SAFE_WEIGHTS_NAME).is_file() and not all(shard.is_file() for shard in shards)
    return [] if is_stale else shards


def _has_quantized_weights(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.endswith("format")]  # noqa: SIM118 - not a dict
        return any(file.get_slice(name).get_dtype() == "U8" for name in names)


def _load_quantized(files: list[Path], config: Any, dtype: torch.dtype) -> Any:
    state = {name: tensor for path in files for name, tensor in load_file(path).items()}
    empty = _empty_model(model_class(config), config)
    quantized, options, floats = {}, {}, dict(state)
    for owners in find_matrices(empty):
        keys = [owner.key for owner in owners if field_key(owner.key, "format") in state]
        if not all(owner.is_multiplied_whole for owner in owners):  # packing copies the others
            state |= {key: state[key].clone() for key in keys if key in state}
        stored = {key: stored_weight(state, key) for key in keys if key in state}
        if keys and not stored:
            raise ValueError(f"there are no weights for {keys[0]}")
        for key in keys:
            quantized[key] = stored[key if key in stored else min(stored)]  # of tied weights, one is saved
            options[key] = stored_options(state, key)
            for name in (key, *(field_key(key, field) for field in FIELDS)):
                floats.pop(name, None)
    if stray := [
        name for name, each in floats.items() if name.endswith("format") and each.dtype == torch.uint8
    ]:
        raise ValueError(
            f"{type(empty).__name__} has no layer for {min(stray)}; if only a part of the model was given to "
            "quantize_model, save it with save_original_format=False"
        )
    # The state maps its files, and the model must not change when they do.
    model = _build(empty, {name: each.clone() for name, each in floats.items()}, quantized, dtype)
    for key, chosen in options.items():
        weight = model.get_parameter(key)
        if chosen != stored_options({}, key):  # an embedding has no say over the layer that it is tied to
            weight.encoding = weight.encoding._replace(**chosen)
    return model


def load_checkpoint(source: PathLike, dtype: torch.dtype | None = None) -> Any:
    """A folder or a hub name. By default a float model is float32, and a quantized one is as it was saved."""
    name, folder = os.fspath(source), Path(source)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    shards = _shards(folder)
    files = shards or [path for path in [folder / SAFE_WEIGHTS_NAME] if path.is_file()]
    if any(map(_has_quantized_weights, files)):
        model = _load_quantized(files, config, dtype or config.dtype or torch.float32)
        if (folder / GENERATION_CONFIG_NAME).is_file():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        return model
    if shards:  # transformers would prefer the older single file
        config.transformers_weights = SAFE_WEIGHTS_INDEX_NAME
    model, found = _from_pretrained(model_class(config), name, config=config, dtype=dtype or torch.float32)
    vars(model.config).pop("transformers_weights", None)
    if found["missing_keys"]:  # transformers would run on with random weights
        raise ValueError(f"{source} has no weights for {min(found['missing_keys'])}")
    return model
