"""A checkpoint's tokenizer as the metadata that llama.cpp's converter writes for it."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .files import AddedToken, TokenizerFiles
from .pretokenizers import BY_NAME, recognise, steps_of
from .special import chat_templates, special_tokens
from .vocabulary import KEY, SPACE, TokenType, Vocabulary

_BYTE = re.compile("<0x[0-9A-Fa-f]{2}>")
# Control tokens that some checkpoints fail to mark as special.
_LOOKS_SPECIAL = re.compile(r"<pad>|<mask>|<2mass>|\[@BOS@\]|<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>", re.DOTALL)
# llama.cpp's chat parser must see these in Gemma 4's output, where control tokens are hidden.
_GEMMA4_VISIBLE = re.compile(
    r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>'
)
_SMOLLM_SIZE = 49152  # the converter turns BOS off for a Llama with so many tokens


class _Conversion:
    """Each kind of tokenizer has a method, which fills the vocabulary and returns its own keys."""

    def __init__(
        self, files: TokenizerFiles, architecture: str, size: int, note: Callable[[str], None]
    ) -> None:
        self.files, self.architecture, self.note = files, architecture, note
        self.vocabulary = Vocabulary(size)

    def _add(self, added: Mapping[int, AddedToken]) -> None:
        literal = self.architecture == "phi3" and (self.files.folder / "tokenizer.model").is_file()
        for index, (text, special) in added.items():
            if index >= len(self.vocabulary.tokens):
                self.note(f"the added token {text!r} has no row in the embedding, and is left out")
            elif self.architecture == "gemma4" and _GEMMA4_VISIBLE.fullmatch(text):
                self.vocabulary.put(index, text, TokenType.USER_DEFINED)
            elif special or (not literal and _LOOKS_SPECIAL.fullmatch(text)):
                self.vocabulary.put(index, text, TokenType.CONTROL)
            else:  # llama.cpp looks for these before it replaces spaces
                self.vocabulary.put(
                    index, text if literal else text.replace(SPACE, " "), TokenType.USER_DEFINED
                )

    def _fill(self, ids: Mapping[str, int], *, byte_tokens: bool = False) -> None:
        for token, index in ids.items():
            is_byte = byte_tokens and _BYTE.fullmatch(token)
            self.vocabulary.put(index, token, TokenType.BYTE if is_byte else TokenType.NORMAL)
        added = self.files.added_in_settings() | self.files.listed
        known = {**ids, **{token.text: index for index, token in added.items()}}
        self._add(added | {known[t]: AddedToken(t, True) for t in self.files.named_special() if t in known})

    def sentencepiece(self) -> dict[str, Any]:
        from sentencepiece import SentencePieceProcessor

        try:
            model = SentencePieceProcessor(model_proto=(self.files.folder / "tokenizer.model").read_bytes())
        except RuntimeError:
            raise ValueError("tokenizer.model is not a SentencePiece model") from None
        ids = list(range(model.get_piece_size()))
        for index, token, score in zip(ids, model.id_to_piece(ids), model.get_score(ids), strict=True):
            self.vocabulary.put(index, token, TokenType.NORMAL, score)
        for kind in (TokenType.BYTE, TokenType.UNUSED, TokenType.CONTROL, TokenType.UNKNOWN):
            for index, chosen in enumerate(getattr(model, f"is_{kind.name.lower()}")(ids)):
                if chosen:
                    self.vocabulary.types[index] = kind.value
        listed = self.files.listed
        if self.architecture == "phi3":
            self._add(self.files.added_in_settings() | listed)
        else:  # transformers 5 saves new tokens in tokenizer.json alone
            self._add({i: t for i, t in listed.items() if i >= len(ids)} | self.files.added_in_settings())
        keys: dict[str, Any] = {"model": "llama", "pre": "default", "scores": self.vocabulary.scores}
        return keys | ({"add_space_prefix": False} if self.architecture.startswith("gemma") else {})

    def byte_level(self, definition: dict[str, Any]) -> dict[str, Any]:
        name = recognise(definition)
        self._fill(definition["model"]["vocab"])
        return {"model": "gpt2", "pre": name, "merges": _merges(definition["model"])}

    def byte_fallback(self, definition: dict[str, Any]) -> dict[str, Any]:
        """A SentencePiece model of which only the tokenizer.json was kept."""
        model, prefix = definition["model"], _adds_space(definition)
        # llama.cpp has BPE with merges for Gemma's definition alone: no prefix, and no token across lines.
        as_gemma = not prefix and not any("\n" in token and token.strip("\n") for token in model["vocab"])
        self._fill(model["vocab"], byte_tokens=not (as_gemma and self.architecture == "gemma3"))
        scores = self.vocabulary.scores
        if self.architecture == "gemma4" and as_gemma:
            keys = {"model": "gemma4", "scores": scores, "add_space_prefix": False, "add_bos_token": True}
            return keys | {"merges": _merges(model)}
        if self.architecture == "gemma3" and as_gemma:
            return {"model": "gpt2", "pre": "gemma4", "merges": _merges(model)}
        # llama.cpp merges the pair with the best score first. The converter gives all tokens one score,
        # which changes the tokens of most texts, so these come from the order of the merges.
        for rank, merge in reversed(list(enumerate(model["merges"]))):
            scores[model["vocab"]["".join(merge.split(" ") if isinstance(merge, str) else merge)]] = -float(
                rank
            )
        keys = {"model": "llama", "pre": "default", "scores": scores}
        return keys | ({} if prefix else {"add_space_prefix": False})

    def wordpiece(self, definition: dict[str, Any]) -> dict[str, Any]:
        model, keys = definition["model"], {"model": "bert", "pre": "jina-v2-en"}  # llama.cpp ignores "pre"
        splits = [step["type"] for step in steps_of(definition.get("pre_tokenizer"))]
        if splits != ["BertPreTokenizer"] or model.get("continuing_subword_prefix", "##") != "##":
            raise ValueError(f"llama.cpp's WordPiece splits text only as BERT's does, not by {splits}")
        flags: dict[str, Any] = {}
        for step in steps_of(definition.get("normalizer")):
            if step["type"] == "BertNormalizer" and step.get("handle_chinese_chars", True):
                flags |= {
                    key: step[key] for key in ("lowercase", "strip_accents") if step.get(key) is not None
                }
            elif step["type"] in ("Lowercase", "StripAccents"):
                flags = {"strip_accents": False} | flags
                flags["lowercase" if step["type"] == "Lowercase" else "strip_accents"] = True
            elif step["type"] not in ("NFC", "NFD"):
                raise ValueError(f"llama.cpp cannot reproduce the normalizer {step}")
        self._fill(model["vocab"])
        tokens, types = self.vocabulary.tokens, self.vocabulary.types
        for index, token in enumerate(tokens):  # llama.cpp marks the start of a word, not its continuation
            if token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"):
                types[index] = TokenType.CONTROL.value
            elif types[index] != TokenType.CONTROL:
                tokens[index] = token[2:] if token.startswith("##") else SPACE + token
        return keys | {f"normalizer.{key}": value for key, value in ({"lowercase": False} | flags).items()}

    def run(self, model_type: str) -> dict[str, Any]:
        definition = self.files.definition
        steps = [step["type"] for step in steps_of(definition.get("pre_tokenizer"))]
        if "ByteLevel" not in steps and (self.files.folder / "tokenizer.model").is_file():
            return self.sentencepiece()
        definition = definition or self.files.older_definition(model_type)
        model = definition["model"]
        kind = model.get("type") or ("BPE" if "merges" in model else "WordPiece")
        if kind == "WordPiece" and isinstance(model["vocab"], dict):
            return self.wordpiece(definition)
        if kind != "BPE":
            raise ValueError(
                "only BPE, SentencePiece and WordPiece are converted, and this one is Unigram or WordLevel"
            )
        for setting in ("continuing_subword_prefix", "end_of_word_suffix"):
            if model.get(setting):
                raise ValueError(f"llama.cpp cannot reproduce BPE with {setting}")
        if any(step["type"] == "ByteLevel" for step in steps_of(definition.get("pre_tokenizer"))):
            return self.byte_level(definition)
        if model.get("byte_fallback"):
            return self.byte_fallback(definition)
        raise ValueError("llama.cpp cannot reproduce BPE that neither works on bytes nor falls back to them")


def _merges(model: dict[str, Any]) -> list[str]:
    """A space divides the two parts, so one inside a part takes its byte-level form."""
    if not model["merges"]:
        raise ValueError("llama.cpp cannot load BPE that has no merges")
    if isinstance(model["merges"][0], str):
        return list(map(str, model["merges"]))
    return [f"{left.replace(' ', 'Ġ')} {right.replace(' ', 'Ġ')}" for left, right in model["merges"]]


def _adds_space(definition: dict[str, Any]) -> bool:
    """Whether a SentencePiece-like tokenizer.json puts a space before the text."""
    adds = replaces = False
    for step in steps_of(definition.get("normalizer")) + steps_of(definition.get("pre_tokenizer")):
        on_spaces = step.get("pattern") == {"String": " "}
        if step["type"] == "Metaspace" and step["replacement"] == SPACE:
            replaces = True
            adds |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
        elif step["type"] == "Prepend" and step["prepend"] == SPACE:
            adds = True
        elif step["type"] == "Replace" and on_spaces and step["content"] == SPACE:
            replaces = True
        elif not (step["type"] == "Split" and on_spaces and replaces):  # no space is left to split on
            raise ValueError(f"llama.cpp's SentencePiece cannot reproduce {step}")
    if not replaces:
        raise ValueError(f"llama.cpp's SentencePiece writes a space as {SPACE}, and this tokenizer does not")
    return adds


def _convert(conversion: _Conversion, config: Mapping[str, Any]) -> dict[str, Any]:
    files, vocabulary = conversion.files, conversion.vocabulary
    keys = conversion.run(config.get("model_type", ""))
    vocabulary.check_distinct()
    size = len(vocabulary.tokens)
    keys |= {"tokens": vocabulary.tokens, "token_type": vocabulary.types}
    if conversion.architecture == "llama" and isinstance(
        prefix := files.settings.get("add_prefix_space"), bool
    ):
        keys["add_space_prefix"] = prefix
    metadata = special_tokens(files, config, size) | {KEY + key: value for key, value in keys.items()}
    bos_by_default = keys["model"] == "gpt2" and BY_NAME[keys["pre"]].add_bos
    if bos_by_default or (conversion.architecture, size) == ("llama", _SMOLLM_SIZE):
        metadata.setdefault(KEY + "add_bos_token", False)
    return metadata | chat_templates(files)


def to_metadata(
    folder: Path,
    config: Mapping[str, Any],
    architecture: str,
    note: Callable[[str], None] = lambda message: None,
) -> dict[str, Any]:
    """Every `tokenizer.*` key, padded to the config's `vocab_size`. `note` hears of what is left out."""
    try:
        return _convert(_Conversion(TokenizerFiles(folder), architecture, config["vocab_size"], note), config)
    except ValueError as error:
        raise ValueError(f"cannot convert the tokenizer in {folder}: {error}") from None
    except (LookupError, TypeError, AttributeError, RecursionError) as error:  # JSON of the wrong shape
        raise ValueError(f"the tokenizer's files in {folder} are malformed: {error!r}") from None
