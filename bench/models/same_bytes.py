"""Checks that pyquant writes llama-quantize's tensors and metadata, byte for byte.

python -m bench.models.same_bytes LLAMA_CPP/bin                 # the generated models
python -m bench.models.same_bytes LLAMA_CPP/bin gpt2-f16.gguf --text wiki.txt
"""

import argparse
import contextlib
import io
import json
import re
import subprocess
import tempfile
from pathlib import Path

import pyquant
from pyquant.cli import main as pyquant_main
from tests.files import generated

RECORD = Path(generated.__file__).with_name("llama_quantize.json")


def run(program: Path, *words: object) -> str:
    done = subprocess.run([program, *map(str, words)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{program.name} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def run_pyquant(*words: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if pyquant_main(["quantize", *generated.for_pyquant(words)]):
            raise SystemExit("pyquant failed")
    return printed.getvalue()


def compare_plans(binaries: Path, words: list[str]) -> tuple[bool, str]:
    log = run(binaries / "llama-quantize", *words)
    rows = re.findall(r"\] (\S+) +- \[.*?type = +(\w+),.*?size = [^(\n]*(?:\((\w+)\))?", log, re.DOTALL)
    expected = generated.digest_of_types({name: (new or old).lower() for name, old, new in rows})
    ours = json.loads(run_pyquant("--json", *words))["tensors"]
    return generated.digest_of_types({name: ours[name]["type"] for name in ours}) == expected, expected


def compare(binaries: Path, words: list[str]) -> tuple[bool, str]:
    """Whether both programs write the same for these words, and the digest of what the peer writes."""
    if "--dry-run" in words:
        return compare_plans(binaries, words)
    target = Path(words[-2])
    for old in target.parent.glob(f"{target.stem}*"):
        old.unlink()
    run(binaries / "llama-quantize", *words)
    theirs = pyquant.load(generated.written(target))  # which keeps the files that are about to be replaced
    run_pyquant(*words)
    ours = pyquant.load(generated.written(target))
    # pyquant adds its own keys, and records an importance matrix's files without their folders.
    own = ("pyquant.", "quantize.imatrix.file", "quantize.imatrix.dataset")
    metadata = [{k: v for k, v in m.metadata.items() if not k.startswith(own)} for m in (ours, theirs)]
    expected = generated.digest(theirs)
    return generated.digest(ours) == expected and metadata[0] == metadata[1], expected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binaries", type=Path, help="the folder that holds llama-quantize")
    parser.add_argument("models", type=Path, nargs="*", help="16- or 32-bit GGUFs; default: generated ones")
    parser.add_argument("--types", nargs="+", default=generated.TYPES)
    parser.add_argument("--imatrix", type=Path, help="quantize the given models with this importance matrix")
    parser.add_argument("--text", type=Path, help="have llama-perplexity run each result on this text")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the generated cases")
    parser.add_argument("--record", action="store_true", help="store the peer's digests for the tests")
    args = parser.parse_args()

    digests, failures = {}, 0
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "out.gguf")
        options = ["--imatrix", str(args.imatrix)] if args.imatrix else []
        cases = {
            f"{model.name} {kind}": [*options, str(model), str(target), kind]
            for model in args.models
            for kind in args.types
        } or {
            case: generated.arguments(case, Path(scratch), target)
            for case in generated.CASES + generated.PLANS
            if re.search(args.only, case)
        }
        for case, words in cases.items():
            same, digests[case] = compare(args.binaries, words)
            failures += not same
            verdict = "same" if same else "DIFFERENT"
            if args.text and args.models:
                log = run(args.binaries / "llama-perplexity", "-m", target, "-f", args.text, "--chunks", 1)
                verdict += f", perplexity {re.findall(r'PPL = ([0-9.]+)', log)[-1]}"
            print(f"{case}: {verdict}", flush=True)
    if args.record and not args.models:
        known = json.loads(RECORD.read_text()) | digests
        kept = {case: known[case] for case in generated.CASES + generated.PLANS if case in known}
        RECORD.write_text(json.dumps(kept, indent=0) + "\n")
    print(f"{len(cases) - failures} of {len(cases)} are the same")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
