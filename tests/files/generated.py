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
    "70b-shared": {"layers": 80, "heads_kv": 1},
    "nanbeige": {"layers": 8, "architecture": "nanbeige", "numbers": {"num_loops": 2}},
    "graniteswitch": {"layers": 15, "architecture": "graniteswitch", "numbers": {"adapters.count": 1}},
    "split": {"layers": 9, "shard_size": 25},
}
_USUAL = list(MODELS)[:6]
TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m"]
TYPES += ["q5_k_s", "q5_k_m", "q6_k", "iq4_nl", "iq4_xs", "f16", "bf16", "f32", "mxfp4_moe", "copy"]
TERNARY = ["tq1_0", "tq2_0", "q1_0", "q2_0"]
CODEBOOKS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs", "iq3_s", "iq3_m"]
OPTIONS = [
    "--pure",
    "--imatrix IMATRIX",
    "--imatrix IMATRIX --include-weights attn_v --include-weights blk.1.",
    "--imatrix IMATRIX --exclude-weights ffn_down",
    "--imatrix IMATRIX --prune-layers 5,0 --prune-layers 3",
    "--pure --token-embedding-type q8_0",
    "--output-tensor-type q5_1",
    "--leave-output-tensor",
    r"--tensor-type blk\.[01]\.(attn_v|ffn_down)=q8_0 --tensor-type attn_q=f16",
    r"--tensor-type blk\.[[:digit:]]\.attn_[^[:space:]k]\.=q5_1 --tensor-type-file LIST",
    "--override-kv llama.block_count=int:32 --override-kv a=str:b=c:d --override-kv x=float:0.1",
    "--max-buffer-size 1",
]
CASES = [f"{model} {kind}" for model in _USUAL for kind in TYPES]
CASES += [
    f"{m} {kind} {o}" for m in ("dense", "four-experts") for kind in ("q4_0", "q4_k_m") for o in OPTIONS
]
CASES += [f"eight-experts {kind} --imatrix IMATRIX" for kind in [*TYPES, "q2_k_s"]]
CASES += [f"{model} {kind}" for model in ("nanbeige", "graniteswitch") for kind in ("q4_k_m", "q3_k_m")]
CASES += ["dense 15", "dense 38", "split q4_k_m", "split q4_k_m --keep-split", "dense q8_0 --keep-split"]
CASES += [f"{model} {kind}" for model in ("dense", "four-experts") for kind in TERNARY]
CASES += [f"four-experts {kind} --imatrix IMATRIX" for kind in CODEBOOKS] + ["dense iq3_s", "tied iq3_m"]
# ggml takes seconds to prepare a codebook, so these compare the types of a dry run, and not the bytes.
PLANS = [
    f"{model} {kind} --dry-run{importance}"
    for model in [*_USUAL, "70b-shared"]
    for kind in [*CODEBOOKS, "q2_k_s"]
    for importance in ("", " --imatrix IMATRIX")[: 1 + (kind == "iq3_xxs")]
]


def _weights(name, shape):
    """Bell-shaped, from integers alone. RandomState's stream is frozen."""
    draws = np.random.RandomState(zlib.crc32(name.encode())).randint(-500, 501, (4, *shape), np.int32)
    return (draws.sum(axis=0) / 30011).astype(np.float32)


def write_model(
    path,
    layers,
    architecture="llama",
    width=256,
    hidden=256,
    heads_kv=4,
    experts=0,
    tied=False,
    numbers=(),
    shard_size=0,
):
    """Writes the model with the gguf package, and an importance matrix beside it."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_size)
    numbers = {
        "context_length": 64,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "vocab_size": 2,
        **dict(numbers),
    }
    numbers |= {"block_count": layers, "attention.head_count": 4, "attention.head_count_kv": heads_kv}
    numbers |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    for key, value in numbers.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_layer_norm_eps(1e-5)
    if architecture == "graniteswitch":
        writer.add_logit_scale(1.0)
        writer.add_uint32("graniteswitch.adapters.lora_rank", 1)
        for key in ("activate", "substitute"):
            writer.add_array(f"graniteswitch.adapters.token_ids_{key}", [1])

    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    attention = ("qkv", "output") if architecture == "falcon" else ("q", "k", "v", "output")
    layer = {"attn_norm": (width,), **{f"attn_{part}": (2, width) for part in attention}}
    layer |= {f"ffn_{part}{suffix}": (*stack, 2, width) for part in ("up", "gate")}
    layer |= {f"ffn_down{suffix}": (*stack, 2, hidden)}
    layer |= {"ffn_gate_inp": (experts, width), "ffn_down_shexp": (2, hidden)} if experts else {}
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
    path, words = folder / f"{model}.gguf", {"LIST": folder / "types.txt"}
    words["IMATRIX"] = path.with_suffix(".imatrix")
    if not words["IMATRIX"].exists():
        write_model(path, **MODELS[model])
        words["LIST"].write_text("FFN_UP=q8_0 attn_=Q4_1\r\n\nffn_down=bf16\n")
    source = path if path.exists() else min(folder.glob(f"{model}-00001-of-*.gguf"))
    return [*(str(words.get(word, word)) for word in options), str(source), str(target), kind]


def for_pyquant(words):
    """pyquant's default method for q2_0 is a better one than ggml's."""
    return ["--method", "ggml", *words] if words[-1] == "q2_0" else words


def written(target):
    """The target, or the first of the shards that took its place."""
    return target if target.exists() else min(target.parent.glob(f"{target.stem}-00001-of-*.gguf"))


def digest_of_types(types):
    return hashlib.sha256(" ".join(f"{name}={kind}" for name, kind in types.items()).encode()).hexdigest()[
        :16
    ]


def digest(model):
    """Of the file type and every tensor's name, type, shape, bytes and shard, in order."""
    total = hashlib.sha256(str(model.metadata["general.file_type"]).encode())
    for name, stored in model.stored.items():
        kind, shape, nbytes = stored.layout
        total.update(f"{name} {kind.name} {shape} {model.files.index(stored.file)}".encode())
        total.update(stored.reader()(0, nbytes))
    return total.hexdigest()[:16]
