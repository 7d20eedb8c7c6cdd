"""Builds pyquant for another CPU, checks which ISA it chooses there, and verifies that ISA.

    python tools/emulate.py cortex-a72 haswell avx512             # or "all"
    python tools/emulate.py max --format q4_0                     # other options go to `pyquant verify`
    python tools/emulate.py neoverse-n1 -- -m pytest tests/core   # any Python command in its place

qemu runs most targets, which needs Debian 12 and the packages in docs/other-cpus.md. It has no AVX-512 and no
AVX-VNNI, so those are compiled for AVX2 over SIMDe, which micromamba or conda fetches.
"""

import argparse
import contextlib
import fcntl
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from building import NO_INLINING, PROJECT, build, parse_with_command, python_for, run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyquant")
SIMDE = "simde=0.8.2"  # Debian 12's lacks too much


class Architecture(NamedTuple):
    name: str  # as uname and qemu spell it
    debian: str
    triplet: str
    # Debian's NumPy by default: PyPI has none for POWER, and its OpenBLAS, if OPENBLAS_CORETYPE is set for
    # the real CPU, traps on an older one.
    packages: str = "python3-numpy python3-cffi"
    wheels: str = "rich pytest"


X86 = Architecture("x86_64", "amd64", "x86_64-linux-gnu")
ARM = Architecture(
    "aarch64", "arm64", "aarch64-linux-gnu", "", "numpy cffi ml_dtypes safetensors gguf rich pytest"
)
POWER = Architecture("ppc64le", "ppc64el", "powerpc64le-linux-gnu")


class Target(NamedTuple):
    architecture: Architecture
    cpu: str  # qemu's name
    isa: str  # what dispatch must choose
    over_simde: bool = False  # then qemu is needed only if this CPU has no AVX2


TARGETS = {
    "nehalem": Target(X86, "Nehalem,check=off", "scalar"),
    "sandy-bridge": Target(X86, "SandyBridge,check=off", "avx"),
    "ivy-bridge": Target(X86, "IvyBridge,check=off", "avx"),
    "haswell": Target(X86, "Haswell,check=off", "avx2"),
    "haswell-no-fma": Target(X86, "Haswell,-fma,check=off", "avx"),
    "avx-vnni": Target(X86, "Haswell,check=off", "avx_vnni", over_simde=True),
    "avx512": Target(X86, "Haswell,check=off", "avx512", over_simde=True),
    "cortex-a72": Target(ARM, "cortex-a72", "neon"),
    "neoverse-n1": Target(ARM, "neoverse-n1", "neon_dotprod"),
    "max": Target(ARM, "max,pauth-impdef=on", "neon_i8mm"),  # the standard pointer signing is slow to emulate
    "power9": Target(POWER, "power9", "vsx"),
}


def unpack_debian(architecture: Architecture, root: Path) -> None:
    """Debian's Python for `architecture`, fetched without touching this machine's own packages."""
    with tempfile.TemporaryDirectory() as state:
        for folder in ("lists", "archives"):
            Path(state, folder, "partial").mkdir(parents=True)
        Path(state, "status").touch()
        settings = {
            "APT::Architecture": architecture.debian,
            "APT::Architectures": architecture.debian,
            "Acquire::Retries": 3,
            "Dir::Cache": state,
            "Dir::State::Lists": f"{state}/lists",
            "Dir::State::status": f"{state}/status",
        }
        apt = ["apt-get", *(f"-o{key}={value}" for key, value in settings.items())]
        packages = ["python3.11", "libpython3.11-dev", "libstdc++6", *architecture.packages.split()]
        run(*apt, "update")
        run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
        for package in Path(state, "archives").glob("*.deb"):
            run("dpkg", "--extract", package, root)
    # What the packages' install scripts would have linked, and absolute links, which would leave the root.
    libraries = root / "usr/lib" / architecture.triplet
    for library in (*libraries.glob("blas/*.so.3"), *libraries.glob("lapack/*.so.3")):
        (libraries / library.name).symlink_to(library)
    for loader in root.glob("lib64/*"):
        inside = root / loader.readlink().relative_to("/")
        loader.unlink()
        loader.symlink_to(inside)


@contextlib.contextmanager
def fetching(root: Path, contents: object) -> Iterator[bool]:
    """Whether `root` has yet to be filled with `contents`. One process at a time is let in."""
    root.parent.mkdir(parents=True, exist_ok=True)
    with open(root.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp = root / "contents"
        is_needed = not stamp.exists() or stamp.read_text() != repr(contents)
        if is_needed:
            print(f"fetching {root}", flush=True)
            shutil.rmtree(root, ignore_errors=True)
        yield is_needed
        stamp.write_text(repr(contents))


def sysroot(architecture: Architecture) -> Path:
    """A folder with Python and our dependencies for `architecture`, made on first use."""
    root = CACHE / "sysroots" / architecture.name
    with fetching(root, architecture) as is_needed:
        if is_needed:
            root.mkdir()
            unpack_debian(architecture, root)
            pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--python-version=3.11"]
            tags = [f"--platform=manylinux{tag}_{architecture.name}" for tag in ("_2_28", "2014")]
            run(*pip, *tags, "--target", root / "site", *architecture.wheels.split())
    return root


def simde_headers() -> Path:
    root = CACHE / "simde"
    with fetching(root, SIMDE) as is_needed:
        if is_needed:
            conda = shutil.which("micromamba") or shutil.which("conda")
            if not conda:
                sys.exit(f"{SIMDE} comes from conda-forge: install micromamba or conda")
            channel = ["--override-channels", "--channel", "conda-forge"]
            # It is only headers, so one platform's package serves any host.
            run(
                conda,
                "create",
                "--yes",
                "--no-deps",
                "--prefix",
                root,
                *channel,
                SIMDE,
                CONDA_SUBDIR="linux-64",
            )
    return root / "include"


def build_over_simde(folder: Path, isa: str, **variables: str) -> None:
    flags = ["-mavx2", "-mno-avx512f", "-mno-avxvnni", "-Itools/simde", "-isystem", str(simde_headers())]
    # SIMDe lets signed lanes overflow, and gcc warns of each vector that it has no register for.
    flags += ["-O1", NO_INLINING, "-fwrapv", "-w", "-Wno-psabi"]
    variables["LDFLAGS"] = f"{os.environ.get('LDFLAGS', '')} -Wl,--wrap=pq_cpu_features"
    build(folder, "--only-isas", isa, f"--isa-flags={shlex.join(flags)}", **variables)


def cross_compiling(architecture: Architecture) -> dict[str, str]:
    """The variables that make setup.py build for `architecture`."""
    if architecture.name == platform.machine():
        return {}
    compiler = f"{architecture.triplet}-gcc"
    if not shutil.which(compiler):
        debian = f"gcc-{architecture.triplet.replace('_', '-')} libc6-dev-{architecture.debian}-cross"
        sys.exit(f"{compiler} is missing: apt-get install {debian}")
    root = sysroot(architecture)
    headers = f"-I{root}/usr/include/python3.11 -idirafter {root}/usr/include"
    return {
        "CC": compiler,
        "LDSHARED": f"{compiler} -shared",
        "CFLAGS": f"{os.environ.get('CFLAGS', '')} {headers}",
        "_PYTHON_HOST_PLATFORM": f"linux-{architecture.name}",
    }


def under_qemu(architecture: Architecture, folder: Path) -> Path:
    qemu = f"qemu-{architecture.name}"
    if not shutil.which(qemu):
        sys.exit(f"{qemu} is missing: apt-get install qemu-user")
    root = sysroot(architecture)
    libraries = f"LD_LIBRARY_PATH={root}/usr/lib/{architecture.triplet}"
    emulator = shlex.join([f"PYTHONHOME={root}/usr", "PYTHONNOUSERSITE=1", libraries, qemu, "-L", str(root)])
    as_script = '-0 "$0"'  # which becomes sys.executable, so that subprocesses are emulated too
    return python_for(
        folder, emulator, as_script, interpreter=f"{root}/usr/bin/python3.11", path=f"{root}/site"
    )


@functools.cache
def emulated_python(architecture: Architecture, simde_isa: str) -> Path:
    """A `python` that imports pyquant as built for `architecture`, with `simde_isa` over SIMDe if named."""
    folder = PROJECT / "build" / "emulated" / (simde_isa or architecture.name)
    print(f"building in {folder}", flush=True)
    if not simde_isa:
        build(folder, **cross_compiling(architecture))
        return under_qemu(architecture, folder)
    build_over_simde(folder, simde_isa, **cross_compiling(architecture))
    has_avx2 = {"avx2", "fma", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split())
    return python_for(folder) if has_avx2 else under_qemu(architecture, folder)


def check(name: str, verify_options: list[str], command: list[str]) -> bool:
    target = TARGETS[name]
    python = emulated_python(target.architecture, target.isa if target.over_simde else "")
    variables = {"QEMU_CPU": target.cpu, "PYQUANT_ISA": ""}
    if target.cpu.startswith("Haswell") and "qemu-" in python.read_text():
        variables["NPY_DISABLE_CPU_FEATURES"] = "AVX2"  # NumPy's own AVX2 loops crash under qemu 7.2
    chosen = run(python, "-c", "import pyquant; print(pyquant.isas()[0])", **variables).strip()
    if chosen != target.isa:
        print(f"{name}: chose {chosen}, but should choose {target.isa}", flush=True)
        return False
    print(f"{name}: chose {chosen}", flush=True)
    command = command or ["-m", "pyquant", "verify", "--isa", chosen, "--require", chosen, *verify_options]
    return subprocess.run([python, *command], env=os.environ | variables).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*TARGETS, "all"]
    parser.add_argument("targets", nargs="+", choices=names, metavar="TARGET", help=", ".join(names))
    args, verify_options, command = parse_with_command(parser)
    targets = TARGETS if "all" in args.targets else args.targets
    failed = [name for name in targets if not check(name, verify_options, command)]
    print(f"failed: {', '.join(failed)}" if failed else f"passed: {', '.join(targets)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
