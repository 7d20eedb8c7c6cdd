"""Benchmarks and cross-checks that need the peer, ggml, or real models. See docs/speed.md."""
