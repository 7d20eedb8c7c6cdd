"""Phi-3, 3.5 and 4, which fuse queries, keys and values, and the MLP's gate and up projection."""

from collections.abc import Mapping
from typing import Any

from .. import rope
from ..decoder import Decoder
from ..family import Header
from ..links import Scope
from ..settings import IntOrNull, checked, refuse


class Phi3(Decoder):
    architecture = model_type = "phi3"
    rope_types, has_partial_rope = ("default", "longrope"), True

    max_position_embeddings, rms_norm_eps = 4096, 1e-5
    original_max_position_embeddings: int = 4096

    def complete(self) -> None:
        super().complete()
        self.window = checked("sliding_window", self.given.get("sliding_window"), IntOrNull)
        self.forgo_window(self.window)
        if self.query_rows != self.hidden_size:
            refuse("head_dim", self.head_dim, self.hidden_size // self.num_attention_heads)

    def parse_rope(self, given: Mapping[str, Any] | None = None, **defaults: Any) -> dict[str, Any]:
        given = self.given_rope() | {rope.ORIGINAL: self.original_max_position_embeddings}
        if given.get("rope_type", given.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
            given["rope_type"] = "longrope"
        return super().parse_rope(given)

    def write(self) -> dict[str, Any]:
        implied = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.scaling.type"))
        return {
            **super().write(),
            **implied,
            "rope.scaling.original_context_length": self.original_max_position_embeddings,
            "rope.dimension_count": self.rope_dimensions,
            "attention.sliding_window": self.window,
        }

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        original = header.keys.get("rope.scaling.original_context_length", header.keys.get("context_length"))
        header.keys.pop("attention.sliding_window", None)  # llama.cpp turns it off
        return super().read(header) | {rope.ORIGINAL: original}

    def attention(self, block: Scope, index: int) -> None:
        rows = self.query_rows + 2 * self.num_key_value_heads * self.head_dim
        block.layer("attn_qkv", "self_attn.qkv_proj", rows, self.hidden_size)
        block.layer("attn_output", "self_attn.o_proj", self.hidden_size, self.query_rows)

    def mlp(self, block: Scope, index: int) -> None:
        block.layer("ffn_up", "mlp.gate_up_proj", 2 * self.intermediate_size, self.hidden_size)
        block.layer("ffn_down", "mlp.down_proj", self.hidden_size, self.intermediate_size)
