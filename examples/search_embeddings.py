"""Searches 200,000 quantized embeddings, appends to them, and reranks the best few with exact floats."""

import time

import numpy as np

import pyquant

random = np.random.default_rng(0)


def embeddings(count: int) -> np.ndarray:
    """Stand-ins for a model's output: unit vectors of 384 dimensions."""
    vectors = random.standard_normal((count, 384), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


documents, new_documents = embeddings(200_000), embeddings(1_000)
index = pyquant.quantize(documents, "q4_0")
index = np.concatenate([index, pyquant.quantize(new_documents, "q4_0")])  # still quantized
packed = pyquant.pack(index)  # the layout for repeated searches
query = new_documents[7] + embeddings(1)[0]

start = time.perf_counter()
scores = packed @ query  # this quantizes the query to int8
candidates = np.argpartition(scores, -20)[-20:]
reranked = pyquant.linear(query, index[candidates], activations="float32")  # and this does not
best = candidates[reranked.argmax()]
milliseconds = (time.perf_counter() - start) * 1e3

print(f"{len(index):,} embeddings take {index.nbytes / 1e6:.0f} MB; float32 takes {index.size * 4 / 1e6:.0f}")
print(f"the best match is row {best:,}, found in {milliseconds:.1f} ms")
assert best == 200_007
