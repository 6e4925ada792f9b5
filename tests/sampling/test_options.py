import json
import math

import numpy as np
import pytest
from support.models import tiny_model

from pyengine.checkpoints import open_checkpoint
from pyengine.errors import ModelFileError
from pyengine.sampling import OPTIONS, recommended_options, resolve_options


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("temperature", -1, ValueError),
        ("temperature", math.nan, ValueError),
        ("temperature", math.inf, ValueError),
        ("temperature", "0.5", TypeError),
        ("top_p", 1.01, ValueError),
        ("top_k", 1.5, TypeError),
        ("max_tokens", -1, ValueError),
        ("max_tokens", True, TypeError),
        ("repeat_penalty", 0, ValueError),
        ("logit_bias", {"the": 1}, ValueError),
        ("logit_bias", {1: math.inf}, ValueError),
        ("logit_bias", {1: 10**400}, ValueError),
        ("seed", 2**64, ValueError),
        ("stop", ["a", ""], ValueError),
        ("stop", b"a", TypeError),
        ("cache", "no", TypeError),
        ("overflow", "cut", ValueError),
        ("schema", "[0-9]+", TypeError),
        ("tools", {"name": "f"}, TypeError),
        ("tool_choice", "required", ValueError),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value, error):
    with pytest.raises(error, match=f"^{name}"):
        resolve_options({name: value})


def test_a_misspelt_keyword_is_named_with_the_likely_one():
    with pytest.raises(TypeError, match=r"'temprature'.*'temperature'"):
        resolve_options({"temprature": None})


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"schema": ["a"], "ignore_eos": True}, "ignore_eos"),
        ({"schema": {}, "stop": "}"}, "stop"),
        ({"tools": [{"name": "f"}]}, "tools"),
        ({"template_args": {"a": 1}}, "template_args"),
        ({"overflow": "trim"}, "overflow"),
    ],
)
def test_what_could_not_be_honoured_is_refused(given, named):
    with pytest.raises(ValueError, match=f"^{named}"):
        resolve_options(given, chat=False)


def test_the_caller_beats_the_model_and_the_model_beats_the_default():
    given = {"top_k": np.int64(0), "temperature": None, "logit_bias": {"7": 1}, "stop": "ab"}
    options = resolve_options(given, {"top_k": 20, "temperature": 0.6})
    assert options.keys() == OPTIONS.keys()
    assert (options["top_k"], options["temperature"], options["top_p"]) == (0, 0.6, 0.95)
    assert (options["logit_bias"], options["stop"]) == ({7: 1.0}, ("ab",))
    assert resolve_options(options) == options


def recommended(folder, config):
    tiny_model("llama", folder)
    (folder / "generation_config.json").write_text(config, encoding="utf-8-sig")
    return recommended_options(open_checkpoint(folder))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"eos_token_id": 2}, {}),
        ({"do_sample": True, "top_k": 64}, {"temperature": 1, "top_k": 64, "top_p": 1}),
        ({"temperature": 0.6, "top_k": -1}, {"temperature": 0.6, "top_k": 0, "top_p": 1}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0, "top_k": 50, "top_p": 1}),
        ({"repetition_penalty": 1.1}, {"repeat_penalty": 1.1, "repeat_last_n": -1}),
    ],
)
def test_generation_config_means_what_it_does_to_transformers(tmp_path, config, expected):
    assert recommended(tmp_path, json.dumps(config)) == expected


def test_an_impossible_recommendation_is_logged_and_not_followed(tmp_path, caplog):
    assert recommended(tmp_path, '{"top_p": 7}') == {}
    assert "top_p" in caplog.text


def test_a_damaged_generation_config_is_named(tmp_path):
    with pytest.raises(ModelFileError, match=r"generation_config\.json"):
        recommended(tmp_path, '{"top_p": ')


def test_recommendations_in_a_gguf_file(tmp_path):
    import gguf

    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_sampling_temp(0.5)
    writer.add_sampling_min_p(0.125)
    writer.add_sampling_penalty_repeat(1.25)
    writer.add_sampling_penalty_last_n(32)
    writer.add_tensor("token_embd.weight", np.ones((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    options = recommended_options(open_checkpoint(tmp_path / "model.gguf"))
    assert options == {"temperature": 0.5, "top_k": 50, "top_p": 1, "min_p": 0.125} | {
        "repeat_penalty": 1.25,
        "repeat_last_n": 32,
    }


@pytest.mark.parametrize(
    ("name", "ours"),
    [("stream", "chat_stream"), ("response_format", "use schema"), ("grammar", "Grammar")],
)
def test_another_librarys_option_is_answered_with_ours(name, ours):
    with pytest.raises(TypeError, match=f"'{name}'.*{ours}"):
        resolve_options({name: True})
