"""Runs HAProxy on the configuration that docs/deploy ships, with only its addresses changed.

with Haproxy(three_daemons) as proxy:
    reply = proxy.client.post("/v1/completions", body)
"""

import csv
import http.client
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.daemon import ROOT, TIMEOUT_S, wait_until

CONFIGURATION = ROOT / "docs/deploy/haproxy/haproxy.cfg"
SERVERS = ("gpu1", "gpu2", "gpu3")
PROGRAM = shutil.which("haproxy") or "/usr/sbin/haproxy"


class Haproxy:
    """The daemons listen on loopback. `changes` replaces more of the text, for comparisons."""

    def __init__(self, daemons, key=None, changes=None):
        self.daemons = dict(zip(SERVERS, daemons, strict=True))
        self.changes = changes or {}
        self.client = daemons[0].tcp(key)
        self.client.connect = lambda: http.client.HTTPConnection("127.0.0.1", self.port, TIMEOUT_S)

    def _write_files(self, listener):
        changes = self.changes | {
            "bind :8000": f"bind fd@{listener.fileno()}",
            "/run/haproxy/admin.sock": str(self.folder / "admin.sock"),
        }
        for name, daemon in self.daemons.items():
            changes[f"{name}.internal:8000"] = f"127.0.0.1:{daemon.port}"
        text = CONFIGURATION.read_text()
        for old, new in changes.items():
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        # Only root can become another user, and the first user named is the one that counts.
        own_user = f"global\n    uid {os.getuid()}\n    gid {os.getgid()}\n" if os.getuid() else ""
        (self.folder / "haproxy.cfg").write_text(own_user + text)

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="haproxy-"))
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            open(self.folder / "log", "w") as log,
        ):
            self.port = listener.getsockname()[1]
            self._write_files(listener)
            self.process = subprocess.Popen(
                [PROGRAM, "-db", "-f", self.folder / "haproxy.cfg"],
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
            )
        try:
            wait_until(self._is_ready, "HAProxy to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.up() == set(SERVERS)
        except (FileNotFoundError, ConnectionError):
            return False

    def command(self, line):
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(str(self.folder / "admin.sock"))
            control.sendall(f"{line}\n".encode())
            return control.makefile().read()

    def statistics(self):
        """HAProxy's figures for each server."""
        rows = csv.DictReader(self.command("show stat").splitlines())
        return {row["svname"]: row for row in rows if row["svname"] in SERVERS}

    def up(self):
        return {name for name, row in self.statistics().items() if row["status"] == "UP"}

    def under_way(self):
        return {name: int(row["scur"]) for name, row in self.statistics().items()}
