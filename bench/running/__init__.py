"""`perplexity` and `calibrate` beside llama.cpp's tools."""
