"""An admin API that says what a test tells it to, so that every frame of the console is known.

with ScriptedDaemon() as daemon:
    daemon.adapters[0]["tier"] = "host"     # the next answer has it
    daemon.posts                            # what the console has asked to change
"""

import json
import shutil
import socketserver
import tempfile
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

MIB, GIB = 1 << 20, 1 << 30
NOW_MS = 1_700_056_951_000  # 14:02:31 UTC
MEMORY_GIB = {"weights": 15, "workspace": 2, "adapters": 24.1, "kv": 22.4, "cached": 5, "free": 3.5}
DISK_TO_HOST = "adapter load, disk to host"


def adapter(name, version=1, rank=16, tier="disk", state=None, running=0, waiting=0, **others):
    return {
        **{"name": name, "version": version, "rank": rank, "bytes": 5 * rank * MIB, "live": True},
        **{"tier": tier, "state": state, "pinned": state == "pinned", "versions": version},
        **{"running": running, "waiting": waiting, "rate": 0, "requests": 0, "errors": 0},
        **{"previous": version - 1 or None, "source": f"acme/{name}", "added_ms": NOW_MS - 10**8},
        **others,
    }


def request(ticket, client, name, age_ms, state, cause=None, **others):
    return {
        **{"id": f"{ticket}abcd" + "0" * 24, "ticket": ticket, "client": client, "adapter": name},
        **{"digest": name, "age_ms": age_ms, "state": state, "cause": cause, "terms": 1},
        **{"prompt_tokens": 6100, "generated_tokens": 0, "preemptions": 0, **others},
    }


def device(name):
    memory = {use: round(size * GIB) for use, size in MEMORY_GIB.items()} | {"pool": 55 * GIB}
    facts = {"name": name, "description": "H100", "state": "ready"}
    return facts | {"memory": memory, "adapter_ceiling": 55 * GIB // 2}


def status():
    return {
        "model": "meta-llama/Meta-Llama-3-8B",
        "started_ms": NOW_MS - (3 * 60 + 12) * 60_000,
        "time_ms": NOW_MS,
        "adapter_memory_fraction": 0.5,
        "requests": {"running": 41, "waiting": 7},
        "waits": [
            {"cause": "room in the step", "count": 2, "oldest_ms": 21},
            {"cause": DISK_TO_HOST, "count": 5, "oldest_ms": 380},
        ],
        "devices": [device("cuda:0")],
        "host_cache": {"size": 96 * GIB, "used": 78 * GIB},
        "last_minute": {"device_hits": 0.91, "first_token": {"count": 900, "p99_ms": 184}},
        "problem": {"kind": "failed_adapter", "severity": "error", "summary": "1 adapter failed"},
    }


def swaps():
    load = {"subject": "legal/contracts@7", "digest": "legal/contracts@7", "device": "cuda:0"}
    slow = {"subject": "poetry/haiku@1", "device": "cuda:0", "time_ms": NOW_MS - 20_000, "ms": 412}
    return {
        "loading": [load | {"stage": "disk_to_host", "bytes": 320 * MIB, "progress": 0.62}],
        "disk_to_host": {
            **{"count": 48, "p50_ms": 19, "p99_ms": 412, "max_ms": 412, "slowest": [slow]},
            "trend_p99_ms": [20, 20, None, None, 20, 40, 40, 80, 150, 250, 350, 412],
            "histogram": [{"le_ms": 2**i, "count": n} for i, n in enumerate([0, 32, 8, 7, 1], 4)],
        },
        "host_to_device": {"count": 0, "p50_ms": None, "p99_ms": None, "trend_p99_ms": [None] * 12},
    }


class ScriptedDaemon:
    def __init__(self):
        self.status, self.swaps = status(), swaps()
        self.adapters = [
            adapter("legal/contracts", 7, 64, "disk", "loading", 0, 5, progress=0.62, rate=0.4),
            adapter("support/triage", 12, 16, "device", "pinned", 14, 2, rate=28.5),
            adapter("medical/notes", 2, 32, "disk", "failed", rate=0.1),
            adapter("sql", 2, 16, "device", "pinned", 11, last_used_ms=NOW_MS - 52 * 60_000),
            adapter("tutor/algebra", tier="host"),
        ]
        self.requests = [
            request(8841, "acme", "legal/contracts@7", 380, "waiting", DISK_TO_HOST),
            request(8846, "acme", "legal/contracts@7", 291, "waiting", DISK_TO_HOST),
            request(8702, "globex", None, 2000, "decode", generated_tokens=163),
            request(8859, "initech", "sql@2", 64, "prefill", computed_tokens=2048),
        ]
        self.events = []
        self.add_event("change", "sql@2", "Pinned sql@2")
        self.imports = []
        self.gets, self.posts = [], []
        self.refusal = None  # the message with which a POST is refused
        self.hangs_up = False  # on a POST, without an answer
        self.awake = threading.Event()  # while it is clear, nothing is answered
        self.awake.set()
        self.folder = Path(tempfile.mkdtemp(prefix="lorad-"))
        self.socket = self.folder / "lorad.sock"

    def __enter__(self):
        self.server = _Server(str(self.socket), _Handler)
        self.server.script = self
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.awake.set()
        self.server.shutdown()
        self.server.server_close()
        shutil.rmtree(self.folder)

    def add_event(self, kind, subject, message):
        facts = {"kind": kind, "subject": subject, "message": message}
        self.events.append({"id": len(self.events) + 1, "time_ms": NOW_MS - 2000} | facts)

    def answer_status(self):
        return self.status | {"adapters": len(self.adapters)}

    def answer_trends(self, **_):
        rates = {"tokens_per_s": [3410] * 60, "evictions_per_s": [6.1] * 60}
        return rates | {"waiting": [0] * 30 + [7] * 30, "first_token_p99_ms": [184] * 60}

    def answer_adapters(self, sort, reverse, offset, limit, locate=None, **others):
        words = others.get("filter", "").lower().split()
        rows = [row for row in self.adapters if all(word in row["name"] for word in words)]
        rows.sort(key=lambda row: (-row["rate"], row["name"]))
        rows.sort(key=lambda row: row[sort], reverse=reverse == "true")
        offset, limit = int(offset), int(limit)
        position = next((i for i, row in enumerate(rows) if row["name"] == locate), offset)
        if not offset <= position < offset + limit:
            offset = max(position - limit // 2, 0)
        tiers = [row["tier"] for row in self.adapters]
        return {
            **{"total": len(tiers), "tiers": {tier: tiers.count(tier) for tier in set(tiers)}},
            **{"matched": len(rows), "offset": offset, "adapters": rows[offset : offset + limit]},
        }

    def answer_adapter(self, name):
        (row,) = (row for row in self.adapters if row["name"] == name)
        return row | {"versions": [row]}

    def answer_requests(self, **_):
        return {"count": len(self.requests), "requests": self.requests}

    def answer_swaps(self, **_):
        return self.swaps

    def answer_imports(self, **_):
        return {"imports": self.imports}

    def answer_events(self, after=0, **_):
        events = self.events[int(after) :]
        return {"cursor": int(after) + len(events), "events": events}

    def answer_why(self, subject=None):
        row = next((row for row in self.adapters if row["name"] == subject), {})
        return {"subject": subject, "tier": row.get("tier"), "lines": [f"About {subject}."]}

    def answer_fraction(self, value):
        evicts = {"adapters": 97, "in_use": 0, "bytes": round(7.6 * GIB)}
        return {"value": float(value), "current": 0.5, "allowed": True, "evicts": evicts}


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def reply(self, code, value):
        body = json.dumps(value).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        script, url = self.server.script, urlsplit(self.path)
        route, arguments = url.path.removeprefix("/admin/"), dict(parse_qsl(url.query))
        script.awake.wait()
        script.gets.append((route, arguments))
        self.reply(200, getattr(script, f"answer_{route}")(**arguments))

    def do_POST(self):
        script = self.server.script
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script.posts.append((self.path.removeprefix("/admin/"), body))
        script.awake.wait()
        if script.hangs_up:
            self.close_connection = True
        elif script.refusal:
            self.reply(409, {"error": {"message": script.refusal}})
        else:
            self.reply(200, {})
