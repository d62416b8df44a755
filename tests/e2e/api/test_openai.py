"""The OpenAI routes. Text is checked against the `tokenizers` library."""

import json
import shutil
from urllib.parse import quote

import pytest
from pydantic import TypeAdapter, ValidationError
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tests.oracle.tokenizer import BEGIN, END, START, TOKEN_COUNT
from tests.support.daemon import BASE, Daemon

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = [*range(ord("a"), ord("z") + 1), *range(256, BEGIN)]


@pytest.fixture(scope="module")
def daemon(tiny):
    adapters = {"a": tiny.adapter("a"), "équipe/b 1": tiny.adapter("b")}
    with Daemon(tiny.model(), "--max-model-len", 256, "--page-tokens", 8, adapters=adapters) as up:
        yield up


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer.from_file(str(tiny.model() / "tokenizer.json"))


def only_choice(reply):
    [choice] = reply["choices"]
    return choice


def streamed(daemon, path, body):
    """The frames of a stream, which has to end with one [DONE]."""
    with daemon.stream(path, body) as call:
        assert call.response.headers["Content-Type"] == "text/event-stream"
        *frames, last = call.frames()
    assert last == "[DONE]"
    return [json.loads(frame) for frame in frames]


def chunks_of(frames, index=0):
    return [chunk for frame in frames for chunk in frame["choices"] if chunk["index"] == index]


def in_order(*tokens):
    """Fields that make the model say these distinct tokens: biases rank them, and a repetition
    penalty takes each out once it is said."""
    biases = {token: 100 - 22 * place for place, token in enumerate(tokens)}
    return {"logit_bias": biases, "repetition_penalty": 1e4, "max_tokens": len(tokens)}


# ---- Completions


def test_a_completion_has_the_openai_form(daemon, tokenizer):
    reply = daemon.complete("Hello there", ignore_eos=True, return_token_ids=True, user="ignored")
    choice, prompt = only_choice(reply), tokenizer.encode("Hello there").ids
    assert reply["id"].startswith("cmpl-")
    assert (reply["object"], reply["model"]) == ("text_completion", BASE)
    assert choice == {
        "index": 0,
        "text": tokenizer.decode(choice["token_ids"]),
        "logprobs": None,
        "finish_reason": "length",
        "stop_reason": None,
        "token_ids": choice["token_ids"],
        "prompt_token_ids": prompt,
    }
    assert reply["usage"] == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 16,
        "total_tokens": len(prompt) + 16,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_choices_are_ordered_by_prompt_and_then_sample(daemon, tokenizer):
    texts, fields = ["one", "and the other"], {"max_tokens": 5, "ignore_eos": True}
    ids = [tokenizer.encode(text).ids for text in texts]
    alone = [only_choice(daemon.complete(prompt, **fields))["text"] for prompt in ids]
    for prompts in texts, ids:
        reply = daemon.complete(prompts, n=2, **fields)
        assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(
            enumerate([alone[0], alone[0], alone[1], alone[1]])
        )
        assert reply["usage"]["prompt_tokens"] == len(ids[0] + ids[1])
        assert reply["usage"]["completion_tokens"] == 20


def test_null_means_unset(daemon):
    names = "model max_tokens n seed stop logprobs echo stream stream_options top_p suffix tools"
    reply = daemon.complete("Hi", ignore_eos=True, **dict.fromkeys(names.split()))
    assert (reply["model"], reply["usage"]["completion_tokens"]) == (BASE, 16)


def test_echo_scores_the_prompt_as_generation_does(daemon, tokenizer):
    fields = {"logprobs": 3, "return_token_ids": True, "allowed_token_ids": LETTERS}
    generated = only_choice(daemon.complete("é the", max_tokens=6, **fields))
    ids = generated["prompt_token_ids"] + generated["token_ids"]
    reply = daemon.complete(ids, echo=True, max_tokens=0, **fields)
    echoed = only_choice(reply)
    scores = echoed["logprobs"]
    assert (echoed["text"], echoed["token_ids"]) == (tokenizer.decode(ids), [])
    assert (reply["usage"]["completion_tokens"], echoed["finish_reason"]) == (0, "length")
    assert scores["tokens"][:3] == ["bytes:\\xc3", "bytes:\\xa9", " the"]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
    # bf16 on a GPU sums in another order for a prompt than for single tokens.
    assert scores["token_logprobs"][3:] == pytest.approx(
        generated["logprobs"]["token_logprobs"], abs=0.1
    )
    columns = [scores[key] for key in ("tokens", "token_logprobs", "top_logprobs", "text_offset")]
    for token, logprob, top, offset in list(zip(*columns, strict=True))[2:]:
        assert top[token] == logprob
        assert len(top) in (3, 4)
        assert echoed["text"][offset:].startswith(token)


def test_an_echoed_request_reports_its_end_token(daemon):
    choice = only_choice(daemon.complete("xy", echo=True, logprobs=0, logit_bias={END: 100}))
    assert choice["text"] == "xy"
    assert choice["logprobs"]["tokens"] == ["x", "y", "<|end|>"]


def test_special_tokens_are_skipped_unless_asked_for(daemon):
    fields = in_order(ord("x"), START, ord("y"))
    assert only_choice(daemon.complete("Hi", **fields))["text"] == "xy"
    kept = daemon.complete("Hi", skip_special_tokens=False, **fields)
    assert only_choice(kept)["text"] == "x<|start|>y"


def test_prompts_can_be_truncated(daemon):
    def kept(**fields):
        reply = daemon.complete(list(range(300)), max_tokens=6, return_token_ids=True, **fields)
        return only_choice(reply)["prompt_token_ids"]

    assert kept(truncate_prompt_tokens=3) == [297, 298, 299]
    assert kept(truncate_prompt_tokens=3, truncation_side="right") == [0, 1, 2]
    assert kept(truncate_prompt_tokens=-1) == list(range(50, 300))


def test_a_default_length_shrinks_to_the_context(daemon):
    assert daemon.complete([1] * 250, ignore_eos=True)["usage"]["completion_tokens"] == 6
    assert daemon.chat("Hi", ignore_eos=True)["usage"]["total_tokens"] == 256


def test_cached_tokens_are_reported_and_a_salt_keeps_them_apart(daemon):
    def cached(**fields):
        usage = daemon.complete(list(range(100, 134)), max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="s"), cached(cache_salt="s")] == [0, 32, 0, 32]


# ---- Stopping and streaming

THE, AND = 260, 290  # " the" and " and"


@pytest.mark.parametrize(
    ("fields", "text", "reason", "tokens"),
    [
        ({"stop": "heq a"}, "x t", "heq a", 4),
        ({"stop": ["nowhere", "eq"]}, "x th", "eq", 3),
        ({"stop": "heq a", "include_stop_str_in_output": True}, "x theq a", "heq a", 4),
        ({"stop": "and more"}, "x theq and", None, 4),
        ({"stop": ["t", "n"], "min_tokens": 2}, "x theq a", "n", 4),
        ({"stop_token_ids": [ord("q")]}, "x the", ord("q"), 3),
        ({"stop_token_ids": [THE], "include_stop_str_in_output": True}, "x the", THE, 2),
    ],
)
def test_a_stop_cuts_the_text_across_tokens(daemon, fields, text, reason, tokens):
    body = {"prompt": [1], "temperature": 0} | in_order(ord("x"), THE, ord("q"), AND) | fields
    reply = daemon.post(COMPLETIONS, body).ok()
    chunks = chunks_of(streamed(daemon, COMPLETIONS, body))
    assert only_choice(reply)["text"] == "".join(chunk["text"] for chunk in chunks) == text
    assert reply["usage"]["completion_tokens"] == len(chunks) == tokens
    for ending in only_choice(reply), chunks[-1]:
        assert ending["stop_reason"] == reason
        assert ending["finish_reason"] == ("stop" if reason else "length")


def test_a_character_split_across_tokens_is_sent_whole(daemon):
    body = {"prompt": [1], "temperature": 0} | in_order(*"🙂".encode())
    assert [chunk["text"] for chunk in chunks_of(streamed(daemon, COMPLETIONS, body))] == [
        *["", "", ""],
        "🙂",
    ]
    cut = daemon.post(COMPLETIONS, body | {"max_tokens": 3}).ok()
    assert only_choice(cut)["text"] == "\ufffd"


@pytest.mark.parametrize("echo", [False, True])
def test_a_joined_stream_equals_the_whole_completion(daemon, echo):
    body = {"prompt": ["Hi", "Bye"], "n": 2, "seed": 5, "max_tokens": 40, "stop": " t"}
    body |= {"logprobs": 2, "echo": echo, "return_token_ids": True}
    whole = daemon.post(COMPLETIONS, body).ok()
    frames = streamed(daemon, COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert (frames[-1]["choices"], frames[-1]["usage"]) == ([], whole["usage"])
    for choice in whole["choices"]:
        chunks = chunks_of(frames, choice["index"])
        assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
        assert sum((chunk["token_ids"] for chunk in chunks), []) == choice["token_ids"]
        for key in "tokens", "text_offset":
            assert sum((chunk["logprobs"][key] for chunk in chunks), []) == choice["logprobs"][key]
        *early, last = (chunk["finish_reason"] for chunk in chunks)
        assert (any(early), last) == (False, choice["finish_reason"])


def test_usage_can_come_with_every_frame(daemon):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [1], "max_tokens": 3, "ignore_eos": True, "stream_options": options}
    frames = streamed(daemon, COMPLETIONS, body)
    assert [frame["usage"]["completion_tokens"] for frame in frames] == [1, 2, 3, 3]


# ---- Chat


def test_a_chat_is_the_completion_of_its_rendered_prompt(daemon, tokenizer):
    prompt = "<|begin|><|start|>user\nHello<|end|>\n<|start|>assistant\n"
    fields = {"ignore_eos": True, "return_token_ids": True}
    reply = daemon.chat("Hello", max_tokens=2, max_completion_tokens=8, **fields)
    completion = only_choice(daemon.complete(prompt, max_tokens=8, **fields))
    assert reply["id"].startswith("chatcmpl-")
    assert reply["object"] == "chat.completion"
    assert reply["prompt_token_ids"] == tokenizer.encode(prompt).ids
    assert only_choice(reply)["message"] == {"role": "assistant", "content": completion["text"]}


def test_a_joined_stream_equals_the_whole_chat(daemon):
    body = {"messages": HELLO, "seed": 1, "n": 2, "max_tokens": 30, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 2, "skip_special_tokens": False}
    frames = streamed(daemon, CHAT, body)
    assert {frame["object"] for frame in frames} == {"chat.completion.chunk"}
    for choice in daemon.post(CHAT, body).ok()["choices"]:
        opening, *chunks = chunks_of(frames, choice["index"])
        text, entries = choice["message"]["content"], choice["logprobs"]["content"]
        assert opening["delta"] == {"role": "assistant", "content": ""}
        assert "".join(chunk["delta"]["content"] for chunk in chunks) == text
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode(errors="replace") == text
        assert [chunk["logprobs"]["content"][0]["token"] for chunk in chunks] == [
            entry["token"] for entry in entries
        ]
        assert {len(entry["top_logprobs"]) for entry in entries} == {2}


def rendered(daemon, **body):
    tokens = daemon.post("/tokenize", body).ok()["tokens"]
    return daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"]


def test_parts_and_the_ending_shape_the_prompt(daemon):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "So"}]
    start = "<|begin|><|start|>user\none\ntwo<|end|>\n<|start|>assistant\nSo"
    assert rendered(daemon, messages=messages, add_generation_prompt=False) == start + "<|end|>\n"
    assert rendered(daemon, messages=messages, continue_final_message=True) == start


def test_tools_calls_and_variables_reach_the_template(tiny, serve):
    template = (
        "{% if refuse %}{{ raise_exception('not today') }}{% endif %}"
        "{{ tools[0].function.name }} {{ messages[0].tool_calls[0].function.arguments.city }} "
        "[{{ messages[0].content }}] {{ mood }}"
    )
    daemon = serve(tiny.model(), "--chat-template", template)
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    body = {
        "messages": [{"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "weather"}}],
    }
    assert rendered(daemon, **body, chat_template_kwargs={"mood": "calm"}) == "weather Oslo [] calm"
    refusal = daemon.post(CHAT, body | {"chat_template_kwargs": {"refuse": True}})
    assert refusal.status == 400
    assert "not today" in refusal.json()["error"]["message"]


def test_a_template_file_may_be_saved_on_windows(serve, tiny, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_bytes("\ufeff{{ messages[0].content }}\r\n!\r\n".encode())
    daemon = serve(tiny.model(), "--chat-template", template)
    assert rendered(daemon, messages=[{"role": "user", "content": "Hi"}]) == "Hi\n!"


# ---- Models and tokens


def test_a_reply_names_the_version_that_made_it(daemon):
    replies = {
        name: daemon.post(COMPLETIONS, {"model": name, "prompt": "Hi", "temperature": 0})
        for name in (BASE, "a", "a@1", "équipe/b 1")
    }
    texts = {name: only_choice(reply.ok())["text"] for name, reply in replies.items()}
    assert texts["a"] == texts["a@1"]
    assert len(set(texts.values())) == 3
    labels = [reply.headers["X-Lorad-Adapter"] for reply in replies.values()]
    assert labels == [None, "a@1", "a@1", "%C3%A9quipe/b%201@1"]
    digest = replies["a"].headers["X-Lorad-Digest"]
    assert only_choice(daemon.complete("Hi", model=f"a@sha256:{digest}"))["text"] == texts["a"]


def test_models_lists_the_base_first(daemon):
    cards = daemon.get("/v1/models").ok()["data"]
    assert [(card["id"], card["parent"], card["max_model_len"]) for card in cards] == [
        (BASE, None, 256),
        ("a", BASE, None),
        ("équipe/b 1", BASE, None),
    ]


def test_a_model_is_found_by_its_name(daemon):
    for card in daemon.get("/v1/models").ok()["data"]:
        for safe in "/", "":
            assert daemon.get("/v1/models/" + quote(card["id"], safe=safe)).ok() == card
    for name in "nobody", "a%00", "", "%FF":
        assert daemon.get("/v1/models/" + name).status == 404
    assert daemon.post("/v1/models/a", {}).status == 405


def test_tokenize_and_detokenize_agree_with_the_library(daemon, tokenizer):
    text = "the café\0 is<|end|>"
    expected = tokenizer.encode(text)
    assert daemon.post("/tokenize", {"prompt": text, "return_token_strs": True}).ok() == {
        "count": len(expected.ids),
        "max_model_len": 256,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert daemon.post("/detokenize", {"tokens": expected.ids}).ok() == {"prompt": text}


def test_a_tokenizers_own_bos_is_added_to_prompts_but_not_to_chats(tiny, serve, tmp_path):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    library = Tokenizer.from_file(str(model / "tokenizer.json"))
    library.post_processor = TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", BEGIN)]
    )
    library.save(str(model / "tokenizer.json"))
    daemon = serve(model)
    assert rendered(daemon, prompt="xy") == "<|begin|>xy"
    assert rendered(daemon, prompt="xy", add_special_tokens=False) == "xy"
    assert rendered(daemon, messages=HELLO).count("<|begin|>") == 1
    for side in "left", "right":
        library.enable_truncation(3, direction=side)
        fields = {"truncate_prompt_tokens": 3, "truncation_side": side, "return_token_ids": True}
        kept = only_choice(daemon.complete("vwxyz", max_tokens=1, **fields))["prompt_token_ids"]
        assert kept == library.encode("vwxyz").ids and kept[0] == BEGIN
    echoed = only_choice(daemon.complete("xy", echo=True, logprobs=0, max_tokens=0))
    assert (echoed["text"], echoed["logprobs"]["text_offset"]) == ("xy", [0, 0, 1])


def test_dummy_weights_need_only_a_config(tiny, serve, tmp_path):
    shutil.copy(tiny.model() / "config.json", tmp_path)
    daemon = serve(tmp_path, "--load-format", "dummy")
    frames = streamed(daemon, COMPLETIONS, {"prompt": [1, 2], "max_tokens": 4, "ignore_eos": True})
    assert [chunk["text"] for chunk in chunks_of(frames)] == [""] * 4
    for path, body in (COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": HELLO}):
        assert "no tokenizer" in daemon.post(path, body).json()["error"]["message"]


# ---- vLLM's fields


SPELLINGS = {
    ("max_tokens", int): ["3", " 3 ", "+3", "3.0", "0_3", 3.0, True, "3.5", "three", ""],
    ("presence_penalty", float): ["-2", "-2e0", "-.2e1", False, "-2x"],
    ("echo", bool): [1, 0, 1.0, "yes", "No", "ON", "off", "t", "F", "1", "True", 2, "", " yes"],
    ("allowed_token_ids", list[int]): [["97", 98.0], ["a"]],
    ("logit_bias", dict[str, float]): [{"97": "50"}, {"97": "x"}],
}


def test_a_value_may_be_spelled_in_any_way_that_pydantic_converts(daemon):
    body = {"prompt": "Hi", "temperature": 0, "max_tokens": 12}
    for (field, kind), values in SPELLINGS.items():
        for value in values:
            reply = daemon.post(COMPLETIONS, body | {field: value})
            try:
                plain = TypeAdapter(kind).validate_python(value)
            except ValidationError:
                assert reply.status == 400, (field, value)
                continue
            expected = daemon.post(COMPLETIONS, body | {field: plain}).ok()
            assert reply.ok()["choices"] == expected["choices"], (field, value)


def test_values_that_ask_for_nothing_are_taken(daemon):
    fields = {"top_k": 2**63 - 1, "stream_options": {}, "logprob_token_ids": [], "vllm_xargs": {}}
    fields |= {"thinking_token_budget": -1, "use_beam_search": "false", "repetition_detection": {}}
    fields |= {"logit_bias": {"5": float("-inf")}, "length_penalty": 2, "stream_interval": 4}
    assert only_choice(daemon.complete("Hi", max_tokens=1, **fields))["finish_reason"]


@pytest.mark.parametrize(("shortest", "longest", "times"), [(0, 1, 4), (2, 3, 2), (1, 3, 3)])
def test_repetition_detection_ends_a_reply_at_its_first_loop(daemon, shortest, longest, times):
    fields = {"allowed_token_ids": [97, 98], "temperature": 100, "seed": 1, "n": 4}
    fields |= {"max_tokens": 200, "min_tokens": 6, "return_token_ids": True}
    limit = {"min_pattern_size": shortest, "max_pattern_size": longest, "min_count": times}
    free = daemon.complete("Hi", **fields)["choices"]
    watched = daemon.complete("Hi", **fields, repetition_detection=limit)["choices"]
    for whole, cut in zip(free, watched, strict=True):
        ids, sizes = whole["token_ids"], range(max(shortest, 1), longest + 1)
        end = next(
            end
            for end in range(6, 200)
            if any(ids[:end][-size * times :] == ids[:end][-size:] * times for size in sizes)
        )
        assert cut["token_ids"] == ids[:end]
        assert (cut["finish_reason"], cut["stop_reason"]) == ("repetition", "repetition_detected")


def test_a_request_beyond_the_context_has_the_words_that_litellm_looks_for(daemon):
    for body in {"prompt": [1] * 300}, {"prompt": [1] * 200, "max_tokens": 100}:
        message = daemon.post(COMPLETIONS, body).json()["error"]["message"]
        assert "This model's maximum context length is 256 tokens" in message


# ---- Bad requests

BAD_ON_BOTH = {
    "model": [7],
    "max_tokens": [0, -1, 1.5, "9.5", 256],
    "min_tokens": [-1, 1000],
    "temperature": [-0.1, "hot", float("nan"), float("inf"), 10**30],
    "top_p": [0, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [-1, 2],
    "typical_p": [0, 2],
    "repetition_penalty": [0],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "n": [0, 129],
    "best_of": [2],
    "seed": ["x", 0.5, 2**64, -(2**63) - 1],
    "stop": [3, [3], ["x"] * 65, "x" * 1025],
    "stop_token_ids": [3, [TOKEN_COUNT], [1] * 1025],
    "allowed_token_ids": [[], [-1], "all"],
    "logit_bias": [[], {"x": 1}, {"-1": 1}, {"1": "x"}, {str(TOKEN_COUNT): 1}],
    "stream": ["yep", 2],
    "stream_options": [{"include_usage": True}],
    "ignore_eos": [-1],
    "add_special_tokens": ["nope"],
    "truncate_prompt_tokens": [0, -2],
    "truncation_side": ["middle"],
    "priority": [2**40],
    "cache_salt": [5],
    "prompt_logprobs": [21],
    "bad_words": ["x", [""]],
    "use_beam_search": [True],
    "adapter_id": ["a"],
    "lora_path": ["a"],
    "logprob_token_ids": [[1]],
    "thinking_token_budget": [-2],
    "include_reasoning": [2],
    "watermarking": [True],
    "vllm_xargs": [{"a": 1}],
    "kv_transfer_params": [{"prompt_token_ids": [1]}],
    "ec_transfer_params": [{"a": 1}],
    "return_prompt_text": [True],
    "return_token_offsets": [True],
    "routed_experts_prompt_start": [1],
    "structured_outputs": [{"json_object": True, "disable_any_whitespace": True}],
    "repetition_detection": [
        *(3, {"max_pattern_size": 2}, {"min_pattern_size": 1}),
        {"max_pattern_size": 1025, "min_count": 2},
    ],
    "response_format": [{"type": "yaml"}],
}
BAD_COMPLETIONS = {
    "prompt": [None, "", [], 5, [[]], ["a", ""], [1, "a"], [TOKEN_COUNT], [1] * 256, ["a"] * 2049],
    "logprobs": [21, -1, True],
    "suffix": ["x"],
    "thinking_token_budget": [5],
    "include_reasoning": [False],
}
BAD_CHATS = {
    "messages": [
        *(None, [], "Hi", ["Hi"], [{"content": "Hi"}], [{"role": "user", "content": 5}]),
        [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}],
        [{"role": "assistant", "tool_calls": [{"function": {"arguments": "{"}}]}],
        [{"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}],
        [{"role": "user", "content": "x" * 300}],
    ],
    "max_completion_tokens": [0, 256],
    "logprobs": [2],
    "top_logprobs": [21, 2],
    "echo": [True],
    "tools": [{}, [{"type": "function"}], [{"function": {"name": "unseen"}}]],
    "documents": ["x", [{"text": "unseen"}]],
    "reasoning_effort": ["off", 0],
    "tool_choice": ["required"],
    "chat_template_kwargs": [[], {"chat_template": "x"}],
    "chat_template": ["{{ 1 }}"],
}


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [(COMPLETIONS, {"prompt": "Hi"}, BAD_COMPLETIONS), (CHAT, {"messages": HELLO}, BAD_CHATS)],
    ids=["completions", "chat"],
)
def test_a_bad_field_gets_a_400_that_names_it(daemon, path, good, bad):
    for field, values in (BAD_ON_BOTH | bad).items():
        for value in values:
            reply = daemon.post(path, good | {field: value})
            error = reply.json().get("error", {})
            assert (reply.status, error.get("param")) == (400, field), (field, value, reply.text)
            assert (error["type"], error["code"]) == ("BadRequestError", 400)
            assert field in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000])
def test_a_malformed_body_gets_a_400(daemon, body):
    for path in COMPLETIONS, CHAT, "/tokenize", "/detokenize":
        reply = daemon.post(path, body)
        assert reply.status == 400
        assert "body" in reply.json()["error"]["message"]


@pytest.mark.parametrize("name", ["nobody", "a@2"])
def test_an_unknown_model_is_a_404_on_every_route_and_before_any_stream(daemon, name):
    body = {"model": name, "prompt": "Hi", "messages": HELLO, "tokens": [1], "stream": True}
    for path in COMPLETIONS, CHAT, "/tokenize", "/detokenize":
        reply = daemon.post(path, body)
        assert (reply.status, reply.json()["error"]["param"]) == (404, "model")


def test_a_request_is_logged_once_and_its_prompt_never(daemon):
    body = {"model": "a", "prompt": "a secret", "max_tokens": 3, "ignore_eos": True}
    daemon.post(COMPLETIONS, body, {"X-Request-Id": "logged-1"}).ok()
    daemon.post(COMPLETIONS, b'{"prompt": "x" "a secret"}', {"X-Request-Id": "logged-2"})
    good, bad = (line for line in daemon.log.splitlines() if "id=logged-" in line)
    assert all(part in good for part in ("status=200", 'adapter="a@1"', "output_tokens=3", "_ms="))
    assert "status=400" in bad
    assert "secret" not in daemon.log
