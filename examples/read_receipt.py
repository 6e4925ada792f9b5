"""Read a picture of a receipt into a typed object. Without a picture, it draws one.

python examples/read_receipt.py MODEL [PICTURE]

MODEL must see, as HuggingFaceTB/SmolVLM-256M-Instruct does.
"""

import sys
from dataclasses import dataclass
from typing import Annotated

from PIL import Image, ImageDraw

import pyengine

ITEMS = {"Bread": 3.20, "Olives": 4.75, "Coffee": 9.50}


@dataclass
class Receipt:
    store: Annotated[str, {"maxLength": 40}]
    date: Annotated[str, {"pattern": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$"}]
    total: Annotated[float, {"minimum": 0, "maximum": 100_000}]


def drawn_receipt() -> Image.Image:
    paper = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(paper)
    pen.text((256, 50), "Harbor Bakery", "black", anchor="mm", font_size=48)
    pen.text((256, 115), "Date: 2025-03-14", "black", anchor="mm", font_size=30)
    for row, (name, price) in enumerate([*ITEMS.items(), ("TOTAL", sum(ITEMS.values()))]):
        pen.text((70, 190 + 65 * row), name, "black", font_size=34)
        pen.text((440, 190 + 65 * row), f"{price:.2f}", "black", anchor="ra", font_size=34)
    return paper


if len(sys.argv) not in (2, 3):
    sys.exit(__doc__)
picture = sys.argv[2] if len(sys.argv) == 3 else drawn_receipt()
content = [
    # One tile is enough for large print. Leave `detail` out for a long or crowded receipt.
    {"type": "image", "image": picture, "detail": "low"},
    {"type": "text", "text": "Give this receipt's store, date and total as JSON."},
]
with pyengine.load(sys.argv[1]) as model:
    reply = model.chat([{"role": "user", "content": content}], schema=Receipt, temperature=0)
    print(reply.parsed)
