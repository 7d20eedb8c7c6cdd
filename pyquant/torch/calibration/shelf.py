"""Arrays that are not needed for a while: in memory up to a budget, and beyond it in a file with no name."""

import ctypes
import platform
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from ...core.arrays import Array


def return_free_memory() -> None:
    """glibc keeps what small arrays have freed, and cannot use it for the large ones that come next."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Shelf:
    def __init__(self, folder: Path, budget: int) -> None:
        self.spare = budget
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - closed by `close`
        self.end = 0
        self.gaps: defaultdict[int, list[int]] = defaultdict(list)  # by size; the same few sizes recur

    def put(self, tensor: Tensor) -> "Shelved":
        return Shelved(self, tensor.detach())

    def close(self) -> None:
        self.file.close()
        return_free_memory()


def raw_bytes(tensor: Tensor) -> Array:
    return tensor.reshape(-1).view(torch.uint8).numpy()


class Shelved:
    """Gives its room back when it is dropped."""

    def __init__(self, shelf: Shelf, tensor: Tensor) -> None:
        self._shelf, self.nbytes, self.shape, self._dtype = shelf, tensor.nbytes, tensor.shape, tensor.dtype
        self._tensor = tensor if self.nbytes <= shelf.spare else None
        if self._tensor is not None:
            shelf.spare -= self.nbytes
            return
        if shelf.gaps[self.nbytes]:
            self._offset = shelf.gaps[self.nbytes].pop()
        else:
            self._offset, shelf.end = shelf.end, shelf.end + self.nbytes
        shelf.file.seek(self._offset)
        shelf.file.write(raw_bytes(tensor).data)

    def get(self) -> Tensor:
        if self._tensor is not None:
            return self._tensor
        tensor = torch.empty(self.shape, dtype=self._dtype)
        self._shelf.file.seek(self._offset)
        self._shelf.file.readinto(raw_bytes(tensor).data)
        return tensor

    def __del__(self) -> None:
        if self._tensor is None:
            self._shelf.gaps[self.nbytes].append(self._offset)
        else:
            self._shelf.spare += self.nbytes
