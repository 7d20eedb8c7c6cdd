"""The decoder that most families vary: RMS norms, attention with RoPE, and a gated MLP or experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ..core.arrays import Floats
from . import rope
from .family import SIZE_KEYS, Family, Header
from .links import Order, Scope, Values, sliced
from .settings import IntOrNull, checked, refuse

MAX_HEAD_DIM = 1 << 12
SLIDING, FULL = "sliding_attention", "full_attention"
_LEAST_WINDOW = 2047  # Phi-3's, the shortest of the published models that llama.cpp runs without theirs


class Decoder(Family):
    keys: ClassVar = {
        **SIZE_KEYS,
        "attention.head_count_kv": "num_key_value_heads",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    }
    fixed: ClassVar[dict[str, Any]] = {"hidden_act": "silu", "is_causal": True}
    norms: ClassVar[dict[str, str]] = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    norm_values: ClassVar[Values | None] = None
    has_head_norms: ClassVar[bool] = False
    names_head_dim: ClassVar[bool] = True  # False where llama.cpp's converter writes it only if it is given
    rope_theta: ClassVar[float] = 10000.0
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    has_partial_rope: ClassVar[bool] = False

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    max_position_embeddings: int
    num_key_value_heads: IntOrNull = 0
    head_dim: IntOrNull = 0
    rms_norm_eps: float = 1e-6
    rope_parameters: dict[str, Any] = {}  # noqa: RUF012 - replaced, never changed

    # ---- Settings

    def complete(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.check_heads(self.num_key_value_heads, self.head_dim)
        self.rope_parameters = self.parse_rope()
        if "expert_count" in self.keys:
            count, used = (getattr(self, self.keys[key]) for key in ("expert_count", "expert_used_count"))
            if not min(count, 1) <= used <= count:
                raise ValueError(f"{self.keys['expert_used_count']} must be from 1 to the {count} experts")

    def check_heads(self, key_heads: int, head_dim: int) -> None:
        if self.num_attention_heads % key_heads:
            raise ValueError(
                f"{key_heads} key heads do not divide {self.num_attention_heads} attention heads"
            )
        if head_dim % 2 or not 0 < head_dim <= MAX_HEAD_DIM:
            raise ValueError(f"head_dim must be even, and from 2 to {MAX_HEAD_DIM}, not {head_dim}")

    def given_rope(self) -> dict[str, Any]:
        """The older name comes first, as in transformers."""
        return checked("rope_scaling", self.given.get("rope_scaling"), dict) or self.rope_parameters

    def parse_rope(self, given: Mapping[str, Any] | None = None, **defaults: Any) -> dict[str, Any]:
        defaults = {"rope_theta": self.rope_theta, rope.ORIGINAL: self.max_position_embeddings, **defaults}
        defaults |= {n: self.given[n] for n in ("rope_theta", "partial_rotary_factor") if self.given.get(n)}
        given = dict(self.given_rope() if given is None else given)
        if self.given.get(rope.ORIGINAL):
            given[rope.ORIGINAL] = self.given[rope.ORIGINAL]
        parsed = rope.parse(given, self.rope_types, **defaults)
        share = parsed.get("partial_rotary_factor", 1.0)
        if share > 1 or (share < 1 and not self.has_partial_rope):
            refuse("partial_rotary_factor", share, 1.0)
        if not parsed.get("truncate", True):
            refuse("RoPE's truncate", False, True)
        return parsed

    @property
    def full_rope(self) -> dict[str, Any]:
        """The parameters of the layers that attend to everything."""
        parameters: dict[str, Any] = self.rope_parameters.get(FULL, self.rope_parameters)
        return parameters

    @property
    def rope_dimensions(self) -> int:
        return int(self.head_dim * self.full_rope.get("partial_rotary_factor", 1))

    def pattern_of(self, given: list[Any], period: int, usual: str = SLIDING) -> list[str]:
        """Checked layer types. By default, the last of each `period` layers has full attention."""
        count = self.num_hidden_layers
        if given and (len(given) != count or any(kind not in (usual, FULL) for kind in given)):
            raise ValueError(f"layer_types must give {usual} or {FULL} for each of the {count} layers")
        return list(given) or [usual if (index + 1) % period else FULL for index in range(count)]

    def forgo_window(self, window: int) -> None:
        """For architectures in which llama.cpp always attends to the whole context."""
        if 0 < window < self.max_position_embeddings:
            if window < _LEAST_WINDOW:
                refuse("sliding_window", window)
            self.notes.append(
                f"llama.cpp has no sliding window for {self.architecture}, so it follows this model only "
                f"within a context of {window:,} tokens"
            )

    # ---- Metadata

    def write(self) -> dict[str, Any]:
        keys = super().write() | rope.to_keys(self.full_rope, self.max_position_embeddings)
        if self.names_head_dim or self.given.get("head_dim"):
            keys |= {"attention.key_length": self.head_dim, "attention.value_length": self.head_dim}
        return keys

    def constants(self) -> dict[str, Floats]:
        return rope.to_tensors(self.full_rope, self.rope_dimensions)

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        settings = {"num_key_value_heads": 0} | super().read(header)
        usual = settings["hidden_size"] // settings["num_attention_heads"]
        head_dim = header.take("attention.key_length", int, usual)
        factors = header.constants if "longrope" in cls.rope_types else {}
        parameters = rope.from_keys(header.keys, factors, settings["max_position_embeddings"])
        dimensions = header.take("rope.dimension_count", int, head_dim)
        if dimensions != head_dim or cls.has_partial_rope:
            # Half a dimension over, so that rounding down gives the count back.
            exact = int(head_dim * (dimensions / head_dim)) == dimensions
            parameters["partial_rotary_factor"] = (dimensions + 0.5 * (not exact)) / head_dim
        if header.keys.get("attention.value_length", usual) != head_dim:
            refuse("attention.value_length", header.keys.get("attention.value_length"), head_dim)
        header.keys.pop("attention.value_length", None)
        return settings | {"head_dim": head_dim, "rope_parameters": parameters}

    # ---- Tensors

    def describe(self, model: Scope) -> None:
        model.layer("token_embd", "model.embed_tokens", self.vocab_size, self.hidden_size)
        for index in range(self.num_hidden_layers):
            self.block(model.within(f"blk.{index}.", f"model.layers.{index}."), index)
        self.norm(model, "output_norm", "model.norm")
        if not self.tie_word_embeddings:
            model.layer("output", "lm_head", self.vocab_size, self.hidden_size)

    def norm(self, scope: Scope, tensor: str, module: str, size: int = 0) -> None:
        scope.layer(tensor, module, size or self.hidden_size, values=self.norm_values)

    def block(self, block: Scope, index: int) -> None:
        for tensor, module in self.norms.items():
            self.norm(block, tensor, module)
        self.attention(block, index)
        self.mlp(block, index)

    def head_order(self, heads: int) -> Order | None:
        """Of the rows of queries and keys."""
        return None

    def attention(self, block: Scope, index: int) -> None:
        self.projections(block)

    def projections(self, block: Scope, bias: bool = False, output_bias: bool = False) -> None:
        at, width, size = block.within("attn_", "self_attn."), self.hidden_size, self.head_dim
        heads, key_heads = self.num_attention_heads, self.num_key_value_heads
        at.layer("q", "q_proj", self.query_rows, width, bias=bias, row_order=self.head_order(heads))
        at.layer("k", "k_proj", key_heads * size, width, bias=bias, row_order=self.head_order(key_heads))
        at.layer("v", "v_proj", key_heads * size, width, bias=bias)
        at.layer("output", "o_proj", width, heads * size, bias=output_bias)
        if self.has_head_norms:
            self.norm(at, "q_norm", "q_norm", size)
            self.norm(at, "k_norm", "k_norm", size)

    @property
    def query_rows(self) -> int:
        return self.num_attention_heads * self.head_dim

    def mlp(self, block: Scope, index: int) -> None:
        self.gated_mlp(block.within("", "mlp."), self.intermediate_size)

    def gated_mlp(self, at: Scope, size: int, suffix: str = "", bias: bool = False) -> None:
        at.layer(f"ffn_gate{suffix}", "gate_proj", size, self.hidden_size, bias=bias)
        at.layer(f"ffn_up{suffix}", "up_proj", size, self.hidden_size, bias=bias)
        at.layer(f"ffn_down{suffix}", "down_proj", self.hidden_size, size, bias=bias)

    def experts(self, at: Scope, count: int, size: int, router: str = "gate", fused: bool = False) -> None:
        """transformers holds each expert's gate above its up projection, in one parameter for all."""
        width, halves = self.hidden_size, {"gate": slice(size), "up": slice(size, None)}
        at.layer("ffn_gate_inp", router, count, width)
        at = at.within("ffn_", "experts.")
        if fused if self.fuses_experts is None else self.fuses_experts:
            modules = ("gate_proj", "up_proj")
            at.link("gate_up_exps.weight", "gate_up_proj", count, 2 * size, width, per_expert=modules)
        else:
            for name, half in halves.items():
                how = {"row_order": sliced(2 * size, half), "per_expert": (f"{name}_proj",)}
                at.link(f"{name}_exps.weight", "gate_up_proj", count, size, width, **how)
        at.link("down_exps.weight", "down_proj", count, width, size, per_expert=("down_proj",))


class Windowed(Decoder):
    """A decoder in which some layers attend only to a sliding window."""

    keys: ClassVar = {**Decoder.keys, "attention.sliding_window": "sliding_window"}
    period: ClassVar[int] = 2  # llama.cpp's default, and transformers'

    sliding_window: int = 4096
    layer_types: list[str] = []  # noqa: RUF012 - replaced, never changed

    def complete(self) -> None:
        super().complete()
        self.layer_types = self.pattern_of(self.layer_types, self.period)

    @property
    def sliding(self) -> list[bool]:
        return [kind == SLIDING for kind in self.layer_types]

    def write(self) -> dict[str, Any]:
        is_usual = self.layer_types == self.pattern_of([], self.period)
        return super().write() | {"attention.sliding_window_pattern": None if is_usual else self.sliding}

    @classmethod
    def read(cls, header: Header) -> dict[str, Any]:
        settings, key = super().read(header), "attention.sliding_window_pattern"
        if not isinstance(pattern := header.keys.pop(key, cls.period), list):
            period = checked(key, pattern, IntOrNull)  # 0 makes every layer slide
            pattern = [not period or (index + 1) % period for index in range(settings["num_hidden_layers"])]
        return settings | {"layer_types": [SLIDING if slides else FULL for slides in pattern]}
