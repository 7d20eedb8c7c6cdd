"""Proves each family against llama.cpp's converter and llama-quantize, and its outputs against transformers.

python -m bench.models.families [--record]                          # the small random models
python -m bench.models.families HuggingFaceTB/SmolLM2-135M-Instruct # or any hub names, folders and cases
"""

import argparse
import json
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

import pyquant
from pyquant import models
from tests.models import tiny

from ..peer import FOLDER, SOURCE
from . import libllama

RECORD = Path(tiny.__file__).with_name("converter.json")
TYPES = ("f32", "q4_k_m")
TEXT = (Path(__file__).parents[2] / "README.md").read_text()
LIMIT = 0.01  # of the outputs' relative error. A wrong order, scale or mask costs 0.1 or more


def convert(folder: Path, target: Path, is_tiny: bool) -> None:
    """llama.cpp's converter at f32, in this process."""
    import conversion

    if masks := [name for name in pyquant.load(folder) if re.search(r"h\.\d+\.attn\.bias$", name)]:
        folder = Path(shutil.copytree(folder, target.with_name("without-masks")))  # which it cannot map
        tensors = load_file(folder / "model.safetensors")
        save_file({n: t for n, t in tensors.items() if n not in masks}, folder / "model.safetensors")
    settings = conversion.ModelBase.load_hparams(folder, False)
    family = conversion.get_model_class(
        conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
    )
    # It knows a pre-tokenizer only by the hash of a published vocabulary's tokens.
    known = "jina-v2-en" if family.__name__ == "BertModel" else "gpt-2"
    changes = {"get_vocab_base_pre": lambda *_: known} if is_tiny else {}
    changes["no_mtp"] = not any(name.startswith("mtp.") for name in pyquant.load(folder))
    family = type(family.__name__, (family,), {"model_arch": family.model_arch, **changes})
    family(folder, conversion.base.gguf.LlamaFileType.ALL_F32, target).write()


def differences(ours: Any, theirs: Any) -> list[str]:
    found = []
    for key in sorted(ours.metadata.keys() | theirs.metadata.keys()):
        a, b = (model.metadata.get(key) for model in (ours, theirs))
        types = [getattr(value, "kind", type(value)) for value in (a, b)]
        if (a != b or types[0] != types[1]) and not key.startswith(("general.", "pyquant.")):
            found.append(f"{key}: {a!r:.60} and {b!r:.60}")
    found += sorted(ours.keys() ^ theirs.keys())
    for name in sorted(ours.keys() & theirs.keys()):
        a, b = (model.stored[name] for model in (ours, theirs))
        if a.layout != b.layout:
            found.append(
                f"{name}: {a.layout.type.name} {a.layout.shape} and {b.layout.type.name} {b.layout.shape}"
            )
        elif not np.array_equal(*(tensor.reader()(0, a.layout.nbytes) for tensor in (a, b))):
            steps = (
                np.abs(ours[name].view("i4") - theirs[name].view("i4"))
                if name.endswith(tiny.INEXACT)
                else None
            )
            if steps is None or steps.max() > 1:
                found.append(name)
            else:
                print(f"    {name}: {steps.sum()} of {steps.size} values differ in the last bit")
    return found


def same_file(folder: Path, scratch: Path, is_tiny: bool) -> tuple[list[str], dict[str, str]]:
    """What differs from the peers' files, and those files' digests."""
    convert(folder, scratch / "converted.gguf", is_tiny)
    experts = [
        n for n, s in pyquant.load(scratch / "converted.gguf").stored.items() if s.layout.type.has_kernels
    ]
    found, digests = [], {}
    for kind in TYPES:
        if kind == "f32" and experts:  # llama-quantize can keep MXFP4 only in a quantized file
            shutil.copy(scratch / "converted.gguf", scratch / "theirs.gguf")
        else:
            kept = ["--tensor-type", r"_exps\.weight=mxfp4"] if experts else []
            words = [*kept, scratch / "converted.gguf", scratch / "theirs.gguf", kind]
            subprocess.run([FOLDER / "native/bin/llama-quantize", *words], check=True, capture_output=True)
        pyquant.quantize_file(folder, scratch / f"{kind}.gguf", kind)
        theirs = pyquant.load(scratch / "theirs.gguf")
        found += [f"{kind} {what}" for what in differences(pyquant.load(scratch / f"{kind}.gguf"), theirs)]
        digests[kind] = tiny.digest(theirs)
    return found, digests


def same_outputs(folder: Path, gguf: Path, is_tiny: bool) -> tuple[float, str]:
    """The relative error of llama.cpp's outputs, and a line about them."""
    is_encoder = pyquant.load(gguf).metadata["general.architecture"] == "bert"
    tokens = np.random.default_rng(0).integers(3, 256, 128).tolist()
    if not is_tiny:
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids[:128]
    with torch.no_grad():
        wanted = tiny.in_transformers(folder)(torch.tensor([tokens]))[0][0]
    wanted = wanted.mean(0, keepdim=True) if is_encoder else wanted
    found = torch.from_numpy(libllama.run(gguf, tokens, wanted.shape[1], is_encoder))
    error = float((found - wanted).norm() / (wanted - wanted.mean(1, keepdim=True)).norm())
    if is_encoder:
        return error, f"cosine {float(torch.cosine_similarity(found, wanted)):.6f}"
    losses = [torch.nn.functional.cross_entropy(x[:-1], torch.tensor(tokens[1:])) for x in (found, wanted)]
    return error, "perplexity {:.3f} in llama.cpp, {:.3f} in transformers".format(*map(torch.exp, losses))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases = tiny.CASES | tiny.BEYOND_THE_CONVERTER
    parser.add_argument("sources", nargs="*", default=list(cases))
    parser.add_argument("--record", action="store_true", help=f"keep the digests in {RECORD.name}")
    args = parser.parse_args()
    sys.path[:0] = str(SOURCE), str(SOURCE / "gguf-py")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    record, failures = json.loads(RECORD.read_text()) if RECORD.exists() else {}, 0
    for source in args.sources:
        with tempfile.TemporaryDirectory() as name:
            scratch, is_tiny, found = Path(name), source in cases, []
            folder = tiny.write_checkpoint(scratch / source, source) if is_tiny else models.locate(source)
            if source in tiny.BEYOND_THE_CONVERTER:
                pyquant.quantize_file(folder, scratch / "f32.gguf", "f32")
            else:
                found, record[source] = same_file(folder, scratch, is_tiny)
            error, outputs = same_outputs(folder, scratch / "f32.gguf", is_tiny)
        # llama.cpp rounds the activations that it multiplies by MXFP4.
        failed = bool(found) or not error < LIMIT * (5 if "mxfp4" in source else 1)
        failures += failed
        print(f"{'FAIL' if failed else 'ok  '} {source}: error {error:.1e}, {outputs}", *found, sep="\n    ")
    if args.record and not failures:
        RECORD.write_text(json.dumps({name: record[name] for name in tiny.CASES}, indent=1) + "\n")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
