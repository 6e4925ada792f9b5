"""What the request bodies share. A field that is not declared, or not an option, is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

import pyengine
from pyengine.server.errors import ApiError, Json

T = TypeVar("T")
# Describing every fault of a long list would hold up the server for many seconds.
Many = Annotated[list[T], Field(fail_fast=True)]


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

    def options(self, defaults: Json, **translated: tuple[str, object]) -> Json:
        """The defaults, the options in the body, and those that its fields stand for.

        `translated` gives a field and a value for each option. None turns a default off.
        """
        given = dict(self.model_extra or {})
        for name, value in given.items():
            _check(name, value, name)
        for name, (field, value) in translated.items():
            if value is not None:
                _check(name, value, field)
                if given.setdefault(name, value) != value:
                    raise ApiError(400, f"{field} contradicts {name}", field)
            elif field in self.model_fields_set:
                given.setdefault(name, None)
        # A default must not make a sound request fail for a conflict.
        if given.get("schema") is not None:
            defaults = defaults | {"stop": None, "ignore_eos": None}
        elif given.get("tools"):
            defaults = defaults | {"ignore_eos": None}
        return defaults | given

    def with_effort(self, options: Json, effort: Literal["none"] | None) -> Json:
        """Chat templates know no degrees of reasoning effort, only on and off."""
        if effort is None:
            return options
        if (self.model_extra or {}).get("template_args", {}).get("enable_thinking"):
            raise ApiError(400, "enable_thinking contradicts the reasoning effort", "template_args")
        variables = options.get("template_args", {}) | {"enable_thinking": False}
        return options | {"template_args": variables}


def _check(name: str, value: object, field: str) -> None:
    if name not in pyengine.OPTIONS:
        raise ApiError(400, f"{field}: this parameter is not supported", field)
    try:
        pyengine.OPTIONS[name].check(value)
    except (TypeError, ValueError, OverflowError):
        raise ApiError(400, f"{field} must be {pyengine.OPTIONS[name].accepts}", field) from None


class NamedSchema(Shape):
    """A schema is always enforced, so `strict` changes nothing."""

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: Json | None = Field(default=None, alias="schema")


def schema_of(kind: str, named: NamedSchema | None) -> Json | None:
    """The `schema` option for one of OpenAI's output formats."""
    definition = named.definition if named else None
    if (kind == "json_schema") != (definition is not None):
        raise ApiError(400, "the format 'json_schema' needs a schema, and no other takes one")
    return {"type": "object"} if kind == "json_object" else definition


Prompts = str | Many[int] | Many[str] | Many[Many[int]]


def each_prompt(prompts: Prompts, param: str) -> list[Any]:
    """One text, one list of token ids, or several of either, as a list."""
    if prompts == []:
        raise ApiError(400, f"{param} is an empty list", param)
    return [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else list(prompts)
