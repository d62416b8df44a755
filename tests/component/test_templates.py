"""Chat templates render as in transformers, and fail where it fails."""

import json
import time

import pytest
from tokenizers import Tokenizer, models

from tests.support.samples.templates import (
    CONVERSATIONS,
    EXPRESSIONS,
    OPTIONS,
    STATEMENTS,
    TOOLS,
    USER,
    VARIABLES,
)
from tests.support.text_driver import Refused, real_path, text_driver

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


REAL_TEMPLATES = [
    *["llama2-chat", "llama3", "llama3.1", "llama3.2", "mistral-v0.1", "mistral-v0.3", "mixtral"],
    *["qwen1.5", "qwen2.5", "qwen3", "smollm2", "zephyr"],
]


@pytest.fixture(scope="module")
def reference():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **SPECIAL_TOKENS)


@pytest.fixture
def lorad(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS))
    with text_driver() as driver:
        driver("load_chat", folder=tmp_path)
        yield driver


def expected_prompt(reference, template, messages, variables=None, **options):
    return reference.apply_chat_template(
        messages, chat_template=template, tokenize=False, **options, **(variables or {})
    )


def assert_renders_conversations(lorad, reference, template):
    from jinja2 import TemplateError

    lorad("load_chat", template=template, inherit=True)
    rendered = 0
    for messages in CONVERSATIONS:
        for options in OPTIONS:
            variables = {"date_string": "1 May 2030", **options.get("variables", {})}
            request = {**options, "messages": messages, "variables": variables}
            try:
                expected = expected_prompt(reference, template, **request)
            except (TemplateError, TypeError, ValueError) as error:
                with pytest.raises(Refused) as refusal:
                    lorad("render", **request)
                if type(error) is TemplateError:  # from raise_exception
                    assert str(refusal.value) == f"chat template: {error}"
            else:
                assert lorad("render", **request) == expected, request
                rendered += 1
    assert rendered >= 30


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_real_template_renders_as_in_transformers(lorad, reference, name):
    template = real_path(f"chat-templates/{name}.jinja").read_text()
    assert_renders_conversations(lorad, reference, template)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gpt-oss", "ministral3-reasoning"])
def test_newer_template_renders_as_in_transformers(lorad, reference, name):
    template = real_path(f"newer-models/{name}.jinja").read_text()
    assert_renders_conversations(lorad, reference, template)


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_messages_reach_the_template_as_in_transformers(lorad, reference, content):
    template = (
        "{{ bos_token }}{{ tools }}{{ documents }}{% for m in messages %}"
        "{{ raise_exception('No ' + m.role) if m.role == 'narrator' }}"
        f"{{{{ m | list }}}}{{{{ m.thinking }}}}{{{{ {content} }}}}{{{{ eos_token }}}}"
        "{% endfor %}{{ add_generation_prompt }}"
    )
    assert_renders_conversations(lorad, reference, template)


MISTAKES = [
    *["{{ missing.a }}", "{{ missing + 1 }}", "{{ 'a' + none }}", "{{ 'a' + 1 }}", "{{ 1 / 0 }}"],
    *["{{ 1 < 'a' }}", "{{ 1 in 'a' }}", "{{ 'a' in none }}", "{{ none | length }}", "{{ 1() }}"],
    *["{{ missing | tojson }}", "{{ numbers.append(1) }}", "{{ numbers[::0] }}", "{{ 'a }}"],
    *["{% for a in 1 %}{% endfor %}", "{% set a, b = [1] %}", "{% set data.b = 2 %}", "{{ }}"],
    *[
        "{% if 1 %}",
        "{% endif %}",
        "{% for a in [] %}{% endif %}",
        "{% break %}",
        "{# a",
        "{{ (1 }}",
    ],
    *["{{ range(*1) }}", "{{ dict(a=1, **{'a': 2}) }}", "{{ -'a' }}", "{{ 1_ }}", "{{ 0x }}"],
    *["{% for a in [1] %}{{ loop([]) }}{% endfor %}", "{% call 1 %}{% endcall %}"],
    *["{% macro f() %}{% endmacro %}{% call f() %}{% endcall %}", "{{ 1 | no_such or 1 }}"],
    *["{% macro f() %}{% endmacro %}{{ f(1) }}", "{{ '%s' % (1, 2) }}", "{{ 1 2 }}", "{{ a $ b }}"],
]


def render(lorad, template):
    lorad("load_chat", template=template)
    return lorad("render", messages=[USER], variables=VARIABLES)


def test_the_language_behaves_as_jinja_does(lorad, reference):
    for template in [*(f"{{{{ {line} }}}}" for line in EXPRESSIONS), *STATEMENTS]:
        expected = expected_prompt(reference, template, [USER], VARIABLES)
        assert render(lorad, template) == expected, template


def test_what_fails_in_jinja_fails_with_its_line(lorad, reference):
    from jinja2 import TemplateError

    for template in MISTAKES:
        with pytest.raises((TemplateError, TypeError, ValueError, ArithmeticError, SyntaxError)):
            expected_prompt(reference, template, [USER], VARIABLES)
        with pytest.raises(Refused, match=r"\(line 3\)"):
            render(lorad, "\n\n" + template)


def test_strftime_now_reads_the_local_clock(lorad):
    before = time.strftime("%d %b %Y")
    today = render(lorad, "{{ strftime_now('%d %b %Y') }}")
    assert today in (before, time.strftime("%d %b %Y"))


FOREVER = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}BODY{% endfor %}{% endfor %}"
REFUSALS = {
    "statement 'include'": "{% include 'other' %}",
    "filter 'wordwrap'": "{{ text | wordwrap }}",
    "test 'escaped'": "{{ text is escaped }}",
    "method 'zfill'": "{{ text.zfill(3) }}",
    "argument 'base'": "{{ '7' | int(base=8) }}",
    "escape .N": r"{{ '\N{DASH}' }}",
    "64 bits": "{{ 9 ** 99 }}",
    "range has more": "{{ range(10 ** 9) }}",
    "larger than": "a" * (2**20 + 1),
    "steps": FOREVER.replace("BODY", ""),
    "writes more than": "{% set s = 'a' * 99999 %}" + FOREVER.replace("BODY", "{{ s }}"),
    "memory": "{{ [1] * 10 ** 12 }}",
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_is_unsupported_or_too_much_is_refused_by_name(lorad, reason):
    with pytest.raises(Refused, match=reason):
        render(lorad, REFUSALS[reason])


def test_depth_is_bounded(lorad):
    deep = "{% set n = namespace(v=1) %}{% for a in range(9999) %}{% set n.v = [n.v] %}{% endfor %}"
    for template in [
        *(
            "{{ " + opener * 50000 + "}}"
            for opener in ["(", "[", "-", "not ", "1 if 1 else ", "f("]
        ),
        "{{ 1" + " + 1" * 50000 + " }}",
        "{% if 1 %}" * 50000,
        "{% if 0 %}" + "{% elif 0 %}" * 50000,
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
        *(deep + use for use in ["{{ n.v }}", "{{ n.v | tojson }}", "{{ n.v == n.v }}"]),
    ]:
        with pytest.raises(Refused, match="nests more than"):
            render(lorad, template)


def test_a_long_conversation_is_within_the_limits(lorad, reference):
    template = (
        "{% set ns = namespace(text='') %}{% for m in messages %}"
        "{% set ns.text = ns.text + m.role + m.content | trim %}{% endfor %}{{ ns.text }}"
    )
    messages = [{"role": "user", "content": f"{n} " * 100} for n in range(4000)]
    lorad("load_chat", template=template)
    same = lorad("render", messages=messages) == expected_prompt(reference, template, messages)
    assert same


def write_folder(folder, config, files=()):
    (folder / "additional_chat_templates").mkdir(parents=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for name, text in dict(files).items():
        (folder / name).write_text(text)
    return folder


NAMED = [{"name": name, "template": f"listed {name}"} for name in ["rag", "tool_use", "default"]]
FILE = {"chat_template.jinja": "file {{ eos_token }}"}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"chat_template": "string {{ eos_token }}", "eos_token": "E"}, {}),
        ({"chat_template": NAMED}, {}),
        ({"chat_template": NAMED, "eos_token": "E"}, FILE),
        ({}, {**FILE, "additional_chat_templates/tool_use.jinja": "tools"}),
        (
            {"eos_token": "E"},
            {**FILE, "special_tokens_map.json": '{"eos_token": {"content": "M"}}'},
        ),
    ],
)
def test_a_folder_gives_the_template_that_transformers_picks(lorad, tmp_path, config, files):
    from transformers import PreTrainedTokenizerFast

    folder = write_folder(tmp_path / "model", config, files)
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    assert lorad("load_chat", folder=folder)["eos_token"] == reference.eos_token
    for tools in [None, TOOLS]:
        expected = expected_prompt(reference, None, [USER], tools=tools)
        assert lorad("render", messages=[USER], tools=tools) == expected


def test_an_adapter_takes_from_the_base_what_it_lacks(lorad, tmp_path):
    lorad("load_chat", template="{{ bos_token }}base{{ eos_token }}", inherit=True)
    lorad("load_chat", folder=write_folder(tmp_path / "a", {"eos_token": "E"}), inherit=True)
    assert lorad("render", messages=[USER]) == "<s>baseE"
    lorad("load_chat", folder=write_folder(tmp_path / "b", {}, FILE), inherit=True)
    assert lorad("render", messages=[USER]) == "file E"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({}, "no chat template"),
        ({"chat_template": " \n"}, "it is empty"),
        ({"chat_template": "{% import 'x' as y %}"}, "statement 'import'"),
    ],
)
def test_a_missing_or_broken_template_fails_only_chats(lorad, tmp_path, config, reason):
    folder = write_folder(tmp_path / "model", {**config, "eos_token": "E"})
    loaded = lorad("load_chat", folder=folder)
    assert loaded == {"has_template": bool(config), "usable": False, "eos_token": "E"}
    with pytest.raises(Refused, match=reason):
        lorad("render", messages=[USER])
