"""What the request bodies share. A field that is not declared, or not an option, is refused."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

import pyengine
from pyengine.server.errors import ApiError, Json


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: object) -> object:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class Body(Shape):
    model: str | None = None
    user: str | None = None  # a label for the client's own use


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's name for usage in every chunk
    include_obfuscation: Literal[False] = False


class GenerationBody(Body):
    """Beside its declared fields, it takes every generation option under its own name."""

    model_config = ConfigDict(extra="allow")

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] = Field(default_factory=dict)
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None  # the longest cached prefix is found without it

    def options(self, **translated: object) -> Json:
        """The options in the body, and those that its fields stand for."""
        options = dict(self.model_extra or {})
        for name, value in translated.items():
            if value is not None and options.setdefault(name, value) != value:
                raise ApiError(400, f"{name} contradicts another parameter that sets it", name)
        for name, value in options.items():
            if name not in pyengine.OPTIONS:
                raise ApiError(400, f"{name}: this parameter is not supported", name)
            try:
                pyengine.OPTIONS[name].check(value)
            except (TypeError, ValueError, OverflowError):
                accepted = pyengine.OPTIONS[name].accepts
                raise ApiError(400, f"{name} must be {accepted}", name) from None
        return options


class NamedSchema(Shape):
    """A schema is always enforced, so `strict` changes nothing."""

    name: str | None = None
    description: str | None = None
    strict: bool = True
    definition: Json | None = Field(default=None, alias="schema")


def schema_of(kind: str, named: NamedSchema | None) -> Json | None:
    """The `schema` option for one of OpenAI's output formats."""
    definition = named.definition if named else None
    if (kind == "json_schema") != (definition is not None):
        raise ApiError(400, "the format 'json_schema' needs a schema, and no other takes one")
    return {"type": "object"} if kind == "json_object" else definition


def template_args_of(effort: Literal["none"] | None) -> Json | None:
    """Chat templates know no degrees of reasoning effort, only on and off."""
    return {"enable_thinking": False} if effort else None


Prompts = str | list[int] | list[str] | list[list[int]]


def each_prompt(prompts: Prompts, param: str) -> list[Any]:
    """One text, one list of token ids, or several of either, as a list."""
    if prompts == []:
        raise ApiError(400, f"{param} is an empty list", param)
    return [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else list(prompts)
