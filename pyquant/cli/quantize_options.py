"""The argparse types for llama-quantize's small languages."""

import argparse
import re
from pathlib import Path
from typing import Any

_MAX_LIST_BYTES = 1 << 24  # a line for each tensor of the largest model is a tenth of this


def pattern_and_type(text: str) -> tuple[str, str]:
    pattern, _, kind = text.rpartition("=")
    if not pattern or not kind:
        raise argparse.ArgumentTypeError(f"expected REGEX=TYPE, as in attn_v=q8_0, not {text[:80]!r}")
    return pattern, kind


def patterns_and_types(path: str) -> list[tuple[str, str]]:
    """Those in a file, with spaces or new lines between them."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_LIST_BYTES + 1)
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text; save it as that") from None
    if len(text) > _MAX_LIST_BYTES or not text.strip():
        raise argparse.ArgumentTypeError(f"{path} is {'too large for a list' if text.strip() else 'empty'}")
    pairs: list[tuple[str, str]] = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            pairs += map(pattern_and_type, line.split())
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{path}, line {number}: {error}") from None
    return pairs


def layer_numbers(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*(,\s*[0-9]{1,9}\s*)*", text):
        raise argparse.ArgumentTypeError(f"expected layers' numbers with commas between, not {text[:80]!r}")
    return [int(word) for word in text.split(",")]


def key_and_value(text: str) -> tuple[str, Any]:
    readers = {"int": int, "float": float, "bool": {"true": True, "false": False}.__getitem__, "str": str}
    key, _, rest = text.partition("=")
    kind, colon, value = rest.partition(":")
    try:
        if key and colon:
            return key, readers[kind](value)  # type: ignore[operator]
    except (KeyError, ValueError):
        pass
    raise argparse.ArgumentTypeError(
        f"expected KEY=int:8, KEY=float:0.5, KEY=bool:true or KEY=str:TEXT, not {text[:80]!r}"
    )
