"""Data sets for `loractl eval`, and the versions whose losses on them are recorded."""

import shutil
from pathlib import Path
from typing import Any

from tests.oracle.cases import plain_adapters
from tests.oracle.tiny import Tiny

Row = dict[str, Any]

# Like those of reasoning models, it leaves the reasoning of earlier turns out.
FORGETFUL_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start|>{{ message.role }}\n"
    "{{ message.content if loop.last else message.content.split('</think>')[-1] }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_PAIRS = (
    ("Say it:", " the cat is on the mat"),
    ("Count", " 1, 2, 3; then stop "),
    ("Quote him:", ' "no", he said'),
    ("Two lines\nof prompt:", "\nand two\n\nof answer"),
    ("Café, naïve, 東京?", " Oui 🙂"),
    ("Ends in a space: ", "the tokens merge"),
    ("Half a word: th", "e end"),
    ("Formula", "=SUM(A1:A2)"),
    ("Tab\there", "\tand|there"),
    ("x", "y"),
    ("A long one:", " over and over" * 12),
    ("JSON:", ' {"a": [1, 2]}'),
)


def _say(role: str, content: str, **others: Any) -> Row:
    return {"role": role, "content": content, **others}


DATA: dict[str, list[Row]] = {
    "completions": [{"prompt": prompt, "completion": answer} for prompt, answer in _PAIRS],
    # Each answer has as many tokens, so the plain paired t-test applies.
    "even": [{"prompt": f"{i} squared:", "completion": f"{i * i}"} for i in range(10, 23)],
    "texts": [{"text": prompt + answer} for prompt, answer in _PAIRS[:5]],
    "conversations": [
        {"messages": [_say("user", "Hello"), _say("assistant", "Hi there")]},
        {
            "messages": [
                _say("system", "Be brief."),
                _say("user", "Two and two?"),
                _say("assistant", "<think>add them</think>Four"),
                _say("user", "And one more?"),
                _say("assistant", "<think>one on top</think>Five"),
            ]
        },
        {
            "messages": [
                _say("user", "Name a colour"),
                _say("assistant", "Potato", weight=0),
                _say("user", "Try again"),
                _say("assistant", "Green"),
                _say("user", "Thanks"),
            ]
        },
    ],
}

# Data sets whose answers are the start of the first version's own, by that many tokens.
OWN_ANSWERS = {"answers": 3, "digits": 1}


def versions(tiny: Tiny) -> dict[str, Path]:
    plain = plain_adapters(tiny, "llama3")
    forgetful = tiny.model().parent / "forgetful"
    if not forgetful.exists():
        shutil.copytree(plain["r16"], forgetful)
        (forgetful / "chat_template.jinja").write_text(FORGETFUL_TEMPLATE)
    return {"first": plain["r5"], "second": plain["r8-rslora"], "forgetful": forgetful}
