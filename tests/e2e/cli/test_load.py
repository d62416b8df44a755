"""`loractl load`: its report against the daemon's own counts."""

import json
import re
import signal
from collections import Counter

import pytest

from tests.support.daemon import BASE, Daemon, wait_until
from tests.support.loractl import Loractl, run_loractl

NAMES = ["team/a", "team/b", "team/c", 'odd "%n" 名']
SHORT = ("--prompt-tokens", 2, "--output-tokens", 1)


@pytest.fixture(scope="module")
def ctl(tiny):
    adapters = dict(zip(NAMES, tiny.adapters("abcd").values(), strict=True))
    with Daemon(tiny.model(), adapters=adapters) as daemon:
        yield Loractl(daemon)


def served(ctl):
    return Counter({row["name"]: row["requests"] for row in ctl.json("ls")})


def generated(daemon):
    return daemon.status()["totals"]["generated_tokens"]


def test_counts_are_the_daemons(ctl):
    ctl("evict", "team/a", "--to", "disk")
    before, served_before = ctl.daemon.status(), served(ctl)
    lengths = ("--prompt-tokens", "8-40", "--output-tokens", "2-9")
    report = ctl.json("load", "--requests", 40, "-c", 5, "--popularity", "uniform", *lengths)
    after = ctl.daemon.status()

    assert report["requests"] == {
        "sent": 40,
        "completed": 40,
        "failed": 0,
        "unfinished": 0,
        "most_in_flight": 5,
    }
    assert set(report["models"]) == set(NAMES)
    wait_until(lambda: served(ctl) - served_before == report["models"], "the usage to agree")
    grown = {key: after["totals"][key] - before["totals"][key] for key in after["totals"]}
    prompt, output = grown["prompt_tokens"], grown["generated_tokens"]
    assert report["tokens"] == {"prompt": prompt, "output": output}
    assert 8 * 40 < prompt < 40 * 40 and 2 * 40 < output < 9 * 40
    seconds = report["elapsed_ms"] / 1000
    assert report["per_second"]["output_tokens"] == pytest.approx(output / seconds, abs=0.01)

    counts = {"first_token": 40, "per_token": 40, "whole_request": 40, "token_gap": output - 40}
    for key, count in counts.items():
        times = report[key]
        assert times["count"] == count
        assert 0 <= times["p50_ms"] <= times["p90_ms"] <= times["p99_ms"] <= times["max_ms"]
    for stage, swaps in report["swaps"].items():
        assert (
            swaps["count"] == after["swaps"][stage]["count"] - before["swaps"][stage]["count"] > 0
        )
        assert swaps["p50_ms"] <= swaps["p99_ms"] <= swaps["max_ms"]


def test_times_add_up_and_include_the_daemons(ctl):
    start = len(ctl.daemon.log)
    report = ctl.json("load", "team/a", "--requests", 1, "--prompt-tokens", 50)
    line = wait_until(lambda: re.search(r"prefill_ms=(\S+)", ctl.daemon.log[start:]), "the log")
    first, each, whole = (report[key] for key in ("first_token", "per_token", "whole_request"))
    assert first["max_ms"] >= float(line[1]) - 0.1
    # Each of the 63 gaps is rounded down to a microsecond.
    assert first["max_ms"] + 63 * each["max_ms"] == pytest.approx(whole["max_ms"], abs=0.064)
    assert whole["p50_ms"] == pytest.approx(whole["max_ms"], rel=0.002)
    assert whole["max_ms"] <= report["elapsed_ms"]


def test_a_seed_repeats_the_traffic_without_the_prefix_cache(ctl):
    def traffic(*flags):
        lengths = ("--prompt-tokens", "70-90", "--output-tokens", "1-4")
        report = ctl.json("load", "--requests", 12, *lengths, *flags)
        return report["models"], report["tokens"]

    assert traffic("--seed", 7) == traffic("--seed", 7, "-c", 1) != traffic("--seed", 8)
    assert ctl.daemon.status()["totals"]["cached_tokens"] == 0


@pytest.mark.parametrize(
    ("flags", "exponent"), [((), 1), (("--zipf-exponent", 2), 2), (("--popularity", "uniform"), 0)]
)
def test_popularity_follows_the_law(ctl, flags, exponent):
    ranked, total = ["team/c", "team/a", "team/b", BASE], 400
    report = ctl.json("load", "team/c", "team/*", "--base", "--requests", total, *SHORT, *flags)
    assert set(report["models"]) == set(ranked)
    weights = [rank**-exponent for rank in range(1, 5)]
    for name, weight in zip(ranked, weights, strict=True):
        share = weight / sum(weights)
        deviation = (total * share * (1 - share)) ** 0.5
        assert abs(report["models"][name] - total * share) < 4 * deviation


def test_a_rate_keeps_sending_to_a_stalled_daemon(ctl):
    with ctl.daemon.workers_paused(until_requests=50):
        process = ctl.start("--json", "load", BASE, "--rate", 200, "--duration", 0.5, *SHORT)
    report = json.loads(process.communicate()[0])
    assert 60 < report["requests"]["sent"] < 140  # 100, give or take four deviations
    assert report["requests"]["most_in_flight"] >= 50
    assert report["models"] == {BASE: report["requests"]["sent"]}


def test_a_duration_lets_the_last_requests_finish(ctl):
    report = ctl.json("load", "--duration", 0.2, *SHORT)
    assert report["elapsed_ms"] >= 200
    assert report["requests"]["completed"] == report["requests"]["sent"] > 0


def test_an_interrupt_prints_what_was_measured(ctl):
    before = generated(ctl.daemon)
    process = ctl.start("load", "--duration", 0, "-c", 2, "--output-tokens", 4)
    wait_until(lambda: generated(ctl.daemon) > before + 20, "some requests")
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert int(re.search(r"(\d+) completed", output)[1]) >= 3
    assert "interrupted, with 2 unfinished" in output
    assert re.search(r"time to first token +\d+( +[\d.]+ \S+){5}\n", output)


def test_refusals_are_counted_by_status(tiny, serve):
    daemon = serve(tiny.model(), "--max-num-seqs", 1, "--max-waiting", 2)
    with daemon.workers_paused():
        process = Loractl(daemon).start("--json", "load", "--requests", 8, *SHORT)
        wait_until(lambda: "status=429" in daemon.log, "a refusal")
    output, errors = process.communicate()
    report = json.loads(output)
    wait_until(lambda: len(re.findall(r"route=/v1/completions", daemon.log)) == 8, "the log")
    refused = daemon.log.count("status=429")
    assert process.returncode == 1 and f"{refused} of 8 requests failed" in errors
    (error,) = report["errors"]
    assert (error["status"], error["count"]) == (429, refused) and "waiting" in error["message"]
    assert (report["requests"]["failed"], report["requests"]["completed"]) == (refused, 8 - refused)


def test_a_lost_daemon_still_gets_a_report(tiny, serve):
    daemon = serve(tiny.model())
    with daemon.workers_paused(until_requests=3):
        process = Loractl(daemon).start("--json", "load", "--duration", 1, "-c", 3, *SHORT)
    daemon.kill()
    report = json.loads(process.communicate()[0])
    assert process.returncode == 3 and report["swaps"] is None
    assert [error["status"] for error in report["errors"]] == [0]
    assert report["requests"]["failed"] <= 3 * 11  # It rests for 100 ms after each.


def test_it_works_over_tcp_without_a_tokenizer(tiny, serve, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny.model() / "config.json").read_bytes())
    flags = ("--load-format", "dummy", "--listen", "127.0.0.1:0", "--admin-key", "secret")
    daemon = serve(tmp_path, *flags, "--api-key", "other")
    address = ("--url", f"http://127.0.0.1:{daemon.port}", "--admin-key", "secret")
    result = run_loractl(*address, "--json", "load", "--requests", 3, "--output-tokens", 5)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["tokens"] == {"prompt": 3 * 128, "output": 15}
    assert generated(daemon) == 15


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--rate", 1, "-c", 1), 2, "not both"),
        (("-c", 0), 2, "from 1 to"),
        (("--requests", 1.5), 2, "whole number"),
        (("--prompt-tokens", "9-3"), 2, "range such as"),
        (("--output-tokens", "-1"), 2, "range such as"),
        (("--popularity", "flat"), 2, "zipf or uniform"),
        (("--popularity", "uniform", "--zipf-exponent", 2), 2, "needs --popularity zipf"),
        (("--prompt-tokens", 1000000), 1, "does not fit the context"),
        (("team/*", "nobody*"), 1, "matches 'nobody*'"),
    ],
)
def test_bad_options_are_refused(ctl, arguments, status, message):
    assert message in ctl.refused("load", *arguments, status=status)
