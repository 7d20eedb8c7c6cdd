"""Float32 linear layers by way of oneDNN. Torch's own choice, MKL, runs at half speed on AMD's CPUs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter) and x.dtype == torch.float32 and x.is_cpu and x.numel() > 0


class OneDnnLinear(TorchFunctionMode):
    """A context for running a model on whole chunks of text, with no gradients."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (
            function is torch.nn.functional.linear
            and _HAS_BOTH
            and not kwargs
            and all(map(_is_plain, args[:2]))
        ):
            return function(args[0].to_mkldnn(), *args[1:]).to_dense()
        return function(*args, **(kwargs or {}))
