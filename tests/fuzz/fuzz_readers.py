"""Feeds damaged files to a reader, with memory and time capped.

    python tests/fuzz/fuzz_readers.py gguf --minutes 20

A file must be refused with a ValueError, or else be readable throughout and survive being written back.
The same seed gives the same cases, and a case that fails is left on disk.
"""

import argparse
import contextlib
import io
import random
import signal
import struct
import tempfile
import time
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import pyquant
from pyquant import cli
from pyquant.cli import inspect
from pyquant.files import imatrix

EDGES = [*range(44), 63, 64, 255, 256, *(2**n + d for n in (15, 16, 23, 31, 32, 40, 63) for d in (-1, 0))]
EDGES += [2**64 - 1, 2**64 - 8, 0x7FC00000, 0x7F800000, 0x7F800001]
WEIGHTS = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 2, 32)


def gguf_seeds(path):
    tensors = {"token_embd.weight": WEIGHTS[0].astype(np.float16), "blk.0.ffn_down_exps.weight": WEIGHTS}
    tensors |= {"q": pyquant.quantize(WEIGHTS, "q4_0"), "one": np.int32(1), "none": np.zeros(0)}
    model = {"general.architecture": "a", "a.block_count": 8, "a.expert_count": 2, "general.alignment": 8}
    model |= {"a.attention.head_count": [4, 2], "a.attention.head_count_kv": 1}
    values = {"words": ["a", "", "é"], "nest": [[[1.5]], ["x"], []], "b": [True], "d": np.float64(1)}
    for contents, metadata in ((tensors, model), (tensors, {}), ({}, values)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pyquant.save(path, contents, metadata)
        yield path.read_bytes()


def imatrix_seeds(path):
    imatrix.write(path, {"a": (WEIGHTS[0, 0, :4] ** 2, 3), "b": (WEIGHTS[0] ** 2, [2, 0])}, datasets=["t"])
    yield path.read_bytes()
    entries = (struct.pack("<i1sii4f", 1, name, 2, 4, 1, 2, 0, 4) for name in (b"a", b"b"))
    yield struct.pack("<i", 2) + b"".join(entries) + struct.pack("<ii4s", 7, 4, b"text")


def array_seeds(path):
    save_file({"w": WEIGHTS[0], "mask": np.array([True])}, path, {"format": "pt"})
    yield path.read_bytes()
    for write in (np.save, np.savez, np.savez_compressed):
        write(stream := io.BytesIO(), WEIGHTS[0])
        yield stream.getvalue()


def scaled_seeds(path):
    for grid in ((), (2, 1), (1, 2), (2, 2, 1)):
        tensors = {"a.weight": WEIGHTS.astype(ml_dtypes.float8_e4m3fn), "a.weight_scale": np.ones(grid, "f2")}
        save_file(tensors if len(grid) == 3 else tensors | {"a.weight": tensors["a.weight"][0]}, path)
        yield path.read_bytes()


def option_seeds(path):
    """A case is a --tensor-type-file, and each of its lines is tried as the other options too."""
    path.touch()
    tensors = {f"blk.{layer}.ffn_down.weight": WEIGHTS[0] for layer in range(3)}
    pyquant.save(path.with_name("model.gguf"), tensors, {"general.architecture": "a", "a.block_count": 3})
    yield rb"blk\.[[:digit:]]{1,2}\.(ffn|attn)_(?:up|down)=q8_0 ^[^a-c]+?$=F16"
    yield b"0,2\n1"
    yield b"a.block_count=int:8\na.expert_count=int:-2\ngeneral.alignment=int:64"
    yield b"general.architecture=str:nanbeige\nx=float:1e39\nsplit.count=bool:true"


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 3, 8))):
        at, other = (int(rng.random() ** 2 * len(data)) for _ in range(2))  # headers come first
        width, move = rng.choice((1, 4, 8)), rng.random()
        if move < 0.5:
            data[at : at + width] = rng.choice(EDGES).to_bytes(8, "little")[:width]
        elif move < 0.8:
            data[at : at + 1] = rng.randbytes(1)
        elif move < 0.95:
            data[at : at + rng.choice((0, width, 24))] = data[other : other + rng.choice((0, width, 24))]
        else:
            del data[rng.randrange(len(data) + 1) :]
    return data


def use_model(path):
    try:
        model = pyquant.load(path)
        # An .npz member is checked only when it is read.
        tensors = dict(model) if model.container == "numpy" else None
    except ValueError:
        return False
    tensors, copy = tensors or dict(model), path.with_name("copy")
    if model.container == "gguf":
        pyquant.save(copy, tensors, model.metadata)
        again = pyquant.load(copy)
        assert [(n, t.shape) for n, t in again.items()] == [(n, t.shape) for n, t in tensors.items()]
        assert repr(again.metadata) == repr(model.metadata)
    with contextlib.redirect_stdout(io.StringIO()):
        inspect.run(argparse.Namespace(file=path, no_check=False, json=True))
    with (
        contextlib.suppress(ValueError)
        if model.container == "gguf"
        else contextlib.suppress(ValueError, TypeError)
    ):
        pyquant.quantize_file(model, copy, "q4_k_m", allow_requantize=True, threads=1)
    copy.unlink(missing_ok=True)
    return True


def use_imatrix(path):
    try:
        matrix = imatrix.read(path)
    except ValueError:
        return False
    for values in matrix.importance.values():
        assert values.dtype == np.float32 and values.ndim == 2 and values.size
        assert np.isfinite(values).all() and (values >= 0).all()
    return True


def use_options(path):
    lines = path.read_bytes().decode(errors="surrogateescape").split("\n")
    source, target, accepted = path.with_name("model.gguf"), path.with_name("out.gguf"), False
    tries = [[f"{flag}={line}" for line in lines] for flag in ("--override-kv", "--prune-layers")]
    for words in ([f"--tensor-type-file={path}"], *tries):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            try:
                status = cli.main(["quantize", str(source), str(target), "q4_k_m", "1", *words])
            except SystemExit as stop:
                status = stop.code
        assert status in (0, 2) and "Traceback" not in errors.getvalue(), errors.getvalue()
        if status == 0:
            accepted = len(pyquant.load(target)) > 0
            target.unlink()
    return accepted


READERS = {
    "gguf": (gguf_seeds, use_model),
    "imatrix": (imatrix_seeds, use_imatrix),
    "arrays": (array_seeds, use_model),
    "fp8": (scaled_seeds, use_model),
    "options": (option_seeds, use_options),
}


def cases(reader, folder, seed):
    """Runs case after case, and yields whether each was accepted."""
    make_seeds, use = READERS[reader]
    path, rng = folder / "case", random.Random(seed)
    seeds = list(make_seeds(path))
    while True:
        # A file that was accepted is sometimes damaged further, so that faults can combine.
        data = mutate(rng.choice(seeds[:4] if rng.random() < 0.5 else seeds), rng)
        path.unlink()
        path.write_bytes(data)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", RuntimeWarning)
            accepted = use(path)
        if accepted:
            seeds[4:] = [*seeds[4:][-200:], data]
        yield accepted


def main():
    import resource

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("--minutes", type=float, default=20, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    signal.signal(signal.SIGPROF, signal.default_int_handler)  # a slow case shows as KeyboardInterrupt
    folder, outcomes = Path(tempfile.mkdtemp()), []
    print(f"The current case is {folder / 'case'}", flush=True)
    for accepted in cases(args.reader, folder, args.seed):
        signal.setitimer(signal.ITIMER_PROF, 2)
        outcomes.append(accepted)
        if time.process_time() > 60 * args.minutes:
            break
    print(
        f"{len(outcomes):,} cases, {sum(outcomes):,} accepted, {time.process_time():.0f} s of CPU: no fault"
    )


if __name__ == "__main__":
    main()
