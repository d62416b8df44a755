"""Tools, and what a model may write when it calls them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tests.support.grammar_driver import HERMES, LLAMA, MISTRAL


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
