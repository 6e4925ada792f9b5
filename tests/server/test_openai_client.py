"""The official client against a real server. Expected replies come from the Python API."""

import asyncio
import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from support.frontends import serving
from support.models import CHATML

import pyengine

MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
CHAT = {"model": "tiny", "messages": MESSAGES, "seed": 1, "max_completion_tokens": 12}
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    stars: int = pydantic.Field(ge=1, le=5)


def connect(url, kind=openai.OpenAI, key="unused"):
    """The client checks each response against its own types."""
    return kind(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(url):
    with connect(url) as client:
        yield client


@pytest.fixture(scope="module")
def expected(model):
    return model.chat(MESSAGES, seed=1, max_tokens=12, logprobs=2)


def test_chat(client, expected):
    completion = client.chat.completions.create(**CHAT)
    [choice] = completion.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert completion.usage.prompt_tokens == expected.usage.prompt_tokens
    assert completion.usage.total_tokens == expected.usage.prompt_tokens + 12


def test_content_parts_and_a_developer_message(client, model):
    parts = [{"type": "text", "text": "Hello"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    completion = client.chat.completions.create(**CHAT | {"messages": messages})
    assert completion.choices[0].message.content == model.chat(plain, seed=1, max_tokens=12).text


def test_streamed_choices_with_usage(client, model, expected):
    stream = client.chat.completions.create(
        **CHAT, n=2, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = stream
    texts = ["", ""]
    for [choice] in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.delta.content or ""
    assert texts == [expected.text, model.chat(MESSAGES, seed=2, max_tokens=12).text]
    assert sum(chunk.choices[0].finish_reason == "length" for chunk in chunks) == 2
    assert last.choices == []
    assert last.usage.total_tokens == expected.usage.prompt_tokens + 24


def test_usage_so_far_comes_with_every_chunk_if_asked_for(client):
    options = {"stream_options": {"continuous_usage_stats": True}, "ignore_eos": True}
    asked = CHAT | {"max_completion_tokens": 300, "stream": True, "extra_body": options}
    counts = [chunk.usage.completion_tokens for chunk in client.chat.completions.create(**asked)]
    assert counts == sorted(counts) and counts[-1] == 300


def test_logprobs_whole_and_streamed(client, expected):
    asked = CHAT | {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked).choices[0].logprobs.content
    assert [(bytes(e.bytes), e.logprob) for e in whole] == [
        (e.utf8, e.logprob) for e in expected.logprobs
    ]
    assert {len(entry.top_logprobs) for entry in whole} == {2}
    with client.chat.completions.stream(**asked) as stream:
        assert stream.until_done().current_completion_snapshot.choices[0].logprobs.content == whole


def test_cached_tokens_are_counted(client):
    asked = CHAT | {"messages": [{"role": "user", "content": "a long story " * 30}]}
    first, second = (client.chat.completions.create(**asked).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 64
    assert second.prompt_tokens_details.cached_tokens >= second.prompt_tokens - 64


def test_parse(client):
    asked = CHAT | {"max_completion_tokens": 200}
    message = client.chat.completions.parse(**asked, response_format=Verdict).choices[0].message
    assert isinstance(message.parsed, Verdict)
    response = client.responses.parse(model="tiny", input="Judge.", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(
            **asked | {"max_completion_tokens": 2}, response_format=Verdict
        )


@pytest.mark.parametrize("streamed", [False, True])
def test_tool_round_trip(client, model, streamed):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    asked = CHAT | {"tools": tools, "max_completion_tokens": 200, "parallel_tool_calls": False}
    if streamed:
        with client.chat.completions.stream(**asked, tool_choice="required") as stream:
            [choice] = stream.get_final_completion().choices
    else:
        [choice] = client.chat.completions.create(**asked, tool_choice="required").choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    followed = asked | {"messages": [*MESSAGES, choice.message, result], "max_completion_tokens": 4}
    history = [*MESSAGES, {"role": "assistant", "tool_calls": [call.to_dict()]}, result]
    reply = model.chat(history, tools=tools, seed=1, max_tokens=4)
    completion = client.chat.completions.create(**followed)
    assert completion.choices[0].message.content == reply.text
    assert completion.usage.prompt_tokens == reply.usage.prompt_tokens


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(client, model):
    # The client's type demands a finish reason even of a chunk, where OpenAI itself sends null.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
    asked = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
    one, two = (
        model.generate(prompt, temperature=0, max_tokens=16, ignore_eos=True, logprobs=1)
        for prompt in ("one", "two")
    )
    choices = client.completions.create(**asked, prompt=["one", "two"], n=2, echo=True).choices
    assert [choice.text for choice in choices] == ["one" + one.text] * 2 + ["two" + two.text] * 2
    [choice] = client.completions.create(**asked, prompt=model.tokenize("one"), logprobs=1).choices
    assert choice.logprobs.token_logprobs == [entry.logprob for entry in one.logprobs]
    with lenient:
        chunks = lenient.completions.create(**asked, prompt="two", stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == two.text


def test_responses(client, expected):
    asked = {"model": "tiny", "input": MESSAGES, "max_output_tokens": 12, "extra_body": {"seed": 1}}
    response = client.responses.create(**asked, top_logprobs=2)
    assert (response.output_text, response.status) == (expected.text, "incomplete")
    assert response.usage.output_tokens == len(response.output[0].content[0].logprobs) == 12
    events = list(client.responses.create(**asked, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    pieces = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(pieces) == events[-1].response.output_text == expected.text


def test_responses_tool_round_trip(client, model):
    asked = {"model": "tiny", "tools": [{"type": "function", **WEATHER}], "instructions": "Help."}
    choice = {"type": "function", "name": "weather"}
    with client.responses.stream(
        **asked, input=MESSAGES, tool_choice=choice, parallel_tool_calls=False
    ) as stream:
        [call] = stream.get_final_response().output
    assert json.loads(call.arguments)["city"] in ("Oslo", "Lima")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    response = client.responses.create(
        **asked, input=[*MESSAGES, call, result], max_output_tokens=4, extra_body={"seed": 1}
    )
    function = {"name": "weather", "arguments": call.arguments}
    history = [
        {"role": "system", "content": "Help."},
        *MESSAGES,
        {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": function}]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Sunny"},
    ]
    reply = model.chat(
        history, tools=[{"type": "function", "function": WEATHER}], seed=1, max_tokens=4
    )
    assert response.output_text == reply.text
    assert response.usage.input_tokens == reply.usage.prompt_tokens


def test_reasoning_is_kept_apart_from_the_answer(folder):
    template = CHATML + "{{ '<think>' if enable_thinking is not false else '<think></think>' }}"
    with (
        pyengine.load(folder, threads=1, chat_template=template) as model,
        serving(model) as url,
        connect(url) as client,
    ):
        thought = model.chat(MESSAGES, seed=1, max_tokens=12).reasoning
        message = client.chat.completions.create(**CHAT).choices[0].message
        assert thought and message.reasoning_content == thought and not message.content
        deltas = [c.choices[0].delta for c in client.chat.completions.create(**CHAT, stream=True)]
        assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == thought
        *_, last = client.responses.create(
            model="tiny", input=MESSAGES, max_output_tokens=12, extra_body={"seed": 1}, stream=True
        )
        assert last.response.output[0].content[0].text == thought
        assert last.response.usage.output_tokens_details.reasoning_tokens == 12
        message = client.chat.completions.create(**CHAT, reasoning_effort="none").choices[0].message
        assert message.content and not hasattr(message, "reasoning_content")


def test_embeddings(client, model):
    texts = [f"text {number}" for number in range(20)]
    floats = client.embeddings.create(model="tiny", input=texts, encoding_format="float")
    np.testing.assert_array_equal([item.embedding for item in floats.data], model.embed(texts))
    assert floats.usage.prompt_tokens == sum(len(model.tokenize(text)) for text in texts)
    with (
        serving(model, embed_token_ids=True) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as lenient,  # it asks for base64
    ):
        [item] = lenient.embeddings.create(model="tiny", input=model.tokenize(texts[0])).data
    assert item.embedding == floats.data[0].embedding


def test_models(client):
    assert [card.id for card in client.models.list()] == [client.models.retrieve("tiny").id]


def test_the_async_client(url, model, expected):
    async def use():
        async with connect(url, openai.AsyncOpenAI) as client:
            whole, chunks, parsed, response, embedded = await asyncio.gather(
                client.chat.completions.create(**CHAT),
                client.chat.completions.create(**CHAT, stream=True),
                client.chat.completions.parse(
                    model="tiny", messages=MESSAGES, response_format=Verdict
                ),
                client.responses.create(
                    model="tiny", input=MESSAGES, max_output_tokens=12, extra_body={"seed": 1}
                ),
                client.embeddings.create(model="tiny", input="hi", encoding_format="float"),
            )
            pieces = [chunk.choices[0].delta.content or "" async for chunk in chunks]
            with pytest.raises(openai.NotFoundError):
                await client.models.retrieve("other")
        assert whole.choices[0].message.content == "".join(pieces) == expected.text
        assert response.output_text == expected.text
        assert isinstance(parsed.choices[0].message.parsed, Verdict)
        assert embedded.data[0].embedding == model.embed(["hi"])[0].tolist()

    asyncio.run(use())


def test_typed_errors(folder):
    with (
        pyengine.load(folder, threads=1, context_length=64) as model,
        serving(model, name="tiny", api_key="secret") as url,
        connect(url, key="secret") as client,
    ):
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.PermissionDeniedError):
            client.models.list(extra_headers={"Origin": "https://site.invalid"})
        with pytest.raises(openai.NotFoundError, match="tiny"):
            client.chat.completions.create(**CHAT | {"model": "other"})
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(**CHAT, temperature=-1, stream=True)
        assert caught.value.param == "temperature"
        with pytest.raises(openai.BadRequestError, match=r"\d{3} tokens.* 64") as caught:
            client.responses.create(model="tiny", input="word " * 100, stream=True)
        assert caught.value.code == "context_length_exceeded"


def test_a_failure_of_the_model_reaches_the_client(folder, caplog):
    checkpoint = pyengine.open_checkpoint(folder)
    damaged = checkpoint.state_dict() | {"model.norm.weight": np.full(64, np.nan, np.float32)}
    with (
        pyengine.load(checkpoint.with_state_dict(damaged), threads=1) as model,
        serving(model) as url,
        connect(url) as client,
    ):
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(**CHAT)
        with pytest.raises(openai.APIError, match="the model failed"):
            list(client.chat.completions.create(**CHAT, stream=True))
    assert "not finite" in caplog.text
