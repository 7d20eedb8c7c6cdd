"""Finding the family of a config or of a GGUF, and accounting for all that either says."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..core.text import some
from ..files import Model
from . import rope
from .families import FAMILIES, MULTIMODAL
from .family import Family, Header
from .settings import checked, same

_NO_EFFECT = ("vocab_size", "pooling_type")  # which say how to use the network, or repeat its shapes
_MAX_CONSTANT = 1 << 12


class UnknownArchitecture(ValueError):
    """No family describes the model."""


@contextmanager
def saying(what: str) -> Iterator[None]:
    """Begins any refusal with `what`."""
    try:
        yield
    except ValueError as error:
        kind = UnknownArchitecture if isinstance(error, UnknownArchitecture) else ValueError
        raise kind(f"{what}: {error}") from None


def _is_named_for(class_name: Any, model_type: str) -> bool:
    stem = model_type.removesuffix("_text").replace("_", "")
    pattern = rf"{stem}(text)?(model|lmheadmodel|for\w+)"
    return bool(re.fullmatch(pattern, str(class_name).replace("_", ""), re.IGNORECASE))


def find_family(config: Mapping[str, Any]) -> tuple[type[Family], dict[str, Any]]:
    """The family of a config.json's language model, and that model's settings."""
    outer = inner = config.get("model_type")
    classes = checked("architectures", config.get("architectures"), list)[:1]
    settings = dict(config)
    if isinstance(outer, str) and outer in MULTIMODAL:
        text = checked("text_config", config.get("text_config"), dict)
        inner = text.get("model_type", MULTIMODAL[outer])
        settings |= text
        if config.get("tie_word_embeddings") is True:
            settings["tie_word_embeddings"] = True
    for family in FAMILIES:
        # A class of another name is code that came with the model, and may compute anything.
        names = [str(outer), *(kin.model_type for kin in FAMILIES if kin.architecture == family.architecture)]
        if family.model_type == inner and all(any(_is_named_for(c, name) for name in names) for c in classes):
            return family, settings
    found = ", ".join(repr(name[:60]) for name in dict.fromkeys(map(str, (*classes, outer, inner))))
    raise UnknownArchitecture(
        f"pyquant does not know the architecture {found if outer else '(it names no model_type)'}; "
        "convert it with llama.cpp's convert_hf_to_gguf.py and quantize that GGUF, or pass --keep-names "
        "(keep_names=True) for a file that keeps the tensors' names and that llama.cpp cannot run"
    )


def from_config(config: Mapping[str, Any]) -> Family:
    """The network of a config.json. A setting that llama.cpp would not follow is refused."""
    family, settings = find_family(config)
    network = family(settings)
    network.check_carried()
    return network


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml does not store leading axes of length 1."""
    return _without_ones(shape[1:]) if shape[:1] == (1,) else shape


def check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if _without_ones(found) != _without_ones(wanted):
        raise ValueError(f"tensor {name!r} has shape {found}, and the settings call for {wanted}")


def _read_network(families: list[type[Family]], model: Model) -> Family:
    prefix = families[0].architecture + "."
    keys = {k.removeprefix(prefix): v for k, v in model.raw_metadata.items() if k.startswith(prefix)}
    has_experts = bool(keys.get("expert_count"))
    keys = {key: value for key, value in keys.items() if value or not key.startswith("expert_")}
    family = next((f for f in families if ("expert_count" in f.keys) == has_experts), families[0])
    shapes = {name: stored.layout.shape for name, stored in model.stored.items()}
    constants = {
        name: model.stored[name].float32().reshape(-1)
        for name in (rope.FACTORS, rope.LONG, rope.SHORT)
        if name in model and 0 < model.stored[name].layout.size <= _MAX_CONSTANT
    }
    fuses = any(name.endswith(".ffn_gate_up_exps.weight") for name in shapes)
    network = family(family.read(Header(keys, shapes, constants)), fuses_experts=fuses)

    # What reading left must be what the settings imply.
    implied = network.write()
    usual = {"attention.head_count_kv": implied["attention.head_count"], "attention.causal": True}
    implied = {**usual, "rope.freq_base_swa": implied.get("rope.freq_base"), **implied}
    for key, value in keys.items():
        if key not in _NO_EFFECT and not same(value, implied.get(key)):
            raise ValueError(f"its {prefix}{key} of {reprlib.repr(value)} would go unused")
    if unused := sorted(shapes.keys() - network.links.keys() - (network.constants().keys() & constants)):
        raise ValueError(f"{some(unused)} would go unused")
    if missing := [name for name, link in network.links.items() if name not in shapes and not link.idle]:
        raise ValueError(f"it lacks {some(missing)}")
    for name, link in network.links.items():
        check_shape(name, shapes.get(name, link.shape), link.shape)
    return network


def from_gguf(model: Model) -> Family:
    """The network that llama.cpp makes of a GGUF. A tensor or a key that would go unused is refused."""
    architecture = model.raw_metadata.get("general.architecture")
    with saying(f"cannot run {model.path}"):
        if not (families := [family for family in FAMILIES if family.architecture == architecture]):
            raise UnknownArchitecture(f"pyquant does not know the architecture {reprlib.repr(architecture)}")
        return _read_network(families, model)
