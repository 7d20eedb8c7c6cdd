"""Special tokens, which of them surround a text, and chat templates. A template is only ever copied."""

import re
from collections.abc import Mapping
from typing import Any

from .files import TokenizerFiles, text_of
from .pretokenizers import steps_of
from .vocabulary import KEY

# A role's name in a checkpoint and in a GGUF, which does spell it "seperator".
ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "sep": "seperator",
    "pad": "padding",
    "mask": "mask",
    "eot": "eot",
}


def _marks(template: list[dict[str, Any]]) -> list[str | None]:
    """A post-processor's template, with None where a text goes."""
    return [item.get("SpecialToken", {}).get("id") for item in template]


def _follow_template(step: dict[str, Any], texts: dict[str, str | None], adds: dict[str, bool]) -> None:
    single, pair = _marks(step["single"]), _marks(step.get("pair") or [])
    before, after = single[: single.index(None)], single[single.index(None) + 1 :]
    if len(before) > 1 or len(after) > 1:
        raise ValueError(f"llama.cpp adds at most one token at each end of a text, not {before} and {after}")
    if before:
        texts["bos"], adds["bos"] = before[0], True
    if after:
        if after[0] != texts["eos"]:
            texts["eot"] = texts["eos"]
        texts["eos"], adds["eos"] = after[0], True
    between = pair[len(before) + 1 : -1 - len(after)]
    if between:
        separates = [mark is not None and mark in (texts["sep"], texts["eos"]) for mark in between]
        adds["sep"] = (separates[0] and not after) or separates[1:] == [True]
        if adds["sep"]:
            texts["sep"] = texts["sep"] or texts["eos"]


def special_tokens(files: TokenizerFiles, config: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The tokenizer's own files decide, and config.json fills their gaps."""
    texts = {role: text_of(files.settings.get(f"{role}_token")) for role in ROLES} | {"eot": None}
    texts["bos"] = texts["bos"] or text_of(files.settings.get("cls_token"))
    texts["eos"] = texts["eos"] or texts["sep"]
    adds: dict[str, bool] = {}
    for step in steps_of(files.definition.get("post_processor")):
        if step["type"] == "ByteLevel":
            adds = {"bos": False, "eos": False} | adds
        elif step["type"] == "RobertaProcessing":
            adds |= {"bos": True, "eos": True, "sep": True}
        elif step["type"] == "TemplateProcessing":
            _follow_template(step, texts, adds)
        elif step["type"] != "BertProcessing":  # which is what llama.cpp's WordPiece does
            raise ValueError(f"llama.cpp cannot reproduce the post-processor {step['type']}")
    for role in ("bos", "eos", "sep"):
        if isinstance(setting := files.settings.get(f"add_{role}_token"), bool):
            adds.setdefault(role, setting)

    ids = {token.text: index for index, token in files.listed.items()}
    metadata: dict[str, Any] = {}
    for role, name in ROLES.items():
        candidates = ids.get(texts[role] or ""), config.get(f"{role}_token_id")
        if usable := [index for index in candidates if isinstance(index, int) and 0 <= index < size]:
            metadata[f"{KEY}{name}_token_id"] = usable[0]
    return metadata | {f"{KEY}add_{role}_token": value for role, value in adds.items()}


def chat_templates(files: TokenizerFiles) -> dict[str, Any]:
    found = (
        files.settings.get("chat_template")
        or files.text("chat_template.jinja")
        or files.json("chat_template.json").get("chat_template")
    )
    named = (
        {each["name"]: each["template"] for each in found} if isinstance(found, list) else {"default": found}
    )
    for path in sorted(files.folder.glob("additional_chat_templates/*.jinja")):
        named.setdefault(path.stem, files.text(path.relative_to(files.folder)))
    templates = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in named.items() if text}
    if not all(isinstance(text, str) for text in templates.values()):
        raise ValueError("a chat template is not text")
    default = templates.pop("default", None)
    metadata: dict[str, Any] = {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}
    if templates:
        metadata["tokenizer.chat_templates"] = list(templates)
    return metadata | ({"tokenizer.chat_template": default} if default else {})
