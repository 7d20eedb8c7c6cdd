"""BERT, for embeddings. The parameters are those of transformers' BertModel without its pooler."""

from typing import Any, ClassVar

from ..family import SIZE_KEYS, Family, Header
from ..links import Scope


class Bert(Family):
    architecture = model_type = "bert"
    keys: ClassVar = {
        **SIZE_KEYS,
        "attention.layer_norm_epsilon": "layer_norm_eps",
    }
    fixed: ClassVar = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
    }
    renames: ClassVar = {r"\.gamma$": ".weight", r"\.beta$": ".bias"}
    ignored, left_out = r"^embeddings\.(position|token_type)_ids$", r"^(pooler|cls)\."
    always_tied = True

    vocab_size, tie_word_embeddings = 30522, True
    num_hidden_layers: int = 12
    max_position_embeddings: int = 512
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_attention_heads: int = 12
    layer_norm_eps: float = 1e-12
    type_vocab_size: int = 2

    def complete(self) -> None:
        self.tie_word_embeddings = True  # there is no output layer
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide hidden_size")

    def write(self) -> dict[str, Any]:
        types = {"tokenizer.ggml.token_type_count": self.type_vocab_size}
        return super().write() | types | {"attention.causal": False}

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        settings = {"is_decoder": header.take("attention.causal", bool, True)}
        return super().read(header) | settings | {"type_vocab_size": header.rows("token_types.weight")}

    def describe(self, model: Scope) -> None:
        width, at = self.hidden_size, model.within("", "embeddings.")
        at.layer("token_embd", "word_embeddings", self.vocab_size, width)
        at.layer("position_embd", "position_embeddings", self.max_position_embeddings, width)
        at.layer("token_types", "token_type_embeddings", self.type_vocab_size, width)
        at.layer("token_embd_norm", "LayerNorm", width, bias=True)
        for index in range(self.num_hidden_layers):
            block = model.within(f"blk.{index}.", f"encoder.layer.{index}.")
            for name in ("query", "key", "value"):
                block.layer(f"attn_{name[0]}", f"attention.self.{name}", width, width, bias=True)
            block.layer("attn_output", "attention.output.dense", width, width, bias=True)
            block.layer("attn_output_norm", "attention.output.LayerNorm", width, bias=True)
            block.layer("ffn_up", "intermediate.dense", self.intermediate_size, width, bias=True)
            block.layer("ffn_down", "output.dense", width, self.intermediate_size, bias=True)
            block.layer("layer_output_norm", "output.LayerNorm", width, bias=True)
