"""Token ids against those of transformers, SentencePiece and llama.cpp."""

import io
import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
from support.real import gguf_file, hub_folder, shared
from support.vocabularies import awkward_texts

from pyengine.text import ChatTemplate, gguf_metadata, load_tokenizer
from pyengine.text.pre_tokenizers import PRE_TOKENIZERS

pytestmark = pytest.mark.oracle

TEXTS = awkward_texts()
MODELS = ["smollm2-135m", "gpt2", "olmo2-1b"]
SOURCES = {"hub": hub_folder, "gguf": lambda model: gguf_file(model, "F16")}


@cache
def reference(folder):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # SmolLM2 names the class GPT2Tokenizer, for which AutoTokenizer 5 discards the splitting of
    # digits that its tokenizer.json asks for. The plain class runs the file as it is.
    if "SmolLM2" in str(folder):
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


def check_against_llama_cpp(metadata, path, texts, expected=None):
    """Write the metadata with the gguf package; llama.cpp and we must then read it alike."""
    import gguf
    import llama_cpp

    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if isinstance(value, np.uint32):
            writer.add_uint32(key, int(value))
        else:
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    theirs = llama_cpp._internals.LlamaModel(path_model=str(path), params=settings, verbose=False)
    ours = load_tokenizer(path)
    for text in texts:
        ids = theirs.tokenize(text.encode(), add_bos=True, special=True)
        assert ours.encode(text) == ids, text
        assert expected is None or expected.encode(text) == ids, text


@pytest.mark.parametrize("container", SOURCES)
@pytest.mark.parametrize("model", MODELS)
def test_ids_equal_transformers(model, container):
    ours, theirs = load_tokenizer(SOURCES[container](model)), reference(hub_folder(model))
    for text in [*TEXTS, "a<|endoftext|> b<|im_end|>\n|||IP_ADDRESS|||", "a\x04b"]:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert (ours.bos, ours.eos) == (theirs.bos_token_id, theirs.eos_token_id)


@pytest.mark.parametrize("container", SOURCES)
@pytest.mark.parametrize("model", ["smollm2-135m", "olmo2-1b"])
def test_chats_equal_transformers(model, container):
    template = ChatTemplate(load_tokenizer(SOURCES[container](model)))
    theirs = reference(hub_folder(model))
    for start in range(0, len(TEXTS) - 4, 2):
        roles = ["system", "user", "assistant", "user"][start % 3 :]
        chat = [{"role": r, "content": t} for r, t in zip(roles, TEXTS[start:], strict=False)]
        options = {"add_generation_prompt": start % 5 > 0}
        prompt = template.render(chat, **options)
        assert prompt.text == theirs.apply_chat_template(chat, tokenize=False, **options)
        assert prompt.tokens == theirs.apply_chat_template(chat, **options)["input_ids"]


def test_vocab_and_merges_equal_transformers(tmp_path):
    for name in "vocab.json", "merges.txt", "config.json", "tokenizer_config.json":
        shutil.copy(hub_folder("gpt2") / name, tmp_path)
    for family in "GPT2Tokenizer", "Qwen2Tokenizer":
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": family}))
        (tmp_path / "config.json").unlink(missing_ok=True)
        ours, theirs = load_tokenizer(tmp_path), reference.__wrapped__(tmp_path)
        for text in [*TEXTS, "e\u0301<|endoftext|>"]:
            assert ours.encode(text) == theirs.encode(text), (family, text)


@pytest.mark.parametrize("model", MODELS)
def test_llama_cpp_reads_an_exported_tokenizer_alike(model, tmp_path):
    ours = load_tokenizer(hub_folder(model))
    metadata = gguf_metadata(ours, ours.size + 3)
    check_against_llama_cpp(metadata, tmp_path / "v.gguf", [*TEXTS, "a<|endoftext|>b"], ours)


CUT_TEXTS = [
    *TEXTS,
    *awkward_texts(150, more="1234567,1234,`,-a,ひらがな,ㄅ,。,！,\u200c,      ,\n/"),
]
# What is taken out of the texts, where llama.cpp only approximates a model's own pattern.
NOT_ASCII_CASES = "[éßΩμέγαпривет]"
APPROXIMATED = {
    **{name: NOT_ASCII_CASES for name, rule in PRE_TOKENIZERS.items() if "p{Lo}" in str(rule)},
    **dict.fromkeys(["youtu", "flint", "kimi-k2"], "[A-ZΩ\u0900-\u0e7f\u3000]"),  # knows no cases
    **dict.fromkeys(["tiny_aya", "cohere2moe"], "[A-ZΩ0-9½\u0900-\u0e7f]"),
    "afmoe": r"[\s,]",  # it does not always cut before a number
    **dict.fromkeys(["deepseek-coder", "deepseek-llm"], "\u3000"),  # within a range of ideographs
    "superbpe": "½",
    "whitespace": r"\s",
}


@cache
def boundary_metadata(byte_level):
    """A vocabulary trained with no pre-tokenizer, so that any wrong cut changes the ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    made = Tokenizer(models.BPE())
    texts, alphabet = CUT_TEXTS, pre_tokenizers.ByteLevel.alphabet()
    if byte_level:
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        texts, alphabet = (
            [text.replace(" ", "▁") for text in texts],
            list(" " + "".join(texts).lower()),
        )
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    made.train_from_iterator(texts, trainer)
    model = json.loads(made.to_str())["model"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [*model["vocab"], "<s>"],
        "tokenizer.ggml.token_type": [1] * len(model["vocab"]) + [3],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": np.uint32(len(model["vocab"])),
    }


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_cuts_as_llama_cpp_does(name, tmp_path):
    texts = [re.sub(APPROXIMATED.get(name, ""), "", text) for text in CUT_TEXTS]
    metadata = boundary_metadata(PRE_TOKENIZERS[name].splitting.byte_level)
    check_against_llama_cpp(metadata | {"tokenizer.ggml.pre": name}, tmp_path / "v.gguf", texts)


@pytest.mark.parametrize("name", ["tiny_aya", "afmoe"])
def test_numbers_are_cut_into_thousands(name):
    assert PRE_TOKENIZERS[name].splitting.words("a 1234567") == ["a", "Ġ", "1", "234", "567"]


def test_a_space_before_the_first_word_is_added_as_llama_cpp_does(tmp_path):
    keys = {"tokenizer.ggml.pre": "domyn-small", "tokenizer.ggml.metaspace.prepend_scheme": "first"}
    texts = [*CUT_TEXTS, "the<s>the"]
    check_against_llama_cpp(boundary_metadata(False) | keys, tmp_path / "v.gguf", texts)


def train_sentencepiece(folder, **settings):
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:100]),
        model_writer=model,
        vocab_size=500,
        hard_vocab_limit=False,
        character_coverage=0.98,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
GEMMA = LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "▁▁▁", "\n\n", "<b>"]}


@pytest.mark.parametrize(
    "settings", [LLAMA, GEMMA, {"model_type": "bpe"}, {"model_type": "unigram"}]
)
def test_tokenizer_model_equals_sentencepiece(settings, tmp_path):
    theirs = train_sentencepiece(tmp_path, **settings)
    ours = load_tokenizer(tmp_path)
    for text in TEXTS:
        assert ours.encode(text, add_special=False) == theirs.encode(text), text
    if settings in (LLAMA, GEMMA):
        check_against_llama_cpp(gguf_metadata(ours, ours.size), tmp_path / "v.gguf", TEXTS, ours)


@pytest.mark.parametrize(
    ("family", "settings", "legacy"),
    [("Llama", LLAMA, False), ("Llama", LLAMA, True), ("Gemma", GEMMA, False)],
)
def test_sentencepiece_folders_equal_transformers(family, settings, legacy, tmp_path):
    train_sentencepiece(tmp_path, **settings)
    config = {"tokenizer_class": f"{family}Tokenizer", "legacy": legacy, "add_bos_token": True}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = reference(tmp_path)
    theirs.save_pretrained(tmp_path / "json")
    # From a bare tokenizer.model, transformers cuts Gemma's runs of spaces unlike SentencePiece.
    for folder in [tmp_path / "json"] + [tmp_path] * (family != "Gemma"):
        ours = load_tokenizer(folder)
        for text in [*TEXTS, "a</s>the</s> the"]:
            assert ours.encode(text) == theirs.encode(text), (folder, text)


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4"])
def test_llama_cpp_reads_a_gemma_tokenizer_json_alike(architecture, tmp_path):
    """Llama's real pieces, given to transformers' Gemma tokenizer."""
    from transformers import GemmaTokenizer

    pieces = load_tokenizer(shared("tokenizer-vectors/ggml-vocab-llama-spm.gguf"))
    merges = gguf_metadata(pieces, pieces.size, "gemma4")["tokenizer.ggml.merges"]
    ids = {text: token for token, text in enumerate(pieces.vocabulary.tokens)}
    theirs = GemmaTokenizer(ids, [tuple(pair.split(" ")) for pair in merges], add_bos_token=True)
    theirs.save_pretrained(tmp_path)
    ours = load_tokenizer(tmp_path)
    metadata = gguf_metadata(ours, ours.size, architecture)
    check_against_llama_cpp(metadata, tmp_path / "v.gguf", TEXTS, theirs)
