"""A transformers model that holds no matrices, and can be run one block at a time.

Its linear layers and experts hand their products to `Network.multiply`, which each pass sets to suit itself.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...files.stored import Stored
from ..experts import is_experts, run_experts
from ..matrices import Linear, ends_of
from ..sources import Source
from .matrices import Matrix, flat, look_up

# The product of one matrix with rows of inputs, and with the expert that each row goes to.
Multiply = Callable[[Matrix, Tensor, Tensor | None], Tensor]


class Block(NamedTuple):
    module: nn.Module
    matrices: list[Matrix]

    @contextmanager
    def loaded(self, dtype: torch.dtype) -> Iterator[None]:
        """Weights are read on first use, and dropped at the end."""
        for matrix in self.matrices:
            matrix.dtype = dtype
        try:
            yield
        finally:
            for matrix in self.matrices:
                matrix.release()


class _Stop(Exception):
    """Ends a forward pass that has shown what was wanted."""


class Call(NamedTuple):
    """A block, with the masks and positions of one batch."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, hidden: Tensor) -> Tensor:
        output = self.module(hidden, *self.args, **self.kwargs)
        return output if isinstance(output, Tensor) else output[0]

    @property
    def carries_state(self) -> bool:
        """Whether an earlier block has left something for this one, as Gemma 4's do with keys and values."""
        return any(isinstance(value, Mapping) and value for value in (*self.args, *self.kwargs.values()))


def _hide_weight(module: Any) -> None:
    """Some models, such as Mamba, multiply by a layer's weight themselves. That must fail, not give noise."""
    shape = module.weight.shape
    del module.weight
    module.weight = SimpleNamespace(shape=shape, dtype=torch.float32, device=torch.device("cpu"))


class Network:
    def __init__(self, source: Source) -> None:
        self.source, self.model = source, source.skeleton().requires_grad_(False)
        self.multiply: Multiply = Matrix.multiply
        self._replaced: Mapping[str, Stored] = {}  # embeddings to look rows up in, in place of the source's
        self.matrices: dict[str, Matrix] = {}
        if not self._setting("attention.head_count"):
            raise self._refusal("it is not a transformer")
        self.blocks = [self._take_block(name, module) for name, module in self._find_blocks()]
        self._take_ends()
        self._fill_the_rest()
        self._gives_tuples = False
        try:
            self._try_out()
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
            raise self._refusal(f"it cannot be run a block at a time ({error})") from error

    def _setting(self, key: str) -> int:
        """From the GGUF: the largest value where blocks differ, or 0 if it has none."""
        metadata = self.source.file.raw_metadata
        return int(np.max(metadata.get(f"{metadata['general.architecture']}.{key}", 0)))

    @property
    def head_size(self) -> int:
        """Of an attention head."""
        usual = self._setting("embedding_length") // self._setting("attention.head_count")
        return self._setting("attention.key_length") or usual

    @property
    def key_heads(self) -> int:
        return self._setting("attention.head_count_kv") or self._setting("attention.head_count")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"cannot calibrate a {type(self.model).__name__}: {reason}; give just a --type")

    def _find_blocks(self) -> list[tuple[str, nn.Module]]:
        for name, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.model.config.num_hidden_layers:
                return [(f"{name}.{index}", block) for index, block in enumerate(module)]
        raise self._refusal("it has no list of blocks")

    def _take(self, parameter: str) -> list[Matrix]:
        """The tensors that make up a parameter, if they hold its values unchanged."""
        links = self.source.parameters.get(parameter, [])
        if not all(link.moves_only and len(link.shape) > 1 and link.unit_axis is None for link in links):
            return []
        taken = [Matrix(link, self.source.file.stored[link.tensor]) for link in links]
        self.matrices |= {matrix.name: matrix for matrix in taken}
        return taken

    def _take_block(self, prefix: str, block: nn.Module) -> Block:
        before = len(self.matrices)
        for name, module in block.named_modules(prefix=prefix):
            if isinstance(module, Linear) and (parts := self._take(f"{name}.weight")):
                module.forward = partial(self._run_linear, module, parts)  # type: ignore[method-assign]
                parts[0].module = module if len(parts) == 1 else None
                _hide_weight(module)
            elif is_experts(module):
                names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
                projections = {each: self._take(f"{name}.{each}") for each in names}
                if not all(projections.values()):
                    raise self._refusal("pyquant does not know where its experts are in a GGUF")
                multiply = partial(self._run_projection, projections)
                module.forward = partial(run_experts, module, multiply=multiply)
        return Block(block, list(self.matrices.values())[before:])

    def _take_ends(self) -> None:
        """The token embedding, the output layer, and any other table that tokens are looked up in."""
        names = {module: f"{name}.weight" for name, module in self.model.named_modules()}
        embedding, head = ends_of(self.model)
        self.tables: dict[nn.Module, Matrix] = {}
        for module, name in names.items():
            is_table = isinstance(module, nn.Embedding) and module.num_embeddings == embedding.num_embeddings
            if is_table and (parts := self._take(name)):
                self.tables[module], module.padding_idx = parts[0], None
                module.register_forward_pre_hook(self._look_up)
        if embedding not in self.tables or head is None:
            raise self._refusal("it is not a language model with an embedding and an output layer")
        self.embedding = self.tables[embedding]
        (self.head,) = self._take(names[head]) or [self.embedding]
        head.forward = partial(self._run_linear, head, [self.head])
        self._unread = {names[head], *(matrix.parameter for matrix in self.matrices.values())}

    def _fill_the_rest(self) -> None:
        """Norms, biases and routers stay in memory."""
        names = self.model.state_dict().keys() - self._unread
        self.model.load_state_dict({n: self.source.floats(n) for n in names}, strict=False, assign=True)

    def _try_out(self) -> None:
        """Runs the first block, to learn what blocks return, and to refuse a model before any real work."""
        tokens = torch.zeros(1, 2, dtype=torch.long)

        def note(_: nn.Module, inputs: Any, output: Any) -> None:
            self._gives_tuples = not isinstance(output, Tensor)
            raise _Stop

        with torch.no_grad(), self.blocks[0].loaded(torch.float32):
            with self.blocks[0].module.register_forward_hook(note), suppress(_Stop):
                self.model(tokens, use_cache=False)
            hidden, calls = self.enter(tokens)
            calls[0](hidden)

    def _look_up(self, module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        """Gives the table a row for each token, and has it look those up."""
        matrix, tokens = self.tables[module], inputs[0]
        rows = look_up(self._replaced.get(matrix.name, matrix.stored), tokens.flatten().numpy())
        module.weight = nn.Parameter(rows, requires_grad=torch.is_grad_enabled())
        return (torch.arange(tokens.numel()).view(tokens.shape),)

    def _product(self, parts: list[Matrix], x: Tensor, ids: Tensor | None = None) -> Tensor:
        if len(parts) == 1:
            return self.multiply(parts[0], x, ids)
        y = torch.empty(x.shape[:-1].numel(), sum(part.shape[1] for part in parts))
        for part in parts:
            y[:, part.outputs] = self.multiply(part, x, ids)
        return y

    def _run_linear(self, module: Any, parts: list[Matrix], x: Tensor) -> Tensor:
        y = self._product(parts, x)
        return (y if module.bias is None else y + module.bias).view(*x.shape[:-1], -1)

    def _run_projection(
        self, projections: Mapping[str, list[Matrix]], module: Any, name: str, x: Tensor, ids: Tensor
    ) -> Tensor:
        rows = x.repeat_interleave(ids.shape[1], dim=0) if x.ndim == 2 else flat(x)
        y = self._product(projections[name], rows, ids.flatten()).view(*ids.shape, -1)
        return y + getattr(module, f"{name}_bias")[ids] if module.has_bias else y

    @contextmanager
    def multiplying(self, multiply: Multiply) -> Iterator[None]:
        before, self.multiply = self.multiply, multiply
        try:
            yield
        finally:
            self.multiply = before

    @contextmanager
    def looking_up(self, tensors: Mapping[str, Stored]) -> Iterator[None]:
        self._replaced = tensors
        try:
            yield
        finally:
            self._replaced = {}

    @contextmanager
    def _skipping_blocks(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        def forward(module: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            output = stand_in(hidden_states, Call(module, args, kwargs))
            return (output, None) if self._gives_tuples else output

        for block in self.blocks:
            block.module.forward = partial(forward, block.module)
        try:
            yield
        finally:
            for block in self.blocks:
                del block.module.forward

    def enter(self, tokens: Tensor) -> tuple[Tensor, list[Call]]:
        """The first block's input, and a call for each block. No block is run."""
        inputs: list[Tensor] = []
        calls: list[Call] = []

        def record(hidden: Tensor, call: Call) -> Tensor:
            inputs.append(hidden)
            calls.append(call)
            if len(calls) == len(self.blocks):
                raise _Stop
            return hidden

        with self._skipping_blocks(record), suppress(_Stop):
            self.model(tokens, use_cache=False)
        if any(hidden is not inputs[0] and not hidden.equal(inputs[0]) for hidden in inputs):
            raise self._refusal("it changes the hidden states between its blocks")
        return inputs[0], calls

    def leave(self, hidden: Tensor, multiply: Multiply) -> Tensor:
        """The logits for rows of the last block's output. `multiply` runs the output layer."""
        with self._skipping_blocks(lambda *_: hidden[:, None]), self.multiplying(multiply):
            tokens = torch.zeros(len(hidden), 1, dtype=torch.long)
            return flat(self.model(tokens, use_cache=False).logits)
