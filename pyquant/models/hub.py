"""Fetching a checkpoint from the Hugging Face Hub, and no more of it than is needed."""

import errno
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..files.disk import PathLike
from ..files.safetensors import read_index
from . import about, tokenizers

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SUFFIXES = (".gguf", ".safetensors", ".json", ".npy", ".npz", ".bin", ".pt", ".pth", ".dat", ".txt")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def is_hub_name(source: PathLike) -> bool:
    """Only a string that cannot be meant as a path is sent to the hub."""
    return (
        isinstance(source, str)
        and bool(_NAME.fullmatch(source))
        and not os.path.lexists(source.partition("/")[0])
        and not source.lower().endswith(_SUFFIXES)
    )


def _fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """Drawn only on a terminal, and only for a download that takes a while."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": None, "delay": 0.5})  # type: ignore[no-untyped-call]

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, tqdm_class=Bar))
    except errors.GatedRepoError:
        reason = "A gated model; accept its terms on the hub, and run `hf auth login`"
        raise PermissionError(errno.EACCES, reason, name) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "No such file or folder, and no model of that name that you may read on the hub"
    except MemoryError:
        raise
    except Exception as error:  # the HTTP library's own, which differs between versions
        if isinstance(error, OSError) and error.errno:
            raise
        cause = str(error).strip().partition("\n")[0]
        reason = f"No such file or folder, and it could not be fetched from the hub ({cause})"
    raise FileNotFoundError(errno.ENOENT, reason, name)


def locate(source: PathLike, check: Callable[[Path], object] | None = None) -> Path:
    """The path itself, or the folder in the hub's cache. `check` sees it before any weights are fetched."""
    if not is_hub_name(source):
        return Path(source)
    name = os.fspath(source)
    folder = _fetch(name, ["config.json", _INDEX, *about.FILES, *tokenizers.FILES])
    weights = set(read_index(folder / _INDEX).values()) if (folder / _INDEX).exists() else {folder / _WHOLE}
    if missing := [glob.escape(path.relative_to(folder).as_posix()) for path in weights if not path.exists()]:
        if check:
            check(folder)
        _fetch(name, missing, revision=folder.name)  # the same commit as the first files
    if not any(path.exists() for path in weights):
        raise ValueError(f"{name} has no {_WHOLE} on the hub; download its weights, and name the file")
    return folder
