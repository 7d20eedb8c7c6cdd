"""Every speed target. A floor or a goal is a ratio: the fastest peer's time over ours."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from . import contests as c
from .ggml import GGML_FORMATS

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
    mean_floor: float | None = None  # for the geometric mean over the target's cases
    floor_share: float | None = None  # this share of the machine's limit also meets the floor
    goal_share: float | None = None


Q4_0, Q8_0, OTHER_4_5 = ["q4_0"], ["q8_0"], ["q4_1", "q5_0", "q5_1"]
BITS_4_5 = Q4_0 + OTHER_4_5
FIRST_FIVE = BITS_4_5 + Q8_0
LATER = [name for name in GGML_FORMATS if name not in FIRST_FIVE]
REST = [name for name in LATER if name != "q4_k"]
SEARCHING = ["q2_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
COMMON = ["q4_0", "q8_0", "q4_k", "q6_k"]

ROW, IN_CACHE, FAR_BEYOND_CACHE = [(1, 4096)], [(32, 4096)], [(c.BEYOND_CACHE // 4 // 4096, 4096)]
IN_L2 = [(576, 576), (768, 768)]
SQUARE = [(4096, 4096)]
LAYERS = [*SQUARE, (576, 576), (3072, 768)]
ALL_LAYERS = [*LAYERS, (14336, 4096)]

_weighted = partial(c.quantize, importance=True)
_unpacked = partial(c.linear, packed=False)

# fmt: off
_CODEC = [
    Target("quantize", "quantize", c.quantize, BITS_4_5, 5, 10, IN_CACHE),
    Target("quantize", "quantize", c.quantize, Q8_0, 1.5, 2, IN_CACHE),
    Target("quantize", "quantize", c.quantize, ["mxfp4", "q2_0"], None, None, IN_CACHE),
    Target("quantize", "quantize", c.quantize, BITS_4_5, 3, 5, IN_CACHE, build="avx2"),
    Target("quantize", "quantize from memory, against reading", c.quantize_from_memory, FIRST_FIVE, 0.7, None,
           FAR_BEYOND_CACHE),
    *(Target("quantize", f"quantize {dtype}, against float32", partial(c.quantize_narrow, dtype=dtype),
             COMMON, 1, None, IN_CACHE) for dtype in ("float16", "bfloat16")),
    *(Target("search", title, contest, formats, floor * part, 20 * part, IN_CACHE, build=build)
      for build, part in (("native", 1), ("avx2", 0.5))
      for title, contest, formats, floor in (
          ("quantize", c.quantize, SEARCHING, 10),
          ("quantize", c.quantize, ["q3_k"], 5),
          ("quantize with importance", _weighted, BITS_4_5 + SEARCHING, 10),
          ("quantize with importance", _weighted, ["q3_k"], 5))),
    Target("dequantize", "dequantize", c.dequantize, BITS_4_5, 3, 5, IN_CACHE),
    Target("dequantize", "dequantize", c.dequantize, Q8_0, 1, None, IN_CACHE, goal_share=1),
    Target("dequantize", "dequantize", c.dequantize, LATER, 1, 5, IN_CACHE, mean_floor=3),
    Target("dot", "dot", c.dot, FIRST_FIVE, 1.3, 2, ROW),
    Target("dot", "dot", c.dot, LATER, 1.1, 1.5, ROW),
    Target("dot", "dot", c.dot, FIRST_FIVE, 1.1, 1.5, ROW, build="avx2"),
]

REGIMES = [
    Target("memory", "linear, one row from memory", partial(c.linear, from_memory=True), (), None, None,
           LAYERS, floor_share=0.9, goal_share=0.95),
    Target("l2", "linear, one row in L2", c.linear, (), None, None, IN_L2),
    Target("small", "linear, batch 4 to 32", c.linear, (), None, None, LAYERS, (4, 8, 32)),
    Target("large", "linear, batch 128 and up", c.linear, (), None, None, LAYERS, (128,)),
]
_LINEAR = [  # formats, build, then the floors and the goals of the four regimes
    (Q4_0,       "native", (1.7, 2,   2.5, 3),   (2, 3, 3.5, 3.5)),
    (OTHER_4_5,  "native", (1.5, 2,   2.5, 3),   (None,) * 4),
    (Q8_0,       "native", (1.3, 1.3, 2,   3),   (None,) * 4),
    (["q4_k"],   "native", (1.7, 1.5, 2,   1.8), (2,) * 4),
    (REST,       "native", (1.4, 1.3, 2,   1.5), (2,) * 4),
    (FIRST_FIVE, "avx2",   (1.3,) * 4,           (2,) * 4),
]

_OTHERS = [
    Target("unpacked", "unpacked, from memory", partial(_unpacked, from_memory=True), FIRST_FIVE, 1.3, None,
           SQUARE, floor_share=0.9),
    Target("unpacked", "unpacked, in L2", _unpacked, FIRST_FIVE, 1.3, None, IN_L2),
    Target("unpacked", "unpacked, batches", _unpacked, FIRST_FIVE, 1.3, None, LAYERS[:2], (2, 8, 32, 128)),
    Target("unpacked", "unpacked, against packed", c.unpacked_beside_packed, FIRST_FIVE, 0.87, None,
           LAYERS[:2], (128,)),
    Target("threads", "two threads, against one", partial(c.threads, count=2), ["q4_0", "q4_k"], 1.7, None,
           SQUARE, (32, 512)),
    Target("threads", "default threads, against one (5% for noise)", partial(c.threads, count=None), Q4_0,
           0.95, None, [(576, 576), (64, 128), (3072, 768)], (1, 8, 32)),
    Target("rivals", "against the fastest rival", c.beside_everyone, Q4_0, None, None, SQUARE,
           (1, 8, 32, 512)),
    Target("python", "vec_dot with a q8_0 row", partial(c.python_dot, rounded=True), Q4_0, 1.5, 2, ROW),
    Target("python", "vec_dot with floats", partial(c.python_dot, rounded=False), Q4_0, 1.5, 2, ROW),
    Target("python", "quantize one block", c.python_quantize, Q4_0, 1 / 3, None, [(1, 32)]),
    Target("python", "small w @ x", c.python_matvec, Q4_0, 0.5, None, [(64, 128)]),
    Target("python", "one row of float32 activations", partial(c.beside_numpy, activations="float32"), COMMON,
           2, None, [*SQUARE, (3072, 768)]),
    Target("python", "unpacked at batch 40", c.beside_numpy, COMMON, 2, None, [*SQUARE, (3072, 768)], (40,)),
    Target("python", "import, after NumPy", partial(c.import_time, allowed=0.020), Q4_0, 1, None, ROW),
    Target("build", "build from source", partial(c.build_time, allowed=120), Q4_0, 1, None, ROW),
]
# fmt: on


def _linear_targets() -> list[Target]:
    targets = []
    for index, regime in enumerate(REGIMES):
        for formats, build, floors, goals in _LINEAR:
            target = regime._replace(formats=formats, build=build, floor=floors[index], goal=goals[index])
            if formats is Q4_0 and regime.shapes is LAYERS:  # the headline gets the long cases too
                longer = (512,) if regime.section == "large" else ()
                target = target._replace(shapes=ALL_LAYERS, batches=(*regime.batches, *longer))
            targets.append(target)
    return targets


TARGETS = _CODEC + _linear_targets() + _OTHERS
SECTIONS = list(dict.fromkeys(target.section for target in TARGETS))
