"""What every family's description has, and the checks that follow from it in both directions."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, get_origin, get_type_hints

from ..core.arrays import Floats
from .links import Link, Scope
from .settings import checked, for_transformers, refuse, same

MAX_LAYERS, MAX_EXPERTS = 512, 1024  # llama.cpp's limits
MAX_TOKENS = 1 << 21  # ours, as a vocabulary is padded to its stated size in memory

SIZE_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}

# llama.cpp has one GELU, the tanh form, which is within 0.001 of the others.
_SYNONYMS = {"swish": "silu"} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu")


class Header(NamedTuple):
    """What a GGUF says of its network."""

    keys: dict[str, Any]  # without the architecture's name. Reading a key removes it
    shapes: Mapping[str, tuple[int, ...]]
    constants: Mapping[str, Floats]

    def take(self, key: str, hint: Any, default: Any = None) -> Any:
        return checked(key, self.keys.pop(key, default), hint)

    def rows(self, tensor: str) -> int:
        if tensor not in self.shapes:
            raise ValueError(f"it lacks the tensor {tensor}")
        return math.prod(self.shapes[tensor][:-1])


class Family:
    """One network: a subclass describes the family, and an instance holds a model's settings.

    Each annotated attribute is a setting of transformers' config, with transformers' default or none.
    Every setting must come back unchanged from the metadata, or the model is refused.
    """

    architecture: ClassVar[str]  # llama.cpp's name
    model_type: ClassVar[str]  # transformers' name
    keys: ClassVar[dict[str, str]]  # metadata key: the setting that it holds as it is
    fixed: ClassVar[dict[str, Any]] = {}  # settings that llama.cpp has only one value of, the default
    aliases: ClassVar[dict[str, str]] = {}  # other names of settings
    renames: ClassVar[dict[str, str]] = {}  # patterns in checkpoints' names: what transformers makes of them
    ignored: ClassVar[str] = r"\.rotary_emb\.inv_freq$"  # tensors that follow from the settings
    left_out: ClassVar[str] = r"(?!)"  # heads that llama.cpp does not run
    always_tied: ClassVar[bool] = False
    suppresses_tokens: ClassVar[bool] = False  # as generation_config.json lists them

    vocab_size: int
    tie_word_embeddings: bool = False

    def __init__(self, config: Mapping[str, Any], fuses_experts: bool | None = None) -> None:
        self.fuses_experts = fuses_experts  # whether a GGUF holds gates and up projections as one tensor
        spelt_otherwise = {name: config[alias] for alias, name in self.aliases.items() if config.get(alias)}
        self.given = {**config, **spelt_otherwise}
        self.notes: list[str] = []
        hints = get_type_hints(type(self), include_extras=True)
        self._hints = {name: hint for name, hint in hints.items() if ClassVar not in (hint, get_origin(hint))}
        for name, hint in self._hints.items():
            if name not in self.given and not hasattr(self, name):
                raise ValueError(f"{name} is missing")
            setattr(self, name, checked(name, self.given.get(name, getattr(self, name, None)), hint))
        for name, value in self.fixed.items():
            given = self.given.get(name)
            if (
                given is not None
                and (_SYNONYMS.get(given, given) if isinstance(given, str) else given) != value
            ):
                refuse(name, given, value)
        for key, limit in (("block_count", MAX_LAYERS), ("expert_count", MAX_EXPERTS)):
            if key in self.keys and (count := getattr(self, self.keys[key])) > limit:
                raise ValueError(f"{self.keys[key]} is {count:,}, past llama.cpp's limit of {limit:,}")
        if self.vocab_size > MAX_TOKENS:
            raise ValueError(f"vocab_size is {self.vocab_size:,}, past the limit of {MAX_TOKENS:,}")
        self.complete()

    # ---- What a family defines

    def complete(self) -> None:
        """Fills in the settings that follow from others."""

    def describe(self, model: Scope) -> None:
        """Links every tensor to its parameter."""
        raise NotImplementedError

    def write(self) -> dict[str, Any]:
        """The metadata, without the architecture's name. None stands for no key."""
        return {key: getattr(self, name) or None for key, name in self.keys.items()}

    def constants(self) -> dict[str, Floats]:
        """Tensors that follow from the settings."""
        return {}

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        """The settings under which transformers does what llama.cpp does with such a file."""
        settings = {name: header.keys.pop(key) for key, name in cls.keys.items() if key in header.keys}
        for key in ("block_count", "context_length", "embedding_length", "attention.head_count"):
            settings[cls.keys[key]] = checked(key, settings.get(cls.keys[key]), int)
        if settings[cls.keys["block_count"]] > MAX_LAYERS:
            raise ValueError(f"block_count is past llama.cpp's limit of {MAX_LAYERS}")
        tied = cls.always_tied or "output.weight" not in header.shapes
        return settings | {"vocab_size": header.rows("token_embd.weight"), "tie_word_embeddings": tied}

    @classmethod
    def settings_from_names(cls, parameters: Collection[str]) -> dict[str, Any]:
        """The settings in which a checkpoint's tensors overrule its config."""
        return {}

    # ---- What follows

    @property
    def config(self) -> dict[str, Any]:
        """For transformers' `AutoConfig.for_model(**config)`."""
        settings = {name: for_transformers(getattr(self, name), hint) for name, hint in self._hints.items()}
        # The default pad token may lie outside the vocabulary, and matters only in training.
        return {"model_type": self.model_type, "pad_token_id": None, **settings}

    @property
    def metadata(self) -> dict[str, Any]:
        keys = {key: value for key, value in self.write().items() if value is not None}
        prefixed = {
            k if k.startswith("tokenizer.") else f"{self.architecture}.{k}": v for k, v in keys.items()
        }
        return {"general.architecture": self.architecture, **prefixed}

    @cached_property
    def links(self) -> dict[str, Link]:
        """By the GGUF tensor's name."""
        self.describe(model := Scope([]))
        return {link.tensor: link for link in model.links}

    @property
    def embedding(self) -> str:
        """The name of the token embedding's parameter."""
        return self.links["token_embd.weight"].parameter

    @cached_property
    def parameters(self) -> dict[str, list[Link]]:
        """By the parameter's name, for the parameters of transformers' model."""
        parameters: dict[str, list[Link]] = {}
        for link in self.links.values():
            if not link.idle:
                parameters.setdefault(link.parameter, []).append(link)
        return parameters

    def check_carried(self) -> None:
        """Refuses a setting that llama.cpp would not get back from the file."""
        keys = {key: value for key, value in self.write().items() if value is not None}
        shapes = {name: link.shape for name, link in self.links.items()}
        back = type(self)(self.read(Header(keys, shapes, self.constants())))
        for name in self._hints:
            # RoPE comes back in another form, so rope.py refuses what it cannot carry.
            if name != "rope_parameters" and not same(getattr(self, name), getattr(back, name)):
                refuse(name, self.config[name], back.config[name])
