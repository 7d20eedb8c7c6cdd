"""How llama.cpp splits text before byte-pair encoding, under each name of `tokenizer.ggml.pre`."""

from typing import Any, NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"  # noqa: RUF001
_CJK = "[一-龥ࠀ-一가-\ud7ff]+"
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[一-龥\u3040-ゟ\u30a0-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)

# Upper and lower case, as checkpoints define them and as llama.cpp does, which knows only ASCII's cases.
_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASCII_CASES = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"


def _by_words(digits: str, letters: str = r"\p{L}", others: str = r"[^\s\p{L}\p{N}]") -> tuple[str]:
    """The pattern of GPT-4's tokenizer, which most later ones vary."""
    return (rf"{_CONTRACTION}|{_LEAD}{letters}+|{digits}| ?{others}+[\r\n]*|{_BLANKS}",)


def _by_case(digits: str, ending: str, upper: str, lower: str) -> tuple[str]:
    """The pattern of GPT-4o's tokenizer, which also splits camelCase."""
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


class PreTokenizer(NamedTuple):
    names: str  # separated by spaces; the first is the one written
    splits: tuple[str, ...]  # patterns, each of which divides the pieces of the one before
    whole_words: bool = False  # a piece that is a token skips the merges
    add_bos: bool = False  # where the metadata does not say
    byte_level: bool = True  # or else pieces are characters, with SentencePiece's spaces
    approximates: tuple[str, ...] = ()  # the patterns in checkpoints, where llama.cpp's differ


GEMMA = PreTokenizer("gemma4 granite-embed-multi-311m", (r"[^\n]+|\n+",), add_bos=True, byte_level=False)
_TABLE = (
    PreTokenizer(
        "gpt-2 olmo mpt phi-2 jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert "
        "roberta-bpe jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        (_GPT2,),
    ),
    PreTokenizer("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (_DIGIT, _GPT2)),
    PreTokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano",
        _by_words(_THREE_DIGITS),
        whole_words=True,
        add_bos=True,
    ),
    PreTokenizer("dbrx smaug-bpe chatglm-bpe", _by_words(_THREE_DIGITS)),
    PreTokenizer("glm4 glm5", _by_words(_THREE_DIGITS), whole_words=True),
    PreTokenizer(
        "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open grok-2", _by_words(_DIGIT)
    ),
    PreTokenizer("qwen35", _by_words(_DIGIT, r"[\p{L}\p{M}]", r"[^\s\p{L}\p{M}\p{N}]")),
    PreTokenizer(
        "gpt-4o llama4 kanana2 talkie minimax-m2",
        _by_case(_THREE_DIGITS, _CONTRACTION + "?", *_ASCII_CASES),
        approximates=_by_case(_THREE_DIGITS, _CONTRACTION + "?", *_CASES),
    ),
    PreTokenizer(
        "tekken",
        _by_case(_DIGIT, "", *_ASCII_CASES),
        whole_words=True,
        add_bos=True,
        approximates=_by_case(_DIGIT, "", *_CASES),
    ),
    PreTokenizer("minicpm5", (_THREE_DIGITS, *_by_words(r"\p{N}+")), whole_words=True),
    PreTokenizer("deepseek-v3 hunyuan-dense joyai-llm hy_v4", _DEEPSEEK_V3),
    PreTokenizer("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    PreTokenizer(
        "deepseek-llm",
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10d0}-\x{10ff}]]+",
            "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",  # noqa: RUF001
            r"\s+\z",
            _CJK,
            r"\p{N}+",
        ),
    ),
    PreTokenizer("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
    PreTokenizer("bloom poro-chat gpt3-finnish", (_BLOOM,)),
    PreTokenizer("viking", (_BLOOM, _DIGIT)),
    PreTokenizer("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    GEMMA,
)
BY_NAME = {name: row for row in _TABLE for name in row.names.split()}


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The normalizers, pre-tokenizers or post-processors in one stage of a tokenizer.json."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for each in inner for step in steps_of(each)]


def _patterns(step: dict[str, Any]) -> list[str]:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return [_GPT2] if step.get("use_regex", True) else []
    if step["type"] == "Digits":
        return [_DIGIT if step.get("individual_digits") else r"\p{N}+"]
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if step["type"] == "Split" and keeps_matches and "Regex" in step["pattern"]:
        pattern = step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
        return [pattern.replace("(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])", _CONTRACTION)]
    raise ValueError(f"llama.cpp cannot reproduce the pre-tokenizer {step}")


def recognise(definition: dict[str, Any]) -> str:
    """llama.cpp's name for the way in which a byte-level tokenizer.json splits text."""
    normalizers = [step["type"] for step in steps_of(definition.get("normalizer"))]
    for kind in set(normalizers) - {"NFC"}:  # llama.cpp skips NFC, in which nearly all text already is
        raise ValueError(f"llama.cpp cannot reproduce the normalizer {kind}")
    splits = tuple(p for step in steps_of(definition.get("pre_tokenizer")) for p in _patterns(step))
    whole_words = bool(definition["model"].get("ignore_merges"))
    if splits == (_GPT2,) and normalizers and not whole_words:
        return "olmo"  # the converter's name for GPT-NeoX's tokenizer
    for row in _TABLE:
        # The approximated ones come from tiktoken, whose merges reach every token anyway.
        if row.byte_level and (
            splits == row.approximates != () or (splits, whole_words) == (row.splits, row.whole_words)
        ):
            return row.names.split()[0]
    setting = ", with ignore_merges" if whole_words else ""
    raise ValueError(f"llama.cpp has no pre-tokenizer that splits text by {list(splits)}{setting}")
