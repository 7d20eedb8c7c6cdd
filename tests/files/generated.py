"""Small models that llama-quantize accepts, with the same weights on every machine."""

import hashlib
import zlib

import gguf
import numpy as np

from pyquant.files import imatrix

# Between them they reach every rule in the recipes. Rows of 288 suit no K-quant, and rows of 40 no format.
MODELS = {
    "dense": {"layers": 16, "heads_kv": 1},
    "tied": {"layers": 3, "width": 288, "hidden": 40, "tied": True},
    "eight-experts": {"layers": 8, "experts": 8},
    "four-experts": {"layers": 8, "experts": 4, "tied": True},
    "falcon": {"layers": 16, "architecture": "falcon"},
    "70b": {"layers": 80, "heads_kv": 2},
}
TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m"]
TYPES += ["q5_k_s", "q5_k_m", "q6_k", "iq4_nl", "iq4_xs", "f16", "bf16"]
OPTIONS = [
    "--pure",
    "--imatrix IMATRIX",
    "--pure --token-embedding-type q8_0",
    "--output-tensor-type q5_1",
    "--leave-output-tensor",
    r"--tensor-type blk\.[01]\.(attn_v|ffn_down)=q8_0 --tensor-type attn_q=f16",
]
CASES = [f"{model} {kind}" for model in MODELS for kind in TYPES]
CASES += [
    f"{m} {kind} {o}" for m in ("dense", "four-experts") for kind in ("q4_0", "q4_k_m") for o in OPTIONS
]
CASES += [f"eight-experts {kind} --imatrix IMATRIX" for kind in TYPES]


def _weights(name, shape):
    """Bell-shaped, from integers alone. RandomState's stream is frozen."""
    draws = np.random.RandomState(zlib.crc32(name.encode())).randint(-500, 501, (4, *shape), np.int32)
    return (draws.sum(axis=0) / 30011).astype(np.float32)


def write_model(path, layers, architecture="llama", width=256, hidden=256, heads_kv=4, experts=0, tied=False):
    """Writes the model with the gguf package, and an importance matrix beside it."""
    writer = gguf.GGUFWriter(path, architecture)
    numbers = {
        "context_length": 64,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "vocab_size": 2,
    }
    numbers |= {"block_count": layers, "attention.head_count": 4, "attention.head_count_kv": heads_kv}
    numbers |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    for key, value in numbers.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_layer_norm_eps(1e-5)

    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    attention = ("qkv", "output") if architecture == "falcon" else ("q", "k", "v", "output")
    layer = {"attn_norm": (width,), **{f"attn_{part}": (2, width) for part in attention}}
    layer |= {f"ffn_up{suffix}": (*stack, 2, width), f"ffn_down{suffix}": (*stack, 2, hidden)}
    layer |= {"ffn_gate_inp": (experts, width)} if experts else {}
    shapes = {f"blk.{index}.{name}.weight": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= {f"{name}.weight": (2, width) for name in ("token_embd", "position_embd", "output")[: 3 - tied]}
    for name, shape in shapes.items():
        half = not experts and len(shape) > 1
        writer.add_tensor(name, _weights(name, shape).astype(np.float16 if half else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    entries = {}
    for name, shape in shapes.items():
        if name.startswith("blk.") and len(shape) > 1:
            counts = np.arange(shape[0]) * 3 if len(shape) == 3 else 7  # the first expert saw no token
            entries[name] = (np.abs(_weights(name, (*shape[:-2], shape[-1]))) * 100, counts)
    imatrix.write(path.with_suffix(".imatrix"), entries, datasets=["generated"], chunk_count=1, chunk_size=7)


def arguments(case, folder, target):
    """A case as words that suit both programs. Its model is made in `folder` on first use."""
    model, kind, *options = case.split()
    source = folder / f"{model}.gguf"
    if not source.exists():
        write_model(source, **MODELS[model])
    options = [str(source.with_suffix(".imatrix")) if word == "IMATRIX" else word for word in options]
    return [*options, str(source), str(target), kind]


def digest(model):
    """Of the file type and every tensor's name, type, shape and bytes, in order."""
    total = hashlib.sha256(str(model.metadata["general.file_type"]).encode())
    for name, stored in model.stored.items():
        kind, shape, nbytes = stored.layout
        total.update(f"{name} {kind.name} {shape}".encode())
        total.update(stored.reader()(0, nbytes))
    return total.hexdigest()[:16]
