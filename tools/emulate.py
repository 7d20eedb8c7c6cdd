"""Builds pyquant for another CPU, checks under qemu which ISA it chooses there, and verifies that ISA.

    python tools/emulate.py cortex-a72 haswell                 # or "all"
    python tools/emulate.py max --format q4_0                  # other options go to `pyquant verify`
    python tools/emulate.py neoverse-n1 -- -m pytest tests/core   # any Python command in its place

It needs Debian 12, the packages in docs/other-cpus.md, and cffi and setuptools.
PYQUANT_CFLAGS reaches the build: -DPQ_ONLY_FORMAT=q4_0 makes it quick.
"""

import argparse
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[1]
SYSROOTS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyquant", "sysroots")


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


TARGETS = {
    "nehalem": Target(X86, "Nehalem,check=off", "scalar"),
    "sandy-bridge": Target(X86, "SandyBridge,check=off", "avx"),
    "ivy-bridge": Target(X86, "IvyBridge,check=off", "avx"),
    "haswell": Target(X86, "Haswell,check=off", "avx2"),
    "haswell-no-fma": Target(X86, "Haswell,-fma,check=off", "avx"),
    "cortex-a72": Target(ARM, "cortex-a72", "neon"),
    "neoverse-n1": Target(ARM, "neoverse-n1", "neon_dotprod"),
    "max": Target(ARM, "max,pauth-impdef=on", "neon_i8mm"),  # the standard pointer signing is slow to emulate
    "power9": Target(POWER, "power9", "vsx"),
}


def run(*command: object, **variables: str) -> str:
    """Runs a step of the set-up, whose output matters only if it fails."""
    words = list(map(str, command))
    done = subprocess.run(words, cwd=PROJECT, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nfailed: {shlex.join(words)}")
    return done.stdout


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


def sysroot(architecture: Architecture) -> Path:
    """A folder with Python and our dependencies for `architecture`, made on first use."""
    root = SYSROOTS / architecture.name
    SYSROOTS.mkdir(parents=True, exist_ok=True)
    with open(root.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp = root / "contents"
        if not stamp.exists() or stamp.read_text() != repr(architecture):
            print(f"fetching Python for {architecture.name} into {root}", flush=True)
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir()
            unpack_debian(architecture, root)
            pip = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--python-version=3.11"]
            tags = [f"--platform=manylinux{tag}_{architecture.name}" for tag in ("_2_28", "2014")]
            run(*pip, *tags, "--target", root / "site", *architecture.wheels.split())
            stamp.write_text(repr(architecture))
    return root


def build(folder: Path, variables: dict[str, str]) -> None:
    """Makes `folder`/pyquant: links to the checkout's Python files, beside an up-to-date extension."""
    package, stamp = folder / "pyquant", folder / "digest"
    sources = [PROJECT / "setup.py", *sorted(PROJECT.glob("csrc/**/*.[ch]"))]
    settings = [variables, *map(os.environ.get, ("CC", "CFLAGS", "PYQUANT_CFLAGS"))]
    digest = hashlib.sha256(repr([settings, *map(Path.read_bytes, sources)]).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        print(f"building in {folder}", flush=True)
        stamp.unlink(missing_ok=True)
        places = ["--build-lib", folder, "--build-temp", folder / "objects"]
        run(sys.executable, "setup.py", "--quiet", "build_ext", *places, **variables)
        stamp.write_text(digest)
    for entry in (PROJECT / "pyquant").iterdir():
        if entry.suffix != ".so" and not os.path.lexists(package / entry.name):
            (package / entry.name).symlink_to(os.path.relpath(entry, package))


@functools.cache
def emulated_python(architecture: Architecture) -> Path:
    """A `python` that runs under qemu, as do its subprocesses, and imports pyquant as built for it."""
    folder = PROJECT / "build" / "emulated" / architecture.name
    qemu = f"qemu-{architecture.name}"
    if not shutil.which(qemu):
        sys.exit(f"{qemu} is missing: apt-get install qemu-user")
    compiler, root = f"{architecture.triplet}-gcc", sysroot(architecture)
    if architecture.name == platform.machine():
        build(folder, {})  # as pip builds it, so that ccache has it already
    elif shutil.which(compiler):
        headers = f"-I{root}/usr/include/python3.11 -idirafter {root}/usr/include"
        variables = {"CC": compiler, "LDSHARED": f"{compiler} -shared"}
        variables["CFLAGS"] = f"{os.environ.get('CFLAGS', '')} {headers}"
        build(folder, variables | {"_PYTHON_HOST_PLATFORM": f"linux-{architecture.name}"})
    else:
        debian = f"gcc-{architecture.triplet.replace('_', '-')} libc6-dev-{architecture.debian}-cross"
        sys.exit(f"{compiler} is missing: apt-get install {debian}")

    settings = [
        f"PYTHONHOME={root}/usr",
        f"PYTHONPATH={folder}:{root}/site",
        "PYTHONSAFEPATH=1",  # keeps the checkout's own extension out
        "PYTHONNOUSERSITE=1",
        f"LD_LIBRARY_PATH={root}/usr/lib/{architecture.triplet}",
    ]
    emulator = shlex.join(["env", *settings, qemu, "-L", str(root)])
    interpreter = shlex.quote(str(root / "usr/bin/python3.11"))
    script, draft = folder / "python", folder / f"python.{os.getpid()}"
    draft.write_text(f'#!/bin/sh\nexec {emulator} -0 "$0" {interpreter} "$@"\n')  # -0 sets sys.executable
    draft.chmod(0o755)
    return draft.replace(script)  # another run may be using it


def check(name: str, verify_options: list[str], command: list[str]) -> bool:
    target = TARGETS[name]
    python = emulated_python(target.architecture)
    variables = {"QEMU_CPU": target.cpu, "PYQUANT_ISA": ""}
    if target.cpu.startswith("Haswell"):
        variables["NPY_DISABLE_CPU_FEATURES"] = "AVX2"  # NumPy's own AVX2 loops crash under qemu 7.2
    chosen = run(python, "-c", "import pyquant; print(pyquant.isas()[0])", **variables).strip()
    if chosen != target.isa:
        print(f"{name}: chose {chosen}, but should choose {target.isa}", flush=True)
        return False
    print(f"{name}: chose {chosen}", flush=True)
    command = command or ["-m", "pyquant", "verify", "--isa", chosen, "--require", chosen, *verify_options]
    return subprocess.run([python, *command], env=os.environ | variables).returncode == 0


def main(words: list[str]) -> int:
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*TARGETS, "all"]
    parser.add_argument("targets", nargs="+", choices=names, metavar="TARGET", help=", ".join(names))
    args, verify_options = parser.parse_known_args(words[:split])
    command = words[split + 1 :]
    if command and verify_options:
        parser.error(
            f"{shlex.join(verify_options)} is for pyquant verify, which the command after -- replaces"
        )
    targets = TARGETS if "all" in args.targets else args.targets
    failed = [name for name in targets if not check(name, verify_options, command)]
    print(f"failed: {', '.join(failed)}" if failed else f"passed: {', '.join(targets)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
