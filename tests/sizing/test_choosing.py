import itertools

import pytest

from pyquant.sizing import knapsack, parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("80MB", 80_000_000),
        ("80 mb", 80_000_000),
        ("1.5GiB", 3 << 29),
        ("4.1G", 4_100_000_000),
        (12345, 12345),
    ],
)
def test_sizes_are_read_exactly(text, nbytes):
    assert parse_size(text).nbytes == nbytes


@pytest.mark.parametrize("text", ["", "MB", "-1", "1e9", "80 parsecs", "1.2.3GB", "9" * 5000])
def test_other_text_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


def totals(items, picks):
    return tuple(map(sum, zip(*(item[pick] for item, pick in zip(items, picks, strict=True)), strict=True)))


def random_items(rng, count, scale):
    weights, prices = rng.integers(1, 50, count) * scale, rng.lognormal(size=count)
    return [
        [(int(w) * bits, p * 4.0**-bits) for bits in (2, 3, 5, 8)]
        for w, p in zip(weights, prices, strict=True)
    ]


def test_the_choice_is_the_best_of_all_that_fit(rng):
    for _ in range(20):
        items = random_items(rng, 5, 1)
        choices = [totals(items, picks) for picks in itertools.product(range(4), repeat=5)]
        capacity = int(rng.integers(min(choices)[0], max(choices)[0] + 50))
        nbytes, loss = totals(items, knapsack.solve(items, capacity, slack=capacity))
        assert nbytes <= capacity
        assert loss == pytest.approx(min(loss for nbytes, loss in choices if nbytes <= capacity))


def test_a_large_model_fills_its_size(rng):
    items = random_items(rng, 300, 1_000_003)
    capacity = totals(items, [2] * 300)[0] - 1
    nbytes, loss = totals(items, knapsack.solve(items, capacity, slack=capacity // 200))
    assert 0.99 * capacity < nbytes <= capacity
    assert loss < totals(items, [2] * 300)[1]
