"""What an import does with the tokenizer and the chat template that an adapter brings."""

import json
import shutil

import pytest

from tests.e2e.daemon import Daemon
from tests.e2e.loractl import Loractl

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def ctl(tiny, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat_template.json"
    template.write_text(json.dumps({"chat_template": 'Q: "{{ messages[0].content }}"\n'}))
    with Daemon(tiny.model(), "--chat-template", template) as daemon:
        yield Loractl(daemon)


def tokens(ctl, model, **request):
    return ctl.daemon.post("/tokenize", {"model": model, **request}).ok()["tokens"]


def test_the_flag_takes_a_chat_template_json(ctl):
    prompt = tokens(ctl, "base", prompt='Q: "Hello"', add_special_tokens=False)
    assert tokens(ctl, "base", messages=MESSAGES) == prompt


def test_a_json_file_without_a_template_is_refused(tiny):
    refusal = Daemon(tiny.model(), "--chat-template", tiny.model() / "config.json").refusal()
    assert "has no chat_template" in refusal


@pytest.mark.parametrize(
    ("name", "text"),
    [("chat_template.jinja", ""), ("tokenizer_config.json", '{"chat_template": "\\n"}')],
)
def test_an_empty_template_is_refused_at_import(ctl, plain, tmp_path, name, text):
    folder = shutil.copytree(plain["r5"], tmp_path / "adapter")
    (folder / name).write_text(text)
    assert "chat template is empty" in ctl.refused("add", "empty", folder)
