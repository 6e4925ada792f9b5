import json
import logging
import os
import shutil

import pytest
from support.adapters import random_factors, write_peft
from support.containers import write_llama_ggml
from support.models import tiny_model
from support.runtime import EXACT, afresh, load, outcome, random_tokens

import pyengine
from pyengine.runtime import store
from pyengine.runtime.runner import Runner

DOCUMENT = random_tokens(700)


def ask(folder, cache_dir, question=1, document=DOCUMENT, options=(), **settings):
    """Cached tokens, from a model that is loaded for this one question, and answers it rightly."""
    prompt = document + random_tokens(20, question)
    with load(folder, cache_dir=cache_dir, **settings) as model:
        reply = model.generate(prompt, **EXACT, **dict(options))
        assert outcome(reply) == afresh(model, prompt, **EXACT)
    return reply.usage.cached_tokens


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize(("family", "cached"), [("llama", 700), ("gemma3", 640), ("lfm2", 640)])
def test_a_prefix_outlives_its_model(folders, family, cached, tmp_path):
    assert ask(folders(family), tmp_path) == 0
    assert ask(folders(family), tmp_path, question=2, threads=2) == cached


def test_a_tail_may_be_part_filled_and_its_label_is_checked(folders, tmp_path):
    ask(folders(), tmp_path, document=DOCUMENT[:680])
    assert ask(folders(), tmp_path, document=DOCUMENT[:680]) == 699
    [tail] = tmp_path.glob("*.tail")
    data = bytearray(tail.read_bytes())
    data[len(store.MAGIC) + 8 * 50] ^= 1
    tail.write_bytes(data)
    assert ask(folders(), tmp_path, document=DOCUMENT[:680]) == 640


def test_a_system_message_outlives_its_model(each_kind, tmp_path):
    system = {"role": "system", "content": "Rule. " * 40}
    for words, cached in [("one " * 200, 0), ("two", 192)]:
        chat = [system, {"role": "user", "content": words}]
        with load(each_kind, cache_dir=tmp_path) as model:
            reply = model.chat(chat, **EXACT)
            assert (outcome(reply), reply.usage.cached_tokens) == (
                afresh(model, chat, **EXACT),
                cached,
            )


def test_files_are_private_and_hardly_larger_than_the_keys_and_values(folders, tmp_path):
    ask(folders(max_position_embeddings=4096), tmp_path / "new", document=random_tokens(2030))
    layers, heads, head_size, half_float = 2, 2, 32, 2
    assert (
        0 < size_of(tmp_path / "new") <= 1.05 * 2058 * 2 * layers * heads * head_size * half_float
    )
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_cache_false_neither_writes_nor_reads(folders, tmp_path):
    ask(folders(), tmp_path, options={"cache": False})
    assert size_of(tmp_path) == 0
    ask(folders(), tmp_path)
    assert ask(folders(), tmp_path, options={"cache": False}) == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"",
        lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
        lambda data: data.replace(b"state 1", b"state 2", 1),
    ],
)
def test_a_damaged_file_is_a_miss_and_is_mended(folders, tmp_path, damage):
    ask(folders(), tmp_path)
    first_page = max(tmp_path.glob("*.page"), key=lambda path: path.stat().st_mtime)
    first_page.write_bytes(damage(first_page.read_bytes()))
    assert ask(folders(), tmp_path) == 0
    assert ask(folders(), tmp_path) == 704


def test_one_call_mends_all_that_a_power_cut_damaged(each_kind, tmp_path):
    ask(each_kind, tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    assert ask(each_kind, tmp_path) == 0
    assert ask(each_kind, tmp_path) >= 640


def test_a_file_under_anothers_name_is_a_miss(folders, tmp_path):
    ask(folders(), tmp_path)
    shutil.copy(*sorted(tmp_path.glob("*.page"))[:2])
    assert ask(folders(), tmp_path) == 0


def test_another_users_file_is_a_miss(folders, tmp_path, monkeypatch):
    ask(folders(), tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert ask(folders(), tmp_path) == 0


@pytest.mark.parametrize(
    "settings", [{"kv_type": "Q8_0"}, {"quantize": "Q8_0"}, {"overrides": {"rope_base": 99.0}}]
)
def test_other_settings_miss(folders, tmp_path, settings):
    ask(folders(), tmp_path)
    assert ask(folders(), tmp_path, **settings) == 0


def test_each_adapter_and_scale_has_its_own_files(folders, tmp_path):
    adapter = write_peft(tmp_path / "lora", random_factors("llama"))
    choices = [None, adapter, (adapter, 0.5)]
    cached = [ask(folders(), tmp_path / "cache", lora=lora) for lora in choices * 2]
    assert cached == [0, 0, 0, 704, 704, 704]


def test_other_weights_miss(folders, tmp_path):
    ask(folders(), tmp_path)
    assert ask(folders(seed=1), tmp_path) == 0


def test_other_rope_factors_in_the_config_miss(tmp_path):
    scaling = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 32
    folder = tiny_model("llama", tmp_path / "model", rope_scaling=scaling | {"factor": 8.0})
    ask(folder, tmp_path / "cache")
    config = json.loads((folder / "config.json").read_bytes())
    config["rope_scaling"]["factor"] = 2.0
    (folder / "config.json").write_text(json.dumps(config))
    assert ask(folder, tmp_path / "cache") == 0


def test_a_tuning_of_one_matrix_misses_although_its_file_has_the_same_date(tmp_path):
    folder = tiny_model("llama", tmp_path / "model")
    weights = folder / "model.safetensors"
    with pyengine.open_checkpoint(folder) as checkpoint:
        matrix = checkpoint.tensors["model.layers.0.self_attn.v_proj.weight"].numpy().copy()
    os.utime(weights, (1, 1))
    ask(folder, tmp_path / "cache")
    weights.write_bytes(weights.read_bytes().replace(matrix.tobytes(), (-matrix).tobytes()))
    os.utime(weights, (1, 1))
    assert ask(folder, tmp_path / "cache") == 0


def test_a_replaced_tensor_counts_in_a_container_whose_names_are_translated(folders, tmp_path):
    write_llama_ggml(tmp_path / "model.bin", folders(head_dim=16))
    name = "layers.0.attention.wv.weight"
    with pyengine.open_checkpoint(tmp_path / "model.bin") as checkpoint:
        matrix = checkpoint.tensors[name].floats()
        for scale, cached in [(2, 0), (3, 0), (2, 704)]:
            changed = checkpoint.with_state_dict({name: scale * matrix})
            assert ask(changed, tmp_path / "cache") == cached


def test_nothing_is_saved_from_a_file_that_changed_during_the_step(tmp_path, monkeypatch):
    folder, step = tiny_model("llama", tmp_path / "model"), Runner.step

    def rewriting(*arguments):
        os.utime(folder / "model.safetensors", (1, 1))
        return step(*arguments)

    monkeypatch.setattr(Runner, "step", rewriting)
    with pytest.raises(pyengine.ModelFileError, match="overwritten"):
        ask(folder, tmp_path / "cache")
    assert size_of(tmp_path / "cache") == 0


def test_a_file_is_no_cache_dir(folders):
    with pytest.raises(NotADirectoryError, match="cache_dir must be a folder"):
        load(folders(), cache_dir=folders() / "config.json")


def test_the_oldest_files_go_when_the_budget_is_spent(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "BUDGET", 800_000)
    (tmp_path / "notes.page").write_text("the user's own")
    os.utime(tmp_path / "notes.page", (0, 0))
    for seed in range(10, 14):
        ask(folders(), tmp_path, document=random_tokens(700, seed))
        assert size_of(tmp_path) <= 800_000
    assert ask(folders(), tmp_path, document=random_tokens(700, 13)) == 704
    assert ask(folders(), tmp_path, document=random_tokens(700, 10)) == 0
    assert (tmp_path / "notes.page").exists()


def test_a_folder_that_cannot_be_written_costs_one_warning(folders, tmp_path, caplog):
    with load(folders(), cache_dir=tmp_path / "gone") as model:
        (tmp_path / "gone").rmdir()
        (tmp_path / "gone").write_text("a file is in the way")
        assert len(model.generate(DOCUMENT, **EXACT).tokens) == 8
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_a_relative_folder_stays_where_it_was(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with load(folders(), cache_dir="cache") as model:
        monkeypatch.chdir(folders())
        model.generate(DOCUMENT, **EXACT)
    assert ask(folders(), tmp_path / "cache") >= 640


def test_a_folder_that_is_deleted_during_a_call_is_made_anew(folders, tmp_path, monkeypatch):
    step = Runner.step

    def cleaning(runner, segments, *rest):
        if segments[0].position == 256:
            shutil.rmtree(tmp_path / "cache")
        return step(runner, segments, *rest)

    with load(folders(), cache_dir=tmp_path / "cache") as model, monkeypatch.context() as patch:
        patch.setattr(Runner, "step", cleaning)
        model.generate(DOCUMENT, **EXACT)
    assert ask(folders(), tmp_path / "cache") >= 640
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0


def test_each_file_is_dated_once(folders, tmp_path, monkeypatch):
    dated = []
    with load(folders(max_position_embeddings=4096), cache_dir=tmp_path) as model:
        monkeypatch.setattr(os, "utime", lambda path, times: dated.append(path))
        model.generate(random_tokens(3000), max_tokens=1)
    assert sorted(dated) == sorted(tmp_path.glob("*.page"))
