"""Perplexity as llama-perplexity measures it, and how far predictions are from a reference model's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..analysis.distributions import Agreement, agreement
from .onednn import OneDnnLinear
from .text import cut_chunks, evaluating


@dataclass
class Perplexity:
    perplexity: float = math.nan
    error: float = math.nan  # its standard error
    tokens: int = 0  # those scored
    kl: float | None = None  # the mean KL divergence from the reference, in nats
    top_agreement: float | None = None  # the share of tokens where the likeliest is the reference's
    running: list[float] = field(default_factory=list)  # the perplexity after each chunk


class _Tally:
    def __init__(self) -> None:
        self.result, self._agreement = Perplexity(), Agreement()
        self._loss = self._squares = 0.0

    def add(self, logits: Tensor, answers: Tensor, expected: Tensor | None) -> None:
        result, losses = (
            self.result,
            torch.nn.functional.cross_entropy(logits, answers, reduction="none").double(),
        )
        result.tokens += len(losses)
        self._loss += float(losses.sum())
        self._squares += float(losses.square().sum())
        mean = self._loss / result.tokens
        variance = max(self._squares / result.tokens - mean**2, 0)
        with np.errstate(over="ignore"):
            result.perplexity = float(np.exp(mean))
        result.error = result.perplexity * math.sqrt(variance / max(result.tokens - 1, 1))
        result.running.append(result.perplexity)
        if expected is not None:
            if expected.shape != logits.shape:
                raise ValueError(
                    f"the reference knows {expected.shape[1]} tokens, and the model {logits.shape[1]}"
                )
            self._agreement += agreement(expected.numpy(), logits.numpy(), logits=True)
            result.kl = self._agreement.mean_kl
            result.top_agreement = self._agreement.argmax_agrees / result.tokens


def score_chunks(models: Sequence[Any], rows: Tensor, reference: Any = None) -> Iterator[list[Perplexity]]:
    """Yields each model's result so far, after each chunk. The reference may be one of the models."""
    tallies = [_Tally() for _ in models]
    scored = rows.shape[1] - rows.shape[1] // 2 - 1  # the first half is only context

    def predict(model: Any, row: Tensor) -> Tensor:
        with evaluating(model), OneDnnLinear():
            logits: Tensor = model(row[None], use_cache=False, logits_to_keep=scored + 1).logits
        return logits[0, -scored - 1 : -1].float()

    for row in rows:
        expected = None if reference is None else predict(reference, row)
        for model, tally in zip(models, tallies, strict=True):
            if expected is not None and model is reference:
                tally.add(expected, row[-scored:], None)
            else:
                tally.add(predict(model, row), row[-scored:], expected)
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
    """Scores the second half of each chunk of `context` tokens (512). `text` is a string or token ids."""
    *_, (result,) = score_chunks([model], cut_chunks(model, text, tokenizer, context, chunks), reference)
    return result
