"""GGUF's typed values, as plain Python ones that remember their type, and back."""

import math
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .disk import InputFile

# Real headers reach about 20 MB, with two million values in arrays that do not nest.
MAX_HEADER_BYTES = 1 << 27
MAX_VALUES = 1 << 23
MAX_NESTING = 8
_COST_OF_AN_ARRAY = 32  # in values: it takes that much longer to read than a number in it

UINT32, FLOAT32, BOOL, STRING, ARRAY = 4, 6, 7, 8, 9
# The other types' letters, which struct and NumPy share.
_LETTERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_KINDS = {np.dtype(letter).name: kind for kind, letter in _LETTERS.items()}
_LENGTH = struct.Struct("<Q")


class Int(int):
    """An integer of another type than uint32."""

    kind: int


class Float(float):
    """A float64."""

    kind: int


class List(list[Any]):
    kind: int  # of the items


def _typed(value: Int | Float | List, kind: int) -> Any:
    value.kind = kind
    return value


class Strings(NamedTuple):
    """An array of strings, still encoded: a vocabulary is slow to decode, and is mostly just copied."""

    length: int
    encoded: bytes

    def decode(self) -> Any:
        data, strings, end, length_at = self.encoded, List(), 0, _LENGTH.unpack_from
        for _ in range(self.length):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "surrogateescape"))
        return _typed(strings, STRING)


class Cursor:
    """Reads a header from the start. Nothing is allocated for a length that the file cannot hold."""

    def __init__(self, file: InputFile, limit: int = MAX_HEADER_BYTES) -> None:
        self.file, self.at, self._limit = file, 0, limit
        self._data, self._values = bytearray(), 0

    def expect(self, count: int, what: str) -> None:
        """Refuses unless `count` more bytes can follow."""
        if self.at + count > self.file.size:
            raise ValueError(
                f"it is cut short or corrupt: {what} at byte {self.at:,} would end past its "
                f"{self.file.size:,} bytes"
            )
        if self.at + count > self._limit:
            raise ValueError(f"{what} at byte {self.at:,} would end past the limit, {self._limit >> 20} MiB")

    def _fill(self, count: int, what: str) -> None:
        self.expect(count, what)
        have = len(self._data)
        if self.at + count > have:
            wanted = min(self.at + count + (1 << 18), self.file.size, self._limit)
            self._data += self.file.read(have, wanted - have).data

    def take(self, count: int, what: str) -> bytearray:
        self._fill(count, what)
        self.at += count
        return self._data[self.at - count : self.at]

    def numbers(self, letters: str, what: str) -> tuple[Any, ...]:
        return struct.unpack("<" + letters, self.take(struct.calcsize("<" + letters), what))

    def string(self, what: str, length_letter: str = "Q") -> str:
        return self.take(self.numbers(length_letter, what)[0], what).decode("utf-8", "surrogateescape")

    def value(self, kind: int, what: str, depth: int = 0) -> Any:
        if kind == STRING:
            return self.string(what)
        if kind == ARRAY:
            return self._array(what, depth)
        (number,) = self.numbers(self._letter(kind, what), what)
        if kind in (UINT32, FLOAT32, BOOL):
            return number
        return _typed(Float(number) if isinstance(number, float) else Int(number), kind)

    @staticmethod
    def _letter(kind: int, what: str) -> str:
        if kind not in _LETTERS:
            raise ValueError(f"it is corrupt: {what} has the unknown value type {kind}")
        return _LETTERS[kind]

    def _array(self, what: str, depth: int) -> Any:
        kind, length = self.numbers("IQ", what)
        self.expect(length * (8 if kind in (STRING, ARRAY) else 1), f"{what}, an array of {length:,},")
        self._values += length * (_COST_OF_AN_ARRAY if kind == ARRAY else 1)
        if self._values > MAX_VALUES:
            raise ValueError(f"{what} takes the metadata past the limit of {MAX_VALUES:,} values")
        if depth == MAX_NESTING:
            raise ValueError(f"{what} nests arrays past the limit of {MAX_NESTING} deep")
        if kind == STRING:
            strings = self._strings(length, what)
            return strings.decode() if depth else strings
        if kind == ARRAY:
            return _typed(List(self._array(what, depth + 1) for _ in range(length)), kind)
        return _typed(List(self.numbers(f"{length}{self._letter(kind, what)}", what)), kind)

    def _strings(self, length: int, what: str) -> Strings:
        start, at, data, length_at = self.at, self.at, self._data, _LENGTH.unpack_from
        for _ in range(length):
            try:
                at += length_at(data, at)[0] + 8
            except (struct.error, OverflowError):  # beyond what has been read
                self._fill(at + 8 - start, what)
                at += length_at(data, at)[0] + 8
        return Strings(length, bytes(self.take(at - start, what)))


def is_nested(value: Any) -> bool:
    """Whether `value` is written as an array of arrays."""
    if isinstance(value, List):
        return value.kind == ARRAY
    is_array = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return is_array and len(value) > 0 and isinstance(value[0], list | tuple | np.ndarray)


def encode_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return _LENGTH.pack(len(data)) + data


def _fits_float32(number: float) -> bool:
    return number == 0 or not math.isfinite(number) or 2.0**-149 <= abs(number) <= (2 - 2.0**-23) * 2.0**127


def _common_kind(items: Iterable[Any], integers: tuple[str, ...]) -> int:
    """The one type for all of `items`. Plain integers take the first of `integers` that holds them."""
    types = set(map(type, items))
    if all(issubclass(each, str) for each in types):
        return STRING
    if all(issubclass(each, list | tuple | np.ndarray) for each in types):
        return ARRAY
    if types == {bool}:
        return BOOL
    if (
        len(types) == 1
        and issubclass(only := next(iter(types)), np.generic)
        and np.dtype(only).name in _KINDS
    ):
        return _KINDS[np.dtype(only).name]
    if all(issubclass(each, int | np.integer) for each in types):
        low, high = min(items), max(items)
        for name in integers:
            if np.iinfo(name).min <= low and high <= np.iinfo(name).max:
                return _KINDS[name]
        raise ValueError("it does not fit in 64 bits")
    if all(issubclass(each, int | float | np.integer | np.floating) for each in types):
        return FLOAT32 if all(map(_fits_float32, map(float, items))) else _KINDS["float64"]
    found = " with ".join(sorted(each.__name__ for each in types))
    raise TypeError(f"GGUF holds numbers, booleans, strings and lists of one of those, not {found}")


def _encode_items(items: Any, kind: int, depth: int) -> bytes:
    if kind == STRING:
        return b"".join(map(encode_string, items))
    if kind == ARRAY:
        return b"".join(_encode_array(item, depth + 1) for item in items)
    return struct.pack(f"<{len(items)}{_LETTERS[kind]}", *items)


def _encode_array(items: Any, depth: int) -> bytes:
    if isinstance(items, Strings):
        return struct.pack("<IQ", STRING, items.length) + items.encoded
    if depth == MAX_NESTING:
        raise ValueError(f"it nests lists past the limit of {MAX_NESTING} deep")
    if isinstance(items, List):
        kind = items.kind
    elif isinstance(items, np.ndarray) and items.ndim == 1 and items.dtype.name in _KINDS:
        kind = _KINDS[items.dtype.name]
    else:
        kind = _common_kind(items, ("int32", "int64", "uint64"))
    return struct.pack("<IQ", kind, len(items)) + _encode_items(items, kind, depth)


def encode_entry(key: str, value: Any) -> bytes:
    """Plain numbers take the types that llama.cpp expects: uint32 or float32, and int32 in a list."""
    if not isinstance(key, str) or not key:
        raise TypeError(f"a metadata key is a string that is not empty, not {key!r}")
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    try:
        typed = isinstance(value, Int | Float)
        kind = value.kind if typed else _common_kind([value], ("uint32", "int32", "int64", "uint64"))
        return encode_string(key) + struct.pack("<I", kind) + _encode_items([value], kind, -1)
    except (TypeError, AttributeError) as error:
        raise TypeError(f"metadata {key!r} cannot be written: {error}") from None
    except (ValueError, OverflowError, struct.error) as error:
        raise ValueError(f"metadata {key!r} cannot be written: {error}") from None
