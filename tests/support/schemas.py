"""Seeded JSON schemas, each with a function that draws values which are meant to satisfy it."""

import random
from decimal import Decimal

TEXT = 'ab z"\\/\n\té日😀{],:'
NAMES = ["a", "ab", "abc", "name", "é", 'q"', "x y", "type", "items"]
PATTERNS = {
    "^[A-Z]{2}-[0-9]{1,3}$": ["AB-1", "ZZ-907"],
    '^(yes|no|"\\\\)+$': ["yes", 'no"\\yes'],
    "^[^a-y]{1,3}\\.$": ["é.", "z\n😀."],
    "^ab?": ["a", "ab c"],
}
FORMATS = {
    "date": ["2024-02-29", "1999-12-31"],
    "date-time": ["2025-01-31T23:59:59Z", "2000-02-29T00:00:00.25+05:30"],
    "uuid": ["123e4567-e89b-12d3-a456-426614174000"],
    "ipv4": ["0.0.0.0", "255.249.10.199"],
    "ipv6": ["::1", "2001:db8::8a2e:370:7334"],
}


class Schemas:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.definitions = {}

    def root(self):
        schema, draw = self.random.choice([self.object, self.object, self.array, self.any])(3)
        return schema | {"$defs": self.definitions, "title": "T"}, draw

    def any(self, depth):
        kinds = [self.integer, self.number, self.string, self.patterned, self.listed, self.simple]
        if depth > 0:
            kinds += [self.object, self.array, self.tuple, self.mapping, self.optional]
            kinds += [self.tagged, self.referred, self.tree, self.merged]
        return self.random.choice(kinds)(depth - 1)

    def among(self, values):
        return lambda: self.random.choice(values)

    def simple(self, _):
        return {"type": ["boolean", "null"]}, self.among([True, False, None])

    def integer(self, _):
        low = self.random.randint(-(10 ** self.random.randint(0, 6)), 1000)
        high = low + self.random.randint(0, 10 ** self.random.randint(0, 6))
        lower = self.random.choice([{}, {"minimum": low}, {"exclusiveMinimum": low - 0.5}])
        upper = self.random.choice([{}, {"maximum": high}, {"exclusiveMaximum": high + 1}])
        return {"type": "integer"} | lower | upper, self.among([low, high, (low + high) // 2])

    def number(self, _):
        low = Decimal(self.random.randint(-3000, 3000)) / self.random.choice([1, 10, 1000])
        high = low + Decimal(self.random.randint(1, 500)) / self.random.choice([1, 100])
        lower = self.random.choice(["minimum", "exclusiveMinimum", "x-low"])
        upper = self.random.choice(["maximum", "exclusiveMaximum", "x-high"])
        values = [float((low + high) / 2)] + [float(low)] * (lower == "minimum")
        schema = {"type": "number", lower: float(low), upper: float(high)}
        return schema, self.among(values + [float(high)] * (upper == "maximum"))

    def string(self, _):
        low = self.random.randint(0, 3)
        high = low + self.random.randint(0, 30)
        limits = self.random.choice(
            [{}, {"maxLength": high}, {"minLength": low, "maxLength": high}]
        )
        length = self.among([low, high])
        return {"type": "string"} | limits, lambda: "".join(self.random.choices(TEXT, k=length()))

    def patterned(self, _):
        keyword, table = self.random.choice([("pattern", PATTERNS), ("format", FORMATS)])
        chosen = self.random.choice(list(table))
        return {"type": "string", keyword: chosen}, self.among(table[chosen])

    def listed(self, _):
        values = self.random.sample([*NAMES, 1, 12, -0.5, 0.1 + 0.2, True, None], 4)
        if self.random.random() < 0.3:
            return {"const": values[0]}, self.among(values[:1])
        return {"enum": values}, self.among(values)

    def array(self, depth):
        items, draw = self.any(depth)
        low = self.random.randint(0, 2)
        high = low + self.random.randint(0, 3)
        limits = self.random.choice([{}, {"minItems": low}, {"minItems": low, "maxItems": high}])
        schema = {"type": "array", "items": items} | limits
        return schema, lambda: [draw() for _ in range(self.random.randint(low, high))]

    def tuple(self, depth):
        items, draws = zip(*(self.any(depth) for _ in range(3)), strict=True)
        schema = {"type": "array", "prefixItems": list(items), "items": False, "minItems": 2}
        return schema, lambda: [draw() for draw in draws[: self.random.randint(2, 3)]]

    def object(self, depth):
        names = self.random.sample(NAMES, self.random.randint(1, 4))
        members = {name: self.any(depth) for name in names}
        required = [name for name in names if self.random.random() < 0.6]
        properties = {name: schema for name, (schema, _) in members.items()}
        extras = self.random.choice([None, False, {"type": "null"}])
        schema = {"type": "object", "properties": properties, "required": required}

        def draw():
            chosen = [name for name in names if name in required or self.random.random() < 0.5]
            more = {self.random.choice(["", "abcd", "n", "è"]): None} if extras else {}
            return {name: members[name][1]() for name in chosen} | more

        return schema | ({} if extras is None else {"additionalProperties": extras}), draw

    def mapping(self, depth):
        values, draw = self.any(depth)
        schema = {"type": "object", "additionalProperties": values}
        return schema, lambda: {name: draw() for name in self.random.sample(NAMES, 2)}

    def optional(self, depth):
        schemas, draws = zip(self.any(depth), self.any(depth), strict=True)
        schema = {"anyOf": [*schemas, {"type": "null"}], "default": None}
        return schema, lambda: self.random.choice([*draws, lambda: None])()

    def tagged(self, depth):
        values = {tag: self.any(depth) for tag in ("cat", "car")}
        branches = [
            {"properties": {"tag": {"const": tag}, "v": schema}, "required": ["tag", "v"]}
            for tag, (schema, _) in values.items()
        ]
        pick = self.among(list(values))
        schema = {"type": "object", "oneOf": branches}
        return schema, lambda: {"tag": (tag := pick()), "v": values[tag][1]()}

    def define(self, make):
        name = f"D{len(self.definitions)}"
        self.definitions[name] = None
        self.definitions[name] = make(reference := {"$ref": f"#/$defs/{name}"})
        return reference

    def referred(self, depth):
        schema, draw = self.any(depth)
        return {"allOf": [self.define(lambda _: schema)], "description": "D"}, draw

    def tree(self, depth):
        value, draw = self.any(min(depth, 0))

        def node(itself):
            children = {"type": "array", "items": itself, "maxItems": 2}
            return {"type": "object", "properties": {"v": value, "c": children}, "required": ["v"]}

        return self.define(node), lambda: {"v": draw(), "c": [{"v": draw(), "c": [{"v": draw()}]}]}

    def merged(self, depth):
        other, draw = self.any(depth)
        first = {"type": "object", "properties": {"n": {"type": "number", "minimum": 3}}}
        second = {"properties": {"n": {"type": "integer", "maximum": 11}, "o": other}}
        schema = {"allOf": [first, second], "required": ["n", "o"]}
        return schema, lambda: {"n": self.random.randint(3, 11), "o": draw()}
