"""Send each message to a department, or to a person when the model is unsure.

python examples/route.py MODEL
"""

import sys

import pyengine

DEPARTMENTS = ["billing", "shipping", "repairs"]
MESSAGES = [
    "My card was charged twice on the last invoice.",
    "The parcel was shipped a week ago and has not been delivered.",
    "The screen is broken. Can you repair it?",
]

if len(sys.argv) != 2:
    sys.exit(__doc__)
with pyengine.load(sys.argv[1]) as model:
    question = "Which department should handle this message from a customer?"
    results = model.classify(MESSAGES, DEPARTMENTS, instruction=question)

for message, chances in zip(MESSAGES, results, strict=True):
    department, chance = max(chances.items(), key=lambda item: item[1])
    print(f"{department if chance > 0.5 else 'a person':9} {chance:4.0%}  {message}")
