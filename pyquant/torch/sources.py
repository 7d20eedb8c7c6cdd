"""A GGUF, or a checkpoint seen as one, as a transformers model: whole, or a few weights at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from .. import models
from ..core.registry import FORMATS
from ..core.tensor import QTensor
from ..files import Model
from ..files.disk import PathLike
from ..models.links import Link, to_parameter
from ..models.tokenizers import special_ids
from .layers import QuantizedLinear
from .saving import build_model
from .swapping import set_activations
from .tokenizing import gguf_tokenizer


def with_exact_attention(model: Any) -> Any:
    """Transformers' default attention leaves out Gemma 2's cap on the scores."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    return model


class Source:
    """`links` goes by the name of the GGUF's tensor, and `parameters` by the name in transformers."""

    def __init__(self, file: Model, config: Any, links: Mapping[str, Link]) -> None:
        self.file, self.config = file, config
        self.links = {name: link for name, link in links.items() if name in file and not link.idle}
        self.parameters: dict[str, list[Link]] = {}
        for link in self.links.values():
            self.parameters.setdefault(link.parameter, []).append(link)

    def tokenizer(self) -> Any:
        return gguf_tokenizer(self.file)

    def skeleton(self, dtype: torch.dtype = torch.float32) -> Any:
        """The model, with its parameters on the meta device. Buffers, such as RoPE's, are real."""
        import accelerate  # type: ignore[import-untyped]

        with accelerate.init_empty_weights(include_buffers=False):
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=dtype)  # type: ignore[no-untyped-call]
        return with_exact_attention(model.eval())

    def floats(self, parameter: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """As transformers lays it out. A tied output layer gives the embedding."""
        if parameter == "lm_head.weight" and parameter not in self.parameters:
            parameter = self.links["token_embd.weight"].parameter
        parts = [(link, self.file.stored[link.tensor].float32()) for link in self.parameters[parameter]]
        link, values = parts[0]
        is_as_stored = link == Link(link.tensor, parameter, link.shape) and values.flags.writeable
        return torch.from_numpy(values.reshape(link.shape) if is_as_stored else to_parameter(parts)).to(dtype)

    def fill(self, module: nn.Module, prefix: str, dtype: torch.dtype = torch.float32) -> None:
        """Gives weights to the part of a skeleton whose names begin with `prefix`, such as "model.norm."."""
        state = {name: self.floats(prefix + name, dtype) for name in module.state_dict()}
        module.load_state_dict(state, assign=True)

    def model(self, dtype: torch.dtype = torch.float32, decode: bool = False) -> Any:
        """The whole model. Unless `decode` is set, its layers hold the file's own quantized tensors."""
        quantized = _QuantizedParameters(self, decode)
        floats = {name: self.floats(name, dtype) for name in self.parameters if name not in quantized.names}
        cls: Any = transformers.AutoModelForCausalLM
        if is_encoder := self.config.model_type == "bert":  # whose GGUF has no pooler
            cls, width = transformers.BertModel, self.config.hidden_size
            floats |= {
                "pooler.dense.weight": torch.zeros(width, width),
                "pooler.dense.bias": torch.zeros(width),
            }
        model = build_model(cls, self.config, floats, quantized, dtype)
        if is_encoder:
            model.pooler = None
        for name in quantized:
            if (columns := self.parameters[name][0].columns) is not None:
                layer = model.get_submodule(name.removesuffix(".weight"))
                layer.__class__, layer.columns = ReorderedLinear, torch.from_numpy(columns)
        set_activations(model, "int8")  # as ggml quantizes them
        model.is_from_gguf = True
        return with_exact_attention(model)


class _QuantizedParameters(Mapping[str, QTensor]):
    """The parameters that can stay quantized, each read when it is looked up."""

    def __init__(self, source: Source, decode: bool) -> None:
        self._source = source
        self.names = {} if decode else dict.fromkeys(filter(self._can_stay, source.parameters))

    def _can_stay(self, parameter: str) -> bool:
        """Experts' gate and up projections are one parameter, so they must have one type."""
        links = self._source.parameters[parameter]
        types = {self._source.file.stored[link.tensor].layout.type.name for link in links}
        are_matrices = all(
            link.moves_only and len(link.shape) > 1 and link.unit_axis is None for link in links
        )
        return are_matrices and len(types) == 1 and types <= FORMATS.keys()

    def __getitem__(self, parameter: str) -> QTensor:
        """Rows move as whole blocks. Columns stay in the file's order."""
        links = self._source.parameters[parameter]
        parts: list[Any] = [self._source.file.stored[link.tensor].fetch() for link in links]
        if links[0].row_order is None:
            return parts[0]  # type: ignore[no-any-return]
        shape = links[0].whole_shape
        rows = [part.data.reshape(*part.shape[:-1], -1) for part in parts]
        whole = np.empty((*shape[:-1], rows[0].shape[-1]), np.uint8)
        for link, part in zip(links, rows, strict=True):
            whole[..., link.rows, :] = part
        return QTensor(whole, parts[0].format, shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


class ReorderedLinear(QuantizedLinear):
    """For a tensor whose columns llama.cpp reorders. They cannot leave their blocks, so the inputs move."""

    columns: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input[..., self.columns])

    def state_dict(self, *args: Any, destination: Any = None, prefix: str = "", **options: Any) -> Any:
        """Floats in transformers' order, since a saved model has no place for the file's."""
        state = {} if destination is None else destination
        state[prefix + "weight"] = self.weight.dequantize()[:, self.columns.argsort()]
        return state


def describe(file: Model) -> Source:
    """Refuses a file with any tensor or network setting that would go unused."""
    try:
        family = models.from_gguf(file)
    except models.UnknownArchitecture:
        from .other_architectures import ReadByTransformers

        return ReadByTransformers(file)
    ends = special_ids(file.metadata)
    settings: dict[str, Any] = {f"{role}_token_id": ends.get(role) for role in ("bos", "eos")}
    return Source(file, transformers.AutoConfig.for_model(**settings | family.config), family.links)


def open_source(source: PathLike | Model) -> Source:
    """A GGUF, a checkpoint's folder or a hub name."""
    return describe(source if isinstance(source, Model) else models.load(source))
