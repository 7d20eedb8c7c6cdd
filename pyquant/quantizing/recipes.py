"""Which type each tensor of a model gets. For a GGUF the outcome is llama-quantize's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..files.tensor_types import TYPES

ALWAYS_Q8_0 = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj"}

# llama-quantize refuses these without importance, as they are then nearly useless.
NEED_IMPORTANCE = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs")

# ---- Where a format's blocks do not divide a row

FALLBACKS = {
    **dict.fromkeys(("q2_0", "q2_k", "q3_k", "tq1_0", "tq2_0"), "q4_0"),
    **dict.fromkeys((*NEED_IMPORTANCE, "iq3_s", "iq4_xs"), "iq4_nl"),
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "q1_0": "q2_0",  # llama-quantize has none for these two, and stops
    "nvfp4": "mxfp4",
}


def fitting_type(type: str, columns: int) -> str:
    """`type`, or the first of its fallbacks whose blocks divide rows of `columns`. The last is f16."""
    while columns % TYPES[type].block_size:
        type = FALLBACKS.get(type, "f16")
    return type


# ---- The mixes


class TensorFacts(NamedTuple):
    """What a rule may ask about a tensor and its model."""

    rank: int  # among the tensors of its role, from 0; where a layer may have several, its layer
    seen: int  # how many tensors of its role came before it
    total: int
    is_stack: bool  # of matrices, such as experts
    architecture: str | None
    layers: int
    experts: int
    queries_per_key: int
    has_importance: bool


class When(NamedTuple):
    description: str
    holds: Callable[[TensorFacts], bool]

    def __and__(self, other: "When") -> "When":
        return When(
            f"{self.description} {other.description}", lambda facts: self.holds(facts) and other.holds(facts)
        )


def _is_70b(facts: TensorFacts) -> bool:
    if facts.architecture in ("llama", "llama-embed"):
        return facts.layers == 80 and facts.queries_per_key > 1 and facts.experts != 8
    return (facts.architecture, facts.layers) in (("qwen2", 80), ("deci", 80), ("olmo", 80), ("jais2", 68))


def _in_spread(facts: TensorFacts) -> bool:
    return (
        not facts.total // 8 <= facts.rank < 7 * facts.total // 8 or (facts.rank - facts.total // 8) % 3 == 2
    )


ALWAYS = When("in every layer", lambda facts: True)
FIRST_TWO = When("in the first two layers", lambda facts: facts.rank < 2)
FIRST_FOUR = When("in the first four layers", lambda facts: facts.rank < 4)
FIRST_8TH = When("in the first eighth of the layers", lambda facts: facts.rank < facts.total // 8)
FIRST_8TH_SEEN = When("in the first eighth", lambda facts: facts.seen < facts.total // 8)
MIDDLE = When(
    "outside the outer eighths of the layers",
    lambda facts: facts.total // 8 <= facts.rank < 7 * facts.total // 8,
)
FIRST_16TH = When("in the first sixteenth of the layers", lambda facts: facts.rank < facts.total // 16)
SPREAD = When("in the outer eighths of the layers and every third between", _in_spread)
SHARED_KEYS = When("with four or more query heads to a key", lambda facts: facts.queries_per_key >= 4)
FOUR_EXPERTS = When("with four or more experts", lambda facts: facts.experts >= 4)
STACKED = When("of experts", lambda facts: facts.is_stack)
# Its attention has stacks of matrices that are not experts.
BAILING = When("in BailingMoE 3", lambda facts: facts.architecture == "bailingmoe3")
EIGHT_EXPERTS = When("with eight experts", lambda facts: facts.experts == 8)
FALCON = When("in Falcon", lambda facts: facts.architecture == "falcon")
SEVENTY_B = When("in a 70B model", _is_70b)
IMPORTANCE = When("with an importance matrix", lambda facts: facts.has_importance)
NO_IMPORTANCE = When("with no importance matrix", lambda facts: not facts.has_importance)

Rules = list[tuple[When, str]]  # the first that holds gives the type


class Recipe(NamedTuple):
    base: str
    file_type: int  # general.file_type
    rules: dict[str, Rules]  # by role
    output: str = "q6_k"
    other_roles: Sequence[tuple[When, str]] = ()


def _recipe(base: str, file_type: int, output: str = "q6_k", **rules: Rules) -> Recipe:
    """With eight experts, keys and values are so small a share that every mix gives them 8 bits."""
    for role in ("key", "value"):
        rules[role] = [(EIGHT_EXPERTS, "q8_0"), *rules.get(role, ())]
    return Recipe(base, file_type, rules, output)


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


def _under_3_bits(base: str, file_type: int, better: str, attention_output: str) -> Recipe:
    rules = {
        "embedding": [(ALWAYS, better)],
        "value": [(SHARED_KEYS, "q4_k"), (FOUR_EXPERTS, "q4_k"), (ALWAYS, better)],
        "key": [(EIGHT_EXPERTS, "q4_k")],
        "down": [(FIRST_8TH_SEEN, better)],
        "attention_output": [(EIGHT_EXPERTS, "q5_k"), (ALWAYS, attention_output)],
    }
    return Recipe(base, file_type, rules, output="q5_k")


_SHARED_VALUES = [(SHARED_KEYS & SEVENTY_B, "q5_k"), (SHARED_KEYS, "q4_k")]
_TERNARY_EMBEDDING = [(ALWAYS, "q4_k")]
_EXPERTS_ALONE = [(STACKED, "mxfp4"), (ALWAYS, "q8_0")]
COPY = "copy"

RECIPES = {
    "q4_0": _recipe("q4_0", 2, down=[(FIRST_8TH & IMPORTANCE, "q4_1")]),
    "q4_1": _recipe("q4_1", 3),
    "q5_0": _recipe("q5_0", 8, down=[(FIRST_8TH & IMPORTANCE, "q5_1")]),
    "q5_1": _recipe("q5_1", 9),
    "q8_0": _recipe("q8_0", 7, output="q8_0"),
    "q2_k": _recipe(
        "q2_k",
        10,
        value=[(SEVENTY_B, "q5_k"), (SHARED_KEYS, "q4_k"), (ALWAYS, "q3_k")],
        down=[(ALWAYS, "q3_k")],
        attention_output=[*_attention_output("q2_k"), (ALWAYS, "q3_k")],
    ),
    "q2_k_s": _recipe("q2_k", 21, value=_SHARED_VALUES, down=[(FIRST_8TH, "q4_k")]),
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
    "iq1_s": _under_3_bits("iq1_s", 24, "q2_k", "iq2_xxs"),
    "iq1_m": _under_3_bits("iq1_m", 31, "q2_k", "iq2_xxs"),
    "iq2_xxs": _under_3_bits("iq2_xxs", 19, "q2_k", "iq2_xxs"),
    "iq2_xs": _under_3_bits("iq2_xs", 20, "q2_k", "iq2_xs"),
    "iq2_s": _under_3_bits("iq2_xs", 28, "iq3_s", "iq3_s"),
    "iq2_m": _under_3_bits("iq2_s", 29, "iq3_s", "iq3_s"),
    "iq3_xxs": _recipe(
        "iq3_xxs",
        23,
        output="q5_k",
        embedding=[(ALWAYS, "iq3_s")],
        value=[*_SHARED_VALUES, (NO_IMPORTANCE, "iq3_s")],
        key=[(ALWAYS, "iq2_s")],
        query=[(ALWAYS, "iq2_s")],
        down=[(FIRST_8TH & NO_IMPORTANCE, "q4_k"), (NO_IMPORTANCE, "q3_k")],
        attention_output=[*_attention_output("iq3_xxs"), (ALWAYS, "iq3_s")],
    ),
    "iq3_xs": _recipe(
        "iq3_s",
        22,
        value=_SHARED_VALUES,
        key=[(ALWAYS, "iq3_xxs")],
        query=[(ALWAYS, "iq3_xxs")],
        up=[(MIDDLE, "iq3_xxs")],
        gate=[(MIDDLE, "iq3_xxs")],
        attention_output=_attention_output("iq3_s"),
    ),
    "iq3_s": _recipe("iq3_s", 26, value=_SHARED_VALUES, attention_output=_attention_output("iq3_s")),
    "iq3_m": _recipe(
        "iq3_s",
        27,
        value=[(SEVENTY_B, "q5_k"), (ALWAYS, "q4_k")],
        down=[(FIRST_8TH, "q4_k"), (EIGHT_EXPERTS & SPREAD, "q4_k")],
        attention_output=[*_attention_output("iq3_s"), (ALWAYS, "q4_k")],
    ),
    "iq4_nl": _nonlinear("iq4_nl", 25),
    "iq4_xs": _nonlinear("iq4_xs", 30),
    "tq1_0": _recipe("tq1_0", 36, embedding=_TERNARY_EMBEDDING),
    "tq2_0": _recipe("tq2_0", 37, embedding=_TERNARY_EMBEDDING),
    "q1_0": _recipe("q1_0", 40),
    "q2_0": _recipe("q2_0", 41, embedding=_TERNARY_EMBEDDING),
    "mxfp4": _recipe("mxfp4", 38),
    "mxfp4_moe": Recipe(
        "mxfp4",
        38,
        dict.fromkeys(("up", "gate", "down"), _EXPERTS_ALONE),
        output="q8_0",
        other_roles=[(BAILING, "q8_0"), *_EXPERTS_ALONE],
    ),
    "nvfp4": _recipe("nvfp4", 39),
    "f16": Recipe("f16", 1, {}),
    "bf16": Recipe("bf16", 32, {}),
    "f32": Recipe("f32", 0, {}),
    COPY: Recipe(COPY, -1, {}),
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
ALIASES |= {str(r.file_type): name for name, r in RECIPES.items() if name not in (COPY, "mxfp4")}


def recipe_like(type: str) -> str:
    """The mix to name in a file of which most is `type`."""
    mixes = [name for name, recipe in RECIPES.items() if recipe.base == type]
    return next((name for name in (ALIASES.get(type), type, *mixes) if name in mixes), "f32")
