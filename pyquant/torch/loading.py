"""Opening a model and its tokenizer from a hub name, a folder or a GGUF."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, GgufConfig

from ..files import Model, load
from ..files.disk import PathLike
from .layers import QuantizedEmbedding, QuantizedLinear, stored_weight
from .swapping import adapt, ends_of


def _open_gguf(source: PathLike) -> Model | None:
    """None for a folder or a hub name. Our reader goes first, as it names what is wrong with a file."""
    path = Path(source)
    if not path.exists() and (path.suffix == ".gguf" or os.fspath(source).startswith((".", os.sep))):
        raise FileNotFoundError(errno.ENOENT, "No such model", os.fspath(source))
    if not path.is_file():
        return None
    file = load(path)
    if file.container != "gguf" or "general.architecture" not in file.metadata:
        raise ValueError(f"{source} does not describe a network; give the model's folder or llama.cpp's GGUF")
    if len(file.files) > 1:
        raise ValueError(f"transformers cannot run the split GGUF {source}; join it with llama-gguf-split")
    return file


@contextmanager
def _opening(source: PathLike) -> Iterator[dict[str, Any]]:
    """Yields where `from_pretrained` should look. Code that comes with a model is never run."""
    where: dict[str, Any] = {"pretrained_model_name_or_path": os.fspath(source), "trust_remote_code": False}
    if _open_gguf(source) is not None:
        path = Path(source).absolute()
        where |= {"pretrained_model_name_or_path": str(path.parent), "gguf_file": str(path)}
    try:
        with redirect_stderr(io.StringIO()):  # its progress bars, which it draws on a terminal or not
            yield where
    except (OSError, MemoryError):
        raise
    except Exception as error:  # transformers raises any kind for a model that it does not know
        raise ValueError(f"transformers cannot load {source}: {error}") from error


def _load_quantized(folder: Path, file: Model, where: dict[str, Any]) -> Any:
    """Rebuilds a model that was saved after `quantize_model`, without ever making its float weights."""
    with accelerate.init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(**where))  # type: ignore[no-untyped-call]
    state = {name: tensor for part in file.files for name, tensor in load_file(part.path).items()}
    names = {module: name + "." for name, module in model.named_modules()}
    embedding, head = ends_of(model)
    tied = names[head] + "weight" not in state  # save_pretrained keeps one copy
    if tied:
        state[names[head] + "weight"] = state[names[embedding] + "weight"]
    for module, prefix in names.items():
        if prefix + "format" in state:
            weight, bias = stored_weight(state, prefix), state.get(prefix + "bias")
            model.set_submodule(
                prefix[:-1],
                QuantizedEmbedding(weight, module.weight.dtype)
                if module is embedding
                else QuantizedLinear(weight, bias, packed=False)
                if tied and module is head
                else QuantizedLinear(weight, bias),
            )
    model.load_state_dict(state, assign=True)
    if tied and not isinstance(ends_of(model)[1], QuantizedLinear):
        head.weight = embedding.weight
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    adapt(model)
    return model.eval()


def load_model(source: PathLike, dtype: torch.dtype = torch.float32) -> Any:
    """A causal language model. A quantized GGUF is decoded; a model saved after `quantize_model` is not."""
    with _opening(source) as where:
        if any(Path(source).glob("model*.safetensors")):
            file = load(source)
            if any(name.endswith(".format") for name in file):
                return _load_quantized(Path(source), file, where)
        if "gguf_file" in where:
            where["quantization_config"] = GgufConfig(dequantize=True)
        loaded: Any = AutoModelForCausalLM.from_pretrained(**where, dtype=dtype, output_loading_info=True)
    model, found = loaded
    if found["missing_keys"]:  # transformers would run on with random weights
        raise ValueError(f"{source} has no weights for {min(found['missing_keys'])}")
    return model


def load_tokenizer(source: PathLike) -> Any:
    with _opening(source) as where:
        if "gguf_file" in where:
            about = load(source).metadata  # llama.cpp's SentencePiece vocabularies add BOS unless told not to
            usual = about.get("tokenizer.ggml.model") == "llama"
            where["add_bos_token"] = about.get("tokenizer.ggml.add_bos_token", usual)
        tokenizer = AutoTokenizer.from_pretrained(**where)
    if not tokenizer("a", add_special_tokens=False).input_ids:  # what transformers makes of no files
        raise ValueError(f"{source} has no tokenizer; save one beside the model")
    return tokenizer
