"""Runs a GGUF in llama.cpp's own library, on given tokens."""

import ctypes
from ctypes import POINTER, c_bool, c_char, c_char_p, c_float, c_int32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..peer import FOLDER


class _ModelParameters(ctypes.Structure):
    _fields_ = (("all", c_char * 256),)  # more than llama.h needs: it is passed in memory, and only copied


class _ContextParameters(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("n_ctx", "n_batch", "n_ubatch")),
        ("sequences", c_int32 * 4),
        ("threads", c_int32 * 2),
        ("kinds", c_int32 * 4),
        ("flash_attn_type", c_int32),
        ("rope", c_int32 * 8),
        ("callback", c_void_p * 2),
        ("cache_types", c_int32 * 2),
        ("abort", c_void_p * 2),
        ("embeddings", c_bool),
        ("rest", c_char * 128),
    )


class _Batch(ctypes.Structure):
    _fields_ = (("n_tokens", c_int32), ("arrays", c_void_p * 5), ("logits", c_void_p))


_LOG = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_errors_only = _LOG(lambda level, text, _: level == 4 and print(text.decode(errors="replace"), end=""))
_SIGNATURES = {
    "log_set": (None, _LOG, c_void_p),
    "model_default_params": (_ModelParameters,),
    "context_default_params": (_ContextParameters,),
    "model_load_from_file": (c_void_p, c_char_p, _ModelParameters),
    "init_from_model": (c_void_p, c_void_p, _ContextParameters),
    "batch_get_one": (_Batch, c_void_p, c_int32),
    "decode": (c_int32, c_void_p, _Batch),
    "get_logits": (POINTER(c_float), c_void_p),
    "get_embeddings_seq": (POINTER(c_float), c_void_p, c_int32),
    "free": (None, c_void_p),
    "model_free": (None, c_void_p),
}


@cache
def _library() -> Any:
    library = ctypes.CDLL(str(FOLDER / "native" / "bin" / "libllama.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"llama_{name}")
        function.restype, function.argtypes = result, arguments
    library.llama_log_set(_errors_only, None)
    library.llama_backend_init()
    return library


def run(path: Path, tokens: list[int], width: int, embed: bool = False) -> np.ndarray:
    """Each token's `width` logits, or the pooled embedding. The cache of keys and values is float32."""
    llama = _library()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {path}")
    parameters = llama.llama_context_default_params()
    parameters.n_ctx = parameters.n_batch = parameters.n_ubatch = 256
    parameters.threads[:], parameters.cache_types[:] = (1, 1), (0, 0)
    parameters.flash_attn_type, parameters.embeddings = 0, embed
    context = llama.llama_init_from_model(model, parameters)
    ids, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
    batch = llama.llama_batch_get_one(ids.ctypes.data, len(ids))
    batch.logits = wanted.ctypes.data
    if not context or llama.llama_decode(context, batch):
        raise RuntimeError(f"llama.cpp cannot run {path}")
    values = llama.llama_get_embeddings_seq(context, 0) if embed else llama.llama_get_logits(context)
    result = np.ctypeslib.as_array(values, (1 if embed else len(ids), width)).copy()
    llama.llama_free(context)
    llama.llama_model_free(model)
    return result
