"""Gemma 2 and Gemma 3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from .. import rope
from ..decoder import FULL, SLIDING, Windowed
from ..family import Header
from ..links import PLUS_ONE, Values
from ..settings import FloatOrNull, checked, refuse


class Gemma(Windowed):
    keys: ClassVar = {**Windowed.keys, "final_logit_softcapping": "final_logit_softcapping"}
    fixed: ClassVar = {"hidden_activation": "gelu", "is_causal": True, "attention_bias": False}
    norms: ClassVar = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    hidden_size, intermediate_size, num_hidden_layers, tie_word_embeddings = 2304, 9216, 26, True
    num_attention_heads, num_key_value_heads, head_dim = 8, 4, 256
    final_logit_softcapping: FloatOrNull = 0.0


class _ScaledQueries(Gemma):
    """Gemma 2 and 3, whose scale for queries has no key: llama.cpp goes by the number of layers."""

    fixed: ClassVar = {**Gemma.fixed, "use_bidirectional_attention": False}
    norm_values: ClassVar[Values | None] = PLUS_ONE
    layers_of_27b: ClassVar[int]

    query_pre_attn_scalar: int = 256

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        settings = super().read(header)
        is_27b = settings["num_hidden_layers"] == cls.layers_of_27b
        share = settings["hidden_size"] // settings["num_attention_heads"]
        return settings | {"query_pre_attn_scalar": share if is_27b else settings["head_dim"]}


class Gemma2(_ScaledQueries):
    architecture = model_type = "gemma2"
    keys: ClassVar = {**Gemma.keys, "attn_logit_softcapping": "attn_logit_softcapping"}
    always_tied, layers_of_27b = True, 46

    vocab_size, max_position_embeddings, final_logit_softcapping = 256000, 8192, 30.0
    attn_logit_softcapping: FloatOrNull = 50.0

    def write(self) -> dict[str, Any]:
        is_usual = self.rope_parameters["rope_theta"] == self.rope_theta
        return super().write() | ({"rope.freq_base": None} if is_usual else {})


class TwoRopes(Gemma):
    """Gemma 3 and 4, whose sliding layers have a RoPE of their own, never scaled."""

    has_head_norms, rope_theta, period = True, 1e6, 6

    max_position_embeddings = 131072

    def parse_rope(self, given: Mapping[str, Any] | None = None, **defaults: Any) -> dict[str, Any]:
        for name in sorted(self.rope_parameters.keys() - {FULL, SLIDING}):
            refuse(f"RoPE's {name}", self.rope_parameters[name])
        full, sliding = (checked(kind, self.rope_parameters.get(kind), dict) for kind in (FULL, SLIDING))
        scaling = checked("rope_scaling", self.given.get("rope_scaling"), dict)
        local_theta = self.given.get("rope_local_base_freq") or 10000.0
        sliding = rope.parse(sliding, ("default",), rope_theta=local_theta)
        if sliding.get("partial_rotary_factor", 1) != 1:
            refuse("the sliding layers' partial_rotary_factor", sliding["partial_rotary_factor"], 1.0)
        return {FULL: super().parse_rope({**(full or given or {}), **scaling}, **defaults), SLIDING: sliding}

    def write(self) -> dict[str, Any]:
        return super().write() | {"rope.freq_base_swa": self.rope_parameters[SLIDING]["rope_theta"]}

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        settings = super().read(header)
        sliding = {"rope_type": "default", "rope_theta": header.keys.pop("rope.freq_base_swa", 10000.0)}
        return settings | {"rope_parameters": {FULL: settings["rope_parameters"], SLIDING: sliding}}


class Gemma3(TwoRopes, _ScaledQueries):
    architecture, model_type = "gemma3", "gemma3_text"
    fixed: ClassVar = {**_ScaledQueries.fixed, "attn_logit_softcapping": None}
    layers_of_27b = 62

    vocab_size = 262208

    def complete(self) -> None:
        period = checked("sliding_window_pattern", self.given.get("sliding_window_pattern", self.period), int)
        self.layer_types = self.pattern_of(self.layer_types, period)
        super().complete()

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        settings = super().read(header)
        if not settings.get("sliding_window"):
            settings |= {
                "sliding_window": cls.sliding_window,
                "layer_types": [FULL] * settings["num_hidden_layers"],
            }
        return settings
