"""Reading a file that may change under us, and writing one that appears whole or not at all."""

import errno
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..core.arrays import UINT8, Bytes, empty

PathLike = str | os.PathLike[str]

_BETWEEN_SIGNALS = 1 << 26  # bytes that one call may wait on the disk for, deaf to Ctrl-C


class InputFile:
    """An open file that any thread may read. Once its contents have changed, reading is an error."""

    def __init__(self, path: Path) -> None:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError(f"{path} is not a regular file; save it to one first")
        self.path = path
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115 - as long-lived as the tensors
        weakref.finalize(self, self._file.close)
        self._position = threading.Lock()
        self.status = os.fstat(self._file.fileno())
        self.size = self.status.st_size

    def read(self, start: int, count: int) -> Bytes:
        """A copy, which nothing that happens to the file can harm."""
        out, done = empty((count,), UINT8), 0
        while done < count and (got := self._read_into(out[done : done + _BETWEEN_SIGNALS], start + done)):
            done += got
        self._check_unchanged()
        if done < count:
            raise ValueError(f"{self.path} is cut short: it ends before byte {start + count}")
        return out

    def first_bytes(self) -> bytes:
        return self.read(0, min(self.size, 64)).tobytes()

    def view(self, start: int, count: int) -> Bytes:
        """The file's own pages, read-only."""
        self._check_unchanged()
        return np.frombuffer(self._mapping, UINT8, count, start)

    @cached_property
    def _mapping(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def _read_into(self, out: Bytes, start: int) -> int:
        if hasattr(os, "preadv"):  # shares no position with other threads, or with a forked process
            return os.preadv(self._file.fileno(), [out.data], start)
        with self._position:
            self._file.seek(start)
            return self._file.readinto(out.data)

    def _check_unchanged(self) -> None:
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self.status.st_mtime_ns):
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
                with suppress(PermissionError):  # FAT has no modes
                    os.chmod(temporary if unnamed is None else unnamed, stat.S_IMODE(target.stat().st_mode))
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
