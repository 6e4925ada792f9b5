"""What the request bodies share. Fields that a body does not declare go through `fields.py`."""

from collections.abc import Sized
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

import pyengine
from pyengine.server.errors import ApiError, Json
from pyengine.server.fields import translate

MAX_ITEMS = 2048  # the choices of one completion, or the inputs of one embedding request

T = TypeVar("T")
# Describing every fault of a long list would hold up the server for many seconds.
Many = Annotated[list[T], Field(fail_fast=True)]


class Shape(BaseModel):
    """Clients send earlier output back whole, with ids and statuses that mean nothing here."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: object) -> object:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    kind: ClassVar[str | None] = "chat"  # of the model that a request without a name means

    model: str | None = None

    @classmethod
    def read(cls, given: Json) -> Self:
        return cls.model_validate(translate(given, cls.model_fields))


class SearchBody(Body):
    """Of a request to embed or rerank."""

    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | None = None  # vLLM's way to ask for it

    @property
    def cuts_texts(self) -> bool:
        return self.truncate or self.truncate_prompt_tokens is not None


class GenerationBody(Body):
    stream: bool = False

    def options(self, defaults: Json) -> Json:
        """The request's generation options, over the server's defaults."""
        given = self._given_options()
        if given.get("schema") is not None:
            # Agents send their stop strings with every request, but a schema decides where to end.
            return defaults | {"ignore_eos": None} | given | {"stop": None}
        if given.get("tools"):
            return defaults | {"ignore_eos": None} | given
        return defaults | given

    def _given_options(self) -> Json:
        extras = self.model_extra or {}
        return {name: value for name, value in extras.items() if name in pyengine.OPTIONS}


Prompts = str | Many[int] | Many[str] | Many[Many[int]]


def each_prompt(prompts: Prompts, param: str) -> list[Any]:
    """One text, one list of token ids, or several of either, as a list."""
    if prompts == []:
        raise ApiError(400, f"{param} is an empty list", param)
    return [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else list(prompts)


def check_length(texts: Sized, param: str) -> None:
    if len(texts) > MAX_ITEMS:
        raise ApiError(400, f"{param} has {len(texts)} items; the limit is {MAX_ITEMS}", param)
