"""Shrinks MiniLM and Whisper, saves and reloads them, and compiles them. Downloads 240 MB the first time."""

import tempfile

import torch

from pyquant.torch import load_model, load_tokenizer, quantize_model

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"

sentences = ["The cat sat on the mat.", "Quantized weights take less memory."]
audio = torch.randn(1, 80, 3000)  # stands in for 30 s of log-mel features from WhisperProcessor
inputs = {
    MINILM: dict(load_tokenizer(MINILM)(sentences, padding=True, return_tensors="pt")),
    WHISPER: {"input_features": audio, "decoder_input_ids": torch.tensor([[50258, 50259, 50359]])},
}

for name, given in inputs.items():
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model = load_model(name)
        expected = model(**given)[0]
        quantize_model(model, "q5_0")  # logs what stayed in floats
        model.save_pretrained(folder)

        small = torch.compile(load_model(folder), fullgraph=True)
        similarity = torch.cosine_similarity(small(**given)[0], expected, dim=-1).mean()
        size = model.quantization_report.nbytes / 1e6
        print(f"{type(model).__name__}: {size:.0f} MB, cosine similarity to float32 {similarity:.4f}")
