"""RoPE, between transformers' `rope_parameters` and a GGUF's `rope.*` keys and tensors of factors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.arrays import Floats
from .settings import FloatOrNull, checked, refuse, same

FACTORS, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
ORIGINAL = "original_max_position_embeddings"
_ORIGINAL_KEY, _ATTENTION_KEY = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_YARN_FIXED = {"beta_fast": 32.0, "beta_slow": 1.0}  # llama.cpp has keys for these, and never reads them

_COMMON = {"rope_theta": float, "partial_rotary_factor": float}
_REQUIRED: dict[str, dict[str, Any]] = {
    "default": {},
    "proportional": {},
    "linear": {"factor": float},
    "yarn": {"factor": float, ORIGINAL: int},
    "llama3": {"factor": float, ORIGINAL: int, "low_freq_factor": float, "high_freq_factor": float},
    "longrope": {ORIGINAL: int, "short_factor": list, "long_factor": list},
}
_OPTIONAL: dict[str, dict[str, Any]] = {
    "yarn": {"attention_factor": float, "beta_fast": float, "beta_slow": float, "truncate": bool},
    "longrope": {"attention_factor": float, "factor": float},
}
_NO_EFFECT = {"type", "rope_type", ORIGINAL, "finetuned", "mrope_interleaved", "mrope_section"}


def parse(given: Mapping[str, Any], kinds: tuple[str, ...], **defaults: Any) -> dict[str, Any]:
    """Checked parameters. Any that llama.cpp would not follow is refused."""
    given = {name: value for pairs in (defaults, given) for name, value in pairs.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in kinds:
        refuse("rope_type", kind)
    optional = {name: hint for name, hint in _OPTIONAL.get(kind, {}).items() if name in given}
    hints = {"rope_theta": float, **_REQUIRED[kind], **optional}
    hints |= {name: hint for name, hint in _COMMON.items() if name in given}
    rope = {name: checked(f"RoPE's {name}", given.get(name), hint) for name, hint in hints.items()}
    for name in sorted(given.keys() - hints.keys() - _NO_EFFECT):
        if (name, given[name]) != ("factor", 1):
            refuse(f"RoPE's {name}", given[name])
    for name, value in _YARN_FIXED.items():
        if rope.get(name, value) != value:
            refuse(f"RoPE's {name}", rope[name], value)
    for name in rope.keys() & {"short_factor", "long_factor"}:
        rope[name] = [checked(f"each of RoPE's {name}", factor, float) for factor in rope[name]]
    if kind == "llama3" and rope["high_freq_factor"] <= rope["low_freq_factor"]:
        raise ValueError("RoPE's high_freq_factor must be above its low_freq_factor")
    return {"rope_type": kind, **rope}


def _yarn_attention(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def _llama3_factors(rope: Mapping[str, Any], dimensions: int) -> Floats:
    """Each step rounds to float32 where llama.cpp's converter does, so that the bits agree."""
    single = np.float32
    factor, low, high = rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"]
    exponents = np.arange(0, dimensions, 2, dtype=single) / single(dimensions)
    with np.errstate(all="ignore"):  # on the branches that are not taken
        frequencies = 1 / (rope["rope_theta"] ** exponents.astype(np.float64)).astype(single)
        wavelengths = 1 / frequencies * single(2 * math.pi)
        blend = (1 / wavelengths * single(rope[ORIGINAL]) - single(low)) / single(high - low)
        between = 1 / ((1 - blend) / single(factor) + blend)
        short, long = wavelengths < rope[ORIGINAL] / high, wavelengths > rope[ORIGINAL] / low
    return np.select([short, long], [single(1), single(factor)], between).astype(single)


def to_keys(rope: Mapping[str, Any], context: int) -> dict[str, Any]:
    kind, keys = rope["rope_type"], {"rope.freq_base": rope["rope_theta"]}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind == "yarn":
        keys[_ORIGINAL_KEY] = rope[ORIGINAL]
        keys |= {f"rope.scaling.yarn_{name}": rope[name] for name in _YARN_FIXED if name in rope}
        if attention := rope.get("attention_factor"):
            keys["rope.scaling.yarn_attn_factor"] = attention
            # llama.cpp ignores that key, and multiplies YaRN's usual factor by this one.
            if not same(ratio := attention / _yarn_attention(rope["factor"]), 1.0):
                keys[_ATTENTION_KEY] = ratio
    if kind == "longrope":
        stretch = max(rope.get("factor", context / rope[ORIGINAL]), 1)
        usual = math.sqrt(1 + math.log(stretch) / math.log(max(rope[ORIGINAL], 2)))
        keys["rope.scaling.type"] = kind
        keys |= {_ORIGINAL_KEY: rope[ORIGINAL], _ATTENTION_KEY: rope.get("attention_factor", usual)}
    return keys


def to_tensors(rope: Mapping[str, Any], dimensions: int) -> dict[str, Floats]:
    """Factors that divide each frequency."""
    if rope["rope_type"] == "llama3":
        return {FACTORS: _llama3_factors(rope, dimensions)}
    if rope["rope_type"] == "proportional":  # the rest turn so slowly that they stand still
        turning = int(rope.get("partial_rotary_factor", 1) * dimensions / 2)
        return {FACTORS: np.where(np.arange(dimensions // 2) < turning, 1, 1e30).astype(np.float32)}
    if rope["rope_type"] != "longrope":
        return {}
    if not len(rope["long_factor"]) == len(rope["short_factor"]) == dimensions // 2:
        raise ValueError(f"RoPE's long_factor and short_factor must each have {dimensions // 2} numbers")
    return {
        LONG: np.array(rope["long_factor"], np.float32),
        SHORT: np.array(rope["short_factor"], np.float32),
    }


def from_keys(keys: dict[str, Any], factors: Mapping[str, Floats], context: int) -> dict[str, Any]:
    """Parameters under which transformers does as llama.cpp does. Takes the keys that it reads."""
    rope = {"rope_theta": keys.pop("rope.freq_base", 10000.0)}
    kind = keys.pop("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        refuse("rope.scaling.type", kind)
    factor = keys.pop("rope.scaling.factor", keys.pop("rope.scale_linear", 0))
    factor = 1.0 if kind == "none" else checked("rope.scaling.factor", factor, FloatOrNull) or 1.0
    original = keys.pop(_ORIGINAL_KEY, context) or context
    attention = checked(_ATTENTION_KEY, keys.pop(_ATTENTION_KEY, 1.0), float)
    keys.pop("rope.scaling.finetuned", None)  # only printed
    if kind == "yarn":
        keys.pop("rope.scaling.yarn_attn_factor", None)
        rope |= {name: keys.pop(f"rope.scaling.yarn_{name}", value) for name, value in _YARN_FIXED.items()}
        attention *= _yarn_attention(factor)
        return rope | {"rope_type": kind, "factor": factor, ORIGINAL: original, "attention_factor": attention}
    long, short = (factors.get(FACTORS, factors.get(name)) for name in (LONG, SHORT))
    if long is not None and short is not None:  # LongRoPE with equal lists is any factor for each frequency
        rope |= {"long_factor": (long * factor).tolist(), "short_factor": (short * factor).tolist()}
        rope["factor"] = max(context / checked(_ORIGINAL_KEY, original, int), 1.0)
        return rope | {"rope_type": "longrope", ORIGINAL: original, "attention_factor": attention}
    if attention != 1:
        refuse(_ATTENTION_KEY, attention)
    return rope | ({"rope_type": "linear", "factor": factor} if factor != 1 else {"rope_type": "default"})
