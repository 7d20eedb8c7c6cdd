"""Reading a checkpoint's JSON files, and checking the values in them."""

import json
import math
import reprlib
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_args, get_origin

MAX_JSON_BYTES = 1 << 24
MAX_NUMBER = (1 << 31) - 1

# A setting annotated `int` or `float` is positive. These may also be 0 or null, which both read as 0.
# The second argument is how transformers chunks that.
IntOrNull = Annotated[int, None]
FloatOrNull = Annotated[float, None]
Count = Annotated[int, 0]

_WANTED = {
    int: f"a whole number from 1 to {MAX_NUMBER:,}",
    float: "a positive number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def _number(text: str) -> int | float:
    """JSON has one kind of number, so 2.0 is as good a token's id as 2."""
    return int(value) if (value := float(text)).is_integer() else value


def read_json(path: Path, kind: type = dict) -> Any:
    if not path.is_file():
        raise ValueError(f"{path} is missing, or is not a file")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_JSON_BYTES >> 20} MiB for a file of settings")
    try:
        value = json.loads(path.read_bytes(), parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"{path} should hold {_WANTED[kind]}, not {reprlib.repr(value)}")
    return value


def checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type that `hint` names."""
    may_be_zero = get_origin(hint) is Annotated
    kind = get_args(hint)[0] if may_be_zero else get_origin(hint) or hint
    if (value is None and kind in (bool, list, dict)) or (may_be_zero and value in (None, 0)):
        return kind()
    if kind is int and type(value) is not bool and isinstance(value, int | float):
        if 1 <= value <= MAX_NUMBER and value == int(value):
            return int(value)
    elif kind is float and type(value) is not bool and isinstance(value, int | float):
        if 1e-37 < value < 1e38:  # GGUF holds it as a float32
            return float(value)
    elif kind not in (int, float) and isinstance(value, kind):
        return value
    raise ValueError(f"{name} must be {_WANTED[kind]}, not {reprlib.repr(value)}")


def for_transformers(value: Any, hint: Any) -> Any:
    return value or get_args(hint)[1] if get_origin(hint) is Annotated else value


def same(first: Any, second: Any) -> bool:
    """Equal, to float32's precision."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)


def refuse(name: str, value: Any, instead: Any = ...) -> NoReturn:
    """For a setting that changes the network, and that llama.cpp would not follow."""
    outcome = "does not have" if instead is ... else f"would run as {reprlib.repr(instead)}"
    raise ValueError(f"{name} is {reprlib.repr(value)}, which for this architecture llama.cpp {outcome}")
