"""What is timed. A contest is our call and its peers', doing the same work, checked before it is returned."""

import ctypes
import functools
import math
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import pyquant
from pyquant import QTensor
from pyquant._native import ffi, lib
from pyquant.core.arrays import FLOAT32, UINT8, Array, empty
from pyquant.core.registry import FORMATS, activation_format_for, find_isa

from . import ggml, machine, rivals
from .machine import Run
from .peer import ROOT

BEYOND_CACHE = 300_000_000  # bytes
_DISTINCT_ROWS = 67  # large matrices repeat these; a prime, so that a misplaced row shows
_DOT_CALLS = 2000


class Case(NamedTuple):
    format: str
    isa: str
    build: str  # of ggml
    shape: tuple[int, int]
    batch: int


class Contest(NamedTuple):
    ours: Run
    peers: Mapping[str, Run]  # the fastest counts
    unit: str  # a rate, or a time
    work: float = 1  # per run: billions of the rate's unit, or calls
    limits: Mapping[str, Run] = {}  # the machine doing nothing but the reads, writes or multiplies
    self_timed: bool = False  # the runs return their seconds


def floats(rows: int, columns: int, seed: int = 0) -> Array:
    distinct = np.random.default_rng(seed).normal(0, 0.02, (min(rows, _DISTINCT_ROWS), columns))
    out = empty((rows, columns), FLOAT32)
    return np.take(distinct.astype(FLOAT32), np.arange(rows), axis=0, out=out, mode="wrap")


def importance_for(columns: int) -> Array:
    return np.random.default_rng(2).gamma(2, size=columns).astype(FLOAT32)


@functools.lru_cache(maxsize=1)
def weights(format: str, shape: tuple[int, int]) -> QTensor:
    importance = importance_for(shape[1]) if FORMATS[format].needs_importance else None
    distinct = pyquant.quantize(
        floats(min(shape[0], _DISTINCT_ROWS), shape[1]), format, importance=importance
    ).data
    out = empty(FORMATS[format].data_shape(shape), UINT8)
    return QTensor(np.take(distinct, np.arange(shape[0]), axis=0, out=out, mode="wrap"), format, shape)


def product(x: Array, w: QTensor) -> Array:
    """`x @ w.T` by NumPy, for `w` from `weights`."""
    distinct = x @ pyquant.dequantize(w[:_DISTINCT_ROWS], isa="scalar").T
    return np.take(distinct, np.arange(len(w)), axis=-1, mode="wrap")


def checked(contest: Contest, expected: Any, tolerance: float = 0) -> Contest:
    """`contest`, if every side's result is `expected`: exactly, or to a tolerance relative to its norm."""
    for name, run in {"pyquant": contest.ours, **contest.peers}.items():
        result = run()
        actual = result.data if isinstance(result, QTensor) else result
        if tolerance:
            right = bool(np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected))
        else:
            right = np.array_equal(actual, expected)
        if not right:
            raise AssertionError(f"{name} gave a wrong result")
    return contest


# ---- Quantizing and decoding


def _quantizer(case: Case, x: Array, **options: Any) -> Run:
    out = empty(FORMATS[case.format].data_shape(x.shape), UINT8)
    return partial(pyquant.quantize, x, case.format, out=out, isa=case.isa, threads=1, **options)


def quantize(case: Case, importance: bool = False) -> Contest:
    x, peer = floats(*case.shape), ggml.load(case.build)
    weighting = importance_for(case.shape[1]) if importance else None
    ours = _quantizer(case, x, method="ggml", importance=weighting)
    chunk = peer.quantizer(x, case.format, weighting)
    contest = checked(Contest(ours, {"ggml": chunk}, "G weights/s", x.size / 1e9), chunk().copy())
    if case.format != "q8_0":
        return contest
    # The vector path rounds ties to even, so its bytes are not quite the same.
    vector = peer.vector_quantizer(x, FORMATS["q8_0"].ggml_type)
    if np.mean(vector() != chunk()) > 1e-3:
        raise AssertionError("ggml's vector path gave a wrong result")
    return contest._replace(peers={"ggml vector": vector})


def dequantize(case: Case) -> Contest:
    q, out = weights(case.format, case.shape), empty(case.shape, FLOAT32)
    ours = partial(pyquant.dequantize, q, out=out, isa=case.isa, threads=1)
    peer = ggml.load(case.build).decoder(q)
    fill = partial(ctypes.memset, out.ctypes.data, 1, out.nbytes)
    contest = Contest(ours, {"ggml": peer}, "G weights/s", q.size / 1e9, {"memset": fill})
    return checked(contest, peer().copy())


# ---- Products


def dot(case: Case) -> Contest:
    """Both sides in a C loop. Ours goes through dispatch on each call; ggml's kernel is called directly."""
    a = weights(case.format, case.shape)[:1]
    x = floats(1, a.size, seed=1) + pyquant.dequantize(a)  # correlated, so that the sum does not cancel
    b = pyquant.quantize(x, (activation_format_for(a._spec) or FORMATS["q8_0"]).name)
    kernel, row, row_format = ggml.load(case.build).dot_kernel(case.format, x)
    pointers = ffi.addressof(lib, "pq_dot"), a._describe(), b._describe()
    our_dot, *matrices = (int(ffi.cast("uintptr_t", pointer)) for pointer in pointers)
    ours = partial(machine.loops().repeat_our_dot, our_dot, find_isa(case.isa), *matrices, _DOT_CALLS)
    ours.__dict__["keep_alive"] = a, b, pointers
    rows = (array.ctypes.data_as(ctypes.c_void_p) for array in (a.data, row))
    peer = partial(machine.loops().repeat_ggml_dot, kernel, a.size, *rows, _DOT_CALLS)
    return checked(Contest(ours, {f"ggml with {row_format}": peer}, "ns", _DOT_CALLS), product(x, a), 0.005)


def _linear(case: Case, x: Array, matrices: list[Any], threads: int | None = 1) -> Run:
    linear, isa = pyquant.linear, case.isa

    def run() -> Any:
        for w in matrices:
            y = linear(x, w, isa=isa, threads=threads)
        return y

    return run


def _operands(case: Case) -> tuple[Array, QTensor]:
    return floats(case.batch, case.shape[1], seed=1), weights(case.format, case.shape)


def _product_contest(ours: Run, peers: Mapping[str, Run], x: Array, w: QTensor, calls: int = 1) -> Contest:
    return checked(Contest(ours, peers, "GOP/s", 2 * len(x) * w.size * calls / 1e9), product(x, w), 0.02)


def linear(case: Case, packed: bool = True, from_memory: bool = False) -> Contest:
    """Packed weights meet the fastest of ggml's layouts, and unpacked ones its plain layout."""
    x, w = _operands(case)
    copies = math.ceil(BEYOND_CACHE / w.nbytes) if from_memory else 1
    # As in a model, ggml's cost to start a graph is shared among many small products.
    repeats = 16 if copies * case.batch * w.size < 1e7 else 1
    matrices = [pyquant.pack(w, isa=case.isa) if packed else w[np.arange(len(w))] for _ in range(copies)]
    graphs = ggml.load(case.build).graphs(x, w, copies, repeats)
    peers = graphs if packed else {"ggml plain": graphs["ggml plain"]}
    contest = _product_contest(_linear(case, x, matrices * repeats), peers, x, w, copies * repeats)
    if not from_memory:
        return contest._replace(limits=machine.int8_peak(case.isa, round(contest.work * 1e9)))
    memory = empty((copies * w.nbytes,), UINT8)
    memory.fill(1)
    return contest._replace(unit="GB/s", work=memory.nbytes / 1e9, limits=machine.readers(memory))


def experts(case: Case, count: int = 64, used: int = 8) -> Contest:
    """Against ggml_mul_mat_id. One token takes other experts on each call, so that they come from memory."""
    x, w = _operands(case)
    stack = QTensor(np.tile(w.data, (count, 1, 1)), w.format, (count, *w.shape))
    random, calls = np.random.default_rng(3), count // used * 2 if case.batch == 1 else 1
    choices = [
        np.argsort(random.random((case.batch, count)))[:, :used].astype(np.int32) for _ in range(calls)
    ]
    packed = pyquant.pack(stack, isa=case.isa)

    def ours() -> Array:
        return [pyquant.linear(x, packed, experts=ids, isa=case.isa, threads=1) for ids in choices][-1]

    peers = ggml.load(case.build).graphs(x, stack, routes=choices)
    contest = Contest(ours, peers, "GOP/s", 2 * len(x) * w.size * used * calls / 1e9)
    return checked(contest, product(x, w)[:, None].repeat(used, axis=1), 0.02)


def threads(case: Case, count: int | None) -> Contest:
    x, w = _operands(case)
    packed = [pyquant.pack(w, isa=case.isa)]
    contest = _product_contest(
        _linear(case, x, packed, count), {"one thread": _linear(case, x, packed)}, x, w
    )
    return contest._replace(
        limits=machine.int8_peak_on(case.isa, count, round(contest.work * 1e9)) if count else {}
    )


def _numpy(x: Array, w: QTensor) -> dict[str, Run]:
    return {"NumPy float32": partial(np.matmul, x, pyquant.dequantize(w).T)}


def float_row_from_memory(case: Case) -> Contest:
    """Both sides go through as many separate matrices, enough that ours do not fit in cache."""
    (x,), w = _operands(case)
    copies = math.ceil(BEYOND_CACHE / 3 / w.nbytes)
    ours = [pyquant.pack(w, isa=case.isa) for _ in range(copies)]
    decoded = [pyquant.dequantize(w) for _ in range(copies)]
    multiply = partial(pyquant.linear, x, activations="float32", isa=case.isa, threads=1)
    peers = {"NumPy float32": lambda: [matrix @ x for matrix in decoded][-1]}
    return _product_contest(lambda: list(map(multiply, ours))[-1], peers, x[None], w, copies)


def beside_everyone(case: Case) -> Contest:
    x, w = _operands(case)
    peers = {"ONNX Runtime": rivals.onnx_runtime(x, w), "PyTorch int4": rivals.pytorch(x, w), **_numpy(x, w)}
    peers.update(ggml.load(case.build).graphs(x, w))
    return _product_contest(_linear(case, x, [pyquant.pack(w, isa=case.isa)]), peers, x, w)


# ---- The cost of a call from Python


def python_dot(case: Case, quantized: bool) -> Contest:
    a = weights(case.format, case.shape)[0]
    decoded, x = floats(2, a.size, seed=1)
    x += pyquant.dequantize(a, out=decoded)
    dot, numpy_dot, isa = getattr(pyquant, f"vec_dot_{a.format}"), np.dot, case.isa
    b = pyquant.quantize(x, "q8_0") if quantized else x
    contest = Contest(lambda: dot(a, b, isa=isa), {"np.dot": lambda: numpy_dot(decoded, x)}, "ns")
    return checked(contest, decoded @ x, 0.005)


def python_quantize(case: Case) -> Contest:
    x = floats(*case.shape)[0]
    contest = Contest(partial(pyquant.quantize, x, case.format), {}, "ns")
    yardstick = {"np.dot of 4096": partial(np.dot, *floats(2, 4096))}
    return checked(contest, pyquant.quantize(x, case.format, isa="scalar").data)._replace(peers=yardstick)


def python_matvec(case: Case) -> Contest:
    (x,), w = _operands(case)
    decoded = pyquant.dequantize(w)
    return checked(Contest(lambda: w @ x, {"NumPy float32": lambda: decoded @ x}, "ns"), decoded @ x, 0.02)


def import_time(case: Case, allowed: float) -> Contest:
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode

    def ours() -> float:
        script = "import time, numpy; t = time.perf_counter(); import pyquant; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment))

    return Contest(ours, {"allowed": lambda: allowed}, "ms", self_timed=True)


def build_time(case: Case, allowed: float) -> Contest:
    @functools.cache  # once is enough
    def build() -> float:
        with tempfile.TemporaryDirectory() as folder:
            # In a copy, since a build in the checkout would reuse the objects of the last.
            for name in ("csrc", "pyquant"):
                shutil.copytree(ROOT / name, os.path.join(folder, name))
            for name in ("setup.py", "pyproject.toml", "README.md"):
                shutil.copy(ROOT / name, folder)
            command = [sys.executable, "setup.py", "-q", "build_ext"]
            environment = {**os.environ, "CCACHE_DISABLE": "1"}
            run = partial(subprocess.run, command, cwd=folder, env=environment, check=True)
            return timeit.timeit(run, number=1)

    return Contest(build, {"allowed": lambda: allowed}, "s", self_timed=True)
