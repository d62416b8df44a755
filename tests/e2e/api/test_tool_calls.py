"""Tool calls, through the real `openai` package."""

import json
from contextlib import contextmanager

import openai
import pytest

from tests.support.daemon import BASE, Daemon
from tests.support.real_data import REAL_DATA
from tests.support.samples.tool_calls import (
    REST,
    TOOLS,
    Adopt,
)
from tests.support.scripted_model import ScriptedModel

TEMPLATES = REAL_DATA / "chat-templates"
HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def connected(model, *flags):
    with (
        Daemon(model, "--listen", "127.0.0.1:0", *flags) as daemon,
        openai.OpenAI(
            base_url=f"http://127.0.0.1:{daemon.port}/v1",
            api_key="none",
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        ) as client,
    ):
        yield client, daemon


def summary(choice):
    calls = [
        [call.function.name, call.function.arguments] for call in choice.message.tool_calls or []
    ]
    return choice.message.content or "", calls, choice.finish_reason


def both_ways(client, **fields):
    """The whole reply's choice, once the client has put the same together from a stream."""
    request = {"model": BASE, "messages": HELLO, "tools": TOOLS, "seed": 3} | fields
    [whole] = client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        [streamed] = stream.until_done().current_completion_snapshot.choices
    assert summary(streamed) == summary(whole)
    return whole


SCRIPTS = {
    "qwen2.5": [
        "Ok<tool",
        '_call>\n{"name": "adopt", "argu',
        'ments": {"a"',
        ": 1}}\n</tool_call>",
    ],
    "mistral-v0.3": ["[TOOL_CALLS]", ' [{"name": "adopt", "arguments": {', '"a": 1}', "}]"],
    "llama3.1": ["<|python_tag|>", '{"name": "ad', 'opt", "parameters": {"a": ', "1}}"],
}


def scripted_model(tiny, folder, script):
    """A model with a token for each piece, and the fields that make it say them in order."""
    model = ScriptedModel(tiny, folder, script, special=("[TOOL_CALLS]", "<|python_tag|>"))
    return model.saying(*script)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_template_decides_the_format_and_takes_the_call_back(tiny, tmp_path, name):
    if not TEMPLATES.exists():
        pytest.skip("the real templates are not here")
    fields = scripted_model(tiny, tmp_path / "model", SCRIPTS[name])
    flags = ["--chat-template", TEMPLATES / f"{name}.jinja"]
    with connected(tmp_path / "model", *flags) as (client, daemon):
        choice = both_ways(
            client, tools=[{"type": "function", "function": {"name": "adopt"}}], **fields
        )
        assert summary(choice) == (
            "Ok" * (name == "qwen2.5"),
            [["adopt", '{"a": 1}']],
            "tool_calls",
        )

        [call] = choice.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
        body = {"messages": [*HELLO, choice.message.model_dump(), result]}
        tokens = daemon.post("/tokenize", body).ok()["tokens"]
        prompt = daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"]
        assert '": {"a": 1}' in prompt and "done" in prompt


def test_the_option_sets_the_format_and_calls_can_be_limited(tiny, tmp_path):
    script = ['<tool_call>{"name": "rest"}', '</tool_call><tool_call>{"name": "adopt"}']
    fields = scripted_model(tiny, tmp_path / "model", script)
    flags = [
        "--chat-template",
        "{{ tools[0].function.name }}{{ messages[0].content }}",
        "--tool-call-parser",
        "hermes",
    ]
    with connected(tmp_path / "model", *flags) as (client, _):
        choice = both_ways(client, **fields)
        assert summary(choice) == ("", [REST, ["adopt", "{}"]], "tool_calls")
        assert choice.message.content is None
        assert len({call.id for call in choice.message.tool_calls}) == 2
        assert summary(both_ways(client, parallel_tool_calls=False, **fields))[1] == [REST]
        assert summary(both_ways(client, tool_choice="none", **fields)) == (
            "".join(script),
            [],
            "stop",
        )


@pytest.mark.parametrize("parser", ["auto", "hermes", "mistral"])
def test_forced_calls_follow_their_schemas(tiny, parser):
    named = {"type": "function", "function": {"name": "adopt"}}
    with connected(tiny.model(), "--tool-call-parser", parser) as (client, _):
        content, [[name, arguments]], finish = summary(both_ways(client, tool_choice=named))
        assert (content, name, finish) == ("", "adopt", "stop")
        Adopt.model_validate_json(arguments)

        fields = {"model": BASE, "messages": HELLO, "tools": TOOLS, "tool_choice": "required"}
        fields |= {"n": 12, "seed": 1, "temperature": 100}
        for parallel in (False, True):
            reply = client.chat.completions.create(**fields, parallel_tool_calls=parallel)
            found = [
                summary(choice) for choice in reply.choices if choice.finish_reason != "length"
            ]
            assert {(content, finish) for content, _, finish in found} == {("", "tool_calls")}
            assert min(len(calls) for _, calls, _ in found) == 1
            assert any(len(calls) > 1 for _, calls, _ in found) == parallel
            calls = [call for _, calls, _ in found for call in calls]
            assert {name for name, _ in calls} == {"adopt", "rest"}
            for name, text in calls:
                assert (
                    Adopt.model_validate_json(text) if name == "adopt" else json.loads(text) == {}
                )

        with pytest.raises(openai.BadRequestError, match="not among the tools"):
            both_ways(client, tool_choice={"type": "function", "function": {"name": "fly"}})


# For each format, the pieces of a reply whose call has the wrong arguments.
WRONG_CALLS = {
    "hermes": ["<|python_tag|>", "Ok<tool", '_call>\n{"name": "count", "arguments": {"n": '],
    "mistral": ["Ok", "[TOOL_CALLS]", ' [{"name": "count", "arguments": {"n": '],
    "llama3_json": ["<|python_tag|>", '{"type": "function", "name": "count", "parameters": {"n": '],
}


@pytest.mark.parametrize("parser", WRONG_CALLS)
def test_a_strict_tool_gets_valid_arguments_when_the_model_chooses_to_call(tiny, tmp_path, parser):
    script = [*WRONG_CALLS[parser], '"many"}}', "7}}"]
    fields = scripted_model(tiny, tmp_path / "model", script)
    fields["extra_body"]["min_tokens"] = 1
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    flags = ["--chat-template", "{{ tools[0].function.name }}{{ messages[0].content }}"]
    with connected(tmp_path / "model", *flags, "--tool-call-parser", parser) as (client, _):

        def reply(strict, name="count", **more):
            tools = [
                {"type": "function", "function": {"name": "other", "strict": True}},
                {"type": "function", "function": {"name": name, "parameters": schema} | strict},
            ]
            request = {"model": BASE, "messages": HELLO, "tools": tools} | fields | more
            return summary(client.chat.completions.create(**request).choices[0])

        text = "" if parser == "llama3_json" else "Ok"
        assert reply({})[:2] == (text + "7}}", [["count", '{"n": "many"}']])
        content, calls, _ = reply({"strict": True})
        assert (content.removesuffix('"many"}}'), calls) == (text, [["count", '{"n": 7}']])

        # Text without a call is as free as it is without `strict`.
        free = {"logit_bias": {ord("{"): -100}, "temperature": 1, "seed": 1, "max_tokens": 3}
        free["logit_bias"] |= dict.fromkeys(range(256, 256 + len(script)), -100)
        request = {"model": BASE, "messages": HELLO} | fields | free
        unbound = [{"type": "function", "function": {"name": "other"}}]
        assert reply({"strict": True}, **free) == summary(
            client.chat.completions.create(**request, tools=unbound).choices[0]
        )

        schema["if"] = {}
        with pytest.raises(openai.BadRequestError, match="count: the keyword if"):
            reply({"strict": True})


@pytest.mark.parametrize("parser", ["hermes", "mistral", "llama3_json"])
def test_no_mix_of_tags_and_json_gets_a_call_past_a_strict_tool(tiny, tmp_path, parser):
    pieces = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<tool", "_call>"]
    pieces += ['{"name": "count", ', '"arguments": ', '"parameters": ', '{"n": 7}}', '{"n": ""}}']
    scripted_model(tiny, tmp_path / "model", pieces)
    schema = {"properties": {"n": {"const": 7}}, "required": ["n"]}
    function = {"name": "count", "parameters": schema, "strict": True}
    fields = {"messages": HELLO, "tools": [{"type": "function", "function": function}]}
    fields |= {"n": 24, "seed": 1, "temperature": 5, "max_tokens": 30, "ignore_eos": True}
    fields["logit_bias"] = dict.fromkeys([*b" [,;", *range(256, 256 + len(pieces))], 90)
    fields["logit_bias"][256 + pieces.index('{"name": "count", ')] = 100
    flags = ["--chat-template", "{{ tools[0].function.name }}{{ messages[0].content }}"]
    with connected(tmp_path / "model", *flags, "--tool-call-parser", parser) as (_, daemon):
        choices = daemon.post("/v1/chat/completions", fields).ok()["choices"]
    # The last call of each may have been cut.
    calls = [call for c in choices for call in c["message"].get("tool_calls", [])[:-1]]
    assert calls
    for call in calls:
        assert call["function"]["name"] == "count"
        assert json.loads(call["function"]["arguments"]) == {"n": 7}


def test_the_client_parses_a_pydantic_model(tiny):
    with connected(tiny.model()) as (client, _):
        reply = client.chat.completions.parse(model=BASE, messages=HELLO, response_format=Adopt)
        assert isinstance(reply.choices[0].message.parsed, Adopt)
