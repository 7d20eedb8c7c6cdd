"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

import io
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tokenize import TokenError
from typing import IO

import numpy as np

from ..core.arrays import Array
from .disk import InputFile
from .stored import Contents, InFile, Stored, lay_out
from .tensor_types import type_of_dtype

_ZIP_FAULTS = zipfile.BadZipFile, zlib.error, EOFError, RuntimeError
# A header is a Python literal, and NumPy takes it apart before it has checked what it holds.
_HEADER_FAULTS = SyntaxError, TokenError, TypeError, LookupError, AttributeError, OverflowError
_FAULTS = _ZIP_FAULTS + _HEADER_FAULTS


class _Stream(io.RawIOBase):
    """An InputFile as the file object that NumPy and zipfile want."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._at = file, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._file.size)[whence])
        return self._at

    def read(self, count: int = -1) -> bytes:
        left = max(0, self._file.size - self._at)
        data = self._file.read(min(self._at, self._file.size), left if count < 0 else min(count, left))
        self._at += data.size
        return data.tobytes()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise ValueError(f"{name} is cut short or corrupt ({error})") from None


def _member(name: str, size: int, reopen: Callable[[], IO[bytes]], file: InputFile | None = None) -> Stored:
    """One array, in `size` bytes. If they are the whole of `file`, it can be mapped."""
    with reopen() as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        start = stream.tell()
    if dtype.hasobject:
        raise ValueError(f"array {name!r} holds pickled objects, which could run code; save plain arrays")
    layout = lay_out(name, type_of_dtype(dtype), shape)
    if start + layout.nbytes > size:
        raise ValueError(
            f"it is cut short: array {name!r} ends at byte {start + layout.nbytes:,} of {size:,}"
        )
    if file and dtype == layout.type.dtype and not fortran_order:
        return InFile(name, layout, file, start)

    def fetch() -> Array:
        with _explained(f"array {name!r}"), reopen() as stream:
            array: Array = np.lib.format.read_array(stream, allow_pickle=False)
        return array.astype(dtype.newbyteorder("="), copy=False)

    return Stored(layout, fetch)


def read_npy(file: InputFile) -> Contents:
    name = file.path.stem
    with _explained("it"):
        return Contents({name: _member(name, file.size, partial(_Stream, file), file)}, {})  # type: ignore[arg-type]


def read_npz(file: InputFile) -> Contents:
    with _explained("it"):
        archive = zipfile.ZipFile(_Stream(file))
        members = {member.filename: member for member in archive.infolist()}
        if not all(name.endswith(".npy") for name in members):
            raise ValueError(
                "it is a zip file but not an .npz; a PyTorch checkpoint is a pickle, which could run code, "
                "so convert it to safetensors"
            )
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members.values()):
            raise ValueError("it is compressed in a way that NumPy never writes")
        tensors = {
            name[:-4]: _member(name[:-4], member.file_size, partial(archive.open, member))
            for name, member in members.items()
        }
    return Contents(tensors, {})
