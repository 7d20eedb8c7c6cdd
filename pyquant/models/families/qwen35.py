"""Qwen3.5, dense or with experts, in which most layers have linear attention (a gated delta net)."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np

from ..decoder import FULL, Decoder
from ..family import MAX_LAYERS, Header
from ..links import PLUS_ONE, Order, Scope, Values, swapped
from ..settings import Count, checked, refuse
from .qwen import EXPERT_KEYS

LINEAR = "linear_attention"
# In float64, since NumPy's float32 exp differs from CPU to CPU.
_DECAY = Values(lambda x: -np.exp(x.astype(np.float64)).astype(x.dtype), lambda x: np.log(-x))


class Qwen35(Decoder):
    architecture, model_type = "qwen35", "qwen3_5_text"
    keys: ClassVar = {
        **Decoder.keys,
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "nextn_predict_layers": "mtp_num_hidden_layers",
    }
    fixed: ClassVar = {
        **Decoder.fixed,
        "attention_bias": False,
        "attn_output_gate": True,
        "mlp_only_layers": [],
    }
    renames: ClassVar = {r"^model\.mtp\.": "mtp."}
    norms: ClassVar = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
    norm_values, has_head_norms, has_partial_rope = PLUS_ONE, True, True

    vocab_size, hidden_size, intermediate_size, num_hidden_layers = 248320, 4096, 12288, 32
    num_attention_heads, num_key_value_heads, head_dim, max_position_embeddings = 16, 4, 256, 32768
    linear_conv_kernel_dim: int = 4
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    layer_types: list[str] = []  # noqa: RUF012 - replaced, never changed
    mtp_num_hidden_layers: Count = 0  # layers that draft tokens, which only llama.cpp runs

    def complete(self) -> None:
        super().complete()
        self.period = checked("full_attention_interval", self.given.get("full_attention_interval", 4), int)
        self.layer_types = self.pattern_of(self.layer_types, self.period, LINEAR)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        if self.num_hidden_layers + self.mtp_num_hidden_layers > MAX_LAYERS:
            refuse("mtp_num_hidden_layers", self.mtp_num_hidden_layers)

    def parse_rope(self, given: Mapping[str, Any] | None = None, **defaults: Any) -> dict[str, Any]:
        """The sections share the frequencies among time, height and width, which are all one in text."""
        sections = checked("mrope_section", self.given_rope().get("mrope_section", [11, 11, 10]), list)
        sections = [checked("each mrope_section", section, Count) for section in sections[:3]]
        return super().parse_rope(partial_rotary_factor=0.25) | {"mrope_section": sections}

    @classmethod
    def settings_from_names(cls, parameters: Collection[str]) -> dict[str, Any]:
        drafting = {found[1] for name in parameters if (found := re.match(r"mtp\.layers\.(\d+)", name))}
        return {"mtp_num_hidden_layers": len(drafting)}

    def write(self) -> dict[str, Any]:
        recurrent = [kind == LINEAR for kind in self.layer_types] + [False] * self.mtp_num_hidden_layers
        return super().write() | {
            "block_count": len(recurrent),
            "ssm.inner_size": self.linear_num_value_heads * self.linear_value_head_dim,
            "attention.recurrent_layers": recurrent,
            "full_attention_interval": self.period,
            "rope.dimension_count": self.rope_dimensions,
            "rope.dimension_sections": [*self.rope_parameters["mrope_section"], 0, 0, 0, 0][:4],
        }

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        settings = super().read(header)
        settings["num_hidden_layers"] -= checked(
            "nextn_predict_layers", settings.get("mtp_num_hidden_layers"), Count
        )
        recurrent = header.take("attention.recurrent_layers", list)[: settings["num_hidden_layers"]]
        settings["rope_parameters"]["mrope_section"] = header.keys.get("rope.dimension_sections")
        return settings | {
            "linear_value_head_dim": settings.get("linear_key_head_dim"),
            "layer_types": [LINEAR if is_recurrent else FULL for is_recurrent in recurrent],
            "full_attention_interval": header.keys.pop("full_attention_interval", 4),
        }

    def describe(self, model: Scope) -> None:
        super().describe(model)
        first, drafting = self.num_hidden_layers, model.idling().within("", "mtp.")
        for index in range(self.mtp_num_hidden_layers):
            self.block(drafting.within(f"blk.{first + index}.", f"layers.{index}."), first + index)
        if self.mtp_num_hidden_layers:
            at = drafting.within(f"blk.{first}.nextn.", "")
            at.layer("eh_proj", "fc", self.hidden_size, 2 * self.hidden_size)
            self.norm(at, "enorm", "pre_fc_norm_embedding")
            self.norm(at, "hnorm", "pre_fc_norm_hidden")
            self.norm(at, "shared_head_norm", "norm")

    @property
    def query_rows(self) -> int:
        return 2 * super().query_rows  # each head has a gate too

    def _value_order(self, size: int, after: int = 0) -> Order | None:
        """transformers keeps each key head's value heads together; llama.cpp cycles through the key heads."""
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        return swapped(1, keys, values // keys, size, after) if keys != values else None

    def attention(self, block: Scope, index: int) -> None:
        if self.layer_types[index : index + 1] != [LINEAR]:
            return self.projections(block)
        at, width, order = block.within("", "linear_attn."), self.hidden_size, self._value_order
        heads, size = self.linear_num_value_heads, self.linear_value_head_dim
        queries_and_keys = 2 * self.linear_num_key_heads * self.linear_key_head_dim
        channels, mixed = queries_and_keys + heads * size, order(size, queries_and_keys)
        at.layer("attn_qkv", "in_proj_qkv", channels, width, row_order=mixed)
        at.layer("ssm_conv1d", "conv1d", channels, self.linear_conv_kernel_dim, row_order=mixed, unit_axis=1)
        at.layer("attn_gate", "in_proj_z", heads * size, width, row_order=order(size))
        at.layer("ssm_alpha", "in_proj_a", heads, width, row_order=order(1))
        at.layer("ssm_beta", "in_proj_b", heads, width, row_order=order(1))
        at.link("ssm_a", "A_log", heads, column_order=order(1), values=_DECAY)
        at.link("ssm_dt.bias", "dt_bias", heads, column_order=order(1))
        at.layer("ssm_norm", "norm", size)
        at.layer("ssm_out", "out_proj", width, heads * size, column_order=order(size))


class Qwen35Moe(Qwen35):
    architecture, model_type = "qwen35moe", "qwen3_5_moe_text"
    keys: ClassVar = {
        **Qwen35.keys,
        **EXPERT_KEYS,
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }

    hidden_size, num_hidden_layers, num_key_value_heads = 2048, 40, 2
    intermediate_size: Count = 0  # no layer is dense
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512

    def mlp(self, block: Scope, index: int) -> None:
        at = block.within("", "mlp.")
        self.experts(at, self.num_experts, self.moe_intermediate_size)
        self.gated_mlp(at.within("", "shared_expert."), self.shared_expert_intermediate_size, "_shexp")
        at.layer("ffn_gate_inp_shexp", "shared_expert_gate", self.hidden_size, unit_axis=0)
