"""Opening what a user names as a model: a hub name, a folder or a file."""

import os
import re
from functools import partial
from pathlib import Path

from .. import files
from ..files import Model
from ..files.disk import PathLike
from .checkpoint import check_without_weights, convert
from .hub import is_hub_name, locate

# The files that a config.json beside them describes.
_WEIGHTS = re.compile(r"model([-.].*)?\.safetensors|model\.safetensors\.index.*\.json", re.DOTALL)


def _folder_with_config(model: Model) -> Path | None:
    folder = model.path if model.path.is_dir() else model.path.parent
    is_described = model.container == "safetensors" and (
        folder == model.path or _WEIGHTS.fullmatch(model.path.name)
    )
    return folder if is_described and os.path.lexists(folder / "config.json") else None


def _converted(model: Model, source: PathLike, tokenizer: bool) -> Model:
    if (folder := _folder_with_config(model)) is None:
        return model
    return convert(model, folder, os.fspath(source if is_hub_name(source) else folder), tokenizer=tokenizer)


def load(source: PathLike, *, keep_names: bool = False, tokenizer: bool = True) -> Model:
    """As `pyquant.load`, but a checkpoint with a config.json comes as the GGUF that llama.cpp would run.

    Without `tokenizer`, its metadata lacks the tokenizer, whose files need not exist.
    """
    if keep_names:
        return files.load(locate(source))
    return _converted(
        files.load(
            locate(source, partial(check_without_weights, name=os.fspath(source), tokenizer=tokenizer))
        ),
        source,
        tokenizer,
    )


def load_pair(first: PathLike, second: PathLike) -> tuple[Model, Model]:
    """Two models to compare. Beside a GGUF with llama.cpp's names, a checkpoint is converted."""
    a, b = (load(source, keep_names=True) for source in (first, second))
    if a.keys() & b.keys():
        return a, b
    if b.container == "gguf" and "general.architecture" in b.raw_metadata:
        return _converted(a, first, tokenizer=True), b
    if a.container == "gguf" and "general.architecture" in a.raw_metadata:
        return a, _converted(b, second, tokenizer=True)
    return a, b
