"""A model's files as editors, converters and accidents leave them, through the public API."""

import json
import os

import numpy as np
import pytest
from support.models import tiny_model
from support.runtime import in_child, load, random_tokens, script
from support.variants import LLAMA3

import pyengine


@pytest.fixture
def folder(tmp_path):
    return tiny_model("llama", tmp_path)


def behaviour(folder):
    with load(folder) as model:
        return model.render("Hi"), model.chat("Hi", max_tokens=5, seed=0).tokens


def test_files_saved_on_windows_give_the_same_reply(folder):
    source = "{% for m in messages %}\n{{ m.role }}:\n{{ m.content }}\n{% endfor %}\né\n"
    (folder / "chat_template.jinja").write_text(source, "utf-8", newline="\n")
    (folder / "generation_config.json").write_text('{\n"top_k": 2\n}')
    clean = behaviour(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert behaviour(folder) == clean


def test_nested_rope_settings_give_the_logits_of_flat_ones(tmp_path):
    scaling = LLAMA3 | {"original_max_position_embeddings": 64}
    forms = [
        {"rope_theta": 300.0, "rope_scaling": scaling},
        {"rope_theta": None, "rope_parameters": scaling | {"rope_theta": 300.0}},
        {"rope_theta": 300.0},
    ]
    logits = []
    for index, form in enumerate(forms):
        with load(tiny_model("llama", tmp_path / str(index), **form)) as model:
            logits.append(model.logits(random_tokens(40)))
    flat, nested, unscaled = logits
    assert np.array_equal(flat, nested) and not np.array_equal(flat, unscaled)


@pytest.mark.parametrize("end", [2, 70, 71])
def test_end_tokens_of_the_tokenizer_and_of_the_generation_config_all_count(
    folder, monkeypatch, end
):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [70, 71]}))
    with load(folder) as model:
        script(monkeypatch, [*model.tokenize("ab"), end])
        reply = model.chat("Hi")
    assert (reply.text, reply.finish_reason) == ("ab", "stop")


def test_a_quantized_gpt2_is_saved_as_safetensors(tmp_path):
    """The hub holds its matrices transposed, which blocks cannot be."""
    small = pyengine.convert(tiny_model("gpt2", tmp_path), tmp_path / "m.gguf", quantize="Q8_0")
    (tmp_path / "out").mkdir()
    out = pyengine.convert(small, tmp_path / "out" / "model.safetensors")
    with pyengine.open_checkpoint(small) as before, pyengine.open_checkpoint(out) as after:
        expected = before.tensors["blk.0.ffn_up.weight"].floats().T
        assert np.array_equal(after.tensors["transformer.h.0.mlp.c_fc.weight"].numpy(), expected)


def test_a_model_without_a_template_generates_and_says_how_to_chat(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    with load(folder) as model:
        assert len(model.generate("a", max_tokens=2, ignore_eos=True).tokens) == 2
        with pytest.raises(pyengine.UnsupportedModelError, match="pass a Jinja template"):
            model.chat("Hi")


def test_a_file_that_is_overwritten_between_two_calls_is_an_error(folder):
    path = folder / "model.safetensors"
    os.utime(path, (0, 0))  # a file system's clock may be coarser than this test is long
    with load(folder) as model:
        model.generate("a", max_tokens=1)
        path.write_bytes(path.read_bytes()[::-1])
        with pytest.raises(pyengine.ModelFileError, match="overwritten"):
            model.generate("a", max_tokens=1)


def test_a_program_whose_output_is_a_buffer_finds_nothing_in_it(folder):
    program = """
        import io, sys
        sys.stdout = sys.stderr = buffer = io.StringIO()
        import pyengine
        with pyengine.load(sys.argv[1], threads=1) as model:
            reply = model.chat("Hi", schema=["yes"])
        print(reply, repr(buffer.getvalue()), file=sys.__stdout__)
    """
    assert in_child(program, folder) == "yes ''\n"
