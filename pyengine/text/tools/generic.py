"""Telling a model of its tools, where its chat template has no way to."""

import json
from collections.abc import Sequence

from pyengine.text.tools.definitions import Tool

GENERIC_FORM = """\
You can call these functions:
{definitions}

If you need one, reply with only the call, in this form:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>
Once you have its result, answer the user in plain words."""


def generic_form(tools: Sequence[Tool]) -> str:
    definitions = (json.dumps(vars(tool), ensure_ascii=False) for tool in tools)
    return GENERIC_FORM.format(definitions="\n".join(definitions))
