"""MiniLM and Whisper after quantize_model, beside float32 and torch's own dynamic int8."""

import argparse
import copy
import io
import statistics
import time

import torch

from pyquant.cli.output import print_table
from pyquant.torch import load_model, quantize_model


def embed(batch, length):
    ids = torch.randint(1000, 20000, (batch, length))
    return lambda model: model(input_ids=ids)[0]


def encode():
    audio = torch.randn(1, 80, 3000)
    return lambda model: model(input_features=audio, decoder_input_ids=torch.tensor([[50258]]))[0]


def transcribe(tokens):
    audio = torch.randn(1, 80, 3000)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "language": "en"}
    return lambda model: model.generate(audio, **options)


def megabytes(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return f"{file.tell() / 1e6:.0f}"


def milliseconds(work, models, seconds):
    """Medians. The models take turns, so that a busy moment costs each alike."""
    times, end = [[] for _ in models], time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < end:
        for model, taken in zip(models, times, strict=True):
            start = time.perf_counter()
            work(model)
            taken.append(time.perf_counter() - start)
    return [f"{1000 * statistics.median(taken):.1f}" for taken in times]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=["q8_0", "q4_0"])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each row")
    args = parser.parse_args()
    torch.manual_seed(0)
    jobs = {
        "sentence-transformers/all-MiniLM-L6-v2": {
            "16 tokens": embed(1, 16),
            "16 x 64 tokens": embed(16, 64),
        },
        "openai/whisper-tiny": {"30 s of audio": encode(), "and 48 tokens": transcribe(48)},
    }
    rows = []
    for name, works in jobs.items():
        floats = load_model(name)
        models = [floats, torch.ao.quantization.quantize_dynamic(floats, {torch.nn.Linear})]
        models += [quantize_model(copy.deepcopy(floats), format) for format in args.types]
        rows.append((f"{name}, MB", *map(megabytes, models)))
        first = next(iter(works.values()))
        errors = [(first(model) - first(floats)).norm() / first(floats).norm() for model in models]
        rows.append(("relative error", *(f"{error:.3f}" for error in errors)))
        rows += [(f"{job}, ms", *milliseconds(work, models, args.seconds)) for job, work in works.items()]
    print_table(("", "float32", "torch int8", *args.types), rows)


if __name__ == "__main__":
    main()
