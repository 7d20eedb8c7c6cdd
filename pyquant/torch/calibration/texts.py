"""Which chunks of tokens serve for measuring, for fitting and for judging."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...files import load, save
from ...files.disk import PathLike
from ...files.writing import Progress
from ..text import CONTEXT, cut_chunks, longest_context
from .network import Network
from .samples import write_chunks

# (chunks, samples). A Hessian needs tokens in proportion to its width, and whoever gives a size wants the
# best.
_FOR_MIXES, _FOR_SIZES, _FOR_WIDE, _NARROW = (14, 28), (18, 60), (32, 64), 1024
_SAMPLE_TOKENS = 256  # what `samples` counts in
_MEASURED_TOKENS, _JUDGED_TOKENS = 4096, 2048


def _spread(rows: Tensor, count: int) -> Tensor:
    """From all over."""
    count = min(count, len(rows))
    return rows[torch.arange(count) * len(rows) // max(count, 1)]


class Counts(NamedTuple):
    """How much to calibrate on. None is the usual amount for the model's width."""

    chunks: int | None = None
    samples: int | None = None


class Chunks(NamedTuple):
    measured: Tensor
    fitted: Tensor
    judged: Tensor


class Texts:
    """The user's text, less a part that is held out, and as much as the model must add to it."""

    def __init__(
        self, network: Network, text: PathLike | None, counts: Counts, *, prices_types: bool, feedback: bool
    ) -> None:
        is_wide = network.embedding.shape[2] > _NARROW
        chunks, samples = _FOR_WIDE if is_wide else _FOR_SIZES if prices_types else _FOR_MIXES
        if text is None and not is_wide:
            samples += samples // 2
        chunks = chunks if counts.chunks is None else counts.chunks
        samples = samples if counts.samples is None else counts.samples
        if chunks < 1 or samples < (text is None):
            raise ValueError(
                "calibrating needs text: chunks must be 1 or more, and without a file so must samples"
            )
        self._network, self._tokenizer = network, network.source.tokenizer()
        self.context = context = min(CONTEXT, longest_context(network.model))
        self._measured_count = _MEASURED_TOKENS // context // (1 if prices_types else 2)
        judged_count = _JUDGED_TOKENS // context
        rows = torch.empty(0, context, dtype=torch.long)
        if text is not None:
            rows = cut_chunks(network.model, Path(text), self._tokenizer, context, None)

        held_count = min(judged_count, -(-(len(rows) - 1) // 4)) if len(rows) else 0
        is_held = torch.zeros(len(rows), dtype=torch.bool)
        is_held[len(rows) - 1 - _spread(torch.arange(len(rows)), held_count)] = True
        self.held_out = rows[is_held]
        self.given = _spread(rows[~is_held], chunks if feedback else min(chunks, self._measured_count))

        self._written_count = -(-samples * min(_SAMPLE_TOKENS, context) // context)
        if not feedback:
            self._written_count = min(self._written_count, self._measured_count) * (text is None)
        self._written_held_count = 0 if held_count else min(judged_count, max(1, self._written_count // 2))

    @property
    def facts(self) -> tuple[object, ...]:
        """All that decides the chunks."""
        return (
            self.given.tolist(),
            self._written_count,
            self._written_held_count,
            self._measured_count,
            self.context,
        )

    @property
    def counts(self) -> tuple[int, int, int, int]:
        """Of chunks: written, measured, fitted and judged."""
        fitted = len(self.given) + self._written_count
        written, judged = (
            self._written_count + self._written_held_count,
            len(self.held_out) + self._written_held_count,
        )
        return written, min(fitted, self._measured_count), fitted, judged

    def chunks(self, folder: Path, progress: Progress) -> Chunks:
        path, written = folder / "samples.gguf", self.given[:0]
        if count := self.counts[0]:
            if not path.exists():
                rows = write_chunks(self._network, self._tokenizer, count, self.context, folder, progress)
                save(path, {"tokens": rows.numpy()})
            written = torch.tensor(load(path)["tokens"])
        fitted = torch.cat([self.given, written[: self._written_count]])
        # Dealt out in turn, so that every batch has some of each kind.
        measured = _spread(fitted, self._measured_count)
        turns = torch.arange(len(measured)) % -(-len(measured) // 2)
        judged = torch.cat([self.held_out, written[self._written_count :]])
        return Chunks(measured[turns.argsort(stable=True)], fitted, judged)
