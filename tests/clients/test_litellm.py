"""LiteLLM reaches lorad through each dialect that it can translate to."""

import json

import litellm
import pytest

from tests.support.agent import ANSWER, ORDER, TEXT, THINK, THOUGHT, calling_then_answering, saying

litellm.telemetry = False

HI = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": ORDER}]
PROVIDERS = {"hosted_vllm/a": "/v1", "anthropic/a": ""}

pytestmark = pytest.mark.parametrize("stream", [False, True])


def ask(url, model, stream, script, **fields):
    # LiteLLM sends Anthropic the arguments that it doesn't know, and takes no extra_body for it.
    if model.startswith("anthropic"):
        fields |= script | {"allowed_openai_params": ["logit_bias"]}
    else:
        fields |= {"extra_body": script}
    reply = litellm.completion(
        model,
        api_base=url + PROVIDERS[model],
        api_key="sesame",
        stream=stream,
        max_tokens=99,
        **fields,
    )
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0]


@pytest.mark.parametrize("model", PROVIDERS)
def test_a_tool_loop(url, model, stream):
    script = calling_then_answering()
    first = ask(url, model, stream, script, messages=[HI], tools=TOOLS)
    [call] = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("order", {"boxes": 9})
    assert first.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    second = ask(url, model, stream, script, messages=[HI, first.message, result], tools=TOOLS)
    assert (second.message.content, second.finish_reason) == (TEXT, "stop")


@pytest.mark.parametrize("model", PROVIDERS)
def test_thinking_is_apart_from_the_answer(url, model, stream):
    message = ask(url, model, stream, saying(*THINK, *ANSWER), messages=[HI]).message
    assert (message.reasoning_content, message.content) == (THOUGHT, TEXT)


def test_a_tool_loop_over_responses(url, stream):
    def respond(**fields):
        reply = litellm.responses(
            model="openai/a",
            api_base=f"{url}/v1",
            api_key="sesame",
            tools=[{"type": "function", **ORDER}],
            extra_body=calling_then_answering(),
            stream=stream,
            **fields,
        )
        return list(reply)[-1].response if stream else reply

    first = respond(input="Hi")
    [call] = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
    assert respond(input=[result], previous_response_id=first.id).output_text == TEXT


def test_a_chat_that_is_sent_as_a_response(url, stream):
    """On this path LiteLLM leaves the script out, so the call is forced."""
    schema = ORDER["parameters"] | {
        "properties": {"boxes": {"const": 9}},
        "additionalProperties": False,
    }
    reply = litellm.completion(
        "openai/responses/a",
        [HI],
        api_base=f"{url}/v1",
        api_key="sesame",
        tools=[{"type": "function", "function": ORDER | {"parameters": schema}}],
        tool_choice={"type": "function", "function": {"name": "order"}},
        temperature=0,
        stream=stream,
    )
    whole = litellm.stream_chunk_builder(list(reply)) if stream else reply
    [call] = whole.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("order", {"boxes": 9})
