"""The body of a request to /v1/responses, restated as chat messages and options."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from pyengine.server.bodies import GenerationBody, Many, NamedSchema, Shape, schema_of
from pyengine.server.errors import Json


class Echoed(Shape):
    """Clients send earlier output back whole, with ids and statuses that mean nothing here."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Echoed):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class Message(Echoed):
    type: Literal["message"]
    role: str
    content: str | Many[TextPart]


class Reasoning(Echoed):
    type: Literal["reasoning"]
    content: Many[TextPart] = Field(default_factory=list)
    encrypted_content: Literal[""] = ""


class FunctionCall(Echoed):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    namespace: Literal[""] = ""


class FunctionOutput(Echoed):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Many[TextPart]


class NamedFunction(Shape):
    type: Literal["function"]
    name: str

    def for_chat(self) -> Json:
        return {
            "type": "function",
            "function": self.model_dump(exclude={"type"}, exclude_none=True),
        }


class Tool(NamedFunction):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    @model_validator(mode="after")
    def _name_the_schema(self) -> Self:
        """A response repeats its format, and clients expect a name there."""
        if self.definition is not None:
            self.name = self.name or "response"
        return self


class TextSettings(Shape):
    format: Format = Format()


class ReasoningSettings(Shape):
    effort: Literal["none"] | None = None


def _message_by_default(item: object) -> object:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


Item = Annotated[
    Message | Reasoning | FunctionCall | FunctionOutput,
    Field(discriminator="type"),
    BeforeValidator(_message_by_default),
]


class ResponseBody(GenerationBody):
    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    tools: Many[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | None = None
    truncation: Literal["auto", "disabled"] | None = None
    top_logprobs: int | None = None
    # Reasoning comes back as plain text, which a client can return as it would the encrypted form.
    include: Many[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        default_factory=list
    )
    background: Literal[False] = False

    def chat_options(self, defaults: Json) -> Json:
        wants_logprobs = "message.output_text.logprobs" in self.include
        alternatives = (self.top_logprobs or 0) if wants_logprobs else self.top_logprobs
        choice = self.tool_choice
        named = choice.for_chat() if isinstance(choice, NamedFunction) else choice
        overflow = {"auto": "trim", "disabled": "error", None: None}[self.truncation]
        options = self.options(
            defaults,
            max_tokens=("max_output_tokens", self.max_output_tokens),
            schema=("text", schema_of(self.text.format.type, self.text.format)),
            tools=("tools", [tool.for_chat() for tool in self.tools] or None),
            tool_choice=("tool_choice", named),
            overflow=("truncation", overflow),
            logprobs=("top_logprobs", alternatives),
        )
        return self.with_effort(options, self.reasoning.effort)

    def messages(self) -> list[Json]:
        messages: list[Json] = []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            for item in self.input:
                _add(messages, item)
        if not self.instructions:
            return messages
        first, *rest = messages
        if first["role"] in ("system", "developer"):  # many templates have room for only one
            return [first | {"content": f"{self.instructions}\n\n{first['content']}"}, *rest]
        return [{"role": "system", "content": self.instructions}, *messages]


def _add(messages: list[Json], item: Item) -> None:
    """Reasoning, text and calls are separate items here, but one assistant message in a chat."""
    match item:
        case Reasoning():
            messages.append(
                {"role": "assistant", "content": "", "reasoning_content": _text(item.content)}
            )
        case Message(role="assistant") if (
            _ends_with_assistant(messages) and not messages[-1]["content"]
        ):
            messages[-1]["content"] = _text(item.content)
        case Message():
            messages.append({"role": item.role, "content": _text(item.content)})
        case FunctionCall():
            if not _ends_with_assistant(messages):
                messages.append({"role": "assistant", "content": ""})
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "type": "function", "function": function}
            messages[-1].setdefault("tool_calls", []).append(call)
        case FunctionOutput():
            content = _text(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})


def _ends_with_assistant(messages: list[Json]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _text(content: str | list[TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
