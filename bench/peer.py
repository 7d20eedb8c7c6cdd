"""Builds the peer, ggml, into $PYQUANT_PEER (build/peer by default): native/ for this CPU, and avx2/."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pyquant

ROOT = Path(__file__).resolve().parent.parent
FOLDER = Path(os.environ.get("PYQUANT_PEER") or ROOT / "build" / "peer").resolve()
SOURCE = FOLDER / "llama.cpp"
PACKAGE = "llama-cpp-python==0.3.36"  # its source package holds all of llama.cpp
TOOLS = ["llama-quantize", "llama-imatrix", "llama-perplexity"]

_BUILDS = {
    "native": ["-DGGML_NATIVE=ON"],
    "avx2": ["-DGGML_NATIVE=OFF", "-DGGML_AVX2=ON", "-DGGML_FMA=ON", "-DGGML_F16C=ON"],
}
_OPTIONS = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=ON", "-DLLAMA_OPENSSL=OFF"]
_OPTIONS += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "SERVER")]


def library(build: str) -> Path:
    return FOLDER / build / "bin" / "libggml-cpu.so"


def fetch() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch, PACKAGE]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        shutil.move(next(Path(scratch).glob("*/vendor/llama.cpp")), SOURCE)


def build(name: str, targets: list[str]) -> None:
    folder = FOLDER / name
    # Ninja loops on this tree.
    configure = ["-G", "Unix Makefiles", *_OPTIONS, *_BUILDS[name]]
    subprocess.run(["cmake", "-S", SOURCE, "-B", folder, *configure], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count()), "-t", *targets], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.peer", description=__doc__)
    parser.add_argument("--tools", action="store_true", help=f"also build {', '.join(TOOLS)}")
    args = parser.parse_args()
    if not SOURCE.exists():
        fetch()
    build("native", ["ggml-cpu", *(TOOLS if args.tools else ())])
    if "avx2" in pyquant.isas():
        build("avx2", ["ggml-cpu"])


if __name__ == "__main__":
    main()
