"""The order in which tensors were computed, read from their names, and where a run first went wrong."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .pair import PairReport

WhichNumber = str | int | None  # the word before a number, or which of a name's numbers it is, from 0

_STEP_WORDS = {"token", "tokens", "tok", "step", "t", "pos", "position"}
_LAYER_WORDS = {"layer", "layers", "blk", "block", "blocks", "h", "l"}
_COMES_FIRST = re.compile("emb|inp|wte|wpe", re.IGNORECASE)  # other names without a number come last

JUMP = 100  # times the error that came before
_FIRST_ERROR = 1e-4  # stands for what came before the first pair


class Position(NamedTuple):
    step: int | None
    layer: int | None
    others: tuple[int, ...]
    kind: str  # the name, with * for each number that counts something


class _Name:
    def __init__(self, name: str) -> None:
        self.parts = re.split("([0-9]{1,18})", name)
        self.numbers = [int(digits) for digits in self.parts[1::2]]
        self.words = [["", *re.findall("[a-z]+", text.lower())][-1] for text in self.parts[:-1:2]]

    def find(self, which: WhichNumber, usual: set[str]) -> int | None:
        if isinstance(which, int):
            return which % len(self.numbers) if -len(self.numbers) <= which < len(self.numbers) else None
        wanted = usual if which is None else _Name(f"{which}0").words[-1:]
        return next((at for at, word in enumerate(self.words) if word in wanted), None)


def _locate(names: Iterable[str], step: WhichNumber, layer: WhichNumber) -> dict[str, Position]:
    parsed = {name: _Name(name) for name in names}
    steps = {name: p.find(step, _STEP_WORDS) for name, p in parsed.items()}
    layers = {name: p.find(layer, _LAYER_WORDS) for name, p in parsed.items()}
    for name in parsed:
        if steps[name] == layers[name]:  # what the user said outranks the usual words
            (layers if layer is None else steps)[name] = None
    values = defaultdict(set)
    for p in parsed.values():
        for word, number in zip(p.words, p.numbers, strict=True):
            values[word].add(number)
    # A number that never changes, as in "conv1d", counts nothing.
    free = {
        name: [
            at for at, w in enumerate(p.words) if len(values[w]) > 1 and at not in (steps[name], layers[name])
        ]
        for name, p in parsed.items()
    }

    def leads(name: str) -> bool:
        at, spare = layers[name], free[name]
        return len(spare) > 1 if at is None else bool(spare) and (layer is not None or spare[0] < at)

    for option, given, found, implied in (("step", step, steps, leads), ("layer", layer, layers, bool)):
        if all(at is None for at in found.values()):
            if given is not None and parsed:
                raise ValueError(
                    f"{option}={given!r} picks no number in names such as {next(iter(parsed))!r}"
                )
            if any(map(implied, parsed)):
                found.update({name: spare.pop(0) for name, spare in free.items() if spare})

    positions = {}
    for name, p in parsed.items():
        counted = (steps[name], layers[name], *free[name])
        kind = "".join("*" if at % 2 and at // 2 in counted else part for at, part in enumerate(p.parts))
        step_number, layer_number = (None if at is None else p.numbers[at] for at in counted[:2])
        positions[name] = Position(step_number, layer_number, tuple(p.numbers[at] for at in free[name]), kind)
    return positions


def execution_order(
    names: Iterable[str], step: WhichNumber = None, layer: WhichNumber = None
) -> dict[str, Position]:
    """By step, then by layer, and then as given."""
    for option, given in (("step", step), ("layer", layer)):
        if not isinstance(given, str | int | None):
            raise TypeError(f"{option} is a word or a position, not {type(given).__name__}")
    positions = _locate(names, step, layer)

    def moment(name: str) -> list[float]:
        edge = -1 if _COMES_FIRST.search(name) else math.inf
        return [edge if number is None else number for number in positions[name][:2]]

    # Names that differ only in further numbers, such as experts, keep their slots and fill them in order.
    waiting = defaultdict(list)
    for name in sorted(positions, key=lambda name: positions[name].others, reverse=True):
        waiting[positions[name]._replace(others=())].append(name)
    ordered = [waiting[positions[slot]._replace(others=())].pop() for slot in sorted(positions, key=moment)]
    return {name: positions[name] for name in ordered}


@dataclass(frozen=True)
class Divergence:
    name: str
    jumped: bool  # or else it is just the first to fail
    before: str | None = None  # the pair whose error it dwarfs


def error_of(pair: PairReport) -> float:
    return math.inf if pair.garbage_rows.count else pair.relative_l2


def find_divergence(pairs: Mapping[str, PairReport], positions: Mapping[str, Position]) -> Divergence | None:
    """The first pair whose error jumps or, with no jump, the first that fails. None if all pass.

    Rounding grows with depth, so a tensor is held against itself at earlier steps. One with no such past is
    held against all that came before it.
    """
    compared = {name: pair for name, pair in pairs.items() if pair.comparable}
    failed = next((name for name, pair in compared.items() if not pair.ok), None)
    if failed is None:
        return None
    worst: dict[Position | None, tuple[float, str]] = {}  # by tensor, and under None of all
    for name, pair in compared.items():
        error, tensor = error_of(pair), positions[name]._replace(step=None)
        usual, before = worst.get(tensor) or worst.get(None) or (_FIRST_ERROR, None)
        if error > max(pair.precision, JUMP * usual):
            return Divergence(name, True, before)
        for key in (tensor, None) if error else ():
            worst[key] = max(worst.get(key, (0.0, "")), (error, name))
    return Divergence(failed, False)
