"""Running models over chunks of text, on all cores.

A narrow model gives each core a chunk of its own. Sharing one would leave cores idle in torch's small
operations, or torch's threads spinning on the cores that pyquant's products need.
"""

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.threads import default_threads, thread_limit
from ..models.families import FAMILIES
from .attention import attention
from .gating import gating_in_place
from .onednn import OneDnnLinear
from .swapping import torch_threads
from .weight import QuantizedWeight

Result = TypeVar("Result")

_SIDE_BY_SIDE_BYTES = 1 << 32  # for all the chunks that are running
_SERIAL_COLUMNS = 128  # norms, RoPE and the like take this share of the hidden size in a block's time
_LARGEST_REUSED = 31 << 20  # bytes
_TRIM_EVERY = 32 << 20  # bytes of hidden states, counted once in each block
_WIDTHS_PER_TOKEN = 32  # the hidden states that a running chunk takes from the heap, roughly


def _trim_heap() -> None:
    """glibc leaves holes among torch's aligned blocks, which grow to ten times what a chunk holds at once."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


class WholeChunks(OneDnnLinear):
    """A context in which torch's slowest operations on a chunk take a faster way, and `stop` is heard."""

    def __init__(self, stop: threading.Event | None = None, trims: bool = False) -> None:
        super().__init__()
        self._stop, self._trims, self._untrimmed = stop or threading.Event(), trims, 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._stop.is_set():
            raise CancelledError
        if function is torch.nn.functional.scaled_dot_product_attention:
            function = attention
            self._untrimmed += args[0].nbytes if args and self._trims else 0
            if self._untrimmed >= _TRIM_EVERY:
                _trim_heap()
                self._untrimmed = 0
        return super().__torch_function__(function, types, args, kwargs)


@contextmanager
def _evaluating(*models: nn.Module) -> Iterator[None]:
    """No dropout, for a while."""
    training = [module for model in models for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def is_described(model: Any) -> bool:
    """Whether it is transformers' own code for one of the families that pyquant describes."""
    is_stock = type(model).__module__.startswith("transformers.")
    return is_stock and any(model.config.model_type == family.model_type for family in FAMILIES)


def _keeps_no_state(model: Any) -> bool:
    """Whether two threads can run it at once. Other architectures, and hooks, may keep state in modules."""
    hooks = (m._forward_hooks or m._forward_pre_hooks or hasattr(m, "_hf_hook") for m in model.modules())
    return is_described(model) and not any(hooks)


def _count_threads() -> int:
    return min(default_threads(), torch.get_num_threads())


def _products_dominate(model: Any) -> bool:
    """Whether leaving torch's own operations on one thread loses less than a tenth of the time."""
    width = getattr(model.config, "hidden_size", 0)
    return width > 10 * _SERIAL_COLUMNS * (_count_threads() - 1)


def _is_mostly_quantized(model: Any) -> bool:
    sizes = [(each.numel(), isinstance(each, QuantizedWeight)) for each in model.parameters()]
    return sum(size if is_quantized else -size for size, is_quantized in sizes) > 0


def count_workers(models: Sequence[Any], rows: Tensor) -> int:
    """How many chunks to run side by side: one for each thread, or else one, on all the threads."""
    threads = _count_threads()
    if len(rows) < threads or not all(map(_keeps_no_state, models)) or all(map(_products_dominate, models)):
        return 1
    floats = max(model.config.vocab_size + _WIDTHS_PER_TOKEN * model.config.hidden_size for model in models)
    return threads if 4 * floats * rows.shape[1] * threads <= _SIDE_BY_SIDE_BYTES else 1


def forward(model: Any, row: Tensor, **options: Any) -> Any:
    """The model's outputs for one chunk."""
    spares_cores = _count_threads() > 1 and _products_dominate(model) and _is_mostly_quantized(model)
    with torch_threads(1) if spares_cores else nullcontext():
        return model(row[None], use_cache=False, **options)


def map_chunks(
    work: Callable[[Tensor], Result], rows: Tensor, models: Sequence[Any], workers: int
) -> Iterator[Result]:
    """`work(row)` for each row, in order, with the models in evaluation mode."""
    stop = threading.Event()
    # Once glibc has freed a block of this size, it keeps smaller ones for reuse. Until then it returns each
    # to the system, and a fifth of a chunk's time goes to page faults.
    torch.empty(_LARGEST_REUSED, dtype=torch.uint8)

    def run(row: Tensor) -> Result:
        with torch.no_grad(), WholeChunks(stop, trims=workers == 1):
            return work(row)

    def run_alone(row: Tensor) -> Result:
        with thread_limit(1):
            return run(row)

    with _evaluating(*models), gating_in_place(*models):
        if workers == 1:
            yield from map(run, rows)
            return
        with torch_threads(1), ThreadPoolExecutor(workers) as pool:
            pending: deque[Future[Result]] = deque()
            try:
                for row in rows:
                    pending.append(pool.submit(run_alone, row))
                    if len(pending) > 2 * workers:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                stop.set()
