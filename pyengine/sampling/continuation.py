"""Tokenizing text that continues other text."""

from pyengine.text.tokenizer import Tokenizer


def encode_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokens that spell exactly `text`: with no leading space added, and nothing normalised."""
    wanted = text.encode()
    for lead in "", "\n", "\x01":
        tokens = tokenizer.encode_parts([lead + text])
        spellings = [tokenizer.token_bytes(token) for token in tokens]
        extra = sum(map(len, spellings)) - len(wanted)
        while extra > 0:
            extra -= len(spellings.pop(0))
        if b"".join(spellings) == wanted:
            return tokens[len(tokens) - len(spellings) :]
    return [_byte_token(tokenizer, byte) for byte in wanted]


def _byte_token(tokenizer: Tokenizer, byte: int) -> int:
    for token in range(tokenizer.size):
        if not tokenizer.is_control(token) and tokenizer.token_bytes(token) == bytes([byte]):
            return token
    raise ValueError(f"this model has no token for the byte {byte:#04x}")
