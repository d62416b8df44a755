"""Today's build opens the state folder of every schema version whole. See tests/states."""

import fnmatch
import hashlib
import json
import shutil

import pytest

from tests.states.record import STATES, query, schema_version
from tests.support.loractl import admin, import_path, serves, show

KEPT = sorted(int(folder.name) for folder in STATES.glob("[0-9]*"))

# What a start rewrites: when the base was last served, and the sizes for today's packed format.
# A migration that reshapes a table or column lists it here, and checks below where it went.
REWRITTEN = {"bases": {"served_ms"}, "contents": {"packing", "pages"}}


@pytest.fixture(params=KEPT)
def kept(request, tmp_path):
    """A copy, because even a reader of SQLite leaves files behind."""
    return shutil.copytree(STATES / str(request.param), tmp_path / "kept")


@pytest.fixture
def contents(kept):
    return json.loads((kept / "contents.json").read_text())


@pytest.fixture
def state(kept, tmp_path):
    ignore = shutil.ignore_patterns("contents.json")
    return shutil.copytree(kept, tmp_path / "state", ignore=ignore)


def test_every_schema_version_has_a_folder(serve, tiny):
    today = schema_version(serve(tiny.model()).state)
    assert list(range(1, today + 1)) == KEPT, "a migration needs `make state-folder`"


def test_a_migrated_catalog_has_the_schema_of_a_new_one(serve, tiny, state):
    """Or a migration was edited after its release, and only new catalogs got the change."""
    serve(tiny.model(), "--state", state).stop()
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert query(state, schema) == query(serve(tiny.model()).state, schema)


def test_the_catalog_is_copied_aside_as_it_was_before_a_migration(serve, tiny, kept, state):
    serve(tiny.model(), "--state", state).stop()
    schema = schema_version(kept)
    copies = list(state.glob("catalog.db.schema-*"))
    assert [copy.name for copy in copies] == [f"catalog.db.schema-{schema}"] * (schema < KEPT[-1])
    for copy in copies:  # The manual's way back.
        copy.replace(state / "catalog.db")
        assert schema_version(state) == schema
        assert query(state, "PRAGMA application_id") == query(kept, "PRAGMA application_id")
        for (table,) in query(kept, "SELECT name FROM sqlite_master WHERE type = 'table'"):
            assert query(state, f"SELECT * FROM {table}") == query(kept, f"SELECT * FROM {table}")


def test_no_row_and_no_file_is_lost(serve, tiny, kept, state):
    assert schema_version(kept) in KEPT
    serve(tiny.model(), "--state", state).stop()
    assert schema_version(state) == KEPT[-1]

    tables = query(kept, "SELECT name FROM sqlite_master WHERE type = 'table'")
    for table in {name for (name,) in tables} - {"sqlite_sequence"}:
        columns = {row[1] for row in query(kept, f"PRAGMA table_info({table})")}
        select = f"SELECT {', '.join(columns - REWRITTEN.get(table, set()))} FROM {table}"
        before = set(query(kept, select))
        assert before, f"tests/states/record.py leaves {table} empty"
        if table == "last_swaps":  # Loading a version again replaces its time.
            select = "SELECT content, stage FROM last_swaps"
            before = set(query(kept, select))
        assert before <= set(query(state, select)), table
    for blob in (kept / "blobs").iterdir():
        assert (state / "blobs" / blob.name).read_bytes() == blob.read_bytes()


def test_names_keys_and_history_are_as_they_were_left(serve, tiny, kept, state, contents):
    daemon = serve(tiny.model(), "--state", state)
    assert daemon.status()["adapter_memory_fraction"] == contents["fraction"]
    assert daemon.status()["adapters"] == len(contents["names"])
    for name, expected in contents["names"].items():
        shown = show(daemon, name)
        expected = expected | contents["usage"].get(name, {})
        assert {field: shown[field] for field in expected} == expected
        assert shown["versions"][0]["commit"] == contents["commits"].get(name)
        defaults = contents.get("defaults", {}).get(name, [{}] * len(shown["versions"]))
        assert [version["defaults"] for version in shown["versions"]] == defaults
        assert shown["tier"] == "device" or not expected["pinned"]

    rows = daemon.get("/admin/keys").ok()["keys"]
    for key, row in zip(contents["keys"], rows, strict=True):
        assert all(row[field] == key[field] for field in key.keys() - {"key"})
        models = daemon.get("/v1/models", {"Authorization": f"Bearer {key['key']}"}).ok()["data"]
        allowed = set(fnmatch.filter(contents["names"], key["adapters"]))
        assert {model["id"] for model in models} & contents["names"].keys() == allowed

    revoked = [hashlib.sha256(key.encode()).hexdigest() for key in contents.get("revoked", [])]
    assert daemon.get("/admin/export").ok().get("revoked_keys", []) == revoked
    metered = daemon.get("/admin/usage?by=adapter").ok()["rows"]
    assert metered == [row | {"cached_tokens": 0} for row in contents.get("metered", [])]

    events = daemon.get("/admin/events?after=0&limit=1000").ok()["events"]
    shown = {(event["id"], event["message"]) for event in events}
    assert set(query(kept, "SELECT id, message FROM events")) <= shown
    swaps = daemon.get("/admin/swaps?window_s=0").ok()
    for stage, count in query(kept, "SELECT stage, count(*) FROM swaps GROUP BY stage"):
        assert swaps[stage]["count"] >= count


@pytest.mark.parametrize("packed", ["kept", "deleted"])
def test_every_version_answers_as_peft_does(serve, tiny, plain, peft, state, contents, packed):
    if packed == "deleted":
        shutil.rmtree(state / "packed")
    daemon = serve(tiny.model(), "--state", state)
    assert admin(daemon, "fsck")["clean"]
    for name, adapters in contents["versions"].items():
        admin(daemon, "enable", name=name)
        for number, adapter in enumerate(adapters, 1):
            assert serves(daemon, f"{name}@{number}", peft[adapter])
            # The same files still have the same digest, so adding them again changes nothing.
            defaults = show(daemon, name)["versions"][number - 1]["defaults"]
            assert not import_path(daemon, name, plain[adapter], defaults=defaults)["added"]

    for name, removed in contents["removed"].items():
        added = import_path(daemon, name, plain[removed["unused"]])
        assert added["version"] == removed["numbers"] + 1
