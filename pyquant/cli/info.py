"""pyquant info"""

import argparse
import platform

from ..checks.kernels import scalar_only_formats
from ..core.methods import methods
from ..core.registry import FORMATS, UNAVAILABLE, isas
from ..core.threads import default_threads
from ..version import __version__
from .output import print_json, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(args: argparse.Namespace) -> int:
    runnable, threads = isas(), default_threads()
    vector_isas = [isa for isa in runnable if isa != "scalar"]
    lacking = [set(scalar_only_formats(isa)) for isa in vector_isas]
    left_out = [name for name in FORMATS if lacking and all(name in names for names in lacking)]
    formats = {
        name: {
            "block_size": spec.block_size,
            "block_bytes": spec.block_bytes,
            "bits_per_weight": spec.bits_per_weight,
            "ggml_type": spec.ggml_type,
            "methods": methods(name),
        }
        for name, spec in FORMATS.items()
    }
    if args.json:
        build = {"version": __version__, "machine": platform.machine(), "threads": threads}
        paths = {"isa": runnable[0], "isas": runnable, "unavailable": UNAVAILABLE}
        print_json({**build, **paths, "partial": bool(left_out), "left_out": left_out, "formats": formats})
        return 0
    print(f"pyquant {__version__} on {platform.machine()}, up to {threads} threads")
    print(f"ISAs: {runnable[0]} (default)", *runnable[1:], sep=", ")
    for reason in dict.fromkeys(UNAVAILABLE.values()):
        print(f"Not {', '.join(name for name, why in UNAVAILABLE.items() if why == reason)}: {reason}")
    if left_out:
        print(f"This build is partial: it has no vector kernels for {', '.join(left_out)}")
    print()
    rows = [
        (name, ", ".join(f["methods"]), f["block_size"], f["block_bytes"], f"{f['bits_per_weight']:g}")  # type: ignore[arg-type]
        for name, f in formats.items()
    ]
    print_table(("format", "methods, the default first", "block", "bytes", "bits per weight"), rows, left=2)
    return 0
