"""Histories that agents send and templates stumble over. Each text is a word starting Zq."""

import json
import re

WEATHER = {
    "name": "weather",
    "description": "ZqDefinition",
    "parameters": {
        "properties": {"city": {"type": "string", "description": "Its name"}},
        "required": ["city"],
    },
}


def say(role, word, **fields):
    return {"role": role, "content": word and f"Zq{word}", **fields}


def call(*arguments):
    """Calls with the ids call_0, call_1 and so on."""
    functions = [{"name": "weather", "arguments": each} for each in arguments]
    calls = [
        {"id": f"call_{i}", "type": "function", "function": f} for i, f in enumerate(functions)
    ]
    return say("assistant", None, tool_calls=calls)


def result(word, number=0):
    return say("tool", word, tool_call_id=f"call_{number}")


def words(history):
    return re.findall(r"Zq\w+", json.dumps(history))


SYSTEM = say("system", "Rules")
ASK = say("user", "Ask")
ANSWER = say("assistant", "Answer")
AGAIN = say("user", "Again")
OSLO = '{"city": "ZqOslo"}'
LIMA = '{"city": "ZqLima"}'
LOOP = [ASK, call(OSLO), result("Sun")]

HISTORIES = {
    "a system message": [SYSTEM, ASK, ANSWER, AGAIN],
    "only a system message": [SYSTEM],
    "two system messages": [SYSTEM, say("system", "More"), ASK],
    "system and developer": [SYSTEM, say("developer", "More"), ASK],
    "a late system message": [SYSTEM, ASK, ANSWER, say("system", "Late"), AGAIN],
    "a system message last": [ASK, say("system", "Late")],
    "a system message after a result": [SYSTEM, *LOOP, say("developer", "Late")],
    "a system message before a result": [ASK, call(OSLO), say("system", "Late"), result("Sun")],
    "two questions": [SYSTEM, ASK, AGAIN],
    "two answers": [ASK, ANSWER, say("assistant", "More"), AGAIN],
    "a greeting first": [SYSTEM, ANSWER, ASK],
    "an answer last": [SYSTEM, ASK, ANSWER],
    "a call first": [SYSTEM, call(OSLO), result("Sun")],
    "an answer and then a call": [ASK, ANSWER, *LOOP[1:], say("assistant", "More"), AGAIN],
    "a null answer": [ASK, say("assistant", None), AGAIN],
    "missing content": [{"role": "system"}, ASK, {"role": "assistant"}, AGAIN],
    "a null question": [ASK, ANSWER, say("user", None)],
    "a null result": [ASK, call(OSLO), result(None)],
    "a tool loop": [SYSTEM, *LOOP, call(LIMA), result("Rain"), ANSWER, AGAIN],
    "a question after a result": [SYSTEM, *LOOP, AGAIN],
    "two calls": [ASK, call(OSLO, LIMA), result("Rain", 1), result("Sun")],
    "two calls, one result": [ASK, call(OSLO, LIMA), result("Rain", 1), AGAIN],
    "two results of one call": [*LOOP, result("Rain")],
    "a call without a result": [ASK, call(OSLO), AGAIN],
    "a result without a call": [ASK, result("Sun")],
    "a result first": [SYSTEM, result("Sun"), ASK],
    "a result after an answer": [ASK, ANSWER, result("Sun"), AGAIN],
    "a result with another id": [ASK, call(OSLO), result("Sun", 7)],
    "a result that is data": [ASK, call(OSLO), result("") | {"content": {"sky": ["ZqSun"]}}],
    "cut-off arguments": [ASK, call('{"city": "ZqOs'), result("Error")],
    "arguments that are no object": [ASK, call('["ZqOslo"]', '"ZqLima"', ""), result("Error")],
    "the older function_call": [
        ASK,
        say("assistant", None, function_call={"name": "weather", "arguments": OSLO}),
        say("function", "Sun", name="weather"),
    ],
    "a refusal": [ASK, say("assistant", None, refusal="ZqNo"), AGAIN],
    "parts": [
        {"role": "user", "content": [{"type": "input_text", "text": "ZqAsk "}, "ZqMore"]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "ZqNo"}]},
        AGAIN,
    ],
    "half an emoji": [ASK, call(OSLO), result("Sun \ud83d")],
    "all at once": [
        *(SYSTEM, say("developer", "More"), ANSWER, result("Old"), ASK, say("system", "Late")),
        *(call(OSLO, '{"city": "ZqLi'), result("Sun"), result("Error", 1), AGAIN),
    ],
}
