"""Reading a file that may change under us, and writing one that appears whole or not at all."""

import errno
import io
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..core.arrays import UINT8, Bytes, empty

PathLike = str | os.PathLike[str]

_BETWEEN_SIGNALS = 1 << 26  # bytes that one call may wait on the disk for, deaf to Ctrl-C
_MAX_KEPT_OPEN = 128  # in the process: half of what macOS allows by default
_kept_open: "weakref.WeakSet[InputFile]" = weakref.WeakSet()


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class InputFile:
    """A file that any thread may read. Once its contents have changed, reading is an error.

    One that is kept open can still be read after it is deleted or replaced. Otherwise each read opens it.
    """

    def __init__(self, path: Path, keep_open: bool = True) -> None:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file; save it to one first")
        self.path, self._absolute = path, path.absolute()
        self.size, self._identity = status.st_size, _identity(status)
        self._kept = io.FileIO(path) if keep_open and len(_kept_open) < _MAX_KEPT_OPEN else None
        if self._kept:
            _kept_open.add(self)
            weakref.finalize(self, self._kept.close)
        self._position = threading.Lock()
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def read(self, start: int, count: int) -> Bytes:
        """A copy, which nothing that happens to the file can harm."""
        out, done = empty((count,), UINT8), 0
        with self._opened() as file:
            while done < count and (
                got := self._read_into(file, out[done:][:_BETWEEN_SIGNALS], start + done)
            ):
                done += got
            self._check_unchanged(file)
        if done < count:
            raise ValueError(f"{self.path} is cut short: it ends before byte {start + count}")
        return out

    def first_bytes(self) -> bytes:
        return self.read(0, min(self.size, 64)).tobytes()

    def view(self, start: int, count: int) -> Bytes:
        """The file's own pages, read-only."""
        with self._opened() as file:
            self._check_unchanged(file)
            if (mapping := self._mapping()) is None:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._mapping = weakref.ref(mapping)  # it holds a descriptor, so it ends with its last view
        return np.frombuffer(mapping, UINT8, count, start)

    def _opened(self) -> AbstractContextManager[io.FileIO]:
        return nullcontext(self._kept) if self._kept else io.FileIO(self._absolute)

    def _read_into(self, file: io.FileIO, out: Bytes, start: int) -> int:
        if hasattr(os, "preadv"):  # shares no position with other threads, or with a forked process
            return os.preadv(file.fileno(), [out.data], start)
        with self._position:
            file.seek(start)
            return file.readinto(out.data) or 0

    def _check_unchanged(self, file: io.FileIO) -> None:
        if _identity(os.fstat(file.fileno())) != self._identity:
            raise ValueError(f"{self.path} was cut short or rewritten after it was opened; open it again")


def check_target(path: PathLike) -> Path:
    """The file that writing to `path` would make or replace, if that is allowed."""
    target = Path(os.path.realpath(path))
    if (target.exists() and not target.is_file()) or os.fspath(path).endswith(os.sep):
        raise ValueError(f"cannot write to {path}: it is a folder or a device; name a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder", str(target.parent))
    for needed in (target.parent, target):
        if needed.exists() and not os.access(needed, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(needed))
    return target


def check_not_among(target: PathLike, *inputs: object) -> None:
    """Refuses a target that cannot be written, or is one of the inputs under any name."""
    path = check_target(target)
    for source in inputs if path.exists() else ():
        if isinstance(source, str | os.PathLike) and os.path.exists(source) and path.samefile(source):
            raise ValueError(f"the target {target} is the input {source}, which would be lost; name another")


def _open_unnamed(folder: Path) -> int | None:
    """On Linux, a file with no name, which even a killed process does not leave behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):  # not every file system has them
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def _inherit(old: Path, new: Path) -> None:
    """Gives `new` the owner, group, mode and access lists of `old`, as far as this user and disk allow."""
    import shutil

    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(new, owner, group)
    with suppress(PermissionError):  # FAT has no modes
        shutil.copystat(old, new)


def _reserve(file: BinaryIO, size: int) -> None:
    """Makes the file `size` zeros. Where they can be allocated now, a full disk shows before the work."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    file.truncate(size)


class Draft:
    """A file being filled in, by any number of threads."""

    def __init__(self, file: BinaryIO, durable: bool) -> None:
        self._file, self._durable, self._lock = file, durable, threading.Lock()
        self.written = self._settled = 0

    def write(self, offset: int, data: bytes | memoryview) -> None:
        with self._lock:
            self._file.seek(offset)
            self.written += self._file.write(data)
            if self.written - self._settled >= _BETWEEN_SIGNALS:
                self.settle()

    def settle(self) -> None:
        self._file.flush()
        if self._durable:
            os.fsync(self._file.fileno())
        self._settled = self.written


@contextmanager
def atomic_output(path: PathLike, size: int) -> Iterator[Draft]:
    """A file of `size` zeros to fill in. It takes the place of `path` only if the block succeeds."""
    target = check_target(path)
    temporary = target.with_name(f".pyquant-{os.urandom(8).hex()}.part")
    try:
        unnamed = _open_unnamed(target.parent)
        with open(temporary, "xb") if unnamed is None else open(unnamed, "wb") as file:
            if target.exists():
                _inherit(target, temporary if unnamed is None else Path(f"/proc/self/fd/{unnamed}"))
            _reserve(file, size)
            # Unless the new bytes reach the disk first, a power cut could cost the old file too.
            draft = Draft(file, durable=target.exists())
            yield draft
            draft.settle()
            if unnamed is not None:
                # The path is absolute, so src_dir_fd only selects linkat, which can follow the link.
                os.link(f"/proc/self/fd/{unnamed}", temporary, src_dir_fd=unnamed)
        os.replace(temporary, target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, f"{error.strerror} for {size:,} bytes", os.fspath(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)
