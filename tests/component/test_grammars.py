"""Which texts the masks allow. The `jsonschema` package and Python's `re` are the judges."""

import itertools
import json
import random
import re
from decimal import Decimal

import pytest
from jsonschema import Draft202012Validator

from tests.support.grammar_driver import CHOICE, REGEX, SCHEMA, allowed, ask, is_valid
from tests.support.real_data import REAL_DATA
from tests.support.samples.schema_edges import EDGES
from tests.support.schemas import Schemas

LAYOUTS = [{}, {"separators": (",", ":")}, {"indent": 2}]
REAL = REAL_DATA / "tokenizers"


def generated_cases(count):
    for seed in range(count):
        schema, draw = Schemas(seed).root()
        yield schema, [json.dumps(draw(), ensure_ascii=False, **layout) for layout in LAYOUTS]


@pytest.mark.parametrize("name", ["tiny", "smollm2", "llama2"])
def test_valid_values_are_not_excluded(tiny, name):
    folder = tiny.model() if name == "tiny" else REAL / name
    if not folder.exists():
        pytest.skip("the real tokenizers are not here")
    cases = list(generated_cases(200 if name == "tiny" else 25))
    for (schema, texts), found in zip(cases, allowed(folder, cases), strict=True):
        assert all(is_valid(schema, text) for text in texts)
        assert found == texts, schema


def test_damaged_values_pass_only_if_they_are_still_valid(tiny):
    chance = random.Random(0)

    def damage(text):
        at = chance.randrange(len(text))
        return (
            text[:at] + chance.choice(["", *'019-."\\,:[]{}e a']) + text[at + chance.randrange(2) :]
        )

    cases = [
        (schema, [damage(text) for text in texts * 5]) for schema, texts in generated_cases(200)
    ]
    for (schema, _), found in zip(cases, allowed(tiny.model(), cases), strict=True):
        assert [text for text in found if not is_valid(schema, text)] == [], schema


def test_number_bounds_are_exact(tiny):
    texts = [str(Decimal(n) / 20) for n in range(-210, 210, 5)] + [
        "9.9",
        "9.95",
        "9.96",
        "0.1",
        "0.09",
        "99",
        "100",
        "101",
        "1000",
    ]
    texts += ["0.001", "0.999999999", "1.000000001", str(2**63 - 1), str(2**53 + 1), str(2**53)]
    bounds = [-10, -1.25, 0, 0.1, 1, 9.95, 100, 2**53]
    schemas = [
        {"type": kind, lower: low, upper: high}
        for kind in ("integer", "number")
        for lower, upper in (("minimum", "exclusiveMaximum"), ("exclusiveMinimum", "maximum"))
        for low, high in itertools.combinations(bounds, 2)
        if high - low > 1 or kind == "number"
    ]
    found = allowed(tiny.model(), [(schema, texts) for schema in schemas])
    for schema, passed in zip(schemas, found, strict=True):
        validator = Draft202012Validator(schema)
        assert passed == [text for text in texts if validator.is_valid(json.loads(text))], schema


def test_edges_agree_with_the_validator(tiny):
    for (schema, texts), found in zip(EDGES, allowed(tiny.model(), EDGES), strict=True):
        assert found == [text for text in texts if is_valid(schema, text)]


def test_space_is_bounded_and_text_is_unicode(tiny):
    fine = ["{}", "{\n" + " " * 40 + "}"]
    texts = [*fine, "{\n" + " " * 41 + "}", "{  }", "{\n\n}", " {}", "{} ", '{"\\ud83d": 1}']
    assert allowed(tiny.model(), [({"type": "object"}, texts)]) == [fine]
    inside = [b"\xc3\xa9", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\x80"]
    outputs = [list(b'"' + data + b'"') for data in inside]
    [answer] = ask(tiny.model(), [{"kind": SCHEMA, "source": {}, "outputs": outputs}])
    assert answer["accepted"] == [True] + [False] * 5


def test_regexes_and_choices_match_whole_texts(tiny):
    texts = ["".join(text) for n in range(5) for text in itertools.product("ab1é-", repeat=n)]
    regexes = ["(a|ab)*1?", "[^a]{2,3}", r"^\d+(?:-\d)?$", "(a?){2}b{,2}", "[a-]+?.", "(a*)*|é"]
    found = allowed(tiny.model(), [(regex, texts) for regex in regexes], REGEX)
    assert found == [[text for text in texts if re.fullmatch(regex, text)] for regex in regexes]
    choices = ["a", "ab", "ab1", "é-", "a"]
    assert allowed(tiny.model(), [(choices, texts)], CHOICE) == [["a", "ab", "é-", "ab1"]]


def test_counting_stays_exact_through_a_very_long_output(tiny):
    """Each character is a new state, and these are more than a grammar keeps at once."""
    schema = {"items": {"type": "string", "maxLength": 3000}, "minItems": 2, "maxItems": 2}
    texts = [json.dumps(["x" * 3000, "y" * length]) for length in (3000, 3001)]
    assert allowed(tiny.model(), [(schema, texts)]) == [texts[:1]]


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {"type": "null"}


EXPLOSIVE = {"allOf": [{"anyOf": [{"minimum": n} for n in range(9)]} for _ in range(12)]}
REFUSALS = [
    ({"uniqueItems": True, "prefixItems": [{}]}, "uniqueItems"),
    ({"multipleOf": 0}, "multipleOf"),
    ({"not": {"minimum": 1}}, "keyword not"),
    ({"not": {}}, "no value"),
    ({"if": {}, "then": {}}, "keyword if"),
    ({"patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
    ({"minProperties": 2}, "minProperties"),
    ({"properties": {"a": {}}, "maxProperties": 0}, "maxProperties"),
    ({"format": "isbn"}, "isbn"),
    ({"pattern": "(?<!a)b"}, "lookbehind"),
    ({"pattern": "(a)\\1"}, "back references"),
    ({"pattern": "[a"}, "ends too early"),
    ({"pattern": "a.{40}z+$", "maxLength": 50}, "too complex"),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "oneOf"),
    ({"$ref": "other.json"}, "$ref"),
    ({"type": "text"}, "type must be"),
    ({"maxLength": -1}, "maxLength"),
    ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value"),
    ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value"),
    ({"anyOf": [{"minItems": 1, "items": {"$ref": "#"}}]}, "no value"),
    (nested(300), "nested"),
    (EXPLOSIVE, "too complex"),
    ({"description": "x" * 2**20}, "larger than"),
]


def test_what_is_not_enforced_is_refused_by_name(tiny):
    answers = ask(tiny.model(), [{"kind": SCHEMA, "source": schema} for schema, _ in REFUSALS])
    for (_, words), answer in zip(REFUSALS, answers, strict=True):
        assert words in answer.get("error", "")


# The kind, its source for a size, a text that fits, the largest size, and the refusal's words.
LIMITS = [
    (SCHEMA, nested, "[]", 200, "nested more than 200"),
    (SCHEMA, lambda size: {"allOf": [{}] * (size - 1)}, "1", 32, "more than 32 schemas"),
    (REGEX, lambda size: "(" * size + "a" + ")" * size, "a", 64, "nested too deeply"),
    (REGEX, lambda size: f"a{{1,{size}}}", "aaa", 1_000_000, "too large"),
]


def test_a_source_is_enforced_at_its_limit_and_refused_past_it(tiny):
    for kind, source, text, limit, words in LIMITS:
        outputs = [list(text.encode()), list(b"?")]
        questions = [
            {"kind": kind, "source": source(size), "outputs": outputs}
            for size in (limit, limit + 1)
        ]
        at, past = ask(tiny.model(), questions)
        assert at.get("accepted") == [True, False], (words, at)
        assert words in past.get("error", "")
