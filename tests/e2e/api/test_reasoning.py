"""Reasoning in chat completions, and grammars that wait for it, through the `openai` package."""

import json
import re
import shutil

import openai
import pytest

from tests.oracle.tokenizer import END
from tests.support.daemon import BASE, Daemon
from tests.support.real_data import REAL_DATA
from tests.support.scripted_model import ScriptedModel

CONSIDERED = 'Maybe <tool_call>{"name": "order", "arguments": {"boxes": 900}}</tool_call> No.'
MADE = '<tool_call>{"name": "order", "arguments": {"boxes": 9}}</tool_call>'
WRONG = '<tool_call>{"name": "order", "arguments": {"boxes": '
SPECIAL = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<|channel>", "<channel|>", '<|"|>']
SPECIAL += ["<|tool_call>", "<tool_call|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
PIECES = [
    "<thi",
    "nk>\n",
    CONSIDERED,
    "\n</th",
    "ink>\n\n",
    "ink>No",
    MADE,
    "Hmm",
    "Yes",
    "thought\n",
]
PIECES += ["<think>Well</think>", WRONG, '"many"}}', "9}}", "analysis", *SPECIAL]
SCHEMA = {"properties": {"boxes": {"const": 9}, "to": {"const": "Al"}}, "required": ["boxes"]}
FULL = SCHEMA | {"required": ["boxes", "to"]}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": FULL}}]

# Short templates with the markers that name a syntax. Each but the first is an adapter's.
PLAIN = "{{ tools[0].function.name if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
THINKS = PLAIN + "{# <think> <tool_call> #}"
TEMPLATES = {
    "plain": PLAIN,
    "xml": THINKS + "{# <parameter= #}{{ '<think>' if add_generation_prompt }}"
    "{{ '</think>' if enable_thinking is false }}",
    "mistral": PLAIN + "{# [THINK] [ARGS] #}",
    "gemma": PLAIN + "{# <|channel> <|tool_call> #}",
    "channels": PLAIN + "{# <|channel|> #}",
    "granite": PLAIN + "{# <|tool_call|> #}",
    "phi": "{% for message in messages %}{{ message.content }}"
    "{{ '<|tool|>' + message['tools'] + '<|/tool|>' if 'tools' in message }}{% endfor %}",
}
PUBLISHED = {
    "qwen3.5": "<think>\nWhy\n</think>\n\nSo",
    "gemma4": "<|channel>thought\nWhy\n<channel|>",
    "gpt-oss": "<|channel|>analysis<|message|>Why\n\nSo<|end|>",
    "ministral3-reasoning": "[THINK]Why[/THINK]So[TOOL_CALLS]",
}
# How each starts to think, and what the model wants to say next.
OPENINGS = {
    BASE: ["<thi", "nk>\n"],
    "xml": [],
    "mistral": ["[THINK]"],
    "gemma": ["<|channel>", "thought\n"],
    "channels": ["<|channel|>", "analysis", "<|message|>"],
}


class Chat:
    def __init__(self, daemon, model):
        self.daemon, self.model = daemon, model
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{daemon.port}/v1",
            api_key="none",
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def reply(self, *script, model=BASE, messages=({"role": "user", "content": "?"},), **extra):
        """Reasoning, content, calls and reasoning tokens, which a stream must agree on."""
        request = self.model.saying(*script) | {"model": model, "messages": messages}
        request["extra_body"] |= {"max_tokens": 200} | extra
        whole = self.client.chat.completions.create(**request)
        options = {"include_usage": True}
        with self.client.chat.completions.stream(**request, stream_options=options) as stream:
            streamed = stream.until_done().current_completion_snapshot
        assert summary(streamed) == summary(whole)
        return summary(whole)


def summary(reply):
    message, details = reply.choices[0].message, reply.usage.completion_tokens_details
    calls = [json.loads(call.function.arguments) for call in message.tool_calls or []]
    reasoning = getattr(message, "reasoning", None)
    return reasoning, message.content or "", calls, details and details.reasoning_tokens


@pytest.fixture(scope="module")
def chat(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoning")
    model = ScriptedModel(tiny, folder / "model", PIECES, SPECIAL)
    published = {name: REAL_DATA / f"newer-models/{name}.jinja" for name in PUBLISHED}
    templates = TEMPLATES | {name: p.read_text() for name, p in published.items() if p.exists()}
    for name, template in templates.items():
        shutil.copytree(tiny.adapter("a"), folder / name)
        (folder / name / "chat_template.jinja").write_text(template)
    flags = ["--chat-template", THINKS, "--lora-modules", *(f"{n}={folder / n}" for n in templates)]
    with Daemon(model.folder, "--listen", "127.0.0.1:0", *flags) as daemon:
        chat = Chat(daemon, model)
        with chat.client:
            yield chat


@pytest.mark.parametrize("parallel", [True, False])
def test_a_call_that_the_model_only_considered_is_not_made(chat, parallel):
    script = [CONSIDERED, "\n</th", "ink>\n\n", MADE]
    begun = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>"}]
    fields = {"tools": TOOLS, "parallel_tool_calls": parallel, "continue_final_message": True}
    assert chat.reply(*script, messages=begun, **fields)[:3] == (CONSIDERED, "", [{"boxes": 9}])


def test_reasoning_leaves_the_content_and_is_counted(chat):
    script = ["[THINK]", "Hmm", CONSIDERED, "[/THINK]", "Yes"]
    assert chat.reply(*script, model="mistral") == ("Hmm" + CONSIDERED, "Yes", [], 2)
    assert chat.reply(*script, model="mistral", include_reasoning=False) == (None, "Yes", [], 2)
    assert chat.reply(*script, model="mistral", max_tokens=2) == ("Hmm", "", [], 1)
    assert chat.reply("<thi", "nk>\n", CONSIDERED, tools=TOOLS) == (CONSIDERED, "", [], 1)
    assert chat.reply("Yes") == (None, "Yes", [], 0)


def test_a_prompt_can_open_the_block_or_close_it(chat):
    assert chat.reply("Hmm", "\n</th", "ink>No", model="xml")[:2] == ("Hmm", "No")
    assert chat.reply("Hmm", model="xml", reasoning_effort="none") == (None, "Hmm", [], 0)


def test_without_reasoning_in_the_template_all_is_content(chat):
    script = ["<think>Well</think>", "Yes"]
    assert chat.reply(*script, model="plain") == (None, "".join(script), [], None)


@pytest.mark.parametrize("model", OPENINGS)
@pytest.mark.parametrize("budget", [0, 1])
def test_a_budget_ends_the_thinking_and_then_a_schema_or_a_forced_call_applies(chat, model, budget):
    script = [*OPENINGS[model], "Hmm", "Yes"]
    fields = {"model": model, "thinking_token_budget": budget}
    thought, arguments = "Hmm" if budget else None, {"boxes": 9, "to": "Al"}
    answer = "Yes" if budget else "HmmYes"
    assert chat.reply(*script, **fields) == (thought, answer, [], budget)

    schema = {"type": "json_schema", "json_schema": {"schema": FULL}}
    reasoning, content, _, _ = chat.reply(*script, **fields, response_format=schema)
    assert (reasoning, json.loads(content)) == (thought, arguments)
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    assert chat.reply(*script, **fields, **forced) == (thought, "", [arguments], budget)


def test_a_schema_holds_where_a_token_runs_past_the_marker_or_the_model_would_end(chat):
    fields = {"structured_outputs": {"choice": ["Yes"]}}
    assert chat.reply("Hmm", "\n</th", "ink>No", "ink>\n\n", model="xml", **fields)[:2] == (
        "Hmm",
        "Yes",
    )
    assert chat.reply("Hmm", model="xml", thinking_token_budget=3, **fields)[1:] == ("Yes", [], 3)
    assert chat.reply("Hmm", "Yes", **fields) == (None, "Yes", [], 0)


def test_a_strict_tool_binds_the_call_and_not_the_thinking(chat):
    tools = [
        {"type": "function", "function": {"name": "order", "parameters": SCHEMA, "strict": True}}
    ]
    script = ["<thi", "nk>\n", CONSIDERED]
    assert chat.reply(*script, tools=tools)[:3] == (CONSIDERED, "", [])
    script = ["<think>Well</think>", WRONG, '"many"}}', "9}}"]
    assert chat.reply(*script, tools=tools)[::2] == ("Well", [{"boxes": 9}])


@pytest.mark.parametrize(
    ("model", "marks"),
    [("gemma", ["<|tool_call>", '<|"|>', "<tool_call|>"]), ("mistral", ["[TOOL_CALLS]", "[ARGS]"])],
)
def test_a_forced_call_may_use_the_syntaxs_special_tokens(chat, model, marks):
    tokens = [chat.model.tokens[mark] for mark in marks]
    body = {"model": model, "messages": [{"role": "user", "content": "?"}], "tools": TOOLS}
    body |= {"tool_choice": "required", "temperature": 0, "return_token_ids": True}
    body["logit_bias"] = dict.fromkeys(tokens, 50) | {END: 100}
    [choice] = chat.daemon.post("/v1/chat/completions", body).ok()["choices"]
    assert set(tokens) <= set(choice["token_ids"])
    [call] = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"boxes": 9, "to": "Al"}


@pytest.mark.parametrize("name", PUBLISHED)
def test_earlier_reasoning_reaches_a_published_template(chat, name):
    if not (REAL_DATA / "newer-models").exists():
        pytest.skip("the real templates are not here")
    call = {"id": "1", "function": {"name": "order", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "reasoning": "Why", "content": "So", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    tokens = chat.daemon.post("/tokenize", {"model": name, "messages": messages}).ok()["tokens"]
    assert PUBLISHED[name] in chat.daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_takes_the_messages_and_tools_of_coding_agents(chat, name):
    if not (REAL_DATA / "newer-models").exists():
        pytest.skip("the real templates are not here")
    roles = ["system", "developer", "user", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": f"#{i}"} for i, role in enumerate(roles)]
    body = {"model": name, "messages": messages, "tools": TOOLS}
    tokens = chat.daemon.post("/tokenize", body).ok()["tokens"]
    prompt = chat.daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"]
    # Only Gemma's has a place for instructions amid the conversation.
    assert "".join(re.findall(r"#(\d)", prompt)) == ("0123456" if name == "gemma4" else "0152346")
    assert ("#2\n\n#3" in prompt) == (name == "ministral3-reasoning")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (BASE, "order?<tool_call>\n{CALL}\n</tool_call>done"),
        ("granite", "order?<|tool_call|>[{CALL}]done"),
        ("phi", "<|tool|>[{TOOL}]<|/tool|>?<|tool_call|>[{CALL}]<|/tool_call|>done"),
    ],
    ids=["hermes", "granite", "phi"],
)
def test_a_template_that_leaves_out_calls_gets_them_in_the_syntax_it_teaches(chat, name, expected):
    call = {"id": "1", "function": {"name": "order", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    body = {"model": name, "messages": messages, "tools": TOOLS}
    tokens = chat.daemon.post("/tokenize", body).ok()["tokens"]
    assert chat.daemon.post("/detokenize", {"tokens": tokens}).ok()["prompt"] == expected.format(
        CALL='{"name": "order", "arguments": {}}',
        TOOL=json.dumps(TOOLS[0]["function"], separators=(",", ":")),
    )
    one_call = {"tool_choice": "required", "parallel_tool_calls": False, "thinking_token_budget": 0}
    forced = chat.reply(model=name, tools=TOOLS, **one_call)
    assert forced[1:3] == ("", [{"boxes": 9, "to": "Al"}])
    assert chat.reply("Yes", model=name, tools=TOOLS)[1:3] == ("Yes", [])


@pytest.mark.parametrize(
    ("parser", "template", "expected"),
    [("none", THINKS, (None, "<think>Well</think>Yes")), ("deepseek_r1", PLAIN, ("Well", "Yes"))],
    ids=["off", "on"],
)
def test_the_option_overrides_the_template(chat, parser, template, expected):
    flags = ["--listen", "127.0.0.1:0", "--chat-template", template, "--reasoning-parser", parser]
    with Daemon(chat.model.folder, *flags) as daemon:
        other = Chat(daemon, chat.model)
        with other.client:
            assert other.reply("<think>Well</think>", "Yes")[:2] == expected
