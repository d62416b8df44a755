"""Runs loractl against a test's daemon.

ctl = Loractl(daemon)
ctl("add", "sql", folder)                  # has to succeed; returns its output
ctl.json("ls")                             # the same under --json
assert "pinned" in ctl.refused("evict", "sql")
"""

import json
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.oracle.cases import F32_TOLERANCE
from tests.support.answers import request_body
from tests.support.daemon import BUILD, DTYPE, wait_until
from tests.support.programs import run_lorad

PROGRAM = BUILD / "loractl"

SANITIZED = BUILD.name in ("asan", "tsan")


def unsanitized(test):
    """For a test that proves nothing in any other build than the plain one."""
    skip = pytest.mark.skipif(SANITIZED, reason="the sanitizer keeps freed memory")
    return pytest.mark.plain_build(skip(test))


def run_loractl(*arguments, environment=None):
    return run_lorad(*arguments, environment=environment, program=PROGRAM)


class Loractl:
    def __init__(self, daemon):
        self.daemon = daemon

    def run(self, *arguments):
        return run_loractl("--socket", self.daemon.socket, *arguments)

    def start(self, *arguments, **options):
        """Returns the running process."""
        command = [PROGRAM, "--socket", self.daemon.socket, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, text=True, **pipes | options)

    def __call__(self, *arguments):
        result = self.run(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self("--json", *arguments))

    def refused(self, *arguments, status=1):
        """Returns the message of a command that has to fail."""
        result = self.run(*arguments)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stderr

    def rows(self):
        return {row["name"]: row for row in self.json("ls")}

    def tiers(self, name):
        """Of each version, by number."""
        return {row["version"]: row["tier"] for row in self.json("show", name)["versions"]}


def admin(daemon, route, **arguments):
    """A POST to the admin API that has to succeed; cheaper than a process."""
    return daemon.post(f"/admin/{route}", arguments).ok()


def import_path(daemon, name, folder, **arguments):
    job = admin(daemon, "imports", name=name, path=str(folder), **arguments)
    job = daemon.get(f"/admin/import?id={job['id']}&wait_s=60").ok()
    assert job["state"] == "done", job
    return job["result"]


def check_ledger(daemon):
    """Once requests have ended, the pool holds exactly the adapters that are listed there."""
    wait_until(lambda: sum(daemon.status()["requests"].values()) == 0, "requests to end")
    (device,) = daemon.status()["devices"]
    memory = device["memory"]
    assert sum(memory[use] for use in ("adapters", "kv", "cached", "free")) == memory["pool"]
    assert memory["kv"] == 0
    names = [row["name"] for row in daemon.get("/admin/adapters").ok()["adapters"]]
    sizes = {
        version["digest"]: version["bytes"]
        for name in names
        for version in show(daemon, name)["versions"]
        if version["tier"] == "device"
    }
    assert memory["adapters"] == sum(sizes.values()) <= device["adapter_ceiling"]


def show(daemon, name):
    return daemon.get(f"/admin/adapter?name={quote(name, safe='')}").ok()


def ask(daemon, model, case, new_tokens=4):
    return daemon.post("/v1/completions", request_body(model, case["prompt"], new_tokens))


def agrees(choice, case):
    """Whether a greedy choice is PEFT's for that case, as far as both go."""
    assert DTYPE == "f32"
    pairs = zip(choice["logprobs"]["token_logprobs"], case["top_logprobs"], strict=False)
    path = [top[0] for top in case["top_tokens"]]
    count = min(len(path), len(choice["token_ids"]))
    return (
        count > 0
        and choice["token_ids"][:count] == path[:count]
        and all(abs(ours - top[0]) <= F32_TOLERANCE for ours, top in pairs)
    )


def serves(daemon, model, record):
    """Whether the model answers as PEFT does with the adapter of this record."""
    case = record["cases"][1]
    return agrees(ask(daemon, model, case).ok()["choices"][0], case)


@contextmanager
def held_request(daemon, model, case):
    """A request that is running, with its lease, but gets no token until the block ends.

    Yields its choice, which is filled in afterwards.
    """
    admin(daemon, "preload", names=[model])
    choice = {}
    with daemon.workers_paused():
        call = daemon.send("POST", "/v1/completions", request_body(model, case["prompt"]))
        wait_until(lambda: daemon.status()["requests"]["running"], "the request to run")
        yield choice
    choice |= call.reply().ok()["choices"][0]


def memory_bytes(pid, kind):
    """A figure of /proc/PID/status, such as RssAnon."""
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
