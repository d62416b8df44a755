"""Structured output from a random model, which follows no schema of its own accord."""

import datetime
import ipaddress
import json
import re
import shutil

import pydantic
import pytest

from tests.oracle.tokenizer import END
from tests.support.daemon import BASE, Daemon, concurrently
from tests.support.grammar_driver import is_valid
from tests.support.real_data import REAL_DATA
from tests.support.schemas import Schemas

COMPLETIONS = "/v1/completions"

# Without a nudge to close what it opens, it would mostly run into max_tokens.
CLOSERS = {ord('"'): 4, ord("]"): 2, ord("}"): 2, ord(","): 1.5, ord("\\"): 2}
RANDOM = {"temperature": 1.5, "max_tokens": 400, "logit_bias": CLOSERS}
PAIR = {"type": "array", "items": {"type": "string", "maxLength": 9}, "minItems": 2, "maxItems": 2}


@pytest.fixture(scope="module")
def daemon(tiny):
    with Daemon(tiny.model(), "--max-model-len", 512, adapters=tiny.adapters("a")) as running:
        yield running


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": True}}


def texts_of(reply):
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"stop"}
    return [choice["text"] for choice in reply["choices"]]


def test_outputs_under_generated_schemas_validate(daemon):
    def finishes(seed):
        schema, _ = Schemas(seed).root()
        fields = {"model": [BASE, "a"][seed % 2], "response_format": formatted(schema)}
        [choice] = daemon.chat("Hi", seed=seed, **fields, **RANDOM)["choices"]
        finished = choice["finish_reason"] == "stop"
        assert is_valid(schema, choice["message"]["content"]) or not finished, (schema, choice)
        return finished

    finished = sum(concurrently(finishes, range(220)))
    print(finished, "finished")
    assert finished >= 200


@pytest.mark.parametrize(
    "kind",
    [
        datetime.datetime,
        datetime.time,
        datetime.timedelta,
        ipaddress.IPv6Address,
        pydantic.UUID4,
        pydantic.AnyUrl,
    ],
)
def test_pydantic_reads_the_formats_back(daemon, kind):
    reader = pydantic.TypeAdapter(kind)
    reply = daemon.complete("Hi", n=6, seed=1, guided_json=reader.json_schema(), **RANDOM)
    for text in texts_of(reply):
        reader.validate_json(text)


def test_every_field_constrains(daemon):
    def samples(**fields):
        return texts_of(daemon.complete("Hi", n=8, seed=1, **RANDOM | fields))

    for fields in ({"guided_json": json.dumps(PAIR)}, {"structured_outputs": {"json": PAIR}}):
        assert all(is_valid(PAIR, text) for text in samples(**fields))
    for fields in ({"guided_choice": ["é", "no"]}, {"structured_outputs": {"choice": ["é", "no"]}}):
        assert set(samples(**fields, temperature=100)) == {"é", "no"}
    for fields in ({"guided_regex": "[a-c]{3}é"}, {"structured_outputs": {"regex": "[a-c]{3}é"}}):
        assert all(re.fullmatch("[a-c]{3}é", text) for text in samples(**fields))
    objects = samples(response_format={"type": "json_object"}, logit_bias=CLOSERS | {ord("}"): 5})
    assert all(isinstance(json.loads(text), dict) for text in objects)


def test_the_end_token_waits_for_the_structure(daemon):
    reply = daemon.complete("Hi", guided_regex="[0-9]{3,9}", logit_bias={END: 100})
    assert re.fullmatch("[0-9]{3}", texts_of(reply)[0])


def test_a_seeded_stream_equals_the_whole_reply(daemon):
    body = {"prompt": "Hi", "seed": 5, "response_format": formatted(PAIR), **RANDOM}
    with daemon.stream(COMPLETIONS, body) as call:
        streamed = "".join(event["choices"][0]["text"] for event in call.events())
    assert [streamed] == texts_of(daemon.post(COMPLETIONS, body).ok())


def test_a_sentencepiece_space_is_not_part_of_the_choice(tiny, tmp_path, serve):
    if not REAL_DATA.exists():
        pytest.skip("the real tokenizers are not here")
    config = json.loads((tiny.model() / "config.json").read_text()) | {"vocab_size": 32000}
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": 2}))
    shutil.copy(REAL_DATA / "tokenizers/llama2/tokenizer.json", tmp_path)
    daemon = serve(tmp_path, "--load-format", "dummy", "--chat-template", "{{ messages[0].role }}")
    spaced = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]["▁yes"]
    for wanted in ("yes", " yes"):
        fields = {"guided_choice": [wanted], "logit_bias": {spaced: 100}, "return_token_ids": True}
        [choice] = daemon.chat("Hi", **fields)["choices"]
        assert (choice["message"]["content"], choice["token_ids"]) == (wanted, [spaced, 2])


@pytest.mark.parametrize(
    ("fields", "blamed", "words"),
    [
        ({"response_format": formatted({"contains": {}})}, "response_format", "contains"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "structured_outputs", "grammar"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs", "at least one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "only one"),
        ({"guided_json": "{"}, "guided_json", "not valid JSON"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "guided_regex"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs", "streamed"),
    ],
)
def test_refusals_name_the_field_and_the_cause(daemon, fields, blamed, words):
    reply = daemon.post(COMPLETIONS, {"prompt": "Hi"} | fields)
    error = reply.json()["error"]
    assert (reply.status, error["param"]) == (400, blamed)
    assert words in error["message"]


def test_fields_that_leave_no_token_are_the_requests_fault(daemon):
    for fields, named in [
        ({"guided_regex": "ab"}, "token 2 under allowed_token_ids and guided_regex"),
        ({"bad_words": ["a"]}, "token 1 under allowed_token_ids and bad_words"),
        ({"stop_token_ids": [97], "min_tokens": 2}, "allowed_token_ids and min_tokens"),
    ]:
        reply = daemon.post(COMPLETIONS, {"prompt": "Hi", "allowed_token_ids": [97]} | fields)
        error = reply.json()["error"]
        assert (reply.status, error["param"]) == (400, "allowed_token_ids")
        assert named in error["message"]


def test_bad_words_are_never_completed(daemon):
    fields = {"allowed_token_ids": list(b"xyz"), "temperature": 100, "seed": 1, "max_tokens": 200}
    free = daemon.complete("Hi", **fields)["choices"][0]["text"]
    limited = daemon.complete("Hi", bad_words=["z", "xyx"], **fields)["choices"][0]["text"]
    assert "z" in free and "xyx" in free
    assert "z" not in limited and "xyx" not in limited and "xyy" in limited


def test_prompt_logprobs_are_those_of_an_echo(daemon):
    prompt = list(b"Hello")
    fields = {"echo": True, "logprobs": 3, "max_tokens": 1, "return_tokens_as_token_ids": True}
    echoed = daemon.complete(prompt, **fields)["choices"][0]["logprobs"]
    [choice] = daemon.complete(prompt, prompt_logprobs=3, max_tokens=1)["choices"]
    first, *entries = choice["prompt_logprobs"]
    assert first is None and choice["logprobs"] is None
    for entry, tops in zip(entries, echoed["top_logprobs"][1:-1], strict=True):
        assert {f"token_id:{token}": value["logprob"] for token, value in entry.items()} == tops
        assert max(entry.values(), key=lambda value: value["logprob"])["rank"] == 1
    reply = daemon.chat("Hi", prompt_logprobs=0, max_tokens=1)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
