"""Turn free text into a typed object.

python examples/extract.py MODEL
"""

import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import pyengine

NOTE = "Please send 3 large boxes of lemons to postcode 94110."


@dataclass
class Order:
    product: Annotated[str, {"maxLength": 30}]
    quantity: Annotated[int, {"minimum": 1, "maximum": 99}]
    size: Literal["small", "medium", "large"]
    postcode: Annotated[str, {"pattern": "^[0-9]{5}$"}]


if len(sys.argv) != 2:
    sys.exit(__doc__)
with pyengine.load(sys.argv[1]) as model:
    # The schema steers the reply but is not shown to the model, so the prompt names the fields.
    question = f"{NOTE}\n\nGive this order's product, quantity, size and postcode as JSON."
    order: Order = model.chat(question, schema=Order, temperature=0).parsed
    print(order)
