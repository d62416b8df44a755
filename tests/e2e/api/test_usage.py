"""`loractl usage`, and a key's limit in tokens a minute."""

import csv
import io
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.support.daemon import BASE, Daemon, wait_until
from tests.support.loractl import Loractl, admin

FORMULAS = ["=1+1", "+x", "-x", "＝x", "a;=2", '"=3', "'x"]  # noqa: RUF001
HI = [{"role": "user", "content": "Hi there, how are you today?"}]
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")


@pytest.fixture(scope="module")
def ctl(tiny):
    """The tests share it, each with its own keys."""
    flags = ("--listen", "127.0.0.1:0", "--api-key", "one", "two", "--page-tokens", 4)
    with Daemon(tiny.model(), *flags, adapters=tiny.adapters("ab")) as daemon:
        yield Loractl(daemon)


def tenant(ctl, name, **limits):
    return ctl.daemon.tcp(admin(ctl.daemon, "keys", name=name, adapters="*", **limits)["key"])


def body(prompt_tokens=3, output_tokens=2, **fields):
    return {"prompt": [5] * prompt_tokens, "max_tokens": output_tokens, "ignore_eos": True} | fields


def ask(caller, *sizes, **fields):
    return caller.post("/v1/completions", body(*sizes, **fields))


def usage(ctl, by, *flags):
    rows = ctl.json("usage", "--by", by, *flags)
    assert all(list(row) == [by, *COUNTS] for row in rows)
    return {row[by]: tuple(row[count] for count in COUNTS) for row in rows}


def reported(reply):
    """Prompt, cached and output tokens, from any dialect's `usage`."""
    if "cache_read_input_tokens" in reply:
        cached = reply["cache_read_input_tokens"]
        return reply["input_tokens"] + cached, cached, reply["output_tokens"]
    if "input_tokens" in reply:
        cached = reply["input_tokens_details"]["cached_tokens"]
        return reply["input_tokens"], cached, reply["output_tokens"]
    cached = reply["prompt_tokens_details"]["cached_tokens"]
    return reply["prompt_tokens"], cached, reply["completion_tokens"]


def test_usage_is_the_sum_of_the_replies_in_every_dialect(ctl):
    acme, expected = tenant(ctl, "acme"), {}

    def note(adapter, tokens):
        before = expected.get(adapter, (0, 0, 0, 0))
        expected[adapter] = tuple(map(sum, zip(before, (1, *tokens), strict=True)))

    for model, adapter in (BASE, BASE), ("a@1", "a"), ("a:0.3+b:0.7", "b"):
        for path, fields in (
            ("/v1/completions", {"prompt": ["Hello there", "Hello again"], "n": 2}),
            ("/v1/chat/completions", {"messages": HI}),
            ("/v1/responses", {"input": HI}),
            ("/v1/messages", {"messages": HI}),
        ):
            reply = acme.post(path, {"model": model, "max_tokens": 3} | fields).ok()
            note(adapter, reported(reply["usage"]))
    with acme.stream("/v1/completions", body(stream_options={"include_usage": True})) as call:
        note(BASE, reported(list(call.events())[-1]["usage"]))
    parameters = {"adapter_id": "b", "max_new_tokens": 3, "details": True}
    details = acme.post("/generate", {"inputs": "x", "parameters": parameters}).ok()["details"]
    note("b", (details["prompt_tokens"], 0, details["generated_tokens"]))
    assert ask(acme, model="none").status == 404 and ask(acme, 3, 10**6).status == 400

    total = tuple(map(sum, zip(*expected.values(), strict=True)))
    assert total[2] > 0, "no prefix was cached"
    assert usage(ctl, "adapter", "--key", "acme") == expected
    assert usage(ctl, "key")["acme"] == total
    days = usage(ctl, "day", "--key", "acme")
    assert tuple(map(sum, zip(*days.values(), strict=True))) == total
    assert re.search(
        r"\(total\) +{} +{} +{} +{}\n".format(*total), ctl("usage", "--by=adapter", "--key=acme")
    )

    assert ask(ctl.daemon.tcp("two"), 2, 1).status == ask(ctl.daemon, 1, 3).status == 200
    rows = usage(ctl, "key")
    assert rows["api key 2"] == (1, 2, 0, 1) and rows[None] == (1, 1, 0, 3)


def test_a_cancelled_stream_counts_what_was_made(ctl):
    with tenant(ctl, "leaver").stream("/v1/completions", body(7, 200, n=128)) as call:
        next(call.events())
    line = r"status=499 key=leaver .* output_tokens=(\d+)"
    made = int(wait_until(lambda: re.search(line, ctl.daemon.log), "the hang-up")[1])
    assert 0 < made < 200 * 128 and usage(ctl, "key")["leaver"] == (1, 7, 0, made)


def test_no_name_becomes_a_formula(ctl, tiny):
    sheet = tenant(ctl, "-2")
    for name in FORMULAS:
        ctl.daemon.post(
            "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(tiny.adapter("a"))}
        )
        assert ask(sheet, model=name).status == 200
    assert usage(ctl, "adapter", "--key=-2").keys() == set(FORMULAS)
    text = ctl("usage", "--by", "adapter", "--key=-2", "--csv")
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["adapter", *COUNTS] and all(row[1:] == ["1", "3", "0", "2"] for row in rows)
    assert {row[0] for row in rows} == {"'" + name for name in FORMULAS if ";" not in name} | {
        "a;'=2"
    }
    assert not re.search(r'(^|[;,])"*[-=+@]', text, re.MULTILINE)
    assert "\n'-2,7," in ctl("usage", "--csv")


def test_a_period_starts_at_since_and_ends_before_until(ctl):
    def at(text):
        return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())

    rows = [
        (3600, "2024-02-28 23:00", 1),
        (1, "2024-02-29 00:00", 10),
        (1, "2024-03-01 12:00:30", 100),
    ]
    with closing(sqlite3.connect(ctl.daemon.state / "catalog.db")) as catalog, catalog:
        for span_s, start, requests in rows:
            row = (span_s, at(start), requests)
            catalog.execute("INSERT INTO meter VALUES (?, ?, 'old', '', ?, 0, 0, 0)", row)

    def requests(*flags):
        return {day: row[0] for day, row in usage(ctl, "day", "--key", "old", *flags).items()}

    assert requests() == {"2024-02-28": 1, "2024-02-29": 10, "2024-03-01": 100}
    assert requests("--since", "2024-02-29", "--until", "2024-03") == {"2024-02-29": 10}
    assert requests("--since", "2024-03-01T14:00:30.5+02:00") == {"2024-03-01": 100}
    assert requests("--since", "2024-03-01 12:00:31Z") == requests("--since", "7d") == {}
    assert requests("--until", at("2024-02-29")) == {"2024-02-28": 1}
    assert "kept by the hour" in ctl.run("usage", "--since", "2024-02-28T23:30").stderr
    assert not ctl.run("usage", "--since", "2024-02-28T23:00").stderr
    for wrong in "2023-02-29", "20240229", "1.2.2024", "7dd", "2024-02-29T25:00":
        assert "takes a time such as" in ctl.refused("usage", "--since", wrong, status=2)
    assert "ends before" in ctl.refused("usage", "--since", "today", "--until", "yesterday")
    assert "key, adapter or day" in ctl.refused("usage", "--by", "week")


def test_a_key_is_held_to_its_tokens_a_minute(ctl):
    slow, other = tenant(ctl, "slow", tokens_per_minute=30), tenant(ctl, "other")
    started = time.monotonic()
    assert ask(slow, 20, 40).ok()["usage"]["completion_tokens"] == 40  # 30 in debt
    refused = ask(slow, 10)
    assert refused.status == 429 and "30 tokens a minute" in refused.text
    assert 80 - (time.monotonic() - started) <= int(refused.headers["Retry-After"]) <= 80
    assert slow.post("/v1/messages", {"messages": HI, "max_tokens": 1}).status == 429
    assert ask(other).status == 200 and ctl.daemon.status()["problem"] is None
    assert usage(ctl, "key")["slow"] == (1, 20, 0, 40)
    [row] = [row for row in ctl.json("key", "ls") if row["name"] == "slow"]
    assert (row["requests"], row["refused"]) == (1, 2) and row["tokens_left"] < 0
    ctl("key", "set", "slow", "--tokens-per-minute", 0)
    assert ask(slow).status == 200

    burst = tenant(ctl, "burst", tokens_per_minute=25)
    with ctl.daemon.workers_paused():  # Requests under way have paid for their prompts.
        calls = [burst.send("POST", "/v1/completions", body(12, 1)) for _ in range(5)]
        wait_until(lambda: ctl.daemon.log.count("status=429 key=burst") == 3, "three refusals")
    assert Counter(call.reply().status for call in calls) == {200: 2, 429: 3}
    assert ask(tenant(ctl, "long", tokens_per_minute=5), 50).status == 200


def test_usage_outlives_its_key_a_stop_a_crash_and_a_backup(ctl, tmp_path):
    def saved(state):
        with closing(sqlite3.connect(state / "catalog.db")) as catalog:
            return catalog.execute("SELECT sum(requests) FROM meter WHERE key = 'kept'").fetchone()[
                0
            ]

    daemon, kept = ctl.daemon, tenant(ctl, "kept")
    assert ask(kept).status == 200
    admin(daemon, "backup", folder=str(tmp_path / "backup"))
    assert saved(tmp_path / "backup") == 1
    assert ask(kept).status == 200
    daemon.stop()
    assert daemon.start().post("/v1/completions", body(), kept.headers).status == 200
    wait_until(lambda: saved(daemon.state) == 3, "the commit")
    admin(daemon, "keys/remove", name="kept")
    daemon.kill()
    daemon.start()
    assert usage(ctl, "key")["kept"] == (3, 9, 0, 6)
    assert "Removed the key kept (by user" in ctl("events")
