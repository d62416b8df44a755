"""Chat templates render as in transformers, and fail where it fails."""

import json
import time

import pytest
from tokenizers import Tokenizer, models

from tests.support.text_driver import Refused, real_path, text_driver

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SYSTEM = {"role": "system", "content": " Be brief.\n"}
USER = {"role": "user", "content": '  What\'s <b>2 + 2</b>? "é" 😀\0\n'}
ASSISTANT = {"role": "assistant", "content": "It is 4. "}
THINKER = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nIt is 4."}
ARGUMENTS = {"city": "Zürich\n", "days": 3, "scale": 0.1, "exact": True, "tags": ["a", None]}
RESULT = {"role": "tool", "tool_call_id": "abc123xyz", "content": '{"temperature": 21.5}'}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "<é>", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "", "parameters": {}}},
]


def calling(*arguments, content=""):
    calls = [
        {"id": "abc123xyz", "type": "function", "function": {"name": "sky", "arguments": each}}
        for each in arguments
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


CONVERSATIONS = [
    [USER],
    [SYSTEM],
    [SYSTEM, USER],
    [USER, ASSISTANT],
    [USER, USER],
    [ASSISTANT, USER],
    [SYSTEM, USER, ASSISTANT, {"role": "user", "content": ""}, ASSISTANT, USER],
    [USER, THINKER],
    [USER, THINKER, USER],
    [USER, {**ASSISTANT, "reasoning": "\nAdd.\n", "tool_calls": None}],
    [USER, calling(ARGUMENTS), RESULT],
    [SYSTEM, USER, calling(json.dumps(ARGUMENTS), content=None), RESULT, ASSISTANT, USER],
    [USER, calling(ARGUMENTS, {}, content="Wait."), RESULT, RESULT],
    [USER, calling({"query": "x"}), {**RESULT, "content": {"a": [1]}, "tool_call_id": "short"}],
    [{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "image"}]}],
    [{"role": "narrator", "content": "Once"}],
]
OPTIONS = [
    {},
    {"add_generation_prompt": True},
    {"continue_final_message": True},
    {"add_generation_prompt": True, "continue_final_message": True},
    {"add_generation_prompt": True, "tools": TOOLS},
    {"tools": []},
    {"add_generation_prompt": True, "variables": {"enable_thinking": False}},
    {"tools": TOOLS, "variables": {"tools_in_user_message": False, "enable_thinking": True}},
    {"variables": {"builtin_tools": ["sky", "code_interpreter"], "bos_token": "[B]"}},
]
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


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_messages_reach_the_template_as_in_transformers(lorad, reference, content):
    template = (
        "{{ bos_token }}{{ tools }}{{ documents }}{% for m in messages %}"
        "{{ raise_exception('No ' + m.role) if m.role == 'narrator' }}"
        f"{{{{ m | list }}}}{{{{ m.thinking }}}}{{{{ {content} }}}}{{{{ eos_token }}}}"
        "{% endfor %}{{ add_generation_prompt }}"
    )
    assert_renders_conversations(lorad, reference, template)


VARIABLES = {
    "text": " Héllo, wörld-wide ß\n\n  it's\r\nme\u2003",
    "numbers": [3, 1, 2, 1],
    "people": [
        {"name": "b", "age": 30, "pet": {"kind": "cat"}},
        {"name": "A", "age": 4, "pet": {}},
    ],
    "data": {"b": 1, "A": [1.5, None, True], "items": "x", "é\n": {}, "q": "\"'\\\x01\x7f😀\xa0"},
    "floats": [0.1, 1.0, -0.0, 1e15, 1e16, 1e-4, 1e-5, 123456.789, 1 / 3, 5e-324, 1e22],
}
EXPRESSIONS = r"""
data, floats, (1,), (), [missing], none, True, "it's", 'a' "b", 1e3, 1.50
'\n\t\\\'\x41\u00e9\U0001F600\101\q', {'a': {'b': 1}}, [1, 2,], {1: 2, 1.0: 3}
1 + 2 * 3 - 4, 7 / 2, -7 // 2, 7 // -2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 2 ** 3 ** 2, 2 ** -1
-numbers[0], - 2 | abs, true + true, 'a' ~ 1 ~ none ~ missing, 'ab' * 2
2 * [1], [1] + [2], 1 ~ 2 * 3
'%s is %d%% %r' % ('a', 3, 'b'), '%s' % numbers, '%s-%s' | format(1, 2)
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 'a' <= 'b', [1, 2] < [1, 3], [1] >= [1, 0], (1,) == [1], 1 != '1'
{'a': 1, 'b': [2]} == {'b': [2], 'a': 1}, {'a': 1} == {'a': 2}, missing == none, missing == other
'é' in text, 'z' not in text, 1 in numbers, 'b' in data, 1 in missing, not 1 in numbers, '' in ''
0 or '' or 'x', 1 and [], not missing, 1 if 0 else 2 if 0 else 3, 'a' if false, 0.0 or {}
text[2], text[-1], text[99], text[1:4], text[::-1], text[-3:], text[5:2], text[8:1:-2], text[-99:2]
numbers[-1], numbers[9], numbers[1:], numbers[:-1], numbers[::2], numbers[9:], people.0.name
data.b, data['items'], data.items is callable, data.nothing, none.x, people[0]['pet'].kind
data.get('b'), data.get('z'), data.get('z', 5), data.keys() | list, data.values() | list
data.items() | list, data | items | list, missing | items | list, dict(a=1), dict(data, b=2)
text.strip(), text.lstrip(), text.rstrip('\u2003em'), text | trim
'éaèé' | trim('é'), missing | trim
text.split(), text.split(None, 1), text.split('l'), text.split('l', 1), ''.split(','), ''.split()
text.rsplit('l', 1), text.rsplit(None, 2), 'aaa'.rsplit('aa')
text.splitlines(), '-'.join(['a', 'b'])
text.upper(), text.lower(), text.title(), 'hELLO'.capitalize(), 'a-b c_d (e' | title, 'É' | lower
text.startswith(' H'), text.endswith(('x', '\u2003')), 'a'.endswith('ba')
text.find('w'), text.find('?')
text.count('l'), text.replace('l', 'LL', 2), text | replace('l', 1)
'abc'.removeprefix('a').removesuffix('x')
'{} {{}} {}'.format(1, 'a'), '{1}{0}{x}'.format(1, 2, x=[3])
text | length, data | count, missing | length, 'aé' | list, numbers | first, text | last, [] | first
numbers | join, numbers | join(', '), people | join('/', attribute='name')
'abc' | reverse, numbers | reverse | list
missing | default('x'), none | default('x'), '' | d('x', true)
missing | default, 0 | default(1, boolean=true)
numbers | sort, numbers | sort(reverse=true)
people | sort(attribute='name'), ['b', 'A', 'a'] | sort(true)
data | dictsort, data | dictsort(true)
{'a': 2, 'b': 1} | dictsort(by='value'), ['a', 'A'] | unique | list
numbers | min, people | max(attribute='age'), numbers | sum, people | sum('age', 1), [] | max
people | map(attribute='pet.kind', default='-') | list
numbers | map('string') | list, ['a'] | map('replace', 'a', 'b') | list
numbers | select('odd') | list, numbers | reject('gt', 1) | list
[0, 1] | select | list, none | select | list
people | selectattr('age', '>=', 5) | list
people | rejectattr('pet') | list, numbers | select('in', [1]) | list
'yes' if [] | select else 'no', text | indent, text | indent(2, true)
'a\n\nb\n' | indent('> ', blank=true)
'42' | int, ' -4.7 ' | int, 'x' | int(7), 3.9 | int, none | int
'1.5' | float, 2 | float, 2.567 | round(2), 2.5 | round
'<' + '<' | safe, '<' | safe + '&', '<' ~ '<' | safe, '<a href="x">\'' | e
data | string, data | tojson | safe
data | tojson, data | tojson(indent=2)
data | tojson(sort_keys=true, ensure_ascii=true), floats | tojson
[[], {}] | tojson(indent=0)
{1: 2, none: (3,)} | tojson(separators=(',', ':')), numbers | tojson(indent='\t')
dict(data, **{'b': 2}), numbers | sort(**{'reverse': true})
range(3) | list, range(1, 9, 3) | list, range(3, -1, -1) | list, range(0) | list, namespace(a=1).a
1 is number, true is integer, 1.0 is float, true is boolean, 0 is false, false is false, 1 is true
text is string, text is sequence, data is mapping, none is iterable
missing is iterable, 1 is sequence
missing is undefined, data.b is not defined, none is none
6 is divisibleby 3, 3 is even, 1 is in numbers
true is sameas true, 1 is sameas true, 1 is eq 1, 1 is ne(1)
1_000, 0x1F, 0X_f, 0o17, 0b1_01, 1_0.2_5, 1e1_0, 1E-2, 2.5e+1, 0_0
-0.0, -true, +1, --1, 1if 1else 2
range(*[1, 4]) | list, range(1, *(7, 2)) | list, '{}{}'.format(*'ab'), dict(*[data], **{'b': 2})
'%s-%s' | format(*[1, 2]), 6 is divisibleby(*[3]), numbers | join(*['-'],), dict(a=1, *[], b=2)
{(1, 2): 'a'}[1, 2], {(): 'b'}[], numbers[1, 2], numbers[:], numbers[::], numbers[1::]
[text.strip] | first()(), missing | default(range)(2) | list
1 | no.such if false else 2, 3 if true else 1 is no_such, [1 | no_such] if false
strftime_now is defined, strftime_now('%%')
""".strip().splitlines()
STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {% endif %}\n c {% if true %} d{% endif %} \n\t{# x #}\ne\n",
    " {% if true -%} \n a \n {%- endif +%}\n  {%+ if true %}b{% endif %}\n {{ 1 }}\n{{- 2 -}}\n 3",
    "a\r\n{% if true %}\r\nb\r{% endif %}\r\n\r\n",
    "a {#- {{ x }} -#} b {#+ c +#}\n{ } %} {{ '}}' }} {{ {'a': {}}}}",
    " {% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw %}",
    "{% for n in numbers %}{% if n > 2 %}a{% elif n > 1 %}b{% else %}c{% endif %}{% endfor %}",
    "{% for n in numbers if n != 2 %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, "
    "loop.first, loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}"
    "{% endfor %}",
    "{% for a in 'xy' %}{% for b in data %}{{ loop.index }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% for k, (a, b) in [(1, 'xy')] %}{{ k, a, b }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}",
    "{% for n in missing %}a{% else %}b{% endfor %}{% for n in [1] %}a{% else %}b{% endfor %}",
    "{% for n in numbers %}{% if n == 1 %}{% continue %}{% endif %}{{ n }}"
    "{% if n == 2 %}{% break %}{% endif %}!{% endfor %}",
    "{% for n in numbers %}{% break %}{% else %}none finished{% endfor %}",
    "{% set x = 0 %}{% for n in numbers %}{{ x }}{% set x = x + n %}{{ x }}{% endfor %}{{ x, n }}",
    "{% set ns = namespace(s='') %}{% for n in range(40) %}{% set old = ns.s %}"
    "{% set ns.s = ns.s ~ n %}{{ old + '!' }}{{ ns.s }}{% endfor %}",
    "{% set x | upper | trim %} a{{ 1 }}{% set y = 1 %} {% endset %}{{ x, y }}"
    "{% filter upper %}b{% endfilter %}{% generation %}c{% endgeneration %}",
    "{% macro f(a, b=a + 1, c=none) %}{{ a, b, c, late, n }}{% endmacro %}{% set late = 1 %}"
    "{% for n in [1] %}{{ f(1) }}{{ f(1, c=3) | length }}{{ f(b=2) }}{% endfor %}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(30) }}",
    "{% if false %}{{ 1 | no_such_filter }}{% endif %}ok",
    "{% macro f(a, b=2) %}{{ a, b, varargs, kwargs }}{% endmacro %}"
    "{{ f(1), f(*numbers), f(1, x=3, b=4, y=5), f(1, 2, b=3), f(**data) }}",
    "{% macro f(kwargs, varargs=1) %}{{ kwargs, varargs }}{% endmacro %}{{ f(2) }}",
    "{% macro f(a) %}<{{ caller(a, 2) if caller else 'none' }}>{% endmacro %}{{ f(0) }}"
    "{% for n in numbers %}{% call(x, y, z=3) f(n) %}{{ x, y, z, loop.index }}{% endcall %}"
    "{% endfor %}{% macro g() %}{{ caller() * 2 }}{% endmacro %}{% call g() %}a{% endcall %}",
    "{% for n in [1, [2, [], [3, 0]], 4] if n != 0 recursive %}{{ loop.depth, loop.depth0 }}"
    "{{ loop(n) | upper if n is iterable else n }}{{ loop.index }}{% else %}e{% endfor %}",
    "{% for n in [1, 1, 2, 1] %}{{ loop.changed(n) }}{% endfor %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{% set c = 3 %}{{ a, b }}{% endwith %}{{ a, b, c }}"
    "{% for n in numbers %}{% with %}{{ n }}{% break %}{% endwith %}{% endfor %}{% print 1, 'a' %}",
]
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
