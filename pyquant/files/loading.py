"""pyquant.load: telling what a path holds, and gathering a model's files."""

import errno
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from . import gguf, safetensors
from .disk import InputFile, PathLike
from .metadata import Strings
from .stored import Contents, InFile, Stored

# Touching a mapped page after its file was cut short kills the process, so only large files take that risk.
MAP_FROM_BYTES = 1 << 26

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)", re.DOTALL)


class Model(Mapping[str, Any]):
    """A model's tensors by name: a QTensor, an ndarray or an OpaqueTensor each, read when looked up."""

    def __init__(
        self, path: Path, files: Mapping[InputFile, Contents], container: str, mmap: bool | None
    ) -> None:
        self.path, self.files, self.container, self._mmap = path, list(files), container, mmap
        self.stored: dict[str, Stored] = {}  # each has a .layout, which costs no reading
        self.raw_metadata: dict[str, Any] = {}  # with arrays of strings still encoded
        for file, contents in files.items():
            for name in contents.tensors.keys() & self.stored.keys():
                raise ValueError(f"tensor {name!r} is in {file.path} and in another file too; name one file")
            self.stored.update(contents.tensors)
            for key, value in contents.metadata.items():
                self.raw_metadata.setdefault(key, value)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """Plain numbers, strings and lists, which `pyquant.save` writes with the types that they had."""
        return {k: v.decode() if isinstance(v, Strings) else v for k, v in self.raw_metadata.items()}

    def __getitem__(self, name: str) -> Any:
        stored = self.stored[name]
        if isinstance(stored, InFile) and (
            stored.file.size >= MAP_FROM_BYTES if self._mmap is None else self._mmap
        ):
            return stored.mapped()
        return stored.fetch()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(load, mmap=self._mmap), (self.path.absolute(),)

    def __repr__(self) -> str:
        return f"<{self.container} model of {len(self)} tensors in {str(self.path)!r}>"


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


def _open(path: Path) -> tuple[str, dict[InputFile, Contents]]:
    file = InputFile(path)
    try:
        container, contents = _read_any(file)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return container, {file: contents}


def _open_shards(paths: Iterable[Path], container: str) -> dict[InputFile, Contents]:
    files = {}
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, "A shard of the model is missing", str(path))
        found, opened = _open(path)
        if found != container:
            raise ValueError(f"{path} is not a {container} file, as the rest of the model is")
        files.update(opened)
    return files


def _siblings(path: Path) -> list[Path]:
    """All the shards that a name such as model-00002-of-00003.gguf implies."""
    if not (match := _SHARD.fullmatch(path.name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [path]
    stem, _, count, suffix = match.groups()
    return [path.with_name(f"{stem}-{index + 1:05}-of-{count}{suffix}") for index in range(int(count))]


def _open_file(path: Path) -> tuple[str, dict[InputFile, Contents]]:
    container, files = _open(path)
    (first,) = files.values()
    count = first.metadata.get("split.count") if container == "gguf" else None
    if not isinstance(count, int) or count < 2:
        return container, files
    paths = _siblings(path)
    if len(paths) != count:
        raise ValueError(f"{path} is one of {count} shards; name them as in model-00001-of-{count:05}.gguf")
    files = _open_shards(paths, container)
    total = sum(len(contents.tensors) for contents in files.values())
    for index, (file, contents) in enumerate(files.items()):
        expected = dict(zip(gguf.SPLIT_KEYS, (index, count, total), strict=True))
        for key, value in expected.items():
            if contents.metadata.pop(key, value) != value:
                raise ValueError(f"{file.path} does not fit the other shards: its {key} should be {value}")
    return container, files


def _open_index(path: Path) -> tuple[str, dict[InputFile, Contents]]:
    homes = safetensors.read_index(path)
    files = _open_shards(sorted(set(homes.values())), "safetensors")
    held = {file.path: contents.tensors for file, contents in files.items()}
    for name, home in homes.items():
        if name not in held[home]:
            raise ValueError(f"{path} lists tensor {name!r}, which is not in {home.name}")
    return "safetensors", files


def _open_folder(folder: Path) -> tuple[str, dict[InputFile, Contents]]:
    def find(pattern: str) -> list[Path]:
        return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))

    # In the order that transformers looks, and then the rest.
    for pattern in ("model.safetensors", "*.safetensors.index.json", "*.safetensors", "*.gguf", "*.npz"):
        firsts = sorted({_siblings(path)[0] for path in find(pattern)})
        if len(firsts) > 1:
            raise ValueError(
                f"{folder} holds several models; name one of {', '.join(p.name for p in firsts)}"
            )
        if firsts and pattern == "*.safetensors":
            return "safetensors", _open_shards(_siblings(firsts[0]), "safetensors")
        if firsts:
            return _open_path(find(pattern)[0])
    if arrays := find("*.npy"):
        return "numpy", _open_shards(arrays, "numpy")
    pickles = find("*.bin") + find("*.pt") + find("*.pth")
    advice = f"; {pickles[0].name} is a pickle, which could run code, so convert it" if pickles else ""
    raise ValueError(f"{folder} holds no safetensors, GGUF, .npz or .npy file{advice}")


def _open_path(path: Path) -> tuple[str, dict[InputFile, Contents]]:
    if path.is_dir():
        return _open_folder(path)
    return _open_index(path) if path.suffix == ".json" else _open_file(path)


def load(path: PathLike, *, mmap: bool | None = None) -> Model:
    """Opens a GGUF (whole, or any of its shards), safetensors (a file, an index or a folder), .npy or .npz.

    Tensors are read-only views of files of 64 MiB or more, and copies otherwise; `mmap` forces either.
    """
    container, files = _open_path(Path(path))
    return Model(Path(path), files, container, mmap)
