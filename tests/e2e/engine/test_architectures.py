"""The families of tests/oracle/architectures.py answer as transformers and PEFT do."""

import json
from functools import cache, partial

import pytest

from tests.oracle.architectures import (
    ARCHITECTURES,
    GRANITE,
    WEATHER_QUESTION,
    WEATHER_TOOL,
    replay,
    write_granite_adapter,
)
from tests.oracle.cases import read_expected
from tests.support.answers import Comparison, cached_tokens, compare_briefly
from tests.support.daemon import BASE, DEVICE, TWO_SHARDS
from tests.support.formats import edited
from tests.support.loractl import Loractl
from tests.support.samples.ternary import STORED, quantized


def cases(names, sanitized=()):
    def marks(name):
        architecture = ARCHITECTURES[name]
        if not architecture.is_available:
            return pytest.mark.skip(reason=f"no {architecture.published}")
        return () if name in sanitized else pytest.mark.plain_build

    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks(n)) for n in names])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(partial(replay, tmp_path_factory.mktemp("architectures")))


@pytest.fixture
def compare(files, serve):
    def start(name, *flags, only=None, **options):
        found = files(name)
        adapters = {key: found.adapters[key] for key in only or found.adapters}
        expected = {key: found.expected[key] for key in (BASE, *adapters)}
        return compare_briefly(serve, expected, found.model, *flags, adapters=adapters, **options)

    return start


OWN = [name for name, architecture in ARCHITECTURES.items() if not architecture.published]
SHARDED = [name for name in OWN if len(ARCHITECTURES[name].adapters) > 1]
LIKE_LLAMA = ("qwen3-vl", "qwen2.5-vl", "phi4", "mistral3")  # test_answers.py rounds that
ROUNDED = [name for name in OWN if not (ARCHITECTURES[name].ternary or name in LIKE_LLAMA)]
if DEVICE != "cpu":
    SHARDED += ["qwen2.5-vl", "granite", "ministral3", "smollm3", "gemma4-unified"]
    ROUNDED = ["gemma3", "gemma4", "granite", "ministral3", "phi3", "qwen3.5"]


@cases(ARCHITECTURES, sanitized=("qwen3.5", "gemma3", "gemma4", "phi3", "gpt-oss-mxfp4"))
def test_answers_match_in_chunks_and_then_after_a_prefix_hit_with_drafts(compare, name):
    chunks = ("--max-num-batched-tokens", 48, "--max-num-seqs", 16, "--page-tokens", 8)
    comparison = compare(name, *chunks, "--speculative-ngram", 3)
    comparison.all_at_once("in a mixed batch", echo=True)
    replies = comparison.one_by_one("after a prefix hit")
    assert any(map(cached_tokens, replies))


@cases(SHARDED)
def test_answers_match_in_two_shards(compare, name):
    comparison = compare(name, *TWO_SHARDS)
    comparison.all_at_once("in two shards", echo=True)


@cases(ROUNDED)
def test_sixteen_bits_err_at_most_twice_as_much_as_peft(compare, name):
    """On a GPU the other tests are in bf16."""
    dtype = "bf16" if DEVICE == "cpu" else "f16"
    compare(name, only=["linear"], dtype=dtype).all_at_once(f"in {dtype}", echo=True)


@cases(["gpt-oss", "gemma4-moe"], sanitized=["gemma4-moe"])
def test_weights_that_nf4_stores_exactly_answer_alike_quantized_mixed_and_merged(compare, name):
    comparison = compare(name, "--quantize", "nf4", *TWO_SHARDS)
    experts = ARCHITECTURES[name].adapters[0]
    Loractl(comparison.daemon)("merge", "half", f"{experts}:0.5")
    comparison.expected[f"half:1.5+{experts}:0.25"] = comparison.expected[experts]
    comparison.all_at_once("quantized", echo=True)


@cases(["gpt-oss", "gemma4-moe", "gemma3-ternary", "phi4-ternary"])
def test_a_gptq_checkpoint_answers_alike(files, serve, tmp_path, name):
    """Any experts stay plain."""
    found = files(name)
    model = quantized(found.model, tmp_path / "model", *STORED["gptq"])
    options = {"adapters": found.adapters}
    comparison = compare_briefly(serve, found.expected, model, *TWO_SHARDS, **options)
    comparison.all_at_once("quantized", echo=True)


@pytest.mark.skipif(DEVICE == "cpu", reason="a CPU has one way for all quantized weights")
@pytest.mark.parametrize("kind", ["int8", "nf4"])
@cases(["gemma3-ternary", "phi4-ternary"])
def test_a_dense_model_answers_alike_quantized(compare, name, kind):
    compare(name, "--quantize", kind).all_at_once("quantized", echo=True)


@cases(["phi3"], sanitized=["phi3"])
def test_a_reply_that_passes_longropes_switch_goes_on_as_in_transformers(files, compare, name):
    """transformers computes all rows again there. So no earlier page may serve the rest."""
    comparison = compare(name, "--page-tokens", 8, "--speculative-ngram", 6, only=["linear"])
    case = files(name).expected["linear"]["crossing"]
    comparison.expected = {"linear": comparison.expected["linear"] | {"cases": [case]}}
    comparison.one_by_one("across the switch", echo=True)
    (again,) = comparison.one_by_one("across the switch, with both kinds of page cached")
    assert cached_tokens(again) == len(case["prompt"]) // 8 * 8


@cases(["phi3", "qwen3-vl"])
def test_merges_are_written_with_fused_layers_and_a_wrappers_names(compare, name):
    comparison = compare(name, only=["linear"])
    daemon = comparison.daemon
    Loractl(daemon)("merge", "half", "linear:0.5")
    Loractl(daemon)("merge", "whole", "half:2")
    comparison.expected = {"whole": comparison.expected["linear"]}
    comparison.all_at_once("merged")

    def scores(**parameters):
        parameters |= {"max_new_tokens": 1, "details": True, "decoder_input_details": True}
        reply = daemon.post("/generate", {"inputs": "Is this the query?", "parameters": parameters})
        return [token["logprob"] for token in reply.ok()["details"]["prefill"][1:]]

    blend = scores(merged_adapters={"ids": ["linear", "linear"], "weights": [0.5, 0.5]})
    bound = comparison.worst_allowed("whole", "prompt")
    assert blend == pytest.approx(scores(adapter_id="linear"), abs=bound)


def test_a_wrapped_base_takes_text_and_refuses_images_in_every_dialect(files, serve, tmp_path):
    model = edited(files("qwen3-vl").model, tmp_path / "model")
    (model / "chat_template.jinja").unlink(missing_ok=True)
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    template = "{% for m in messages %}the processor's {{ m.content }}{% endfor %}"
    (model / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    daemon = serve(model)
    prompt = daemon.chat("hi", max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert daemon.post("/detokenize", {"tokens": prompt}).ok()["prompt"] == "the processor's hi"
    assert (
        "outside the text model"
        in Loractl(daemon).run("add", "a", files("qwen3-vl").adapters["linear"]).stderr
    )

    def user(**part):
        return [{"role": "user", "content": [part]}]

    data = "data:image/png;base64,AA=="
    for path, body, word in [
        (
            "/v1/chat/completions",
            {"messages": user(type="image_url", image_url={"url": data})},
            "'image_url'",
        ),
        ("/v1/chat/completions", {"messages": user(image_url=data)}, "'image_url'"),
        ("/tokenize", {"messages": user(type="video_url", video_url={})}, "'video_url'"),
        ("/v1/responses", {"input": user(type="input_image", image_url=data)}, "'input_image'"),
        ("/v1/messages", {"max_tokens": 1, "messages": user(type="image", source={})}, "'image'"),
        ("/generate", {"inputs": f"![]({data})What is this?"}, "holds an image"),
    ]:
        reply = daemon.post(path, body if "inputs" in body else body | {"model": BASE})
        assert reply.status in (400, 422) and word in reply.text, (path, reply.text)


@pytest.mark.hub
def test_real_granite_matches_peft_and_calls_a_tool(serve, tmp_path):
    adapter = write_granite_adapter(tmp_path)
    expected = read_expected("architectures/real-granite", [adapter])
    flags = "--pool-size", "256M", "--max-model-len", 1024, "--threads", 2
    daemon = serve(GRANITE, *flags, adapters={"linear": adapter})
    Comparison(daemon, expected).all_at_once("in a mixed batch", echo=True)

    reply = daemon.chat(
        WEATHER_QUESTION, tools=[WEATHER_TOOL], max_tokens=60, return_token_ids=True
    )
    (choice,) = reply["choices"]
    assert reply["prompt_token_ids"] == expected[BASE]["call"]["asked"]
    assert choice["token_ids"] == expected[BASE]["call"]["answer"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "get_weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "Lisbon"}
