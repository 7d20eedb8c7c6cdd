"""Opening a model and its tokenizer from a hub name, a folder or a GGUF."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from .. import models
from ..files import Model, load
from ..files.disk import PathLike
from .saving import load_checkpoint
from .sources import describe, with_exact_attention
from .tokenizing import checkpoint_tokenizer, gguf_tokenizer


def open_gguf(source: PathLike | Model) -> Model | None:
    """None for a folder or a hub name."""
    if isinstance(source, Model):
        return source
    path = Path(source)
    if not path.exists() and (path.suffix == ".gguf" or os.fspath(source).startswith((".", os.sep))):
        raise FileNotFoundError(errno.ENOENT, "No such model", os.fspath(source))
    if not path.is_file():
        return None
    file = load(path)
    if file.container != "gguf" or "general.architecture" not in file.raw_metadata:
        raise ValueError(f"{source} does not describe a network; give the model's folder or its GGUF")
    return file


@contextmanager
def _loading(source: PathLike | Model) -> Iterator[None]:
    try:
        with redirect_stderr(io.StringIO()):  # transformers' progress bars, drawn on a terminal or not
            yield
    except (OSError, MemoryError):
        raise
    except Exception as error:  # transformers raises any kind for a model that it does not know
        name = source.path if isinstance(source, Model) else source
        message = str(error) if str(name) in str(error) else f"cannot load {name}: {error}"
        raise ValueError(message) from error


def load_model(source: PathLike | Model, dtype: torch.dtype | None = None, *, decode: bool = False) -> Any:
    """A transformers model, in float32 by default. Code that comes with a model is never run.

    A GGUF's quantized tensors stay quantized, unless `decode` is set. A folder gives the saved class.
    """
    opened = source if (file := open_gguf(source)) is None else file
    with _loading(source):
        if isinstance(opened, Model):
            return describe(opened).model(dtype or torch.float32, decode)
        return with_exact_attention(load_checkpoint(opened, dtype))


def load_language_model(source: PathLike | Model) -> Any:
    """As `load_model`, but of a multimodal, FP8 or MXFP4 checkpoint it takes what a GGUF would hold."""
    if not isinstance(source, Model) and open_gguf(source) is None:
        with _loading(source):
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.get_text_config() is not config or hasattr(config, "quantization_config"):
            with suppress(ValueError):  # transformers may still run what pyquant cannot convert
                return load_model(models.load(source, tokenizer=False))
    return load_model(source)


def load_tokenizer(source: PathLike | Model) -> Any:
    """A transformers tokenizer. For a GGUF it gives llama.cpp's tokens, and no other file is read."""
    opened = source if (file := open_gguf(source)) is None else file
    if isinstance(opened, Model):
        return gguf_tokenizer(opened)
    with _loading(source):
        return checkpoint_tokenizer(os.fspath(opened))
