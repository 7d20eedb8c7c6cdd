"""Builds of pyquant that are kept apart from the checkout's own, for the tools in this folder."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]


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
    for entry in (PROJECT / "pyquant").iterdir():
        if entry.suffix not in (".so", ".pyd") and not os.path.lexists(package / entry.name):
            (package / entry.name).symlink_to(os.path.relpath(entry, package))


def importing(folder: Path) -> dict[str, str]:
    """The variables with which Python imports the pyquant in `folder`, if it is not run in the checkout."""
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}


def split_command(words: list[str]) -> tuple[list[str], list[str]]:
    """A tool's own arguments, and the Python command after `--`."""
    split = words.index("--") if "--" in words else len(words)
    return words[:split], words[split + 1 :]
