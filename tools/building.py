"""Builds of pyquant that are kept apart from the checkout's own, for the tools in this folder."""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
# Without a copy of the shared loops inlined for each format, a build takes seconds and not minutes.
NO_INLINING = "-Dalways_inline=unused"


def run(*command: object, cwd: Path = PROJECT, **variables: str) -> str:
    """Runs a step of the set-up, whose output matters only if it fails."""
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nfailed: {shlex.join(words)}")
    return done.stdout


def build(folder: Path, *options: str, **variables: str) -> None:
    """Makes `folder`/pyquant: links to the checkout's Python files, beside an up-to-date extension."""
    package = folder / "pyquant"
    run(sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", folder, *options, **variables)
    for link in package.iterdir():
        if not link.exists():  # to a file that has since gone
            link.unlink(missing_ok=True)
    for entry in (PROJECT / "pyquant").iterdir():
        if entry.suffix not in (".so", ".pyd") and not os.path.lexists(package / entry.name):
            (package / entry.name).symlink_to(os.path.relpath(entry, package))


def python_for(folder: Path, *launcher: str, interpreter: str = sys.executable, path: str = "") -> Path:
    """A `python` that imports the pyquant in `folder` wherever it is run, as do its subprocesses."""
    # Python 3.10 has no PYTHONSAFEPATH, and would find the checkout's own package from the checkout.
    leave = f"cd {shlex.quote(str(folder))}\n" if sys.version_info < (3, 11) and not launcher else ""
    settings = shlex.join([f"PYTHONPATH={folder}{path and ':'}{path}", "PYTHONSAFEPATH=1"])
    words = " ".join([settings, *launcher, shlex.quote(interpreter)])
    script, draft = folder / "python", folder / f"python.{os.getpid()}"
    draft.write_text(f'#!/bin/sh\n{leave}exec env {words} "$@"\n')
    draft.chmod(0o755)
    return draft.replace(script)  # another run may be using it


def parse_with_command(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, list[str], list[str]]:
    """A tool's own arguments, the options for `pyquant verify`, and the Python command after `--`."""
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    args, options = parser.parse_known_args(words[:split])
    command = words[split + 1 :]
    if command and options:
        parser.error(f"{shlex.join(options)} is for pyquant verify, which the command after -- replaces")
    return args, options, command
