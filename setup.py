"""Builds the C kernels: one portable extension that holds every ISA of the target architecture."""

import os
import re
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from cffi import FFI
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class Isa(NamedTuple):
    folder: str  # the source is csrc/<folder>/<name>.c
    flags: str  # for gcc and clang
    msvc_flags: str = ""


ISAS = {
    "avx512": Isa(
        "x86", "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c", "/arch:AVX512"
    ),
    "avx_vnni": Isa("x86", "-mavx2 -mfma -mf16c -mavxvnni", "/arch:AVX2"),
    "avx2": Isa("x86", "-mavx2 -mfma -mf16c", "/arch:AVX2"),
    "avx": Isa("x86", "-mavx", "/arch:AVX"),
    "neon_i8mm": Isa("arm", "-march=armv8.2-a+dotprod+i8mm"),
    "neon_dotprod": Isa("arm", "-march=armv8.2-a+dotprod"),
    "neon": Isa("arm", ""),
    "vsx": Isa("power", "-mcpu=power8"),
}

# Folder -> what the platform's name holds when it is built for, and the name Apple's compiler gives it.
ARCHITECTURES = {
    "x86": ("x86_64|amd64|universal2", "x86_64"),
    "arm": ("aarch64|arm64|universal2", "arm64"),
    "power": ("ppc64le|powerpc64le", ""),
}

# A fused multiply-add that the source did not ask for would change the bytes that quantize writes.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
# Only gcc has these passes, which move the steps of a long unrolled kernel around until its registers spill.
GCC_FLAGS = ["-fno-tree-ter", "-fno-code-hoisting"]
MSVC_FLAGS = ["/std:c11", "/O2", "/fp:precise", "/GL-"]

# CFLAGS comes before the flags above, so it cannot undo them. This comes after, for sanitizers and the like.
LAST_FLAGS = os.environ.get("PYQUANT_CFLAGS", "").split()

CSRC = Path("csrc")


def declarations(header: Path) -> str:
    """The header as cffi reads it: our own includes inlined, and no other directive."""
    text = re.sub(r'#include "(.+)"', lambda m: declarations(header.parent / m[1]), header.read_text())
    return re.sub(r"(?m)^#.*$", "", text)


def sources(isas: dict[str, list[str]]) -> list[tuple[Path, list[str]]]:
    """Each file to compile and its own flags, given those of the ISAs to build."""
    built = [f"-DPQ_BUILT_{name}=1" for name in isas]
    files = [(CSRC / ISAS[name].folder / f"{name}.c", flags) for name, flags in isas.items()]
    files += [(c, built) for c in sorted(CSRC.rglob("*.c")) if c.parent.name not in ARCHITECTURES]
    return [(source, flags + LAST_FLAGS) for source, flags in files]


class BuildKernels(build_ext):
    """Compiles each ISA's file with its own flags, and everything else for the baseline CPU."""

    def build_extension(self, ext: Extension) -> None:
        msvc = self.compiler.compiler_type == "msvc"
        if msvc and not self.compiler.initialized:
            self.compiler.initialize()
        ext.extra_compile_args = MSVC_FLAGS if msvc else FLAGS
        ext.extra_link_args = [] if msvc else ["-pthread"]
        ext.libraries = [] if msvc else ["m"]

        def compile_file(source: Path, flags: list[str]) -> str:
            flags = [*ext.extra_compile_args, *flags]
            return self.compiler.compile(
                [str(source)], self.build_temp, include_dirs=ext.include_dirs, extra_postargs=flags
            )[0]

        target = sysconfig.get_platform() + os.environ.get("ARCHFLAGS", "")
        isas = {
            name: isa.msvc_flags.split() if msvc else self.scoped(isa, target)
            for name, isa in ISAS.items()
            if re.search(ARCHITECTURES[isa.folder][0], target)
        }
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        probe = Path(self.build_temp, "probe.c")
        probe.write_text("typedef int probe;\n")

        def takes(flags: list[str]) -> bool:
            try:
                return bool(compile_file(probe, flags))
            except CompileError:
                return False

        if not msvc and takes(["-Werror", *GCC_FLAGS]):
            ext.extra_compile_args = FLAGS + GCC_FLAGS
        # Only unknown flags drop an ISA: an error in its source stops the build.
        for name in [name for name, flags in isas.items() if not takes(flags)]:
            self.warn(f"this compiler is too old for {name}; building without it")
            del isas[name]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            ext.extra_objects = list(pool.map(lambda job: compile_file(*job), sources(isas)))

        ffi = FFI()
        ffi.cdef(declarations(CSRC / "pyquant.h"))
        ffi.set_source(ext.name, '#include "pyquant.h"')
        ext.sources = [os.path.join(self.build_temp, "_native.c")]
        ffi.emit_c_code(ext.sources[0])
        self.force = True
        super().build_extension(ext)

    @staticmethod
    def scoped(isa: Isa, target: str) -> list[str]:
        """The ISA's flags. One Apple command may compile for two architectures, so there they name theirs."""
        prefix = [f"-Xarch_{ARCHITECTURES[isa.folder][1]}"] if target.startswith("macosx") else []
        return [word for flag in isa.flags.split() for word in (*prefix, flag)]


if __name__ == "__main__":
    native = Extension(
        "pyquant._native",
        sources=[],
        include_dirs=[str(CSRC)],
        depends=sorted(path.as_posix() for path in CSRC.rglob("*.[ch]")),
        define_macros=[("Py_LIMITED_API", "0x030A0000")],
        py_limited_api=True,
    )
    setup(
        ext_modules=[native],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
