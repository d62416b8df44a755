"""What zod 4 and Pydantic write for everyday types is enforced. `jsonschema` is the judge."""

import ipaddress
import itertools
import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal
from uuid import UUID

import pydantic
import pytest
from pydantic import Field, TypeAdapter

from tests.support.grammar_driver import REGEX, SCHEMA, allowed, ask, is_valid


def string(**keywords):
    return {"type": "string"} | keywords


def array(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True} | keywords


def texts_of(alphabet, longest):
    return ["".join(t) for n in range(longest + 1) for t in itertools.product(alphabet, repeat=n)]


def lists_of(values, longest):
    return [list(t) for n in range(longest + 1) for t in itertools.product(values, repeat=n)]


SAFE_INTEGER = {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1}
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
    r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
HOSTNAME = rf"^(?=.{{1,253}}\.?$){LABEL}(?:\.{LABEL})*\.?$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
MONEY = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)"
ID = "123e4567-e89b-12d3-a456-426614174000"
WORDS = texts_of("azé", 5)
NUMBERS = [*range(-70, 130), 3600, 86400, 86401, 2**53 - 2, 2**53 + 3]

# Each schema with values on both sides of it.
CASES = [
    (string(format="uuid", pattern="^[0-9a-f-]{36}$"), [ID, ID.upper(), "-" * 36, "a" * 36]),
    (string(format="email", pattern=EMAIL), ["a.b@c.de", ".a@c.de", "a..b@c.de", "a%@c.de", "a@"]),
    (string(format="email", pattern=EMAIL, maxLength=7), ["ab@c.de", "abc@d.ef"]),
    (string(format="duration", pattern=DURATION), ["P1W", "P1Y2M", "PT5S", "P", "PT", "P1Y1W"]),
    (string(format="hostname", pattern=HOSTNAME), ["a.example.org", "-a.org", "a..b"]),
    (string(format="uri", pattern="^https:", maxLength=14), ["https://ab.org", "http://ab.org"]),
    (string(format="starts_with", pattern="^a.*", minLength=2, maxLength=4), WORDS),
    (string(allOf=[{"pattern": "^a.*"}, {"pattern": ".*z$"}], minLength=3, maxLength=4), WORDS),
    (string(format="includes", pattern="zé", maxLength=4), WORDS),
    (string(pattern="^(aa|zzz)+é?$", minLength=4, maxLength=4), WORDS),
    (string(pattern="(^a|[b-z]$)é?"), WORDS),
    (string(pattern=DECIMAL), texts_of("-0.1", 4)),
    (string(pattern=MONEY), texts_of("-0.1", 5)),
    *((SAFE_INTEGER | {"multipleOf": divisor}, NUMBERS) for divisor in (1, 7, 60, 3600)),
    ({"type": "integer", "multipleOf": 86400}, NUMBERS),
    ({"type": "integer", "multipleOf": 1.5, "allOf": [{"multipleOf": 2}]}, NUMBERS),
    ({"multipleOf": 0.25, "exclusiveMinimum": -1, "maximum": 3}, [n / 8 for n in range(-12, 30)]),
    ({"enum": [3, 4.0, 6, "x"], "multipleOf": 2}, [3, 4.0, 6, "x"]),
    ({"properties": {"a": {"not": {}}}}, [{}, {"a": 1}]),
    ({"anyOf": [{"not": {}}, {"not": {"type": ["null", "number"]}}]}, [None, 1, "a", []]),
    (array({"type": "string"}), lists_of(["", "a", "ab", 'a"\\', "é"], 3)),
    (array({"enum": ["a", "ab", 1, 12]}, minItems=2), lists_of(["a", "ab", 1, 12], 5)),
    (array(SAFE_INTEGER, maxItems=3), lists_of([0, 1, 10, -1], 4)),
    (array({"type": ["number", "boolean"]}), lists_of([2, 2.5, 2.55, True], 3)),
    (array(string(format="uuid")), lists_of([ID, ID[:-1] + "1"], 3)),
    ({"items": array({})}, [[[1, 2], [1, 2]], [[1], [2, 2]]]),
    ({"minProperties": 1, "maxProperties": 2}, [dict.fromkeys("abc"[:n]) for n in range(4)]),
    ({"patternProperties": {"^a": {"type": "null"}}}, [{"ab": None}, {"ab": 1}]),
    (
        {"propertyNames": {"enum": ["a", "b"]}, "required": ["a"]},
        [{"a": 1, "b": 2}, {"a": 1, "c": 2}, {"a": 1}, {"b": 1}],
    ),
    ({"enum": [12345678901234567890]}, [12345678901234567890, -6101065172474983726]),
    ({"enum": [10**30, 10**30 + 1], "maximum": 10**30}, [10**30, 10**30 + 1]),
    ({"const": {"a": [-(10**30), 0.1 + 0.2]}}, [{"a": [-(10**30), 0.1 + 0.2]}, {}]),
    ({"type": "integer", "minimum": -9223372036854776000}, [-9223372036854776000, -(10**19) + 1]),
    ({"type": "integer", "exclusiveMaximum": 2**63 + 1}, [2**63, 2**63 + 1]),
]


def test_the_masks_agree_with_the_validator(tiny):
    cases = [
        (schema, [json.dumps(v, ensure_ascii=False, separators=(",", ":")) for v in values])
        for schema, values in CASES
    ]
    for (schema, texts), found in zip(cases, allowed(tiny.model(), cases), strict=True):
        assert found == [text for text in texts if is_valid(schema, text)], schema
        assert 0 < len(found) < len(texts), schema


def test_hundredths_are_exact_multiples(tiny):
    """`jsonschema` divides floats, for which 0.07 is no multiple of 0.01."""
    texts = [str(Decimal(n) / 1000) for n in range(-120, 1200, 5)]
    for divisor in "0.01", "0.15":
        [found] = allowed(tiny.model(), [({"multipleOf": float(divisor)}, texts)])
        assert found == [text for text in texts if Decimal(text) % Decimal(divisor) == 0]


def test_a_time_lacks_its_offset_or_seconds_only_if_its_pattern_says_so(tiny):
    """zod writes the first two for `z.iso.time()` and `z.iso.datetime({precision: -1})`."""
    clock = r"(?:[01]\d|2[0-3]):[0-5]\d"
    cases = [
        ("time", rf"^{clock}(?::[0-5]\d(?:\.\d+)?)?$", ["09:30", "09:30:05.25"]),
        ("date-time", rf"^\d{{4}}-\d\d-\d\dT{clock}Z$", ["2024-02-29T09:30Z"]),
        ("time", "^09", ["09:30:05Z"]),
    ]
    values = [value for *_, valid in cases for value in valid] + ["2023-02-29T09:30Z", "09"]
    texts = [json.dumps(value) for value in values]
    found = allowed(tiny.model(), [(string(format=f, pattern=p), texts) for f, p, _ in cases])
    assert found == [[json.dumps(value) for value in valid] for *_, valid in cases]


def test_a_set_takes_no_other_spelling_of_an_item(tiny):
    texts = ['["a", "\\u0061"]', '["/", "\\/"]', "[1, 1.0]", "[0, -0]", "[10, 1e1]", "[1,\n 1]"]
    assert allowed(tiny.model(), [(array({}), [*texts, "[1,\n 2\n]"])]) == [["[1,\n 2\n]"]]


def test_a_long_set_remembers_its_first_item(tiny):
    """Its states are more than a grammar keeps at once."""
    items = [f"{n * 7919:x}-item" for n in range(1, 400)]
    texts = [json.dumps(items), json.dumps([*items, items[0]])]
    assert allowed(tiny.model(), [(array({"type": "string"}), texts)]) == [texts[:1]]


def test_a_regex_may_look_ahead(tiny):
    texts = texts_of("ab1é", 4)
    regexes = [r"(?=.*1)(?!.*bb).{2,}", "(a(?!b)|b|é)*", "a?(^b|1$)é?"]
    found = allowed(tiny.model(), [(regex, texts) for regex in regexes], REGEX)
    assert found == [[text for text in texts if re.fullmatch(regex, text)] for regex in regexes]


def outputs(tiny, schemas):
    """Whole texts of random tokens that the masks allow. The driver fails on a dead end."""
    questions = [
        {"kind": SCHEMA, "source": schema, "walk": 3000, "ends_texts": True} for schema in schemas
    ]
    return [answer.get("texts", answer) for answer in ask(tiny.model(), questions)]


def test_every_way_through_the_masks_ends_in_a_valid_value(tiny):
    schemas = [schema for schema, _ in CASES]
    schemas += [array(string(pattern="^[ab]{1,2}$"), minItems=6), array({"type": "boolean"})]
    for schema, texts in zip(schemas, outputs(tiny, schemas), strict=True):
        assert isinstance(texts, list) and texts, schema
        assert [text for text in texts if not is_valid(schema, text)] == [], schema


TYPES = [
    *(set[int], set[str], set[UUID], frozenset[Literal["a", "b"]], Fraction),
    *(pydantic.UUID1, pydantic.UUID7, pydantic.IPvAnyAddress, pydantic.IPvAnyInterface),
    *(ipaddress.IPv4Interface, ipaddress.IPv6Interface),
    Annotated[int, Field(multiple_of=5, ge=0)],
    Annotated[dict[str, int], Field(min_length=1, max_length=3)],
    dict[Annotated[str, Field(pattern="^a")], int],
    *(pydantic.Base64Bytes, pydantic.Base64UrlBytes),
]


def test_pydantic_reads_back_what_its_schemas_allow(tiny):
    adapters = [TypeAdapter(kind) for kind in TYPES]
    found = outputs(tiny, [adapter.json_schema() for adapter in adapters])
    for kind, adapter, texts in zip(TYPES, adapters, found, strict=True):
        assert isinstance(texts, list) and texts, kind
        for text in texts:
            adapter.validate_json(text)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (array({"type": "object"}), "'order.lines[].price': uniqueItems"),
        ({"multipleOf": 0.12345}, "'order.lines[].price': multipleOf"),
        ({"pattern": "(?<=a)b"}, "'order.lines[].price': the pattern"),
        ({"oneOf": [{}, {}]}, "'order.lines[].price': oneOf"),
        ({"minimum": 2, "maximum": 1}, "'order.lines[].price': no value"),
        (string(format="uuid", pattern="^x"), "'order.lines[].price': no common form"),
    ],
)
def test_a_refusal_names_the_property(tiny, schema, words):
    def holding(name, value):
        return {"properties": {name: value}, "required": [name]}

    lines = {"items": holding("price", schema), "minItems": 1}
    source = holding("order", holding("lines", lines))
    [answer] = ask(tiny.model(), [{"kind": SCHEMA, "source": source}])
    assert words in answer.get("error", "")
