"""gpt-oss, whose experts interleave their gates and up projections, and usually come in MXFP4."""

from collections.abc import Mapping
from typing import Any, ClassVar

from .. import rope
from ..decoder import Windowed
from ..family import Header
from ..links import Scope, sliced

_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, rope.ORIGINAL: 4096}


class GptOss(Windowed):
    architecture, model_type = "gpt-oss", "gpt_oss"
    keys: ClassVar = {
        **Windowed.keys,
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "intermediate_size",
    }
    fixed: ClassVar = {"is_causal": True, "attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    norms: ClassVar = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
    rope_theta = 150000.0

    num_key_value_heads, head_dim, sliding_window = 8, 64, 128
    max_position_embeddings, rms_norm_eps = 131072, 1e-5
    num_local_experts: int = 128
    num_experts_per_tok: int = 4

    def parse_rope(self, given: Mapping[str, Any] | None = None, **defaults: Any) -> dict[str, Any]:
        """llama.cpp rounds the ends of YaRN's ramp to whole dimensions, and the published models do not."""
        return super().parse_rope({**(self.given_rope() or _YARN), "truncate": None})

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        return super().read(header) | {"tie_word_embeddings": False}

    def attention(self, block: Scope, index: int) -> None:
        self.projections(block, bias=True, output_bias=True)
        block.link("attn_sinks.weight", "self_attn.sinks", self.num_attention_heads)

    def mlp(self, block: Scope, index: int) -> None:
        count, size, width = self.num_local_experts, self.intermediate_size, self.hidden_size
        block.layer("ffn_gate_inp", "mlp.router", count, width, bias=True)
        at = block.within("ffn_", "mlp.experts.")
        for first, name in enumerate(("gate", "up")):
            order = sliced(2 * size, slice(first, None, 2))
            at.link(
                f"{name}_exps.weight", "gate_up_proj", count, size, width, row_order=order, transposed=True
            )
            at.link(f"{name}_exps.bias", "gate_up_proj_bias", count, size, column_order=order)
        at.link("down_exps.weight", "down_proj", count, width, size, transposed=True)
        at.link("down_exps.bias", "down_proj_bias", count, width)
