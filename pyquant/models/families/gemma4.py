"""Gemma 4: layers of full attention have larger heads, and the last layers may reuse keys and values."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from .. import rope
from ..decoder import FULL, SLIDING
from ..family import Header
from ..links import Scope
from ..settings import Count, IntOrNull, checked, refuse
from .gemma import Gemma, TwoRopes


class Gemma4(TwoRopes):
    architecture, model_type = "gemma4", "gemma4_text"
    keys: ClassVar = {
        **Gemma.keys,
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    }
    aliases: ClassVar = {"expert_intermediate_size": "moe_intermediate_size"}
    rope_types, has_partial_rope = ("proportional",), True

    vocab_size, num_hidden_layers, sliding_window = 262144, 30, 512
    global_head_dim: int = 512
    num_global_key_value_heads: IntOrNull = 0
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262144
    enable_moe_block: bool = False
    num_experts: IntOrNull = 0
    top_k_experts: IntOrNull = 0
    moe_intermediate_size: IntOrNull = 0

    def complete(self) -> None:
        super().complete()
        if self.given.get("use_bidirectional_attention") not in (None, "vision"):
            refuse("use_bidirectional_attention", self.given["use_bidirectional_attention"])
        self.layer_types[-1] = FULL  # as transformers insists
        self.first_shared = self.num_hidden_layers - self.num_kv_shared_layers
        if self.first_shared < 1 or set(self.layer_types[: self.first_shared]) != set(self.layer_types):
            raise ValueError("num_kv_shared_layers leaves no layer of each type to make keys and values")
        if "per_layer_config" in self.given:
            self._read_overrides(checked("per_layer_config", self.given["per_layer_config"], dict))
        elif not self.attention_k_eq_v or not self.num_global_key_value_heads:
            self.num_global_key_value_heads = self.num_key_value_heads
        self.check_heads(self.num_global_key_value_heads, self.global_head_dim)
        # Settings without effect get one value, so that they compare equal.
        self.use_double_wide_mlp &= self.num_kv_shared_layers > 0
        if not self.hidden_size_per_layer_input:
            self.vocab_size_per_layer_input = self.vocab_size

    def _read_overrides(self, given: Mapping[Any, Any]) -> None:
        usual = {"head_dim": self.head_dim, "num_key_value_heads": self.num_key_value_heads}
        changes = {
            str(index).lstrip("0") or "0": checked("per_layer_config", c, dict) for index, c in given.items()
        }
        layers = [usual | changes.pop(str(index), {}) for index in range(self.num_hidden_layers)]
        full = {name: checked(name, layers[-1][name], int) for name in usual}
        if changes or layers != [usual if slides else full for slides in self.sliding]:
            refuse("per_layer_config", given)
        self.global_head_dim, self.num_global_key_value_heads = full.values()

    def parse_rope(self, given: Mapping[str, Any] | None = None, **defaults: Any) -> dict[str, Any]:
        return super().parse_rope({"rope_type": "proportional", "partial_rotary_factor": 0.25})

    @property
    def rope_dimensions(self) -> int:
        return self.global_head_dim

    @property
    def config(self) -> dict[str, Any]:
        full = {"head_dim": self.global_head_dim, "num_key_value_heads": self.num_global_key_value_heads}
        return super().config | {"per_layer_config": {i: full for i, s in enumerate(self.sliding) if not s}}

    def _mlp_size(self, index: int) -> int:
        return self.intermediate_size * (2 if self.use_double_wide_mlp and index >= self.first_shared else 1)

    def write(self) -> dict[str, Any]:
        keys = super().write()
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: self.global_head_dim, f"{key}_swa": self.head_dim}
        if self.use_double_wide_mlp:
            keys["feed_forward_length"] = [self._mlp_size(index) for index in range(self.num_hidden_layers)]
        if (few := self.num_global_key_value_heads) != self.num_key_value_heads:
            keys["attention.head_count_kv"] = [self.num_key_value_heads if s else few for s in self.sliding]
        return keys | {
            "attention.sliding_window_pattern": self.sliding,
            "attention.shared_kv_layers": self.num_kv_shared_layers,
            "embedding_length_per_layer_input": self.hidden_size_per_layer_input,
        }

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        lists = {key: value for key, value in header.keys.items() if isinstance(value, list) and value}
        settings = super().read(header)
        types, heads = settings["layer_types"], settings["num_key_value_heads"]
        if "attention.head_count_kv" in lists and len(heads) == len(types) and SLIDING in types:
            settings["num_key_value_heads"], heads = heads[types.index(SLIDING)], heads[-1]
        if sizes := lists.get("feed_forward_length"):
            settings |= {"intermediate_size": sizes[0], "use_double_wide_mlp": sizes[0] != sizes[-1]}
        if types[-1:] != [FULL]:
            refuse("the last layer's attention", SLIDING)
        factors = header.constants.get(rope.FACTORS, np.zeros(1))
        turning = int((factors == 1).sum())
        if (factors[turning:] < 1e29).any() or settings["rope_parameters"][FULL]["rope_type"] != "default":
            raise ValueError(
                f"{rope.FACTORS} must leave the first frequencies as they are, and stop the rest"
            )
        if settings["rope_parameters"][FULL]["partial_rotary_factor"] != 1:
            raise ValueError("rope.dimension_count must be the size of a head")
        settings["rope_parameters"][FULL] |= {
            "rope_type": "proportional",
            "partial_rotary_factor": turning / factors.size,
        }
        full = {"head_dim": settings["head_dim"], "num_key_value_heads": heads}
        return settings | {
            "head_dim": header.take("attention.key_length_swa", int),
            "per_layer_config": {index: full for index, kind in enumerate(types) if kind == FULL},
            "attention_k_eq_v": f"blk.{types.index(FULL)}.attn_v.weight" not in header.shapes,
            "enable_moe_block": "blk.0.ffn_gate_inp.weight" in header.shapes,
            "vocab_size_per_layer_input": settings["vocab_size"],
        }

    def describe(self, model: Scope) -> None:
        super().describe(model)
        if size := self.hidden_size_per_layer_input:
            at, width = model.within("per_layer_", "model."), size * self.num_hidden_layers
            at.layer("token_embd", "embed_tokens_per_layer", self.vocab_size_per_layer_input, width)
            at.layer("model_proj", "per_layer_model_projection", width, self.hidden_size)
            self.norm(at, "proj_norm", "per_layer_projection_norm", size)

    def block(self, block: Scope, index: int) -> None:
        super().block(block, index)
        block.link("layer_output_scale.weight", "layer_scalar", 1)
        if size := self.hidden_size_per_layer_input:
            block.layer("inp_gate", "per_layer_input_gate", size, self.hidden_size)
            block.layer("proj", "per_layer_projection", self.hidden_size, size)
            self.norm(block, "post_norm", "post_per_layer_input_norm")

    def attention(self, block: Scope, index: int) -> None:
        slides, width = self.layer_types[index] == SLIDING, self.hidden_size
        size = self.head_dim if slides else self.global_head_dim
        key_rows = size * (self.num_key_value_heads if slides else self.num_global_key_value_heads)
        at = block.within("attn_", "self_attn.")
        at.layer("q", "q_proj", self.num_attention_heads * size, width)
        at.layer("output", "o_proj", width, self.num_attention_heads * size)
        self.norm(at, "q_norm", "q_norm", size)
        at = at.idling(index >= self.first_shared)
        at.layer("k", "k_proj", key_rows, width)
        self.norm(at, "k_norm", "k_norm", size)
        if slides or not self.attention_k_eq_v:
            at.layer("v", "v_proj", key_rows, width)

    def mlp(self, block: Scope, index: int) -> None:
        self.gated_mlp(block.within("", "mlp."), self._mlp_size(index))
        if self.enable_moe_block:
            self.experts(block, self.num_experts, self.moe_intermediate_size, "router.proj", fused=True)
            block.link("ffn_gate_inp.scale", "router.scale", self.hidden_size)
            block.link("ffn_down_exps.scale", "router.per_expert_scale", self.num_experts)
            self.norm(block, "pre_ffw_norm_2", "pre_feedforward_layernorm_2")
            self.norm(block, "post_ffw_norm_1", "post_feedforward_layernorm_1")
            self.norm(block, "post_ffw_norm_2", "post_feedforward_layernorm_2")


class Gemma4Unified(Gemma4):
    """Its language model is a dense Gemma 4, as which its GGUF reads back."""

    model_type, suppresses_tokens = "gemma4_unified_text", True

    max_position_embeddings, sliding_window, hidden_size_per_layer_input = 262144, 1024, 0
