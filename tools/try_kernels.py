"""Builds one format's kernels for one ISA, in seconds, and verifies them.

    python tools/try_kernels.py avx2 q4_0
    python tools/try_kernels.py avx2 q4_0 --op linear                        # options go to `pyquant verify`
    python tools/try_kernels.py avx2 q4_0 -- -m pyquant bench --format q4_0  # any Python command in its place

The build goes in build/partial, so the checkout's own extension stays whole, and as it was.
"""

import argparse
import os
import subprocess
import sys

from building import PROJECT, build, importing, split_command


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("isa")
    parser.add_argument("format")
    words, command = split_command(words)
    args, options = parser.parse_known_args(words)
    if command and options:
        parser.error(f"{options[0]} is for pyquant verify, which the command after -- replaces")
    folder = PROJECT / "build" / "partial" / f"{args.isa}-{args.format}"
    build(folder, "--only-isas", args.isa, "--only-format", args.format)
    verify = ["-m", "pyquant", "verify", "--isa", args.isa, "--require", args.isa, "--format", args.format]
    # Python 3.10 ignores PYTHONSAFEPATH, and would find the checkout's package if it were run there.
    cwd = folder if sys.version_info < (3, 11) else None
    command = command or [*verify, *options]
    return subprocess.call([sys.executable, *command], env=os.environ | importing(folder), cwd=cwd)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
