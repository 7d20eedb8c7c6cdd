"""What a user would write with the gguf package and NumPy, in place of pyquant's commands.

python -m bench.models.by_hand stats MODEL q4_0
python -m bench.models.by_hand compare MODEL OTHER
"""

import sys

import gguf
import numpy as np


def decode(tensor: gguf.ReaderTensor) -> np.ndarray:
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def report(name: str, a: np.ndarray, b: np.ndarray, percents: list[int]) -> None:
    a, b = a.ravel(), b.ravel()
    error = np.abs(a - b)
    spread = np.percentile(error, percents) if percents else ""
    print(name, (error @ error / a.size) ** 0.5, error.max(), a @ b / (a @ a * (b @ b)) ** 0.5, spread)


def stats(model: str, format: str) -> None:
    kind = gguf.GGMLQuantizationType[format.upper()]
    for tensor in gguf.GGUFReader(model).tensors:
        if len(tensor.shape) > 1:
            x = decode(tensor)
            report(tensor.name, x, gguf.dequantize(gguf.quantize(x, kind), kind), [50, 95])


def compare(model: str, other: str) -> None:
    others = {tensor.name: tensor for tensor in gguf.GGUFReader(other).tensors}
    for tensor in gguf.GGUFReader(model).tensors:
        report(tensor.name, decode(tensor), decode(others[tensor.name]), [])


if __name__ == "__main__":
    {"stats": stats, "compare": compare}[sys.argv[1]](*sys.argv[2:])
