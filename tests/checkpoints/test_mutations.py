"""A small model with a few bytes changed generates, or is refused with one of our errors."""

import random

import pytest
from support.forms import FORMS, SMALL, STRUCTURE
from support.models import tiny_model

import pyengine

ROUNDS = 100


def mutations(content, count):
    """Changes fall in or just after readable text, where a file keeps its sizes and types."""
    chance, spans = random.Random(0), [found.span() for found in STRUCTURE.finditer(content)]
    for _ in range(count):
        changed = bytearray(content)
        for start, end in chance.choices(spans, k=chance.randint(1, 2)):
            at = min(chance.randrange(start, end + 24), len(content) - 1)
            similar = (
                chance.choice(b"0123456789-") if chr(content[at]).isdigit() else content[at] ^ 1
            )
            changed[at] = chance.choice([similar, similar, 0, 255, chance.randrange(256)])
        yield changed


@pytest.mark.parametrize("form", FORMS)
def test_a_changed_model_generates_or_is_refused(form, tmp_path):
    source, path = FORMS[form](tiny_model("llama", tmp_path, **SMALL))
    original, refused = path.read_bytes(), []
    for content in [original, *mutations(original, ROUNDS)]:
        path.write_bytes(content)
        try:
            with pyengine.load(source, threads=1) as model:
                model.generate("Hello there", max_tokens=2, seed=0)
        except pyengine.Error:
            refused.append(content)
    assert refused and original not in refused
