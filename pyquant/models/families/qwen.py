"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures of experts."""

from typing import Any, ClassVar

from ..decoder import SLIDING, Decoder
from ..family import Header
from ..links import Scope
from ..settings import Count, IntOrNull, checked, refuse

EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


class _Qwen(Decoder):
    vocab_size, hidden_size, intermediate_size, num_hidden_layers = 151936, 4096, 22016, 32
    num_attention_heads, num_key_value_heads, max_position_embeddings = 32, 32, 32768

    def complete(self) -> None:
        super().complete()
        if self.given.get("use_sliding_window") and self.slides():
            self.forgo_window(checked("sliding_window", self.given.get("sliding_window", 4096), IntOrNull))

    def slides(self) -> bool:
        if types := checked("layer_types", self.given.get("layer_types"), list):
            return SLIDING in types
        first = checked("max_window_layers", self.given.get("max_window_layers", 28), Count)
        return bool(first < self.num_hidden_layers)


class Qwen2(_Qwen):
    architecture = model_type = "qwen2"
    names_head_dim = False

    def complete(self) -> None:
        super().complete()
        if self.query_rows != self.hidden_size:
            refuse("head_dim", self.head_dim, self.hidden_size // self.num_attention_heads)

    def attention(self, block: Scope, index: int) -> None:
        self.projections(block, bias=True)


class Qwen3(_Qwen):
    architecture = model_type = "qwen3"
    fixed: ClassVar = {**Decoder.fixed, "attention_bias": False}
    has_head_norms = True

    head_dim = 128


class Qwen3Moe(Qwen3):
    architecture, model_type = "qwen3moe", "qwen3_moe"
    keys: ClassVar = {**Decoder.keys, **EXPERT_KEYS}
    fixed: ClassVar = {**Qwen3.fixed, "decoder_sparse_step": 1, "mlp_only_layers": []}
    aliases: ClassVar = {"num_local_experts": "num_experts"}
    names_head_dim = False

    hidden_size, intermediate_size, num_hidden_layers, num_key_value_heads, head_dim = 2048, 6144, 24, 4, 0
    num_experts: int = 128
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 768
    norm_topk_prob: bool = False

    def slides(self) -> bool:
        return True

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        return super().read(header) | {"norm_topk_prob": True}

    def mlp(self, block: Scope, index: int) -> None:
        self.experts(block.within("", "mlp."), self.num_experts, self.moe_intermediate_size)
