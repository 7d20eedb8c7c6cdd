"""A checkpoint's tokenizer files as a GGUF's `tokenizer.*` metadata, and a tokenizer from that metadata."""

from .building import from_metadata, special_ids
from .converting import to_metadata
from .files import FILES

__all__ = ["FILES", "from_metadata", "special_ids", "to_metadata"]
