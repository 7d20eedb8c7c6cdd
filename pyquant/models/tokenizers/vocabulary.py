"""A vocabulary as a GGUF lists it: the text, type and score of each token."""

from enum import IntEnum

KEY = "tokenizer.ggml."
SPACE = "▁"  # SentencePiece's stand-in for a space
ADDED_SCORE = -1000.0
_PADDING_SCORE = -10000.0


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # never matched in plain text
    USER_DEFINED = 4  # matched in plain text, before anything else
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """One token for each row of the embedding. Rows that the tokenizer lacks hold padding."""

    def __init__(self, size: int) -> None:
        self.tokens = [f"[PAD{index}]" for index in range(size)]
        self.types = [TokenType.UNUSED.value] * size
        self.scores = [_PADDING_SCORE] * size

    def put(self, index: int, token: str, kind: TokenType, score: float = ADDED_SCORE) -> None:
        if not 0 <= index < len(self.tokens):
            raise ValueError(
                f"token {token!r} has the id {index}, and the embedding has {len(self.tokens)} rows"
            )
        self.tokens[index], self.types[index], self.scores[index] = token, kind.value, score

    def check_distinct(self) -> None:
        """llama.cpp aborts on a repeated token. It gives empty ones names of its own."""
        seen = set()
        for token in filter(None, self.tokens):
            if token in seen:
                raise ValueError(f"llama.cpp cannot load a vocabulary that has {token!r} twice")
            seen.add(token)
