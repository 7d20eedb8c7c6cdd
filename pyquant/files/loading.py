"""pyquant.load: telling what a path holds, and gathering a model's files."""

import errno
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..core.text import some
from . import gguf, safetensors
from .config import read_config
from .disk import InputFile, PathLike
from .model import Model as Model
from .stored import Contents, Stored

_SHARD = re.compile(r"(.*[-_.])(\d{1,6})-of-(\d{1,6})(\..*)", re.DOTALL)
_KEPT_OPEN = 32  # a model in more files than this opens one for each read, to spare descriptors
_INDEX = re.compile(r".*\.safetensors\.index(\.\w+)?\.json", re.DOTALL)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_TENSOR_FILES = (".safetensors", ".gguf", ".npy", ".npz", ".h5", ".msgpack", ".onnx", ".raw", *_PICKLES)


class _Opened(NamedTuple):
    container: str
    files: dict[InputFile, Contents]


def refuse_lfs_pointer(file: InputFile) -> None:
    if file.first_bytes().startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _read_any(file: InputFile) -> tuple[str, Contents]:
    start = file.first_bytes()
    if start.startswith(gguf.MAGIC):
        return "gguf", gguf.read(file)
    if start.startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6")):
        from . import npy  # zipfile is slow to import

        return "numpy", npy.read_npz(file) if start.startswith(b"PK") else npy.read_npy(file)
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors", safetensors.read(file)
    refuse_lfs_pointer(file)
    if start.startswith((b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")):
        raise ValueError("it is a pickle, which could run code; convert it to safetensors")
    if len(start) < 9:
        raise ValueError("it is cut short" if start else "it is empty")
    raise ValueError(f"it is not GGUF, safetensors, .npy or .npz; it begins {start[:16]!r}")


def _open(path: Path, keep_open: bool = True) -> _Opened:
    file = InputFile(path, keep_open)
    try:
        container, contents = _read_any(file)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return _Opened(container, {file: contents})


def _open_all(paths: Sequence[Path], container: str) -> _Opened:
    files = {}
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, "A shard of the model is missing", str(path))
        opened = _open(path, len(paths) <= _KEPT_OPEN)
        if opened.container != container:
            raise ValueError(f"{path} is not a {container} file, as the rest of the model is")
        files.update(opened.files)
    return _Opened(container, files)


def _siblings(path: Path) -> list[Path]:
    """All the shards that a name such as model-00002-of-00003.gguf implies."""
    if not (match := _SHARD.fullmatch(path.name)) or not int(match[2]) <= int(match[3]) < 1 << 16:
        return [path]
    stem, own, count, suffix = match.groups()
    width = len(own) if own.startswith("0") or count.startswith("0") else 1
    paths = [path.with_name(f"{stem}{index:0{width}}-of-{count}{suffix}") for index in range(int(count) + 1)]
    if not paths[0].exists():
        return paths[1:] or [path]
    return paths if paths[-1].exists() else paths[:-1]  # from 0: some name the last number, some the count


def _open_gguf_shards(path: Path, count: int) -> _Opened:
    paths = _siblings(path)
    if len(paths) != count:
        raise ValueError(f"{path} is one of {count} shards; name them as in model-00001-of-{count:05}.gguf")
    opened = _open_all(paths, "gguf")
    total = sum(len(contents.tensors) for contents in opened.files.values())
    for index, (file, contents) in enumerate(opened.files.items()):
        for key, value in zip(gguf.SPLIT_KEYS, (index, count, total), strict=True):
            if contents.metadata.pop(key, value) != value:
                raise ValueError(f"{file.path} does not fit the other shards: its {key} should be {value}")
    return opened


def _open_index(path: Path) -> _Opened:
    homes = safetensors.read_index(path)
    opened = _open_all(sorted(set(homes.values())), "safetensors")
    held = {file.path: contents.tensors for file, contents in opened.files.items()}
    for name, home in homes.items():
        if name not in held[home]:
            raise ValueError(f"{path} lists tensor {name!r}, which is not in {home.name}")
    return opened


def _index_that_lists(shard: Path) -> Path | None:
    for index in sorted(shard.parent.glob("*.safetensors.index*.json")):
        with suppress(ValueError):  # a damaged one may be another model's
            if shard in safetensors.read_index(index).values():
                return index
    return None


def _open_file(path: Path) -> _Opened:
    """The file, or the whole model of which it is a shard."""
    if path.name == "config.json":
        raise ValueError(f"{path} holds no tensors; name its folder")
    if path.suffix == ".json":
        return _open_index(path)
    opened = _open(path)
    if opened.container == "safetensors":
        if index := _index_that_lists(path):
            return _open_index(index)
        return opened if (paths := _siblings(path)) == [path] else _open_all(paths, "safetensors")
    count = next(iter(opened.files.values())).metadata.get("split.count")
    return _open_gguf_shards(path, count) if isinstance(count, int) and count > 1 else opened


def _open_arrays(paths: list[Path]) -> _Opened:
    """Where names alone would not tell an .npz's arrays from another file's, they begin with its own."""
    opened = _open_all(paths, "numpy")
    uses = Counter(name for contents in opened.files.values() for name in contents.tensors)
    archives = [file for file in opened.files if file.path.suffix.lower() == ".npz"]
    for file in archives if len(archives) > 1 or max(uses.values(), default=1) > 1 else ():
        tensors = opened.files[file].tensors
        opened.files[file] = Contents({f"{file.path.stem}.{name}": tensors[name] for name in tensors}, {})
    return opened


def _open_folder(folder: Path) -> _Opened:
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_dir())

    def ending(*suffixes: str) -> list[Path]:
        return [path for path in paths if path.suffix.lower() in suffixes]

    # In the order that transformers looks, and then the rest.
    names = (
        read_config(folder).get("transformers_weights"),
        "model.safetensors",
        "model.safetensors.index.json",
    )
    usual = [[path for path in paths if path.name == name] for name in names]
    indexes = [path for path in paths if _INDEX.fullmatch(path.name)]
    for found in filter(None, (*usual, indexes, ending(".safetensors"), ending(".gguf"))):
        shards = set(_siblings(found[0]))
        if others := [path for path in found if path not in shards]:
            listed = ", ".join(path.name for path in (found[0], *others))
            raise ValueError(f"{folder} holds several models; name one of {listed}")
        return _open_file(found[0])
    if arrays := ending(".npy", ".npz"):
        return _open_arrays(arrays)
    pickles = ending(*_PICKLES)
    advice = f"; {pickles[0].name} is a pickle, which could run code, so convert it" if pickles else ""
    raise ValueError(f"{folder} holds no safetensors, GGUF, .npz or .npy file{advice}")


def _unread(folder: Path, files: Sequence[InputFile]) -> list[Path]:
    """The files of tensors in `folder` and below it that are not among `files`."""
    found: set[Path] = set()
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found.update(Path(parent, n) for n in names if n.lower().endswith(_TENSOR_FILES) and n[0] != ".")
    return sorted(found - {file.path for file in files})


def load(path: PathLike, *, mmap: bool = False) -> Model:
    """Opens a GGUF or safetensors model (a file, any shard, an index or a folder), or NumPy files.

    Each look-up reads a tensor into memory of its own. With `mmap`, it is a read-only view of the file.
    """
    path = Path(path)
    if path.parts[:1] in (("http:",), ("https:",), ("hf:",)) and not path.exists():
        raise ValueError("URLs are not fetched; give a path or, to a command, a hub name such as owner/name")
    container, files = _open_folder(path) if path.is_dir() else _open_file(path)
    stored: dict[str, Stored] = {}
    for file, contents in files.items():
        for name in filter(stored.__contains__, contents.tensors):
            raise ValueError(f"tensor {name!r} is in {file.path} and in another file too; name one file")
        stored.update(contents.tensors)
    metadata = next(iter(files.values())).metadata if files else {}
    for contents in files.values():
        metadata.update({key: value for key, value in contents.metadata.items() if key not in metadata})

    model = Model(path, stored, metadata, files=list(files), container=container)
    model.mmap, model.reopen = mmap, partial(load, path.absolute(), mmap=mmap)
    if path.is_dir() and (unread := _unread(path, model.files)):
        model.unread = unread
        names = [str(file.relative_to(path)) for file in unread]
        model.notes.append(f"in the folder, but not part of the model that was read: {some(names, 'file')}")
    return model
