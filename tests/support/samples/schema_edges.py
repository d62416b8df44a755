"""Schemas, each with texts on either side of what it allows."""

EDGES = [
    ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["0", "0.0", "0." + "9" * 18, "0.5", "1"]),
    (
        {"type": "string", "maxLength": 1},
        ['"\\ud83d\\ude00"', '"\\u00e9"', '"\\/"', '"\\x"', '"\t"'],
    ),
    ({"enum": ["a", "bb", 3, 9], "minLength": 2, "maximum": 5}, ['"a"', '"bb"', "3", "9"]),
    ({"pattern": "^x[ab]+$", "minLength": 3, "maxLength": 4}, [f'"x{"a" * n}"' for n in range(6)]),
    ({"format": "date"}, ['"1900-02-29"', '"2000-02-29"', '"2023-04-31"', '"0000-01-01"']),
    ({"propertyNames": {"enum": ["a"]}}, ['{"a": 1}', '{"b": 1}', "{}"]),
    ({"oneOf": [{"type": "integer", "maximum": 3}, {"type": "integer", "minimum": 5}]}, "345"),
    ({"anyOf": [{"$ref": "#/$defs/a~1b"}], "$defs": {"a/b": {"type": "null"}}}, ["null", "1"]),
    (
        {"properties": {"a": {"type": "null"}}, "additionalProperties": True},
        ['{"a": null, "a": 1}', '{"a": null, "\\u0061": 1}', '{"a": null, "aa": [1, {}]}'],
    ),
]
