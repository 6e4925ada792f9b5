"""Let the model call a function, and answer from the result.

python examples/tool_loop.py MODEL
"""

import json
import re
import sys
from typing import Any, Literal

import pyengine

READINGS = {"kitchen": 21.5, "cellar": 12.0, "attic": 27.5}
SENTENCE = re.compile(r"[A-Z][^\n]{0,90}")


def temperature(room: Literal["kitchen", "cellar", "attic"]) -> dict[str, Any]:
    """Read the thermometer in a room."""
    return {"room": room, "celsius": READINGS[room]}


FUNCTIONS = {"temperature": temperature}
messages: list[dict[str, Any]] = [{"role": "user", "content": "How warm is the cellar?"}]

if len(sys.argv) != 2:
    sys.exit(__doc__)
with pyengine.load(sys.argv[1]) as model:
    # A small model needs telling to look first, and to stop in the end.
    for choice in "required", "auto", "none":
        reply = model.chat(
            messages,
            tools=list(FUNCTIONS.values()),
            tool_choice=choice,
            parallel_tool_calls=False,
            schema=SENTENCE,  # the form of a reply that is not a call
            temperature=0,
        )
        messages.append(reply.message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = json.dumps(FUNCTIONS[call.name](**call.arguments))
            print(f"{call.name}({call.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(reply)
