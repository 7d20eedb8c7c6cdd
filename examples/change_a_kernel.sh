#!/bin/bash
# Changes a kernel, verifies it and measures the change. Run it in a clone, on an x86 CPU with AVX2.
# The change is a bad one, so that the benchmark has something to mark: batches lose their three large tiles.
set -euo pipefail
cd "$(dirname "$0")/.."
header=csrc/x86/avx2.h scratch=$(mktemp -d)
cp $header "$scratch"
trap 'cp "$scratch/avx2.h" $header && rm -r "$scratch"' EXIT

try() { python tools/try_kernels.py avx2 q4_0 "$@"; }
bench=(-- -m pyquant bench --isa avx2 --format q4_0 --op linear)

try "${bench[@]}" --json >"$scratch/before.json"
printf '#undef INT8_PANEL_TILES\n#define INT8_PANEL_TILES(X, f) X(int8_panel, 1, 2, f)\n' >>$header
try --op linear
try "${bench[@]}" --against "$scratch/before.json"
