"""One daemon under rounds of traffic, each disturbed by an operator and perhaps a worker's death.

Every token and log-probability that arrives is compared with PEFT's, also of cancelled requests.
"""

import os
import random
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from tests.oracle.cases import NEW_TOKENS, plain_adapters, read_expected
from tests.oracle.tiny import Tiny
from tests.soak.rollouts import FAMILY, Name
from tests.support.answers import request_body
from tests.support.daemon import BASE, Call, Daemon, wait_until
from tests.support.loractl import admin, agrees, check_ledger

# The adapters of a pair have recorded answers for some of the same prompts.
PAIRS = (("r1", "r5"), ("r8-rslora", "r16"), ("r17-part", "r64"))
NAMES = 12
CLIENTS = 16
REQUESTS_PER_CLIENT = 2
ROUNDS_PER_KILL = 4

# Neither the pool nor the host cache holds the adapters of one round.
FLAGS = (
    *("--pool-size", "3M", "--page-tokens", 16, "--host-cache", "3M", "--max-model-len", 512),
    *("--max-num-seqs", 16, "--max-num-batched-tokens", 64, "--speculative-ngram", 4),
    *("--keep-versions", 3, "--log-level", "warning"),
)
FRACTIONS = (0.45, 0.5, 0.6, 0.8)

Choice = dict[str, Any]


def read_stream(call: Call, interrupt_after: int, interrupt: Callable[[], bool]) -> list[Choice]:
    """Joins the frames of each choice. `interrupt` returns whether to read on."""
    choices: dict[int, Choice] = defaultdict(
        lambda: {"token_ids": [], "logprobs": {"token_logprobs": []}}
    )
    for count, event in enumerate(call.events(), 1):
        if "error" in event:
            assert count > interrupt_after and event["error"]["code"] == 499, event
            break
        (piece,) = event["choices"]
        choice = choices[piece["index"]]
        choice["token_ids"] += piece["token_ids"]
        choice["logprobs"]["token_logprobs"] += piece["logprobs"]["token_logprobs"]
        if count == interrupt_after and not interrupt():
            break
    return list(choices.values())


class Rounds:
    def __init__(self, daemon: Daemon, tiny: Tiny, seed: int) -> None:
        self.daemon = daemon
        self.counts: Counter[str] = Counter()
        self._draw = random.Random(seed)
        folders = [tiny.model(FAMILY), *plain_adapters(tiny, FAMILY).values()]
        self._cases = {
            content: {tuple(case["prompt"]): case for case in record["cases"]}
            for content, record in read_expected(FAMILY, folders).items()
        }
        self._names = [Name(daemon, f"name-{i}", PAIRS[i % len(PAIRS)]) for i in range(NAMES)]
        for name in self._names:
            name.roll_out(self._draw)

    def device(self) -> dict[str, Any]:
        return self.daemon.status()["devices"][0]

    def run_one(self, kills: bool = True) -> None:
        """Returns with nothing under way, and the ledger checked."""
        number = self.counts["rounds"]
        operations = [self._roll_out, self._evict, self._roll_out, self._pin, self._set_fraction]
        tasks = [self._client] * CLIENTS + [operations[number % len(operations)]]
        if kills and number % ROUNDS_PER_KILL == 1:
            tasks.append(self._kill_worker)
        draws = [random.Random(self._draw.random()) for _ in tasks]
        with ThreadPoolExecutor(len(tasks)) as threads:
            for counts in threads.map(lambda task, draw: task(draw), tasks, draws):
                self.counts += counts
        self.counts["rounds"] += 1
        wait_until(lambda: self.device()["restarts"] >= self.counts["worker kills"], "a worker")
        check_ledger(self.daemon)
        assert self.device()["restarts"] == self.counts["worker kills"], "a worker died by itself"

    # ---- Clients

    def _client(self, draw: random.Random) -> Counter[str]:
        return sum((self._request(draw) for _ in range(REQUESTS_PER_CLIENT)), Counter())

    def _request(self, draw: random.Random) -> Counter[str]:
        name = draw.choice([None, *self._names])
        first, *others = (self._cases[content] for content in (name.contents if name else [BASE]))
        prompt = draw.choice([each for each in first if all(each in cases for cases in others)])
        n = draw.choice([1, 1, 1, 3])
        manner = draw.choice(["whole", "streamed"] * 3 + ["abandoned", "hung up", "cancelled"])
        request_id = f"soak-{draw.getrandbits(64):x}"
        body = request_body(name.name if name else BASE, list(prompt), n=n, logprobs=0)
        body |= {"cache_salt": f"salt-{draw.randrange(2)}", "request_id": request_id}
        body["stream"] = manner not in ("whole", "abandoned")

        sent_s = time.monotonic()
        with self.daemon.send("POST", "/v1/completions", body) as call:
            if manner == "abandoned":
                time.sleep(draw.uniform(0, 0.05))
                return Counter({f"requests {manner}": 1})
            if manner == "whole":
                choices = call.reply().ok()["choices"]
            else:
                after = 1 << 30 if manner == "streamed" else draw.randint(1, NEW_TOKENS // 2)
                choices = read_stream(call, after, partial(self._interrupt, manner, request_id))
            version = call.response.headers.get("X-Lorad-Adapter", "").rpartition("@")[2]

        content = name.content_served(int(version), sent_s) if name else BASE
        case = self._cases[content][prompt]
        lengths = [len(choice["token_ids"]) for choice in choices]
        is_complete = lengths == [NEW_TOKENS] * n or manner in ("hung up", "cancelled")
        is_right = choices and all(agrees(choice, case) for choice in choices)
        assert is_complete and is_right, f"{body} got {choices} from {content}"
        return Counter({f"requests {manner}": 1, "tokens checked": sum(lengths)})

    def _interrupt(self, manner: str, request_id: str) -> bool:
        if manner == "cancelled":
            # It may have ended meanwhile.
            assert self.daemon.post("/admin/cancel", {"id": request_id}).status in (200, 404)
        return manner == "cancelled"

    # ---- Disturbances

    def _roll_out(self, draw: random.Random) -> Counter[str]:
        draw.choice(self._names).roll_out(draw)
        return Counter(["roll-outs"])

    def _evict(self, draw: random.Random) -> Counter[str]:
        names = [name.name for name in draw.sample(self._names, 4)]
        admin(self.daemon, "evict", names=names, to=draw.choice(["host", "disk"]))
        return Counter(["evictions on command"])

    def _pin(self, draw: random.Random) -> Counter[str]:
        name = self._names[0]  # Its versions are small enough to leave room for any other.
        admin(self.daemon, "pin", names=[name.name])
        name.roll_out(draw)
        admin(self.daemon, "unpin", names=[name.name])
        return Counter(["pins", "roll-outs"])

    def _set_fraction(self, draw: random.Random) -> Counter[str]:
        admin(self.daemon, "fraction", value=draw.choice(FRACTIONS))
        return Counter(["changes of the fraction"])

    def _kill_worker(self, draw: random.Random) -> Counter[str]:
        pid = self.device()["pid"]
        assert pid > 0
        time.sleep(draw.uniform(0, 0.2))
        os.kill(pid, signal.SIGKILL)
        return Counter(["worker kills"])
