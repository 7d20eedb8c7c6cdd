"""Text as chunks of tokens: cut from a file as llama.cpp cuts it, or written by the model itself."""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..files.disk import PathLike
from ..files.writing import Progress

CONTEXT = 512
_LONGEST_TOKEN = 32  # characters, on average over a chunk
_CACHE_BYTES = 1 << 29  # for the keys and values of the samples being written


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """No dropout and no gradients, for a while."""
    training = [module for model in models for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def read_text(path: PathLike) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None


def longest_context(model: Any) -> int:
    return int(getattr(model.config, "max_position_embeddings", None) or 1 << 31)


def _first_token(tokenizer: Any) -> int | None:
    """The token that this tokenizer begins every text with, if it has one."""
    first = tokenizer("a").input_ids[0]
    return int(first) if first == tokenizer.bos_token_id else None


def _tokenize(text: str, tokenizer: Any) -> list[int]:
    """On another thread: a book takes seconds, in one call that would not answer Ctrl-C."""
    tokens: Future[list[int]] = Future()

    def work() -> None:
        try:
            tokens.set_result(tokenizer(text, split_special_tokens=True, verbose=False).input_ids)
        except BaseException as error:
            tokens.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return tokens.result()


def cut_chunks(model: Any, text: Any, tokenizer: Any, context: int | None, chunks: int | None) -> Tensor:
    """The first `chunks` whole runs of `context` tokens, from a string or from token ids."""
    context = min(CONTEXT, longest_context(model)) if context is None else context
    if not 4 <= context <= longest_context(model):
        raise ValueError(f"context must be from 4 to the model's {longest_context(model)}, not {context}")
    if chunks is not None and chunks < 1:
        raise ValueError(f"chunks must be 1 or more, not {chunks}")
    if isinstance(text, str):
        if tokenizer is None:
            raise TypeError("text that is a string needs tokenizer=; pyquant.torch.load_tokenizer gives one")
        text = _tokenize(text.removesuffix("\n")[: chunks and chunks * context * _LONGEST_TOKEN], tokenizer)
    tokens = torch.as_tensor(text).flatten()
    count = min(len(tokens) // context, chunks or len(tokens))
    if not count:
        raise ValueError(f"the text has {len(tokens)} tokens, and one chunk needs {context}")
    vocabulary = model.get_input_embeddings().num_embeddings
    if tokens.is_floating_point() or tokens.min() < 0 or tokens.max() >= vocabulary:
        raise ValueError(f"token ids must be whole numbers from 0 to the model's {vocabulary - 1}")
    rows = tokens[: count * context].view(count, context).to(torch.int64, copy=True)
    if tokenizer is not None and (first := _first_token(tokenizer)) is not None:
        rows[:, 0] = first
    return rows


def sample_chunks(model: Any, tokenizer: Any, count: int, length: int, progress: Progress) -> Tensor:
    """Text that the model writes itself. Each chunk starts from a random token, for variety."""
    config, random = model.config, torch.Generator().manual_seed(0)
    rows = torch.randint(min(len(tokenizer), config.vocab_size), (count, 1), generator=random)
    if (first := _first_token(tokenizer)) is not None:
        rows = torch.cat([torch.full_like(rows, first), rows], dim=1)
    shared = config.num_attention_heads // (
        getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    )
    token_bytes = 2 * config.num_hidden_layers * config.hidden_size // shared * model.dtype.itemsize
    batches = rows.tensor_split(min(count, -(-count * length * token_bytes // _CACHE_BYTES)))
    steps = itertools.count(1)

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        """Makes a random token the likeliest: several times as fast as generate's own sampling."""
        progress(next(steps), len(batches) * (length - rows.shape[1]))
        totals = scores.softmax(-1).cumsum_(-1)
        drawn = torch.searchsorted(totals, torch.rand(len(scores), 1, generator=random) * totals[:, -1:])
        return scores.scatter_(1, drawn.clamp(max=scores.shape[1] - 1), torch.inf)

    options = {"max_length": length, "do_sample": False, "eos_token_id": None, "logits_processor": [draw]}
    with evaluating(model):
        return torch.cat([model.generate(b, attention_mask=torch.ones_like(b), **options) for b in batches])
