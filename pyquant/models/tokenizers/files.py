"""Reading the files in which a checkpoint keeps its tokenizer."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .pretokenizers import BY_NAME

FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_PRE_OF_CLASS = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2"}


class AddedToken(NamedTuple):
    text: str
    special: bool


def text_of(token: Any) -> str | None:
    """Settings give a token as its text, or as a dictionary."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def added_tokens(entries: dict[Any, Any]) -> dict[int, AddedToken]:
    return {int(i): AddedToken(entry["content"], bool(entry.get("special"))) for i, entry in entries.items()}


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = self.json("tokenizer_config.json")
        self.definition = self.json("tokenizer.json")
        self.listed = added_tokens({t["id"]: t for t in self.definition.get("added_tokens") or []})

    def text(self, name: str | Path) -> str | None:
        path = self.folder / name
        try:
            return path.read_text("utf-8-sig") if path.is_file() else None
        except UnicodeDecodeError:
            raise ValueError(f"{name} is not UTF-8 text") from None

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        text = self.text(name)
        try:
            found = {} if text is None else json.loads(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise ValueError(f"{name} does not hold a JSON object")
        return found

    def named_special(self) -> Iterator[str | None]:
        """The tokens that the settings give a role, which makes them special."""
        for key, value in (self.json("special_tokens_map.json") | self.settings).items():
            if key.endswith("_token"):
                yield text_of(value)
            elif key.endswith("_special_tokens") and isinstance(value, list | dict):
                yield from map(text_of, value.values() if isinstance(value, dict) else value)

    def added_in_settings(self) -> dict[int, AddedToken]:
        plain = {index: AddedToken(text, False) for text, index in self.json("added_tokens.json").items()}
        return plain | added_tokens(self.settings.get("added_tokens_decoder") or {})

    def older_definition(self, model_type: str) -> dict[str, Any]:
        """What tokenizer.json would hold, for a checkpoint from before there was one."""
        if (lines := self.text("vocab.txt")) is not None:
            ids = {token: index for index, token in enumerate(lines.removesuffix("\n").split("\n"))}
            normalizer = {"type": "BertNormalizer", "lowercase": self.settings.get("do_lower_case", True)}
            normalizer["strip_accents"] = self.settings.get("strip_accents")
            return {
                "model": {"type": "WordPiece", "vocab": ids},
                "normalizer": normalizer,
                "pre_tokenizer": {"type": "BertPreTokenizer"},
            }
        ids, lines = self.json("vocab.json"), self.text("merges.txt")
        if not ids or lines is None:
            raise ValueError("there is no tokenizer.json or tokenizer.model; save the tokenizer there")
        kind = self.settings.get("tokenizer_class", model_type).lower().partition("tokenizer")[0]
        if kind not in _PRE_OF_CLASS:
            raise ValueError(f"without tokenizer.json, how a {kind} tokenizer splits text is not known")
        merges = [line for line in lines.split("\n") if line and not line.startswith("#version")]
        (pattern,) = BY_NAME[_PRE_OF_CLASS[kind]].splits
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps = [split, {"type": "ByteLevel", "use_regex": False}]
        return {
            "model": {"type": "BPE", "vocab": ids, "merges": merges},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        }
