"""The options of `pyquant quantize` that run the model."""

import argparse
from typing import Any

from ..files import Model
from ..quantizing import quantize_file
from .output import progress
from .quantize_report import show


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--calibrate",
        metavar="TEXT",
        nargs="?",
        default=False,
        help="run the model, on this text file if one is given, and choose codes that keep its outputs",
    )


def is_wanted(args: argparse.Namespace) -> bool:
    return args.calibrate is not False and not args.dry_run


def run(
    args: argparse.Namespace, model: Model, target: str | None, type: str | None, options: dict[str, Any]
) -> int:
    if target is None or type is None:
        raise ValueError("name the file to write, and give a --type")
    # Calibration takes minutes, so what would fail at its end should fail now.
    model.check_target(target, args.calibrate)
    quantize_file(model, target, type, dry_run=True, **options)
    from ..torch import quantize_calibrated

    with progress("Quantizing") as advance:
        report = quantize_calibrated(args.source, target, type, args.calibrate, progress=advance, **options)
    show(report, args.json)
    return 0
