"""The JSON schema that the benchmarks of structured output enforce."""

RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["buyer", "seller", "agent"]},
        "born": {"type": "string", "format": "date"},
        "score": {"type": "number"},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 4},
    },
    "required": ["name", "age", "role", "born", "score", "tags"],
}
# It does not end within any max_tokens, so that a benchmark's outputs have one length.
RECORDS = {"type": "array", "items": RECORD, "minItems": 1000}
