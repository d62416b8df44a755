"""What grammar masks cost on the host, with a vocabulary of 128,256 tokens.

    make build/tests/drivers/grammar && python -m tests.bench.masks [TOKENIZER_FOLDER]

Tokens are drawn at random from each mask, as dummy weights would draw them. Times are processor
time for each token: the engine's thread's, and that of the threads that work out new masks.
"""

import sys
import tempfile
from pathlib import Path

from tests.bench.large_tokenizer import write_large_tokenizer
from tests.bench.records import RECORD, RECORDS
from tests.support.grammar_driver import REGEX, SCHEMA, ask

TOKENS = 2000
CASES = {
    "record": (SCHEMA, RECORD),
    "array of 1,000 records": (SCHEMA, RECORDS),
    "any object": (SCHEMA, {"type": "object"}),
    "regex .{1,200}": (REGEX, ".{1,200}"),
}


def measure(folder: Path) -> None:
    questions = [{"kind": kind, "source": case, "walk": TOKENS} for kind, case in CASES.values()]
    index, *answers = ask(folder, [{"kind": REGEX, "source": "a"}, *questions, *questions])
    print(f"token index: {index['compile_us'] / 1000:.0f} ms")
    for name, first, again in zip(CASES, answers, answers[len(CASES) :], strict=False):
        print(
            f"{name}: compile {first['compile_us'] / 1000:.1f} ms; "
            f"first {TOKENS} tokens: engine {first['own_us'] / TOKENS:.1f} us, "
            f"threads {first['threads_us'] / TOKENS:.0f} us; "
            f"cached: engine {again['own_us'] / TOKENS:.1f} us"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) == 1:
            write_large_tokenizer(Path(scratch))
        measure(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
