"""loractl as a Unix tool: usage, exit statuses, tables, and how it finds a daemon."""

import contextlib
import http.client
import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import termios
import unicodedata

import pytest

from tests.oracle.tiny import Lora
from tests.support.daemon import BASE, ROOT, Daemon, wait_until
from tests.support.loractl import Loractl, run_loractl, serves
from tests.support.mocks.hub import Fault

NAMES = ["-dash", "100%n & a=b?#", "sql", "team/Légal notes", "法律/合同"]


@pytest.fixture(scope="module")
def ctl(tiny, plain):
    flags = ("--listen", "127.0.0.1:0", "--api-key", "use", "--admin-key", "rule")
    with Daemon(tiny.model(), *flags) as daemon:
        ctl = Loractl(daemon)
        for name, folder in zip(NAMES, plain.values(), strict=False):
            ctl("add", "--", name, folder)
        yield ctl


def url_of(daemon):
    return re.search(r"listening on (http://\S+)", daemon.log)[1]


def cells(text):
    return sum(1 + (unicodedata.east_asian_width(character) == "W") for character in text)


def test_help_and_the_manual_cover_every_command_with_examples():
    listed = run_loractl("--help").stdout.partition("Options:")[0]
    commands = re.findall(r"^  ([a-z]+) ", listed, re.MULTILINE)
    manual = (ROOT / "docs/loractl.md").read_text()
    assert len(commands) > 25
    for command in commands:
        text = run_loractl(command, "--help").stdout
        assert re.search(rf"Examples:\n  loractl .*{command}", text)
        for word in (f"`{command}", *re.findall(r"^  (?:-\w, )?(--[a-z-]+)", text, re.MULTILINE)):
            assert word in manual


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a command"),
        (["stauts"], "did you mean 'status'?"),
        (["restore", "monday"], "copy of the backup's folder as --state"),
        (["ls", "--jsno"], "did you mean --json?"),
        (["ls", "--prune"], "ls has no option --prune"),
        (["show"], "show takes NAME"),
        (["add", "sql"], "add takes NAME SOURCE"),
        (["promote", "a@1", "--share", "half"], "--share takes a number"),
        (["promote", "a@1", "--share"], "--share needs a value"),
        (["evict", "a", "--to", "tape"], "host or disk"),
        (["set", "fraction", "0.5"], "adapter-memory-fraction"),
        (["set", "adapter-memory-fraction", "-0.1"], "from 0 to 1"),
        (["set", "adapter-memory-fraction", "nan"], "from 0 to 1"),
    ],
)
def test_wrong_usage_exits_with_2_and_says_what_is_wrong(ctl, arguments, message):
    assert message in ctl.refused(*arguments, status=2)


def test_no_daemon_exits_with_3_and_names_the_socket(tmp_path_factory):
    stale = tmp_path_factory.mktemp("s") / "s"
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(str(stale))
    for path in (stale, stale.with_name("absent")):
        result = run_loractl("--socket", path, "status")
        assert (result.returncode, result.stdout) == (3, "")
        assert f"no daemon answers at {path}" in result.stderr


def test_the_socket_comes_from_the_environment_or_the_runtime_folder(ctl):
    for environment in (
        {"LORAD_SOCKET": str(ctl.daemon.socket)},
        {"XDG_RUNTIME_DIR": str(ctl.daemon.folder)},
    ):
        result = run_loractl("--json", "status", environment=environment)
        assert json.loads(result.stdout)["model"] == BASE


def test_a_url_needs_the_admin_key(ctl, plain):
    def remote(*arguments, **environment):
        arguments = ("--url", url_of(ctl.daemon), *arguments)
        return run_loractl(*arguments, environment={"no_proxy": "*"} | environment)

    assert "sql" in remote("ls", LORAD_ADMIN_KEY="rule").stdout
    assert "works with this base" in remote("--admin-key=rule", "check", plain["r5"]).stdout
    for key, message in (("wrong", "missing or wrong"), ("use", "not the API key")):
        result = remote("ls", "--admin-key", key)
        assert result.returncode == 1 and message in result.stderr


def test_every_documented_route_exists_and_rejects_an_inference_key(ctl):
    manual = (ROOT / "docs/admin-api.md").read_text()
    table = (ROOT / "daemon/api/admin/dispatch.c").read_text()
    routes = re.findall(r'\{"(GET|POST|PUT)", +"([a-z/]+)"', table)
    assert {path for _, path in routes} == set(re.findall(r"/admin/([a-z/]+)", manual))
    connection = http.client.HTTPConnection(url_of(ctl.daemon).removeprefix("http://"))
    for method, path in routes:
        connection.request(method, f"/admin/{path}", b"", {"Authorization": "Bearer use"})
        with connection.getresponse() as response:
            assert (response.status, bool(response.read())) == (403, True), path
    connection.close()


def test_bad_arguments_are_refused_by_name(ctl):
    daemon = ctl.daemon
    for reply, field in (
        (daemon.post("/admin/rollback", {"name": "sql", "expected": 1}), "expected"),
        (daemon.post("/admin/preload", {"names": "sql"}), "names"),
        (daemon.post("/admin/fraction", {}), "value"),
        (daemon.post("/admin/backup", {"folder": "relative"}), "folder"),
        (daemon.get("/admin/adapters?limit=many"), "limit"),
        (daemon.get("/admin/adapters?sort=colour"), "sort"),
        (daemon.get("/admin/adapter?name=%ff"), "name"),
    ):
        assert (reply.status, reply.json()["error"]["param"]) == (400, field)
    assert daemon.get("/admin/adapter?name=sql%00x").status == 400
    assert daemon.get("/admin/promote").status == 405
    assert daemon.get("/admin/nothing").status == 404


def test_an_upload_takes_only_an_adapters_files_in_order(ctl):
    files = ["adapter_config.json", "adapter_model.safetensors", "optimizer.pt"]
    upload = ctl.daemon.post("/admin/uploads", {"files": files}).ok()
    assert upload["files"] == files[:2]

    def put(query):
        return ctl.daemon.request("PUT", f"/admin/upload?id={upload['id']}&{query}", b"{}").status

    assert put("file=adapter_config.json") == 200
    assert put("file=adapter_config.json&offset=3") == 400
    assert put("file=optimizer.pt") == put("file=../adapter_config.json") == 400
    ctl.daemon.post("/admin/uploads/discard", {"id": upload["id"]}).ok()
    assert put("file=adapter_config.json") == 404
    assert not list((ctl.daemon.state / "staging").iterdir())


def test_any_printable_name_works_and_columns_line_up(ctl, peft):
    for name, record in zip(NAMES, list(peft.values())[1:], strict=False):
        assert ctl.json("show", "--", name)["name"] == name
        assert serves(ctl.daemon, name, record)
    heading, *lines = ctl("ls").splitlines()
    assert [line[: len(name)] for line, name in zip(lines, NAMES, strict=True)] == NAMES
    assert {cells(line[: line.index("device")]) for line in lines} == {heading.index("TIER")}
    assert all(re.search(r" \d+\.\d [KM]iB ", line) for line in lines)


def on_terminal(ctl, columns, *arguments):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    output = b""
    with ctl.start(*arguments, stdout=terminal), contextlib.suppress(OSError):
        os.close(terminal)
        while piece := os.read(reader, 4096):
            output += piece
    os.close(reader)
    return output.decode().splitlines()


@pytest.mark.parametrize("command", ["status", "ls", "show sql", "--help", "load --help"])
def test_tables_fit_a_terminal_and_name_what_they_leave_out(ctl, command):
    piped = ctl(*command.split())
    assert len(on_terminal(ctl, 300, *command.split())) == len(piped.splitlines())
    lines = on_terminal(ctl, 80, *command.split())
    for line in lines:
        assert cells(line) <= 80 or len(line.split()) == 1 or line.startswith("  loractl ")
    unchanging = set(re.findall(r"(?:sha256:|/)\S+|\b[A-Z]{2,}\b", piped))
    assert {word for word in unchanging if word not in "\n".join(lines)} == set()


def test_the_daemon_filters_sorts_and_pages(ctl):
    def names(*arguments):
        return [row["name"] for row in ctl.json("ls", *arguments)]

    assert names("*/*") == NAMES[3:]
    assert names("--filter", "LÉGAL team") == [NAMES[3]]
    assert names("--filter", "sql tier:host") == []
    ctl("pin", "sql")
    assert names("--filter", "tier:dev state:pinned") == ["sql"]
    ctl("unpin", "sql")
    by_rank = sorted(ctl.json("ls"), key=lambda row: -row["rank"])
    assert names("--sort", "rank", "--reverse", "-n", 2) == [row["name"] for row in by_rank[:2]]

    page = ctl.daemon.get("/admin/adapters?offset=1&limit=2&locate=sql&fields=name").ok()
    assert page["adapters"] == [{"name": name} for name in NAMES[1:3]]
    assert (page["total"], page["matched"], page["position"]) == (5, 5, 2)
    assert sum(page["tiers"].values()) == 5


@pytest.mark.parametrize("command", ["show", "preload", "pin", "rollback", "rm", "why", "chat"])
def test_a_mistyped_name_gets_a_suggestion(ctl, command):
    assert "did you mean 'sql'?" in ctl.refused(command, "sqk")


def test_control_characters_stay_text(ctl, plain, tmp_path):
    folder = shutil.copytree(plain["r5"], tmp_path / "a\x1b]0;title\x07\x9b")
    assert "unprintable" in ctl.refused("add", "a\nb", folder)
    shown = ctl.refused("show", "\x1b[2J") + ctl("check", folder) + ctl("imports")
    assert "\\x1b[2J" in shown and "a\\x1b]0;title" in shown
    as_json = ctl("--json", "imports")
    assert json.loads(as_json)[-1]["source"] == str(folder)
    assert not set(shown + as_json) & set("\x1b\x07\x9b")


def test_events_are_followed_from_a_cursor(ctl):
    with ctl.start("--json", "events", "-f", "-n", 1) as following:
        first = json.loads(following.stdout.readline())
        ctl("disable", "sql")
        ctl("enable", "sql")
        later = [json.loads(following.stdout.readline()) for _ in range(2)]
        following.send_signal(signal.SIGINT)
    assert following.returncode == 0
    assert [event["message"] for event in later] == ["Disabled sql", "Enabled sql"]
    assert ctl.daemon.get(f"/admin/events?after={first['id']}").ok()["events"] == later
    assert "Enabled sql" in ctl("events", "sql") and "Enabled" not in ctl("events", NAMES[1])


def test_chat_gives_the_answers_of_the_chat_route(ctl):
    def content(messages, model):
        reply = ctl.daemon.chat("", model=model, messages=messages, max_tokens=8)
        return reply["choices"][0]["message"]["content"]

    flags = ("--max-tokens", 8, "--temperature", 0)
    messages = [{"role": "user", "content": "Hi there"}]
    assert ctl.json("chat", "Hi there", *flags)["content"] == content(messages, BASE)
    first = content(messages, "sql")
    assert ctl.json("chat", "sql", "Hi there", *flags)["content"] == first

    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    with ctl.start("--json", "chat", "sql", *flags, stdin=subprocess.PIPE) as chat:
        turns = chat.communicate("Hi there\nMore\n")[0].rstrip("\n").split("\n")
    assert [json.loads(turn)["content"] for turn in turns] == [first, content(messages, "sql")]


def test_verify_tells_an_adapter_that_works_from_one_that_does_nothing(serve, tiny):
    adapters = {"strong": tiny.adapter("a"), "idle": tiny.adapter("a", lora=Lora(strength=0))}
    ctl = Loractl(serve(tiny.model(), adapters=adapters))
    messages = [{"role": "user", "content": "Hello"}]
    tokens = ctl.daemon.post("/tokenize", {"messages": messages}).ok()["tokens"]
    base, adapted = (
        ctl.daemon.complete(tokens, model=model, echo=True, logprobs=0, max_tokens=0)["choices"][0]
        for model in (BASE, "strong")
    )
    scores = zip(*(c["logprobs"]["token_logprobs"][1:] for c in (base, adapted)), strict=True)
    shifts = [abs(a - b) for a, b in scores]
    report = ctl.json("verify", "strong", "Hello")
    assert report["mean_shift"] == pytest.approx(sum(shifts) / len(shifts), abs=1e-4)
    assert report["largest_shift"] == pytest.approx(max(shifts), abs=1e-4)
    assert report["changed_outputs"] == 1
    idle = ctl.run("verify", "idle")
    assert "changes 0 of 4 outputs" in idle.stdout and "no effect" in idle.stderr


def test_progress_shows_only_on_a_terminal(serve, tiny, plain, hub, tmp_path):
    hub.publish("acme/sql", plain["r5"])
    hub.inject("safetensors", Fault(hold_after=1000), times=2)
    ctl = Loractl(serve(tiny.model(), environment=hub.environment(tmp_path)))
    reader, terminal = pty.openpty()
    on_terminal = {"stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with (
        ctl.start("add", "a", "acme/sql", **on_terminal) as drawing,
        ctl.start("add", "b", "acme/sql") as piped,
    ):
        wait_until(lambda: re.search(rb"\[[#.]+\] \d+%.*download", os.read(reader, 999)), "a bar")
        hub.release()
        assert piped.communicate()[1] == ""
        assert "Added a@1" in drawing.communicate()[0]
    assert drawing.returncode == piped.returncode == 0
    os.close(reader)
    os.close(terminal)
