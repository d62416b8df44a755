"""The parsers of reasoning and calls, and the grammars of calls, against published templates."""

import json
import random
from functools import cache

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tests.support.grammar_driver import FUNCTOOLS, GEMMA, GRANITE, QWEN_XML, ask, is_valid
from tests.support.real_data import REAL_DATA
from tests.support.samples.tool_calls import REPLIES, TEXTS, TOOLS, Adopt

# Each template's file, and the tokens that end a reply.
TEMPLATES = {
    "qwen3": ("chat-templates/qwen3", ["<|im_end|>\n"]),
    "qwen3.5": ("newer-models/qwen3.5", ["<|im_end|>\n"]),
    "gemma4": ("newer-models/gemma4", ["<|tool_response>", "<turn|>\n"]),
    "gpt-oss": ("newer-models/gpt-oss", ["<|call|>", "<|return|>"]),
    "ministral3": ("newer-models/ministral3-reasoning", ["</s>"]),
    "qwen2.5": ("chat-templates/qwen2.5", ["<|im_end|>\n"]),
    "mistral-v0.3": ("chat-templates/mistral-v0.3", ["</s>"]),
    "llama3.1": ("chat-templates/llama3.1", ["<|eot_id|>"]),
}
THINKERS = list(TEMPLATES)[:5]
ORDER = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "boxes": {"type": "integer"},
        "Weight": {"type": "number"},
        "urgent": {"type": "boolean"},
        "size": {"$ref": "#/$defs/Size"},
        "note": {"anyOf": [{"type": "string", "maxLength": 60}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "extra": {"type": "object"},
    },
    "required": ["code"],
    "$defs": {"Size": {"enum": ["1", "true"]}},
}
PIECES = [
    "a",
    "é😀",
    " ",
    "\n",
    '"',
    "\\",
    "{",
    "}",
    "]",
    ",",
    ":",
    "<",
    "<|",
    "</",
    "[",
    "007",
    "\t",
]


def tool(name, schema, **more):
    function = {"name": name, "description": "", "parameters": schema} | more
    return {"type": "function", "function": function}


@cache
def source(name):
    path = REAL_DATA / f"{TEMPLATES[name][0]}.jinja"
    if not path.exists():
        pytest.skip("the real templates are not here")
    return path.read_text()


@cache
def template(name):
    """Set up as transformers does it."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    jinja.filters["tojson"] = lambda value, **more: json.dumps(value, ensure_ascii=False, **more)
    jinja.globals |= {"strftime_now": str, "bos_token": "<s>", "eos_token": "</s>"}
    return jinja.from_string(source(name), {"enable_thinking": True})


def spoken(name, reasoning, text, calls):
    """The prompt, and what the template writes after it for such a message."""
    message = {"role": "assistant", "content": text}
    if reasoning and name == "ministral3":
        thought = {"type": "thinking", "thinking": reasoning}
        message["content"] = [thought, {"type": "text", "text": text}]
    elif reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        message["tool_calls"] = [
            {"id": "abcdefghi", "function": {"name": "order", "arguments": arguments}}
            for arguments in calls
        ]
    question = [{"role": "user", "content": "Is <think> a tag?"}]
    prompt = template(name).render(messages=question, add_generation_prompt=True)
    whole = template(name).render(messages=[*question, message])
    whole = whole.removesuffix("<|start_header_id|>assistant<|end_header_id|>\n\n")
    assert whole.startswith(prompt)
    [end] = [end for end in TEMPLATES[name][1] if whole.endswith(end)]
    reply = whole[len(prompt) : -len(end)]
    # Decoding drops the space that a SentencePiece text starts with.
    return prompt, reply.removeprefix(" ") if name == "mistral-v0.3" else reply


def any_text(rng, *more):
    return "".join(rng.choices([*PIECES, *more], k=rng.randrange(8)))


def any_arguments(rng):
    values = {
        "code": rng.choice(["007", "true", "None", "[1]", any_text(rng, "<think>")]),
        "boxes": rng.randrange(-9, 900),
        "Weight": rng.choice([2, -0.5, 1e-07]),
        "urgent": rng.random() < 0.5,
        "size": rng.choice(["1", "true"]),
        "note": rng.choice([None, "12", any_text(rng)]),
        "tags": [any_text(rng) for _ in range(rng.randrange(3))],
        "extra": rng.choice([{}, {"a": [None, True, {"b-c": any_text(rng)}, []], "d": 1}]),
    }
    return {key: value for key, value in values.items() if key == "code" or rng.random() < 0.6}


def any_message(rng, name):
    """Reasoning, text and calls, in a mix that the template has a place for."""
    most = 1 if name in ("gpt-oss", "llama3.1") else 3
    calls = [any_arguments(rng) for _ in range(rng.randrange(most + 1))]
    text = f"So{any_text(rng)}."
    if calls and (name not in ("qwen3", "qwen3.5", "ministral3", "gemma4") or rng.random() < 0.5):
        text = ""
    marks = ["<tool_call>", "[TOOL_CALLS]a[ARGS]{}", "<|tool_call>call:a{}", " to=functions.a"]
    thinks = name in THINKERS and (calls or name != "gemma4") and rng.random() < 0.8
    return f"Hm{any_text(rng, *marks)}." if thinks else "", text, calls


def message_of(parts):
    assert all(part[0] != "cut" for part in parts)
    reasoning, text = ("".join(p[1] for p in parts if p[0] == k) for k in ("reasoning", "text"))
    return reasoning, text, [json.loads(part[2]) for part in parts if part[0] == "call"]


def cuts(rng, text):
    places = sorted(rng.choices(range(len(text) + 1), k=5))
    pieces = [text[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]
    return [[text], list(text), pieces]


def test_calls_in_json_are_found_however_the_text_is_cut(tiny):
    questions = [
        {"format": family, "tools": TOOLS, "pieces": pieces}
        for family, text, _, _ in TEXTS
        for pieces in ([text], list(text))
    ]
    answers = ask(tiny.model(), questions)
    for (_, text, content, calls), whole, cut in zip(
        TEXTS, answers[::2], answers[1::2], strict=True
    ):
        assert whole == cut
        found = "".join(part[1] for part in whole if part[0] == "text")
        assert found == (text if content is None else content)
        assert [part[1:] for part in whole if part[0] != "text"] == calls


def test_nothing_inside_reasoning_is_a_call_and_untidy_replies_lose_nothing(tiny):
    questions = [
        {"thinking": thinking, "format": family, "tools": TOOLS, "pieces": pieces}
        for thinking, family, text, _ in REPLIES
        for pieces in ([text], list(text))
    ]
    assert ask(tiny.model(), questions) == [parts for *_, parts in REPLIES for _ in range(2)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_renders_parses_back_wherever_it_is_cut(tiny, name):
    rng = random.Random(name)
    messages = [any_message(rng, name) for _ in range(25)]
    common = {"template": source(name), "tools": [tool("order", ORDER)]}
    questions = []
    for message in messages:
        prompt, reply = spoken(name, *message)
        questions += [common | {"prompt": prompt, "pieces": pieces} for pieces in cuts(rng, reply)]
    answers = ask(tiny.model(), questions)
    assert answers[::3] == answers[1::3] == answers[2::3]
    for (reasoning, text, calls), parts in zip(messages, answers[::3], strict=True):
        found = message_of(parts)
        # As text, since True == 1 in Python.
        assert json.dumps(found, sort_keys=True) == json.dumps(
            [reasoning, text, calls], sort_keys=True
        )


@pytest.mark.parametrize("name", THINKERS[1:])
def test_grammars_take_the_calls_that_a_template_renders_and_no_invalid_one(tiny, name):
    rng = random.Random(name)
    valid = [any_arguments(rng) for _ in range(10)]
    invalid = [
        {},
        {"code": "a", "boxes": "many"},
        {"code": "a", "size": "2"},
        {"code": "a", "b": 1},
    ]
    invalid += [{"code": "a", "note": "x" * 61}, {"code": "a", "tags": [1]}]
    texts = [spoken(name, "", "", [call])[1].split("</think>\n\n")[-1] for call in valid + invalid]
    strict = {"template": source(name), "tools": [tool("order", ORDER, strict=True)]}
    loose = strict | {"tools": [tool("other", {}, strict=True), tool("order", ORDER)]}
    outputs = {"outputs": [list(text.encode()) for text in texts]}
    # gpt-oss names the channel before the recipient, and its template after it.
    lead = b"<|channel|>commentary" * (name == "gpt-oss")
    forced = {"forced": True, "outputs": [[*lead, *text.encode()] for text in texts]}
    answers = ask(tiny.model(), [strict | outputs, strict | forced, loose | outputs])
    expected = [True] * len(valid) + [False] * len(invalid)
    assert [answer["accepted"] for answer in answers] == [expected, expected, [True] * len(texts)]


@pytest.mark.parametrize("name", THINKERS[1:])
def test_whatever_a_forced_call_says_parses_to_valid_arguments(tiny, name):
    short = {"type": "string", "maxLength": 2}
    properties = {
        "digits": {"type": "string", "pattern": "^[0-9]{1,2}$"},
        "either": {"anyOf": [{"enum": ["1", "true"]}, {"type": "integer", "minimum": 10}]},
        "maybe": {"type": ["string", "null"], "maxLength": 2},
        "a key": {"type": "array", "items": short, "maxItems": 2, "uniqueItems": True},
        "map": {"additionalProperties": {"type": "boolean"}, "propertyNames": short},
    }
    properties |= Adopt.model_json_schema()["properties"]
    schema = Adopt.model_json_schema() | {"properties": properties, "required": list(properties)}
    common = {"template": source(name), "forced": True}
    common["tools"] = [tool("odd", schema)]
    [walk] = ask(tiny.model(), [common | {"walk": 5000}])
    answers = ask(tiny.model(), [common | {"pieces": [text]} for text in walk["texts"][:40]])
    assert len(answers) >= 5
    for [[kind, called, arguments]] in answers:
        assert (kind, called) == ("call", "odd")
        assert is_valid(schema, arguments), arguments


def test_xml_takes_a_list_or_a_dict_as_python_prints_it_unless_it_may_be_a_string(tiny):
    rng = random.Random(1)
    odd = ["'", "True", "\x01", "\x85", "\u2028", "\U000e0001"]
    calls = [
        {
            "code": "['a']",
            "tags": [any_text(rng, *odd)],
            "extra": {any_text(rng, *odd): [None, True]},
        }
        for _ in range(40)
    ]
    calls.append({"tags": "['never closed]"})
    texts = [
        "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in call.items())
        for call in calls
    ]
    common = {"format": QWEN_XML, "tools": [tool("order", ORDER)]}
    questions = [common | {"pieces": [f"<tool_call><function=order>{t}</function>"]} for t in texts]
    assert [message_of(parts)[2] for parts in ask(tiny.model(), questions)] == [[c] for c in calls]


def test_gemma_writes_unique_items_in_its_own_quotes(tiny):
    def call(key, *items):
        listed = ",".join(f'<|"|>{i}<|"|>' if isinstance(i, str) else str(i) for i in items)
        return f"<|tool_call>call:tag{{{key}:[{listed}]}}<tool_call|>"

    properties = {
        "free": {"type": "array", "uniqueItems": True},
        "listed": {"type": "array", "uniqueItems": True, "items": {"enum": ["a", "ab"]}},
    }
    valid = [call("free", "a", "ab", 'b", a', "", "<|", "1", 1), call("listed", "ab", "a")]
    invalid = [call("free", text, "b", text) for text in ("a", "", 'b", a', "<|", 1)]
    invalid += [call("listed", "a", "a"), call("free", "a").replace('<|"|>', '"')]
    question = {"format": GEMMA, "forced": True, "tools": [tool("tag", {"properties": properties})]}
    outputs = [list(text.encode()) for text in valid + invalid]
    [answer] = ask(tiny.model(), [question | {"outputs": outputs}])
    assert answer["accepted"] == [True] * len(valid) + [False] * len(invalid)


@pytest.mark.parametrize(
    ("family", "marker"),
    [(GRANITE, "<|tool_call|>["), (GRANITE, "<tool_call>["), (FUNCTOOLS, "functools[")],
)
def test_a_strict_tool_binds_each_call_of_a_list(tiny, family, marker):
    good, bad = (json.dumps({"name": "order", "arguments": {"code": code}}) for code in ("a", 1))
    texts = {
        f"<|<t f{marker}{good}, {good}]": True,
        f"<tool_call|> <|tool_call> {bad}": True,
        f"So <{marker}{bad}]": False,
        f"{marker}{good}, {bad}]": False,
        f"{marker}{good}]{marker}{bad}]": False,
    }
    question = {"format": family, "tools": [tool("order", ORDER, strict=True)]}
    [answer] = ask(tiny.model(), [question | {"outputs": [list(t.encode()) for t in texts]}])
    assert answer["accepted"] == list(texts.values())


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "llama3.1"])
def test_beside_a_schema_a_reply_is_either_its_answer_or_calls(tiny, name):
    def said(text, *calls):
        reply = spoken(name, "", text, list(calls))[1].split("</think>\n\n")[-1]
        if name == "mistral-v0.3":  # Its template adds the id that the server gave.
            return reply.replace(', "id": "abcdefghi"', "")
        return "<|channel|>commentary" + reply if calls and name == "gpt-oss" else reply

    marks = '<tool_call>{"name": "a"} [TOOL_CALLS][{"name": "a"}] a[ARGS]{} <|tool_call>call:a{}'
    answer, call = json.dumps([marks, "<tool_call><function=a></function>"]), {"code": "007"}
    texts = [said(answer), said("", call), said("Hi"), said("[1]"), said("", {"boxes": 1})]
    question = {"template": source(name), "tools": [tool("order", ORDER, strict=True)]}
    question["answer"] = {"type": "array", "items": {"type": "string"}}
    grammar, *replies = ask(
        tiny.model(),
        [question | {"outputs": [list(text.encode()) for text in texts]}]
        + [question | {"pieces": list(text)} for text in texts[:2]],
    )
    assert grammar["accepted"] == [True, True, False, False, False]
    assert list(map(message_of, replies)) == [("", answer, []), ("", "", [call])]
