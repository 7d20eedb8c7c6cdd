"""Estimates of the Arm kernels, beside ggml's."""
