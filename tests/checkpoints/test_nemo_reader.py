import io
import json
import tarfile

import numpy as np
import pytest
from support import megatron
from support.containers import Name, pickled, read_hub, torch_bytes, write_tar, written
from support.megatron import megatron_model, rank_members, write_nemo, zarr_members
from support.models import tiny_model
from support.references import reference, sample
from support.variants import assert_close, logits_of, network_of, write_variant

from pyengine.checkpoints import as_language_model, open_checkpoint
from pyengine.errors import ModelFileError, UnsupportedModelError

WEIGHTS = {"encoder.weight": np.arange(600, dtype="f4").reshape(20, 30)}
SPEECH = {
    "model_config.yaml": b"\xef\xbb\xbftarget: nemo.asr.EncDecCTCModel\r\neps: 1e-6\r\nname: '1e3'",
    "model_weights.ckpt": torch_bytes(WEIGHTS),
}
FORMS = {
    "one file": lambda _, arrays: {"model_weights.ckpt": torch_bytes(arrays)},
    "older names": lambda _, arrays: {
        "model_weights.ckpt": torch_bytes(megatron.with_older_names(arrays), old=True)
    },
    "tensor ranks": lambda settings, arrays: rank_members(settings, arrays, 2, 1),
    "pipeline ranks": lambda settings, arrays: rank_members(settings, arrays, 2, 2),
    "zarr": lambda _, arrays: zarr_members(arrays),
    "torch_dist": lambda _, arrays: megatron.torch_dist_members(arrays),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("llama"))


def restated(folder, settings, members):
    return as_language_model(open_checkpoint(write_nemo(folder / "m.nemo", settings, members)))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "stablelm", "nemotron"])
def test_every_form_gives_back_the_hubs_tensors_without_padding(tmp_path, family, form):
    settings, arrays, tokenizer = megatron_model(tiny_model(family, tmp_path), padding=96)
    model = restated(tmp_path, settings, form(settings, arrays) | tokenizer)
    np.testing.assert_equal(model.state_dict(), read_hub(tmp_path)[1])
    assert model.metadata["vocab_size"] == 288


@pytest.mark.parametrize("norm", ["layernorm", "layernorm1p"])
@pytest.mark.parametrize(
    "variant", ["stablelm", "stablelm-biased", "nemotron", "nemotron-biased", "nemotron-wide"]
)
def test_rope_with_layer_norm_gives_transformers_logits(tmp_path, variant, norm):
    settings, arrays, tokenizer = megatron_model(write_variant(variant, tmp_path), padding=96)
    if norm != settings["normalization"]:
        for name in [name for name in arrays if "norm" in name and name.endswith("weight")]:
            arrays[name] = arrays[name] + (1 if norm == "layernorm" else -1)
    members = rank_members(settings, arrays, 2, 1) | tokenizer
    path = write_nemo(tmp_path / "m.nemo", settings | {"normalization": norm}, members)
    assert_close(sample(logits_of(network_of(path))), reference(variant))


def test_a_gap_in_the_tokenizers_ids_costs_no_row(llama, tmp_path):
    settings, arrays, tokenizer = megatron_model(llama, padding=96)
    [(name, content)] = tokenizer.items()
    description = json.loads(content)
    del description["model"]["vocab"]["~"]
    members = FORMS["one file"](settings, arrays) | {name: json.dumps(description).encode()}
    assert restated(tmp_path, settings, members).metadata["vocab_size"] == 288


@pytest.mark.parametrize("form", ["one file", "zarr"])
def test_layers_stay_in_the_map(llama, tmp_path, form):
    settings, arrays, _ = megatron_model(llama)
    tensors = restated(tmp_path, settings, FORMS[form](settings, arrays)).tensors
    assert all(tensors[f"model.layers.1.mlp.{role}_proj.weight"].mapped for role in ("up", "down"))


def test_a_separate_up_projection_and_offset_gains(llama, tmp_path):
    settings, arrays, _ = megatron_model(llama)
    arrays = megatron.with_older_names(arrays)
    for name in [name for name in arrays if "h_to_4h" in name]:
        arrays[name], arrays[name.replace("4h", "4h_2")] = np.split(arrays[name], 2)
    settings |= {"activation": "swiglu", "layernorm_zero_centered_gamma": True}
    model = restated(tmp_path, settings, {"model_weights.ckpt": torch_bytes(arrays)})
    expected = {name: array + ("norm" in name) for name, array in read_hub(llama)[1].items()}
    np.testing.assert_equal(model.state_dict(), expected)


@pytest.mark.parametrize("gzip", [False, True])
def test_a_speech_model_opens_and_says_why_it_cannot_generate(tmp_path, gzip):
    path = write_tar(tmp_path / "speech.nemo", SPEECH, gzip=gzip)
    checkpoint = open_checkpoint(path)
    assert checkpoint.metadata == {"target": "nemo.asr.EncDecCTCModel", "eps": 1e-6, "name": "1e3"}
    np.testing.assert_equal(checkpoint.state_dict(), WEIGHTS)
    assert {file.modified for file in checkpoint.files} == {path.stat().st_mtime_ns}
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(UnsupportedModelError, match=r"EncDecCTCModel.*open_checkpoint"):
        as_language_model(checkpoint)


def test_an_unpacked_archive_opens(tmp_path):
    for name, content in SPEECH.items():
        written(tmp_path / name, content)
    np.testing.assert_equal(open_checkpoint(tmp_path).state_dict(), WEIGHTS)


def test_an_unpacked_archive_of_more_files_than_may_be_open_says_what_to_do(tmp_path):
    resource = pytest.importorskip("resource")
    for name in [*SPEECH, *map(str, range(200))]:
        written(tmp_path / name, b"x")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with pytest.raises(OSError, match=r"202 files.*ulimit -n"):
            open_checkpoint(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_the_ranks_of_an_unknown_model_stay_apart(tmp_path):
    members = {f"mp_rank_0{rank}/model_weights.ckpt": torch_bytes(WEIGHTS) for rank in (0, 1)}
    checkpoint = open_checkpoint(write_nemo(tmp_path / "m", {"target": "MegatronT5"}, members))
    assert list(checkpoint.tensors) == ["mp_rank_00/encoder.weight", "mp_rank_01/encoder.weight"]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"transformer_block_type": "post_ln", "num_moe_experts": 8}, "post_ln.*experts: 8"),
        ({"position_embedding_type": "alibi"}, "alibi positions"),
        ({"activation": "squared-relu"}, "rmsnorm and squared-relu"),
        ({"normalization": "layernorm1p", "activation": "geglu"}, "layernorm1p and geglu"),
        ({"normalization": "layernorm1p", "window_size": [8, 0]}, "window_size"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(llama, tmp_path, changes, problem):
    settings, arrays, _ = megatron_model(llama)
    with pytest.raises(UnsupportedModelError, match=problem):
        restated(tmp_path, settings | changes, zarr_members(arrays))


@pytest.mark.parametrize(
    ("form", "lost", "problem"),
    [
        ("one file", "model_weights.ckpt", "has no model_weights"),
        ("tensor ranks", "mp_rank_01/model_weights.ckpt", "has only mp_rank_00"),
        ("zarr", "model_weights/model.output_layer.weight/1.0", r"output_layer\.weight/1\.0"),
        ("torch_dist", "model_weights/0.distcp", r"0\.distcp"),
    ],
)
def test_a_missing_member_is_reported(llama, tmp_path, form, lost, problem):
    settings, arrays, _ = megatron_model(llama)
    members = FORMS[form](settings, arrays)
    del members[lost]
    with pytest.raises(ModelFileError, match=f"incomplete.*{problem}"):
        restated(tmp_path, settings | {"tensor_model_parallel_size": 2}, members)


@pytest.mark.parametrize("gzip", [False, True])
def test_an_archive_cut_anywhere_is_incomplete(tmp_path, gzip):
    content = write_tar(tmp_path / "m.nemo", SPEECH, gzip=gzip).read_bytes()
    for size in range(512, 5000, 128):
        with pytest.raises(ModelFileError, match="incomplete"):
            open_checkpoint(written(tmp_path / "cut.nemo", content[:size]))


@pytest.mark.parametrize("form", ["one file", "zarr"])
def test_an_unfilled_download_is_refused(llama, tmp_path, form):
    settings, arrays, _ = megatron_model(llama)
    content = write_nemo(tmp_path / "m", settings, FORMS[form](settings, arrays)).read_bytes()
    with pytest.raises(ModelFileError, match="incomplete"):
        open_checkpoint(written(tmp_path / "m", content[:-30_000] + bytes(30_000)))


def test_damage_to_a_header_or_to_compressed_bytes_is_noticed(tmp_path):
    for gzip, position in (False, 1030), (True, 3000):
        content = bytearray(write_tar(tmp_path / "m.nemo", SPEECH, gzip=gzip).read_bytes())
        content[position] ^= 1
        with pytest.raises(ModelFileError, match="damaged"):
            open_checkpoint(written(tmp_path / "m.nemo", content))


@pytest.mark.parametrize("gzip", [False, True])
def test_a_member_outside_the_archive_is_refused_and_nothing_is_written(tmp_path, gzip):
    (tmp_path / "in").mkdir()
    for name in "../x", str(tmp_path / "x"):
        path = write_tar(tmp_path / "in/m.nemo", SPEECH | {name: b"!"}, gzip=gzip)
        with pytest.raises(ModelFileError, match="lies outside"):
            open_checkpoint(path)
    assert [path.name for path in tmp_path.rglob("*")] == ["in", "m.nemo"]


def test_links_are_not_followed(tmp_path):
    link = tarfile.TarInfo("tokenizer.model")
    link.type, link.linkname = tarfile.SYMTYPE, str(written(tmp_path / "private", b"text"))
    with tarfile.open(write_tar(tmp_path / "m.nemo", SPEECH), "a") as archive:
        archive.addfile(link, io.BytesIO())
    assert open_checkpoint(tmp_path / "m.nemo").read_file("tokenizer.model") is None


def test_neither_the_yaml_nor_the_index_of_shards_can_run_code(tmp_path):
    made = str(tmp_path / "made")
    for members in [
        SPEECH | {"model_config.yaml": f"x: !!python/object/apply:os.mkdir ['{made}']".encode()},
        {
            "model_config.yaml": b"x: 1",
            "model_weights/.metadata": pickled(Name("os.mkdir", (made,))),
        },
    ]:
        with pytest.raises(ModelFileError, match=r"os\.mkdir"):
            open_checkpoint(write_tar(tmp_path / "m.nemo", members))
    assert not (tmp_path / "made").exists()


def test_zarr_chunks_in_bfloat16_that_overhang_or_are_left_out(tmp_path):
    array = {"shape": [2, 3], "chunks": [1, 2], "dtype": "bfloat16", "order": "C", "fill_value": 0}
    chunks = {"0.0": [1, 2], "0.1": [3, 9], "1.1": [6, 9]}
    members = {
        f"model_weights/t/{at}": np.float32(values).view("u2")[1::2].tobytes()
        for at, values in chunks.items()
    }
    members["model_weights/t/.zarray"] = json.dumps(array).encode()
    checkpoint = open_checkpoint(write_nemo(tmp_path / "m", {"x": 1}, members))
    assert checkpoint.tensors["t"].numpy().tolist() == [[1, 2, 3], [0, 0, 6]]


def test_zarr_chunks_in_nested_folders_and_under_no_other_names(tmp_path):
    def opened(separator):
        array = {"shape": [1, 1], "chunks": [1, 1], "dtype": "|u1", "order": "C", "fill_value": 0}
        description = json.dumps(array | {"dimension_separator": separator}).encode()
        members = {"weights/t/.zarray": description, f"weights/t/0{separator}0": b"\7"}
        return open_checkpoint(write_nemo(tmp_path / "m", {"x": 1}, members))

    assert opened("/").tensors["t"].numpy().tolist() == [[7]]
    with pytest.raises(ModelFileError, match="dimension_separator"):
        opened("_")
