"""Every speed target. A floor or a goal is a ratio: the fastest peer's time over ours."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from . import contests as c

Shapes = Sequence[tuple[int, int]]


class Target(NamedTuple):
    section: str
    title: str
    contest: Callable[[c.Case], c.Contest]
    formats: Sequence[str]
    floor: float | None
    goal: float | None
    shapes: Shapes  # a quick run takes the first that suits the format
    batches: Sequence[int] = (1,)
    build: str = "native"  # "avx2" sets our avx2 path against ggml built for AVX2
    floor_share: float | None = None  # this share of the machine's limit also meets the floor
    goal_share: float | None = None


BITS_4_5 = ["q4_0", "q4_1", "q5_0", "q5_1"]
K_QUANTS = ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]
COMMON = ["q4_0", "q8_0", "q4_k", "q6_k"]
MAIN = ["q4_0", "q8_0", *K_QUANTS, "iq4_xs"]  # the formats of most published models
GRIDS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
LOW_BIT = [*GRIDS, "tq1_0", "tq2_0", "q1_0", "nvfp4"]

# A format takes the shapes whose rows its blocks divide.
ROWS = [(1, length) for length in (576, 896, 2304, 4096, 11008, 14336)]
IN_CACHE, SQUARE = [(32, 4096)], [(4096, 4096)]
IN_L2 = [(576, 576), (448, 896), (192, 2304), (64, 11008)]
LAYERS = [(2048, 2304), (576, 576), (4864, 896), (1024, 11008), (1024, 14336)]
EXPERT = [(768, 2048)]

# The geometric mean of the MAIN formats' cases in these, on each ISA.
LINEAR_MEAN_FLOOR, LINEAR_MEAN_GOAL = 1.4, 1.7

_weighted = partial(c.quantize, importance=True)
_from_memory = partial(c.linear, from_memory=True)

REGIMES = _MEMORY, _L2, _SMALL, _LARGE = [
    Target(
        "memory",
        "linear, one row from memory",
        _from_memory,
        MAIN,
        1.1,
        None,
        LAYERS[:4],
        floor_share=0.9,
        goal_share=0.95,
    ),
    Target("l2", "linear, one row in L2", c.linear, MAIN, 1.0, 1.3, IN_L2),
    Target(
        "small", "linear, batch 4 to 32", c.linear, MAIN, 1.1, 1.7, LAYERS[:4], (4, 8, 32), floor_share=0.75
    ),
    Target("large", "linear, batch 128 and up", c.linear, MAIN, 1.25, 2, LAYERS, (128,), floor_share=0.75),
]

_ON_BOTH_ISAS = [
    Target("quantize", "quantize", c.quantize, BITS_4_5, 5, 10, IN_CACHE),
    Target("quantize", "quantize", c.quantize, ["q8_0"], 1.5, 2, IN_CACHE),
    Target("quantize", "quantize", c.quantize, ["mxfp4", "q2_0"], None, None, IN_CACHE),
    *(
        Target("search", title, contest, formats, floor, goal, IN_CACHE)
        for title, contest in (("quantize", c.quantize), ("quantize with importance", _weighted))
        for formats, floor, goal in (
            (["q2_k", "q4_k", "q5_k", "q6_k"], 10, 20),
            (["q3_k"], 6, 20),
            (["iq4_nl", "iq4_xs"], 10, 20),
        )
    ),
    Target("search", "quantize with importance", _weighted, BITS_4_5, 5, 10, IN_CACHE),
    Target("low-bit", "quantize", c.quantize, ["tq1_0", "tq2_0", "q1_0", "nvfp4"], 5, 10, IN_CACHE),
    Target("low-bit", "quantize with importance", _weighted, GRIDS, 5, 10, [(16, 2304)]),
    Target(
        "dequantize",
        "dequantize",
        c.dequantize,
        [*BITS_4_5, *MAIN[1:], "iq4_nl", "mxfp4", "q2_0"],
        1,
        5,
        IN_CACHE,
    ),
    Target("low-bit", "dequantize", c.dequantize, LOW_BIT, 2, 5, IN_CACHE),
    Target("dot", "dot", c.dot, [*BITS_4_5, "iq4_nl", "mxfp4"], 1.2, 2, ROWS),
    Target("dot", "dot", c.dot, ["q8_0"], 1.0, 2, ROWS),
    Target("dot", "dot", c.dot, [*K_QUANTS, "iq4_xs"], 1.0, 1.5, ROWS),
    _MEMORY,
    _L2,
    _SMALL,
    _LARGE._replace(formats=["q4_0", "q4_k"], floor=1.7),
    _LARGE._replace(formats=[name for name in MAIN if name not in ("q4_0", "q4_k")]),
    _MEMORY._replace(
        section="low-bit",
        formats=LOW_BIT,
        floor=1.0,
        goal=1.5,
        shapes=LAYERS[:1],
        floor_share=None,
        goal_share=None,
    ),
    _LARGE._replace(
        section="low-bit", formats=LOW_BIT, floor=1.1, goal=1.5, shapes=LAYERS[:1], floor_share=None
    ),
    Target(
        "python", "vec_dot with a q8_0 row", partial(c.python_dot, quantized=True), ["q4_0"], 1.5, 2, ROWS
    ),
    Target("python", "vec_dot with floats", partial(c.python_dot, quantized=False), ["q4_0"], 1.5, 2, ROWS),
    Target("python", "one row of float32 activations", c.float_row_from_memory, COMMON, 2, 4, SQUARE),
    Target("experts", "experts", c.experts, ["q4_0", "q4_k"], 1.3, 2, EXPERT, (1, 512)),
    Target(
        "threads",
        "two threads, against one",
        partial(c.threads, count=2),
        ["q4_0", "q4_k"],
        1.7,
        1.9,
        SQUARE,
        (128,),
    ),
]

_ON_THE_DEFAULT_ISA = [
    Target(
        "unpacked",
        "unpacked weights",
        partial(c.linear, packed=False),
        COMMON,
        1,
        None,
        LAYERS[:1],
        (1, 8, 128),
    ),
    Target(
        "threads",
        "default threads, against one",
        partial(c.threads, count=None),
        ["q4_0"],
        0.95,
        None,
        [(576, 576), (3072, 768)],
        (1, 32),
    ),
    Target(
        "rivals",
        "against the fastest rival",
        c.beside_everyone,
        ["q4_0"],
        None,
        None,
        SQUARE,
        (1, 8, 32, 512),
    ),
    Target("python", "quantize one block", c.python_quantize, ["q4_0"], None, None, [(1, 32)]),
    Target("python", "small w @ x", c.python_matvec, ["q4_0"], None, None, [(64, 128)]),
    # These two have an allowance in place of a peer.
    Target(
        "allowances",
        "import, after NumPy",
        partial(c.import_time, allowed=0.020),
        ["q4_0"],
        1,
        None,
        IN_CACHE,
    ),
    Target("allowances", "build from source", partial(c.build_time, allowed=75), ["q4_0"], 1, None, IN_CACHE),
]

TARGETS = [*_ON_BOTH_ISAS, *_ON_THE_DEFAULT_ISA, *(target._replace(build="avx2") for target in _ON_BOTH_ISAS)]
SECTIONS = list(dict.fromkeys(target.section for target in TARGETS))
