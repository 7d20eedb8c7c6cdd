"""A `tokenizers` tokenizer that gives the tokens that llama.cpp gives for a GGUF's metadata."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from .pretokenizers import BY_NAME, GEMMA, PreTokenizer
from .special import ROLES
from .vocabulary import KEY, SPACE, TokenType

# The ids that llama.cpp assumes, by `tokenizer.ggml.model`.
_DEFAULT_IDS = {
    "llama": {"bos": 1, "eos": 2, "unk": 0},
    "bert": {"bos": 101, "unk": 100, "sep": 102, "pad": 0, "mask": 103},
    "gpt2": {"bos": 11, "eos": 11},
    "gemma4": {},
}
# llama.cpp takes these for control tokens whatever their type: they end a turn, or mark a gap in code.
_ALWAYS_CONTROL = frozenset(
    "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> <end_of_turn> </s> "  # noqa: SIM905
    "<|endoftext|> <|end_of_text|> <EOT> [EOT] [EOS] <end_of_utterance> <eos> <turn|> <|tool_response> "
    "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>".split()
)
_ALWAYS_VISIBLE = frozenset(("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"))  # gpt-oss's


def special_ids(metadata: Mapping[str, Any]) -> dict[str, int]:
    """By role, as transformers names them: bos, eos, unk and so on."""
    given = {role: metadata.get(f"{KEY}{name}_token_id") for role, name in ROLES.items()}
    size = len(metadata.get(KEY + "tokens", ()))
    both = (*_DEFAULT_IDS.get(str(metadata.get(KEY + "model")), {}).items(), *given.items())
    return {role: int(index) for role, index in both if isinstance(index, int) and 0 <= index < size}


def _merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score.

    Of equals it takes the leftmost, so a run of spaces grows from the left: longer left parts go first.
    """
    ranked = [
        (-scores[index], -cut, token[:cut], token[cut:])
        for token, index in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return [merge[2:] for merge in sorted(ranked)]


def _spaced(model: Any, prefix: bool) -> Any:
    """A tokenizer that writes spaces as SentencePiece does."""
    from tokenizers import Tokenizer, decoders, normalizers

    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(SPACE)] * prefix + [normalizers.Replace(" ", SPACE)]
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix))])
    return tokenizer


class _LeftmostFirst:
    """Splits text into the tokens that SentencePiece makes of it when all scores are equal.

    llama.cpp's converter writes such scores where there is no tokenizer.model. No ranks can express them.
    """

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids

    def _split(self, _: int, line: Any) -> list[Any]:
        pieces: list[str] = []
        for piece in line.normalized:
            while pieces and pieces[-1] + piece in self._ids:
                piece = pieces.pop() + piece
            pieces.append(piece)
        return [line[start:end] for start, end in pairwise(accumulate(map(len, pieces), initial=0))]

    def pre_tokenize(self, text: Any) -> None:
        if self._has_no_token_across_lines:  # a slice takes time in proportion to what it is cut from
            text.split(lambda _, whole: whole.split("\n", "isolated"))
        text.split(self._split)

    @cached_property
    def _has_no_token_across_lines(self) -> bool:
        return not any("\n" in token for token in self._ids if len(token) > 1)


def _sentencepiece(about: dict[str, Any], ids: dict[str, int], unknown: str | None) -> Any:
    from tokenizers.models import BPE
    from tokenizers.pre_tokenizers import PreTokenizer as Splitter

    scores = about.get("scores") or [0.0]
    are_equal = min(scores) == max(scores)
    merges = [] if are_equal else _merges_by_score(ids, scores)
    model = BPE(ids, merges, unk_token=unknown, byte_fallback=True, ignore_merges=are_equal)
    tokenizer = _spaced(model, bool(about.get("add_space_prefix", True)))
    if are_equal:
        tokenizer.pre_tokenizer = Splitter.custom(_LeftmostFirst(ids))
    return tokenizer


def _byte_pairs(about: dict[str, Any], ids: dict[str, int], pre: PreTokenizer) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE

    pairs = ((merge[: (cut := merge.find(" ", 1))], merge[cut + 1 :]) for merge in about["merges"])
    merges = [(a, b) for a, b in dict.fromkeys(pairs) if a in ids and b in ids and a + b in ids]
    model = BPE(ids, merges, ignore_merges=pre.whole_words, byte_fallback=not pre.byte_level)
    steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.splits]
    if pre.byte_level:
        tokenizer = Tokenizer(model)
        tokenizer.decoder = decoders.ByteLevel()
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    else:
        tokenizer = _spaced(model, prefix=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def _wordpiece(about: dict[str, Any], types: list[int], unknown: str | None) -> Any:
    from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
    from tokenizers.models import WordPiece

    ids = {
        token if kind == TokenType.CONTROL else token[1:] if token.startswith(SPACE) else "##" + token: index
        for index, (token, kind) in enumerate(zip(about["tokens"], types, strict=True))
    }
    tokenizer = Tokenizer(WordPiece(ids, unk_token=unknown or "", max_input_chars_per_word=1000))
    lowercase = about.get("normalizer.lowercase", True)
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=about.get("normalizer.strip_accents", lowercase)
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def _add_whole_tokens(tokenizer: Any, tokens: list[str], types: list[int], strips: bool) -> None:
    """Those that are found in the text before it is split. With `strips` they take the blanks after them."""
    from tokenizers import AddedToken

    added = []
    for token, kind in zip(tokens, types, strict=True):
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED) and token:
            special = kind != TokenType.USER_DEFINED or token in _ALWAYS_CONTROL
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            if tokenizer.token_to_id(token) is not None:
                special &= token not in _ALWAYS_VISIBLE
                added.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
    tokenizer.add_tokens(added)


def _build(metadata: Mapping[str, Any]) -> Any:
    from tokenizers.processors import TemplateProcessing

    about = {key.removeprefix(KEY): value for key, value in metadata.items() if key.startswith(KEY)}
    kind, tokens = about["model"], about["tokens"]
    types = about.get("token_type") or [TokenType.NORMAL] * len(tokens)
    ids, roles = {token: index for index, token in enumerate(tokens)}, special_ids(metadata)
    unknown = tokens[roles["unk"]] if "unk" in roles else None
    first, last = about.get("add_bos_token"), "eos" if about.get("add_eos_token") else None
    if kind == "llama":
        tokenizer, first = _sentencepiece(about, ids, unknown), first is not False
    elif kind == "bert":
        tokenizer, first, last = _wordpiece(about, types, unknown), True, "sep"
    else:
        name = "gemma4" if kind == "gemma4" else about.get("pre") or "default"
        if name not in BY_NAME:
            raise ValueError(f"pyquant does not know the pre-tokenizer {name!r}")
        tokenizer = _byte_pairs(about, ids, BY_NAME[name])
        first = BY_NAME[name].add_bos if first is None or BY_NAME[name] is GEMMA else first
    model_name = str(metadata.get("general.name")).lower()  # llama.cpp goes by the name here
    _add_whole_tokens(tokenizer, tokens, types, strips="phi-3" in model_name or "phi3" in model_name)
    template = ["bos"] * bool(first) + ["$A"] + ([last] if last else [])
    ends = [
        {"id": end, "ids": [roles[end]], "tokens": [tokens[roles[end]]]} for end in template if end != "$A"
    ]
    tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=ends)
    return tokenizer


def from_metadata(metadata: Mapping[str, Any]) -> Any:
    """A `tokenizers.Tokenizer`."""
    kind = metadata.get(KEY + "model")
    if kind in (None, "none", "no_vocab"):
        raise ValueError("it has no tokenizer")
    if not isinstance(kind, str) or kind not in _DEFAULT_IDS:
        raise ValueError(f"its tokenizer is {kind!r}, and pyquant reads {', '.join(_DEFAULT_IDS)}")
    try:
        return _build(metadata)
    except (LookupError, TypeError, AttributeError, UnicodeError) as error:
        raise ValueError(f"its tokenizer's metadata is malformed: {error!r}") from None
