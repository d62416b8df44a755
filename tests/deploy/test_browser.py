"""`make test-browser`: pages of two origins call lorad over TLS from a headless Chromium."""

import base64
import hashlib
import json
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from tests.oracle.tiny import Tiny
from tests.support.daemon import TIMEOUT_S, Daemon
from tests.support.mocks.certificates import Authority

# It reports to its own server what each call gave, or "blocked".
PAGE = b"""<!doctype html><link rel="icon" href="data:,"><script type="module">
const lorad = new URLSearchParams(location.search).get("lorad");
async function call(key, fields, credentials = "same-origin") {
  try {
    const reply = await fetch(lorad + "/v1/completions", {
      method: "POST",
      credentials,
      headers: {
        "Authorization": "Bearer " + key,
        "Content-Type": "application/json",
        "X-Session-ID": "tab",
      },
      body: JSON.stringify({prompt: "Hi", max_tokens: 4, temperature: 0, ...fields}),
    });
    return {status: reply.status, id: reply.headers.get("X-Request-Id"), text: await reply.text()};
  } catch {
    return "blocked";
  }
}
await fetch("/", {method: "POST", body: JSON.stringify({
  plain: await call("key", {request_id: "from-" + location.port}),
  stream: await call("key", {stream: true}),
  wrong_key: await call("wrong", {}),
  cookies: await call("key", {}, "include"),
})});
</script>"""


class Origin(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reports: queue.Queue[dict[str, Any]] = queue.Queue()


class Handler(BaseHTTPRequestHandler):
    server: Origin

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(PAGE)

    def do_POST(self) -> None:
        self.server.reports.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()


@contextmanager
def origin() -> Iterator[Origin]:
    with Origin() as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


def visit(page: Origin, daemon: Daemon, key: Path, profile: Path) -> dict[str, Any]:
    """The browser trusts that key alone, and can resolve no name."""
    public = subprocess.check_output(["openssl", "pkey", "-in", key, "-pubout", "-outform", "DER"])
    pin = base64.b64encode(hashlib.sha256(public).digest()).decode()
    command = [
        *("chromium", "--headless", "--disable-gpu", f"--user-data-dir={profile}"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--ignore-certificate-errors-spki-list={pin}",
        *["--no-sandbox"] * (os.geteuid() == 0),  # Chromium's sandbox does not run as root.
        f"{page.url}/?lorad=https://127.0.0.1:{daemon.port}",
    ]
    with subprocess.Popen(command, start_new_session=True) as browser:
        try:
            return page.reports.get(timeout=TIMEOUT_S)
        finally:
            os.killpg(browser.pid, signal.SIGKILL)


def test_only_the_page_of_an_allowed_origin_reaches_lorad(tiny: Tiny, tmp_path: Path) -> None:
    certificate, key = tmp_path / "site.pem", tmp_path / "site.key"
    Authority(tmp_path).issue(certificate, key, "site")
    flags = ["--listen", "127.0.0.1:0", "--api-key", "key"]
    flags += ["--ssl-certfile", str(certificate), "--ssl-keyfile", str(key)]
    with (
        origin() as ours,
        origin() as other,
        Daemon(tiny.model(), *flags, "--allowed-origins", ours.url) as daemon,
    ):
        assert set(visit(other, daemon, key, tmp_path / "other").values()) == {"blocked"}
        assert "route=/v1/completions" not in daemon.log

        seen = visit(ours, daemon, key, tmp_path / "ours")
        wanted = daemon.complete("Hi", max_tokens=4)["choices"]
    assert json.loads(seen["plain"]["text"])["choices"] == wanted
    assert seen["plain"]["id"] == f"from-{ours.server_port}"
    *frames, last = seen["stream"]["text"].removeprefix("data: ").split("\n\ndata: ")
    assert "".join(json.loads(frame)["choices"][0]["text"] for frame in frames) == wanted[0]["text"]
    assert last == "[DONE]\n\n"
    assert seen["wrong_key"]["status"] == 401 and "key is missing" in seen["wrong_key"]["text"]
    assert seen["cookies"] == "blocked"
