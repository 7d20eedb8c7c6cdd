"""What the reports on a pair and on a set have in common."""

from abc import ABC, abstractmethod
from typing import Any

from ..core.text import printable, to_json


class Verdict(ABC):
    @property
    @abstractmethod
    def ok(self) -> bool: ...

    @abstractmethod
    def lines(self) -> list[str]:
        """The text, with the answer first."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Everything, in plain Python types."""

    def to_json(self) -> str:
        return to_json(self.to_dict())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(map(printable, self.lines()))
