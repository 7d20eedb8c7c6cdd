"""Text as chunks of tokens, cut from a string or a file as llama.cpp cuts it."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..files.disk import PathLike

CONTEXT = 512
_PIECE = 1 << 15  # characters: a tokenizer takes 200 bytes for each, and does not answer Ctrl-C meanwhile
_OVERLAP = 256  # characters before a cut that are tokenized again with what follows it
_LAST_WORD_END = re.compile(r".*\w(?=\W)", re.DOTALL)

Encoder = Callable[[str], list[int]]


def _read_pieces(path: PathLike) -> Iterator[str]:
    """Without a byte order mark, and with LF for every kind of line end."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            while piece := file.read(_PIECE):
                if "\0" in piece:  # UTF-16 without a mark would pass for UTF-8
                    raise UnicodeError
                yield piece
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def check_text(path: PathLike) -> None:
    """Refuses a wrong file before a model is loaded. A pipe can only be read once, so it is left alone."""
    if Path(path).is_file() or Path(path).is_dir() or not Path(path).exists():
        next(_read_pieces(path), None)


def first_token(tokenizer: Any) -> int | None:
    """The token that this tokenizer begins every text with, if it has one."""
    return tokenizer.bos_token_id if tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id] else None


def _tokenize(pieces: Iterable[str], encode: Encoder) -> Iterator[list[int]]:
    """The tokens of the whole text, but for its last line end, a run at a time.

    A cut after a word is taken only if the tokens of the text before it do not change with the text after.
    """
    held, given = "", 0  # the first `given` tokens of `held` have been yielded
    wait = 0
    for piece in pieces:
        held += piece
        if len(held) < wait:
            continue
        wait = 2 * len(held)  # so that text with no place to cut takes linear time
        word_end = _LAST_WORD_END.match(held, 2 * _OVERLAP, len(held) - _OVERLAP)
        if word_end:
            cut = word_end.end()
            before = encode(held[cut - _OVERLAP : cut])
            if encode(held[cut - _OVERLAP :])[: len(before)] == before:
                yield encode(held[:cut])[given:]
                held, given, wait = held[cut - _OVERLAP :], len(before), 0
    yield encode(held.removesuffix("\n"))[given:]


def _tokens_of(text: str | Path, tokenizer: Any, wanted: int | None) -> Tensor:
    """At least `wanted` tokens, if the text has them."""
    if tokenizer is None:
        raise TypeError("text that is a string needs tokenizer=; pyquant.torch.load_tokenizer gives one")
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    first = first_token(tokenizer)
    if isinstance(text, str):
        pieces: Iterable[str] = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    else:
        pieces = _read_pieces(text)
    tokens = array("q", [] if first is None else [first])
    for run in _tokenize(pieces, lambda part: tokenizer(part, **options).input_ids):
        tokens.extend(run)
        if wanted and len(tokens) >= wanted:
            break
    return torch.from_numpy(np.frombuffer(tokens, np.int64))


def longest_context(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 31)


def cut_chunks(model: Any, text: Any, tokenizer: Any, context: int | None, chunks: int | None) -> Tensor:
    """The first `chunks` whole runs of `context` tokens, from a string, a file's `Path` or token ids."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch module, not {type(model).__name__}; load_model opens one")
    context = min(CONTEXT, longest_context(model)) if context is None else context
    if not 4 <= context <= longest_context(model):
        raise ValueError(f"context must be from 4 to the model's {longest_context(model)}, not {context}")
    if chunks is not None and chunks < 1:
        raise ValueError(f"chunks must be 1 or more, not {chunks}")
    if isinstance(text, str | Path):
        tokens = _tokens_of(text, tokenizer, chunks and chunks * context)
    else:
        tokens = torch.as_tensor(text).flatten().clone()
    count = min(len(tokens) // context, chunks or len(tokens))
    if not count:
        raise ValueError(f"the text has {len(tokens)} tokens, and one chunk needs {context}")
    vocabulary = cast(Any, model).get_input_embeddings().num_embeddings
    if tokens.is_floating_point() or tokens.min() < 0 or tokens.max() >= vocabulary:
        raise ValueError(f"token ids must be whole numbers from 0 to the model's {vocabulary - 1}")
    rows = tokens[: count * context].view(count, context).long()
    if tokenizer is not None and (first := first_token(tokenizer)) is not None:
        rows[:, 0] = first
    return rows
