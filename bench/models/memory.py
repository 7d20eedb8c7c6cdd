"""Quantizes a generated model with one very large tensor, and reports the process's peak memory.

python -m bench.models.memory FOLDER_WITH_8_GB_FREE q4_k_m q8_0
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

import pyquant
from pyquant.files.stored import PIECE_BYTES, Layout
from pyquant.files.tensor_types import TYPES
from pyquant.files.writing import OutputFile, write_files

COLUMNS = 8192


class Generated:
    """An f16 tensor that repeats one piece of random rows, and so takes no memory itself."""

    piece = np.random.default_rng(0).normal(0, 0.02, PIECE_BYTES // 2).astype(np.float16)

    def __init__(self, rows: int) -> None:
        self.layout = Layout(TYPES["f16"], (rows, COLUMNS), 2 * rows * COLUMNS)

    def pieces(self):
        return ((at, lambda: self.piece.view(np.uint8)) for at in range(0, self.layout.nbytes, PIECE_BYTES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="+")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--largest", type=int, default=2, help="the largest tensor's size in GiB")
    parser.add_argument("--rest", type=int, default=1, help="the other tensors' size in GiB")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        source, target = Path(scratch, "in.gguf"), Path(scratch, "out.gguf")
        tensors = {"token_embd.weight": Generated(args.largest << 16)}
        tensors |= {f"blk.{index}.ffn_up.weight": Generated(1 << 14) for index in range(4 * args.rest)}
        write_files([OutputFile(source, tensors, {"general.architecture": "llama"})])
        size = source.stat().st_size
        for kind in args.types:
            command = [sys.executable, "-m", "pyquant", "quantize", source, target, kind, args.threads]
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
            assert status == 0
            row = Generated.piece[-COLUMNS:]
            for name, q in pyquant.load(target, mmap=True).items():
                expected = pyquant.quantize(row, q.format).data if isinstance(q, pyquant.QTensor) else row
                assert np.array_equal(getattr(q[-1], "data", q[-1]), expected), f"{name}'s last row is wrong"
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            print(f"{size / 1e9:.1f} GB to {kind}: {peak / 1e6:.0f} MB resident at most; last rows are right")
            target.unlink()


if __name__ == "__main__":
    main()
