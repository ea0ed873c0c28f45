"""/v1/embeddings and /v1/rerank, against the engine, which is itself compared with sentence-transformers."""

import base64
import json

import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings
from langsmith import tracing_context

from paddle_infer import Engine
from tests.support.encoder_models import LIMIT, WIDTH, save_embedder, save_reranker
from tests.support.server import CHAT, COMPLETIONS, MODEL, Brake, LocalServer, assert_error, reply_on, user, wait_for

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["A cat sleeps.", "", "Rain is due, is it?"]
LONG = "word " * LIMIT


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = save_embedder(tmp_path_factory.mktemp("embedder"), prompts={"query": "q: "})
    return Engine.from_pretrained(folder, "float32", "cpu")


@pytest.fixture(scope="module")
def ranking(tmp_path_factory):
    engine = Engine.from_pretrained(save_reranker(tmp_path_factory.mktemp("reranker")), "float32", "cpu")
    with LocalServer(engine, max_texts=4, max_body_bytes=1000) as server:
        yield server


def vectors_of(answer):
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data], np.float32)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # By default the client asks for base64.
def test_the_openai_client_gets_the_engines_vectors(client, engine, encoding):
    answer = client.embeddings.create(model=MODEL, input=TEXTS * 7, user="name", **encoding)
    np.testing.assert_array_equal(vectors_of(answer), engine.embed(TEXTS * 7))
    tokens = 7 * sum(len(text.replace(" ", "")) + 2 for text in TEXTS)
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == (MODEL, tokens, tokens)


def test_base64_is_little_endian_float32(client, engine):
    (each,) = client.embeddings.create(model=MODEL, input="a", encoding_format="base64").data
    np.testing.assert_array_equal(np.frombuffer(base64.b64decode(each.embedding), "<f4"), engine.embed("a")[0])


def test_token_ids_dimensions_and_prompts(client, engine):
    def embed(texts, **options):
        return vectors_of(client.embeddings.create(model=MODEL, input=texts, **options))

    ids = [0, 4, 2]
    np.testing.assert_array_equal(embed(ids), engine.embed("a"))
    np.testing.assert_array_equal(embed([ids, "b", ids], dimensions=5), engine.embed(list("aba"), dimensions=5))
    for prompt in ({"prompt": "q: "}, {"prompt_name": "query"}):
        np.testing.assert_array_equal(embed("a", extra_body=prompt), engine.embed("q: a"))


def test_langchain_embeds_text(server, engine):
    with tracing_context(enabled=False), openai.DefaultHttpxClient(trust_env=False, verify=False) as http:
        embeddings = OpenAIEmbeddings(
            base_url=f"http://127.0.0.1:{server.port}/v1",
            api_key="none",
            model=MODEL,
            check_embedding_ctx_length=False,
            model_kwargs={"extra_body": {"truncate": True}},
            http_client=http,
            max_retries=0,
        )
        texts = [LONG, *map(str, range(1000))]  # It sends 1,000 at a time.
        with pytest.warns(UserWarning, match="Truncated 1 of"):
            expected = engine.embed(texts, truncate=True)
        np.testing.assert_array_equal(embeddings.embed_documents(texts), expected)
        np.testing.assert_array_equal(embeddings.embed_query("7"), expected[8])


def test_cut_texts_are_counted(server):
    answer = json.loads(server.ask(EMBEDDINGS, {"input": [LONG, "a", LONG], "truncate": True})[1])
    assert (answer["truncated"], answer["usage"]["prompt_tokens"]) == (2, 2 * LIMIT + 3)


def test_requests_share_a_step_and_one_that_leaves_is_dropped(server, engine):
    with Brake(engine) as brake:
        first = server.start(EMBEDDINGS, {"input": "z"})
        brake.wait_for_step(1)
        leaving = server.start(EMBEDDINGS, {"input": ["y"] * 50})
        others = [server.start(EMBEDDINGS, {"input": text}) for text in "abc"]
        server.wait_for_submissions(5)
        leaving.close()
        wait_for(lambda: server.service.thread._departures)
        brake.allow()
        vectors = [json.loads(reply_on(each)[1])["data"][0]["embedding"] for each in (first, *others)]
    assert brake.batches == [1, 3]
    np.testing.assert_array_equal(vectors, engine.embed(list("zabc")))
    assert server.metric("requests_total", endpoint=EMBEDDINGS, status="200") >= 4


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, "input", "required"),
        ({"input": []}, "input", "one or more"),
        ({"input": ["a", None]}, "input", "must be a string"),
        ({"input": [[]]}, "input", "empty"),
        ({"input": [1, "a"]}, "input", "integers"),
        ({"input": [[0, 9906]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": ["a", LONG]}, "input", "input[1]: The text has 194 tokens, but the model takes 48"),
        ({"input": ["a"] * 2049}, "input", "--max-texts"),
        ({"input": "a", "dimensions": WIDTH + 1}, "dimensions", f"at most {WIDTH}"),
        ({"input": "a", "dimensions": 0}, "dimensions", "1"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        ({"input": "a", "prompt_name": "passage"}, "prompt_name", "query"),
        ({"input": "a", "truncate_prompt_tokens": 8}, "truncate_prompt_tokens", "set truncate"),
        ({"input": "a", "temperature": 0}, "temperature", "no field"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(server, engine, body, param, words):
    steps = engine.info.steps
    assert_error(server.ask(EMBEDDINGS, body), 400, words, param=param)
    assert engine.info.steps == steps


def test_another_job_is_refused_with_the_models_own(server, ranking):
    assert_error(server.ask(COMPLETIONS, {"prompt": "a"}), 400, "cannot generate", "only embed")
    assert_error(server.ask(CHAT, {"messages": user("a")}), 400, "cannot generate", "only embed")
    assert_error(server.ask(RERANK, {"query": "a", "documents": ["b"]}), 400, "cannot rerank", "only embed")
    assert_error(ranking.ask(EMBEDDINGS, {"input": "a"}), 400, "cannot embed", "only rerank")
    assert_error(server.ask(EMBEDDINGS, {"input": "a", "model": "other"}), 404, code="model_not_found")


def test_rerank_gives_the_best_first(ranking):
    scores = ranking.engine.rerank("Who?", TEXTS).tolist()
    best = [{"index": int(index), "relevance_score": scores[index]} for index in np.argsort(scores)[::-1]]
    assert json.loads(ranking.ask(RERANK, {"query": "Who?", "documents": TEXTS})[1])["results"] == best
    body = {"query": "Who?", "documents": [{"text": each} for each in TEXTS], "top_n": 2, "return_documents": True}
    expected = [each | {"document": {"text": TEXTS[each["index"]]}} for each in best[:2]]
    assert json.loads(ranking.ask(RERANK, body)[1])["results"] == expected


def test_rerank_keeps_its_limits(ranking):
    body = {"query": "a", "documents": ["b", LONG]}
    assert_error(ranking.ask(RERANK, body), 400, "documents[1]", "truncate", code="context_length_exceeded")
    assert json.loads(ranking.ask(RERANK, body | {"truncate": True})[1])["truncated"] == 1
    assert_error(ranking.ask(RERANK, body | {"documents": ["b"] * 5}), 400, "--max-texts")
    assert_error(ranking.ask(RERANK, body | {"query": " " * 600}), 413, "--max-body-bytes", param="query")
    for documents in ([], [1], [{"text": "a", "title": "b"}], "a"):
        assert_error(ranking.ask(RERANK, body | {"documents": documents}), 400, param="documents")
