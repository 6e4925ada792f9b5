"""Encoders against sentence-transformers and llama.cpp, on random weights and on real ones."""

import os
import string
from pathlib import Path

import numpy as np
import pytest
from support.encoders import COMMON, PIECES, write_json, write_modules
from support.models import write_tokenizer

import pyengine

pytestmark = pytest.mark.oracle

LARGE = pytest.mark.skipif(not os.environ.get("PYENGINE_LARGE_MODELS"), reason="it takes 1.1 GB")
LONG = "the engine reads blocks in their stored layout, and loading is instant. "
TEXTS = ["x", "Reading the 2nd line, twice!", LONG]
QUERY = "what is read?"
WINDOWED = {"local_attention": 10, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
WINDOWED |= {"cls_token_id": 2, "sep_token_id": 3}
ROTARY = {"num_key_value_heads": 1, "head_dim": 32}
GEMMA = ROTARY | {"use_bidirectional_attention": True, "sliding_window": 10}
GEMMA |= {"query_pre_attn_scalar": 32, "sliding_window_pattern": 2}
# The model type, its config, and the pooling and dense layers of sentence-transformers.
EMBEDDERS = {
    "bert": ("bert", {}, ["mean_tokens"]),
    "bert-dense": ("bert", {}, ["cls_token", (40, "Tanh")]),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}, ["cls_token"]),
    "nomic-bert": ("nomic_bert", {}, ["mean_tokens"]),
    "modern-bert": ("modernbert", WINDOWED, ["mean_tokens"]),
    "gemma": ("gemma3_text", GEMMA, ["mean_tokens", (96, "Identity"), (64, "Identity")]),
    "qwen3": ("qwen3", ROTARY, ["lasttoken"]),
}
RERANKERS = {
    "bert": ("bert", {}),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}),
    "modern-bert": ("modernbert", WINDOWED),
    "modern-bert-mean": ("modernbert", WINDOWED | {"classifier_pooling": "mean"}),
}


def save_model(folder, auto_class, model_type, changes):
    import torch
    import transformers

    size = save_tokenizer(folder, model_type)
    config = transformers.AutoConfig.for_model(
        model_type, **COMMON | changes | {"vocab_size": size}
    )
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config)
    for name, parameter in model.named_parameters():  # as made, biases are 0 and gains are 1
        is_matrix = parameter.ndim > 1
        gain = not is_matrix and name.endswith("weight") and model_type != "gemma3_text"
        parameter.data.normal_(float(gain), parameter.shape[-1] ** -0.5 if is_matrix else 0.1)
    model.save_pretrained(folder)
    return model.eval()


def save_tokenizer(folder, model_type):
    """Of the kind that the family's published models have. Returns its size."""
    import transformers

    folder.mkdir(exist_ok=True)
    if model_type in ("bert", "nomic_bert"):
        tokenizer = transformers.BertTokenizer({piece: id_ for id_, piece in enumerate(PIECES)})
    elif model_type == "xlm-roberta":
        pieces = [*"▁,.!?", *string.ascii_letters, *string.digits, "▁the", "ing", "▁read", "<mask>"]
        scored = [(piece, -1 - id_ / 100) for id_, piece in enumerate(pieces)]
        specials = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>")]
        tokenizer = transformers.XLMRobertaTokenizer(specials + scored)
    else:
        tokenizer = byte_tokenizer(folder)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def byte_tokenizer(folder):
    import tokenizers
    import transformers

    write_tokenizer(folder)
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain.add_special_tokens(["[CLS]", "[SEP]"])
    plain.add_tokens(["yes", "no"])
    plain.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B [SEP]",
        special_tokens=[(each, plain.token_to_id(each)) for each in ("[CLS]", "[SEP]")],
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<|endoftext|>")


def least_cosine(ours, theirs):
    theirs = np.asarray(theirs)
    return ((ours * theirs).sum(axis=1) / np.linalg.norm(theirs, axis=1)).min()


def in_llama_cpp(path, token_lists=None, texts=None):
    """Pooled as the file says. Its high-level call would read a reranker's scores out of bounds."""
    import llama_cpp

    model = llama_cpp.Llama(str(path), embedding=True, n_ctx=512, n_threads=1, verbose=False)
    if texts:
        return [model.embed(text) for text in texts]
    results = []
    for tokens in token_lists:
        if memory := llama_cpp.llama_get_memory(model.ctx):
            llama_cpp.llama_memory_clear(memory, True)
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert not llama_cpp.llama_decode(
            model.ctx, llama_cpp.llama_batch_get_one(array, len(array))
        )
        results.append(llama_cpp.llama_get_embeddings_seq(model.ctx, 0)[0])
    return results


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder_matches_sentence_transformers_and_llama_cpp(name, tmp_path):
    from sentence_transformers import SentenceTransformer

    model_type, changes, modules = EMBEDDERS[name]
    folder = tmp_path / "model"
    save_model(folder, "AutoModel", model_type, changes)
    prompts = {"prompts": {"query": "find: ", "document": ""}}
    write_modules(folder, *modules, prompts=prompts, include_prompt=name != "nomic-bert")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 128})
    oracle = SentenceTransformer(str(folder))
    converted = pyengine.convert(folder, tmp_path / "model.gguf")
    for source in folder, converted:
        with pyengine.load(source, threads=1, context_length=128) as model:
            assert model.info.kind == "embedder"
            vectors = model.embed(TEXTS)
            assert least_cosine(vectors, oracle.encode(TEXTS)) > 0.99999
            queries = model.embed([*TEXTS, 9 * LONG], prompt_name="query", truncate=True)
            expected = oracle.encode([*TEXTS, 9 * LONG], prompt_name="query")
            assert least_cosine(queries, expected) > 0.99999
    if name != "bert-dense":  # llama.cpp has no place for a BERT's dense layers
        assert least_cosine(vectors, in_llama_cpp(converted, texts=TEXTS)) > 0.9999


@pytest.mark.parametrize("name", RERANKERS)
def test_a_reranker_matches_sentence_transformers_and_llama_cpp(name, tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    model_type, changes = RERANKERS[name]
    folder = tmp_path / "model"
    save_model(
        folder, "AutoModelForSequenceClassification", model_type, changes | {"num_labels": 1}
    )
    oracle = CrossEncoder(str(folder), max_length=128, activation_fn=torch.nn.Identity())
    converted = pyengine.convert(folder, tmp_path / "model.gguf")
    documents = [*TEXTS, 9 * LONG]
    for source in folder, converted:
        with pyengine.load(source, threads=1, context_length=128) as model:
            for query in QUERY, 3 * LONG:
                expected = oracle.predict([(query, each) for each in documents])
                scores = model.rerank(query, documents, truncate=True)
                assert scores == pytest.approx(expected, abs=2e-3)
            scores = model.rerank(QUERY, TEXTS)
    if name != "bert":  # llama.cpp gives both texts the same token type
        pairs = [oracle.tokenizer(QUERY, each).input_ids for each in TEXTS]
        assert scores == pytest.approx(in_llama_cpp(converted, pairs), abs=5e-3)


@pytest.mark.parametrize("tied", [True, False])
def test_qwen3_reranker_gives_yes_less_no(tied, tmp_path):
    import torch
    from transformers import AutoTokenizer

    from pyengine.text import judging

    folder = tmp_path / "Qwen3-Reranker-tiny"
    changes = ROTARY | {"max_position_embeddings": 512, "tie_word_embeddings": tied}
    oracle = save_model(folder, "AutoModelForCausalLM", "qwen3", changes)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [judging.TEMPLATE.format(query=QUERY, document=each) for each in TEXTS]
    ids = tokenizer(prompts, add_special_tokens=False).input_ids
    logits = np.array([oracle(torch.tensor([each])).logits[0, -1].tolist() for each in ids])
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    converted = pyengine.convert(folder, tmp_path / "model.gguf")
    for source in folder, converted:
        with pyengine.load(source, threads=1) as model:
            scores = model.rerank(QUERY, TEXTS)
            assert scores == pytest.approx(logits[:, yes] - logits[:, no], abs=5e-3)
    assert 1 / (1 + np.exp(-scores)) == pytest.approx(in_llama_cpp(converted, ids), abs=5e-3)


REAL_TEXTS = [
    "",
    "no",
    "Où est le café près de l'hôtel ? Ünïcödé naïve façade",
    "東京は日本の首都です。 한국어 텍스트",
    "Привет, мир!  Two  spaces\tand\na line 🙂 ﬁne ½",
    Path(__file__).parents[2].joinpath("docs/architecture.md").read_text(),
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "intfloat/e5-small-v2",
        pytest.param("FacebookAI/xlm-roberta-base", marks=LARGE),
    ],
)
def test_real_embedders(name, tmp_path):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(name).encode(REAL_TEXTS, batch_size=1)
    quantized = pyengine.convert(name, tmp_path / "model.gguf", quantize="Q8_0")
    for source, least in (name, 0.9999), (quantized, 0.999):
        with pyengine.load(source) as model:
            assert least_cosine(model.embed(REAL_TEXTS, truncate=True), expected) > least
    texts = [
        REAL_TEXTS[2],
        REAL_TEXTS[4],
    ]  # llama.cpp's WordPiece cuts Japanese and Korean otherwise
    with pyengine.load(quantized) as model:
        assert least_cosine(model.embed(texts), in_llama_cpp(quantized, texts=texts)) > 0.998


def test_a_real_reranker():
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "Where do the weights stay?"
    expected = CrossEncoder(name).predict([(query, each) for each in REAL_TEXTS], batch_size=1)
    with pyengine.load(name) as model:
        assert model.rerank(query, REAL_TEXTS, truncate=True) == pytest.approx(expected, abs=0.02)
