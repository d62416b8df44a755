"""LoRAX's routes, through the real lorax-client package and raw."""

import asyncio
import json
from collections import Counter

import lorax
import numpy as np
import pytest
from lorax import errors
from tokenizers import Tokenizer
from tokenizers.processors import ByteLevel

from tests.oracle.cases import F32_TOLERANCE
from tests.oracle.tensors import write_tensors
from tests.oracle.tiny import Lora, adapter_tensors, write_adapter
from tests.support.daemon import BASE, Daemon

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TEXT = "Once upon a time"
STEADY = {"max_new_tokens": 12, "ignore_eos_token": True}
PARTS = {"a": Lora(alpha=12, rslora=True), "b": Lora(), "c": Lora(targets=("q_proj", "up_proj"))}


@pytest.fixture(scope="module")
def daemon(tiny):
    adapters = {name: tiny.adapter(name, lora=lora) for name, lora in PARTS.items()}
    adapters["narrow"] = tiny.adapter("narrow", lora=Lora(rank=4))
    with Daemon(tiny.model(), "--listen", "127.0.0.1:0", adapters=adapters) as running:
        yield running


@pytest.fixture
def client(daemon, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return lorax.Client(f"http://127.0.0.1:{daemon.port}")


def generate(daemon, inputs=TEXT, **parameters):
    return daemon.post(
        "/generate", {"inputs": inputs, "parameters": {"details": True} | parameters}
    )


def tokens_of(reply, key="id"):
    return [token[key] for token in reply.ok()["details"]["tokens"]]


def test_the_client_gets_the_answer_of_the_openai_route(client, daemon):
    reply = client.generate(
        TEXT, adapter_id="a", decoder_input_details=True, return_k_alternatives=2, **STEADY
    )
    fields = {"model": "a", "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
    (same,) = daemon.complete(TEXT, echo=True, logprobs=0, **fields)["choices"]
    details = reply.details
    assert TEXT + reply.generated_text == same["text"]
    assert [token.id for token in details.prefill] == same["prompt_token_ids"]
    assert [token.id for token in details.tokens] == same["token_ids"]
    logprobs = [token.logprob for token in details.prefill + details.tokens]
    assert logprobs == pytest.approx(same["logprobs"]["token_logprobs"], abs=F32_TOLERANCE)
    assert all(token.alternative_tokens[0].id == token.id for token in details.tokens)
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 12, None)
    assert client.generate(TEXT, **STEADY).generated_text != reply.generated_text


def test_both_clients_stream_the_whole_reply(client):
    whole = client.generate(TEXT, adapter_id="b", **STEADY)
    frames = list(client.generate_stream(TEXT, adapter_id="b", return_full_text=True, **STEADY))
    assert [frame.token.text for frame in frames] == [token.text for token in whole.details.tokens]
    assert "".join(f.token.text for f in frames if not f.token.special) == whole.generated_text
    assert [frame.generated_text for frame in frames] == [None] * 11 + [TEXT + whole.generated_text]
    assert frames[-1].details.prompt_tokens == whole.details.prompt_tokens

    async def stream():
        frames = lorax.AsyncClient(client.base_url).generate_stream(TEXT, adapter_id="b", **STEADY)
        return [frame.token.id async for frame in frames]

    assert asyncio.run(stream()) == [token.id for token in whole.details.tokens]


def test_the_client_raises_the_right_errors(client):
    with pytest.raises(errors.GenerationError, match="no adapter is named 'nobody'"):
        client.generate(TEXT, adapter_id="nobody")
    with pytest.raises(errors.GenerationError):
        list(client.generate_stream(TEXT, adapter_id="nobody"))
    with pytest.raises(errors.ValidationError, match="max_new_tokens"):
        client.generate(TEXT, max_new_tokens=10**7)
    with pytest.raises(errors.ValidationError, match=r"or set truncate$"):
        client.generate(TEXT * 20000)
    with pytest.raises(errors.ValidationError, match="watermark"):
        client.generate(TEXT, watermark=True)


def test_best_of_takes_the_likeliest_and_each_seed_repeats_its_sample(client):
    best = client.generate(TEXT, do_sample=True, best_of=4, **STEADY).details
    samples = [best, *best.best_of_sequences]
    means = [np.mean([token.logprob for token in sample.tokens]) for sample in samples]
    assert len(set(means)) == 4
    assert means[0] == max(means)
    for sample in samples:
        again = client.generate(TEXT, do_sample=True, seed=sample.seed, **STEADY).details
        assert [token.id for token in again.tokens] == [token.id for token in sample.tokens]


def test_a_response_format_shapes_the_text(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    wanted = {"type": "json_object", "schema": schema | {"additionalProperties": False}}
    reply = client.generate(TEXT, response_format=wanted, max_new_tokens=200)
    assert json.loads(reply.generated_text) in ({"ok": True}, {"ok": False})
    assert reply.details.finish_reason == "eos_token"


def test_sampling_is_off_unless_a_parameter_implies_it(daemon):
    def samples(**parameters):
        return generate(daemon, max_new_tokens=1, **parameters).ok()["details"]["seed"] is not None

    assert not any([samples(), samples(temperature=1), samples(temperature=0), samples(top_p=1)])
    assert all([samples(temperature=0.5), samples(top_k=5), samples(typical_p=0.5)])
    widest = generate(daemon, max_new_tokens=1, do_sample=True, seed=2**64 - 1).ok()
    assert widest["details"]["seed"] == 2**64 - 1


@pytest.mark.parametrize("seed", [None, -1])
def test_a_request_without_a_seed_gets_a_new_one(daemon, seed):
    replies = [generate(daemon, max_new_tokens=1, do_sample=True, seed=seed) for _ in range(3)]
    assert len({reply.ok()["details"]["seed"] for reply in replies}) == 3


def test_a_stop_counts_only_at_a_tokens_end_and_is_kept(daemon):
    texts = tokens_of(generate(daemon, **STEADY), "text")
    index = next(i for i, text in enumerate(texts[:-1]) if i and len(text) > 1)
    upto = "".join(texts[: index + 1])
    stopped = generate(daemon, stop=[upto], **STEADY).ok()
    assert (stopped["generated_text"], stopped["details"]["finish_reason"]) == (
        upto,
        "stop_sequence",
    )
    assert tokens_of(generate(daemon, stop=[upto[:-1]], **STEADY), "text") == texts


@pytest.mark.parametrize("penalties", [(-2, 0), (0, -2), (2, -1.5)])
def test_penalties_count_the_prompt_and_show_in_the_log_probabilities(daemon, penalties):
    frequency, presence = penalties
    reply = generate(
        daemon,
        "a b a b a b c",
        frequency_penalty=frequency,
        presence_penalty=presence,
        decoder_input_details=True,
        return_k_alternatives=5,
        **STEADY,
    ).ok()["details"]
    so_far = [token["id"] for token in reply["prefill"]]
    for token in reply["tokens"]:
        seen = Counter(so_far)
        reported = {other["id"]: other["logprob"] for other in token["alternative_tokens"]}
        ids = [*(seen.keys() | reported.keys())]
        scored = daemon.complete([[*so_far, id] for id in ids], echo=True, logprobs=0, max_tokens=0)
        raw = np.array([choice["logprobs"]["token_logprobs"][-1] for choice in scored["choices"]])
        counts = np.array([seen[id] for id in ids])
        scores = raw - frequency * counts / len(so_far) - presence * (counts > 0)
        total = np.exp(scores).sum() + 1 - np.exp(raw).sum()  # all other tokens keep their weight
        expected = dict(zip(ids, scores - np.log(total), strict=True))
        assert reported == pytest.approx({id: expected[id] for id in reported}, abs=F32_TOLERANCE)
        assert token["logprob"] == pytest.approx(max(expected.values()), abs=F32_TOLERANCE)
        so_far.append(token["id"])


def test_routes_have_their_shapes_and_headers(daemon):
    body = {"inputs": TEXT, "parameters": {"adapter_id": "a", "truncate": 2} | STEADY}
    reply = daemon.post("/generate", body)
    assert list(reply.ok()) == ["generated_text"]
    assert daemon.post("/", body).ok() == daemon.post("/invocations", body).ok() == [reply.ok()]
    counts = [reply.headers[f"x-{kind}-tokens"] for kind in ("prompt", "generated", "total")]
    assert counts == ["2", "12", "14"]
    assert (reply.headers["x-model-id"], reply.headers["x-adapter-id"]) == (BASE, "a")
    assert int(reply.headers["x-total-time"]) >= int(reply.headers["x-inference-time"])
    with daemon.send("POST", "/generate_stream", body) as call:
        frames = [json.loads(frame) for frame in call.frames()]
    assert frames[-1]["generated_text"] == reply.ok()["generated_text"]
    assert frames[-1]["token"]["skipped"] is False
    assert daemon.get("/").status == daemon.get("/ping").status == 200
    info = daemon.get("/info").ok()
    assert (info["model_id"], info["max_total_tokens"]) == (BASE, daemon.status()["max_model_len"])


@pytest.mark.parametrize(
    ("parameters", "status", "message"),
    [
        ({"adapter_id": "nobody"}, 424, "no adapter is named"),
        ({"adapter_id": "a", "adapter_source": "pbase"}, 422, "adapter_source"),
        ({"top_k": 0}, 422, "top_k"),
        ({"best_of": 2}, 422, "needs sampling"),
        ({"merged_adapters": {"ids": ["a", "b"], "weights": [1]}}, 422, "as many weights"),
        ({"merged_adapters": {"ids": ["a", "narrow"], "weights": [1, 1]}}, 422, "equal ranks"),
        ({"merged_adapters": {"ids": ["a", "nobody"], "weights": [1, 1]}}, 424, "'nobody'"),
        ({"merged_adapters": {"ids": ["a"], "weights": [1]}, "adapter_id": "a"}, 422, "exclude"),
        ("text", 422, "parameters must be an object"),
    ],
)
def test_errors_are_flat_and_in_a_stream_they_are_a_frame(daemon, parameters, status, message):
    body = {"inputs": TEXT, "parameters": parameters}
    reply = daemon.post("/generate", body)
    assert reply.status == status
    assert reply.json()["error_type"] == {422: "validation", 424: "generation"}[status]
    assert message in reply.json()["error"]
    with daemon.stream("/", body) as call:
        assert list(call.events()) == [reply.json()]


def test_only_an_administrator_can_name_a_local_path(daemon, tiny):
    local = {"adapter_id": str(tiny.adapter("b")), "adapter_source": "local"} | STEADY
    assert generate(daemon.tcp(), **local).status == 403
    assert generate(daemon.tcp(), **local | {"adapter_source": "hub"}).status == 424
    assert tokens_of(generate(daemon, **local)) == tokens_of(
        generate(daemon, adapter_id="b", **STEADY)
    )


def test_tokenize_gives_the_offsets_of_the_tokenizers_package(daemon, tiny):
    text = "Once  upon é 你好 🙂\n time"
    tokenizer = Tokenizer.from_file(str(tiny.model() / "tokenizer.json"))
    tokenizer.post_processor = ByteLevel(trim_offsets=False)  # Spans keep their spaces here.
    expected = tokenizer.encode(text)
    found = daemon.post("/tokenize", {"inputs": text}).ok()
    assert [(t["id"], t["text"], (t["start"], t["stop"])) for t in found] == list(
        zip(expected.ids, expected.tokens, expected.offsets, strict=True)
    )


def merge_by_definition(weights, density=1.0, sign_method=None):
    """LoRAX's merge of PARTS in numpy: each factor apart, over the adapters that have it."""
    parts = [adapter_tensors("llama3", name, lora) for name, lora in PARTS.items()]
    merged = {}
    for name in parts[0]:
        tensors = np.stack([part[name] for part in parts if name in part])
        factors = np.float32([w for w, part in zip(weights, parts, strict=True) if name in part])
        for flat in tensors.reshape(len(tensors), -1):
            flat[np.argsort(-abs(flat), kind="stable")[int(density * flat.size) :]] = 0
        weighted = tensors * factors[:, None, None]
        if sign_method:
            votes = (tensors if sign_method == "total" else np.sign(tensors)).sum(0)
            agrees = np.sign(tensors) == np.where(votes >= 0, 1, -1)
            weighted = weighted * agrees / np.maximum(agrees.sum(0), 1)
        merged[name] = weighted.sum(0)
    return merged


@pytest.mark.parametrize(
    ("strategy", "density", "sign_method"),
    [
        ("linear", 1, None),
        ("ties", 0.375, "total"),
        ("ties", 0.75, "frequency"),
        ("dare_linear", 1, None),
        ("dare_ties", 1, "total"),
    ],
)
def test_a_merge_has_loraxs_arithmetic(client, daemon, tmp_path, strategy, density, sign_method):
    weights = [0.7, 0.5, -0.4]
    write_adapter(tmp_path, "llama3", "a", PARTS["a"])  # for its config: the scale is the first's
    tensors = merge_by_definition(weights, density, sign_method)
    write_tensors(tmp_path / "adapter_model.safetensors", tensors, "F32")
    expected = generate(daemon, adapter_id=str(tmp_path), adapter_source="local", **STEADY)

    merge = lorax.MergedAdapters(
        ids=list(PARTS),
        weights=weights,
        merge_strategy=strategy,
        density=density,
        majority_sign_method=sign_method,
    )
    tokens = client.generate(TEXT, merged_adapters=merge, **STEADY).details.tokens
    assert [token.id for token in tokens] == tokens_of(expected)
    logprobs = [token.logprob for token in tokens]
    assert logprobs == pytest.approx(tokens_of(expected, "logprob"), abs=F32_TOLERANCE)


def test_a_single_id_is_served_unmerged_and_dare_drops_elements(daemon):
    def scores(**parameters):
        return pytest.approx(
            tokens_of(generate(daemon, **parameters, **STEADY), "logprob"), abs=1e-4
        )

    def dare(density):
        merge = {"ids": ["b", "a"], "weights": [1, 0], "merge_strategy": "dare_linear"}
        return scores(merged_adapters=merge | {"density": density}).expected

    assert scores(merged_adapters={"ids": ["b"], "weights": [0.1]}).expected == scores(
        adapter_id="b"
    )
    assert dare(0) == scores()
    assert dare(1) == scores(adapter_id="b")
    assert dare(0.5) not in (scores(), scores(adapter_id="b"))


def test_merges_survive_gc_and_leave_no_files(tiny, serve):
    daemon = serve(tiny.model(), adapters=tiny.adapters("ab"))

    def merge(weight):
        merged = {"ids": ["a", "b"], "weights": [1, weight]}
        return tokens_of(generate(daemon, merged_adapters=merged, **STEADY))

    first = merge(0.5)
    assert daemon.post("/admin/gc").ok()["removed_files"] == 0
    for step in range(33):  # more than are kept
        merge(step / 100)
    assert merge(0.5) == first
    assert len(daemon.get("/v1/models").ok()["data"]) == 3
    daemon.stop()
    assert len(list((daemon.state / "packed").iterdir())) == 2


@pytest.mark.parametrize("field", ["adapter_id", "merged_adapters", "model"])
def test_an_adapter_named_outside_the_parameters_is_not_taken_for_the_base(daemon, field):
    reply = daemon.post("/generate", {"inputs": TEXT, field: "a"})
    assert reply.status == 422 and f"{field} is not read there" in reply.json()["error"]
