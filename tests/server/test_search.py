"""A chat model, an embedder and a reranker on one server. Expected values are the Python API's."""

from contextlib import closing

import numpy as np
import pytest
from support.encoders import write_encoder
from support.frontends import fetch, server_process, serving

import pyengine
from pyengine.server.shares import Source, share_out

QUERY = "the cat"
TEXTS = ["a dog ran", "the cat sat on the mat", "rain", "cats and dogs"]
LONG = "the cat sat " * 3000
RERANK = {"query": QUERY, "documents": TEXTS}


@pytest.fixture(scope="module")
def folders(folder, tmp_path_factory):
    return {
        "talk": folder,
        "find": write_encoder(tmp_path_factory.mktemp("find"), "bert"),
        "rank": write_encoder(tmp_path_factory.mktemp("rank"), "bert-reranker"),
    }


@pytest.fixture(scope="module")
def url(folders):
    sources = [Source(name, str(path), {"threads": 1}) for name, path in folders.items()]
    with closing(share_out(sources, None, pyengine.Model.verify)) as models, serving(models) as url:
        yield url


@pytest.fixture(scope="module")
def find(folders):
    with pyengine.load(folders["find"], threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def rank(folders):
    with pyengine.load(folders["rank"], threads=1) as model:
        yield model


def logits(url, path="/v1/rerank", **fields):
    status, answer = fetch(url, path, RERANK | {"raw_scores": True} | fields)
    assert status == 200, answer
    results = sorted(answer["results"], key=lambda result: result["index"])
    return [result["relevance_score"] for result in results]


def test_the_best_documents_come_first_with_scores_from_0_to_1(url, rank):
    expected = rank.rerank(QUERY, TEXTS)
    documents = [{"text": text} for text in TEXTS]
    body = {"query": QUERY, "documents": documents, "top_n": 3, "return_documents": True}
    _, answer = fetch(url, "/v1/rerank", body)
    assert answer["model"] == "rank" and answer["usage"]["total_tokens"] > 0
    assert answer["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(1 / (1 + np.exp(-expected[index]))),
            "document": documents[index],
        }
        for index in np.argsort(-expected)[:3]
    ]
    assert logits(url) == expected.tolist()
    assert logits(url, documents=[]) == []


def test_a_long_document_is_cut_only_on_request(url, rank):
    assert fetch(url, "/v1/rerank", RERANK | {"documents": [LONG]})[0] == 400
    expected = rank.rerank(QUERY, [LONG], truncate=True).tolist()
    assert logits(url, "/v2/rerank", documents=[LONG]) == expected
    for asking in (
        {"truncate": True},
        {"truncate_prompt_tokens": -1},
        {"max_tokens_per_doc": 4000},
    ):
        assert logits(url, documents=[LONG], **asking) == expected
    most = len(rank.tokenize("the cat", add_special=False))
    short = logits(url, documents=[LONG], max_tokens_per_doc=most)
    assert short == rank.rerank(QUERY, ["the cat"]).tolist()


def test_a_long_text_to_embed_is_cut_by_default_only_on_ollamas_api(url, find):
    expected = find.embed(LONG, truncate=True).tolist()
    assert fetch(url, "/api/embed", {"input": LONG})[1]["embeddings"] == [expected]
    assert fetch(url, "/api/embeddings", {"prompt": LONG})[1]["embedding"] == expected
    assert fetch(url, "/api/embed", {"input": LONG, "truncate": False})[0] == 400
    assert fetch(url, "/v1/embeddings", {"input": LONG})[0] == 400
    _, answer = fetch(url, "/v1/embeddings", {"input": LONG, "truncate": True})
    assert (answer["model"], answer["data"][0]["embedding"]) == ("find", expected)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/rerank", RERANK | {"model": "talk"}, "rerank"),
        ("/v1/embeddings", {"model": "rank", "input": "a"}, "rerank"),
        ("/api/generate", {"model": "find", "prompt": "a"}, "embed"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "none"}, "no prompt named"),
    ],
)
def test_a_model_says_what_it_is_for(url, path, body, cause):
    status, answer = fetch(url, path, body)
    assert status == 400 and cause in str(answer["error"])


def test_flags_that_are_meant_for_chats_leave_the_others_working(folders, tmp_path, rank):
    models = [flag for name, path in folders.items() for flag in ("-m", f"{name}={path}")]
    flags = ["--context-length", 9000, "--cache-dir", tmp_path, "--seed", 1]
    with server_process(tmp_path, *models, *flags) as (_, url):
        cards = fetch(url, "/v1/models")[1]["data"]
        assert [card["capabilities"][0] for card in cards] == [
            "completion",
            "embedding",
            "reranking",
        ]
        assert cards[0]["max_model_len"] == 9000
        assert logits(url) == rank.rerank(QUERY, TEXTS).tolist()


@pytest.mark.oracle
@pytest.mark.parametrize("version", ["Client", "ClientV2"])
def test_coheres_client(url, rank, version):
    import cohere

    client = getattr(cohere, version)(api_key="unused", base_url=url)
    ranking = client.rerank(model="rank", query=QUERY, documents=TEXTS, top_n=2)
    best = np.argsort(-rank.rerank(QUERY, TEXTS))[:2]
    assert [result.index for result in ranking.results] == best.tolist()
