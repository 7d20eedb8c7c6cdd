"""Estimates with llvm-mca what the Arm kernels cost beside ggml's, on CPUs that are not at hand.

qemu traces the instructions that one call runs, and llvm-mca times that trace with everything in L1. A call
of half the length is taken off, which leaves the loops. It prints products per cycle, as ours/ggml's.
"""

import argparse
import re
import runpy
import subprocess
import tempfile
from pathlib import Path

from ..peer import ROOT, SOURCE

SETUP = runpy.run_path(str(ROOT / "setup.py"))
GGML = SOURCE / "ggml"
TRIPLET = "aarch64-linux-gnu"
MODELS = {"neon_dotprod": "neoverse-n1", "neon_i8mm": "neoverse-v2"}
# ggml's name for each format, its activations, and the rows in a repacked panel.
PEERS = {
    "q4_0": ("q4_0", "q8_0", 4),
    "q8_0": ("q8_0", "q8_0", 4),
    "q4_k": ("q4_K", "q8_K", 8),
    "q6_k": ("q6_K", "q8_K", 8),
}
# The rows times the tokens in calls.c, and the shorter call's columns.
KERNELS = {"dot": (1, 2048), "one token": (16, 512), "batch": (256, 256)}


def output(*command: object, text: str = "") -> str:
    words = list(map(str, command))
    return subprocess.run(words, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def compile_ggml(isa: str, folder: Path) -> list[Path]:
    includes = [f"-I{GGML / part}" for part in ("include", "src", "src/ggml-cpu")]
    flags = ["-O3", "-DNDEBUG", "-D_GNU_SOURCE", "-ffunction-sections", SETUP["ISAS"][isa].flags, *includes]
    for compiler, name in ("gcc", "quants.c"), ("g++", "repack.cpp"):
        output(
            f"{TRIPLET}-{compiler}",
            *flags,
            "-c",
            GGML / "src/ggml-cpu/arch/arm" / name,
            "-o",
            folder / f"{name}.o",
        )
    return list(folder.glob("*.o"))


def link(isa: str, format: str, ggml: list[Path], program: Path) -> None:
    name, activations, rows = PEERS[format]
    layout = (
        f"{name}_{rows}x{8 if isa == 'neon_i8mm' else 4}_{activations}"  # the one that ggml chooses there
    )
    defines = {"ISA": isa, "FORMAT": format, "PQ_ONLY_FORMAT": format, "PQ_ISA_HEADER": f'"arm/{isa}.h"'}
    defines |= {
        "GGML_DOT": f"ggml_vec_dot_{name}_{activations}",
        "GGML_GEMV": f"ggml_gemv_{layout}",
        "GGML_GEMM": f"ggml_gemm_{layout}",
    }
    flags = [*SETUP["FLAGS"], *SETUP["GCC_FLAGS"], SETUP["ISAS"][isa].flags, f"-I{ROOT / 'csrc'}"]
    flags += [f"-D{key}={value}" for key, value in defines.items()]
    sources = [
        Path(__file__).with_name("calls.c"),
        *(ROOT / f"csrc/vector/units/{unit}.c" for unit in ("row", "linear")),
    ]
    # The rest of both libraries is never called.
    linking = ["-static", "-Wl,--gc-sections,--unresolved-symbols=ignore-all", "-lm"]
    output(f"{TRIPLET}-gcc", *flags, *sources, *ggml, *linking, "-o", program)


def kernel_instructions(program: Path) -> dict[int, str]:
    """The instructions of both libraries' kernels by address, as llvm-mca takes them: branches go nowhere."""
    listing = output(f"{TRIPLET}-objdump", "-d", "--no-show-raw-insn", program)
    bodies = re.findall(r"(?ms)^\w+ <(?:pq_(?!overlay)|ggml_)[^>]*>:\n(.*?)\n\n", listing)
    lines = re.findall(r"(?m)^ *(\w+):\t(.*?)(?://.*)?$", "\n".join(bodies))
    return {int(address, 16): re.sub(r"\w+ <.*>", ".", text) for address, text in lines}


def cycles(program: Path, instructions: dict[int, str], cpu: str, kernel: str, columns: int) -> int:
    log = program.with_suffix(".log")
    output(
        "qemu-aarch64",
        "-cpu",
        "max",
        "-singlestep",
        "-d",
        "exec,nochain",
        "-D",
        log,
        program,
        kernel,
        columns,
    )
    addresses = (int(address, 16) for address in re.findall(r"\[\w+/(\w+)/", log.read_text()))
    trace = "\n".join(instructions[address] for address in addresses if address in instructions)
    options = ["-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=1", "-all-views=0", "-summary-view"]
    return int(re.findall(r"Total Cycles:\s+(\d+)", output("llvm-mca-19", *options, text=trace))[0])


def estimate(program: Path, cpu: str) -> list[str]:
    instructions = kernel_instructions(program)

    def rate(kernel: str, outputs: int, columns: int) -> str:
        short, long = (
            cycles(program, instructions, cpu, kernel, length) for length in (columns, 2 * columns)
        )
        return f"{outputs * columns / (long - short):.1f}"

    return [
        "/".join(rate(f"{side} {kernel}", *size) for side in ("pq", "ggml"))
        for kernel, size in KERNELS.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.arm.estimate", description=__doc__)
    parser.add_argument("formats", nargs="*", default=list(PEERS), help=" ".join(PEERS))
    formats = parser.parse_args().formats
    print(f"| ISA | Model | Format | {' | '.join(KERNELS)} |\n|{' --- |' * (3 + len(KERNELS))}")
    for isa, cpu in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            ggml, program = compile_ggml(isa, Path(folder)), Path(folder, "calls")
            for format in formats:
                link(isa, format, ggml, program)
                print(f"| `{isa}` | {cpu} | {format} | {' | '.join(estimate(program, cpu))} |", flush=True)


if __name__ == "__main__":
    main()
