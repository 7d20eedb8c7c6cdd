"""The options of `pyquant quantize` that run the model."""

import argparse
import ctypes
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from ..files import Model
from .output import comma_list, print_json, progress
from .quantize_report import as_dict, show

_SECONDS_BETWEEN_LINES = 15
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("running the model (needs the torch extra)").add_argument
    add(
        "--size",
        type=comma_list,
        action="extend",
        default=[],
        help="choose each tensor's type for the best file of this size, as in 80MB or 2GiB; for several, "
        "as in 80MB,95MB, put {size} in TARGET",
    )
    add("--bpw", type=comma_list, action="extend", default=[], help="the same, in bits per weight")
    add("--text", metavar="FILE", help="to run the model on; by default the model writes its own")
    add(
        "--calibrate",
        metavar="TEXT",
        nargs="?",
        default=False,
        help="choose codes that keep the model's outputs (slow, best); needs no --imatrix, and is not the "
        "`calibrate` command",
    )


def is_wanted(args: argparse.Namespace) -> bool:
    if args.size or args.bpw:
        return True
    if args.text is not None and args.calibrate is False:
        raise ValueError("--text is for --size, --bpw or --calibrate; give one of them")
    return args.calibrate is not False and not args.dry_run


def _tune_process() -> None:
    """Settings for the whole process, which a library should leave alone."""
    # Or torch's idle threads would spin on the cores that pyquant's products need.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    # Or malloc would give each block's activations back to the system, and fault them in again for the next.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)


@contextmanager
def _progress() -> Iterator[Callable[[float, float], None]]:
    """A bar on a terminal. A log gets a line now and then."""
    start = last = time.monotonic()

    def log(done: float, total: float) -> None:
        nonlocal last
        if done and (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
            last, left = now, timedelta(seconds=round((now - start) * (total - done) / done))
            print(f"Quantizing: {done / total:.0%}, about {left} left", file=sys.stderr)

    with progress("Quantizing") as draw:
        yield draw if sys.stderr.isatty() else log


def run(
    args: argparse.Namespace, model: Model, target: str | None, type: str | None, options: dict[str, Any]
) -> int:
    if args.text is not None and args.calibrate and args.calibrate != args.text:
        raise ValueError("give the text once: after --calibrate, or as --text")
    text = args.calibrate if isinstance(args.calibrate, str) else args.text
    if (args.size or args.bpw) and (type is not None or options.get("pure")):
        raise ValueError(
            "--size and --bpw choose the types, so give no --type or --pure; --tensor-type still holds"
        )
    if not (args.size or args.bpw) and type is None:
        raise ValueError("give a --type, or a --size")
    _tune_process()
    from ..torch.calibration import jobs
    from ..torch.calibration.texts import Counts

    with _progress() as advance:
        if type is not None and target is not None:
            outcomes = [jobs.calibrate_mix(model, target, type, text, Counts(), advance, options)]
        else:
            how = {"text": text, "calibrate": args.calibrate is not False, "dry_run": args.dry_run}
            outcomes = jobs.quantize_to_size(
                model, target, args.size, bpw=args.bpw, progress=advance, **how, **options
            )
    if args.json:
        files = [{**outcome._asdict(), **as_dict(outcome.report)} for outcome in outcomes]
        files = [{key: value for key, value in file.items() if key != "report"} for file in files]
        print_json(files[0] if len(files) == 1 else {"files": files})
    else:
        for index, outcome in enumerate(outcomes):
            print(end="\n" * (index > 0))
            show(outcome.report, as_json=False)
    return 0
