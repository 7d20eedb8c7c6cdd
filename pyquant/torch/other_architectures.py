"""GGUFs of architectures that pyquant does not describe, by way of transformers' own reader.

That reader decodes every tensor, and drops in silence what it does not know. So each is accounted for here.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from ..core.arrays import as_array
from ..files import Model
from ..models.links import Link, Order
from .gguf_names import row_order, tensors_of
from .sources import Source

# Keys that the reader drops for some architectures, and the names of their setting in transformers' configs.
_EPSILONS = ("layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps", "rms_norm_eps")
_SETTINGS = {
    "attention.layer_norm_epsilon": _EPSILONS,
    "attention.layer_norm_rms_epsilon": _EPSILONS,
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
}
# Keys that change nothing, or that the tensors' shapes repeat.
_REDUNDANT = {
    "context_length",
    "feed_forward_length",
    "expert_feed_forward_length",
    "vocab_size",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "tensor_data_layout",
    "use_parallel_residual",  # llama.cpp goes by the tensors too
    "rope.scaling.finetuned",
}
_NEUTRAL = {"rope.scaling.type": "none", "rope.scaling.factor": 1, "ssm.dt_b_c_rms": False}


def _apply(config: Any, key: str, value: Any, reads: Callable[[str], bool]) -> bool:
    """Whether the network now follows the key."""
    rope = getattr(config, "rope_parameters", None)
    if names := [name for name in _SETTINGS.get(key, ()) if hasattr(config, name)]:
        config.update(dict.fromkeys(names, value))
    elif key == "rope.freq_base" and rope:
        rope["rope_theta"] = value
    elif key == "rope.dimension_count" and rope:
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if "partial_rotary_factor" not in rope:
            return bool(value == width)
        rope["partial_rotary_factor"] = value / width
    else:
        return reads(key) or key in _REDUNDANT or _NEUTRAL.get(key, math.nan) == value
    return True


class ReadByTransformers(Source):
    def __init__(self, file: Model) -> None:
        from transformers.integrations.ggml import GGUF_CONFIG_MAPPING

        self.file, architecture = file, file.raw_metadata["general.architecture"]
        if len(file.files) > 1:
            raise ValueError(f"a {architecture} GGUF must be one file; join it with llama-gguf-split")
        path = file.files[0].path.absolute()
        self._where = {"pretrained_model_name_or_path": str(path.parent), "gguf_file": str(path)}
        self.config = transformers.AutoConfig.from_pretrained(**self._where, trust_remote_code=False)
        read: Any = GGUF_CONFIG_MAPPING.get(self.config.model_type, {})
        for key, value in file.raw_metadata.items():
            owner, _, name = key.partition(".")
            if owner == architecture and not _apply(
                self.config, name, value, lambda key: bool(read.get(key))
            ):
                raise ValueError(f"transformers would ignore {key} = {value}, and run another network")
        self._tensors = tensors_of(self.skeleton(), architecture)
        if unused := set(file) - {tensor for names in self._tensors.values() for tensor in names}:
            raise ValueError(f"transformers would ignore the tensor {min(unused)}, and run another network")

    def model(self, dtype: torch.dtype = torch.float32, decode: bool = False) -> Any:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            **self._where,
            config=self.config,
            quantization_config=transformers.GgufConfig(dequantize=True),
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
        )
        model, found = loaded
        if found["missing_keys"]:  # transformers would run on with random weights
            raise ValueError(f"it has no weights for {min(found['missing_keys'])}")
        return model

    @cached_property
    def _state(self) -> dict[str, Tensor]:
        return dict(self.model().state_dict())

    def floats(self, parameter: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._state[parameter].to(dtype, copy=True)

    @cached_property
    def links(self) -> dict[str, Link]:  # type: ignore[override]
        """Only for the matrices whose rows can be matched by their contents."""
        links = {}
        for parameter, (tensor, *more) in self._tensors.items():
            if tensor in self.file and not more and self._state[parameter].ndim == 2:
                stored = self.file.stored[tensor].float32()
                if (rows := row_order(stored, as_array(self._state[parameter], parameter))) is not None:
                    links[tensor] = Link(tensor, parameter, stored.shape, Order(len(rows), rows.copy))
        return links

    @cached_property
    def parameters(self) -> dict[str, list[Link]]:  # type: ignore[override]
        return {link.parameter: [link] for link in self.links.values()}
