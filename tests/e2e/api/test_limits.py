"""docs/limits.md: what is at a limit is served, and what is past it is refused with the figure."""

import json
import os
import select
import shutil
from string import ascii_letters

import pytest

from tests.oracle.tensors import write_json
from tests.oracle.tokenizer import BEGIN, TOKEN_COUNT
from tests.support.daemon import Daemon, wait_until
from tests.support.grammar_driver import CHOICE, ask
from tests.support.loractl import Loractl
from tests.support.mocks.hub import Fault, tree_entry
from tests.support.programs import processor_seconds
from tests.support.text_driver import real_path

COMPLETIONS, CHAT, LOAD = "/v1/completions", "/v1/chat/completions", "/v1/load_lora_adapter"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SHORT = {"prompt": "Hi", "max_tokens": 1}
HELLO = [{"role": "user", "content": "Hi"}]
CONTEXT, ROOMY_CONTEXT = 256, 16_400


@pytest.fixture(scope="module")
def daemon(tiny):
    with Daemon(tiny.model(), "--max-model-len", CONTEXT) as running:
        yield running


def assert_refused(reply, field, *words):
    error = reply.json().get("error", {})
    assert (reply.status, error.get("param")) == (400, field), reply.text[:500]
    for word in words:
        assert word in error["message"]


def add_adapter(daemon, tiny, folder, change):
    """A plain adapter and the base's tokenizer, after `change` has been called on their folder."""
    shutil.copytree(tiny.adapter("a"), folder)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(tiny.model() / name, folder)
    change(folder)
    return daemon.post(LOAD, {"lora_name": folder.name, "lora_path": str(folder)})


# ---- Fields

# The field, its value for a size, the largest size, and how the refusal says that.
FIELDS = [
    ("prompt", lambda size: [1] * size, CONTEXT - 1, f"is {CONTEXT} tokens"),
    ("n", lambda size: size, 128, "to 128"),
    ("stop", lambda size: ["x"] * size, 64, "64 strings"),
    ("stop", lambda size: "x" * size, 1024, "1024 bytes"),
    ("stop_token_ids", lambda size: [1] * size, 1024, "1024 items"),
    ("bad_words", lambda size: ["x"] * size, 1024, "1024 strings"),
    ("bad_words", lambda size: ["x" * size], 256, "256 bytes"),
    ("logprobs", lambda size: size, 20, "to 20"),
    ("guided_regex", lambda size: "x" * size, 8192, "8192 bytes"),
    ("guided_json", lambda size: {"title": "x" * (size - len('{"title":""}'))}, 2**20, "1.0 MiB"),
    ("guided_json", lambda size: {"properties": {"x" * size: {}}}, 1024, "1024 bytes"),
]


def test_a_field_is_served_at_its_limit_and_refused_past_it(daemon):
    for field, value, limit, words in FIELDS:
        daemon.post(COMPLETIONS, SHORT | {field: value(limit)}).ok()
        assert_refused(daemon.post(COMPLETIONS, SHORT | {field: value(limit + 1)}), field, words)


def test_choices_cannot_multiply_a_small_request_into_a_large_one(daemon):
    many = SHORT | {"prompt": ["Hi"] * 16, "n": 128}
    spellings = {f"{token:0{width}}": 1 for token in range(TOKEN_COUNT) for width in range(3, 10)}
    echoed = {"prompt": [[1] * 200] * 16, "echo": True, "logprobs": 20}
    for fields, field, words in [
        ({"prompt": ["Hi"] * 17}, "prompt", "2048 choices"),
        ({"stop": ["x" * 1024] * 3}, "stop", "4194304 in all"),
        ({"logit_bias": spellings}, "logit_bias", "4194304 in all"),
        (echoed, "logprobs", "2097152 tokens"),
    ]:
        assert_refused(daemon.post(COMPLETIONS, many | fields), field, words)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A very small model, but with the context and vocabulary to reach the totals."""
    folder = tmp_path_factory.mktemp("roomy")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 2049}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 2**15}
    write_json(folder / "config.json", {"model_type": "llama"} | sizes | counts)
    with Daemon(folder, "--load-format", "dummy", "--max-model-len", ROOMY_CONTEXT) as running:
        yield running


def test_the_choices_have_4194304_allowed_tokens_in_all(roomy):
    many = SHORT | {"prompt": [[1]] * 16, "n": 128, "temperature": 0}
    reply = roomy.post(COMPLETIONS, many | {"allowed_token_ids": list(range(2048))})
    assert len(reply.ok()["choices"]) == 2048
    reply = roomy.post(COMPLETIONS, many | {"allowed_token_ids": list(range(2049))})
    assert_refused(reply, "allowed_token_ids", "4194304 in all", "split the request")


def test_the_choices_have_16777216_prompt_tokens_in_all(roomy):
    """That many take minutes to serve, so a last prompt that is too long shows they were taken."""

    def post(extra):
        prompts = [[1] * 2**14] * 7 + [[1] * (2**14 + extra), [1] * ROOMY_CONTEXT]
        return roomy.post(COMPLETIONS, SHORT | {"prompt": prompts, "n": 128})

    assert_refused(post(0), "prompt", f"is {ROOMY_CONTEXT} tokens")
    assert_refused(post(1), "prompt", "16777216 tokens", "split the request")


def test_the_tokenizers_routes_bound_their_replies(daemon):
    text = "\1" * (2**18 + 1)
    assert daemon.post("/tokenize", {"prompt": text}).ok()["count"] == len(text)
    spelled = daemon.post("/tokenize", {"prompt": text, "return_token_strs": True})
    assert_refused(spelled, "prompt", "262144")
    assert_refused(daemon.post("/tokenize", {"inputs": text}), "inputs", "262144")
    tokens = [BEGIN] * (8 * 2**20 // len("<|begin|>") + 1)
    assert_refused(daemon.post("/detokenize", {"tokens": tokens}), "tokens", "8.0 MiB")


# ---- JSON


def body_with(fields, field, text):
    return f'{json.dumps(fields)[:-1]}, "{field}": {text}}}'.encode()


def test_json_nests_2048_deep_and_what_reads_it_survives_that(daemon):
    def arrays(depth):
        return "[" * depth + "]" * depth

    daemon.post(COMPLETIONS, body_with(SHORT, "unknown", arrays(2047))).ok()
    deeper = daemon.post(COMPLETIONS, body_with(SHORT, "unknown", arrays(2048)))
    assert_refused(deeper, None, "maximum parsing depth")
    schema = '{"items":' * 2040 + "{}" + "}" * 2040
    reply = daemon.post(COMPLETIONS, body_with(SHORT, "guided_json", schema))
    assert_refused(reply, "guided_json", "nested")
    messages = f'[{{"role": "user", "extra": {arrays(2040)}}}]'
    assert_refused(daemon.post(CHAT, body_with({"n": 1}, "messages", messages)), "messages", "500")


def objects(values):
    """Text that counts as just over this many values."""
    return "[" + "{}," * (values // 9) + "{}]"


def test_a_body_cannot_be_a_tree_many_times_its_size(daemon):
    reply = daemon.post(COMPLETIONS, body_with(SHORT, "unknown", objects(2**22)))
    assert_refused(reply, None, "4194304 JSON values")
    daemon.post(COMPLETIONS, SHORT | {"unknown": '"' + objects(2**22)}).ok()

    reply = daemon.post(COMPLETIONS, SHORT | {"guided_json": objects(2**22)})
    assert_refused(reply, "guided_json", "4194304 JSON values")
    calls = [{"function": {"arguments": objects(size)}} for size in (2000, 2**22 - 1000)]
    messages = [{"role": "assistant", "tool_calls": [call]} for call in calls]
    assert_refused(daemon.post(CHAT, {"messages": messages}), "messages", "4194304 JSON values")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", WEIGHTS])
def test_nor_can_an_adapters_file(daemon, tiny, tmp_path, name):
    text = body_with({"n": 1}, "unknown", objects(2**24))
    content = len(text).to_bytes(8, "little") + text if name == WEIGHTS else text
    reply = add_adapter(
        daemon, tiny, tmp_path / "tree", lambda at: (at / name).write_bytes(content)
    )
    assert_refused(reply, None, name, "16777216 JSON values")


# ---- Work


def test_a_stream_runs_while_a_long_word_is_tokenized(daemon):
    before = processor_seconds(daemon.process.pid)
    with daemon.send("POST", COMPLETIONS, {"prompt": "the" * 2**19}) as long:
        wait_until(lambda: processor_seconds(daemon.process.pid) > before + 0.05, "it to begin")
        with daemon.stream(COMPLETIONS, SHORT | {"max_tokens": 3, "ignore_eos": True}) as stream:
            assert list(stream.frames())[-1] == "[DONE]"
        assert select.select([long.connection.sock], [], [], 0)[0] == []
        assert_refused(long.reply(), "prompt", f"is {CONTEXT} tokens")


def test_an_adapters_own_pattern_and_template_get_bounded_work(daemon, tiny, tmp_path):
    def change(folder):
        file = json.loads((folder / "tokenizer.json").read_text())
        split = {"type": "Split", "pattern": {"Regex": "x(?=x*y)|."}, "behavior": "Isolated"}
        file["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, file["decoder"]]}
        write_json(folder / "tokenizer.json", file)
        (folder / "chat_template.jinja").write_text("{{ [1] * (count | default(1)) }}")

    assert add_adapter(daemon, tiny, tmp_path / "greedy", change).status == 200
    daemon.chat("Hi", model="greedy", max_tokens=1)
    quadratic = daemon.post("/tokenize", {"model": "greedy", "prompt": "x" * 4000})
    assert_refused(quadratic, "prompt", "too many steps")
    body = {"model": "greedy", "messages": HELLO, "chat_template_kwargs": {"count": 10**12}}
    assert_refused(daemon.post(CHAT, body), "messages", "256.0 MiB")


@pytest.mark.parametrize("stream", [False, True])
def test_a_pattern_that_is_too_ambiguous_is_refused_as_such(daemon, stream):
    """It matches the empty text, so to end the output at once would have looked like an answer."""
    pattern = f"(({'|'.join(f'{letter}?' for letter in ascii_letters)}){{0,9}}){{0,99}}"
    body = SHORT | {"guided_regex": pattern, "stream": stream}
    assert_refused(daemon.post(COMPLETIONS, body), "guided_regex", "too ambiguous")


def test_a_long_list_of_choices_is_not_taken_for_an_ambiguous_one():
    folder = real_path("tokenizers/smollm2")
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    words = [word for word in vocabulary if word.isascii() and word.isalpha()]
    assert len(words) > 10_000
    question = {"kind": CHOICE, "source": words, "outputs": [[vocabulary[words[-1]]]]}
    assert ask(folder, [question])[0]["accepted"] == [True]


# ---- Adapters


def test_an_oversized_folder_is_refused_before_it_is_copied(daemon, tiny, tmp_path):
    reply = add_adapter(daemon, tiny, tmp_path / "big", lambda at: os.truncate(at / WEIGHTS, 2**36))
    assert_refused(reply, None, "the limit for an adapter is 64.0 GiB")


@pytest.mark.parametrize(
    ("flags", "size", "words"),
    [([], 2**36, "is 64.0 GiB"), (["--store-size", "1M"], 2**20, "--store-size is 1.0 MiB")],
)
def test_an_oversized_repository_is_refused_before_it_is_downloaded(
    serve, tiny, hub, tmp_path, flags, size, words
):
    hub.publish("org/big", tiny.adapter("a"))
    listing = [tree_entry(CONFIG, b"{}"), tree_entry(WEIGHTS, b"") | {"size": size}]
    hub.inject("/tree/", Fault(body=json.dumps(listing).encode()))
    ctl = Loractl(serve(tiny.model(), *flags, environment=hub.environment(tmp_path)))
    assert words in ctl.refused("add", "big", "org/big")
    assert hub.downloads() == []
