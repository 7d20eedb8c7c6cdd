"""Estimates with llvm-mca what the Arm kernels' inner loops cost, on CPUs that are not at hand.

    python tools/estimate_loops.py q4_0 q8_0 [--cc "clang-19 --target=aarch64-linux-gnu"]

It prints products per cycle with everything in L1, and marks a loop that keeps vectors on the stack.
"""

import argparse
import os
import re
import runpy
import shlex
import subprocess
from collections.abc import Iterator

from building import PROJECT

SETUP = runpy.run_path(str(PROJECT / "setup.py"))
MODELS = [
    ("neon", "cortex-a72"),
    ("neon_dotprod", "neoverse-n1"),
    ("neon_dotprod", "neoverse-v2"),
    ("neon_i8mm", "neoverse-v2"),
]
# In these, one pass of a microkernel's loop is 32 columns and holds all of its work.
FORMATS = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4", "q3_0"]
TILE_COLUMNS, DOT_COLUMNS, LANES, PASSES = 32, 256, 4, 50


def output(command: list[str], text: str = "") -> str:
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def assembly(compiler: str, isa: str, format: str) -> str:
    """The units that hold the dots and the microkernels."""
    jobs = SETUP["isa_jobs"](isa, SETUP["ISAS"][isa].flags.split())
    flags = [
        *SETUP["FLAGS"],
        *([] if "clang" in compiler else SETUP["GCC_FLAGS"]),
        f"-DPQ_ONLY_FORMAT={format}",
    ]
    command = [*shlex.split(compiler), *flags, "-Icsrc", "-S", "-o", "-"]
    wanted = [job for job in jobs if job.source.stem in ("row", "linear")]
    return "".join(output([*command, *job.flags, str(job.source)]) for job in wanted)


def loops(text: str, format: str) -> Iterator[tuple[str, int, str]]:
    """Each int8 kernel's name, its products in one pass, and the run without branches that has the most."""
    kernel = rf"(?ms)^pq_(dot|[a-z0-9_]+?_(\d+)x(\d+))_{format}_\w+:(.*?)^\s*\.size"
    for name, panels, tokens, body in sorted(re.findall(kernel, text)):
        runs = re.split(r"(?m)^\.L\w+:.*$|^\s+(?:b\S*|[ct]bn?z)\s.*\.L\w+.*$", body)
        loop = max(runs, key=lambda run: len(re.findall(r"sdot|smmla|smlal|smull", run)))
        products = LANES * int(panels) * int(tokens) * TILE_COLUMNS if panels else DOT_COLUMNS
        # llvm-mca takes neither directives nor gcc's 64-bit spelling of a negative byte.
        yield name.replace("_", " "), products, re.sub(r"(?m)^\s*\..*$|(?<=b, 0x)f{14}", "", loop)


def estimate(mca: str, cpu: str, products: int, loop: str) -> str:
    report = output(
        [mca, "-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={PASSES}", "-all-views=0", "-summary-view"],
        loop,
    )
    cycles = int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / PASSES
    spills = re.search(r"st[rp]\s+[qd]\d+.*\[sp", loop)
    return f"{products / cycles:.1f}{' (spills)' if spills else ''}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="+", choices=FORMATS)
    parser.add_argument("--cc", default="aarch64-linux-gnu-gcc")
    parser.add_argument("--mca", default="llvm-mca-19")
    args = parser.parse_args()
    os.chdir(PROJECT)
    print(f"| ISA | Model | Loop | {' | '.join(args.formats)} |\n|{' --- |' * (3 + len(args.formats))}")
    for isa, cpu in MODELS:
        columns = [loops(assembly(args.cc, isa, format), format) for format in args.formats]
        for row in zip(*columns, strict=True):
            cells = [estimate(args.mca, cpu, products, loop) for _, products, loop in row]
            print(f"| `{isa}` | {cpu} | {row[0][0]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
