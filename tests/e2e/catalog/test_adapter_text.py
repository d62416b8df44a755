"""What an import does with the tokenizer and the chat template that an adapter brings."""

import json
import shutil

import pytest

from tests.support.daemon import Daemon
from tests.support.loractl import Loractl

PADDED = "qwen2-window"  # Its embedding has rows to spare.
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


def with_tokenizer(tiny, adapter, folder, **config):
    shutil.copytree(adapter, folder)
    shutil.copy(tiny.model() / "tokenizer.json", folder)
    base_config = json.loads((tiny.model() / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(base_config | config))
    return folder


def test_add_and_check_say_when_the_tokenizer_differs(ctl, tiny, plain, tmp_path):
    same = with_tokenizer(tiny, plain["r5"], tmp_path / "same", padding_side="left")
    other = with_tokenizer(tiny, plain["r5"], tmp_path / "other")
    file = json.loads((other / "tokenizer.json").read_text())
    (other / "tokenizer.json").write_text(json.dumps(file | {"normalizer": {"type": "Lowercase"}}))

    def differences(*command):
        warnings = " ".join(ctl.json(*command)["warnings"])
        return [words for words in ("the base's", "version 1", "version 2") if words in warnings]

    assert differences("add", "sql", same) == []
    assert differences("check", other) == ["the base's"]
    assert differences("check", "sql", other) == ["the base's", "version 1"]
    assert differences("add", "sql", other) == ["the base's", "version 1"]
    assert differences("add", "sql", plain["r5"]) == ["version 2"]
    assert "tokenizer differs" in ctl.run("check", other).stderr


def test_a_token_that_only_the_config_has_is_the_adapters_own(serve, tiny, tmp_path):
    from transformers import PreTrainedTokenizerFast

    def adding(token):
        added = {"320": {"content": token, "special": True}}
        source = tiny.adapter("a", PADDED)
        return with_tokenizer(tiny, source, tmp_path / token, added_tokens_decoder=added)

    folders, text = {"a": adding("<a>"), "b": adding("<b>")}, "x<a><b>"
    first = serve(tiny.model(PADDED), adapters=folders)
    first.stop()
    restarted = Loractl(serve(tiny.model(PADDED), "--state", first.state))
    for name, folder in (folders | {"base": tiny.model(PADDED)}).items():
        expected = PreTrainedTokenizerFast.from_pretrained(folder).encode(text)
        assert tokens(restarted, name, prompt=text) == expected, name


def with_added_tokens_file(tiny, folder, **config):
    with_tokenizer(tiny, tiny.adapter("added"), folder, **config)
    (folder / "added_tokens.json").write_text('{"a": 97}')  # It parts the merged "at".
    return folder


@pytest.mark.parametrize("config", [{}, {"padding_side": "left"}], ids=["alone", "with-config"])
def test_a_token_in_added_tokens_json_makes_a_version_of_its_own(ctl, tiny, tmp_path, config):
    from transformers import PreTrainedTokenizerFast

    without = with_tokenizer(tiny, tiny.adapter("added"), tmp_path / "without", **config)
    adding = with_added_tokens_file(tiny, tmp_path / "adding", **config)
    name = f"added-{len(config)}"
    ctl.json("add", name, without)
    assert "differs from the base's" in " ".join(ctl.json("add", name, adding)["warnings"])
    first, second = (PreTrainedTokenizerFast.from_pretrained(f) for f in (without, adding))
    assert first.encode("at") != second.encode("at")
    assert tokens(ctl, f"{name}@1", prompt="at") == first.encode("at")
    assert tokens(ctl, f"{name}@2", prompt="at") == second.encode("at")


def test_a_manifest_whose_digest_leaves_added_tokens_json_out_applies(ctl, tiny, tmp_path):
    config = {"padding_side": "right"}
    without = with_tokenizer(tiny, tiny.adapter("added"), tmp_path / "without", **config)
    digest = ctl.json("check", without)["digest"]
    source = with_added_tokens_file(tiny, tmp_path / "adding", **config)
    version = {"version": 1, "source": str(source), "digest": digest}
    adapter = {"name": "exported", "version": 1, "versions": [version]}
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 1, "adapters": [adapter]}))
    ctl.json("apply", tmp_path / "manifest.json")
    assert ctl.json("ls", "exported")[0]["digest"] == digest
    assert tokens(ctl, "exported", prompt="at") == list(b"at")
