"""What clients put in a chat reaches the prompt as vLLM hands it to transformers, or is refused."""

import json

import pytest
from tokenizers import Tokenizer, models

from tests.support.daemon import Daemon
from tests.support.real_data import REAL_DATA

CHAT = "/v1/chat/completions"
QWEN3 = REAL_DATA / "chat-templates/qwen3.jinja"
MISTRAL = REAL_DATA / "chat-templates/mistral-v0.3.jinja"

# One daemon serves them all: `chat_template_kwargs` picks the style.
STYLES = {
    "plain": "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}",
    "picky": "{% for m in messages if m.role in ['user', 'assistant'] %}"
    "{{ m.content }}{% endfor %}",
    "parts": "{% for m in messages %}{% for p in m.content %}<{{ p.text }}>"
    "{% endfor %}{% endfor %}",
    "tools": "{{ tools | tojson }}{{ documents }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}",
    "variables": "{{ messages[0].content }} {{ enable_thinking }} "
    "{{ reasoning_effort }} {{ mood }}",
    "numbers": "{{ messages[0].content }}{% for a in numbers %}{{ a }} {{ [a] | tojson }} "
    "{{ a is integer }} {{ a is number }} {% for b in numbers %}{{ [a < b, a == b] }}"
    "{% endfor %}{% endfor %}",
}
TEMPLATE = "".join(f"{{% if style == '{k}' %}}{v}{{% endif %}}" for k, v in STYLES.items())


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "say", "arguments": arguments}}
    return said("assistant", "", tool_calls=[call])


def tool(**parameters):
    return {"type": "function", "function": {"name": "say", "parameters": parameters}}


HELLO = said("user", "Hello")


@pytest.fixture(scope="module")
def daemon(tiny):
    defaults = ["--default-chat-template-kwargs", '{"enable_thinking": false, "mood": "calm"}']
    with Daemon(tiny.model(), "--chat-template", TEMPLATE, *defaults) as running:
        yield running


@pytest.fixture(scope="module")
def expected():
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    return lambda template, messages, **options: reference.apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True, **options
    )


def ask(daemon, style, messages, variables=None, **fields):
    body = {"messages": messages, "chat_template_kwargs": {"style": style} | (variables or {})}
    return daemon.post(CHAT, body | {"max_tokens": 1, "return_token_ids": True} | fields)


def prompt(daemon, *arguments, **fields):
    tokens = ask(daemon, *arguments, **fields).ok()["prompt_token_ids"]
    return daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"]


def refusal(daemon, *arguments, **fields):
    reply = ask(daemon, *arguments, **fields)
    assert reply.status == 400, reply.text
    return reply.json()["error"]


def lines(*parts):
    return [said("user", list(parts))]


# What a client sends, and what vLLM makes of it.
CONVERSATIONS = [
    ([said("developer", "Welsh."), HELLO], [said("system", "Welsh."), HELLO]),
    (
        [said("system", "Brief."), HELLO, said("developer", ""), said("developer", "Welsh.")],
        [said("system", "Brief.\n\nWelsh."), HELLO],
    ),
    (
        lines(
            *({"type": kind, "text": kind} for kind in ("text", "input_text", "output_text")),
            *({"type": kind, kind: kind} for kind in ("refusal", "thinking")),
            {"type": "tool_reference", "name": "say"},
        ),
        [said("user", "text\ninput_text\noutput_text\nrefusal\nthinking\nsay")],
    ),
    (lines("", "a", {"type": "text", "text": None}, "", "b"), [said("user", "a\nb")]),
    ([HELLO, said("assistant", None, refusal="No.")], [HELLO, said("assistant", "No.")]),
    (
        [said("system", "x-anthropic-billing-header: cch=1\nBrief."), HELLO],
        [said("system", "Brief."), HELLO],
    ),
    *(
        ([HELLO, calling(arguments)], [HELLO, calling({})])
        for arguments in ('{"text": "mi', " ", "", None, "[1]", "7", "1" * 30, [1])
    ),
    *(
        ([HELLO, calling(spell({"id": number}))], [HELLO, calling({"id": number})])
        for number in (12345678901234567890, -9223372036854776000, 10**40)
        for spell in (json.dumps, dict)
    ),
]


def test_messages_are_read_as_vllm_reads_them(daemon, expected):
    for sent, meant in CONVERSATIONS:
        assert prompt(daemon, "tools", sent) == expected(STYLES["tools"], meant), sent


def test_wide_numbers_keep_their_values_in_a_template(daemon, expected):
    tools = [tool(minimum=-9223372036854776000, enum=[2**63, 2**64, float("inf")])]
    assert prompt(daemon, "tools", [HELLO], tools=tools) == expected(
        STYLES["tools"], [HELLO], tools=tools
    )
    for numbers in [2**64, 2**64 + 1, 2.0**64], [-(2**63) - 1, -(10**30), 2**63 - 1]:
        assert prompt(daemon, "numbers", [HELLO], {"numbers": numbers}) == expected(
            STYLES["numbers"], [HELLO], numbers=numbers
        )


def test_a_wide_number_keeps_its_value_in_a_forced_call(daemon):
    tools = [tool(properties={"id": {"enum": [12345678901234567890]}}, required=["id"])]
    fields = {"tools": tools, "tool_choice": tools[0], "max_tokens": 200}
    [choice] = ask(daemon, "plain", [HELLO], **fields).ok()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"id": 12345678901234567890}


@pytest.mark.parametrize("role", ["system", "developer", "tool", "function", "narrator"])
def test_a_message_that_the_template_would_skip_is_refused(daemon, role):
    error = refusal(daemon, "picky", [HELLO, said(role, "Hello")])
    assert error["param"] == "messages"
    assert f"'{'system' if role == 'developer' else role}' message" in error["message"]


def test_a_template_gets_a_message_in_a_form_that_it_shows(daemon):
    assert prompt(daemon, "parts", [HELLO, said("assistant", "Hi")]) == "<Hello><Hi>"
    text = prompt(daemon, "plain", [calling('{"a": 1}')]).removeprefix("[assistant]")
    assert json.loads(text) == {"name": "say", "parameters": {"a": 1}}


def test_tools_and_documents_that_the_model_would_not_see_are_refused(daemon):
    documents = [("documents", [document]) for document in ({"text": "Notes"}, "Notes")]
    for field, value in ("tools", [tool()]), *documents:
        assert f"ignores {field}" in refusal(daemon, "plain", [HELLO], **{field: value})["message"]
        ask(daemon, "tools", [HELLO], **{field: value}).ok()
    for choice in "none", "required", {"type": "function", "function": {"name": "say"}}:
        ask(daemon, "plain", [HELLO], tools=[tool()], tool_choice=choice).ok()


@pytest.mark.parametrize(
    ("variables", "effort", "shown"),
    [
        ({}, None, "False  calm"),
        ({"enable_thinking": True, "mood": "sad"}, None, "True  sad"),
        ({"enable_thinking": None, "mood": "auto"}, None, "False  calm"),
        ({}, "low", "True low calm"),
        ({}, "none", "False none calm"),
        ({"enable_thinking": True}, "none", "True none calm"),
    ],
)
def test_a_variable_comes_from_the_request_then_its_effort_then_the_option(
    daemon, variables, effort, shown
):
    body = {"messages": [HELLO], "reasoning_effort": effort}
    body["chat_template_kwargs"] = {"style": "variables"} | variables
    for tokens in (
        daemon.post("/tokenize", body).ok()["tokens"],
        ask(daemon, "variables", **body).ok()["prompt_token_ids"],
    ):
        assert daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"] == f"Hello {shown}"


@pytest.mark.parametrize("value", ["{", "[]", '{"chat_template": "x"}'])
def test_bad_default_variables_stop_the_start(tiny, value):
    option = "--default-chat-template-kwargs"
    assert option in Daemon(tiny.model(), option, value).refusal()


def test_a_template_that_knows_the_developer_role_gets_it(tiny, serve):
    daemon = serve(tiny.model(), "--chat-template", "{# 'developer' #}" + STYLES["plain"])
    assert prompt(daemon, "", [HELLO, said("developer", "Welsh.")]) == (
        "[user]Hello[developer]Welsh."
    )


def test_qwen3_takes_a_developer_and_an_effort_of_none(tiny, serve, expected):
    if not QWEN3.exists():
        pytest.skip("the real templates are not here")
    daemon = serve(tiny.model(), "--chat-template", QWEN3)
    sent, meant = CONVERSATIONS[0]
    assert prompt(daemon, "", sent, reasoning_effort="none") == expected(
        QWEN3.read_text(), meant, enable_thinking=False
    )


def test_mistral_keeps_the_system_text_after_a_call(tiny, serve):
    """Its template shows that text only when the user speaks last."""
    if not MISTRAL.exists():
        pytest.skip("the real templates are not here")
    daemon = serve(tiny.model(), "--chat-template", MISTRAL)
    asked = [said("system", "Welsh."), said("user", "Hi"), said("assistant", "Yes?"), HELLO]
    call = calling("{}")
    call["tool_calls"][0]["id"] = "abcdefghi"
    answered = [*asked, call, said("tool", "Done", tool_call_id="abcdefghi")]
    before, after = (prompt(daemon, "", turn, tools=[tool()]) for turn in (asked, answered))
    assert "Welsh." in before and after.startswith(before) and "Done" in after
