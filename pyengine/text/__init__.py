"""Tokenizers, chat templates, and the text of a reply as it streams."""

from pyengine.text.loading import load_tokenizer
from pyengine.text.messages import Conversation, Message, Messages
from pyengine.text.prompt import Prompt, Reasoning
from pyengine.text.streaming import ReasoningSplitter, ReplyText, StopStrings
from pyengine.text.template import ChatTemplate
from pyengine.text.to_gguf import gguf_metadata
from pyengine.text.tokenizer import EndTokens, Tokenizer

__all__ = [
    "ChatTemplate",
    "Conversation",
    "EndTokens",
    "Message",
    "Messages",
    "Prompt",
    "Reasoning",
    "ReasoningSplitter",
    "ReplyText",
    "StopStrings",
    "Tokenizer",
    "gguf_metadata",
    "load_tokenizer",
]
