"""Runs lorad for a test and talks to it over its Unix socket.

    with Daemon(tiny.model(), "--max-num-seqs", 4, adapters=tiny.adapters("ab")) as daemon:
        reply = daemon.complete("Hello", model="a", max_tokens=3)

LORAD_BUILD names the folder with the programs, and LORAD_TEST_DEVICE the device.
"""

import copy
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("LORAD_BUILD", "build")
DEVICE = os.environ.get("LORAD_TEST_DEVICE", "cpu")
DTYPE = "f32" if DEVICE == "cpu" else "bf16"
BASE = "base"
TIMEOUT_S = 120

SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|SUMMARY): \w+Sanitizer|: runtime error: ")


def devices(workers):
    """The value of --device for this many workers. They share the CPU, or the first GPU."""
    return "cpu" if DEVICE == "cpu" else ",".join(["cuda:0"] * workers)


TWO_SHARDS = ("--num-shard", 2, "--device", devices(2))


def wait_until(condition, what, timeout_s=TIMEOUT_S):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.01)
    return value


def freeze(pid):
    """Stops a process. Its other threads run on until one has taken the signal, so wait for all."""

    def has_stopped(task):
        try:
            return (task / "stat").read_text().rpartition(")")[2].split()[0] in "TZ"
        except (FileNotFoundError, ProcessLookupError):
            return True

    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(map(has_stopped, Path(f"/proc/{pid}/task").iterdir())), "it to stop")


def concurrently(function, items):
    """Calls the function on all items at once, and returns the results in order."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path):
        super().__init__("localhost")
        self.path = str(path)

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        # A blocking connect waits for room in the backlog; one with a timeout would fail.
        self.sock.connect(self.path)
        self.sock.settimeout(TIMEOUT_S)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)

    def ok(self):
        """The JSON of a reply that has to be a success."""
        assert self.status == 200, f"{self.status}: {self.body!r}"
        return self.json()


class Call:
    """A request that was sent, and whose reply is yet to be read. Closing it hangs up."""

    def __init__(self, connection):
        self.connection = connection
        self._response = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self._response:
            self._response.close()
        self.connection.close()

    @property
    def response(self):
        self._response = self._response or self.connection.getresponse()
        return self._response

    def reply(self):
        with self:
            return Reply(self.response.status, self.response.headers, self.response.read())

    def frames(self):
        """Yields the data of each server-sent event as text, `[DONE]` included."""
        assert self.response.status == 200, f"{self.response.status}: {self.response.read()!r}"
        while line := self.response.readline():
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").decode().strip()

    def events(self):
        """Yields the JSON of each server-sent event."""
        return (json.loads(frame) for frame in self.frames() if frame != "[DONE]")


def _compute_capability():
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return 0 if DEVICE == "cpu" else float(subprocess.check_output(query).split()[0])


def has_fp8_gemms():
    """Whether the tests' device multiplies in FP8 by default."""
    return _compute_capability() >= 8.9


def runs_hopper_code():
    return _compute_capability() == 9 and "LORAD_TEST_PORTABLE" not in os.environ


class Daemon:
    """One lorad with its own socket and state, running inside a `with` block.

    `flags` replace the defaults below. `adapters` maps names to sources, `without` lists default
    flags to leave out, and `environment` adds variables. After `stop` or `kill`, `start` runs it
    again on the same state.
    """

    start_timeout_s = TIMEOUT_S

    def __init__(self, model, *flags, adapters=None, without=(), environment=None):
        # Not pytest's tmp_path: a socket's path has to fit in 108 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="lorad-"))
        self.environment = os.environ | (environment or {})
        self.process = None
        self.headers = {}
        flags = [str(flag) for flag in flags]
        defaults = {
            "--model": model,
            "--socket": self.folder / "lorad.sock",
            "--state": self.folder / "state",
            "--served-model-name": BASE,
            "--device": devices(1),
            "--dtype": DTYPE,
            "--threads": 1,
            "--pool-size": "64M",
        }
        for flag, value in defaults.items():
            if flag not in flags and flag not in without:
                flags += [flag, str(value)]
        if adapters:
            flags += ["--lora-modules", *(f"{name}={source}" for name, source in adapters.items())]
        self.command = [str(BUILD / "lorad"), *flags]

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def _path(self, flag):
        return Path(self.command[self.command.index(flag) + 1])

    @property
    def socket(self):
        return self._path("--socket")

    @property
    def state(self):
        return self._path("--state")

    @property
    def port(self):
        """The TCP port that `--listen 127.0.0.1:0` was given."""
        return int(re.findall(r"listening on https?://\S+:(\d+)", self.log)[-1])

    @property
    def log(self):
        """All that the daemon and its workers have written, over every start."""
        return (self.folder / "log").read_text(errors="replace")

    def launch(self):
        """Starts the process without waiting for it to be ready."""
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.environment
            )

    def start(self):
        self.launch()
        wait_until(self._is_ready, "lorad to be ready", self.start_timeout_s)
        return self

    def _is_ready(self):
        assert self.process.poll() is None, f"lorad exited with {self.process.poll()}:\n{self.log}"
        try:
            return self.get("/health").status == 200
        except (FileNotFoundError, ConnectionError):
            return False

    def wait(self):
        """Returns the exit status, once the daemon has ended with no sanitizer report."""
        try:
            status = self.process.wait(TIMEOUT_S)
        finally:
            self.kill()
        assert not SANITIZER_REPORT.search(self.log), self.log
        return status

    def stop(self):
        self.process.terminate()
        status = self.wait()
        assert status == 0, f"lorad exited with {status}:\n{self.log}"

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process = None

    def close(self):
        try:
            if self.process:
                self.stop()
        finally:
            if (self.folder / "log").exists():
                print(self.log[-8000:])  # pytest shows it when the test fails.
            shutil.rmtree(self.folder)

    def refusal(self):
        """Runs a daemon that must refuse to start, and returns its log."""
        try:
            self.launch()
            assert self.wait() > 0, self.log
            return self.log
        finally:
            self.close()

    def tcp(self, key=None):
        """The same daemon, reached through its TCP port with this bearer key."""
        remote = copy.copy(self)
        remote.connect = lambda: http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT_S)
        remote.headers = {"Authorization": f"Bearer {key}"} if key else {}
        return remote

    def tls(self, context, key=None):
        """As `tcp`, for a daemon with a certificate that the client's context trusts."""
        remote = self.tcp(key)
        remote.connect = lambda: http.client.HTTPSConnection(
            "127.0.0.1", self.port, timeout=TIMEOUT_S, context=context
        )
        return remote

    def connect(self):
        return UnixConnection(self.socket)

    def send(self, method, path, body=None, headers=None):
        """Sends bytes as they are, and any other body as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = self.connect()
        try:
            connection.request(
                method,
                path,
                body,
                {"Content-Type": "application/json"} | self.headers | (headers or {}),
            )
        except OSError:
            connection.close()
            raise
        return Call(connection)

    def request(self, method, path, body=None, headers=None):
        return self.send(method, path, body, headers).reply()

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def stream(self, path, body, headers=None):
        return self.send("POST", path, body | {"stream": True}, headers)

    def complete(self, prompt, **fields):
        """A completion that has to succeed; greedy and from the base unless the fields differ."""
        body = {"model": BASE, "prompt": prompt, "temperature": 0}
        return self.post("/v1/completions", body | fields).ok()

    def chat(self, content, **fields):
        """As `complete`, for one message from the user."""
        body = {"model": BASE, "messages": [{"role": "user", "content": content}], "temperature": 0}
        return self.post("/v1/chat/completions", body | fields).ok()

    def status(self):
        return self.get("/admin/status").ok()

    @contextmanager
    def workers_paused(self, until_requests=0):
        """Holds every step back, so that the requests sent in the block start together."""
        pids = [row["pid"] for row in self.status()["devices"] if row["state"] != "failed"]
        assert all(pid > 0 for pid in pids), "a worker is not running"

        def have_arrived():
            requests = self.status()["requests"]
            return requests["running"] + requests["waiting"] >= until_requests

        for pid in pids:
            freeze(pid)
        try:
            yield
            wait_until(have_arrived, f"{until_requests} requests to arrive", timeout_s=20)
        finally:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
