"""The hook through which PYQUANT_CHECK=1 sees every kernel call."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
# Makes the call, given the function, its positional arguments and its options, and returns its result.
Checker = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

IS_ENABLED = os.environ.get("PYQUANT_CHECK", "") not in ("", "0")
_checker: Checker


def set_checker(checker: Checker) -> None:
    global _checker
    _checker = checker


def checkable(function: Function) -> Function:
    """Routes a function's calls through the checker. Without PYQUANT_CHECK it returns the function itself."""
    if not IS_ENABLED:
        return function

    @functools.wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        return _checker(function, args, options)

    return cast(Function, checked)
