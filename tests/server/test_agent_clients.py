"""Frameworks that people build on, with their default fields, against our server on loopback."""

import asyncio
import json
import os
import socket
from typing import Literal

import pydantic
import pytest
from support.frontends import serving

pytestmark = pytest.mark.oracle

# The frameworks read these when they are imported, so each test imports its own.
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_OFFLINE_MODE": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "OTEL_SDK_DISABLED": "true",
    "NO_PROXY": "*",
    "no_proxy": "*",
}
ANSWER = "It is sunny."
QUESTION = "How is the weather?"


class Verdict(pydantic.BaseModel):
    colour: Literal["red", "blue"]
    stars: int = pydantic.Field(ge=1, le=5)


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Tell the weather in a city."""
    return f"Sun over {city}"


@pytest.fixture(scope="module", autouse=True)
def offline():
    """Fails a look-up of any other host before it is made."""
    hosts = []
    getaddrinfo = socket.getaddrinfo

    def loopback_only(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            hosts.append(host)
            raise OSError(f"the tests do not reach {host}")
        return getaddrinfo(host, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OPENAI_", "OLLAMA_"))]:
            patch.delenv(name)
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        patch.setattr(socket, "getaddrinfo", loopback_only)
        yield
    assert hosts == []


@pytest.fixture
def base_url(model, monkeypatch):
    """A server whose random model is steered to act as a good one would.

    It calls a tool if it is offered one, and answers once the tool's result is in its prompt.
    """
    chat_stream = model.chat_stream

    def steered(messages, **options):
        prompt = model.render(messages, **options | {"overflow": "error"})
        has_result = "Sun over" in model.detokenize(prompt)
        if options.get("tools") and not has_result:
            options |= {"tool_choice": "required", "parallel_tool_calls": False}
        elif options.get("schema") is None:
            options |= {"tools": None, "tool_choice": None, "schema": [ANSWER]}
        return chat_stream(messages, **options)

    monkeypatch.setattr(model, "chat_stream", steered)
    with serving(model) as url:
        yield f"{url}/v1"


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(base_url, use_responses_api):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(
        model="tiny", base_url=base_url, api_key="unused", use_responses_api=use_responses_api
    )
    assert chat.invoke(QUESTION).text == ANSWER
    assert "".join(chunk.text for chunk in chat.stream(QUESTION)) == ANSWER
    for method in ("json_schema", "function_calling"):
        typed = chat.with_structured_output(Verdict, method=method)
        assert isinstance(typed.invoke(QUESTION), Verdict)
    agent = chat.bind_tools([weather])
    first, *rest = agent.stream(QUESTION)
    for asking in (agent.invoke(QUESTION), sum(rest, first)):
        [call] = asking.tool_calls
        assert agent.invoke([QUESTION, asking, tool(weather).invoke(call)]).text == ANSWER


def test_langchains_embeddings(base_url, model):
    from langchain_openai import OpenAIEmbeddings

    embeddings = OpenAIEmbeddings(
        base_url=base_url, api_key="unused", check_embedding_ctx_length=False
    )
    assert embeddings.embed_documents(["a", "b"]) == model.embed(["a", "b"]).tolist()


@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai(base_url, api):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models import openai
    from pydantic_ai.providers.openai import OpenAIProvider

    async def use():
        provider = OpenAIProvider(base_url=base_url, api_key="unused")
        model = getattr(openai, api)("tiny", provider=provider)
        assert (await Agent(model, instructions="Help.").run(QUESTION)).output == ANSWER
        for output_type in (Verdict, NativeOutput(Verdict)):
            result = await Agent(model, output_type=output_type).run(QUESTION)
            assert isinstance(result.output, Verdict)
        agent = Agent(model, tools=[weather])
        result = await agent.run(QUESTION)
        assert (result.output, result.usage.tool_calls) == (ANSWER, 1)
        async with agent.run_stream(QUESTION) as stream:
            assert "".join([text async for text in stream.stream_text(delta=True)]) == ANSWER
            assert stream.usage.tool_calls == 1

    asyncio.run(use())


@pytest.mark.parametrize("use_responses", [False, True])
def test_openai_agents(base_url, use_responses):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    async def use():
        provider = OpenAIProvider(base_url=base_url, api_key="unused", use_responses=use_responses)
        config = {"run_config": RunConfig(model_provider=provider, tracing_disabled=True)}
        # An agent that names no model sends the settings of OpenAI's default one.
        plain = Agent(name="plain", instructions="Help.")
        assert (await Runner.run(plain, QUESTION, **config)).final_output == ANSWER
        typed = Agent(name="typed", output_type=Verdict)
        assert isinstance((await Runner.run(typed, QUESTION, **config)).final_output, Verdict)
        agent = Agent(name="tools", tools=[function_tool(weather)])
        result = await Runner.run(agent, QUESTION, **config)
        assert (result.final_output, len(result.raw_responses)) == (ANSWER, 2)
        stream = Runner.run_streamed(agent, QUESTION, **config)
        raw = [e.data async for e in stream.stream_events() if e.type == "raw_response_event"]
        assert "".join(e.delta for e in raw if e.type == "response.output_text.delta") == ANSWER
        assert len(stream.raw_responses) == 2

    asyncio.run(use())


@pytest.mark.parametrize("name", ["openai/tiny", "hosted_vllm/tiny", "openai/responses/tiny"])
def test_litellm(base_url, name):
    import litellm

    server = {"model": name, "api_base": base_url, "api_key": "unused"}
    messages = [{"role": "user", "content": QUESTION}]

    def ask(messages, **fields):
        return litellm.completion(messages=messages, **server, **fields).choices[0].message

    assert ask(messages).content == ANSWER
    chunks = litellm.completion(messages=messages, stream=True, **server)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ANSWER
    Verdict.model_validate_json(ask(messages, response_format=Verdict).content)
    parameters = pydantic.TypeAdapter(weather).json_schema()
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    asking = ask(messages, tools=tools)
    [call] = asking.tool_calls
    output = weather(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": output}
    assert ask([*messages, asking, result], tools=tools).content == ANSWER


def test_ollama(base_url, model):
    import ollama

    client = ollama.Client(host=base_url.removesuffix("/v1"))
    [listed] = client.list().models
    name = listed.model
    assert client.show(name).modelinfo["llama.context_length"] == model.info.context_length
    assert [running.model for running in client.ps().models] == [name]
    messages = [{"role": "user", "content": QUESTION}]
    assert client.chat(name, messages).message.content == ANSWER
    *pieces, last = client.chat(name, messages, stream=True, think=False, keep_alive="10m")
    assert "".join(piece.message.content for piece in pieces) == ANSWER
    assert (last.done, last.done_reason) == (True, "stop")
    typed = client.chat(name, messages, format=Verdict.model_json_schema())
    Verdict.model_validate_json(typed.message.content)
    first = client.generate(name, QUESTION)
    second = client.generate(name, QUESTION, context=first.context)
    assert second.response == ANSWER and second.prompt_eval_count > first.prompt_eval_count
    assert client.embed(name, ["a", "b"]).embeddings == model.embed(["a", "b"]).tolist()
    assert client.embeddings(name, "a").embedding == model.embed("a").tolist()
    with pytest.raises(ollama.ResponseError, match="not offered"):
        client.pull(name)


def test_ollamas_tool_loop(base_url):
    import ollama

    def forecast(day: int | bool) -> str:
        """Tell the weather of a day."""

    async def converse():
        client = ollama.AsyncClient(host=base_url.removesuffix("/v1"))
        messages = [{"role": "user", "content": QUESTION}]
        stream = await client.chat("tiny", messages, tools=[forecast], stream=True)
        [message] = [piece.message async for piece in stream if piece.message.tool_calls]
        [call] = message.tool_calls
        assert isinstance(call.function.arguments["day"], int)
        result = {"role": "tool", "tool_name": call.function.name, "content": "Sun over Oslo"}
        return await client.chat("tiny", [*messages, message, result], tools=[forecast])

    assert asyncio.run(converse()).message.content == ANSWER


def test_langchain_ollama(base_url, model):
    from langchain_core.tools import tool
    from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

    settings = {
        "model": model.info.name,
        "base_url": base_url.removesuffix("/v1"),
        "validate_model_on_init": True,
    }
    chat = ChatOllama(**settings)
    assert chat.invoke(QUESTION).text == ANSWER
    assert "".join(chunk.text for chunk in chat.stream(QUESTION)) == ANSWER
    assert OllamaLLM(**settings).invoke(QUESTION) == ANSWER
    assert isinstance(chat.with_structured_output(Verdict).invoke(QUESTION), Verdict)
    agent = chat.bind_tools([weather])
    asked = agent.invoke(QUESTION)
    result = tool(weather).invoke(asked.tool_calls[0])
    assert agent.invoke([QUESTION, asked, result]).text == ANSWER
    assert OllamaEmbeddings(**settings).embed_documents(["a"]) == model.embed(["a"]).tolist()
