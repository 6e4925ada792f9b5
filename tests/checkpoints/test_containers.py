"""One model in every container gives the logits and the tokens of its safetensors."""

import io
import shutil
import subprocess
import sys
from functools import cache, partial

import numpy as np
import pytest
from support.containers import read_hub, torch_bytes, write_gpt2_ggml, write_llama_ggml, written
from support.megatron import (
    HASH,
    megatron_model,
    rank_members,
    stacked,
    with_older_names,
    write_nemo,
    zarr_members,
)
from support.models import tiny_model
from support.real import hub_folder

import pyengine

TOKENS = [5, 40, 270, 101, 77, 263, 9, 200]
TEXT = "Is the sky blue?  Καλημέρα 😀"


def logits(source, **options):
    with pyengine.load(source, threads=1, **options) as model:
        return model.logits(TOKENS)


@cache
def original_logits(folder):
    """Of the weights as float32, which the writers store: BF16 has an arithmetic of its own."""
    with pyengine.open_checkpoint(folder) as checkpoint:
        return logits(checkpoint.with_state_dict(checkpoint.state_dict()))


def saved_by_torch(arrays, *, old=False):
    import torch

    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.save(tensors, buffer := io.BytesIO(), _use_new_zipfile_serialization=not old)
    return buffer.getvalue()


def members_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder.parent)): path.read_bytes() for path in paths}


def saved_by_zarr(arrays, scratch):
    import zarr

    for name, array in stacked(arrays).items():
        chunks = (1 if "layers" in name else 20_000, *array.shape[1:])
        options = {"zarr_format": 2, "compressors": None, "fill_value": None}
        zarr.create_array(scratch / "model_weights" / name, data=array, chunks=chunks, **options)
    return members_of(scratch / "model_weights")


def saved_by_torch_distributed(arrays, scratch):
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

    state = {"model.decoder.layers.mlp._extra_state/shard_0_2": io.BytesIO(b"state")}
    for name, array in stacked(arrays).items():
        shards = list(torch.from_numpy(array).split(1 if "layers" in name else 20_000))
        offsets = [(i * len(shards[0]), *[0] * (array.ndim - 1)) for i in range(len(shards))]
        state[name] = LocalShardsWrapper(shards, offsets)
        state[name].size = partial(torch.Size, array.shape)  # it assumes shards of columns
    writer = checkpoint.FileSystemWriter(
        scratch / "model_weights", sync_files=False, thread_count=2
    )
    checkpoint.save(state, storage_writer=writer, no_dist=True)
    return members_of(scratch / "model_weights")


def as_pytorch(folder, scratch, save, old=False):
    for path in folder.glob("*.json"):
        shutil.copyfile(path, scratch / path.name)
    return written(scratch / "pytorch_model.bin", save(read_hub(folder)[1], old=old)).parent


def as_nemo(folder, scratch, save, form):
    settings, arrays, tokenizer = megatron_model(
        folder, padding=-read_hub(folder)[0]["vocab_size"] % 384
    )
    ranks = settings.get("num_query_groups", 2)
    members = {
        "plain": lambda: {"model_weights.ckpt": save(arrays)},
        "gzip": lambda: {"model_weights.ckpt": save(with_older_names(arrays), old=True)},
        "ranks": lambda: rank_members(settings, arrays, ranks, 2, save),
        "zarr": lambda: (
            zarr_members(arrays) if save is torch_bytes else saved_by_zarr(arrays, scratch)
        ),
        "torch_dist": lambda: saved_by_torch_distributed(arrays, scratch),
    }[form]()
    return write_nemo(scratch / "m.nemo", settings, members | tokenizer, gzip=form == "gzip")


WRITERS = {
    "pytorch": as_pytorch,
    "old pytorch": partial(as_pytorch, old=True),
    **{f"nemo {form}": partial(as_nemo, form=form) for form in ("plain", "gzip", "ranks", "zarr")},
}
ORACLE_WRITERS = WRITERS | {"nemo torch_dist": partial(as_nemo, form="torch_dist")}
LLAMA_FORMATS = [("ggml", 0), ("ggmf", 1), ("ggjt", 1), ("ggjt", 2), ("ggjt", 3)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folders = tmp_path_factory.mktemp("tiny")
    return {name: tiny_model(name, folders / name, head_dim=None) for name in ("llama", "gpt2")}


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # real models would fill the disk


def assert_same_model(source, folder):
    assert np.array_equal(logits(source), original_logits(folder))
    tokens = [pyengine.load_tokenizer(each).encode(TEXT) for each in (source, folder)]
    assert tokens[0] == tokens[1]


def assert_same_llama(source, folder):
    """Rope pairs other values here, so the scores are summed in another order."""
    config = read_hub(folder)[0]
    overrides = {"rope_base": config["rope_theta"], "norm_eps": config["rms_norm_eps"]}
    np.testing.assert_allclose(
        logits(source, overrides=overrides), original_logits(folder), atol=0.02
    )


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_tiny_model_in_each_container(tiny, tmp_path, family, write):
    assert_same_model(write(tiny[family], tmp_path, torch_bytes), tiny[family])


@pytest.mark.parametrize(("magic", "version"), LLAMA_FORMATS)
def test_a_tiny_llama_as_legacy_ggml(tiny, tmp_path, magic, version):
    path = write_llama_ggml(tmp_path / "m", tiny["llama"], magic, version)
    assert_same_llama(path, tiny["llama"])
    assert pyengine.load_tokenizer(path).encode("ab é") == [1, 264, 259, 3 + 0xC3, 3 + 0xA9]


@pytest.mark.parametrize("early", [False, True])
def test_a_tiny_gpt2_as_legacy_ggml(tiny, tmp_path, early):
    assert_same_model(write_gpt2_ggml(tmp_path / "m", tiny["gpt2"], early=early), tiny["gpt2"])


LLAMA_3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("family", "settings", "config"),
    [
        ("llama", {"rotary_percentage": 0.5}, {"partial_rotary_factor": 0.5}),
        (
            "llama",
            {"seq_len_interpolation_factor": 4},
            {"rope_scaling": {"type": "linear", "factor": 4}},
        ),
        (
            "llama",
            {"scale_positional_embedding": True},
            {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 8192}},
        ),
        ("llama", {"window_size": [3, 0]}, {"model_type": "mistral", "sliding_window": 4}),
        ("gpt2", {"openai_gelu": False}, {"activation_function": "gelu"}),
    ],
)
def test_megatrons_settings_take_effect(tiny, tmp_path, family, settings, config):
    usual, arrays, tokenizer = megatron_model(tiny[family])
    path = write_nemo(tmp_path / "m", usual | settings, zarr_members(arrays) | tokenizer)
    found = logits(path)
    assert np.array_equal(
        found, logits(tiny_model(family, tmp_path / "hub", head_dim=None, **config))
    )
    assert not np.array_equal(found, original_logits(tiny[family]))


@pytest.mark.oracle
def test_a_nemo_archive_generates_with_its_sentencepiece_model(tiny, tmp_path):
    import sentencepiece

    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]), model_writer=trained, model_type="bpe", vocab_size=40
    )
    settings, arrays, _ = megatron_model(tiny["llama"])
    settings["tokenizer"] = {"library": "sentencepiece", "model": f"nemo:{HASH}_pieces.model"}
    members = zarr_members(arrays) | {f"{HASH}_pieces.model": trained.getvalue()}
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    with pyengine.load(write_nemo(tmp_path / "m", settings, members), threads=1) as model:
        assert model.tokenize(TEXT) == expected.encode(TEXT, add_bos=True)
        assert model.logits([1]).shape == (1, 40)
        assert len(model.generate(TEXT, max_tokens=5, ignore_eos=True).tokens) == 5


def test_a_checkpoint_with_replaced_tensors_loads(tiny, tmp_path):
    other = tiny_model("llama", tmp_path, seed=1, head_dim=None)
    state = pyengine.open_checkpoint(other).state_dict()
    replaced = pyengine.open_checkpoint(tiny["llama"]).with_state_dict(state)
    assert np.array_equal(logits(replaced), original_logits(other))


@pytest.mark.oracle
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("write", ORACLE_WRITERS.values(), ids=ORACLE_WRITERS)
@pytest.mark.parametrize("model", ["smollm2-135m", "gpt2"])
def test_a_real_model_in_each_container(scratch, model, write):
    assert_same_model(write(hub_folder(model), scratch, saved_by_torch), hub_folder(model))


@pytest.mark.oracle
@pytest.mark.parametrize(("magic", "version"), [("ggml", 0), ("ggmf", 1), ("ggjt", 3)])
def test_smollm2_as_legacy_ggml(scratch, magic, version):
    folder = hub_folder("smollm2-135m")
    assert_same_llama(write_llama_ggml(scratch / "m", folder, magic, version), folder)


def ctransformers_logits(path, family):
    """In a process of its own, because its ggml and that of llama.cpp have the same symbols."""
    program = (
        "import sys, ctransformers; path, family, *tokens = sys.argv[1:];"
        "model = ctransformers.LLM(path, family); model.eval([*map(int, tokens)], threads=1);"
        "print(*model.logits)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, path, family, *map(str, TOKENS)]
    )
    return np.array(output.split(), np.float32)


@pytest.mark.oracle
def test_gpt2_as_legacy_ggml_here_and_in_ctransformers(scratch):
    path = write_gpt2_ggml(scratch / "m", hub_folder("gpt2"))
    assert_same_model(path, hub_folder("gpt2"))
    np.testing.assert_allclose(logits(path)[-1], ctransformers_logits(path, "gpt2"), atol=0.1)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("magic", "version", "dtype"),
    [*((*each, "F16") for each in LLAMA_FORMATS[1:]), ("ggjt", 3, "Q8_0")],
)
def test_ctransformers_agrees_on_a_legacy_llama(tmp_path, magic, version, dtype):
    # It reads no unversioned files, and needs ungrouped heads and the proportions of a real model.
    shape = {"num_key_value_heads": 4, "num_hidden_layers": 26, "intermediate_size": 192}
    folder = tiny_model("llama", tmp_path, head_dim=None, **shape)
    path = write_llama_ggml(tmp_path / "m", folder, magic, version, dtype)
    tolerance = 0.02 if dtype == "F16" else 0.2
    np.testing.assert_allclose(
        logits(path)[-1], ctransformers_logits(path, "llama"), atol=tolerance
    )


@pytest.mark.oracle
def test_smollm2_in_bfloat16_as_pytorch(scratch):
    import torch
    from safetensors.torch import load_file

    folder = hub_folder("smollm2-135m")
    for path in folder.glob("*.json"):
        shutil.copyfile(path, scratch / path.name)
    torch.save(load_file(folder / "model.safetensors"), scratch / "pytorch_model.bin")
    assert np.array_equal(logits(scratch), logits(folder))
