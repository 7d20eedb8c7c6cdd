"""Whole models, beside llama.cpp: the same bytes, and the time and memory of the whole process."""
