"""The words in which Qwen3-Reranker was trained to judge a document."""

from pyengine.errors import ModelFileError
from pyengine.text.tokenizer import Tokenizer

OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
CASE = "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
# As llama.cpp takes it, under the name "rerank".
TEMPLATE = OPENING + CASE.replace("{instruction}", INSTRUCTION) + CLOSING


def answer_tokens(tokenizer: Tokenizer) -> list[int]:
    """Yes, then no."""
    tokens = [tokenizer.token_id(word) for word in ("yes", "no")]
    if None in tokens:
        raise ModelFileError("The tokenizer lacks the tokens 'yes' and 'no', which give the score.")
    return [token for token in tokens if token is not None]
