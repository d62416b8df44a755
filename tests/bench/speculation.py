"""What `--speculative-ngram` gains with the demo's model: one greedy request at a time, in f32.

    make && python -m tests.bench.speculation

The prompts are model-written. It fails if speculation changes an answer.
"""

import argparse
import io
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass

from tests.oracle.cases import DEMO_MODEL
from tests.support.daemon import Daemon

MAX_TOKENS = 128
REPEATS = 3

NOTICE = (
    "The harbour library will close for repairs on 3 March and reopen on 21 April. During that "
    "time, readers can return books at the town hall on Mill Street, and reserved titles will be "
    "sent to the school library. Late fees are suspended until the end of May. Questions go to "
    "Maria Santos, who answers the telephone on weekdays between nine and noon."
)
CODE = """def total_price(items, tax_rate):
    total = 0
    for item in items:
        if item["quantity"] > 0:
            total += item["price"] * item["quantity"]
    return round(total * (1 + tax_rate), 2)
"""
ORDERS = """Order 4471: Maria Santos, Lisbon, 12 brass desk lamps, shipped on 4 March.
Order 4472: Tomas Keller, Vienna, 3 oak bookshelves, cancelled on 5 March.
Order 4473: Aiko Tanaka, Osaka, 40 linen cushions, shipped on 9 March.
Order 4474: Femi Okafor, Lagos, 7 wool carpets, shipped on 11 March.
"""
PROMPTS = {
    "extract sentences": f"{NOTICE}\n\nQuote the sentences above that say where to return books.",
    "extract records": f"{ORDERS}\nList the orders above that were shipped, one on each line.",
    "edit prose": f"Correct the spelling in this text:\n\n{NOTICE.replace('library', 'libary')}",
    "edit code": f"Rename the variable total to subtotal in this code:\n\n```python\n{CODE}```",
    "write freely": "Write a short story about a lighthouse keeper.",
}


@dataclass
class Answer:
    text: str
    tokens: int
    steps: int
    drafted: int
    accepted: int
    seconds: float


def ask(daemon: Daemon, prompt: str, salt: str) -> Answer:
    """A salt of its own keeps the prefill in the time."""
    before = daemon.status()["totals"]
    started_s = time.perf_counter()
    reply = daemon.chat(prompt, max_tokens=MAX_TOKENS, cache_salt=salt)
    seconds = time.perf_counter() - started_s
    after = daemon.status()["totals"]
    names = ("generated_tokens", "steps", "drafted_tokens", "accepted_tokens")
    tokens, steps, drafted, accepted = (after[name] - before[name] for name in names)
    text = reply["choices"][0]["message"]["content"]
    return Answer(text, tokens, steps, drafted, accepted, seconds)


def compare(plain: Daemon, speculating: Daemon, task: str) -> str:
    """A row of the table. The two take turns, and the fastest run of each counts."""
    runs = [
        [ask(daemon, PROMPTS[task], str(repeat)) for daemon in (plain, speculating)]
        for repeat in range(REPEATS)
    ]
    off, on = (min(side, key=lambda answer: answer.seconds) for side in zip(*runs, strict=True))
    if on.text != off.text:
        sys.exit(f"{task}: the answer changed from {off.text!r} to {on.text!r}")
    return (
        f"| {task} | {on.tokens} | {on.accepted} of {on.drafted} | {off.steps} | {on.steps} "
        f"| {off.seconds:.2f} | {on.seconds:.2f} | {off.seconds / on.seconds:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ngram", default="8", help="the value of --speculative-ngram")
    parser.add_argument("--threads", default="2")
    arguments = parser.parse_args()
    flags = (DEMO_MODEL, "--threads", arguments.threads, "--pool-size", "256M")
    with (
        redirect_stdout(io.StringIO()),
        Daemon(*flags) as plain,
        Daemon(*flags, "--speculative-ngram", arguments.ngram) as speculating,
    ):
        rows = [compare(plain, speculating, task) for task in PROMPTS]
    print("| Task | Tokens | Drafts accepted | Steps, off | on | Seconds, off | on | Speed-up |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
