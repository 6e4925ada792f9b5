"""Answer a question about a document. Later runs find the document already read.

python examples/ask_document.py MODEL DOCUMENT QUESTION CACHE_FOLDER
"""

import sys
from pathlib import Path

import pyengine

if len(sys.argv) != 5:
    sys.exit(__doc__)
source, document, question, cache_folder = sys.argv[1:]
text = Path(document).read_text(encoding="utf-8-sig")

# What stays the same comes first, because only the start of a prompt can be reused.
messages = [
    {"role": "system", "content": f"Answer from this document.\n\n{text}"},
    {"role": "user", "content": question},
]
with pyengine.load(source, cache_dir=cache_folder) as model:
    reply = model.chat(messages, temperature=0, max_tokens=100)

print(reply)
print(f"{reply.usage.cached_tokens} of {reply.usage.prompt_tokens} tokens were already read")
