"""Requests that need no call, one call or several, and the turn after a call's result."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks.answers.engines import Call, Engine, Message
from benchmarks.answers.marks import Mark

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def _tool(name: str, description: str, /, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


HOME_TOOLS = [
    _tool("set_timer", "Start a countdown timer.", minutes=INTEGER),
    _tool("set_light", "Turn a room's light on or off.", room=STRING, on={"type": "boolean"}),
    _tool("get_weather", "Get today's weather in a city.", city=STRING),
    _tool("play_music", "Play music by an artist.", artist=STRING),
]
SHOP_TOOLS = [
    _tool("track_order", "Find where an order is.", order_id=INTEGER),
    _tool("cancel_order", "Cancel an order.", order_id=INTEGER),
    _tool("add_to_cart", "Put a product in the cart.", product=STRING, quantity=INTEGER),
]

# A request, then each call that it needs: the tool's name and its arguments in order.
HOME = [
    ("What is 2+2?",),
    ("Hello!",),
    ("Thanks, that is all.",),
    ("What is the capital of Italy?",),
    ("Who wrote Hamlet?",),
    ("How many minutes are in an hour?",),
    ("Say good night in French.",),
    ("Is light faster than sound?",),
    ("What colour is a ripe banana?",),
    ("Which country were the Beatles from?",),
    ("How are you today?",),
    ("Give me a word that rhymes with cat.",),
    ("Set a timer for 10 minutes.", ("set_timer", 10)),
    ("Count down 45 minutes, please.", ("set_timer", 45)),
    ("I need a five minute timer for the eggs.", ("set_timer", 5)),
    ("Turn on the kitchen light.", ("set_light", "kitchen", True)),
    ("Switch the bedroom light off.", ("set_light", "bedroom", False)),
    ("Lights on in the garage.", ("set_light", "garage", True)),
    ("What's the weather in Oslo?", ("get_weather", "Oslo")),
    ("Is it raining in Lima today?", ("get_weather", "Lima")),
    ("How hot is it in Cairo right now?", ("get_weather", "Cairo")),
    ("Do I need an umbrella in London?", ("get_weather", "London")),
    ("Play some Mozart.", ("play_music", "Mozart")),
    ("I'd like to hear Adele.", ("play_music", "Adele")),
    ("Put on something by Queen.", ("play_music", "Queen")),
    ("Could you turn off the light in the office?", ("set_light", "office", False)),
    (
        "Turn off the kitchen light and set a timer for 5 minutes.",
        ("set_light", "kitchen", False),
        ("set_timer", 5),
    ),
    (
        "What's the weather in Rome and in Berlin?",
        ("get_weather", "Rome"),
        ("get_weather", "Berlin"),
    ),
    ("Play Bach and start a 20 minute timer.", ("play_music", "Bach"), ("set_timer", 20)),
    ("Set two timers: 3 minutes and 12 minutes.", ("set_timer", 3), ("set_timer", 12)),
    (
        "Turn on the lights in the hall and the bathroom.",
        ("set_light", "hall", True),
        ("set_light", "bathroom", True),
    ),
    ("Check Tokyo's weather, then play Abba.", ("get_weather", "Tokyo"), ("play_music", "Abba")),
    (
        "Play Chopin. Also switch off the bedroom light.",
        ("play_music", "Chopin"),
        ("set_light", "bedroom", False),
    ),
    ("Timer for 8 minutes, and is it cold in Kyiv?", ("set_timer", 8), ("get_weather", "Kyiv")),
    (
        "Get the weather in Paris, play Sting and set a 2 minute timer.",
        ("get_weather", "Paris"),
        ("play_music", "Sting"),
        ("set_timer", 2),
    ),
]
SHOP = [
    ("Good morning.",),
    ("What is 12 times 3?",),
    ("What does the word refund mean?",),
    ("Thank you for your help!",),
    ("Which planet is the largest?",),
    ("Are you a robot?",),
    ("How many eggs are in a dozen?",),
    ("Goodbye.",),
    ("Where is order 5521?", ("track_order", 5521)),
    ("Has my order 90 shipped yet?", ("track_order", 90)),
    ("Track 31877 for me.", ("track_order", 31877)),
    ("Cancel order 412.", ("cancel_order", 412)),
    ("I no longer want order 7008.", ("cancel_order", 7008)),
    ("Please call off my order, number 66.", ("cancel_order", 66)),
    ("Add 3 pencils to my cart.", ("add_to_cart", "pencil", 3)),
    ("I want to buy two lamps.", ("add_to_cart", "lamp", 2)),
    ("Put one kettle in the basket.", ("add_to_cart", "kettle", 1)),
    ("Get me 12 candles.", ("add_to_cart", "candle", 12)),
    ("Cancel orders 15 and 16.", ("cancel_order", 15), ("cancel_order", 16)),
    ("Track order 204 and cancel order 377.", ("track_order", 204), ("cancel_order", 377)),
    ("Add 2 mugs and 4 plates.", ("add_to_cart", "mug", 2), ("add_to_cart", "plate", 4)),
    ("Where are orders 81 and 93?", ("track_order", 81), ("track_order", 93)),
    ("Cancel order 58, then add 1 chair.", ("cancel_order", 58), ("add_to_cart", "chair", 1)),
    ("Add 6 towels. And where is order 730?", ("add_to_cart", "towel", 6), ("track_order", 730)),
    ("Check on order 11 and on order 49.", ("track_order", 11), ("track_order", 49)),
]
RESULTS = {
    "set_timer": "The timer is running.",
    "set_light": '{"ok": true}',
    "get_weather": '{"celsius": 18, "sky": "cloudy"}',
    "play_music": "Playing.",
    "track_order": '{"status": "in transit", "days_left": 2}',
    "cancel_order": '{"cancelled": true}',
    "add_to_cart": "Added.",
}
SETS: list[tuple[list[Any], list[Any]]] = [(HOME_TOOLS, HOME), (SHOP_TOOLS, SHOP)]


def requests(engine: Engine) -> Iterator[Mark]:
    for tools, cases in SETS:
        chats = [[{"role": "user", "content": case[0]}] for case in cases]
        for (text, *expected), calls in zip(cases, engine.calls(chats, tools), strict=True):
            made = [_comparable(name, arguments) for name, arguments in calls]
            needed = [_comparable(*_call(tools, *call)) for call in expected]
            right = sorted(made) == sorted(needed)
            kind = ("no call", "one call", "several calls")[min(len(expected), 2)]
            rows = {
                "Tools: all requests": right,
                f"Tools: {kind}": right,
                "Tools: replies with a doubled call": len(set(made)) < len(made),
            }
            yield Mark(text, calls, rows)


def after_results(engine: Engine) -> Iterator[Mark]:
    """The one call that was needed has been made and answered, so another is wrong."""
    for tools, cases in SETS:
        single = [case for case in cases if len(case) == 2]
        chats = [_answered(text, _call(tools, *call)) for text, call in single]
        for (text, _), calls in zip(single, engine.calls(chats, tools), strict=True):
            yield Mark(text, calls, {"Tools: no further call after the result": not calls})


def _call(tools: list[Any], name: str, *values: Any) -> Call:
    [function] = [tool["function"] for tool in tools if tool["function"]["name"] == name]
    return name, dict(zip(function["parameters"]["properties"], values, strict=True))


def _comparable(name: str, arguments: dict[str, Any]) -> str:
    """Neither case nor a plural's ending makes an argument wrong."""
    plain = {key: str(value).lower().removesuffix("s") for key, value in arguments.items()}
    return json.dumps([name, plain], sort_keys=True)


def _answered(request: str, call: Call) -> list[Message]:
    name, arguments = call
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = [{"id": "call_1", "type": "function", "function": function}]
    return [
        {"role": "user", "content": request},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": RESULTS[name]},
    ]
