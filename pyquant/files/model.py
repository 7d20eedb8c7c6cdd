"""A model: tensors by name, and metadata."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from . import gguf
from .disk import InputFile, PathLike, check_not_among
from .metadata import Strings
from .stored import InFile, Stored


class Model(Mapping[str, Any]):
    """A model's tensors by name: a QTensor, an ndarray or an OpaqueTensor each, read when looked up."""

    def __init__(
        self,
        path: Path,
        stored: dict[str, Stored],
        metadata: dict[str, Any],
        *,
        files: Iterable[InputFile],
        container: str,
        notes: Iterable[str] = (),
    ) -> None:
        self.path, self.files, self.container = path, list(files), container
        self.stored = stored  # each has a .layout, which costs no reading
        self.notes = list(notes)  # what a report should say about how the model was read
        self.unread: list[Path] = []  # the other files of tensors in its folder
        self.mmap = False
        self.reopen: Callable[[], Model] | None = None  # for pickling
        self._metadata = metadata

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """Plain numbers, strings and lists, which `pyquant.save` writes with the types that they had."""
        return {k: v.decode() if isinstance(v, Strings) else v for k, v in self._metadata.items()}

    @property
    def raw_metadata(self) -> dict[str, Any]:
        """`metadata` with any edits to it, but without the cost of decoding arrays of strings."""
        return self.metadata if "metadata" in vars(self) else self._metadata

    def with_tensors(self, stored: dict[str, Stored], notes: Iterable[str] = ()) -> "Model":
        """A model of these tensors, from the same files and with a copy of the metadata."""
        metadata, notes = dict(self.raw_metadata), [*self.notes, *notes]
        model = Model(self.path, stored, metadata, files=self.files, container=self.container, notes=notes)
        model.unread, model.mmap = self.unread, self.mmap
        return model

    def check_target(self, target: PathLike, *other_inputs: object) -> None:
        """Refuses a target for a GGUF made from this model, if writing it would lose an input."""
        check_not_among(target, self.path, *(file.path for file in self.files), *other_inputs)
        path = Path(target).resolve()
        if path.exists() and path.suffix.lower() != ".gguf":  # such as the checkpoint's tokenizer
            with path.open("rb") as file:
                if file.read(len(gguf.MAGIC)) not in (gguf.MAGIC, b""):
                    raise ValueError(f"the target {target} is not a GGUF, and would be lost; name another")

    def __getitem__(self, name: str) -> Any:
        stored = self.stored[name]
        return stored.mapped() if self.mmap and isinstance(stored, InFile) else stored.fetch()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reopen is None:
            raise TypeError("this model is computed from its files, and cannot be pickled; pickle its path")
        return self.reopen, (), {"metadata": self.metadata} if "metadata" in vars(self) else None

    def __repr__(self) -> str:
        return f"<{self.container} model of {len(self)} tensors in {str(self.path)!r}>"
