"""Compiles the C for macOS and Windows with Zig's clang, warnings as errors. Nothing is linked or run."""

import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
TARGETS = {"aarch64-macos": "arm", "x86_64-macos": "x86", "x86_64-windows-gnu": "x86"}
# The formats share their vector code, so one format and no optimiser find the same faults far sooner.
FLAGS = ["-O0", "-DPQ_ONLY_FORMAT=q4_0", "-Wall", "-Wextra", "-Werror", "-Icsrc"]


def commands(target: str, scratch: Path) -> list[list[str]]:
    setup = runpy.run_path(str(PROJECT / "setup.py"))
    isas = {name: isa for name, isa in setup["ISAS"].items() if isa.folder == TARGETS[target]}
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", target, *setup["FLAGS"], *FLAGS]
    return [
        [*zig, *flags, "-c", str(source), "-o", str(scratch / f"{target}-{index}.o")]
        for index, (source, flags) in enumerate(
            setup["sources"]({name: zig_flags(isa.flags) for name, isa in isas.items()})
        )
    ]


def zig_flags(flags: str) -> list[str]:
    """Zig names Arm features after a CPU, not after an architecture's version."""
    if not flags.startswith("-march="):
        return flags.split()
    return ["+".join(["-mcpu=generic", *flags.split("+")[1:]])]


def main() -> int:
    os.chdir(PROJECT)
    failed = False
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        for target in TARGETS:
            statuses = list(pool.map(subprocess.call, commands(target, Path(scratch))))
            print(f"{target}: compiled {statuses.count(0)} of {len(statuses)} files", flush=True)
            failed |= any(statuses)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
