"""The way in to constrained replies. A plain chat imports nothing beyond this file."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyengine.sampling.constraint import Constraint, TokenIndex
    from pyengine.text import Reasoning, Tokenizer
    from pyengine.text.tools import ToolUse


class Grammars:
    """Makes the constraints of one model. It costs nothing until the first is asked for."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._tokenizer = tokenizer
        self._size = vocabulary_size
        self._index: TokenIndex | None = None
        self._indexing = threading.Lock()

    def constraint(
        self, schema: Any, tools: ToolUse | None = None, reasoning: Reasoning | None = None
    ) -> Constraint | None:
        """None if the reply is free. Raises ValueError for what cannot be enforced."""
        tools = tools if tools and tools.tools else None
        if schema is None and tools is None:
            return None
        from pyengine.sampling.constraint import Constraint, TokenIndex
        from pyengine.sampling.reply_grammar import compile_reply

        grammar = compile_reply(self._tokenizer, schema, tools, reasoning)
        with self._indexing:  # it is large, so threads must not each build one
            self._index = self._index or TokenIndex(self._tokenizer, self._size)
        return Constraint(grammar, self._index)
