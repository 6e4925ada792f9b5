"""How each family of models writes a tool call. One row serves the grammar and the parser."""

import re
from typing import Literal, NamedTuple

CALL_ID = "[A-Za-z0-9]{9}"  # Mistral's templates refuse any other
_SLOT = re.compile("(%name|%arguments|%id)")


class Syntax(NamedTuple):
    """A reply's calls are `begin`, then each `call` with `separator` between them, then `end`.

    In `call`, %name, %arguments and %id are slots. The notations of arguments are
    json `{"a": "x"}`, python `a="x"`, xml `<parameter=a>x</parameter>` and gemma `{a:QxQ}`,
    where Q is `quote`.
    """

    family: str
    signature: str  # a regular expression, found in a prompt with tools and a call
    trigger: str  # where the calls start, in a reply that may have text first
    call: str
    begin: str = ""
    separator: str | None = ""  # None if a reply has room for one call only
    end: str = ""
    notation: Literal["json", "python", "xml", "gemma"] = "json"
    quote: str = ""
    unmarked: str = ""  # how a reply that is only a call starts, if the trigger may be left out
    markers: tuple[str, ...] = ()  # the parts that a vocabulary may have as control tokens
    short_ids: bool = False  # its templates refuse ids but of nine letters and digits

    @property
    def pieces(self) -> list[str]:
        """`call`, cut into its slots and the text between them."""
        return [piece for piece in _SLOT.split(self.call) if piece]


def _gemma(family: str, opener: str, closer: str, quote: str) -> Syntax:
    return Syntax(
        family=family,
        signature=re.escape(f"{opener}call:"),
        trigger=opener,
        call=f"{opener}call:%name%arguments{closer}",
        notation="gemma",
        quote=quote,
        markers=(opener, closer, quote),
    )


def _mistral(family: str, signature: str, call: str, in_a_list: bool = False) -> Syntax:
    return Syntax(
        family=family,
        signature=re.escape(signature),
        trigger="[TOOL_CALLS]",
        begin=signature if in_a_list else "",
        call=call,
        separator=", " if in_a_list else "",
        end="]" if in_a_list else "",
        markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        short_ids=True,
    )


_JSON_CALL = '{"name": "%name", "arguments": %arguments}'

HERMES = Syntax(
    family="Hermes, Qwen 2.5 and 3",
    signature=r'<tool_call>\s*\{"(name|arguments)"',
    trigger="<tool_call>",
    call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    separator="\n",
    markers=("<tool_call>", "</tool_call>"),
)
SYNTAXES = (
    Syntax(
        family="Qwen 3.5",
        signature=r"<tool_call>\s*<function=",
        trigger="<tool_call>",
        call="<tool_call>\n<function=%name>\n%arguments</function>\n</tool_call>",
        separator="\n",
        notation="xml",
        markers=HERMES.markers,
    ),
    HERMES,
    Syntax(
        family="Llama 3",
        signature=r'\{"name": "\w+", "parameters": ',
        trigger="<|python_tag|>",
        begin="<|python_tag|>",
        call='{"name": "%name", "parameters": %arguments}',
        separator=None,
        unmarked="{",
        markers=("<|python_tag|>",),
    ),
    _mistral("Mistral 7B", "[TOOL_CALLS] [", _JSON_CALL, in_a_list=True),
    _mistral("Mistral Nemo", "[TOOL_CALLS][", _JSON_CALL, in_a_list=True),
    _mistral("Mistral Small 3.2", "[CALL_ID]", "[TOOL_CALLS]%name[CALL_ID]%id[ARGS]%arguments"),
    _mistral("Ministral 3", "[ARGS]", "[TOOL_CALLS]%name[ARGS]%arguments"),
    _gemma("Gemma 4", "<|tool_call>", "<tool_call|>", '<|"|>'),
    _gemma("FunctionGemma", "<start_function_call>", "<end_function_call>", "<escape>"),
    Syntax(
        family="LFM2",
        signature=r"<\|tool_call_start\|>|<\|tool_list_start\|>|List of tools: \[",
        trigger="<|tool_call_start|>",
        begin="<|tool_call_start|>[",
        call="%name(%arguments)",
        separator=", ",
        end="]<|tool_call_end|>",
        notation="python",
        markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
)
