import pytest
from support.runtime import EXACT, afresh, outcome

import pyengine

SYSTEM = {"role": "system", "content": "Be kind."}


def turn(number):
    question = {"role": "user", "content": f"Question {number}?"}
    return [question, {"role": "assistant", "content": f"Answer {number}."}]


def chat_of(turns):
    return [SYSTEM, *(message for number in range(turns) for message in turn(number))][:-1]


def test_a_chat_that_outgrows_the_context_raises_by_default(model):
    with pytest.raises(pyengine.ContextOverflowError, match=r"holds 1024.*overflow='trim'"):
        model.chat(chat_of(60))


def test_old_turns_go_in_large_steps_so_most_turns_hit_the_cache(model):
    chats = [chat_of(turns) for turns in range(1, 80)]
    replies = [model.chat(chat, **EXACT, overflow="trim") for chat in chats]
    dropped = [reply.dropped_messages for reply in replies]
    assert dropped == sorted(dropped)
    assert dropped[0] == 0 < dropped[-1]
    hits = [reply.usage.cached_tokens > reply.usage.prompt_tokens - 60 for reply in replies]
    assert sum(hits) > 0.85 * len(replies)
    for chat, reply in list(zip(chats, replies, strict=True))[::13]:
        kept = [SYSTEM, *chat[1 + reply.dropped_messages :]]
        assert kept[1]["role"] == "user"
        assert outcome(reply) == afresh(model, kept, **EXACT)


def test_room_is_left_for_the_reply(model):
    reply = model.chat(chat_of(24), max_tokens=400, ignore_eos=True, overflow="trim")
    assert reply.dropped_messages
    assert len(reply.tokens) == 400


def test_the_last_turn_is_never_cut(model):
    chat = [*chat_of(3)[:-1], {"role": "user", "content": "x" * 900}]
    assert model.chat(chat, overflow="trim").dropped_messages == 4
    chat[-1]["content"] *= 2
    with pytest.raises(pyengine.ContextOverflowError):
        model.chat(chat, overflow="trim")


def test_a_tool_call_without_content_can_be_trimmed(model):
    call = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    chat = chat_of(60)
    chat[2] = {"role": "assistant", "content": None, "tool_calls": [call]}
    assert model.chat(chat, **EXACT, overflow="trim").dropped_messages > 2
