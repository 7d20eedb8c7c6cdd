"""Llama, with SmolLM and the many others that share its config; Mistral; and Mixtral."""

from typing import Any, ClassVar

from ...core.arrays import Floats
from .. import rope
from ..decoder import Decoder
from ..family import Header
from ..links import Order, Scope, swapped
from ..settings import IntOrNull


class _Llama(Decoder):
    architecture = "llama"
    rope_types = (*Decoder.rope_types, "llama3", "longrope")

    vocab_size, hidden_size, intermediate_size = 32000, 4096, 11008
    num_hidden_layers, num_attention_heads, max_position_embeddings = 32, 32, 2048

    def head_order(self, heads: int) -> Order:
        """transformers rotates a head's two halves against each other, and llama.cpp its adjacent pairs."""
        return swapped(heads, 2, self.head_dim // 2, 1)

    @property
    def _has_one_set_of_factors(self) -> bool:
        """Which is how rope_freqs.weight reads back."""
        given = self.rope_parameters
        return given.get("attention_factor") == 1 and given.get("long_factor", 0) == given.get("short_factor")

    def write(self) -> dict[str, Any]:
        keys = super().write() | {"vocab_size": self.vocab_size, "rope.dimension_count": self.head_dim}
        if self._has_one_set_of_factors:
            return {key: value for key, value in keys.items() if not key.startswith("rope.scaling.")}
        return keys

    def constants(self) -> dict[str, Floats]:
        factors = super().constants()
        return {rope.FACTORS: factors[rope.LONG]} if self._has_one_set_of_factors else factors


class Llama(_Llama):
    model_type = "llama"

    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
        return super().read(header) | {name: tensor in header.shapes for name, tensor in biases.items()}

    def attention(self, block: Scope, index: int) -> None:
        self.projections(block, bias=self.attention_bias, output_bias=self.attention_bias)

    def mlp(self, block: Scope, index: int) -> None:
        self.gated_mlp(block.within("", "mlp."), self.intermediate_size, bias=self.mlp_bias)


class Mistral(_Llama):
    model_type = "mistral"

    intermediate_size, num_key_value_heads, max_position_embeddings = 14336, 8, 131072
    sliding_window: IntOrNull = 4096

    def complete(self) -> None:
        super().complete()
        self.forgo_window(self.sliding_window)
        self.sliding_window = 0

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        return super().read(header) | {"sliding_window": None}


class Mixtral(Mistral):
    model_type = "mixtral"
    keys: ClassVar = {
        **Decoder.keys,
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
    }
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    renames: ClassVar = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }
    names_head_dim, rope_theta = False, 1e6

    rms_norm_eps, sliding_window = 1e-5, 0
    num_local_experts: int = 8
    num_experts_per_tok: int = 2

    def mlp(self, block: Scope, index: int) -> None:
        self.experts(block.within("", "mlp."), self.num_local_experts, self.intermediate_size)
