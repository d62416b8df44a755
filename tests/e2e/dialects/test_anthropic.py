"""/v1/messages, through the real `anthropic` package, which validates every object and event."""

from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

from tests.support.agent import (
    ANSWER,
    CALL,
    DEAD_END,
    ORDER,
    SCHEMA,
    TEXT,
    THINK,
    THOUGHT,
    cached_prompt,
    calling_then_answering,
    named_events,
    render,
    saying,
)
from tests.support.daemon import BASE

PATH = "/v1/messages"
HI = {"role": "user", "content": "Hi"}
REQUEST = {"model": BASE, "messages": [HI], "max_tokens": 100}
TOOLS = [{"name": "order", "description": ORDER["description"], "input_schema": SCHEMA}]


@pytest.fixture(scope="module")
def client(daemon):
    with anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{daemon.port}",
        api_key="sesame",
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as connected:
        yield connected


def summary(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    blocks = [(block.type, getattr(block, keys[block.type])) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


def both_ways(client, **fields):
    """The whole reply, once the client has put the same together from a stream."""
    whole = client.messages.create(**REQUEST | fields)
    with client.messages.stream(**REQUEST | fields) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def assert_prompt(daemon, client, prompt, **request):
    salt, tokens, cached = cached_prompt(daemon.tcp("sesame"), prompt)
    with client.messages.stream(model=BASE, max_tokens=1, extra_body=salt, **request) as stream:
        usage = stream.get_final_message().usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (tokens - cached, cached)
    assert client.messages.count_tokens(model=BASE, **request).input_tokens == tokens


def test_each_part_is_a_block_whole_or_streamed(client):
    message = both_ways(client, tools=TOOLS, extra_body=saying(*THINK, *ANSWER, *CALL))
    blocks = [("thinking", THOUGHT), ("text", TEXT), ("tool_use", {"boxes": 9})]
    assert summary(message) == (blocks, "tool_use", None, 7)
    assert message.usage.output_tokens_details.thinking_tokens == 2


def test_events_come_in_anthropics_order(daemon):
    events = named_events(daemon.stream(PATH, REQUEST | saying(*THINK, ANSWER[0])))
    assert [event.get("delta", {}).get("type", event["type"]) for event in events] == [
        *("message_start", "content_block_start", "thinking_delta", "thinking_delta"),
        *("signature_delta", "content_block_stop", "content_block_start", "text_delta"),
        *("content_block_stop", "message_delta", "message_stop"),
    ]


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({}, ([("text", TEXT)], "end_turn", None, 3)),
        ({"max_tokens": 1}, ([("text", "Nine are")], "max_tokens", None, 1)),
        ({"stop_sequences": ["e on"]}, ([("text", "Nine ar")], "stop_sequence", "e on", 2)),
    ],
)
def test_stop_reasons(client, fields, expected):
    assert summary(both_ways(client, extra_body=saying(*ANSWER), **fields)) == expected


def test_a_call_that_is_cut_is_not_offered_for_use(client):
    message = client.messages.create(**REQUEST, tools=TOOLS, extra_body=saying(CALL[0]))
    assert summary(message) == ([("text", 'order {"bo')], "end_turn", None, 2)


def test_thinking_can_be_limited_or_left_out(client):
    script = {"extra_body": saying(*THINK, *ANSWER)}
    omitted = both_ways(client, thinking={"type": "adaptive", "display": "omitted"}, **script)
    assert summary(omitted)[0] == [("text", TEXT)]
    limited = both_ways(client, thinking={"type": "enabled", "budget_tokens": 1}, **script)
    assert summary(limited)[0][0] == ("thinking", "Count")


def test_a_reply_goes_back_with_its_tools_result(client):
    fields = {"tools": TOOLS, "extra_body": calling_then_answering()}
    first = client.messages.create(**REQUEST, **fields)
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": "Done"}
    turns = [
        HI,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    assert summary(both_ways(client, messages=turns, **fields))[:2] == (
        [("text", TEXT)],
        "end_turn",
    )


def test_parse_and_a_forced_call_follow_their_schemas(client):
    class Box(BaseModel, extra="forbid"):
        size: Literal["small", "large"]

    request = REQUEST | {"thinking": {"type": "disabled"}, "extra_body": {"seed": 1}}
    assert isinstance(client.messages.parse(output_format=Box, **request).parsed_output, Box)
    tools = [*TOOLS, {"name": "pack", "input_schema": Box.model_json_schema()}]
    forced = client.messages.create(
        tools=tools, tool_choice={"type": "tool", "name": "pack"}, **request
    )
    assert (forced.stop_reason, forced.content[0].name) == ("tool_use", "pack")
    Box.model_validate(forced.content[0].input)


def test_blocks_reach_the_template_as_messages(daemon, client):
    def text(words):
        return {"type": "text", "text": words}

    use = {"type": "tool_use", "name": "order", "input": {"boxes": 9}}
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "any"}
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [text("Yes")]},
        {"type": "tool_result", "tool_use_id": "2", "content": "No", "is_error": True},
    ]
    turns = [
        HI,
        {"role": "user", "content": [text("Again") | {"cache_control": {"type": "ephemeral"}}]},
        {
            "role": "assistant",
            "content": [thinking, text("Wait"), use | {"id": "1"}, use | {"id": "2"}],
        },
        {"role": "user", "content": [*results, text("Go on")]},
    ]
    calls = [{"function": {"name": "order", "arguments": {"boxes": 9}}}] * 2
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Hi\nAgain"},
        {"role": "assistant", "reasoning_content": "Hm", "content": "Wait", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Yes"},
        {"role": "tool", "tool_call_id": "2", "content": "Error:\nNo"},
        {"role": "user", "content": "Go on"},
    ]
    prompt = render(
        messages, tools=[{"type": "function", "function": ORDER}], enable_thinking=False
    )
    system = [text("x-anthropic-billing-header: cch=1"), text("Be brief")]
    fields = {"system": system, "tools": TOOLS, "thinking": {"type": "disabled"}}
    assert_prompt(daemon, client, prompt, messages=turns, **fields)


def test_the_model_goes_on_with_a_last_message_of_its_own(daemon, client):
    turns = [{"role": "user", "content": "Hi " * 30}, {"role": "assistant", "content": "Well,"}]
    assert_prompt(daemon, client, render(turns[:1]) + "Well,", messages=turns)


def test_errors_have_anthropics_shape(client):
    for caller, model, kind, name in [
        (client, "nobody", anthropic.NotFoundError, "not_found_error"),
        (
            client.with_options(api_key="wrong"),
            BASE,
            anthropic.AuthenticationError,
            "authentication_error",
        ),
    ]:
        with pytest.raises(kind) as created:
            caller.messages.create(**REQUEST | {"model": model})
        with pytest.raises(kind) as counted:
            caller.messages.count_tokens(model=model, messages=[HI])
        for raised in created, counted:
            assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
                "error",
                name,
            )


def test_errors_that_come_before_the_route_have_that_shape_too(daemon):
    for method, path, headers, status, name in [
        ("POST", PATH, {"Content-Length": "40000000"}, 413, "request_too_large"),
        ("GET", f"{PATH}/count_tokens", {}, 405, "invalid_request_error"),
        ("PATCH", f"{PATH}?beta=true", {}, 501, "api_error"),
        ("POST", f"{PATH}/batches", {}, 404, "not_found_error"),
    ]:
        reply = daemon.request(method, path, headers=headers)
        error = reply.json()
        assert (reply.status, error["type"], error["error"]["type"]) == (status, "error", name)
    assert daemon.get(f"{PATH}2").json()["error"]["code"] == 404


def test_a_failure_after_the_first_token_ends_the_stream(client):
    stream = client.messages.create(**REQUEST, stream=True, extra_body=DEAD_END)
    assert next(stream).type == "message_start"
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(stream)
    assert raised.value.body["error"]["type"] == "invalid_request_error"


def test_what_cannot_be_honoured_is_refused_by_name(daemon):
    def user(block):
        return {"messages": [{"role": "user", "content": [block]}]}

    image = {"type": "image", "source": {}}
    for fields, named in [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "web_search_20250305"),
        ({"tool_choice": {"type": "any"}}, "needs tools"),
        (user(image), "messages[0]: block 0: a block of type 'image'"),
        (user({"type": "tool_result", "tool_use_id": "1", "content": [image]}), "'image'"),
        (user({"type": "thinking", "thinking": "Hm"}), "of the assistant"),
        ({"system": [{"type": "document"}]}, "system: block 0: a block of type 'document'"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"stop_sequences": [1]}, "stop_sequences must"),
    ]:
        reply = daemon.post(PATH, REQUEST | fields)
        assert (reply.status, reply.json()["error"]["type"]) == (400, "invalid_request_error")
        assert named in reply.json()["error"]["message"]
