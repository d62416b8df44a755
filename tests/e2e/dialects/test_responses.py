"""/v1/responses, through the real `openai` package, which validates every object and event."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.agent import (
    ANSWER,
    ARGUMENTS,
    CALL,
    DEAD_END,
    ORDER,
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

PATH = "/v1/responses"
TOOLS = [{"type": "function", **ORDER}]
CHAT_TOOLS = [{"type": "function", "function": ORDER}]
CHAT_CALL = {"function": {"name": "order", "arguments": {"boxes": 9}}}


@pytest.fixture(scope="module")
def client(daemon):
    with openai.OpenAI(
        base_url=f"http://127.0.0.1:{daemon.port}/v1",
        api_key="sesame",
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    ) as connected:
        yield connected


def summary(response):
    return [
        (item.type, item.arguments if item.type == "function_call" else item.content[0].text)
        for item in response.output
    ]


def assert_prompt(daemon, client, prompt, **request):
    salt, tokens, cached = cached_prompt(daemon.tcp("sesame"), prompt)
    usage = client.responses.create(max_output_tokens=1, extra_body=salt, **request).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (tokens, cached)


def test_each_part_is_an_item_whole_or_streamed(client):
    request = {"model": BASE, "input": "Hi", "tools": TOOLS}
    request["extra_body"] = saying(*THINK, *ANSWER, *CALL)
    whole = client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    parts = [("reasoning", THOUGHT), ("message", TEXT), ("function_call", ARGUMENTS)]
    assert summary(whole) == summary(streamed) == parts
    assert whole.status == "completed"
    assert (whole.usage.output_tokens, whole.usage.output_tokens_details.reasoning_tokens) == (7, 2)
    for index, (_, text) in enumerate(parts):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
        assert {event.item_id for event in own[1:-1]} == {streamed.output[index].id}


def test_events_come_in_openais_order(daemon):
    body = {"input": "Hi", "tools": TOOLS} | saying(*ANSWER, *CALL)
    events = named_events(daemon.stream(PATH, body))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", *["function_call_arguments.delta"] * 2),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]


def test_a_failure_after_the_first_token_ends_the_stream(daemon, client):
    *_, error, failed = named_events(daemon.stream(PATH, {"input": "Hi"} | DEAD_END))
    response = openai.types.responses.ResponseFailedEvent.model_validate(failed).response
    assert (response.status, response.error.message) == ("failed", error["message"])
    assert daemon.post(PATH, {"input": "Hi", "previous_response_id": response.id}).status == 404
    with pytest.raises(openai.APIError, match="no token"):
        list(client.responses.create(input="Hi", stream=True, extra_body=DEAD_END))


@pytest.mark.parametrize("script", [ANSWER, CALL])
def test_a_reply_that_is_cut_is_incomplete(client, script):
    request = {"input": "Hi", "tools": TOOLS, "max_output_tokens": 1, "extra_body": saying(*script)}
    *_, last = client.responses.create(**request, stream=True)
    assert last.type == "response.incomplete"
    for response in client.responses.create(**request), last.response:
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.status == response.output[0].status == "incomplete"


def test_parse_and_a_forced_call_follow_their_schemas(client):
    class Box(BaseModel):
        size: Literal["small", "large"]

    request = {
        "model": BASE,
        "input": "Hi",
        "reasoning": {"effort": "none"},
        "extra_body": {"seed": 1},
    }
    assert isinstance(client.responses.parse(text_format=Box, **request).output_parsed, Box)
    [call] = client.responses.parse(
        tools=[openai.pydantic_function_tool(Box)],
        tool_choice={"type": "function", "name": "Box"},
        **request,
    ).output
    assert isinstance(call.parsed_arguments, Box)


def test_items_reach_the_template_as_messages(daemon, client):
    thought = [{"type": "reasoning_text", "text": "Hm"}]
    call = {"type": "function_call", "name": "order", "arguments": ARGUMENTS}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": text} for text in "AB"]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": thought},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait"}]},
        call | {"call_id": "1"},
        call | {"call_id": "2"},
        {"type": "function_call_output", "call_id": "1", "output": "Yes"},
        {
            "type": "function_call_output",
            "call_id": "2",
            "output": [{"type": "input_text", "text": "No"}],
        },
    ]
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "A\nB"},
        {
            "role": "assistant",
            "reasoning_content": "Hm",
            "content": "Wait",
            "tool_calls": [CHAT_CALL] * 2,
        },
        {"role": "tool", "tool_call_id": "1", "content": "Yes"},
        {"role": "tool", "tool_call_id": "2", "content": "No"},
    ]
    prompt = render(messages, tools=CHAT_TOOLS, reasoning_effort="low")
    fields = {"instructions": "Be brief", "tools": TOOLS, "reasoning": {"effort": "low"}}
    assert_prompt(daemon, client, prompt, input=items, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_brings_its_conversation_but_not_its_instructions(
    daemon, client, stream
):
    fields = {"tools": TOOLS, "extra_body": calling_then_answering()}
    first = client.responses.create(input="Hi", instructions="Once", stream=stream, **fields)
    first = list(first)[-1].response if stream else first
    [call] = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    second = client.responses.create(previous_response_id=first.id, input=[result], **fields)
    assert (second.output_text, second.previous_response_id) == (TEXT, first.id)
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [CHAT_CALL]},
        {"role": "tool", "tool_call_id": call.call_id, "content": "Done"},
        {"role": "assistant", "content": TEXT},
        {"role": "user", "content": "Thanks"},
    ]
    assert_prompt(daemon, client, render(messages), previous_response_id=second.id, input="Thanks")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_fetched_as_it_was_sent_until_it_is_deleted(daemon, client, stream):
    fields = {"tools": TOOLS, "metadata": {"a": "é"}, "extra_body": saying(*THINK, *CALL)}
    sent = client.responses.create(input="Hi", stream=stream, **fields)
    sent = list(sent)[-1].response if stream else sent
    assert client.responses.retrieve(sent.id) == sent
    with pytest.raises(openai.BadRequestError, match="streamed again"):
        client.responses.retrieve(sent.id, stream=True)
    with pytest.raises(openai.NotFoundError, match="no route"):
        client.responses.input_items.list(sent.id)
    assert daemon.post(f"{PATH}/{sent.id}").headers["Allow"] == "GET,DELETE"

    later = client.responses.create(previous_response_id=sent.id, input="So", max_output_tokens=1)
    client.responses.delete(sent.id)
    for use in client.responses.retrieve, client.responses.delete:
        with pytest.raises(openai.NotFoundError, match="no stored response"):
            use(sent.id)
    assert client.responses.retrieve(later.id) == later


def test_a_reference_stands_for_a_stored_item_and_input_can_be_counted(daemon, client):
    question = {"role": "user", "content": "Hi " * 30}
    first = client.responses.create(input=[question], tools=TOOLS, extra_body=saying(*THINK, *CALL))
    thought, call = first.output
    items = [question, {"type": "item_reference", "id": thought.id}, {"id": call.id}]
    said = {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [CHAT_CALL]}
    prompt = render([question, said])
    assert_prompt(daemon, client, prompt, input=items)
    count = daemon.post("/tokenize", {"prompt": prompt}).ok()["count"]
    for fields in {"input": items}, {"previous_response_id": first.id}:
        assert client.responses.input_tokens.count(**fields).input_tokens == count
    with pytest.raises(openai.NotFoundError, match="no stored item"):
        client.responses.create(input=[question, {"id": call.id + "0"}])
    many = daemon.tcp("sesame").post(PATH, {"input": [{"id": call.id}] * 30_000})
    assert (many.status, "send the items themselves" in many.text) == (400, True)


def test_a_stored_response_exists_only_for_its_key(daemon):
    tenant = daemon.post("/admin/keys", {"name": "keeper", "adapters": "a"}).ok()["key"]
    callers = [daemon, *map(daemon.tcp, ["sesame", "other", "admin", tenant])]
    body = {"input": "Hi", "max_output_tokens": 1, "request_id": "chosen"}
    for owner in callers:
        response = owner.post(PATH, body | saying(*ANSWER)).ok()
        stored, item = response["id"], response["output"][0]["id"]
        for request in [
            ("POST", PATH, body | {"previous_response_id": stored}),
            ("POST", PATH, body | {"input": [{"type": "item_reference", "id": item}]}),
            ("GET", f"{PATH}/{stored}"),
            ("DELETE", f"{PATH}/{stored}"),
        ]:
            statuses = [caller.request(*request).status for caller in callers]
            assert statuses == [200 if caller is owner else 404 for caller in callers]
        assert "chosen" not in stored
    unstored = daemon.post(PATH, body | {"store": False}).ok()["id"]
    error = daemon.post(PATH, body | {"previous_response_id": unstored}).json()["error"]
    assert (error["code"], error["param"]) == (404, "previous_response_id")


def test_what_cannot_be_honoured_is_refused_by_name(daemon):
    image = {"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    bad_schema = {"type": "json_schema", "name": "n", "schema": {"type": "box"}}
    for fields, param, named in [
        ({"tools": [*TOOLS, {"type": "web_search"}]}, "tools", "tools[1]: a tool of type 'web_s"),
        ({"tools": [TOOLS[0] | {"defer_loading": True}]}, "tools", "defer_loading"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"input": [image]}, "input", "input_image"),
        ({"input": [{"type": "item_reference"}]}, "input", "input[0]: id is required"),
        ({"input": [sealed]}, "input", "encrypted_content"),
        ({"input": []}, "input", "at least one"),
        ({"input": "a" * 2**23, "metadata": {"a": "a" * 2**23}}, "input", "store: false"),
        ({"background": True}, "background", "background"),
        ({"conversation": "c"}, "conversation", "conversation"),
        ({"truncation": "auto"}, "truncation", "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"text": {"verbosity": "low"}}, "text", "text.verbosity"),
        ({"text": {"format": bad_schema}}, "text.format", "type must be"),
        ({"reasoning": {"effort": "all"}}, "reasoning.effort", "reasoning.effort"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "maximum context length"),
        ({"max_output_tokens": 1, "max_tokens": 2}, "max_tokens", "max_output_tokens"),
        ({"n": 2}, "n", "n is not"),
        ({"adapter_id": "a"}, "adapter_id", "adapter_id"),
    ]:
        error = daemon.post(PATH, {"input": "Hi"} | fields).json()["error"]
        assert (error["code"], error["param"]) == (400, param), named
        assert named in error["message"]
