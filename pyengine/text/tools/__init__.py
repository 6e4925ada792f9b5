"""Tools: their definitions, their place in a prompt, and the calls that a reply makes."""

from pyengine.text.tools.calls import CallParser
from pyengine.text.tools.definitions import Tool, ToolCall
from pyengine.text.tools.use import ToolUse

__all__ = ["CallParser", "Tool", "ToolCall", "ToolUse"]
