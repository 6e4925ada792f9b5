"""What the bodies of all chats share: thinking and tools."""

from functools import cached_property
from typing import Literal

from pyengine.server.bodies import GenerationBody, Many
from pyengine.server.errors import Json
from pyengine.server.tools import Toolbox

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default"]


class ConversationBody(GenerationBody):
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, self.tool_choice)

    def options(self, defaults: Json) -> Json:
        options = super().options(defaults)
        if thinking := self._thinking_variables():
            named = self._given_options().get("template_args", {})  # these have the last word
            options["template_args"] = options.get("template_args", {}) | thinking | named
        return options

    def _given_options(self) -> Json:
        return super()._given_options() | self.toolbox.options

    def _thinking_variables(self) -> Json:
        """Most templates know only on and off. A few read the effort too."""
        variables: Json = {}
        if self.reasoning_effort == "none":
            variables = {"enable_thinking": False}
        elif self.reasoning_effort not in (None, "default"):
            variables = {"enable_thinking": True, "reasoning_effort": self.reasoning_effort}
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return variables
