"""Quantizes a layer to q4_0, multiplies by it, and checks the results against the scalar reference.

python examples/quickstart.py                     # generated weights
python examples/quickstart.py model.safetensors   # a real layer
"""

import argparse
import os
import timeit
from collections.abc import Callable

# Both sides are timed on one thread. On a busy machine, NumPy's threads can take a hundred times as long.
for library in ("PYQUANT", "OMP", "OPENBLAS", "MKL"):
    os.environ[f"{library}_NUM_THREADS"] = "1"
os.environ["VECLIB_MAXIMUM_THREADS"] = "1"

import numpy as np  # noqa: E402

import pyquant  # noqa: E402


def real_layer(path: str, name: str | None) -> tuple[str, np.ndarray]:
    """The named tensor, or else the file's first float matrix that is no embedding and fits blocks of 32."""
    model = pyquant.load(path)
    for key in model:
        wanted = key == name if name else "embed" not in key
        tensor = model[key] if wanted else None
        if isinstance(tensor, np.ndarray) and tensor.ndim == 2 and tensor.shape[1] % 32 == 0:
            return key, tensor.astype(np.float32)
    raise ValueError(
        f"{path} has no matrix {f'named {name!r} ' if name else ''}with rows a multiple of 32 long"
    )


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=20, repeat=5)) / 20 * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", help="a safetensors file")
    parser.add_argument("tensor", nargs="?", help="the layer to take from it")
    args = parser.parse_args()
    random = np.random.default_rng(0)
    name, weights = "generated weights", 0.02 * random.standard_normal((1024, 4096), np.float32)
    if args.file:
        try:
            name, weights = real_layer(args.file, args.tensor)
        except (OSError, ValueError) as problem:
            parser.error(str(problem))
    x = random.standard_normal(weights.shape[1], np.float32)

    w = pyquant.quantize(weights, "q4_0")
    row, x8 = w[0], pyquant.quantize(x, "q8_0")
    dot, y = pyquant.vec_dot_q4_0(row, x8), w @ x

    # The bytes are the same on every ISA. Sums are added in another order, so they are only close.
    tolerance = 1e-5 * float((np.abs(weights) @ np.abs(x)).max())
    np.testing.assert_array_equal(w.data, pyquant.quantize(weights, "q4_0", isa="scalar").data)
    np.testing.assert_allclose(dot, pyquant.vec_dot_q4_0(row, x8, isa="scalar"), atol=tolerance)
    np.testing.assert_allclose(y, pyquant.linear(x, w, isa="scalar"), atol=tolerance)

    print(f"{name!r}, {weights.shape[0]} x {weights.shape[1]}, on {pyquant.isas()[0]}, one thread")
    print("check         quantize, vec_dot_q4_0 and w @ x agree with the scalar path")
    print(f"size          {weights.nbytes / 1e6:.2f} MB as float32, {w.nbytes / 1e6:.2f} MB as q4_0")
    error = np.linalg.norm(pyquant.dequantize(w) - weights) / np.linalg.norm(weights)
    print(f"error         {error:.1%} of the weights' RMS")
    print(f"quantize      {microseconds(lambda: pyquant.quantize(weights, 'q4_0')):8.2f} us")
    floats = weights[0]
    for label, ours, numpy in [
        ("vec_dot_q4_0", lambda: pyquant.vec_dot_q4_0(row, x8), lambda: np.dot(floats, x)),
        ("w @ x", lambda: w @ x, lambda: weights @ x),
    ]:
        print(f"{label:14}{microseconds(ours):8.2f} us; float32 NumPy takes {microseconds(numpy):.2f} us")


if __name__ == "__main__":
    main()
