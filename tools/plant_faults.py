"""Proves that `pyquant verify` can fail: it must catch each fault planted in a copy of the kernels.

    python tools/plant_faults.py              # all of them
    python tools/plant_faults.py --quick      # a few, as CI does
    python tools/plant_faults.py nibbles      # those whose names hold a word

It needs gcc or clang, and a CPU with AVX2 or NEON.
"""

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from building import NO_INLINING, PROJECT, run

ISA = "avx2" if platform.machine() == "x86_64" else "neon"


class Fault(NamedTuple):
    name: str
    kernel: str  # the operation and the format that must fail
    file: str  # in csrc
    right: str  # occurs there once, whatever its spaces
    wrong: str
    quick: bool = False

    def planted(self, source: str) -> str:
        text, count = re.subn(r"\s*".join(map(re.escape, self.right.split())), lambda _: self.wrong, source)
        if count != 1:
            raise ValueError(f"{self.name}: {self.right!r} occurs {count} times in {self.file}, not once")
        return text


# fmt: off
FAULTS = [
    # Rounding
    Fault("scale rounded toward zero", "quantize q4_0", "x86/v256.h",
          "_MM_FROUND_TO_NEAREST_INT", "_MM_FROUND_TO_ZERO"),
    Fault("fused multiply-add", "quantize q4_0", "vector/quantize/direct.h",
          "i_truncate(f_add(v, f_set(", "i_truncate(f_fma(x, multiplier, f_set(", quick=True),
    Fault("ties rounded to even", "quantize q8_0", "vector/quantize/direct.h", "i_set(1)", "i_set(0)"),
    Fault("activations truncated", "linear q4_0", "vector/activations.h", "i_round(", "i_truncate("),
    Fault("bfloat16 ties rounded down", "convert q4_0", "vector/convert.h",
          "i_and(high, i_set(1))", "i_set(0)"),
    Fault("exponent not rounded as log2f", "quantize mxfp4", "vector/quantize/methods.h",
          "1.442695f", "1e9f"),
    Fault("last absmax sets the sign", "quantize q4_0", "vector/quantize/group.h",
          "for (int i = n - 1; i >= 0; i--)", "for (int i = 0; i < n; i++)"),
    # Bits in the wrong place
    Fault("nibbles swapped in a row", "dequantize q4_0", "vector/row/unpack.h",
          "shifts[4 * q + i] = field.shift;", "shifts[4 * q + i] = field.shift ^ 4;", quick=True),
    Fault("nibbles swapped in a panel", "linear q4_0", "vector/panel/unpack.h",
          "inner = field_of(plane, column)", "inner = field_of(plane, column ^ 16)"),
    Fault("fifth bit written from the fourth", "quantize q5_0", "vector/quantize/batch.h",
          "f->codes.high, f->codes.low.bits,", "f->codes.high, 3,"),
    Fault("unsigned sub-scales", "dequantize q6_k", "vector/row/unpack.h",
          "i_right_signed(placed, 24)", "i_right(placed, 24)"),
    # Tails and edges
    Fault("tail dropped from a dot", "dot_q8_0 q4_0", "vector/row/dot.h",
          "left = columns; left;", "left = columns; left >= STEP_COLUMNS;"),
    Fault("one tail dropped from a long dot", "dot_q8_0 q4_0", "vector/row/dot.h",
          "left = columns; left;", "left = columns; left && !(columns > 2048 && left == 96);", quick=True),
    Fault("overlap counted twice in a dot", "dot_q8_0 q4_0", "vector/row/dot.h", "column - skip)", "column)"),
    Fault("one tail dropped from a long float dot", "dot_float q4_0", "vector/units/row.c",
          "a, columns, (sink){.x = b}",
          "a, columns - 32 * (columns > 2048 && columns % 512 == 160), (sink){.x = b}"),
    Fault("one tail dropped from a long matvec", "linear q4_0", "vector/row/matvec.h",
          "if (left) {", "if (left && !(columns > 2048 && left == 224)) {"),
    Fault("one tail dropped from a long decoding", "dequantize q4_0", "vector/units/row.c",
          "data, blocks * LAYOUT(name)->size,", "data, (blocks - (blocks > 64 && blocks % 16 == 5)) * 32,"),
    Fault("tail of one dropped from convert", "convert q4_0", "vector/convert.h",
          "if (count)", "if (count > 1)"),
    Fault("tail dropped from a comparison", "sum_pair q4_0", "analysis/sums.h",
          "whole < count", "whole + 1 < count"),
    Fault("one-byte over-read", "dequantize q4_0", "vector/basics.h",
          "return memcpy(scratch, p,",
          "(void)((const volatile uint8_t *)p)[bytes]; return memcpy(scratch, p,", quick=True),
    Fault("one-byte under-read", "dot_float q4_0", "vector/basics.h",
          "return memcpy(scratch, p,", "(void)((const volatile uint8_t *)p)[-1]; return memcpy(scratch, p,"),
    Fault("one-byte over-write", "convert q4_0", "vector/convert.h",
          "memcpy(out, last, count * dtype_bytes(to))", "memcpy(out, last, count * dtype_bytes(to) + 1)"),
    Fault("last panel packed in place", "linear q4_1", "linear/gemm.c", "+ PACK_OVERREAD <=", "<="),
    Fault("half a slice written past the end", "dequantize q4_2", "vector/row/decode.h",
          "first >= place.count", "first > place.count"),
    Fault("aligned load", "dot_float q4_0", "x86/common.h",
          "MM(loadu_ps)((const float *)p)", "*(const volatile vf *)p"),
    Fault("sum restarted in each K-block", "linear q4_0", "linear/gemm.c",
          ".accumulates = b->column", ".accumulates = false"),
    Fault("second M-block misplaced", "linear q4_0", "linear/linear.c",
          "(first + t) * w->rows", "t * w->rows"),
    Fault("all threads write the first rows", "quantize q4_0", "codec.c",
          "c->out + first *", "c->out + 0 *"),
    # Saturation
    Fault("16-bit sums saturate in a microkernel", "linear q8_0", "vector/panel/products.h",
          "HAS_16_BIT_SUMS && is_wide(f);", "false;"),
    Fault("16-bit sums wrap in a superblock", "linear q5_k", "vector/panel/products.h",
          "code <= 16 ? 32", "code <= 31 ? 32"),
    Fault("high digits of the mins' sums halved", "linear q4_k", "vector/panel/superblock.h",
          "i_left(total, 6)", "i_left(total, 5)"),
    Fault("a scale for half a superblock", "linear q6_k", "vector/activations.h",
          "i_max(fours[i], l128_gather(others, neighbours, VECTOR_BYTES))", "fours[i]"),
    Fault("16-bit sums saturate in a dot", "dot_q8_0 q8_0", "x86/common.h",
          "largest <= INT16_MAX", "largest"),
    Fault("-128 negated", "dot_q8_0 q8_0", "vector/row/dot.h",
          "!b_any_equal(lowest, b_set(-128))", "true", quick=True),
    Fault("top code not clamped", "quantize q4_0", "vector/quantize/batch.h",
          "bits_of(f->codes) < 8", "false"),
    Fault("static scale not clipped", "linear q4_0", "vector/activations.h", "f_set(-127)", "f_set(-128)"),
    # Scales
    Fault("activation scale off by 1 in 10,000", "linear q4_0", "vector/activations.h",
          "f_div(bounded, f_set(127))", "f_div(bounded, f_set(127.01f))", quick=True),
    Fault("sub-offset with the wrong sign", "dot_q8_0 q4_k", "vector/row/unpack.h",
          "f_negate(stored)", "stored"),
    Fault("mins added in a dot with q8_k", "dot_q8_0 q4_k", "vector/row/superblock_dot.h",
          "-1.0f / SUB_COPIES", "1.0f / SUB_COPIES"),
    Fault("offset left out of float products", "linear_float q4_1", "vector/panel/float_microkernel.h",
          "f_load(scales + VECTOR_BYTES)", "f_zero()"),
    Fault("subnormal scale flushed", "dequantize mxfp4", "vector/basics.h",
          "subnormal, normal)", "i_set(0), normal)"),
    Fault("importance of the first block", "quantize q4_k", "vector/quantize/quantize.h",
          "rule->importance + (block + k) * f->size", "rule->importance"),
    Fault("threshold ignored", "quantize q4_0", "vector/quantize/methods.h",
          "f_set(rule->parameter)", "f_set(64)"),
    # What is not a number
    Fault("NaN activation lost", "linear q4_0", "vector/activations.h",
          "scale, f_set(NAN)", "scale, f_zero()"),
    Fault("infinite scale accepted", "quantize q4_0", "vector/quantize/batch.h",
          "f_set(0x7c00)", "f_set(0x7c01)"),
    Fault("sum runs on into the next row", "linear q4_0", "vector/row/matvec.h",
          "left >= LANES * SLICE", "true"),
    Fault("illegal instruction", "pack q4_0", "vector/panel/pack.h",
          "vi words[MAX_BLOCK_BYTES / 4];", "__builtin_trap(); vi words[MAX_BLOCK_BYTES / 4];"),
    # The reference itself, which NumPy and the known answers must catch
    Fault("reference: wrong codebook", "dequantize iq4_nl", "formats.h", "-104, -83", "-104, -84"),
    Fault("reference: a shorter search", "quantize q4_k", "search_constants.h", "0.1f, 20,", "0.1f, 19,"),
    Fault("reference: one tail of a long comparison", "sum_pair q4_0", "analysis/sums.h",
          "whole < count", "whole < count && !(count > 2048 && count % 32 == 21)"),
    Fault("reference: bias left out", "linear q4_0", "scalar/products.c", "job->bias ?", "false ?"),
]
# fmt: on


class Copy:
    """The package and its C in a scratch folder, built with one vector ISA and no optimiser."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for name in ("csrc", "pyquant"):
            shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
        for name in ("setup.py", "pyproject.toml", "README.md"):
            shutil.copy(PROJECT / name, folder)

    def failures(self, operation: str, format: str) -> list[dict[str, str]]:
        build = ["setup.py", "--quiet", "build_ext", "--inplace", "--only-isas", ISA]
        run(sys.executable, *build, cwd=self.folder, PYQUANT_CFLAGS=f"-O0 -w {NO_INLINING}")
        options = ["--json", "--op", operation, "--format", format, "--require", ISA]
        command = [sys.executable, "-m", "pyquant", "verify", *options]
        report = json.loads(subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE).stdout)
        if report["missing"]:
            sys.exit(f"{ISA} did not run: {report['missing'][ISA]}")
        return [result for result in report["results"] if result["status"] == "failed"]

    def catch(self, fault: Fault) -> str | None:
        """What the verifier says of the fault, if it notices."""
        path = self.folder / "csrc" / fault.file
        original = path.read_text()
        path.write_text(fault.planted(original))
        failures = self.failures(*fault.kernel.split())
        path.write_text(original)
        culprit = "scalar" if fault.name.startswith("reference") else ISA
        return next((failure["problem"] for failure in failures if failure["isa"] == culprit), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="plant only the faults whose names hold one of these")
    parser.add_argument("--quick", action="store_true", help="plant only a few")
    args = parser.parse_args()
    faults = [
        fault
        for fault in FAULTS
        if (fault.quick or not args.quick)
        and any(word in fault.name for word in args.words or [""])
        and (ISA == "avx2" or not (fault.file.startswith("x86/") or "16-bit sums" in fault.name))
    ]
    if not faults:
        parser.error("no fault has such a name")
    caught = 0
    with tempfile.TemporaryDirectory() as scratch:
        copy = Copy(Path(scratch))
        for kernel in {fault.kernel for fault in faults}:  # so that a failure is the fault's doing
            if failures := copy.failures(*kernel.split()):
                sys.exit(f"with no fault planted, {failures[0]['message']}")
        for fault in faults:
            problem = copy.catch(fault)
            caught += problem is not None
            print(
                f"{'caught' if problem else 'MISSED'}  {fault.name:<40}  {fault.kernel:<18}  {problem or ''}",
                flush=True,
            )
    print(f"{caught} of {len(faults)} faults were caught on {ISA}")
    return int(caught < len(faults))


if __name__ == "__main__":
    sys.exit(main())
