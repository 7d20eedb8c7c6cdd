"""Builds one format's kernels for one ISA, in seconds, and verifies them.

    python tools/try_kernels.py avx2 q4_0
    python tools/try_kernels.py avx2 q4_0 --op linear                        # options go to `pyquant verify`
    python tools/try_kernels.py avx2 q4_0 -- -m pyquant bench --format q4_0  # any Python command in its place

The build goes in build/partial, so the checkout's own extension stays whole, and as it was.
"""

import argparse
import subprocess
import sys

from building import PROJECT, build, parse_with_command, python_for


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("isa")
    parser.add_argument("format")
    args, options, command = parse_with_command(parser)
    folder = PROJECT / "build" / "partial" / f"{args.isa}-{args.format}"
    build(folder, "--only-isas", args.isa, "--only-format", args.format)
    verify = ["-m", "pyquant", "verify", "--isa", args.isa, "--require", args.isa, "--format", args.format]
    return subprocess.call([python_for(folder), *(command or verify), *options])


if __name__ == "__main__":
    sys.exit(main())
