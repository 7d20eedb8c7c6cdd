"""Checkpoints that are quantized already. FP8 is decoded with its scales; packed integers are refused."""

import re
from typing import Any

import numpy as np

from ..core.arrays import Floats
from ..core.text import some
from .config import read_config
from .model import Model
from .stored import Stored, Streamed, from_rows, lay_out, to_float32
from .tensor_types import FP8, TYPES

_MXFP4 = "MXFP4"
# Each scheme, by a tensor that only it writes. The first that is found names it.
_SCHEMES = {
    "bitsandbytes": r"weight\.(absmax|quant_map|quant_state\..*)|SCB",
    "GPTQ": r"g_idx",
    "GPTQ or AWQ": r"qweight",
    "compressed-tensors": r"weight_packed",
    "NVFP4": r"weight_scale_2",
    "HQQ": r"W_q",
    "EXL2": r"q_weight",
    "EXL3": r"trellis",
    "AQLM": r"codebooks",
    "quanto": r"weight\._data(\._data)?",
    "torchao": r"_weight_qdata",
    "MLX": r"scales",
    _MXFP4: r"\w+_proj[_.]blocks",
}
_COMMON_WORDS = ("AQLM", "MLX")  # which name a scheme, but do not show that there is one

# What multiplies the FP8 tensor "layer.weight". The "inverse" is of the factor that quantized it.
_WEIGHT_SCALES = (
    "{name}_scale",
    "{name}_scale_inv",
    "{layer}scale",
    "{layer}scale_weight",
    "{layer}qscale_weight",
)
_ACTIVATION_SCALES = re.compile(
    r"(^|[._])((input|output|activation|prob|kv|[qkv])_(scale(_ub)?|zero_point)|qscale_act|scale_input)$"
)


def _settings(model: Model) -> dict[str, Any]:
    config = read_config(model.path if model.path.is_dir() else model.path.parent)
    found = config.get("quantization_config")
    return found if isinstance(found, dict) else {}


def _is_integer_matrix(name: str, stored: Stored) -> bool:
    kind, shape, _ = stored.layout
    is_weight = name.endswith(("weight", "_proj", ".codes")) and len(shape) > 1
    return is_weight and not kind.is_float and not kind.has_kernels and kind.name not in ("bool", "c64")


def refuse_packed_weights(model: Model, *, allow_mxfp4: bool = False) -> None:
    """Raises ValueError for a checkpoint whose matrices are integers that only their scheme can decode."""
    if model.container == "gguf":
        return
    marks = re.compile(rf"(?:^|\.)(?:{'|'.join(_SCHEMES.values())})$")
    marked = list(filter(marks.search, model))
    schemes = {
        scheme: name
        for scheme, pattern in _SCHEMES.items()
        for name in marked[::-1]
        if re.search(rf"(^|\.)({pattern})$", name) and not (allow_mxfp4 and scheme == _MXFP4)
    }
    integers = [name for name, stored in model.stored.items() if _is_integer_matrix(name, stored)]
    if evidence := integers or [name for scheme, name in schemes.items() if scheme not in _COMMON_WORDS]:
        kind = model.stored[evidence[0]].layout.type.name
        scheme, named = (
            next(iter(schemes), f"a scheme of {kind} weights"),
            _settings(model).get("quant_method"),
        )
        if isinstance(named, str) and named.lower() != scheme.lower():
            scheme += f" (quant_method {named[:40]!r})"
        raise ValueError(
            f"{model.path} is already quantized with {scheme}, which pyquant cannot decode: tensor "
            f"{evidence[0]!r} is {kind}; start from the 16-bit model"
        )


def _stated_block(settings: dict[str, Any]) -> list[Any]:
    """The rows and columns that share a scale, if config.json says."""
    groups = settings.get("config_groups")
    for place in (settings, *(groups.values() if isinstance(groups, dict) else ())):
        match place:
            case {"weight_block_size": [*block]} | {"weights": {"block_structure": [*block]}}:
                return block
    return []


def _block_length(length: int, scales: int, stated: Any) -> int | None:
    """How many of an axis's `length` weights share each of its `scales`. The last block may be short."""
    least = -(-length // max(scales, 1))
    power_of_two = 1 << max(least - 1, 0).bit_length()
    for block in (stated, power_of_two, least if least * scales == length else None):
        if isinstance(block, int) and block > 0 and -(-length // block) == scales:
            return block
    return None


def _scaled(name: str, weight: Stored, scale: Stored, stated: list[Any]) -> Stored:
    shape, given = weight.layout.shape, scale.layout.shape
    grid = (1,) * len(shape) if scale.layout.size == 1 else given + (1,) * (len(shape) - len(given))
    stated = ([None] * len(shape) + stated)[-len(shape) :]
    blocks = [block for axis in zip(shape, grid, stated, strict=False) if (block := _block_length(*axis))]
    is_ambiguous = len(given) == 1 and given[0] not in (1, shape[0])
    if not len(shape) == len(grid) == len(blocks) or is_ambiguous or not scale.layout.type.is_float:
        raise ValueError(
            f"tensor {name!r} of shape {shape} has {scale.layout.type.name} scales of shape {given}, which "
            "are not floats for the tensor, each row or each block"
        )

    scales = Streamed(scale.layout._replace(shape=grid), scale.reader())

    def read_rows(first: int, count: int) -> Floats:
        index = np.unravel_index(np.arange(first, first + count), shape[:-1] or (1,))
        places = tuple(axis // block for axis, block in zip(index, blocks[:-1] or [1], strict=True))
        rows = np.ravel_multi_index(places, grid[:-1] or (1,))
        low = int(rows.min())
        factors = to_float32(scales.rows(low, int(rows.max()) + 1 - low))[rows - low]
        values, width = to_float32(weight.rows(first, count)), min(blocks[-1], shape[-1])
        whole = shape[-1] // width
        with np.errstate(over="ignore", invalid="ignore"):  # whoever quantizes them names the value
            in_blocks = values[:, : whole * width].reshape(count, whole, width)  # a view
            in_blocks *= factors[:, :whole, None]
            values[:, whole * width :] *= factors[:, -1:]
        return values

    return from_rows(lay_out(name, TYPES["f32"], shape), read_rows)


def _layer(name: str) -> str:
    return name[: name.rfind(".") + 1]


def with_scales_applied(model: Model) -> Model:
    """The model with each FP8 tensor that has scales as float32, and without the scales. It streams.

    Any other quantized checkpoint is refused, but for gpt-oss's MXFP4, which a caller may know how to read.
    """
    refuse_packed_weights(model, allow_mxfp4=True)
    weights = [
        n for n, s in model.stored.items() if s.layout.type.name in FP8 and s.layout.shape and s.layout.size
    ]
    if not weights:
        return model
    settings, stored, unscaled = _settings(model), dict(model.stored), []
    for name in weights:
        spellings = _WEIGHT_SCALES if name.endswith("weight") else _WEIGHT_SCALES[:2]
        scales = [
            s for s in (form.format(name=name, layer=_layer(name)) for form in spellings) if s in stored
        ]
        if (zeros := stored.pop(f"{name}_zero_point", None)) and zeros.float32().any():
            raise ValueError(f"tensor {name!r} is FP8 with a zero point, which pyquant cannot decode")
        if len(scales) > 1:
            raise ValueError(f"tensor {name!r} has two scales, {scales[0]!r} and {scales[1]!r}")
        if scales:
            stored[name] = _scaled(name, stored[name], stored.pop(scales[0]), _stated_block(settings))
        else:
            unscaled.append(name)

    unused = [name for name in stored if _ACTIVATION_SCALES.search(name)]
    stored = {name: tensor for name, tensor in stored.items() if not _ACTIVATION_SCALES.search(name)}
    strays = {_layer(name): name for name in stored if "scale" in name[len(_layer(name)) :].lower()}
    for name in unscaled:
        if stray := strays.get(_layer(name)) or strays.get(name + "."):
            raise ValueError(f"tensor {name!r} is FP8, and pyquant does not know how {stray!r} scales it")
        if settings.get("quant_method"):
            raise ValueError(
                f"tensor {name!r} is FP8 and config.json says that it is scaled, but it has no scale"
            )
    scaled = [name for name in weights if model.stored[name] is not stored.get(name)]
    notes = [f"FP8, with their scales applied: {some(scaled)}"] if scaled else []
    notes += [f"scales for FP8 activations, and left out: {some(unused)}"] if unused else []
    return model.with_tensors(stored, notes)
