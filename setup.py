"""Builds the C kernels: one portable extension that holds every ISA of the target architecture.

Objects are kept in build/objects, named by digests of their command and sources, so that every kind of build
compiles only what has changed. pip's own build folder is new each time, and could keep nothing.
"""

import contextlib
import hashlib
import io
import os
import re
import shlex
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy
from cffi import FFI
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError


class Isa(NamedTuple):
    folder: str  # in csrc
    flags: str  # for gcc and clang
    msvc_flags: str = ""
    extends: tuple[str, ...] = ()  # the vector ISAs that it inherits kernels from


ISAS = {
    "avx512": Isa(
        "x86", "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c", "/arch:AVX512"
    ),
    "avx_vnni": Isa("x86", "-mavx2 -mfma -mf16c -mavxvnni", "/arch:AVX2", extends=("avx2",)),
    "avx2": Isa("x86", "-mavx2 -mfma -mf16c", "/arch:AVX2"),
    "avx": Isa("x86", "-mavx", "/arch:AVX"),
    "neon_i8mm": Isa("arm", "-march=armv8.2-a+dotprod+i8mm", extends=("neon_dotprod", "neon")),
    "neon_dotprod": Isa("arm", "-march=armv8.2-a+dotprod", extends=("neon",)),
    "neon": Isa("arm", ""),
    "vsx": Isa("power", "-mcpu=power8"),
}


class Architecture(NamedTuple):
    platforms: str  # a pattern for the names of the platforms that hold it
    apple_name: str = ""
    macro: str = ""  # defined by Apple's compiler while it compiles for this one


ARCHITECTURES = {
    "x86": Architecture("x86_64|amd64|universal2", "x86_64", "__x86_64__"),
    "arm": Architecture("aarch64|arm64|universal2", "arm64", "__aarch64__"),
    "power": Architecture("ppc64le|powerpc64le"),
}

# A fused multiply-add that the source did not ask for would change the bytes that quantize writes.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
# Only gcc has these passes, which move the steps of a long unrolled kernel around until its registers spill.
GCC_FLAGS = ["-fno-tree-ter", "-fno-code-hoisting", "-fno-tree-reassoc", "-fno-tree-sink"]
MSVC_FLAGS = ["/std:c11", "/O2", "/fp:precise", "/GL-"]

# CFLAGS comes before the flags above, so it cannot undo them. This comes after, for sanitizers and the like.
LAST_FLAGS = os.environ.get("PYQUANT_CFLAGS", "").split()

# Free-threaded Python has no stable ABI, so there the extension is built for one version.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

CSRC = Path("csrc")
UNITS = CSRC / "vector" / "units"  # each file here is compiled once for each ISA
OBJECTS = Path("build", "objects")


class Job(NamedTuple):
    """One run of the compiler."""

    source: Path
    flags: list[str]
    isa: str = ""

    def text(self) -> str:
        """The source and all of our headers that it can reach, whichever way its conditions go."""
        folders = [CSRC, *(Path(flag[2:]) for flag in self.flags if flag.startswith("-I"))]
        macros = dict(flag[2:].partition("=")[::2] for flag in self.flags if flag.startswith("-D"))
        texts: dict[Path, str] = {}
        pending = [self.source]
        while pending:
            path = pending.pop().resolve()
            if path in texts or not path.is_file():
                continue
            texts[path] = path.read_text("utf-8")
            for operand in re.findall(r'(?m)^\s*#\s*include\s*(".+?"|<.+?>|\w+)', texts[path]):
                name = macros.get(operand, operand)
                if name[0] in '"<':
                    pending += [folder / name[1:-1] for folder in (path.parent, *folders)]
                else:  # a macro that the C defines, which could name any header
                    pending += sorted(CSRC.rglob("*.h"))
        return "\0".join(texts.values())


def target_folders(platform: str) -> list[str]:
    """The architectures to build for. On macOS there can be two, and ARCHFLAGS overrides Python's own."""
    archflags = os.environ.get("ARCHFLAGS", "")
    target = archflags if platform.startswith("macosx") and "-arch" in archflags else platform
    return [folder for folder, known in ARCHITECTURES.items() if re.search(known.platforms, target)]


def generated(name: str, text: str) -> Path:
    """A source file made by the build. It is put in place whole, since another build may be reading it."""
    path, draft = OBJECTS / name, OBJECTS / f"{name}.{os.getpid()}"
    OBJECTS.mkdir(parents=True, exist_ok=True)
    draft.write_text(text, "utf-8")
    return draft.replace(path)


def isa_jobs(name: str, flags: list[str]) -> list[Job]:
    """The ISA's own C files, and the shared vector kernels if it has a header of primitives for them."""
    stem = CSRC / ISAS[name].folder / name
    own = [path for path in (stem.with_suffix(".c"), *sorted(stem.glob("*.c"))) if path.exists()]
    units = sorted(UNITS.glob("*.c")) if stem.with_suffix(".h").exists() else []
    header = f'-DPQ_ISA_HEADER="{ISAS[name].folder}/{name}.h"'
    return [Job(path, flags, name) for path in own] + [Job(path, [*flags, header], name) for path in units]


def universal_flags(name: str) -> list[str]:
    """An ISA's flags, for a command of Apple's compiler that compiles for two architectures at once."""
    prefix = f"-Xarch_{ARCHITECTURES[ISAS[name].folder].apple_name}"
    return [word for flag in ISAS[name].flags.split() for word in (prefix, flag)]


def in_own_slice(job: Job) -> Job:
    """An ISA's job for such a command: in the other architecture's slice, it compiles to nothing."""
    macro, source = ARCHITECTURES[ISAS[job.isa].folder].macro, job.source.relative_to(CSRC).as_posix()
    text = f'#ifdef {macro}\n#include "{source}"\n#endif\n'
    return job._replace(source=generated(f"{job.isa}-{source.replace('/', '-')}", text))


def jobs(isas: dict[str, list[str]], only_format: str = "", universal: bool = False) -> list[Job]:
    """All of csrc, given the flags of each ISA to build. The longest jobs come first."""
    vector = [job for name, flags in isas.items() for job in isa_jobs(name, flags)]
    elsewhere = {UNITS, *(CSRC / folder for folder in ARCHITECTURES)}
    baseline = [Job(path, []) for path in sorted(CSRC.rglob("*.c")) if elsewhere.isdisjoint(path.parents)]
    # A flag goes only to the files that need it, so that the rest are the same in every kind of build.
    macros = {
        "PQ_BUILT_": [f"-DPQ_BUILT_{name}=1" for name in isas],
        "#include <numpy/": [f"-I{numpy.get_include()}"],
        "PQ_ONLY_FORMAT": [f"-DPQ_ONLY_FORMAT={only_format}"] if only_format else [],
    }
    sized = []
    for job in [*(map(in_own_slice, vector) if universal else vector), *baseline]:
        text = job.text()
        defines = [flag for macro, flags in macros.items() if macro in text for flag in flags]
        sized.append(((bool(job.isa), len(text)), job._replace(flags=job.flags + defines + LAST_FLAGS)))
    return [job for _, job in sorted(sized, key=lambda pair: pair[0], reverse=True)]


def declarations(header: Path) -> str:
    """The header as cffi reads it: our own includes inlined, and no other directive."""
    text = header.read_text("utf-8")
    text = re.sub(r'#include "(.+)"', lambda match: declarations(header.parent / match[1]), text)
    return re.sub(r"(?m)^#.*$", "", text)


def bindings(module: str) -> Job:
    """The C that cffi writes to make a Python module of pyquant.h."""
    ffi = FFI()
    ffi.cdef(declarations(CSRC / "pyquant.h"))
    ffi.set_source(module, '#include "pyquant.h"')
    code = io.StringIO()
    with contextlib.redirect_stdout(None):  # cffi announces what it writes
        ffi.emit_c_code(code)
    return Job(generated("bindings.c", code.getvalue()), [])


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


class BuildKernels(build_ext):
    """Compiles each ISA's files with its own flags, and everything else for the baseline CPU."""

    user_options = [  # noqa: RUF012
        *build_ext.user_options,
        ("only-isas=", None, "build only these ISAs (with commas between) and those that they extend"),
        ("only-format=", None, "build vector kernels for this format alone"),
        ("isa-flags=", None, "more flags for the ISAs' files, and not for the rest"),
    ]

    def initialize_options(self) -> None:
        super().initialize_options()
        self.only_isas = self.only_format = self.isa_flags = ""

    def build_extension(self, ext: Extension) -> None:
        if self.only_format:
            formats = re.findall(r"\[PQ_([a-z]\w+)\] = \{", (CSRC / "formats.h").read_text("utf-8"))
            if self.only_format not in formats:
                raise OptionError(f"there is no format {self.only_format}; there are {', '.join(formats)}")
        self.msvc = self.compiler.compiler_type == "msvc"
        if self.msvc:
            if not self.compiler.initialized:
                self.compiler.initialize()
            self.toolchain = [self.compiler.cc, self.compiler.compile_options]  # the path holds the version
        else:
            version = subprocess.run([*self.compiler.compiler_so, "--version"], capture_output=True).stdout
            self.toolchain = [self.compiler.compiler_so, version, os.environ.get("ARCHFLAGS")]
            ext.extra_link_args, ext.libraries = ["-pthread"], ["m"]
        self.extension = ext
        self.common_flags = MSVC_FLAGS if self.msvc else FLAGS
        if not self.msvc and self.accepts(["-Werror", *GCC_FLAGS]):
            self.common_flags = FLAGS + GCC_FLAGS

        folders = target_folders(sysconfig.get_platform())
        work = [*jobs(self.choose_isas(folders), self.only_format, len(folders) > 1), bindings(ext.name)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            ext.extra_objects = list(pool.map(self.compiled, work))
        self.force = True  # all that is left is to link
        super().build_extension(ext)

    def choose_isas(self, folders: list[str]) -> dict[str, list[str]]:
        """The ISAs to build, each with its flags."""
        names = [name for name, isa in ISAS.items() if isa.folder in folders]
        if self.only_isas:
            wanted = set(self.only_isas.split(",")) - {"scalar"}
            if unknown := wanted.difference(names):
                raise OptionError(f"this target has no ISA {', '.join(unknown)}; it has {', '.join(names)}")
            wanted.update(*(ISAS[name].extends for name in tuple(wanted)))
            names = [name for name in names if name in wanted]
        isas = {}
        for name in names:
            flags = (ISAS[name].msvc_flags if self.msvc else ISAS[name].flags).split()
            flags = universal_flags(name) if len(folders) > 1 else flags
            # Only unknown flags drop an ISA: an error in its source stops the build.
            if self.accepts(flags):
                isas[name] = flags + shlex.split(self.isa_flags)
            else:
                self.warn(f"this compiler is too old for {name}; building without it")
        return isas

    def accepts(self, flags: list[str]) -> bool:
        try:
            self.compiled(Job(generated("probe.c", "typedef int probe;\n"), flags))
        except CompileError:
            return False
        return True

    def compiled(self, job: Job) -> str:
        """The path of the job's object, which is compiled unless an earlier build left it."""
        flags, text, ext = self.common_flags + job.flags, job.text(), self.extension
        command = digest(self.toolchain, self.compiler.include_dirs, ext.define_macros, job.source, flags)
        stem = "-".join(filter(None, [job.isa, job.source.stem, command]))
        path = OBJECTS / f"{stem}-{digest(text)}{self.compiler.obj_extension}"
        if not path.exists():
            for outdated in set(OBJECTS.glob(f"{stem}-*")) - {path}:
                outdated.unlink(missing_ok=True)
            with tempfile.TemporaryDirectory(dir=OBJECTS) as scratch:
                (made,) = self.compiler.compile(
                    [str(job.source)], scratch, ext.define_macros, ext.include_dirs, extra_postargs=flags
                )
                if job.text() != text:  # edited meanwhile, so the object may not be what its name says
                    return self.compiled(job)
                os.replace(made, path)
        return str(path)


if __name__ == "__main__":
    native = Extension(
        "pyquant._native",
        sources=[],
        include_dirs=[str(CSRC)],
        define_macros=[("Py_LIMITED_API", "0x030A0000")] if STABLE_ABI else [],
        py_limited_api=STABLE_ABI,
    )
    setup(
        ext_modules=[native],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp310"}} if STABLE_ABI else {},
    )
