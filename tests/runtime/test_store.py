import logging
import os
import shutil

import pytest
from support.runtime import EXACT, afresh, load, outcome, random_tokens

from pyengine.runtime import store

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
    data[len(store.MAGIC) + 4 * 50] ^= 1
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


def test_other_weights_miss(folders, tmp_path):
    ask(folders(), tmp_path)
    assert ask(folders(seed=1), tmp_path) == 0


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
        assert len(model.generate(DOCUMENT, **EXACT).tokens) == 8
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
