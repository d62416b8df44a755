"""Keeps a state folder of today's schema, as tests/states/VERSION. `make state-folder` runs this.

test_old_states.py has every later build open it. A kept folder is never written again, so add to
this scenario only with a migration, and make it fill any new table.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from tests.oracle.cases import plain_adapters
from tests.oracle.tiny import Tiny
from tests.support.daemon import Daemon, wait_until
from tests.support.loractl import admin, import_path
from tests.support.mocks.hub import MockHub

STATES = Path(__file__).parent

# Versions are named for the adapters whose answers PEFT has given. These are the smallest.
FIRST, SECOND = "r1", "r8-rslora"
NAME = "team/Légal notes"
KEY_FIELDS = ("name", "adapters", "max_concurrent", "tokens_per_minute", "key")


def query(state: Path, sql: str) -> list[Any]:
    with closing(sqlite3.connect(f"file:{state}/catalog.db?mode=ro", uri=True)) as catalog:
        return catalog.execute(sql).fetchall()


def schema_version(state: Path) -> int:
    return query(state, "PRAGMA user_version")[0][0]


def fill(daemon: Daemon, folders: dict[str, Path], commit: str) -> dict[str, Any]:
    """Returns what was asked for, which is what a later build must find."""
    for name in ("sql", NAME, "gone"):
        import_path(daemon, name, folders[FIRST])
    import_path(daemon, "sql", folders[SECOND])
    import_path(daemon, NAME, folders[SECOND], promote=False, defaults={"top_k": 40})
    admin(daemon, "promote", name=f"{NAME}@2", share=0.25, guard=True)
    daemon.complete([5, 6, 7], model=NAME, max_tokens=2, ignore_eos=True)
    admin(daemon, "evaluations", name="sql@1", data="ab" * 32, file="test.csv", rows=40, loss=1.5)
    admin(daemon, "pin", names=["sql"])
    admin(daemon, "disable", name="remote")
    admin(daemon, "remove", name="gone")
    admin(daemon, "fraction", value=0.375)
    key = admin(daemon, "keys", name="team", adapters="team/*", max_concurrent=3)
    key |= admin(daemon, "keys/change", name="team", tokens_per_minute=5000)
    revoked = admin(daemon, "keys", name="left", adapters="*")["key"]
    admin(daemon, "keys/remove", name="left")
    for _ in range(3):
        daemon.complete([5, 6, 7], model="sql@1", max_tokens=2, ignore_eos=True)
    wait_until(lambda: query(daemon.state, "SELECT * FROM memory_samples"), "a memory sample")

    usual = {"version": 1, "previous": None, "canary": None, "pinned": False, "disabled": False}
    return {
        "names": {
            "sql": usual | {"version": 2, "previous": 1, "pinned": True},
            NAME: usual | {"canary": {"version": 2, "share": 0.25, "guard": True}},
            "remote": usual | {"disabled": True},
        },
        "versions": {"sql": [FIRST, SECOND], NAME: [FIRST, SECOND], "remote": [FIRST]},
        "defaults": {NAME: [{}, {"top_k": 40}]},
        "commits": {"remote": commit},
        "removed": {"gone": {"numbers": 1, "unused": SECOND}},
        "usage": {"sql": {"requests": 3, "prompt_tokens": 9, "output_tokens": 6}},
        "fraction": 0.375,
        "keys": [{field: key[field] for field in KEY_FIELDS}],
        "revoked": [revoked],
        "metered": [
            {"adapter": "sql", "requests": 3, "prompt_tokens": 9, "output_tokens": 6},
            {"adapter": NAME, "requests": 1, "prompt_tokens": 3, "output_tokens": 2},
        ],
    }


def record(scratch: Path) -> None:
    tiny = Tiny(scratch)
    folders = plain_adapters(tiny, "llama3")
    with MockHub() as hub:
        commit = hub.publish("acme/remote", folders[FIRST])
        settings = {
            "adapters": {"remote": "acme/remote"},
            "environment": hub.environment(scratch / "hub", no_proxy="*"),
        }
        with Daemon(tiny.model(), **settings) as daemon:
            kept = STATES / str(schema_version(daemon.state))
            if kept.exists():
                sys.exit(f"{kept} exists, and stands for the folders that operators have")
            contents = fill(daemon, folders, commit)
            daemon.stop()
            shutil.copytree(
                daemon.state, kept, ignore=shutil.ignore_patterns("staging", "*.reserve")
            )
    (kept / "contents.json").write_text(json.dumps(contents, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="lorad-") as folder:
        record(Path(folder))
