"""Which type each tensor of a model gets. For a GGUF the outcome is llama-quantize's."""

from collections.abc import Callable
from typing import NamedTuple

# ---- What a tensor is for. By its name in a GGUF, or in transformers; the first match counts.

ROLES = {
    "output": (r"^output\.weight$", r"(^|\.)(lm_head|embed_out)\.weight$"),
    "embedding": (
        r"^(per_layer_)?token_embd\.weight$",
        r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings)\.weight$",
    ),
    "value": (r"attn_(v|qkv|kv_b)\.weight", r"\.(v_proj|qkv_proj|kv_b_proj|c_attn|query_key_value)\."),
    "key": (r"attn_k\.weight", r"\.k_proj\."),
    "query": (r"attn_q\.weight", r"\.q_proj\."),
    "attention_output": (r"attn_output\.weight", r"\.(o_proj|attn\.c_proj)\."),
    "down": (r"ffn_down", r"\.(down_proj|mlp\.c_proj|w2)\b"),
}

# ---- Matrices that keep their type: small, or sensitive. Each is a pattern to find in the name.

KEPT = (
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
KEPT_BY_ARCHITECTURE = {
    "glm5-next": (
        r"hc_|indexer\.(attn_q_b|attn_k|proj)|indexer_compressor_(gate|ape)",
        r"(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|k_b|v_b))\.weight",
    ),
    None: (  # transformers' names
        r"norm\.weight$|bias$|conv1d|patch_embed",
        r"(^|\.)(gate|router|wpe|embed_positions|(position|token_type)_embeddings?)\.weight$",
    ),
}
ALWAYS_Q8_0 = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj"}

# ---- Where a format's blocks do not divide a row. After these comes f16.

FALLBACKS = {
    "q2_0": "q4_0",
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}

# ---- The mixes


class Place(NamedTuple):
    """What a rule may ask about a tensor and its model."""

    rank: int  # among the tensors of its role, from 0
    total: int
    architecture: str | None
    layers: int
    experts: int
    queries_per_key: int
    has_importance: bool


class When(NamedTuple):
    description: str
    holds: Callable[[Place], bool]

    def __and__(self, other: "When") -> "When":
        return When(f"{self.description} {other.description}", lambda p: self.holds(p) and other.holds(p))


def _is_70b(p: Place) -> bool:
    if p.architecture in ("llama", "llama-embed"):
        return p.layers == 80 and p.queries_per_key > 1 and p.experts != 8
    return (p.architecture, p.layers) in (("qwen2", 80), ("deci", 80), ("olmo", 80), ("jais2", 68))


def _in_spread(p: Place) -> bool:
    return not p.total // 8 <= p.rank < 7 * p.total // 8 or (p.rank - p.total // 8) % 3 == 2


ALWAYS = When("in every layer", lambda p: True)
FIRST_TWO = When("in the first two layers", lambda p: p.rank < 2)
FIRST_FOUR = When("in the first four layers", lambda p: p.rank < 4)
FIRST_8TH = When("in the first eighth of the layers", lambda p: p.rank < p.total // 8)
FIRST_16TH = When("in the first sixteenth of the layers", lambda p: p.rank < p.total // 16)
SPREAD = When("in the outer eighths of the layers and every third between", _in_spread)
SHARED_KEYS = When("with four or more query heads to a key", lambda p: p.queries_per_key >= 4)
EIGHT_EXPERTS = When("with eight experts", lambda p: p.experts == 8)
FALCON = When("in Falcon", lambda p: p.architecture == "falcon")
SEVENTY_B = When("in a 70B model", _is_70b)
IMPORTANCE = When("with an importance matrix", lambda p: p.has_importance)
NO_IMPORTANCE = When("with no importance matrix", lambda p: not p.has_importance)

Rules = list[tuple[When, str]]  # the first that holds gives the type


class Recipe(NamedTuple):
    base: str
    file_type: int  # general.file_type
    rules: dict[str, Rules]  # by role


def _recipe(base: str, file_type: int, **rules: Rules) -> Recipe:
    """With eight experts, keys and values are so small a share that every mix gives them 8 bits."""
    for role in ("key", "value"):
        rules[role] = [(EIGHT_EXPERTS, "q8_0"), *rules.get(role, ())]
    return Recipe(base, file_type, rules)


def _attention_output(base: str) -> Rules:
    return [(FALCON, base), (EIGHT_EXPERTS, "q5_k")]


def _nonlinear(base: str, file_type: int) -> Recipe:
    return _recipe(
        base,
        file_type,
        value=[(SHARED_KEYS, "q5_k")],
        down=[(FIRST_8TH & NO_IMPORTANCE, "q5_k")],
        attention_output=_attention_output(base),
    )


RECIPES = {
    "q4_0": _recipe("q4_0", 2, down=[(FIRST_8TH & IMPORTANCE, "q4_1")]),
    "q4_1": _recipe("q4_1", 3),
    "q5_0": _recipe("q5_0", 8, down=[(FIRST_8TH & IMPORTANCE, "q5_1")]),
    "q5_1": _recipe("q5_1", 9),
    "q8_0": _recipe("q8_0", 7),
    "q2_k": _recipe(
        "q2_k",
        10,
        value=[(SEVENTY_B, "q5_k"), (SHARED_KEYS, "q4_k"), (ALWAYS, "q3_k")],
        down=[(ALWAYS, "q3_k")],
        attention_output=[*_attention_output("q2_k"), (ALWAYS, "q3_k")],
    ),
    "q3_k_s": _recipe("q3_k", 11, value=[(SEVENTY_B, "q5_k")], attention_output=_attention_output("q3_k")),
    "q3_k_m": _recipe(
        "q3_k",
        12,
        value=[(SEVENTY_B, "q5_k"), (FIRST_TWO, "q5_k"), (ALWAYS, "q4_k")],
        down=[(FIRST_16TH, "q5_k"), (FALCON & SPREAD, "q4_k"), (FALCON, "q3_k"), (ALWAYS, "q4_k")],
        attention_output=[*_attention_output("q3_k"), (ALWAYS, "q4_k")],
    ),
    "q3_k_l": _recipe(
        "q3_k",
        13,
        value=[(ALWAYS, "q5_k")],
        down=[(FALCON, "q4_k"), (ALWAYS, "q5_k")],
        attention_output=[(FALCON, "q4_k"), (EIGHT_EXPERTS, "q3_k"), (ALWAYS, "q5_k")],
    ),
    "q4_k_s": _recipe(
        "q4_k",
        14,
        value=[(FIRST_FOUR, "q5_k"), (SEVENTY_B, "q5_k")],
        down=[(FALCON, "q4_k"), (FIRST_8TH, "q5_k")],
        attention_output=_attention_output("q4_k"),
    ),
    "q4_k_m": _recipe(
        "q4_k",
        15,
        value=[(SPREAD, "q6_k"), (SEVENTY_B, "q5_k")],
        down=[(FALCON & FIRST_16TH, "q6_k"), (FALCON & SPREAD, "q5_k"), (SPREAD, "q6_k")],
        attention_output=_attention_output("q4_k"),
    ),
    "q5_k_s": _recipe("q5_k", 16),
    "q5_k_m": _recipe("q5_k", 17, value=[(SPREAD, "q6_k")], down=[(SPREAD, "q6_k")]),
    "q6_k": _recipe("q6_k", 18),
    "iq4_nl": _nonlinear("iq4_nl", 25),
    "iq4_xs": _nonlinear("iq4_xs", 30),
    "mxfp4": _recipe("mxfp4", 38),
    "q2_0": _recipe("q2_0", 41, embedding=[(ALWAYS, "q4_k")]),
    "f16": Recipe("f16", 1, {}),
    "bf16": Recipe("bf16", 32, {}),
    "f32": Recipe("f32", 0, {}),
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
