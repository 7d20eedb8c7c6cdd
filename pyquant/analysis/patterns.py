"""Choosing tensors by name, with regular expressions that may match anywhere in it."""

import re
from collections.abc import Iterable

Patterns = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]


def compile_pattern(pattern: str | re.Pattern[str], option: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{option}: {pattern!r} is not a regular expression ({error})") from None


def matching(names: Iterable[str], patterns: Patterns, option: str, *, required: bool = False) -> set[str]:
    """The names that any pattern matches. If `required`, a pattern that matches none is taken for a typo."""
    names, found = list(names), set()
    for pattern in [patterns] if isinstance(patterns, str | re.Pattern) else patterns:
        matches = set(filter(compile_pattern(pattern, option).search, names))
        if required and names and not matches:
            raise ValueError(f"{option}: {pattern!r} matches no tensor; the names are such as {names[0]!r}")
        found |= matches
    return found
