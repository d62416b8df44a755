"""Tools, and what a model may write when it calls them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tests.support.grammar_driver import (
    ANALYSIS,
    CHANNELS,
    FUNCTOOLS,
    GEMMA,
    GEMMA_THOUGHT,
    GRANITE,
    GRANITE_THOUGHT,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_THINK,
    QWEN_XML,
    THINK_TAGS,
)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float | None = Field(None, gt=0, lt=90)


class Adopt(BaseModel):
    name: str = Field(max_length=6, description="What to call it")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


TOOLS = [
    {"type": "function", "function": {"name": "adopt", "parameters": Adopt.model_json_schema()}},
    {"type": "function", "function": {"name": "rest"}},
]

ARGUMENTS = '{"a": ["}\\"</tool_call>é", {"b": 1}]}'
CALL = f'{{"name": "adopt", "arguments": {ARGUMENTS}}}'
ADOPT, REST = ["adopt", ARGUMENTS], ["rest", "{}"]
TEXTS = [
    (HERMES, f"<tool_call>\n{CALL}\n</tool_call>", "", [ADOPT]),
    (
        HERMES,
        f'So <<tool_call>{CALL}</tool_call>\n<tool_call>{{"name":"rest"}}',
        "So <",
        [ADOPT, REST],
    ),
    (HERMES, f"<tool_call>{CALL}</tool_call>\nDone <b>", "Done <b>", [ADOPT]),
    (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "x"}</tool_call>', "", [["x", '{"a":1}']]),
    (HERMES, '<tool_call>{"name": "x", "arguments": "{}"}</tool_call>', "", [["x", "{}"]]),
    (HERMES, '<tool_call>{"name": "x", "arguments": {"cut', "", [["x", '{"cut']]),
    (HERMES, "<tool_call>\n{oops}\n</tool_call>", None, []),
    (HERMES, f"a <tool_call> is {CALL} <tool", None, []),
    (MISTRAL, f'[TOOL_CALLS] [{CALL}, {{"name": "rest", "id": "a"}}]', "", [ADOPT, REST]),
    (MISTRAL, f"Sure.[TOOL_CALLS][{CALL}]\n\nMore [1]", "Sure.More [1]", [ADOPT]),
    (MISTRAL, f"[{CALL}]", None, []),
    (GRANITE, f'So <|<|tool_call|>[{CALL}, {{"name": "rest"}}]', "So <|", [ADOPT, REST]),
    (GRANITE, '<tool_call> [{"arguments": {"a": 1}, "name": "x"}]', "", [["x", '{"a":1}']]),
    (GRANITE, f"<|tool_call|>[{CALL}]<|/tool_call|>Done", "Done", [ADOPT]),
    (GRANITE, f"<tool_call|>[{CALL}] <|tool_call>[{CALL}]", None, []),
    (FUNCTOOLS, f'Ok ffunctools[{CALL}, {{"name": "rest"}}]fine', "Ok ffine", [ADOPT, REST]),
    (FUNCTOOLS, "import functools; functools[0]", None, []),
    (
        LLAMA,
        f'\n{CALL}; {{"type": "function", "name": "rest", "parameters": {{}}}}',
        "",
        [ADOPT, REST],
    ),
    (LLAMA, ' {"name": "Bob", "parameters": {"age": 3}}', None, []),
    (LLAMA, f"Use {CALL}", None, []),
    (LLAMA, '{"name": "ado', None, []),
]

# Replies as models write them, which is not always as templates do: the formats, a text, its parts.
TAGGED = f"<tool_call>{CALL}</tool_call>"
CALLED = ["call", *ADOPT]
REPLIES: list[tuple[int, int, str, list[list[str]]]] = [
    (
        GRANITE_THOUGHT,
        GRANITE,
        f"Here is my thought process:\nHere {TAGGED}\n\nHere is my response:\n\nYes",
        [["reasoning", f"Here {TAGGED}"], ["text", "Yes"]],
    ),
    (
        THINK_TAGS,
        HERMES,
        f'<think>Maybe {TAGGED} No.</think><tool_call>{{"name": "rest"}}',
        [["reasoning", f"Maybe {TAGGED} No."], ["call", *REST]],
    ),
    (
        THINK_TAGS,
        HERMES,
        f"\n<think>\nCut {TAGGED}\n</thi",
        [["reasoning", f"Cut {TAGGED}\n</thi"]],
    ),
    (
        THINK_TAGS,
        HERMES,
        f"So <<think>{TAGGED}</think>no",
        [["text", "So <"], ["reasoning", TAGGED], ["text", "no"]],
    ),
    (
        THINK_TAGS,
        HERMES,
        f"<think>a</think>\n<think>{TAGGED}</think>",
        [["reasoning", "a"], ["reasoning", TAGGED]],
    ),
    (
        THINK_TAGS,
        HERMES,
        "<think>\n\n</think>\n\nUse <think>, </think>",
        [["text", "Use <think>, </think>"]],
    ),
    (
        THINK_TAGS,
        HERMES,
        '<tool_call>{"name": "x", "arguments": {"a": "<think>"}}',
        [["call", "x", '{"a": "<think>"}']],
    ),
    (THINK_TAGS, HERMES, " \n<thin", [["text", " \n<thin"]]),
    (THINK_TAGS, LLAMA, f"<think>{CALL}</think>{CALL}", [["reasoning", CALL], CALLED]),
    (
        MISTRAL_THINK,
        MISTRAL,
        f"[THINK][TOOL_CALLS][{CALL}][/THINK]No",
        [["reasoning", f"[TOOL_CALLS][{CALL}]"], ["text", "No"]],
    ),
    (
        THINK_TAGS,
        QWEN_XML,
        "<tool_call><function=adopt><parameter=name>007</parameter><parameter=n>7</parameter></tool_call>",
        [["call", "adopt", '{"name": "007", "n": 7}']],
    ),
    (
        THINK_TAGS,
        QWEN_XML,
        "<tool_call>\n<function=adopt>\n<parameter=name>\nRe",
        [["cut", "adopt", '{"name": "Re']],
    ),
    (THINK_TAGS, QWEN_XML, "A\n\n<tool_call> tag\n", [["text", "A\n\n<tool_call> tag\n"]]),
    (
        GEMMA_THOUGHT,
        GEMMA,
        '<|tool_call>call:x{a: "b}", c :[1, null,],d:word,e}<tool_call|>',
        [["call", "x", '{"a": "b}", "c": [1, null], "d": "word", "e": null}']],
    ),
    (
        GEMMA_THOUGHT,
        GEMMA,
        '<|channel>thought\n<|tool_call>call:x{}<channel|><|tool_call>call:y{a:<|"|>b',
        [["reasoning", "<|tool_call>call:x{}"], ["cut", "y", '{"a": "b']],
    ),
    (
        ANALYSIS,
        CHANNELS,
        "<|channel|>analysis<|message|>a to=functions.x<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>b<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.rest <|constrain|>json<|message|>{}",
        [["reasoning", "a to=functions.x"], ["text", "b"], ["call", *REST]],
    ),
    (
        ANALYSIS,
        CHANNELS,
        "<|channel|>analysis to=python<|message|>1<|end|><|start|>assist",
        [["reasoning", "1"]],
    ),
    (ANALYSIS, CHANNELS, "No header <|e", [["text", "No header <|e"]]),
]
