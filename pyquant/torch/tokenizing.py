"""Transformers' tokenizers, made to give exactly the tokens that a GGUF or a tokenizer.json defines."""

from pathlib import Path
from typing import Any

import tokenizers
import transformers
from transformers.utils.hub import cached_file

from ..files import Model
from ..models.tokenizers import FILES, from_metadata, special_ids


def gguf_tokenizer(file: Model) -> Any:
    """From the file's metadata alone."""
    metadata = file.metadata
    try:
        backend = from_metadata(metadata)
    except ValueError as error:
        raise ValueError(f"cannot tokenize with {file.path}: {error}") from None
    tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()),
        chat_template=metadata.get("tokenizer.chat_template"),
    )
    tokenizer._tokenizer = backend  # given above, it would be copied, which takes as long as building it
    for role, index in special_ids(metadata).items():
        if role != "eot":
            setattr(tokenizer, f"{role}_token", backend.id_to_token(index))
    return tokenizer


def checkpoint_tokenizer(source: str) -> Any:
    """As tokenizer.json defines it, which each of transformers' classes would overrule in its own way."""
    if Path(source).is_dir() and not any(any(Path(source).glob(pattern)) for pattern in FILES):
        raise ValueError(f"{source} has no tokenizer; save one beside the model, or name a GGUF file")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    path = cached_file(source, "tokenizer.json", _raise_exceptions_for_missing_entries=False)
    if path and tokenizer.is_fast:
        defined, backend = tokenizers.Tokenizer.from_file(path), tokenizer.backend_tokenizer
        for stage in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(backend, stage, getattr(defined, stage))
    if not tokenizer("a", add_special_tokens=False).input_ids:  # what transformers makes of no files
        raise ValueError(f"{source} has no tokenizer; save one beside the model")
    return tokenizer
