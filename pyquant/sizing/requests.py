"""Checking a job that takes minutes, so that what would fail at its end fails at once."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..files import Model
from ..files.disk import PathLike
from .budgets import Budget, parse_bits, parse_size

_PLACEHOLDER = "{size}"


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def read_budgets(sizes: Any, bits: Any) -> list[Budget]:
    budgets = [*map(parse_size, _listed(sizes)), *map(parse_bits, _listed(bits))]
    if not budgets:
        raise ValueError("give a size, such as 80MB, or a number of bits per weight")
    return list(dict.fromkeys(budgets))


def targets_for(target: PathLike | None, budgets: Sequence[Budget], dry_run: bool) -> list[str | None]:
    if dry_run:
        return [None] * len(budgets)
    if target is None:
        raise ValueError("name the file to write, as in: pyquant quantize SOURCE TARGET --size 80MB")
    if len(budgets) > 1 and _PLACEHOLDER not in os.fspath(target):
        raise ValueError(
            f"for several sizes, put {_PLACEHOLDER} in the target, as in model-{_PLACEHOLDER}.gguf"
        )
    return [os.fspath(target).replace(_PLACEHOLDER, budget.label) for budget in budgets]


def planning(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `quantize_file`'s options that the planner takes."""
    return {key: value for key, value in options.items() if key != "threads"}


def check_request(
    model: Model, targets: Sequence[PathLike | None], text: PathLike | None, options: Mapping[str, Any]
) -> None:
    if model.container != "gguf" or "general.architecture" not in model.raw_metadata:
        raise ValueError(
            f"{model.path} does not describe a network that can be run; give llama.cpp's GGUF, or a "
            "checkpoint with a config.json and no --keep-names"
        )
    if options.get("prune_layers"):
        raise ValueError(
            "pruning changes the network; prune into a 16-bit GGUF first, and then quantize that"
        )
    for target in filter(None, targets):
        model.check_target(target, text, options.get("imatrix"))
