"""Small chat templates in each family's syntax for tools, and ways to drive a constraint."""

import json

import numpy as np

from pyengine.text import load_tokenizer
from support.models import write_tokenizer

CONTROLS = [
    "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call>", "<tool_call|>",
    "<start_function_call>", "<end_function_call>", "<escape>", "<|tool_call_start|>",
    "<|tool_call_end|>", "<|tool_list_start|>", '<|"|>',
]  # fmt: skip
WORDS = ["<tool_call>", "</tool_call>", '"}', "}}", '{"', ">\n", '",', "',", "'s"]
VOCABULARY_SIZE = 320  # with a few rows of padding


def template(calls="", definitions="Tools: {{ tools | tojson }}\n", macros=""):
    """ChatML turns. `calls` writes the list `calls` of the message's functions."""
    return (
        macros + "{% if tools %}" + definitions + "{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        + calls + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )  # fmt: skip


def each(call, separator=""):
    between = "{% if not loop.last %}{{ " + repr(separator) + " }}{% endif %}"
    return "{% for c in calls %}" + call + between + "{% endfor %}"


def gemma(opener, closer, quote):
    macros = (
        "{% macro show(v) %}{% if v is string %}Q{{ v }}Q{% elif v is mapping %}{{ '{' }}"
        "{% for k in v | sort %}{{ ',' if not loop.first }}{{ k }}:{{ show(v[k]) }}{% endfor %}}"
        "{% elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ show(x) }}"
        "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    ).replace("Q", quote)
    call = opener + "call:{{ c.name }}{{ show(c.arguments) }}" + closer
    return template(each(call), macros=macros)


AS_JSON = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
SHORT_ID = (
    "{% set id = m.tool_calls[loop.index0].id %}"
    "{% if id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
)
AS_XML = (
    "<tool_call>\n<function={{ c.name }}>\n{% for k, v in c.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>"
)
TEMPLATES = {
    "hermes": template(each(f"<tool_call>\n{AS_JSON}\n</tool_call>", "\n")),
    "qwen35": template(each(AS_XML, "\n")),
    "llama3": template(each(AS_JSON.replace('"arguments"', '"parameters"'))),
    "mistral7b": template("[TOOL_CALLS] [" + each(SHORT_ID + AS_JSON, ", ") + "]"),
    "nemo": template("[TOOL_CALLS][" + each(SHORT_ID + AS_JSON, ", ") + "]"),
    "mistral-small": template(
        each(SHORT_ID + "[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ id }}[ARGS]{{ c.arguments | tojson }}")
    ),
    "ministral": template(each("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}")),
    "gemma4": gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    # Like the real one, it lists the tools but does not write calls.
    "lfm2": template(definitions="<|tool_list_start|>{{ tools | tojson }}"),
    "generic": template(definitions=""),
    "generic-strict": (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
        + template(definitions="")
    ),
}


def add_tool_tokens(folder, words=WORDS):
    """Give a tiny model's tokenizer the families' markers, and tokens that straddle joints."""
    path = folder / "tokenizer.json"
    description = json.loads(path.read_text())
    added = description["added_tokens"]
    for token, text in enumerate(CONTROLS + words, len(description["model"]["vocab"])):
        added.append(added[0] | {"id": token, "content": text, "special": text in CONTROLS})
    path.write_text(json.dumps(description))
    return folder


def tool_tokenizer(folder):
    write_tokenizer(folder)
    return load_tokenizer(add_tool_tokens(folder))


def accepts(constraint, tokenizer, text):
    """Whether a model could write this whole reply, in any tokens, and then end."""
    for part in tokenizer.controls.split(text):
        rest = part.encode() if isinstance(part, str) else tokenizer.token_bytes(part)
        while rest:
            allowed = np.flatnonzero(constraint.mask() == 0).tolist()
            if isinstance(part, int):
                fitting = [part] if part in allowed else []
            else:
                plain = (t for t in allowed if not tokenizer.is_control(t))
                fitting = [t for t in plain if rest.startswith(tokenizer.token_bytes(t))]
            if not fitting:
                return False
            token = max(fitting, key=lambda t: len(tokenizer.token_bytes(t)))
            constraint.advance(token)
            rest = rest[len(tokenizer.token_bytes(token)) :]
    return constraint.mask()[tokenizer.eos] == 0


def random_reply(constraint, tokenizer, seed, favoured=(), limit=600):
    """The tokens of a walk at random within the constraint; None if it does not end in time."""
    random = np.random.default_rng(seed)
    size = len(constraint.mask())
    bias = np.zeros(size)
    for text in ['"', "]", "}", ")", ",", *CONTROLS, *favoured]:
        bias[tokenizer.encode(text, add_special=False)[0]] = 4
    bias[tokenizer.eos] = 6
    tokens = []
    while len(tokens) < limit:
        token = int(np.argmax(random.gumbel(size=size) + bias + constraint.mask()))
        if token in tokenizer.end_tokens:
            return tokens
        constraint.advance(token)
        tokens.append(token)
    return None
