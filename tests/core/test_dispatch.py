"""Which ISA runs. tools/emulate.py checks the same on emulated CPUs."""

import numpy as np
import pytest

import pyquant
from pyquant._native import ffi, lib
from pyquant.core.registry import ALL_ISAS, UNAVAILABLE

# CPUID's bits, from Intel's manual.
FMA, OSXSAVE, AVX, F16C = (1 << bit for bit in (12, 27, 28, 29))  # leaf 1, ECX
AVX2, F, DQ, BW, VL = (1 << bit for bit in (5, 16, 17, 30, 31))  # leaf 7, EBX
HASWELL = {"leaf1_ecx": OSXSAVE | AVX | F16C | FMA, "leaf7_ebx": AVX2, "xcr0": 0x07}
SKYLAKE_X = HASWELL | {"leaf7_ebx": AVX2 | F | DQ | BW | VL, "xcr0": 0xE7}
ICE_LAKE = SKYLAKE_X | {"leaf7_ecx": 1 << 11}
AVX_VNNI = {"leaf7_1_eax": 1 << 4}

CPUS = {
    "Nehalem": ({}, ""),
    "Sandy Bridge": ({"leaf1_ecx": OSXSAVE | AVX, "xcr0": 0x07}, "avx"),
    "Ivy Bridge": ({"leaf1_ecx": OSXSAVE | AVX | F16C, "xcr0": 0x07}, "avx"),
    "Haswell": (HASWELL, "avx2 avx"),
    "Haswell without FMA": (HASWELL | {"leaf1_ecx": OSXSAVE | AVX | F16C}, "avx"),
    "Haswell without F16C": (HASWELL | {"leaf1_ecx": OSXSAVE | AVX | FMA}, "avx"),
    "Skylake-X, with no VNNI": (SKYLAKE_X, "avx2 avx"),
    "Ice Lake": (ICE_LAKE, "avx512 avx2 avx"),
    "Alder Lake": (HASWELL | AVX_VNNI, "avx_vnni avx2 avx"),
    "Zen 5": (ICE_LAKE | AVX_VNNI, "avx512 avx_vnni avx2 avx"),
    "AVX-512 without BW": (ICE_LAKE | {"leaf7_ebx": AVX2 | F | DQ | VL}, "avx2 avx"),
    "the system saves no ZMM registers": (ICE_LAKE | {"xcr0": 0x07}, "avx2 avx"),
    "the system saves no YMM registers": (ICE_LAKE | AVX_VNNI | {"xcr0": 0x03}, ""),
    "OSXSAVE is clear": (ICE_LAKE | {"leaf1_ecx": AVX | F16C | FMA}, ""),
}


@pytest.mark.parametrize("cpu", CPUS)
def test_what_an_x86_cpu_may_run(cpu):
    registers, expected = CPUS[cpu]
    cpuid = ffi.new("pq_cpuid *", registers)
    allowed = [name for index, name in enumerate(ALL_ISAS) if lib.pq_cpuid_allows(cpuid, index)]
    assert allowed == [*expected.split(), "scalar"]


def test_the_best_isa_is_the_default_unless_the_variable_names_another(fresh_python):
    runnable = [name for name in ALL_ISAS if name not in UNAVAILABLE]
    code = "import pyquant; print(*pyquant.isas())"
    assert fresh_python(code).split() == runnable and runnable[-1] == "scalar"
    assert fresh_python(code, PYQUANT_ISA="Scalar").split() == ["scalar", *runnable[:-1]]


def test_a_wrong_variable_is_named(fresh_python):
    with pytest.raises(AssertionError, match=r"ValueError: PYQUANT_ISA='sse9' .* choose from .*scalar"):
        fresh_python("import pyquant; pyquant.quantize([0] * 32, 'q4_0')", PYQUANT_ISA="sse9")


@pytest.mark.parametrize("name", ["sse9", *UNAVAILABLE])
def test_every_call_refuses_an_isa_that_cannot_run(name):
    x = np.zeros(32, np.float32)
    q = pyquant.quantize(x, "q8_0")
    for call, arguments in [
        (pyquant.quantize, (x, "q8_0")),
        (pyquant.dequantize, (q,)),
        (pyquant.vec_dot, (q, q)),
        (pyquant.vec_dot_q8_0, (q, x)),
        (pyquant.linear, (x, q)),
        (pyquant.pack, (q,)),
    ]:
        with pytest.raises(ValueError, match=rf"'{name}' cannot run: .*; choose from .*scalar"):
            call(*arguments, isa=name)
