"""Times every array call beside what a user would otherwise run, on one thread, and lists the worst gaps.

Every format runs at every size. Dtypes, layouts and methods vary at the small size.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import pyquant
from pyquant import QTensor
from pyquant.checks.clock import race
from pyquant.cli.output import comma_list, print_table, progress
from pyquant.core.arrays import Array, float_dtype
from pyquant.core.registry import FORMATS

from . import ggml
from .contests import floats, importance_for, weights
from .machine import Run
from .results import digits

# None of these shapes was tuned for. A column count of 0 means one block, or 32.
SIZES = {
    "block": (1, 0),
    "thin": (4001, 0),
    "small": (133, 1280),
    "usual": (4099, 3840),
    "huge": (15101, 11008),
}
DTYPES = ["float32", "float16", "bfloat16", "float64"]
LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "contiguous": lambda x: x,
    "transposed": np.asfortranarray,
    "row slice": lambda x: np.hstack([x, x])[:, : x.shape[1]],
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}
NEAREST = {"q3_0": "q4_0", "q4_2": "q4_0", "q4_3": "q4_1"}  # what ggml has in place of the research formats
_GGML_QUANTIZES = 20_000  # weights at most: its searches would take minutes, so its time is scaled up


class Pair(NamedTuple):
    variant: str
    ours: Run
    others: Mapping[str, Run]
    scale: float = 1  # the others did this many times less work


def _forms(x: Array, vary: bool) -> Iterator[tuple[str, Array]]:
    for dtype, layout in itertools.product(DTYPES, LAYOUTS) if vary else [("float32", "contiguous")]:
        if (dtype, layout) != ("bfloat16", "byte-swapped"):  # NumPy has no such type
            yield f"{dtype}, {layout}", LAYOUTS[layout](x.astype(float_dtype(dtype), copy=False))


def _float32(x: Array) -> Array:
    return np.ascontiguousarray(x, np.float32)


def _for_ggml(w: QTensor) -> QTensor:
    return weights(NEAREST[w.format], w.shape) if w.format in NEAREST else w


def quantize(w: QTensor, isa: str, peer: ggml.Ggml, vary: bool) -> Iterator[Pair]:
    def pair(variant: str, x: Array, method: str | None = None, importance: Array | None = None) -> Pair:
        part, format = x[: _GGML_QUANTIZES // x.shape[1]], NEAREST.get(w.format, w.format)
        theirs = importance
        if method in ("rmse", "mad", "weighted"):  # ggml's nearest search, which it runs only with importance
            format, theirs = "q4_1" if FORMATS[format].has_offset else "q4_0", uneven
        ours = partial(
            pyquant.quantize, x, w.format, method=method, importance=importance, isa=isa, threads=1
        )
        others = {"ggml": lambda: peer.quantizer(_float32(part), format, theirs)()}
        return Pair(variant, ours, others, len(x) / len(part))

    x, uneven = floats(*w.shape), importance_for(w.shape[1])
    yield from itertools.starmap(pair, _forms(x, vary))
    if vary:
        yield pair("importance", x, importance=uneven)
        yield from (pair(method, x, method) for method in pyquant.methods(w.format)[1:])


def dequantize(w: QTensor, isa: str, peer: ggml.Ggml, vary: bool) -> Iterator[Pair]:
    theirs = _for_ggml(w)
    for dtype in map(float_dtype, DTYPES if vary else DTYPES[:1]):
        others = {"ggml": lambda dtype=dtype: peer.decoder(theirs)().astype(dtype, copy=False)}
        yield Pair(dtype.name, partial(pyquant.dequantize, w, dtype=dtype, isa=isa, threads=1), others)


def vec_dot(w: QTensor, isa: str, peer: ggml.Ggml, vary: bool) -> Iterator[Pair]:
    a = QTensor(w.data, w.format, w.size)
    decoded, x = pyquant.dequantize(a), floats(len(w), w.shape[1], seed=1).reshape(1, -1)
    for variant, (b,) in _forms(x, vary):
        others = {"np.dot": lambda b=b: decoded @ _float32(b)}
        yield Pair(variant, partial(pyquant.vec_dot, a, b, isa=isa), others)
    for format in dict.fromkeys([w.format, "q8_0"]):
        b = QTensor(weights(format, w.shape).data, format, w.size)
        ours = partial(pyquant.vec_dot, a, b, isa=isa)
        yield Pair(f"{format} row", ours, {"np.dot": partial(np.dot, decoded, x[0])})


def linear(w: QTensor, isa: str, peer: ggml.Ggml, vary: bool) -> Iterator[Pair]:
    decoded, packed, theirs = pyquant.dequantize(w), pyquant.pack(w, isa=isa), _for_ggml(w)
    multiply = partial(pyquant.linear, isa=isa, threads=1)
    for batch in (1, 3, 13, 41, 131) if w.size < 1e6 else (1, 13) if w.size < 1e8 else (1,):
        x = floats(batch, w.shape[1], seed=1)
        numpy = {"NumPy": partial(np.matmul, x, decoded.T)}
        graphs = peer.graphs(x, theirs)
        yield Pair(f"batch {batch}, packed", partial(multiply, x, packed), {**numpy, **graphs})
        yield Pair(f"batch {batch}, unpacked", partial(multiply, x, w), {**numpy, **graphs})
        yield Pair(
            f"batch {batch}, float32 activations", partial(multiply, x, w, activations="float32"), numpy
        )
    for variant, x in _forms(floats(13, w.shape[1]), vary) if vary else ():
        others = {"NumPy": lambda x=x: _float32(x) @ decoded.T}
        yield Pair(f"batch 13, {variant}", partial(multiply, x, packed), others)


def pack(w: QTensor, isa: str, peer: ggml.Ggml, vary: bool) -> Iterator[Pair]:
    copy = {"a plain copy": w.data.copy}
    yield Pair("pack", partial(pyquant.pack, w, isa=isa, threads=1), copy)
    yield Pair("unpack", pyquant.pack(w, isa=isa).unpack, copy)


def analysis(w: QTensor, isa: str, peer: ggml.Ggml, vary: bool) -> Iterator[Pair]:
    def by_hand(x: Array) -> object:
        a, b = _float32(x).ravel(), decoded.ravel()
        error = np.abs(a - b)
        return error @ error, error.max(), np.percentile(error, [50, 95]), a @ b, a @ a, b @ b

    if isa != pyquant.isas()[0]:  # these calls take no isa
        return
    decoded = pyquant.dequantize(w)
    for variant, x in _forms(floats(*w.shape), vary):
        yield Pair(
            f"error_stats, {variant}", partial(pyquant.error_stats, x, w), {"NumPy": partial(by_hand, x)}
        )
        if w.format == "q4_0":  # this one takes no format either
            same = x.copy()
            yield Pair(
                f"compare, {variant}",
                partial(pyquant.compare, x, same),
                {"NumPy": partial(np.allclose, x, same)},
            )


CALLS = {call.__name__: call for call in (quantize, dequantize, vec_dot, linear, pack, analysis)}


def main() -> None:
    isas = [isa for isa in pyquant.isas() if isa in (pyquant.isas()[0], "avx2")]
    filters = {"call": [*CALLS], "size": [*SIZES], "format": [*FORMATS], "isa": isas}
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    for option, choices in filters.items():
        parser.add_argument(f"--{option}", type=comma_list, default=choices, help=",".join(choices))
    parser.add_argument("--top", type=int, default=40, help="how many gaps to list")
    args = parser.parse_args()
    for option, choices in filters.items():
        if not set(getattr(args, option)) <= set(choices):
            parser.error(f"--{option} takes {', '.join(choices)}")

    rows = []
    groups = list(itertools.product(args.size, args.format, args.isa, args.call))
    with threadpool_limits(1), progress("Sweeping") as report:
        for done, (size, format, isa, call) in enumerate(groups):
            report(done, len(groups))
            w = weights(format, (SIZES[size][0], SIZES[size][1] or max(32, FORMATS[format].block_size)))
            for pair in CALLS[call](
                w, isa, ggml.load("avx2" if isa == "avx2" else "native"), size == "small"
            ):
                seconds = race({"pyquant": pair.ours, **pair.others}, rounds=3, sample=0.0005)
                ours, best = seconds.pop("pyquant"), min(seconds, key=seconds.__getitem__)
                theirs = seconds[best] * pair.scale
                names = call, pair.variant, format, isa, "{}x{}".format(*w.shape), best
                rows.append((theirs / ours, *names, digits(ours * 1e6), digits(theirs * 1e6)))
    header = ["call", "variant", "format", "isa", "shape", "alternative", "ours, us", "theirs, us", "ratio"]
    print_table(header, ([*row, f"{ratio:.2f}"] for ratio, *row in sorted(rows)[: args.top]), left=6)
    print(f"{sum(row[0] < 1 for row in rows)} of {len(rows)} cases are slower than their alternative")


if __name__ == "__main__":
    main()
