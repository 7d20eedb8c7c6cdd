"""A model as the mixes see it: each tensor's role and layer, and a few hyperparameters."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..files.stored import Layout

NOT_A_WEIGHT = "not named as a weight"

# ---- What a tensor is for. By its name in a GGUF, or in transformers; the first match counts.

_ROLES = {
    "output": (r"^output\.weight$", r"(^|\.)(lm_head|embed_out)\.weight$"),
    "embedding": (
        r"^(per_layer_)?token_embd\.weight$",
        r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings)\.weight$",
    ),
    "value": (r"attn_(v|qkv|kv_b)\.weight", r"\.(v_proj|qkv_proj|kv_b_proj|c_attn|query_key_value)\."),
    "key": (r"attn_k\.weight", r"\.k_proj\."),
    "query": (r"attn_q\.weight", r"\.q_proj\."),
    "attention_output": (r"attn_output\.weight", r"\.(o_proj|attn\.c_proj)\."),
    "up": (r"ffn_up", r"\.(up_proj|c_fc|w3)\b"),
    "gate": (r"ffn_gate", r"\.(gate_proj|w1)\b"),
    "down": (r"ffn_down", r"\.(down_proj|mlp\.c_proj|w2)\b"),
}

# ---- Matrices that keep their type: small, or sensitive. Each is a pattern to find in the name.

_KEPT = (
    r"_norm\.weight",
    r"ffn_gate_(inp|tid2eid)\.weight",  # routers
    r"^(position_embd|token_types)\.weight$|attn_rel_b\.weight",
    r"altup|laurel|per_layer_model_proj",  # Gemma 3n
    r"ssm_conv1d|shortconv\.conv\.weight",
    r"indexer\.[kq]_proj\.weight",
    r"time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight",  # RWKV
    r"\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)",  # vision
    r"a\.rvq\.codebook|mm\.a\.code_embd",  # audio
)
_KEPT_BY_ARCHITECTURE = {
    "glm5-next": (
        r"hc_|indexer\.(attn_q_b|attn_k|proj)|indexer_compressor_(gate|ape)",
        r"(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|k_b|v_b))\.weight",
    ),
    None: (  # transformers' names
        r"norm\.weight$|bias$|conv1d|patch_embed",
        r"(^|\.)(gate|router|wpe|embed_positions|(position|token_type)_embeddings?)\.weight$",
    ),
}


class Anatomy:
    """With no architecture in the metadata, transformers' names count as well as GGUF's."""

    def __init__(self, names: list[str], metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        architecture = metadata.get("general.architecture")
        self.architecture = architecture if isinstance(architecture, str) else None
        strict = self.architecture is not None

        numbered = re.compile(r"^blk\.(\d{1,9})" if strict else r"(?:^|\.)(\d{1,9})\.")
        layers = {name: int(found[1]) if (found := numbered.search(name)) else -1 for name in names}
        self.layers = {name: layers[name] for name in sorted(layers, key=lambda name: (layers[name], name))}

        patterns = {role: re.compile("|".join(both[: 1 if strict else 2])) for role, both in _ROLES.items()}
        self.roles = {name: next((r for r, p in patterns.items() if p.search(name)), "") for name in names}
        self.totals = Counter(self.roles.values())

        self._kept = re.compile("|".join(_KEPT + _KEPT_BY_ARCHITECTURE.get(self.architecture, ())))
        self._endings: tuple[str, ...] = ("weight",)
        if not strict:
            self._endings = ("weight", "_proj") if any(name.endswith("weight") for name in names) else ("",)

        heads = self._number("attention.head_count", 0)
        key_heads = self._number("attention.head_count_kv", heads)
        self.queries_per_key = heads // key_heads if key_heads else 0
        self.experts = self._number("expert_count", 0)
        self.layer_count = self._number("block_count", max(layers.values(), default=0) + 1)
        # llama.cpp counts each pass through a looped stack, and the layer that picks an adapter.
        if self.architecture == "nanbeige":
            self.layer_count *= self._number("num_loops", 1)
        if self.architecture == "graniteswitch":
            self.layer_count += 1

    def _number(self, key: str, default: int) -> int:
        """A hyperparameter; the first layer's, where layers differ."""
        value = self._metadata.get(f"{self.architecture}.{key}")
        value = value[0] if isinstance(value, list) and value else value
        return int(value) if isinstance(value, int | np.integer) and value >= 0 else default

    def why_kept(self, name: str, layout: Layout) -> str | None:
        if not layout.type.is_float and not layout.type.has_kernels:
            return f"pyquant {'only copies' if layout.type.numpy_name else 'has no kernels for'} this type"
        if layout.size == 0 or layout.shape[-1:] in ((), (layout.size,)):
            return "not a matrix"
        if not name.endswith(self._endings):
            return NOT_A_WEIGHT
        return "small or sensitive" if self._kept.search(name) else None
