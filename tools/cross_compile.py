"""Compiles the C for macOS and Windows with Zig's clang, warnings as errors. Nothing is linked or run.

macOS is compiled as a universal2 build is: every file, for each of the two slices. The Python headers are
this machine's, which do not suit Windows, so the one file that needs them is left out there.
"""

import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from building import PROJECT

SETUP = runpy.run_path(str(PROJECT / "setup.py"))
# The formats share their vector code, so one format and no optimiser find the same faults far sooner.
FORMAT, FLAGS = "q4_0", ["-O0", "-Wall", "-Wextra", "-Werror", "-Icsrc"]
FLAGS += [f"-I{sysconfig.get_path('include')}", "-DPy_LIMITED_API=0x030A0000"]


class Target(NamedTuple):
    platform: str  # as Python names it
    slice: str = ""  # as Apple names it


TARGETS = {
    "aarch64-macos": Target("macosx-11.0-universal2", "arm64"),
    "x86_64-macos": Target("macosx-11.0-universal2", "x86_64"),
    "x86_64-windows-gnu": Target("win-amd64"),
}


def zig_flags(flags: list[str], slice: str) -> list[str]:
    """The flags that Apple's compiler would use for one slice, as Zig writes them."""
    kept, words = [], iter(flags)
    for word in words:
        flag = next(words) if word.startswith("-Xarch_") else word
        if word in (flag, f"-Xarch_{slice}"):
            # Zig names Arm features after a CPU, not after an architecture's version.
            is_arm = flag.startswith("-march=")
            kept.append("+".join(["-mcpu=generic", *flag.split("+")[1:]]) if is_arm else flag)
    return kept


def commands(name: str, scratch: Path) -> list[list[str]]:
    target = TARGETS[name]
    folders = SETUP["target_folders"](target.platform)
    isas = {
        isa: SETUP["universal_flags"](isa) if target.slice else known.flags.split()
        for isa, known in SETUP["ISAS"].items()
        if known.folder in folders
    }
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", name, *SETUP["FLAGS"], *FLAGS]
    # NumPy's Linux headers include this, and go by the CPU if it defines nothing.
    (scratch / "endian.h").touch()
    zig += ["-idirafter", str(scratch)]
    return [
        [*zig, *zig_flags(job.flags, target.slice), "-c", str(job.source), "-o", f"{scratch}/{index}.o"]
        for index, job in enumerate(SETUP["jobs"](isas, FORMAT, universal=bool(target.slice)))
        if target.slice or "<Python.h>" not in job.text()
    ]


def main() -> int:
    os.chdir(PROJECT)
    failed = False
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in TARGETS:
            statuses = list(pool.map(subprocess.call, commands(name, Path(scratch))))
            print(f"{name}: compiled {statuses.count(0)} of {len(statuses)} files", flush=True)
            failed |= any(statuses)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
