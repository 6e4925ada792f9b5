"""File names as the big publishers of GGUFs write them."""

import pytest

from pyengine.checkpoints.choosing import Wanted, choose, model_files, tag_of
from pyengine.checkpoints.hub.models import DEFAULT_TAGS

MANY = [
    "BF16/M-3.1-BF16-00001-of-00002.gguf", "BF16/M-3.1-BF16-00002-of-00002.gguf",
    "M-3.1-IQ4_XS.gguf", "M-3.1-Q4_0.gguf", "M-3.1-Q4_0_4_4.gguf", "M-3.1-Q4_K_M.gguf",
    "M-3.1-UD-Q4_K_M.gguf", "M-3.1-UD-Q4_K_XL.gguf", "M-3.1-Q6_K.gguf", "M-3.1-Q6_K_L.gguf",
    "Q8_0/M-3.1-00001-of-00002.gguf", "Q8_0/M-3.1-00002-of-00002.gguf",
    "mmproj-F16.gguf", "mmproj-M-3.1-Q6_K.gguf", "MTP/M-3.1-Q8_0-MTP.gguf", "imatrix_unsloth.gguf",
    "README.md", "config.json",
]  # fmt: skip
TWICE = ["m-q5_0.gguf", "m-q5_0-00001-of-00002.gguf", "m-q5_0-00002-of-00002.gguf"]
NO_TYPES = ["S-APEX-Compact.gguf", "S-APEX-I-Compact.gguf", "S-APEX-I-Mini.gguf"]


def chosen(names, **wanted):
    return choose("o/m", dict.fromkeys(names, 2_000_000), Wanted(**wanted), DEFAULT_TAGS)


@pytest.mark.parametrize(
    ("names", "wanted", "expected"),
    [
        (MANY, {}, "M-3.1-Q4_K_M.gguf"),
        (MANY, {"tag": "q4_k_m"}, "M-3.1-Q4_K_M.gguf"),
        (MANY, {"tag": "UD-Q4_K_M"}, "M-3.1-UD-Q4_K_M.gguf"),
        (MANY, {"tag": "Q4_K_XL"}, "M-3.1-UD-Q4_K_XL.gguf"),
        (MANY, {"tag": "Q6_K"}, "M-3.1-Q6_K.gguf"),
        (MANY, {"tag": "Q4_0"}, "M-3.1-Q4_0.gguf"),
        (MANY, {"tag": "Q8_0"}, "Q8_0/M-3.1-00001-of-00002.gguf"),
        (MANY, {"tag": "bf16"}, "BF16/M-3.1-BF16-00001-of-00002.gguf"),
        (MANY, {"tag": "m-3.1-iq4_xs.gguf"}, "M-3.1-IQ4_XS.gguf"),
        (MANY, {"file": "*q6_k.gguf"}, "M-3.1-Q6_K.gguf"),
        (MANY, {"file": "*Q4_K_M*"}, "M-3.1-Q4_K_M.gguf"),
        (MANY, {"file": "*BF16.gguf"}, "BF16/M-3.1-BF16-00001-of-00002.gguf"),
        (MANY, {"file": "Q8_0/*"}, "Q8_0/M-3.1-00001-of-00002.gguf"),
        (MANY, {"file": "mmproj-F*"}, "mmproj-F16.gguf"),
        (TWICE, {}, "m-q5_0.gguf"),
        (TWICE, {"tag": "Q5_0"}, "m-q5_0.gguf"),
        (NO_TYPES, {"tag": "COMPACT"}, "S-APEX-Compact.gguf"),
        (NO_TYPES, {"tag": "I-Compact"}, "S-APEX-I-Compact.gguf"),
        (["m.Q4_K_M.gguf", "m.i1-Q2_K.gguf"], {"tag": "Q2_K"}, "m.i1-Q2_K.gguf"),
        (["M-MTP-Q6_K.gguf", "M-MTP-IQ2_M.gguf"], {"tag": "Q6_K"}, "M-MTP-Q6_K.gguf"),
        (["m-IQ4_XS-imatrix.gguf", "m.imatrix.gguf"], {}, "m-IQ4_XS-imatrix.gguf"),
        (["mtp-g.gguf", "MTP/g-Q8_0-MTP.gguf", "g-UD-Q4_K_XL.gguf"], {}, "g-UD-Q4_K_XL.gguf"),
        (["model.safetensors", "m-Q8_0.gguf"], {"tag": "Q8_0"}, "m-Q8_0.gguf"),
        (["model.safetensors", "m-Q8_0.gguf"], {"tag": "Q4_0"}, "model.safetensors"),
    ],
)
def test_the_file_that_is_meant_is_chosen(names, wanted, expected):
    assert chosen(names, **wanted) == expected


@pytest.mark.parametrize("wanted", [{"tag": "F16"}, {"tag": "Q4_K"}, {"file": "*-F16.gguf"}])
def test_a_near_miss_is_not_taken_and_the_choices_are_listed(wanted):
    with pytest.raises(FileNotFoundError, match=r"BF16-00001-of-00002\.gguf \(4 MB\), M-3"):
        chosen(MANY, **wanted)


@pytest.mark.parametrize("names", [NO_TYPES, ["m-1b-Q4_K_M.gguf", "m-1b-it-Q4_K_M.gguf"]])
def test_different_models_are_listed_with_their_sizes(names):
    with pytest.raises(ValueError, match=r"several models: \S+ \(2 MB\), "):
        chosen(names)


@pytest.mark.parametrize("names", [MANY, TWICE, NO_TYPES])
def test_the_tag_that_is_shown_for_a_file_picks_it(names):
    for name in model_files(names):
        assert chosen(names, tag=tag_of(name, names)) == name
