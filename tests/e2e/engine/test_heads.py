"""Classifiers and embedding adapters give what transformers, PEFT and sentence-transformers do."""

import base64
import os
import signal
from functools import partial

import numpy as np
import pytest

from tests.oracle.architectures import replay
from tests.oracle.cases import BASE, ERROR_RATIO, F32_TOLERANCE, read_expected
from tests.oracle.heads import (
    FAMILY,
    HEAD_ADAPTERS,
    HEADS,
    IDS,
    MESSAGES,
    QUERY,
    TEXTS,
    head_inputs,
)
from tests.oracle.tensors import write_json, write_tensors
from tests.support.daemon import DEVICE, DTYPE, Daemon, concurrently, devices, wait_until
from tests.support.loractl import check_ledger, show

pytestmark = pytest.mark.xdist_group("heads")
SMALL_STEPS = ("--page-tokens", 16, "--max-num-batched-tokens", 32)
in_f32 = pytest.mark.skipif(DTYPE != "f32", reason="only the raw values have a 16-bit tolerance")


@pytest.fixture(scope="module")
def expected(tiny):
    return read_expected("heads", head_inputs(tiny))


@pytest.fixture(scope="module")
def daemon(tiny):
    adapters = HEAD_ADAPTERS | {"talker": tiny.adapter("talker", FAMILY)}
    with Daemon(tiny.model(FAMILY), *SMALL_STEPS, adapters=adapters) as running:
        yield running


def pooled(daemon, name, **fields):
    """The recorded inputs' raw values, and how many of the texts' tokens were cached."""
    bodies = [{"input": TEXTS}, {"input": IDS}]
    if HEADS[name].tokenizer == "framed":  # It saved no template, so it has the base's.
        bodies.append({"messages": MESSAGES})
    else:
        bodies.append({"input": [MESSAGES]})
    replies = [daemon.post("/pooling", body | fields | {"model": name}).ok() for body in bodies]
    rows = [row["data"] for reply in replies for row in reply["data"]]
    return np.array(rows), replies[0]["usage"]["prompt_tokens_details"]["cached_tokens"]


def check_raw(values, record, dtype=DTYPE):
    errors = values - np.array(record["raw"])
    if dtype == "f32":
        assert np.abs(errors).max() <= F32_TOLERANCE
    else:
        assert np.sqrt(np.mean(errors**2)) <= ERROR_RATIO * record["errors"][dtype]


def close_to(values):
    return pytest.approx(np.array(values), abs=F32_TOLERANCE)


@pytest.mark.parametrize("name", HEADS)
def test_values_match_in_chunks_and_again_after_a_prefix_hit(daemon, expected, name):
    cold, cached = pooled(daemon, name, cache_salt="twice")
    check_raw(cold, expected[name])
    assert cached == 0
    warm, cached = pooled(daemon, name, cache_salt="twice")
    check_raw(warm, expected[name])
    # The mean needs every token's vector, and the cache holds none.
    assert cached == 0 if name == "mean" else cached > 32


def test_one_step_serves_chat_classifiers_and_embeddings(tiny, serve, expected):
    adapters = HEAD_ADAPTERS | {"talker": tiny.adapter("talker", FAMILY)}
    daemon = serve(tiny.model(FAMILY), "--max-num-batched-tokens", 512, adapters=adapters)
    talk = {"model": "talker", "prompt": IDS, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    alone = daemon.post("/v1/completions", talk).ok()["choices"][0]["logprobs"]
    for name in HEADS:
        check_raw(pooled(daemon, name)[0], expected[name])

    with daemon.workers_paused(until_requests=len(HEADS) + 2):
        first = daemon.send("POST", "/v1/completions", talk)  # It takes the step that is held up.
        wait_until(lambda: daemon.status()["requests"]["running"], "the first step")
        calls = {n: daemon.send("POST", "/pooling", {"model": n, "input": IDS}) for n in HEADS}
        second = daemon.send("POST", "/v1/completions", talk)
    for name, call in calls.items():
        with call:
            (row,) = call.reply().ok()["data"]
        slack = F32_TOLERANCE if DTYPE == "f32" else 8 * expected[name]["errors"][DTYPE]
        assert row["data"] == pytest.approx(expected[name]["raw"][len(TEXTS)], abs=slack)
    for call in first, second:
        with call:
            together = call.reply().ok()["choices"][0]["logprobs"]
        assert DTYPE != "f32" or together["token_logprobs"] == close_to(alone["token_logprobs"])
    assert daemon.status()["totals"]["max_step_adapters"] == len(HEADS) + 1
    check_ledger(daemon)


@pytest.mark.skipif(DEVICE != "cpu", reason="it needs two devices")
def test_values_match_on_two_shards_in_bf16(tiny, serve, expected):
    names = ("unnamed", "reward", "mean")
    flags = ("--num-shard", 2, "--device", devices(2), "--dtype", "bf16", *SMALL_STEPS)
    daemon = serve(tiny.model(FAMILY), *flags, adapters={n: HEAD_ADAPTERS[n] for n in names})
    for name, (values, _) in zip(names, concurrently(partial(pooled, daemon), names), strict=True):
        check_raw(values, expected[name], "bf16")


def test_a_mean_goes_on_when_its_worker_dies(tiny, serve, expected):
    """Steps of 32 rows end within the texts, so one of them is partly pooled by then."""
    daemon = serve(tiny.model(FAMILY), *SMALL_STEPS, adapters={"mean": HEAD_ADAPTERS["mean"]})
    (device,) = daemon.status()["devices"]
    with daemon.send("POST", "/pooling", {"model": "mean", "input": [TEXTS[-1]] * 12}) as call:
        while daemon.status()["totals"]["steps"] == 0:
            pass
        os.kill(device["pid"], signal.SIGKILL)
        rows = call.reply().ok()["data"]
    check_raw(
        np.array([row["data"] for row in rows]),
        expected["mean"] | {"raw": expected["mean"]["raw"][len(TEXTS) - 1]},
    )


@in_f32
@pytest.mark.parametrize("name", ["tickets", "unnamed", "topics", "reward"])
def test_classify_gives_the_pipelines_probabilities_and_labels(daemon, expected, name):
    record = expected[name]
    reply = daemon.post("/classify", {"model": name, "input": TEXTS})
    assert reply.headers["X-Lorad-Adapter"] == f"{name}@1"
    body = reply.ok()
    assert np.array([row.pop("probs") for row in body["data"]]) == close_to(record["final"])
    assert body["data"] == [
        {"index": index, "label": label, "num_classes": HEADS[name].outputs}
        for index, label in enumerate(record["labels"])
    ]
    assert body["usage"]["total_tokens"] == sum(record["tokens"][: len(TEXTS)])
    assert (body["object"], body["model"]) == ("list", name)

    raw = daemon.post("/classify", {"model": name, "input": TEXTS[1], "use_activation": False})
    assert raw.ok()["data"][0]["probs"] == close_to(record["raw"][1])


@in_f32
@pytest.mark.parametrize("name", ["last", "mean", "chatty"])
def test_embeddings_are_normalised_cut_and_encoded(daemon, expected, name):
    def embed(**fields):
        body = daemon.post("/v1/embeddings", {"model": name, "input": TEXTS} | fields).ok()
        assert [(row["index"], row["object"]) for row in body["data"]] == [
            (index, "embedding") for index in range(len(TEXTS))
        ]
        return [row["embedding"] for row in body["data"]]

    final = np.array(expected[name]["final"])
    assert np.array(embed()) == close_to(final)
    short = final[:, :7] / np.linalg.norm(final[:, :7], axis=1, keepdims=True)
    assert np.array(embed(dimensions=7)) == close_to(short)
    for dtype in "float32", "float16":
        texts = embed(encoding_format="base64", embed_dtype=dtype)
        assert np.array([np.frombuffer(base64.b64decode(t), dtype) for t in texts]) == close_to(
            final
        )


@in_f32
@pytest.mark.parametrize("name", ["reranker", "last", "mean", "chatty"])
def test_pairs_are_scored_and_ranked(daemon, expected, name):
    scores = expected[name]["pairs"]
    for body in (
        {"text_1": QUERY, "text_2": TEXTS},
        {"queries": [QUERY] * len(TEXTS), "documents": TEXTS},
    ):
        rows = daemon.post("/score", body | {"model": name}).ok()["data"]
        assert [row["score"] for row in rows] == close_to(scores)

    body = {"model": name, "query": QUERY, "documents": TEXTS, "top_n": 2}
    assert daemon.post("/v1/rerank", body).ok()["results"] == [
        {
            "index": index,
            "document": {"text": TEXTS[index]},
            "relevance_score": pytest.approx(scores[index], abs=F32_TOLERANCE),
        }
        for index in np.argsort(scores)[:-3:-1]
    ]


@in_f32
def test_truncation_keeps_the_start(daemon, expected):
    body = {"model": "tickets", "input": IDS + [9] * 5000}
    assert "truncate_prompt_tokens" in daemon.post("/pooling", body).json()["error"]["message"]
    (row,) = daemon.post("/pooling", body | {"truncate_prompt_tokens": len(IDS)}).ok()["data"]
    assert row["data"] == close_to(expected["tickets"]["raw"][len(TEXTS)])


def test_requests_are_counted_and_logged_like_any_other(daemon):
    before = show(daemon, "topics")
    daemon.post("/classify", {"model": "topics", "input": [IDS, IDS], "request_id": "r-7"}).ok()
    after = show(daemon, "topics")
    keys = ("requests", "prompt_tokens", "output_tokens", "errors")
    assert [after[key] - before[key] for key in keys] == [1, 2 * len(IDS), 0, 0]
    assert 'id=r-7 route=/classify status=200 adapter="topics@1"' in daemon.log


PAIR = {"query": "a", "documents": ["b"]}

# fmt: off
REFUSALS = [
    ("/v1/completions", {"model": "tickets", "prompt": "a"}, "model", "use /classify"),
    ("/v1/chat/completions", {"model": "mean", "messages": MESSAGES}, "model", "/v1/embeddings"),
    ("/classify", {"model": "talker", "input": "a"}, "model", "use /v1/chat/completions"),
    ("/classify", {"model": "last", "input": "a"}, "model", "use /v1/embeddings"),
    ("/v1/embeddings", {"model": "tickets", "input": "a"}, "model", "use /classify"),
    ("/v1/embeddings", {"model": BASE, "input": "a"}, "model", "the base model generates"),
    ("/v1/rerank", {"model": "tickets"} | PAIR, "model", "has 3; use /classify"),
    ("/classify", {"model": "tickets:0.5+unnamed:0.5", "input": "a"}, "model", "is a classifier"),
    ("/classify", {"model": "tickets"}, "input", "input or messages"),
    ("/classify", {"model": "tickets", "input": []}, "input", "no tokens"),
    ("/classify", {"model": "tickets", "input": ["a", [1]]}, "input", "must be"),
    ("/classify", {"model": "tickets", "input": [320]}, "input", "token id"),
    ("/classify", {"model": "tickets", "input": ["a"] * 2049}, "input", "2048"),
    ("/classify", {"model": "tickets", "messages": "a"}, "messages", "array"),
    ("/classify", {"model": "tickets", "input": "a", "stream": True}, "stream", "not supported"),
    ("/pooling", {"model": "tickets", "input": "a", "task": "embed"}, "task", "classify"),
    ("/pooling", {"model": "tickets", "input": "a", "dimensions": 2}, "dimensions", "embeddings"),
    ("/pooling", {"model": "last", "input": "a", "dimensions": 73}, "dimensions", "at most 72"),
    ("/pooling", {"model": "last", "input": "a", "encoding_format": "bytes"}, "encoding_format",
        "base64"),
    ("/score", {"model": "last", "text_1": ["a", "b"], "text_2": "c"}, "text_1", "as many"),
    ("/score", {"model": "last"}, "queries", "documents"),
    ("/v1/rerank", {"model": "last", "query": "a", "documents": []}, "documents", "at least one"),
    ("/v1/rerank", {"model": "last", "instruction": "a"} | PAIR, "instruction", "not supported"),
]
# fmt: on


def test_a_wrong_route_or_field_is_a_400_that_says_what_to_do(daemon):
    for route, body, field, words in REFUSALS:
        reply = daemon.post(route, body)
        error = reply.json()["error"]
        assert (reply.status, error["param"]) == (400, field), error
        assert words in error["message"]


def test_class_scores_are_not_scaled_as_a_familys_logits_are(serve, tmp_path):
    """Granite divides its logits. A head of the identity's first rows must give the vector."""
    granite = replay(tmp_path, "granite")
    adapters = {}
    for task in "SEQ_CLS", "FEATURE_EXTRACTION":
        folder = adapters[task] = tmp_path / task
        folder.mkdir()
        config = {"peft_type": "LORA", "task_type": task, "r": 1, "layers_to_transform": 0}
        write_json(folder / "adapter_config.json", config | {"target_modules": ["o_proj"]})
        path = "base_model.model.model.layers.0.self_attn.o_proj"
        tensors = {f"{path}.lora_A.weight": np.eye(1, 64), f"{path}.lora_B.weight": np.eye(64, 1)}
        tensors |= {"base_model.model.score.weight": np.eye(3, 64)} if task == "SEQ_CLS" else {}
        write_tensors(folder / "adapter_model.safetensors", tensors, "F32")
    daemon = serve(granite.model, adapters=adapters)
    replies = [daemon.post("/pooling", {"model": task, "input": IDS}).ok() for task in adapters]
    scores, vector = (reply["data"][0]["data"] for reply in replies)
    assert scores == close_to(vector[:3])
    assert max(map(abs, scores)) > 100 * F32_TOLERANCE
