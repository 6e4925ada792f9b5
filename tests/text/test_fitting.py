import json
import re

import pytest
from support.grammars import TEMPLATES, template
from support.histories import (
    AGAIN,
    ANSWER,
    ASK,
    HISTORIES,
    LIMA,
    LOOP,
    OSLO,
    SYSTEM,
    WEATHER,
    call,
    result,
    say,
    words,
)
from support.real import shared
from support.vocabularies import CHATML, byte_level_metadata, tokenizer_of

from pyengine.text import ChatTemplate, Conversation
from pyengine.text.tools import ToolUse

TOKENIZER = tokenizer_of(byte_level_metadata(eos_token_id=4))
REAL = [
    "HuggingFaceTB-SmolLM3-3B",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "google-gemma-2-2b-it",
    "mistralai-Ministral-3-14B-Reasoning-2512",
]


def refusing(condition, among="messages", source=TEMPLATES["hermes"]):
    refusal = "{{ raise_exception('no') if " + condition + " }}"
    return "{% for m in " + among + " %}" + refusal + "{% endfor %}" + source


def dropping(condition):
    return TEMPLATES["hermes"].replace("m in messages", f"m in messages if not ({condition})")


ALTERNATE = "(m.role == 'user') != (loop.index0 % 2 == 0)"
STRICT = {
    "system first": refusing("m.role == 'system' and not loop.first"),
    "no system": refusing(f"m.role == 'system' or {ALTERNATE}", source=CHATML),
    "alternating": refusing(
        ALTERNATE, "messages if m.role in ('user', 'assistant') and not m.tool_calls"
    ),
    "single calls": refusing("m.tool_calls | length > 1"),
    "drops system": dropping("m.role == 'system'"),
    "drops later calls": TEMPLATES["hermes"].replace("m.tool_calls |", "m.tool_calls[:1] |"),
}


def text_of(source, history, tools=()):
    return ToolUse(ChatTemplate(TOKENIZER, source), tools).render(history).text


def turns(source, history):
    found = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end", text_of(source, history), re.DOTALL)
    return [f"{role}: {text}" for role, text in found]


def check_nothing_is_lost(source):
    chat_template = ChatTemplate(TOKENIZER, source)
    for tools in [], [WEATHER]:
        for name, history in HISTORIES.items():
            text = ToolUse(chat_template, tools).render(history).text
            assert [word for word in words([history, tools]) if word not in text] == [], name


@pytest.mark.parametrize("name", [*STRICT, *TEMPLATES])
def test_no_text_of_an_awkward_history_is_lost(name):
    check_nothing_is_lost((STRICT | TEMPLATES)[name])


@pytest.mark.parametrize("name", REAL)
def test_no_text_is_lost_on_real_templates(name):
    check_nothing_is_lost(shared(f"reports/templates/{name}.jinja").read_text("utf-8"))


def test_a_history_that_the_template_takes_is_left_as_it_is():
    history = [ANSWER, SYSTEM, ASK, AGAIN]
    assert turns(CHATML, history) == [f"{each['role']}: {each['content']}" for each in history]


def test_a_late_system_message_stays_in_its_place_and_keeps_the_prefix():
    source = STRICT["system first"]
    history = [SYSTEM, say("developer", "More"), ASK, ANSWER, say("system", "Late"), AGAIN]
    assert turns(source, history) == [
        *("system: ZqRules\n\nZqMore", "user: ZqAsk", "assistant: ZqAnswer"),
        *("user: ZqLate", "user: ZqAgain"),
    ]
    assert text_of(source, history).startswith(text_of(source, history[:3]))


def test_a_system_message_with_no_place_starts_the_first_turn():
    assert turns(STRICT["no system"], [SYSTEM, ASK, ANSWER, AGAIN]) == [
        *("user: ZqRules\n\nZqAsk", "assistant: ZqAnswer", "user: ZqAgain")
    ]


def test_a_question_after_a_result_keeps_the_call_in_the_models_own_form():
    written = turns(STRICT["alternating"], [*LOOP, AGAIN])
    assert written[1].startswith("assistant: <tool_call>")
    assert written[2:] == ["tool: ZqSun", "assistant: OK.", "user: ZqAgain"]


def test_calls_that_are_parted_each_keep_their_result():
    history = [ASK, call(OSLO, LIMA), result("Rain", 1), result("Sun", 0)]
    text = text_of(STRICT["single calls"], history)
    assert words(text.split()) == ["ZqAsk", "ZqOslo", "ZqSun", "ZqLima", "ZqRain"]


def test_text_beside_calls_is_left_out_as_the_template_says_and_logged_once(caplog):
    source = TEMPLATES["hermes"].replace("m.content", "m.content if not m.tool_calls")
    use = ToolUse(ChatTemplate(TOKENIZER, source), [WEATHER])
    use.render(LOOP)
    assert not caplog.records
    history = [ASK, call(OSLO) | {"content": "ZqAside"}, result("Sun")]
    for messages in history, [*history, AGAIN]:
        assert "ZqAside" not in use.render(messages).text
    assert ["beside its tool calls" in line for line in caplog.messages] == [True]


def test_a_schema_that_the_template_fails_on_is_shown_as_text():
    listing = (
        "{% for t in tools %}{{ t.function.name }}: {{ t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}{{ ' ' + p.type }}{% endfor %}"
        "{% endfor %}"
    )
    source = TEMPLATES["hermes"].replace("{{ tools | tojson }}", listing)
    tool = {"name": "find", "parameters": {"properties": {"limit": {"type": ["integer", "null"]}}}}
    assert '"limit": {"type": ["integer", "null"]}' in text_of(source, [ASK], [tool])


def test_a_template_that_always_lists_tools_takes_a_chat_without_any():
    source = "{% for tool in tools %}{{ tool }}{% endfor %}" + template(definitions="")
    assert "ZqAsk" in text_of(source.replace("if tools", "if false"), [ASK])


def test_a_template_that_translates_gets_its_languages():
    source = (
        "{% set part = messages[0].content[0] %}"
        "{{ part.source_lang_code }}>{{ part.target_lang_code }} {{ part.text }}"
    )
    render = ChatTemplate(TOKENIZER, source).render
    languages = {"source_lang_code": "cs", "target_lang_code": "de"}
    in_part = {"role": "user", "content": [{"type": "text", "text": "Ahoj", **languages}]}
    assert render([in_part]).text == render("Ahoj", template_args=languages).text == "cs>de Ahoj"
    with pytest.raises(ValueError, match="source_lang_code"):
        render("Ahoj")


@pytest.mark.oracle
@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("started", [None, "It is <b> ", "<think>\nLet me"])
def test_real_templates_write_what_they_do_in_transformers(name, started):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = shared(f"reports/templates/{name}.jinja").read_text("utf-8")
    chat = [say("user", "a < b | [c]"), say("assistant", "<i>so</i>"), say("user", "<|im_")]
    if started:
        chat.append({"role": "assistant", "content": started})
    flags = {"add_generation_prompt": not started, "continue_final_message": bool(started)}
    [theirs], _ = render_jinja_template(
        [chat], chat_template=source, bos_token="<s>", eos_token="<eos>", **flags
    )
    assert ChatTemplate(TOKENIZER, source).render(chat, **flags).text == theirs


def test_an_ordinary_chat_is_rendered_once(monkeypatch):
    chat_template = ChatTemplate(TOKENIZER, CHATML)
    chat_template.render([SYSTEM, ASK, ANSWER, AGAIN])
    renderings = []
    monkeypatch.setattr("jinja2.Template.new_context", counting(renderings))
    chat_template.render([SYSTEM, AGAIN, ANSWER, ASK, ANSWER, AGAIN])
    assert len(renderings) == 1


def counting(calls):
    from jinja2 import Template

    new_context = Template.new_context
    return lambda *arguments: calls.append(arguments) or new_context(*arguments)


def test_reasoning_parts_are_kept_apart_from_the_answer():
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "output_text", "text": "so"}]
    [message] = Conversation.of([{"role": "assistant", "content": parts}])
    assert (message["reasoning_content"], message["content"]) == ("hm", "so")


def test_a_conversation_is_checked_once():
    conversation = Conversation.of([ASK])
    assert Conversation.of(conversation) is conversation


@pytest.mark.parametrize("kind", ["file", "profile", "document", "image", "text"])
def test_a_result_that_is_data_may_have_the_type_of_a_part(kind):
    listing = [{"type": kind, "name": "a.txt", "url": "https://example.org/a.txt"}]
    [result] = Conversation.of([{"role": "tool", "content": listing}])
    assert json.loads(result["content"]) == listing


def test_a_result_with_text_and_resources_loses_neither():
    blocks = [{"type": "text", "text": "See"}, {"type": "resource_link", "uri": "file:///a"}]
    [result] = Conversation.of([{"role": "tool", "content": blocks}])
    assert json.loads(result["content"]) == blocks
