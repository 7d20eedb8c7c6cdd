"""GPT-2, whose layers hold their weights transposed."""

from typing import ClassVar

from ..family import Family
from ..links import Scope
from ..settings import IntOrNull


class GPT2(Family):
    architecture = model_type = "gpt2"
    keys: ClassVar = {
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "attention.head_count": "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    }
    fixed: ClassVar = {
        "activation_function": "gelu",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "is_causal": True,
    }
    aliases: ClassVar = {"num_attention_heads": "n_head"}
    ignored = r"\.attn\.(masked_)?bias$"  # the causal mask

    vocab_size, tie_word_embeddings = 50257, True
    n_layer: int = 12
    n_positions: int = 1024
    n_embd: int = 768
    n_inner: IntOrNull = 0
    n_head: int = 12
    layer_norm_epsilon: float = 1e-5

    def complete(self) -> None:
        self.n_inner = self.n_inner or 4 * self.n_embd
        if self.n_embd % self.n_head:
            raise ValueError("n_head must divide n_embd")

    def describe(self, model: Scope) -> None:
        width = self.n_embd
        model.layer("token_embd", "transformer.wte", self.vocab_size, width)
        model.layer("position_embd", "transformer.wpe", self.n_positions, width)
        for index in range(self.n_layer):
            block = model.within(f"blk.{index}.", f"transformer.h.{index}.")
            block.layer("attn_norm", "ln_1", width, bias=True)
            block.layer("attn_qkv", "attn.c_attn", 3 * width, width, bias=True, transposed=True)
            block.layer("attn_output", "attn.c_proj", width, width, bias=True, transposed=True)
            block.layer("ffn_norm", "ln_2", width, bias=True)
            block.layer("ffn_up", "mlp.c_fc", self.n_inner, width, bias=True, transposed=True)
            block.layer("ffn_down", "mlp.c_proj", width, self.n_inner, bias=True, transposed=True)
        model.layer("output_norm", "transformer.ln_f", width, bias=True)
        if not self.tie_word_embeddings:
            model.layer("output", "lm_head", self.vocab_size, width)
