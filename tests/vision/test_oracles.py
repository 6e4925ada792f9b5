"""Prompts with pictures, against transformers and llama.cpp."""

import ctypes
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support import real
from support.pictures import SEEING, asking, drawing, tiny_seeing_model
from support.variants import assert_close

import pyengine

pytestmark = pytest.mark.oracle


def transformers_processor(name, folder):
    """Pillow's, which are the processors' own definition and need no torchvision."""
    import transformers as hub

    tokenizer = hub.AutoTokenizer.from_pretrained(folder)
    if name == "smolvlm":
        images = hub.Idefics3ImageProcessorPil.from_pretrained(folder)
        length = 64 if images.max_image_size["longest_edge"] == 512 else 16
        return hub.Idefics3Processor(images, tokenizer, length, tokenizer.chat_template)
    if name == "gemma3":
        roles = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
        special = {f"{role}_token": spelling for role, spelling in roles.items()}
        tokenizer = hub.AutoTokenizer.from_pretrained(folder, extra_special_tokens=special)
        images = hub.Gemma3ImageProcessorPil.from_pretrained(folder)
        return hub.Gemma3Processor(images, tokenizer, tokenizer.chat_template, 144)
    return QwenProcessor(hub.Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer)


class QwenProcessor:
    """transformers' own insists on a video processor, which needs torchvision."""

    def __init__(self, image_processor, tokenizer):
        self.image_processor = image_processor
        self.tokenizer = tokenizer

    def __call__(self, text, images, return_tensors):
        inputs = self.image_processor(images, return_tensors=return_tensors)
        pad = "<|image_pad|>"
        first, *rest = text.split(pad)
        counts = (inputs["image_grid_thw"].prod(dim=1) // 4).tolist()
        text = first + "".join(pad * n + after for n, after in zip(counts, rest, strict=True))
        ids = self.tokenizer(text, return_tensors=return_tensors)["input_ids"]
        is_picture = ids == self.tokenizer.convert_tokens_to_ids(pad)
        return {**inputs, "input_ids": ids, "mm_token_type_ids": is_picture.int()}


def transformers_inputs(processor, messages, **options):
    tokenizer = processor.tokenizer
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images = [part["image"] for part in messages[0]["content"] if part["type"] == "image"]
    return processor(text=text, images=images, return_tensors="pt", **options)


def transformers_model(folder):
    from transformers import AutoModelForImageTextToText

    model, faults = AutoModelForImageTextToText.from_pretrained(
        folder, dtype="float32", output_loading_info=True
    )
    assert not faults["missing_keys"]
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", SEEING)
def test_random_weights_in_transformers(name, tmp_path):
    folder = tiny_seeing_model(name, tmp_path / "hub")
    messages = asking("Is", drawing(), "like", drawing(130, 301, 1), drawing(9, 7), "at all?")
    inputs = transformers_inputs(transformers_processor(name, folder), messages)
    expected = transformers_model(folder)(**inputs).logits[0].numpy()
    for source in (folder, pyengine.convert(folder, tmp_path / "model.gguf")):
        with pyengine.load(source, threads=1) as model:
            ids = model.render(messages)
            assert ids == inputs["input_ids"][0].tolist()
            assert_close(model.logits(ids), expected)


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_published_dimensions(name, tmp_path):
    """Heads of 72, and rows of 4304 and 588 values, fill no whole blocks. One layer shows that."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    folder = tiny_seeing_model(name, tmp_path / "hub")
    config = AutoConfig.from_pretrained(folder)
    tower = config.vision_config
    tower.update({"hidden_size": 1152, "intermediate_size": 4304})
    tower.update({"num_hidden_layers": 1, "num_attention_heads": 16})
    if name == "gemma3":
        tower.update({"patch_size": 14, "image_size": 336})
        size = {"size": {"height": 336, "width": 336}}
        (folder / "preprocessor_config.json").write_text(json.dumps(size))
    torch.manual_seed(0)
    theirs = AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    for parameter in theirs.parameters():  # some start as zeros
        parameter += 0.02 * torch.randn_like(parameter)
    theirs.to(torch.bfloat16).save_pretrained(folder)
    messages = asking(drawing(), "What is it?")
    inputs = transformers_inputs(transformers_processor(name, folder), messages)
    expected = transformers_model(folder)(**inputs).logits[0].numpy()
    with pyengine.load(folder, threads=1) as model:
        assert_close(model.logits(model.render(messages)), expected)
        small = model.save(tmp_path / "small.gguf", quantize="Q8_0")
    with pyengine.load(folder, projector=small.with_name("mmproj-small.gguf"), threads=1) as model:
        assert_close(model.logits(model.render(messages)), expected, 0.05)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3vl"])
def test_pictures_of_any_shape_get_the_processors_tokens(name, tmp_path):
    folder = tiny_seeing_model(name, tmp_path)
    processor = transformers_processor(name, folder)
    sizes = [(1, 1), (2, 150), (150, 2), (96, 32), (97, 33), (96, 65), (64, 96), (12, 20)]
    sizes += np.random.default_rng(0).integers(4, 400, (40, 2)).tolist()
    with pyengine.load(folder, threads=1) as model:
        for size in sizes:
            messages = asking(drawing(*size))
            expected = transformers_inputs(processor, messages)["input_ids"][0].tolist()
            assert model.render(messages) == expected, size


@contextmanager
def in_llama_cpp(path, text, images):
    """Its model, its tower and the prompt's chunks. `text` has its marker for each picture."""
    import llama_cpp
    from llama_cpp import mtmd_cpp as mtmd

    llama = llama_cpp.Llama(str(path), n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False)
    options = mtmd.mtmd_context_params_default()
    options.n_threads = 1
    options.warmup = False
    projector = bytes(path.with_name(f"mmproj-{path.name}"))
    context = mtmd.mtmd_init_from_file(projector, llama.model, options)
    assert context
    bitmaps = (mtmd.mtmd_bitmap_p_ctypes * len(images))()
    for index, image in enumerate(images):
        pixels = (ctypes.c_uint8 * (3 * image.width * image.height))(*image.tobytes())
        bitmaps[index] = mtmd.mtmd_bitmap_init(image.width, image.height, pixels)
    prompt = mtmd.mtmd_input_text(text.encode(), len(text.encode()), False, True)
    chunks = mtmd.mtmd_input_chunks_init()
    assert mtmd.mtmd_tokenize(context, chunks, ctypes.byref(prompt), bitmaps, len(images)) == 0
    yield llama, context, chunks
    mtmd.mtmd_free(context)


def llama_cpp_logits(path, text, images):
    """Those after the last token."""
    import llama_cpp
    from llama_cpp import mtmd_cpp as mtmd

    with in_llama_cpp(path, text, images) as (llama, context, chunks):
        end = ctypes.byref(llama_cpp.llama_pos(0))
        assert mtmd.mtmd_helper_eval_chunks(context, llama.ctx, chunks, 0, 0, 512, True, end) == 0
        last = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
        return np.ctypeslib.as_array(last, (llama.n_vocab(),)).copy()


def test_smolvlms_rows_in_llama_cpp(tmp_path):
    """It puts other tokens around the tiles than the processor does, so logits would differ."""
    from llama_cpp import mtmd_cpp as mtmd

    path = pyengine.convert(tiny_seeing_model("smolvlm", tmp_path / "hub"), tmp_path / "a.gguf")
    image = drawing(96, 64)
    with pyengine.load(path, threads=1) as model:
        found = model.render(asking(image)).insets[0].rows.make()
    with in_llama_cpp(path, "<__media__>", [image]) as (_, context, chunks):
        assert mtmd.mtmd_encode_chunk(context, mtmd.mtmd_input_chunks_get(chunks, 1)) == 0
        assert_close(found, np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), found.shape))


@pytest.mark.parametrize("name", SEEING[1:])
def test_random_weights_in_llama_cpp(name, tmp_path):
    """The pictures need no resizing. llama.cpp leaves out the newlines around Gemma's."""
    # It does not turn the pairs that are left when the shorter sections end, so none are left.
    overrides = {"rope.dimension_sections": [6, 5, 5, 0]} if name == "qwen3vl" else {}
    folder = tiny_seeing_model(name, tmp_path / "hub")
    path = pyengine.convert(folder, tmp_path / "model.gguf", overrides=overrides)
    image = drawing(96, 96 if name == "gemma3" else 56)
    marker = "\n\n<__media__>\n\n" if name == "gemma3" else "<__media__>"
    text = f"<|im_start|>user\nIs{marker}red?<|im_end|>\n<|im_start|>assistant\n"
    with pyengine.load(path, threads=1) as model:
        found = model.logits(model.render(asking("Is", image, "red?")))[-1]
    assert_close(found, llama_cpp_logits(path, text, [image]))


def kl_divergences(expected, found):
    def log_softmax(logits):
        logits = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))

    expected = log_softmax(expected)
    return (np.exp(expected) * (expected - log_softmax(found))).sum(axis=-1)


@pytest.fixture(scope="module")
def smolvlm():
    folder = real.hub_folder("smolvlm-256m")
    return folder, transformers_processor("smolvlm", folder), transformers_model(folder)


@pytest.mark.parametrize(
    ("sizes", "detail", "quantize"),
    [
        ([(640, 480)], "low", None),
        ([(512, 512), (90, 200)], "low", "F16"),
        ([(900, 200)], None, None),
        ([(200, 900), (2000, 30)], None, None),
    ],
)
def test_smolvlm_in_float(smolvlm, sizes, detail, quantize):
    folder, processor, theirs = smolvlm
    images = [drawing(*size, seed) for seed, size in enumerate(sizes)]
    messages = asking(*images, "What does the sign say?", detail=detail)
    inputs = transformers_inputs(processor, messages, do_image_splitting=detail != "low")
    with pyengine.load(folder, quantize=quantize) as model:
        ids = model.render(messages)
        assert ids == inputs["input_ids"][0].tolist()
        divergences = kl_divergences(theirs(**inputs).logits[0].numpy(), model.logits(ids))
    assert divergences.mean() < 1e-4
    # Nothing is ever sampled inside a picture, where rounding moves a few positions further.
    assert divergences[np.array(ids) != processor.image_token_id].max() < 1e-3


def test_smolvlms_rows_in_q8_0(smolvlm):
    folder, processor, theirs = smolvlm
    messages = asking(drawing(640, 480), detail="low")
    pixels = transformers_inputs(processor, messages, do_image_splitting=False)["pixel_values"]
    expected = theirs.model.get_image_features(pixels).pooler_output[0].numpy()
    with pyengine.load(folder, quantize="Q8_0") as model:
        [inset] = model.render(messages).insets
        found = inset.rows.make()
    lengths = np.linalg.norm(expected, axis=1) * np.linalg.norm(found, axis=1)
    assert ((expected * found).sum(axis=1) / lengths).min() > 0.99


def test_the_example_reads_its_receipt():
    example = Path(__file__).parents[2] / "examples" / "read_receipt.py"
    command = [sys.executable, example, real.hub_folder("smolvlm-256m")]
    printed = subprocess.check_output(command, text=True)
    assert printed == "Receipt(store='Harbor Bakery', date='2025-03-14', total=17.45)\n"
