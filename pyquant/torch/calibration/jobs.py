"""From a source to finished files: the passes in order, and what the report says of them."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from ...core.registry import FormatLike
from ...core.text import some
from ...core.threads import default_threads, thread_count, thread_limit
from ...files import Model, load
from ...files.disk import PathLike
from ...files.writing import Progress
from ...quantizing import Choice, Planner, Report, open_source, plan, quantize_file
from ...quantizing.report import why_importance_is_needed
from ...sizing import Budget, Measurement, Menu, workspace
from ...sizing.measurement import load_measurement, save_measurement
from ...sizing.requests import check_request, planning, read_budgets, targets_for
from ..chunks import WholeChunks
from ..sources import describe
from ..swapping import torch_threads
from .fitting import fit
from .judging import judge
from .network import Network
from .rounding import Rounder
from .sensitivity import measure
from .shelf import Shelf
from .texts import Chunks, Counts, Texts

# The shelf keeps in memory what a block's weights and Hessians leave of this.
_MEMORY, _BYTES_PER_WEIGHT = 1 << 30, 14
# Each pass's time for a chunk, roughly, for the progress bar.
_WRITING, _MEASURING, _FITTING, _JUDGING = 0.5, 2.0, 1.0, 1.2


class Outcome(NamedTuple):
    report: Report
    predicted_kl: float | None  # None if a mix chose the types
    kl: float | None  # on text that calibration did not see; None in a dry run


class _Job:
    def __init__(
        self,
        model: Model,
        text: PathLike | None,
        counts: Counts,
        progress: Progress | None,
        *,
        prices_types: bool,
        feedback: bool,
        files: int,
    ) -> None:
        self._model, self._network = model, Network(describe(model))
        self._settings = {"prices_types": prices_types, "feedback": feedback}
        self._texts = Texts(self._network, text, counts, **self._settings)
        self._folder = workspace.folder_for(model, self._texts.facts)
        written, measured, fitted, judged = self._texts.counts
        self._costs = (
            _WRITING * written,
            _MEASURING * measured,
            _FITTING * fitted * feedback,
            _JUDGING * judged,
        )
        self._progress = progress or (lambda done, total: None)
        self._done, self._total = 0.0, sum(self._costs[:2]) + files * sum(self._costs[2:])

    def _stretch(self, cost: float) -> Progress:
        """The next part of the progress bar."""
        start, self._done = self._done, self._done + cost
        return lambda done, total: self._progress(min(1, (start + cost * done / total) / self._total), 1)

    def _shelf(self) -> closing[Shelf]:
        largest = max(sum(m.stored.layout.size for m in block.matrices) for block in self._network.blocks)
        return closing(Shelf(self._folder, max(0, _MEMORY - _BYTES_PER_WEIGHT * largest)))

    @property
    def calibrated(self) -> set[str]:
        """The tensors that are rounded with feedback, if they are quantized."""
        return set(self.measurement) if self._settings["feedback"] else set()

    @cached_property
    def _chunks(self) -> Chunks:
        return self._texts.chunks(self._folder, self._stretch(self._costs[0]))

    @cached_property
    def measurement(self) -> Measurement:
        path = self._folder / f"measurement-{workspace.digest(self._settings)}.gguf"
        chunks, progress = self._chunks.measured, self._stretch(self._costs[1])
        if not path.exists():
            with self._shelf() as shelf, WholeChunks():
                save_measurement(path, measure(self._network, chunks, shelf, progress, **self._settings))
        return load_measurement(path)

    def check_importance(self, type: FormatLike, options: Mapping[str, Any]) -> None:
        """A tensor that is no layer gets no feedback, so a type of 1 or 2 bits needs importance for it."""
        planner = Planner(self._model, type, **planning(options))
        planner.choices = {n: c for n, c in planner.choices.items() if n not in self._network.matrices}
        if lack := why_importance_is_needed(planner):
            raise ValueError(lack)

    def _write_calibrated(
        self, target: PathLike, type: FormatLike | None, options: Mapping[str, Any]
    ) -> Report:
        quantized = {
            name: choice for name, choice in plan(self._model, type, **options).items() if choice.method
        }
        choices: dict[str, Choice] = {name: c for name, c in quantized.items() if name in self.calibrated}
        rounder = Rounder(choices, self.measurement, str(options.get("method")).lower())
        types = {
            name: (choice.type, choice.method == rounder.method and choice.method)
            for name, choice in choices.items()
        }
        folder = self._folder / workspace.digest(types, self._settings)
        with (
            FileLock(folder.with_suffix(".lock")),
            self._shelf() as shelf,
        ):  # a second run of the same job waits
            folder.mkdir(exist_ok=True)
            chunks, progress = self._chunks.fitted, self._stretch(self._costs[2])
            with WholeChunks():
                encoded, resumed = fit(self._network, chunks, rounder, folder, shelf, progress)
            report = quantize_file(self._model, target, type, encoded=encoded, **options)
            names = set(encoded)
            del encoded  # which closes its files
            shutil.rmtree(folder, ignore_errors=True)
        if resumed:
            report.notes.append(
                f"resumed an interrupted run after block {resumed} of {len(self._network.blocks)}"
            )
        report.notes.append(f"calibrated {len(names)} tensors on {chunks.numel():,} tokens")
        if rest := [name for name in quantized if name not in names]:
            report.notes.append(f"not run as a layer, so rounded without feedback: {some(rest)}")
        return report

    def write(self, target: PathLike, type: FormatLike | None, options: Mapping[str, Any]) -> Report:
        if self._settings["feedback"]:
            return self._write_calibrated(target, type, options)
        return quantize_file(self._model, target, type, **options)

    def judge(self, report: Report) -> float | None:
        written, progress = load(str(report.target)).stored, self._stretch(self._costs[3])
        chunks = self._chunks.judged
        with WholeChunks():
            result = judge(self._network, written, chunks, progress)
        kind = "of the text" if len(self._texts.held_out) else "that the model wrote, and"
        report.notes.append(
            f"KL divergence {result.kl:.4f}, measured on {result.tokens:,} tokens {kind} "
            "that calibration did not see"
        )
        return result.kl


@contextmanager
def _running(threads: int | None) -> Iterator[None]:
    count = (
        thread_count(threads, 1e18)
        if threads is not None
        else min(default_threads(), torch.get_num_threads())
    )
    with torch_threads(count), thread_limit(count), torch.no_grad():
        yield


def calibrate_mix(
    source: PathLike | Model,
    target: PathLike,
    type: FormatLike,
    text: PathLike | None,
    counts: Counts,
    progress: Progress | None,
    options: Mapping[str, Any],
) -> Outcome:
    model = open_source(source, options.get("keep_names", False))
    check_request(model, [target], text, options)
    if not any(
        choice.method
        for choice in quantize_file(model, target, type, dry_run=True, **options).tensors.values()
    ):
        raise ValueError("these options quantize no tensor, so there is nothing to calibrate")
    with _running(options.get("threads")):
        job = _Job(model, text, counts, progress, prices_types=False, feedback=True, files=1)
        job.check_importance(type, options)
        report = job.write(target, type, options)
        return Outcome(report, None, job.judge(report))


def quantize_calibrated(
    source: PathLike | Model,
    target: PathLike,
    type: FormatLike,
    text: PathLike | None = None,
    *,
    chunks: int | None = None,
    samples: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """`quantize_file` for a language model, with codes chosen to keep its outputs as they were.

    The model runs on `chunks` chunks of the file `text`, if there is one, and on `samples` times 256 tokens
    that it writes.
    """
    return calibrate_mix(source, target, type, text, Counts(chunks, samples), progress, options).report


def quantize_to_size(
    source: PathLike | Model,
    target: PathLike | None,
    size: str | int | Sequence[str | int] = (),
    *,
    bpw: float | str | Sequence[float | str] = (),
    text: PathLike | None = None,
    calibrate: bool = False,
    chunks: int | None = None,
    samples: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> list[Outcome]:
    """Writes the best GGUF of each `size`, such as "80MB", and of each `bpw`, from one measurement.

    For more than one, "{size}" in `target` stands for each. `options` are those of `quantize_file`.
    """
    budgets: list[Budget] = read_budgets(size, bpw)
    targets = targets_for(target, budgets, dry_run)
    model = open_source(source, options.get("keep_names", False))
    check_request(model, targets, text, options)
    menu, outcomes = Menu(model, options, calibrate), []
    for budget in budgets:
        menu.check(budget)
    with _running(options.get("threads")):
        files = 0 if dry_run else len(budgets)
        job = _Job(
            model, text, Counts(chunks, samples), progress, prices_types=True, feedback=calibrate, files=files
        )
        for budget, path in zip(budgets, targets, strict=True):
            chosen = menu.choose(budget, job.measurement, job.calibrated)
            report = chosen.report if dry_run or path is None else job.write(path, None, chosen.options)
            report = report._replace(type="mixed", notes=[*report.notes, *chosen.notes])
            outcomes.append(
                Outcome(report, chosen.predicted_kl, job.judge(report) if report.target else None)
            )
    return outcomes
