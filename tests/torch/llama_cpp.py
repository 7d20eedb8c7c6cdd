"""The text on which llama.cpp ran the small models, and the form in which its results are recorded."""

import hashlib
from pathlib import Path

import numpy as np

RECORD = Path(__file__).with_suffix(".json")  # written by bench/running/families.py
CONTEXT, CHUNKS = 96, 3
TEXT = "".join("abcdefghijklmnopqrstuvwxyz    .\n"[byte % 32] for byte in hashlib.shake_128().digest(500))


def fingerprints(importance):
    """A number for each kind of tensor, which changes if columns, experts or blocks change places."""
    kinds = {}
    for name in sorted(importance):
        signs = np.frombuffer(hashlib.shake_128(name.encode()).digest(importance[name].size), np.int8)
        kind = name.split(".", 2)[-1].removesuffix(".weight")
        values = importance[name].ravel() / np.linalg.norm(importance[name])
        kinds[kind] = kinds.get(kind, 0) + float(values @ np.sign(signs) + np.log(importance[name].mean()))
    return {kind: round(value, 4) for kind, value in kinds.items()}
