"""A Hugging Face hub on loopback, with scripted faults and a log of requests.

with MockHub() as hub:
    commit = hub.publish("org/name", {"adapter_config.json": b"{}"})
    hub.inject("/resolve/", Fault(status=503), times=2)
    subprocess.run(command, env=hub.environment(tmp_path))
    assert hub.downloads() == [...]
"""

import hashlib
import json
import os
import re
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

LFS_SUFFIXES = (".safetensors", ".bin", ".pt", ".onnx")
API_ROUTE = re.compile(r"/api/models/(?P<name>.+?)/(?P<kind>revision|tree)/(?P<revision>[^/]+)")
FILE_ROUTE = re.compile(r"/(?P<name>.+?)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


@dataclass
class Fault:
    """How one reply departs from the right one."""

    status: int | None = None  # answer with this, in place of the route's reply
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | None = None
    ignore_range: bool = False
    cut_after: int | None = None  # hang up after this many bytes of the body
    hold_after: int | None = None  # send this many, then nothing until release()
    silent: bool = False  # send nothing at all until release()
    before: Callable[[], object] | None = None  # runs when the request arrives


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]  # by lower-case name


@dataclass
class Reply:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""


@dataclass
class Repository:
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)
    private: bool = False
    gated: bool = False
    readers: set[str] = field(default_factory=set)  # tokens, if private or gated


def git_sha1(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def etag(path: str, content: bytes) -> str:
    return hashlib.sha256(content).hexdigest() if path.endswith(LFS_SUFFIXES) else git_sha1(content)


def tree_entry(path: str, content: bytes) -> dict:
    entry = {"type": "file", "path": path, "size": len(content), "oid": git_sha1(content)}
    if path.endswith(LFS_SUFFIXES):
        entry["lfs"] = {"oid": etag(path, content), "size": len(content), "pointerSize": 134}
        entry["oid"] = git_sha1(b"pointer to " + content)
    return entry


def json_reply(value: object) -> Reply:
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


class MockHub:
    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self.repositories: dict[str, Repository] = {}
        self.tokens: set[str] = set()  # any other token is refused
        self.requests: list[Request] = []
        self.page_size = 1000
        self._storage: MockHub | None = None
        self._faults: list[tuple[str, Fault]] = []
        self._changed = threading.Condition()
        self._released = threading.Event()

        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self) -> "MockHub":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Connections are refused from here on."""
        self.release()
        self._server.shutdown()
        self._server.server_close()

    def environment(self, hf_home: Path, **extra: str) -> dict[str, str]:
        """This process's environment, with its hub settings and proxies replaced."""
        foreign = re.compile(r"HF_|HUGGING|TRANSFORMERS_|SSL_CERT|.*_CA_BUNDLE|.*_proxy", re.I)
        kept = {name: value for name, value in os.environ.items() if not foreign.match(name)}
        return kept | {"HF_ENDPOINT": self.url, "HF_HOME": str(hf_home)} | extra

    def publish(
        self, name: str, files: dict[str, bytes] | Path, revision: str = "main", digits: int = 40
    ) -> str:
        """Commits exactly these files, or this folder, moves the revision, returns the commit."""
        if isinstance(files, Path):
            found = [path for path in files.rglob("*") if path.is_file()]
            files = {str(path.relative_to(files)): path.read_bytes() for path in found}
        repository = self.repositories.setdefault(name, Repository())
        commit = git_sha1(repr(sorted((path, git_sha1(files[path])) for path in files)).encode())
        commit = (commit * 2)[:digits]
        repository.commits[commit] = dict(files)
        repository.refs[revision] = commit
        return commit

    def restrict(self, name: str, token: str, gated: bool = False) -> None:
        """Makes the repository private, or gated, for all but this token."""
        repository = self.repositories[name]
        repository.private, repository.gated = not gated, gated
        repository.readers.add(token)
        self.tokens.add(token)

    def redirect_lfs_to(self, storage: "MockHub") -> None:
        """Large files come from that server, which asks for no token, as from the hub's CDN."""
        self._storage = storage

    def inject(self, pattern: str, fault: Fault, times: int = 1) -> None:
        """Applies the fault to the next requests whose target matches the regular expression."""
        with self._changed:
            self._faults += [(pattern, fault)] * times

    def release(self) -> None:
        """Lets held and silent replies go on, now and later."""
        self._released.set()

    def seen(self, pattern: str) -> list[Request]:
        return [request for request in self.requests if re.search(pattern, request.target)]

    def wait_for(self, pattern: str, count: int = 1) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: len(self.seen(pattern)) >= count, timeout=30):
                raise TimeoutError(f"fewer than {count} requests for {pattern}")

    def downloads(self) -> list[str]:
        """The file of each GET for content, sorted."""
        routes = (FILE_ROUTE.fullmatch(r.target) for r in self.requests if r.method == "GET")
        return sorted(unquote(route["path"]) for route in routes if route)

    def _record(self, request: Request) -> Fault:
        with self._changed:
            self.requests.append(request)
            self._changed.notify_all()
            for index, (pattern, _) in enumerate(self._faults):
                if re.search(pattern, request.target):
                    return self._faults.pop(index)[1]
        return Fault()

    def _refuse(self, request: Request, repository: Repository | None, kind: str) -> Reply | None:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token and token not in self.tokens:
            return Reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if repository is None or (repository.private and token not in repository.readers):
            return Reply(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        if repository.gated and kind == "resolve" and token not in repository.readers:
            return Reply(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        return None

    def _route(self, request: Request) -> Reply:
        url = urlsplit(request.target)
        route = API_ROUTE.fullmatch(url.path) or FILE_ROUTE.fullmatch(url.path)
        if not route:
            return Reply(404)
        name, revision = route["name"], unquote(route["revision"])
        if refusal := self._refuse(request, self.repositories.get(name), route["kind"]):
            return refusal
        commit = self.repositories[name].refs.get(revision, revision)
        files = self.repositories[name].commits.get(commit)
        if files is None:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})

        if route["kind"] == "revision":
            siblings = [{"rfilename": path} for path in files]
            return json_reply({"id": name, "sha": commit, "siblings": siblings})
        if route["kind"] == "tree":
            return self._tree(url.path, int(parse_qs(url.query).get("cursor", ["0"])[0]), files)

        path = unquote(route["path"])
        if path not in files:
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{etag(path, files[path])}"'}
        if self._storage and path.endswith(LFS_SUFFIXES):
            location = f"{self._storage.url}{url.path}?signature=secret-signature"
            self._storage.publish(name, files, commit)
            linked = {"X-Linked-Etag": headers["ETag"], "X-Linked-Size": str(len(files[path]))}
            return Reply(302, headers | linked | {"Location": location})
        return Reply(200, headers, files[path])

    def _tree(self, path: str, cursor: int, files: dict[str, bytes]) -> Reply:
        folders = sorted({os.path.dirname(name) for name in files} - {""})
        entries = [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
        entries += [tree_entry(name, content) for name, content in files.items()]
        end = cursor + self.page_size
        reply = json_reply(entries[cursor:end])
        if end < len(entries):
            reply.headers["Link"] = f'<{self.url}{path}?recursive=true&cursor={end}>; rel="next"'
        return reply


def _apply_range(reply: Reply, header: str) -> Reply:
    asked = re.fullmatch(r"bytes=(\d+)-", header)
    if not asked or reply.status != 200:
        return reply
    start, size = int(asked[1]), len(reply.body)
    if start >= size:
        return Reply(416)
    content_range = {"Content-Range": f"bytes {start}-{size - 1}/{size}"}
    return Reply(206, reply.headers | content_range, reply.body[start:])


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    hub: MockHub


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        with suppress(OSError):  # clients hang up on faults
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        hub = self.server.hub
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers)
        fault = hub._record(request)
        if fault.before:
            fault.before()
        if fault.silent:
            hub._released.wait()

        reply = Reply(fault.status) if fault.status else hub._route(request)
        if fault.body is not None:
            reply.body = fault.body
        if not fault.ignore_range:
            reply = _apply_range(reply, headers.get("range", ""))
        self.send_response(reply.status)
        length = {"Content-Length": str(len(reply.body))}
        for name, value in (length | reply.headers | fault.headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self._send_body(reply.body, fault)

    do_HEAD = do_GET

    def _send_body(self, body: bytes, fault: Fault) -> None:
        if fault.cut_after is not None:
            body = body[: fault.cut_after]
            self.close_connection = True
        if fault.hold_after is not None:
            self.wfile.write(body[: fault.hold_after])
            self.server.hub._released.wait()
            body = body[fault.hold_after :]
        self.wfile.write(body)
