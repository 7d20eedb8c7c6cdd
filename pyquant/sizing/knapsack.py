"""The multiple-choice knapsack problem: one option for each item, for the least loss within a size."""

from collections.abc import Sequence

import numpy as np

Options = Sequence[tuple[int, float]]  # (bytes, loss)

_STEPS = 1 << 16


def _upgrade(items: Sequence[Options], picks: list[int], spare: int) -> None:
    """Spends what rounding the sizes up to whole steps left over."""
    while True:
        offers = [
            (options[pick][1] - loss, item, index, nbytes - options[pick][0])
            for item, (options, pick) in enumerate(zip(items, picks, strict=True))
            for index, (nbytes, loss) in enumerate(options)
            if loss < options[pick][1] and nbytes - options[pick][0] <= spare
        ]
        if not offers:
            return
        _, item, picks[item], cost = max(offers)
        spare -= cost


def solve(items: Sequence[Options], capacity: int, slack: int, alignment: int = 1) -> list[int]:
    """The index of each item's option. Their bytes come within `slack` of `capacity`, if any choice does.

    This is dynamic programming over sizes. A Lagrange multiplier would do as well for many small items, but
    the embedding can be a third of the file.
    """
    least = [min(nbytes for nbytes, _ in options) for options in items]
    spare = max(0, min(capacity, sum(max(options)[0] for options in items)) - sum(least))
    step = max(alignment, -(-spare // _STEPS))
    steps = [[-((base - nbytes) // step) for nbytes, _ in o] for o, base in zip(items, least, strict=True)]

    best = np.full(spare // step + 1, np.inf)  # the least loss for exactly this many steps
    best[0], taken = 0, np.zeros((len(items), len(best)), np.uint8)
    for item, options in enumerate(items):
        before, best = best, np.full_like(best, np.inf)
        for index, (count, (_, loss)) in enumerate(zip(steps[item], options, strict=True)):
            if count < len(best):
                losses = before[: len(best) - count] + loss
                np.putmask(taken[item, count:], losses < best[count:], index)
                np.minimum(best[count:], losses, out=best[count:])

    near = max(0, len(best) - 1 - slack // step)
    total = near + int(best[near:].argmin()) if np.isfinite(best[near:]).any() else int(best.argmin())
    picks = [0] * len(items)
    for item in reversed(range(len(items))):
        picks[item] = int(taken[item, total])
        total -= steps[item][picks[item]]
    _upgrade(items, picks, capacity - sum(o[pick][0] for o, pick in zip(items, picks, strict=True)))
    return picks
