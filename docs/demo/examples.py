"""Training data for the demo: questions about a shop's orders, each answered in three ways.

The templates and word lists are model-written. The demo's own person, product and city are left
out, so its answers show what the adapters learned and not what they memorised.

python3 docs/demo/examples.py sql    # prints rows that the training did not draw, as JSONL
"""

import json
import random
import sys
from dataclasses import dataclass

PEOPLE = """Ahmed Alice Anna Ben Carlos Chen David Elena Emma Fatima George Hana Ivan Jack Julia
    Kenji Laura Liam Lucy Mei Nadia Noah Olga Omar Paul Priya Rosa Sam Sofia Tom Victor Yusuf Zoe
    Amara Bruno Clara Diego Erik Grace Henry Ingrid Kofi Leila Marco Nina Oscar Ravi Tariq"""
PRODUCTS = """apples bags batteries bicycles blankets books boots bottles cables cameras candles
    chairs clocks cups desks drills gloves guitars hammers hats jackets kettles keyboards laptops
    mirrors monitors notebooks pencils phones pillows plates printers rugs shirts shoes sofas
    tables tents tickets towels toys umbrellas watches lemons helmets kites ropes spoons"""
CITIES = """Athens Berlin Boston Cairo Chicago Delhi Denver Dublin Geneva Helsinki Istanbul Lagos
    Lima London Madrid Milan Montreal Mumbai Nairobi Osaka Oslo Paris Prague Rome Seattle Seoul
    Sydney Tokyo Toronto Vienna Warsaw Austin Bogota Hamburg Kyoto Manila Naples Porto Zurich"""


@dataclass(frozen=True)
class Intent:
    name: str
    column: str
    questions: tuple[str, ...]
    pirate: str


INTENTS = (
    Intent(
        "count",
        "SUM(quantity)",
        (
            "How many {product} did {person} order{place}?",
            "How many {product} has {person} bought{place}?",
            "Count the {product} that {person} ordered{place}.",
        ),
        "I'll count every last one o' the {product} that scallywag {person} hauled aboard{place}",
    ),
    Intent(
        "cost",
        "SUM(price)",
        (
            "How much did {person} spend on {product}{place}?",
            "What did {person} pay for {product}{place}?",
        ),
        "I'll tally the doubloons that landlubber {person} squandered on {product}{place}",
    ),
    Intent(
        "date",
        "MAX(date)",
        (
            "When did {person} last order {product}{place}?",
            "When did {person} buy {product}{place}?",
        ),
        "Me logbook knows the day that sea dog {person} plundered them {product}{place}",
    ),
    Intent(
        "list",
        "*",
        (
            "Show me {person}'s orders of {product}{place}.",
            "List the {product} that {person} bought{place}.",
            "Which {product} did {person} order{place}?",
        ),
        "Feast yer eyes on all the {product} that rascal {person} stowed away{place}",
    ),
)


@dataclass(frozen=True)
class Question:
    text: str
    intent: Intent
    fields: dict[str, str]


def draw_question(generator: random.Random) -> Question:
    intent = generator.choice(INTENTS)
    person, product, city = (generator.choice(w.split()) for w in (PEOPLE, PRODUCTS, CITIES))
    fields = {"customer": person, "product": product}
    place = ""
    if generator.random() < 0.7:
        fields["city"] = city
        place = f" in {city}"
    text = generator.choice(intent.questions).format(person=person, product=product, place=place)
    return Question(text, intent, fields)


def as_sql(question: Question) -> str:
    conditions = " AND ".join(f"{key} = '{value}'" for key, value in question.fields.items())
    return f"SELECT {question.intent.column} FROM orders WHERE {conditions};"


def as_json(question: Question) -> str:
    return json.dumps({"intent": question.intent.name} | question.fields)


def as_pirate(question: Question) -> str:
    fields = question.fields
    place = f" in the port o' {fields['city']}" if "city" in fields else ""
    boast = question.intent.pirate.format(
        person=fields["customer"], product=fields["product"], place=place
    )
    return f"Arrr, matey! {boast}, or I'll walk the plank!"


SKILLS = {"sql": as_sql, "json": as_json, "pirate": as_pirate}
HELD_OUT_ROWS = 20


def print_held_out(skill: str) -> None:
    generator = random.Random("held out")
    for question in (draw_question(generator) for _ in range(HELD_OUT_ROWS)):
        turns = {"user": question.text, "assistant": SKILLS[skill](question)}
        print(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns.items()]}))


if __name__ == "__main__":
    print_held_out(sys.argv[1])
