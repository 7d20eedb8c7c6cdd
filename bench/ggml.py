"""The peer's quantizers, decoders, dots and graphs, through ctypes."""

import ctypes
import functools
import mmap
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from pyquant import QTensor
from pyquant.core.arrays import FLOAT32, UINT8, Array, empty
from pyquant.core.registry import FORMATS

from .peer import library

GGML_FORMATS = [name for name, spec in FORMATS.items() if spec.ggml_type is not None]

_F32, _I32 = 0, 26
_NUMPY_HUGE_PAGES = 4 << 20  # NumPy asks Linux for huge pages from this many bytes
_RowFunction = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
_SILENCE = ctypes.CFUNCTYPE(None)(lambda: None)


class _Traits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_size", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", _RowFunction),
    )


class _CpuTraits(ctypes.Structure):
    _fields_ = (("from_float", _RowFunction), ("vec_dot", c_void_p), ("vec_dot_type", c_int))


class _ContextParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "version": (c_char_p,),
    "log_set": (None, _P, _P),
    "row_size": (c_size_t, c_int, c_int64),
    "get_type_traits": (POINTER(_Traits), c_int),
    "get_type_traits_cpu": (POINTER(_CpuTraits), c_int),
    "quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "init": (_P, _ContextParams),
    "free": (None, _P),
    "new_tensor_2d": (_P, _P, c_int, c_int64, c_int64),
    "new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "get_data": (_P, _P),
    "mul_mat": (_P, _P, _P, _P),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "build_forward_expand": (None, _P, _P),
    "backend_cpu_init": (_P,),
    "backend_cpu_set_n_threads": (None, _P, c_int),
    "backend_cpu_buffer_type": (_P,),
    "backend_cpu_reg": (_P,),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_get_device": (_P, _P),
    "backend_supports_op": (c_bool, _P, _P),
    "backend_buft_name": (c_char_p, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_get_alloc_size": (c_size_t, _P, _P),
    "backend_buffer_get_size": (c_size_t, _P),
    "backend_buffer_free": (None, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_plan_create": (_P, _P, _P),
    "backend_graph_plan_compute": (c_int, _P, _P),
    "backend_graph_plan_free": (None, _P, _P),
}


class _Functions:
    """`ggml_<name>` as an attribute."""

    def __init__(self, build: str) -> None:
        path = library(build)
        if not path.exists():
            print(f"no {path}; run `python -m bench.peer`, or set PYQUANT_PEER", file=sys.stderr)
            raise SystemExit(2)
        # Two builds share the libggml-base that loads first. ggml compiles that one for the baseline CPU.
        self._library = ctypes.CDLL(str(path))

    def __getattr__(self, name: str) -> Any:
        function = self._library[f"ggml_{name}"]
        function.restype, *function.argtypes = _SIGNATURES[name]
        setattr(self, name, function)
        return function


def _bound(function: Any, *arguments: Any, result: Array) -> Callable[[], Array]:
    """A call whose arrays are already pointers, so that ctypes adds as little as it can."""
    ready = [a.ctypes.data_as(_P) if isinstance(a, np.ndarray) else a for a in arguments]

    def run() -> Array:
        function(*ready)
        return result

    return run


class Ggml:
    """One build of the peer, on one thread."""

    def __init__(self, build: str) -> None:
        self.c = c = _Functions(build)
        c.log_set(_SILENCE, None)
        self.backend = c.backend_cpu_init()
        c.backend_cpu_set_n_threads(self.backend, 1)
        # Plain weights get llamafile's sgemm and the tiled path; the extras are repacking, AMX and the like.
        self.layouts = {"plain": c.backend_cpu_buffer_type()}
        address = c.backend_reg_get_proc_address(c.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        for extra in ctypes.CFUNCTYPE(POINTER(_P), _P)(address)(c.backend_get_device(self.backend)):
            if not extra:
                break
            self.layouts[c.backend_buft_name(extra).decode().lower().removeprefix("cpu_")] = extra

    def quantizer(self, x: Array, format: str, importance: Array | None = None) -> Callable[[], Array]:
        """`ggml_quantize_chunk`, which writes model files, on a contiguous float32 matrix."""
        out = empty(FORMATS[format].data_shape(x.shape), UINT8)
        kind = FORMATS[format].ggml_type
        return _bound(self.c.quantize_chunk, kind, x, out, 0, *x.shape, importance, result=out)

    def vector_quantizer(self, x: Array, kind: int | None) -> Callable[[], Array]:
        """The CPU backend's quantizer, which rounds activations."""
        out = empty((len(x), self.c.row_size(kind, x.shape[1])), UINT8)
        return _bound(self.c.get_type_traits_cpu(kind)[0].from_float, x, out, x.size, result=out)

    def decoder(self, q: QTensor) -> Callable[[], Array]:
        out = empty(q.shape, FLOAT32)
        to_float = self.c.get_type_traits(FORMATS[q.format].ggml_type)[0].to_float
        return _bound(to_float, q.data, out, q.size, result=out)

    def dot_kernel(self, format: str, x: Array) -> tuple[int, Array, str]:
        """The kernel's address, `x` as the kind of row that it takes, and that kind's name."""
        traits = self.c.get_type_traits_cpu(FORMATS[format].ggml_type)[0]
        name = self.c.get_type_traits(traits.vec_dot_type)[0].name.decode()
        return traits.vec_dot, self.vector_quantizer(x, traits.vec_dot_type)(), name

    def graphs(
        self, x: Array, w: QTensor, copies: int = 1, repeats: int = 1, routes: Sequence[Array] = ()
    ) -> dict[str, "Graph"]:
        """A graph for each layout of the weights that this build can multiply."""
        graphs = {
            name: Graph(self, kind, x, w, copies, repeats, routes) for name, kind in self.layouts.items()
        }
        return {f"ggml {name}": graph for name, graph in graphs.items() if graph.supported}


class Graph:
    """`x @ w.T` on each of `copies` separate matrices, `repeats` times over, planned once as one graph.

    With `routes`, `w` is a stack of experts, and there is one product for each array of their ids.
    """

    def __init__(
        self,
        ggml: Ggml,
        layout: int,
        x: Array,
        w: QTensor,
        copies: int,
        repeats: int,
        routes: Sequence[Array],
    ) -> None:
        self.c, self.backend = c, backend = ggml.c, ggml.backend
        nodes, (rows, columns) = copies * repeats + 2 * len(routes), w.shape[-2:]
        stored, working = (c.init(_ContextParams(2048 * (nodes + 16), None, True)) for _ in range(2))
        kind = FORMATS[w.format].ggml_type
        ids = [c.new_tensor_2d(working, _I32, *route.shape[::-1]) for route in routes]
        if routes:
            weights = [c.new_tensor_3d(stored, kind, columns, rows, len(w))]
            tokens = c.new_tensor_3d(working, _F32, columns, 1, len(x))
            products = [c.mul_mat_id(working, weights[0], tokens, chosen) for chosen in ids]
        else:
            weights = [c.new_tensor_2d(stored, kind, columns, rows) for _ in range(copies)]
            tokens = c.new_tensor_2d(working, _F32, columns, len(x))
            products = [c.mul_mat(working, matrix, tokens) for matrix in weights * repeats]
        buffer = c.backend_alloc_ctx_tensors_from_buft(stored, layout)
        for owned in buffer, c.backend_alloc_ctx_tensors_from_buft(working, ggml.layouts["plain"]):
            weakref.finalize(self, c.backend_buffer_free, owned)
        for context in stored, working:
            weakref.finalize(self, c.free, context)
        self.supported = c.backend_supports_op(backend, products[0])
        if not self.supported:
            return

        first = c.get_data(weights[0])
        if w.nbytes >= _NUMPY_HUGE_PAGES and hasattr(mmap, "MADV_HUGEPAGE"):  # the pages that ours get
            start, size = _P(first - first % mmap.PAGESIZE), c_size_t(c.backend_buffer_get_size(buffer))
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
        c.backend_tensor_set(weights[0], w.data.ctypes.data, 0, w.nbytes)
        for matrix in weights[1:]:  # far quicker than repacking each
            ctypes.memmove(c.get_data(matrix), first, c.backend_buffer_get_alloc_size(buffer, matrix))
        for tensor, array in zip([tokens, *ids], [x, *routes], strict=True):
            c.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)

        graph = c.new_graph_custom(working, nodes + 1, False)
        for product in products:
            c.build_forward_expand(graph, product)
        self.plan = c.backend_graph_plan_create(backend, graph)
        weakref.finalize(self, c.backend_graph_plan_free, backend, self.plan)
        last = ctypes.cast(c.get_data(products[-1]), POINTER(ctypes.c_float))
        self.y = np.ctypeslib.as_array(last, (*routes[-1].shape, rows) if routes else (len(x), rows))

    def __call__(self) -> Array:
        """The last product, in memory that lives as long as the graph."""
        self.c.backend_graph_plan_compute(self.backend, self.plan)
        return self.y


@functools.cache
def load(build: str = "native") -> Ggml:
    return Ggml(build)
