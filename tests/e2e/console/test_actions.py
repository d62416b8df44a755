"""`loractl top` in tmux against a real daemon: its figures and each action's effect are checked
through `loractl --json`."""

import os
import re
import shlex
import signal
import subprocess
import time
from contextlib import ExitStack

import pytest

from tests.support.daemon import SANITIZER_REPORT, wait_until
from tests.support.loractl import PROGRAM, Loractl, import_path
from tests.support.mocks.hub import Fault, MockHub

MIB = 1 << 20
TIMEOUT_S = 30


class Tmux:
    """A private server with the console in its one pane."""

    def __init__(self, daemon):
        self.folder = daemon.folder
        command = shlex.join([str(PROGRAM), "--socket", str(daemon.socket), "top"])
        script = f"{command} 2>errors; echo $? >status"
        self.run("new-session", "-d", "-x", "100", "-y", "30", "-c", self.folder, script)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        status = self.folder / "status"
        try:
            self.press("C-c")
            wait_until(lambda: status.exists() and status.read_text(), "it to end", TIMEOUT_S)
        finally:
            self.run("kill-server", check=False)
            errors = (self.folder / "errors").read_text()
            assert not SANITIZER_REPORT.search(errors), errors
        assert status.read_text() == "0\n", errors

    def run(self, *arguments, check=True):
        command = ["tmux", "-u", "-S", self.folder / "tmux", "-f", "/dev/null", *arguments]
        environment = os.environ | {"LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"}
        return subprocess.run(
            command, check=check, capture_output=True, encoding="utf-8", env=environment
        ).stdout

    def press(self, *keys):
        self.run("send-keys", *keys)

    def type(self, text):
        self.run("send-keys", "-l", str(text))

    def wait_until(self, condition, what):
        """The condition is given the pane's text, with each run of spaces as one."""
        deadline = time.monotonic() + TIMEOUT_S
        while not condition(re.sub(" +", " ", pane := self.run("capture-pane", "-p"))):
            assert time.monotonic() < deadline, f"waited for {what}, and saw:\n{pane}"
            time.sleep(0.03)

    def wait_for(self, *texts):
        self.wait_until(lambda pane: all(text in pane for text in texts), texts)

    def wait_for_no(self, text):
        self.wait_until(lambda pane: text not in pane, f"{text!r} to go")

    def select(self, name):
        self.press("2", "/", "C-u", name, "Enter")
        self.wait_for(f"/{name}: 1 match", f"> {name} ")


@pytest.fixture
def console(serve, tiny):
    """Starts a daemon with sql@1, sql@2 (live), legal and triage, and the console on it."""
    with ExitStack() as running:

        def start(**options):
            daemon = serve(tiny.model(), **options)
            for name, seed in [("sql", "a"), ("sql", "b"), ("legal", "c"), ("triage", "d")]:
                import_path(daemon, name, tiny.adapter(seed))
            tmux = running.enter_context(Tmux(daemon))
            tmux.wait_for("Adapters 3:")
            return daemon, Loractl(daemon), tmux

        yield start


def figure(size_bytes):
    return f"{size_bytes / MIB:.1f}"


def test_the_figures_on_screen_are_loractls(console):
    daemon, ctl, tmux = console()
    for name in ("sql", "sql", "legal"):
        daemon.complete(list(range(5, 150)), model=name, max_tokens=4)
    ctl("evict", "legal")
    tmux.run("resize-window", "-x", "140", "-y", "40")
    status, rows = ctl.json("status"), ctl.rows()
    (device,) = status["devices"]
    memory = device["memory"]
    assert memory["adapters"] > 0
    assert memory["cached"] > 0
    tmux.wait_for(
        *(f"{use} {figure(memory[use])}" for use in ("weights", "adapters", "cached", "free")),
        f"pool {figure(memory['pool'])}",
        f"adapter ceiling {figure(device['adapter_ceiling'])}",
        f"device hits {100 * status['last_minute']['device_hits']:.0f}%",
        "Adapters 3: device 1, host 1, disk 1",
    )
    for name, row in rows.items():
        swap = "-" if row["last_swap_ms"] is None else f"{row['last_swap_ms']:.1f}"
        start = f"{name} {row['version']} {row['rank']} {figure(row['bytes'])} {row['tier']}"
        pattern = re.compile(rf"{start} 0 0 [\d.]+ {swap} {row['requests']} ")
        tmux.wait_until(pattern.search, pattern)
    tmux.select("legal")
    tmux.wait_for(ctl.json("why", "legal")["lines"][0])
    tmux.press("4")
    tmux.wait_for(f"{status['swaps']['host_to_device']['count']} in 60 s", "sql@2 host→device done")
    tmux.press("5")
    tmux.wait_for(ctl.json("events")[-1]["message"])


def test_the_daemon_keeps_the_history_for_the_graphs(serve, tiny):
    daemon = serve(tiny.model())
    daemon.complete("Hello", max_tokens=30, ignore_eos=True)

    def trends():
        return daemon.get("/admin/trends?window_s=600").ok()

    wait_until(lambda: any(trends()["tokens_per_s"]), "a sample of the tokens")
    wait_until(lambda: any(trends()["first_token_p99_ms"]), "a sample of the first token")
    assert len(trends()["waiting"]) == 600
    assert trends()["waiting"][0] is None
    assert daemon.get("/admin/trends?window_s=601").status == 400


def test_a_page_can_follow_a_row(serve, tiny):
    daemon = serve(tiny.model(), adapters={name: tiny.adapter("a") for name in "abcdefgh"})

    def page(query):
        reply = daemon.get(f"/admin/adapters?limit=3&{query}").ok()
        return reply["offset"], "".join(row["name"] for row in reply["adapters"])

    assert page("locate=g") == (0, "abc")
    assert page("locate=c&follow=true") == (0, "abc")
    assert page("locate=g&follow=true") == (5, "fgh")
    assert page("offset=50&follow=true") == (6, "gh")


def test_preload_pin_unpin_and_evict(console):
    _, ctl, tmux = console()
    tmux.select("legal")
    for keys, outcome, tier, pinned in [
        (["p"], "Preloaded legal", "device", False),
        (["P"], "Pinned legal", "device", True),
        (["e", "y"], "Evicting legal: refused", "device", True),
        (["P", "y"], "Unpinned legal", "device", False),
        (["e", "y"], "Evicted legal", "host", False),
        (["p"], "Preloaded legal", "device", False),
        (["e", "Right", "y"], "Evicted legal", "disk", False),
    ]:
        tmux.press(*keys)
        tmux.wait_for(outcome)
        row = ctl.rows()["legal"]
        assert (row["tier"], row["pinned"]) == (tier, pinned)
        tmux.wait_for(f"{tier} pinned 0" if pinned else f"{tier} 0")


def test_marked_rows_are_counted_and_acted_on_together(console):
    _, ctl, tmux = console()
    tmux.press("2")
    tmux.wait_for("> legal")
    tmux.press("Space", "Down", "Space", "P")
    total = sum(ctl.rows()[name]["bytes"] for name in ("legal", "triage"))
    tmux.wait_for(f"Pin 2 adapters, {total / 1024:.1f} KiB?", "legal, triage")
    tmux.press("y")
    tmux.wait_for("Pinned 2 adapters")
    assert [name for name, row in ctl.rows().items() if row["pinned"]] == ["legal", "triage"]


def test_a_canary_from_start_to_end_with_its_comparison_in_view(console):
    daemon, ctl, tmux = console()
    tmux.select("sql")
    tmux.press("c")
    tmux.wait_for("1 previous", "> 2 live")
    assert "1 previous" in " ".join(ctl("show", "sql").split())
    tmux.press("Up", "c")
    tmux.wait_for("Start a canary of sql@1?", "Sends 10% of requests to @1, and the rest to @2.")
    tmux.press("y")
    tmux.wait_for("10% of requests go to the canary sql@1", "disk canary")
    assert ctl.json("show", "sql")["canary"] == {"version": 1, "share": 0.1, "guard": True}

    for _ in range(8):
        daemon.complete([5, 6], model="sql", max_tokens=3, ignore_eos=True)
    tmux.press("c")
    comparison = " ".join(ctl("show", "sql").split("guarded:")[1].split())
    tmux.wait_until(lambda pane: comparison in " ".join(pane.replace("│", "").split()), comparison)
    tmux.press("Right", "Space", "y")
    tmux.wait_for("25% of requests go to the canary sql@1")
    assert ctl.json("show", "sql")["canary"] == {"version": 1, "share": 0.25}

    tmux.press("c", "b")
    tmux.wait_for("Ends the canary: @2 gets every request.")
    ctl("rollback", "sql")
    tmux.press("y")
    tmux.wait_for("it was over already")
    assert ctl.rows()["sql"]["version"] == 2

    ctl("promote", "sql@1", "--share", 0.5)
    tmux.press("v")
    tmux.wait_for("1 canary 50%", "Cut off by length")
    tmux.press("Up", "c", "v")
    tmux.wait_for("Promotes @1")
    tmux.press("y")
    tmux.wait_for("Promoted sql@1; this ended the canary @1")
    assert ctl.rows()["sql"]["version"] == 1


def test_roll_back_promote_and_remove(console):
    _, ctl, tmux = console()
    tmux.select("sql")
    tmux.press("b")
    tmux.wait_for("Roll back sql from version 2 to 1?")
    tmux.press("y")
    tmux.wait_for("Rolled back sql", "> sql 1")
    assert ctl.rows()["sql"]["version"] == 1

    tmux.press("v")
    tmux.wait_for("1 live", "> 2 ")
    tmux.press("Enter")
    tmux.wait_for("Promote sql@2?")
    tmux.press("y")
    tmux.wait_for("Promoted sql@2", "> sql 2")
    assert ctl.rows()["sql"]["version"] == 2

    tmux.press("D", "s", "q", "Enter")
    tmux.wait_for("nothing was removed")
    assert "sql" in ctl.rows()
    tmux.press("l", "Enter")
    tmux.wait_for("Removed sql", "0 matches")
    assert list(ctl.rows()) == ["legal", "triage"]


def test_a_version_that_moved_meanwhile_is_not_rolled_back(console, tiny):
    daemon, ctl, tmux = console()
    tmux.select("sql")
    tmux.press("b")
    tmux.wait_for("from version 2 to 1?")
    import_path(daemon, "sql", tiny.adapter("c"))
    tmux.wait_for("> sql 3")
    tmux.press("y")
    tmux.wait_for("refused", "from version 2 to 3")
    assert ctl.rows()["sql"]["version"] == 3


def test_declining_changes_nothing(console):
    _, ctl, tmux = console()
    ctl("pin", "sql")
    ctl("preload", "legal")

    def state():
        return ctl.json("ls"), ctl.json("export"), ctl.json("status")["adapter_memory_fraction"]

    before, selected = state(), None
    for name, keys, question, refusals in [
        ("legal", ["e"], "Evict legal", ["n", "Enter", "Escape"]),
        ("sql", ["P"], "Unpin sql", ["n", "Enter"]),
        ("sql", ["b"], "Roll back sql", ["n", "Enter"]),
        ("sql", ["f", "Left"], "0.50 to 0.45", ["n"]),
        ("sql", ["D", "sql"], "Remove sql?", ["Escape"]),
        ("sql", ["a", "new", "Tab", "."], "Add an adapter", ["Escape"]),
    ]:
        # Typed again, a filter unselects for a moment, while the screen still shows the row.
        if name != selected:
            tmux.select(selected := name)
        tmux.wait_for("device")
        for refusal in refusals:
            tmux.press(*keys)
            tmux.wait_for(question)
            tmux.press(refusal)
            tmux.wait_for_no(question)
    assert state() == before


def test_the_fraction_evicts_what_its_preview_said(console):
    _, ctl, tmux = console()
    ctl("preload", "sql", "legal")
    tmux.press("f", "0")
    tmux.wait_for("0.50 to 0.00 evicts about 2 idle adapters", "Requests are refused for")
    tmux.run("resize-window", "-x", "60", "-y", "16")
    tmux.wait_for("Fraction 0 ", "adapter ceiling 0.0 MiB (0.00)")
    assert ctl.json("status")["adapter_memory_fraction"] == 0.5
    tmux.press("y")
    tmux.wait_for("fraction is now 0")
    assert ctl.json("status")["adapter_memory_fraction"] == 0
    assert "device" not in [row["tier"] for row in ctl.rows().values()]


def test_cancelling_ends_the_selected_request_alone(console):
    daemon, ctl, tmux = console()
    with daemon.workers_paused():
        body = {"prompt": "Hello", "max_tokens": 4}
        kept = daemon.send("POST", "/v1/completions", body | {"model": "legal"})
        doomed = daemon.send("POST", "/v1/completions", body | {"model": "sql"})
        wait_until(lambda: len(ctl.json("requests")) == 2, "both requests")
        ids = {row["adapter"]: row["id"][:8] for row in ctl.json("requests")}
        tmux.press("3")
        tmux.wait_for(ids["legal@1"], ids["sql@2"])
        tmux.press("/", "legal", "Enter", "x")
        tmux.wait_for(f"Cancel request {ids['legal@1']}?")
        tmux.press("n", "/", "C-u", "sql", "Enter", "x")
        tmux.wait_for(f"Cancel request {ids['sql@2']}?")
        tmux.press("y")
        tmux.wait_for("Cancelled request")
    assert doomed.reply().status != 200
    assert kept.reply().status == 200
    assert ctl.json("requests") == []


def add(tmux, name, source, *keys):
    tmux.press("a", name, "Tab")
    tmux.type(source)
    tmux.press(*keys, "Enter")


def test_adding_from_a_folder_with_and_without_going_live(console, tiny):
    _, ctl, tmux = console()
    add(tmux, "fresh", tiny.adapter("a"))
    tmux.wait_for("Added fresh@1, now live")
    add(tmux, "fresh", tiny.adapter("b"), "Tab", "Space")
    tmux.wait_for("Added fresh@2, not live")
    assert ctl.rows()["fresh"]["version"] == 1
    assert list(ctl.tiers("fresh")) == [1, 2]


def test_a_download_can_fail_be_cancelled_or_outlive_the_console(serve, tiny, tmp_path):
    with MockHub() as hub:
        hub.publish("acme/qa", tiny.adapter("a"))
        daemon = serve(tiny.model(), environment=hub.environment(tmp_path))
        ctl = Loractl(daemon)
        with Tmux(daemon) as tmux:
            tmux.wait_for("No adapters yet")
            hub.inject("safetensors", Fault(status=403))
            add(tmux, "qa", "acme/qa")
            tmux.wait_for("Adding qa: failed")
            tmux.wait_for(ctl.json("imports")[0]["error"]["message"][:60])

            hub.inject("safetensors", Fault(hold_after=1000), times=2)
            tmux.press("Enter")
            tmux.wait_for("Add an adapter", "acme/qa")
            tmux.press("Enter")
            tmux.wait_for("Adding qa from acme/qa download")
            hub.wait_for("safetensors", 2)
            tmux.press("x")
            tmux.wait_for("Cancel the import of qa?")
            tmux.press("y")
            wait_until(lambda: ctl.json("imports")[1]["state"] == "cancelled", "the cancel")
            assert ctl.rows() == {}

            add(tmux, "qa", "acme/qa")
            hub.wait_for("safetensors", 3)
        hub.release()
        wait_until(lambda: "qa" in ctl.rows(), "the import to end")


def test_it_outlasts_a_stall_and_a_restart(console):
    daemon, ctl, tmux = console()
    tmux.select("legal")
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        tmux.wait_for("STALE", "> legal")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    tmux.wait_for(" live ")
    daemon.stop()
    tmux.wait_for("STALE", "> legal")
    tmux.press("P")
    tmux.wait_for("Actions are off")
    daemon.start()
    tmux.wait_for("The daemon has restarted", "[2 Adapters]", "/legal: 1 match")
    tmux.press("p")
    tmux.wait_for("Preloaded legal")
    row = ctl.rows()["legal"]
    assert (row["tier"], row["pinned"]) == ("device", False)


@pytest.mark.parametrize("sort", ["name", "tier", "digest"])
def test_pages_and_positions_agree_with_the_whole_order(serve, tiny, sort):
    names = [f"n{i:02}" for i in range(14)]
    daemon = serve(
        tiny.model(), adapters={n: tiny.adapter("abc"[i % 3]) for i, n in enumerate(names)}
    )
    daemon.post("/admin/preload", {"names": ["n04"]}).ok()
    rows = daemon.get("/admin/adapters").ok()["adapters"]
    key = (lambda row: row["tier"] == "device") if sort == "tier" else (lambda row: row[sort])
    expected = [row["name"] for row in sorted(rows, key=key, reverse=True)]
    for offset, name in enumerate(expected):
        query = f"sort={sort}&reverse=true&offset={offset}&limit=4&locate={name}"
        page = daemon.get(f"/admin/adapters?{query}").ok()
        assert [row["name"] for row in page["adapters"]] == expected[offset : offset + 4]
        assert page["position"] == offset


def test_the_tenants_figures_are_those_of_the_replies(console):
    daemon, ctl, tmux = console()
    for name, requests in (("acme", 2), ("gone", 1), ("idle", 0)):
        key = ctl("key", "add", name, "--adapters", "sql", "--tokens-per-minute", 9000).strip()
        body = {"model": "sql", "prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True}
        for _ in range(requests):
            daemon.post("/v1/completions", body, {"Authorization": f"Bearer {key}"}).ok()
    ctl("key", "rm", "gone")
    daemon.complete([5, 6], max_tokens=1)
    tmux.press("6")
    tmux.wait_for(
        "Tenants, last 24 hours",
        "KEY OPEN REQUESTS PROMPT OUTPUT▼ TOKENS/min REFUSED ADAPTERS",
        "acme 0 2 6 8 9,000 0 sql",
        "gone - 1 3 4 - - (revoked)",
        "(no key) - 1 2 1 - - -",
        "idle 0 0 0 0 9,000 0 sql",
    )
    tmux.press("/", "idle", "Enter", "Enter")
    tmux.wait_for("Details of idle", "LEFT 9,000")
