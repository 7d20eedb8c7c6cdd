"""error_stats and compare beside the same in NumPy, and their memory.

`python -m bench.test_analysis` prints the ratios. Under pytest, the targets are asserted.
"""

import argparse
import signal
import time
import tracemalloc
from functools import partial

import numpy as np
import pytest

import pyquant
from bench.sweep import DTYPES, LAYOUTS
from pyquant.checks.clock import race
from pyquant.cli.output import print_table
from pyquant.core.arrays import float_dtype

USUAL = (2048, 4096)
SHAPES = [(1, 32), (64, 128), (133, 1280), (100_000, 32), (1, 4_000_000), (4099, 3840)]


def weights(shape, dtype="float32"):
    """Repeats with a prime period, which is quicker to make than noise and no easier to scan."""
    values = 0.02 * np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    return np.resize(values.astype(float_dtype(dtype)), shape)


def our_stats(x, q, threads=None):
    return pyquant.error_stats(x, q, threads=threads).to_dict()


def select(errors, percents):
    """Percentiles by one in-place partition each, which NumPy vectorises, unlike np.percentile's several."""
    for percent in percents:
        errors.partition(rank := (errors.size - 1) * percent // 100)
        yield errors[rank]


def numpy_stats(x, q, percentiles=np.percentile):
    """Float32 throughout, BLAS for the sums, and pyquant's decoder."""
    x, y = np.asarray(x, np.float32).ravel(), pyquant.dequantize(q).ravel()
    errors = np.abs(x - y)
    xx, dd = float(x @ x), float(errors @ errors)
    median, p95 = percentiles(errors, [50, 95])
    sums = {"rmse": (dd / x.size) ** 0.5, "relative_rmse": (dd / xx) ** 0.5, "max_error": errors.max()}
    return {**sums, "median": median, "p95": p95, "cosine": x @ y / (xx * float(y @ y)) ** 0.5}


def numpy_compare(a, b):
    """The measures that `compare` reports, in float64."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    d = np.abs(a - b)
    x, y, flat = a.ravel(), b.ravel(), d.ravel()
    sums = x.sum(), y.sum(), x @ x, y @ y, x @ y, flat @ flat
    counts = [np.count_nonzero(~np.isfinite(side)) for side in (a, b)]
    return sums, counts, flat.argmax(), d.sum(axis=-1).argmax(), np.all(d <= 1e-3 + 1e-2 * np.abs(a))


def stats_cases(shapes):
    for shape in shapes:
        yield f"{shape}", weights(shape), "q4_0"
    for dtype in DTYPES[1:]:
        yield dtype, weights(USUAL, dtype), "q4_0"
    for name, lay_out in list(LAYOUTS.items())[1:]:
        yield name, lay_out(weights(USUAL)), "q4_0"
    for format in ("q8_0", "q4_k", "q6_k"):
        yield format, weights(USUAL), format


def compare_cases(shapes):
    def near(x):
        return x * np.float32(1 + 1e-6)

    for shape in [*shapes, (2_000_000, 1), (500_000, 3)]:
        yield f"{shape}", weights(shape), near(weights(shape))
    x = weights(USUAL)
    for dtype in DTYPES[1:]:
        yield dtype, x, weights(USUAL, dtype)
    for name, lay_out in list(LAYOUTS.items())[1:]:
        yield name, lay_out(x), lay_out(near(x))
    yield "q4_0", x, pyquant.quantize(x, "q4_0")
    yield "identical", x, x.copy()
    yield "all rows fail", x, x[::-1].copy()
    yield "half -inf", *(np.where(x > 0, side, -np.inf) for side in (x, near(x)))


def time_stats(x, format, rounds=3):
    q = pyquant.quantize(x, format)
    ours, theirs = our_stats(x, q), numpy_stats(x, q)
    assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=0.01)
    runs = {"1": partial(our_stats, x, q, 1), "2": partial(our_stats, x, q, 2)}
    rivals = {"numpy": partial(numpy_stats, x, q), "partition": partial(numpy_stats, x, q, select)}
    return race({**runs, **rivals}, rounds)


def time_compare(a, b, rounds=3):
    runs = {str(threads): partial(pyquant.compare, a, b, threads=threads) for threads in (1, 2)}
    with np.errstate(invalid="ignore"):
        return race({**runs, "numpy": partial(numpy_compare, a, b)}, rounds)


def time_reading(a, b):
    """Seconds to read both arrays once on one thread, as BLAS does it."""
    return race({"dot": partial(np.dot, a.ravel(), b.ravel())}, 5)["dot"]


def test_error_stats_is_ten_times_numpy():
    seconds = time_stats(weights(USUAL), "q4_0")
    assert seconds["numpy"] / seconds["2"] >= 10


def test_compare_is_near_memory_speed():
    a, b = weights((8192, 4096)), weights((8192, 4096)) * np.float32(1 + 1e-6)
    assert race({"ours": partial(pyquant.compare, a, b, threads=2)}, 5)["ours"] < 2 * time_reading(a, b)


def huge_pair(rows):
    """Views that take no memory, and that must be copied a chunk at a time."""
    row = weights(4096, "float16")
    return np.broadcast_to(row, (rows, 4096)), np.broadcast_to(row[::-1], (rows, 4096))


@pytest.mark.parametrize("call", [pyquant.compare, pyquant.error_stats])
def test_memory_is_bounded_past_2_to_the_31_values(call):
    a, b = huge_pair(2**19 + 1)
    tracemalloc.start()
    result = call(a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64e6
    assert result.cosine == pytest.approx(call(a[0], b[0]).cosine)


@pytest.mark.parametrize("call", [pyquant.compare, pyquant.error_stats])
def test_ctrl_c_is_answered_at_once(call):
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(KeyboardInterrupt):
        call(*huge_pair(2**24))
    signal.signal(signal.SIGALRM, before)
    assert time.perf_counter() - start < 0.3


def main():
    from threadpoolctl import threadpool_limits

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("call", choices=["error_stats", "compare"])
    parser.add_argument("--huge", action="store_true", help="add a tensor of 166 million values")
    args = parser.parse_args()
    shapes = SHAPES + [(15101, 11008)] * args.huge
    cases, timer = (compare_cases, time_compare) if args.call == "compare" else (stats_cases, time_stats)
    rows = []
    with threadpool_limits(1):
        for name, x, other in cases(shapes):
            s = timer(x, other, 5)
            times = (f"{seconds / x.size * 1e9:.2f}" for seconds in s.values())
            rows.append((name, f"{s['numpy'] / s['2']:.1f}x", *times))
        if args.call == "compare":
            a, b = weights(shapes[-1]), weights(shapes[-1])
            rows.append((f"only reading {a.shape}", "", f"{time_reading(a, b) / a.size * 1e9:.2f}"))
    print_table(("case", "NumPy / 2 threads", "ns a value: 1 thread", "2 threads", *list(s)[2:]), rows)


if __name__ == "__main__":
    main()
