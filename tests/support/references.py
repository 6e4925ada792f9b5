"""A few of transformers' logits for every variant, so that plain tests check numbers.

To make them anew, with the oracle extra installed: PYTHONPATH=.:tests python -m support.references
"""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from support.variants import VARIANTS, torch_logits, transformers_model, write_variant

PATH = Path(__file__).with_suffix(".npz")


def sample(logits):
    """Positions before and after the window and the page fill, and some tokens of each."""
    return logits[[1, 20, 45, 79], ::5]


@cache
def reference(variant):
    with np.load(PATH) as references:
        return references[variant]


def main():
    references = {}
    for variant in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            model = transformers_model(write_variant(variant, folder))
            references[variant] = sample(torch_logits(model))
    np.savez(PATH, **references)


if __name__ == "__main__":
    main()
