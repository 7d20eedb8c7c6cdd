"""The command line. Each command is a module with `configure(parser)` and `run(args)`."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from ..core.text import printable
from ..version import __version__

# Only the module of the command that runs is imported.
COMMANDS = {
    "info": "show the version, the ISAs that this CPU runs and the formats",
    "verify": "check every kernel against the scalar reference",
    "bench": "time every kernel on every ISA",
    "quantize": "quantize a hub model, a checkpoint or a model file to GGUF",
    "inspect": "list a model file's metadata and tensors, and check its scales",
    "stats": "show what quantizing a model would cost, tensor by tensor",
    "compare": "say whether two sets of tensors match, and where they first differ",
    "calibrate": "write an importance matrix for `quantize --imatrix`, by watching a model on text",
    "perplexity": "tabulate the size, perplexity and KL divergence of GGUFs or of mixes",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, as for any other bad input, without the usage."""
        self.exit(2, f"{self.prog}: {printable(message)} (see --help)\n")


def _cause(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".rstrip(". ")
    if isinstance(error, OSError) and error.strerror:  # as other commands say it, without the number
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0 if all is fine, 1 if a check failed, and 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    if argv is None:
        atexit.register(gc.freeze)  # a last collection frees nothing that the exit would not
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="pyquant", description="Block quantization, in ggml's formats.")
    parser.add_argument("--version", action="version", version=f"pyquant {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()
    }
    name = words[0] if words and words[0] in COMMANDS else parser.parse_args(words).command
    try:
        command = import_module(f".{name}", __name__)
        command.configure(parsers[name])
        parsers[name].add_argument("--json", action="store_true", help="print the report as JSON")
        return int(command.run(parsers[name].parse_intermixed_args(words[1:])) or 0)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    # Threads and torch report a lack of memory as RuntimeError.
    except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
        print(f"pyquant {name}: {printable(_cause(error))}", file=sys.stderr)
        return 2
    except Exception:  # a fault of pyquant's own, which must not pass for a failed check
        sys.excepthook(*sys.exc_info())
        return 2
    except KeyboardInterrupt:
        print(f"pyquant {name}: interrupted", file=sys.stderr)
        return 130
