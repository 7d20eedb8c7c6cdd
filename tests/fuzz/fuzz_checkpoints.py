"""Damages the settings of small checkpoints and of their GGUFs. Each must convert, or get a ValueError.

python -m tests.fuzz.fuzz_checkpoints SECONDS [SEED]
"""

import copy
import json
import random
import resource
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from pyquant import models, quantize_file
from pyquant.files import Model

from ..models import tiny

JUNK = [None, True, False, 0, -1, 1, 2, 3, 64, 500, 2**24, 2**31 - 1, 2**64, 10**400, 0.5, 1e-300, 1e300]
JUNK += [float("nan"), float("inf"), "", "x", "\ud800", "{{ 1 / 0 }}", [], [[]], [0], [1, "a"], {}, {"a": {}}]


def damaged(value, rng, words):
    """A copy with one thing replaced, removed or added, at any depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(JUNK))
    value, action = copy.copy(value), rng.random()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if action < 0.15:
        del value[key]
    elif action < 0.35 and isinstance(value, dict):
        value[rng.choice(words)] = copy.deepcopy(rng.choice(JUNK))
    else:
        value[key] = damaged(value[key], rng, words)
    return value


def convert_damaged(folder, rng, words):
    path = rng.choice([*sorted(folder.rglob("*.json")), *[folder / "config.json"] * 3])
    original = path.read_text()
    path.write_text(json.dumps(damaged(json.loads(original), rng, words)))
    try:
        model = models.load(folder)
    finally:
        path.write_text(original)
    quantize_file(model, None, "q8_0", dry_run=True)
    try:
        models.from_gguf(model)
    except ValueError as error:
        raise AssertionError("what converts must read back") from error


def read_damaged(model, rng, words):
    keys = {key: value for key, value in model.metadata.items() if not key.startswith("tokenizer.")}
    prefix = keys["general.architecture"] + "."
    keys = damaged(keys, rng, [prefix + word for word in words])
    if isinstance(keys, dict) and not any(isinstance(value, dict) for value in keys.values()):
        models.from_gguf(Model(model.path, model.stored, keys, files=(), container="gguf"))


def main(seconds, seed="0"):
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    warnings.simplefilter("error", RuntimeWarning)
    rng, faults, count = random.Random(seed), set(), 0
    with tempfile.TemporaryDirectory() as scratch:
        folders = [tiny.write_checkpoint(Path(scratch, name), name) for name in tiny.CASES]
        files = [models.load(folder) for folder in folders]
        networks = [models.from_gguf(file) for file in files]
        settings = sorted({name for n in networks for name in (*n.config, *n.fixed, *n.aliases)})
        settings += [
            "rope_scaling",
            "rope_theta",
            "rope_type",
            "factor",
            "quantization_config",
            "text_config",
        ]
        keys = sorted({key for network in networks for key in network.write()})
        end = time.process_time() + float(seconds)
        while (start := time.process_time()) < end:
            index, count = rng.randrange(len(folders)), count + 1
            try:
                if count % 3:
                    read_damaged(files[index], rng, keys)
                else:
                    convert_damaged(folders[index], rng, settings)
            except (ValueError, OSError) as error:
                if "\n" in str(error) or len(str(error)) > 700:
                    faults.add(f"not one short line: {error!s:.200}")
            except Exception as error:
                place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
                faults.add(f"{place.filename}:{place.lineno}: {error.__cause__ or error!r:.200}")
            if time.process_time() - start > 1:
                faults.add(f"case {count} took over a second")
    print(*sorted(faults), f"{count:,} cases, {len(faults)} faults", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
