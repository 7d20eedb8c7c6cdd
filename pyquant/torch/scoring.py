"""Perplexity as llama-perplexity measures it, and how far predictions are from a reference model's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .chunks import count_workers, forward, map_chunks
from .text import cut_chunks

_CACHED_LOGITS = 1 << 17  # taken at a time, so that each pass over them finds them in a core's cache


@dataclass
class Perplexity:
    perplexity: float = math.nan
    error: float = math.nan  # its standard error
    tokens: int = 0  # those scored
    kl: float | None = None  # the mean KL divergence from the reference, in nats
    top_agreement: float | None = None  # the share of tokens where the likeliest is the reference's
    running: list[float] = field(default_factory=list)  # the perplexity after each chunk


class _Sums(NamedTuple):
    """Over some tokens."""

    tokens: int = 0
    loss: float = 0.0
    squared_loss: float = 0.0
    kl: float = 0.0
    same_top: int = 0


def _measure(logits: Tensor, answers: Tensor, expected: Tensor | None) -> _Sums:
    if expected is not None and expected.shape != logits.shape:
        raise ValueError(f"the reference knows {expected.shape[1]} tokens, and the model {logits.shape[1]}")
    losses, kl, same_top = np.empty(len(logits)), 0.0, 0
    step = max(1, _CACHED_LOGITS // logits.shape[1])
    for start in range(0, len(logits), step):
        part = slice(start, start + step)
        log_q = logits[part].float().log_softmax(-1)
        losses[part] = -log_q.gather(1, answers[part, None]).numpy()[:, 0]
        if expected is not None:
            reference = expected[part].float()
            log_p = reference.log_softmax(-1)
            same_top += int(
                (log_p.numpy().argmax(1) == log_q.numpy().argmax(1)).sum()
            )  # torch's is far slower
            # A token that both rule out adds nothing, and a NaN must show.
            gaps = log_p.clamp_(min=-1e30).sub_(log_q.clamp_(min=-1e30))
            kl += float(gaps.mul_(reference.softmax(-1)).sum())
    return _Sums(len(losses), float(losses.sum()), float(losses @ losses), kl, same_top)


class Tally:
    """One model's `result` so far."""

    def __init__(self) -> None:
        self.result, self._sums = Perplexity(), _Sums()

    def add(self, logits: Tensor, answers: Tensor, expected: Tensor | None) -> None:
        """Takes a row of logits for each answer, and the reference's logits if there is one."""
        self._count(_measure(logits, answers, expected), expected is not None)

    def _count(self, more: _Sums, has_reference: bool) -> None:
        sums = self._sums = _Sums._make(a + b for a, b in zip(self._sums, more, strict=True))
        result, mean = self.result, sums.loss / sums.tokens
        variance = max(sums.squared_loss / sums.tokens - mean**2, 0)
        with np.errstate(over="ignore"):
            result.perplexity = float(np.exp(mean))
        result.error = result.perplexity * math.sqrt(variance / max(sums.tokens - 1, 1))
        result.tokens = sums.tokens
        result.running.append(result.perplexity)
        if has_reference:
            result.kl, result.top_agreement = max(sums.kl / sums.tokens, 0.0), sums.same_top / sums.tokens


def score_chunks(models: Sequence[Any], rows: Tensor, reference: Any = None) -> Iterator[list[Perplexity]]:
    """Yields each model's result so far, after each chunk. The reference may be one of the models."""
    tallies = [Tally() for _ in models]
    scored = rows.shape[1] - rows.shape[1] // 2 - 1  # the first half is only context
    everyone = [*models] if reference is None else [*models, reference]
    for model in everyone:
        if (
            model.get_output_embeddings() is None
            or model.config.is_encoder_decoder
            or not model.can_generate()
        ):
            raise ValueError(
                f"perplexity needs a model that predicts the next token, not a {type(model).__name__}"
            )

    def predict(model: Any, row: Tensor) -> Tensor:
        logits: Tensor = forward(model, row, logits_to_keep=scored + 1).logits
        return logits[0, -scored - 1 : -1]

    def score(row: Tensor) -> list[_Sums]:
        expected = None if reference is None else predict(reference, row)
        return [
            _measure(expected, row[-scored:], None)
            if expected is not None and model is reference
            else _measure(predict(model, row), row[-scored:], expected)
            for model in models
        ]

    for found in map_chunks(score, rows, everyone, count_workers(everyone, rows)):
        for model, tally, sums in zip(models, tallies, found, strict=True):
            tally._count(sums, reference is not None and model is not reference)
        yield [tally.result for tally in tallies]


def perplexity(
    model: Any,
    text: Any,
    tokenizer: Any = None,
    *,
    reference: Any = None,
    context: int | None = None,
    chunks: int | None = None,
) -> Perplexity:
    """Scores the second half of each chunk of `context` tokens (512).

    `text` is a string, the `Path` of a text file, or token ids.
    """
    *_, (result,) = score_chunks([model], cut_chunks(model, text, tokenizer, context, chunks), reference)
    return result
