"""Conversations, and pieces of Jinja that cover the language."""

import json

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
