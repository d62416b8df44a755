"""Talks to tests/drivers/grammar.c."""

import itertools
import json
import subprocess
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from tokenizers import Tokenizer

from tests.support.daemon import BUILD, TIMEOUT_S

SCHEMA, REGEX, CHOICE = 1, 2, 3
HERMES, MISTRAL, LLAMA, QWEN_XML, GEMMA, CHANNELS = 1, 2, 3, 4, 6, 7
GRANITE, FUNCTOOLS = 8, 10
THINK_TAGS, MISTRAL_THINK, GEMMA_THOUGHT, ANALYSIS, GRANITE_THOUGHT = 2, 4, 5, 6, 7


def ask(tokenizer: Path, questions: list[dict[str, Any]]) -> list[Any]:
    result = subprocess.run(
        [BUILD / "tests/drivers/grammar", tokenizer],
        input="\n".join(map(json.dumps, questions)).encode(),
        capture_output=True,
        timeout=TIMEOUT_S,
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    answers = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(answers) == len(questions)
    return answers


def is_valid(schema: Any, text: str) -> bool:
    try:
        value = json.loads(text)
    except ValueError:
        return False
    checker = Draft202012Validator.FORMAT_CHECKER
    return Draft202012Validator(schema, format_checker=checker).is_valid(value)


def allowed(folder: Path, cases: list[Any], kind: int = SCHEMA) -> list[list[str]]:
    """For each (source, texts): which texts the masks let through, token by token."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    questions = [
        {
            "kind": kind,
            "source": source,
            "outputs": [tokenizer.encode(text, add_special_tokens=False).ids for text in texts],
        }
        for source, texts in cases
    ]
    answers = ask(folder, questions)
    assert not [answer for answer in answers if "error" in answer]
    return [
        list(itertools.compress(texts, answer["accepted"]))
        for (_, texts), answer in zip(cases, answers, strict=True)
    ]
