"""Keys in manifests, and who is named for each change."""

import hashlib
import json
import os
import pwd
from contextlib import ExitStack

import pytest

from tests.support.daemon import Daemon, concurrently
from tests.support.loractl import Loractl, admin, import_path, run_loractl
from tests.support.mocks.hub import MockHub


@pytest.fixture(scope="module")
def pair(tiny, plain, tmp_path_factory):
    """Two daemons for all the tests, each of which has its own names."""
    flags = ("--listen", "127.0.0.1:0", "--admin-key", "root", "--auto-import", "hub/*")
    with MockHub() as hub, ExitStack() as stack:
        hub.publish("hub/wanted", plain["r1"])
        settings = {"environment": hub.environment(tmp_path_factory.mktemp("hub"), no_proxy="*")}
        daemons = [
            Daemon(tiny.model(), *flags, adapters={"given": plain["r1"]}, **settings) for _ in "ab"
        ]
        yield [Loractl(daemon) for daemon in concurrently(stack.enter_context, daemons)]


@pytest.fixture
def write(tmp_path):
    def write(**members):
        (tmp_path / "catalog.json").write_text(json.dumps({"adapters": []} | members))
        return tmp_path / "catalog.json"

    return write


def add_key(ctl, name, **limits):
    return admin(ctl.daemon, "keys", name=name, adapters="given,hub/*", **limits)["key"]


def works(ctl, secret):
    return ctl.daemon.tcp(secret).get("/v1/models").status == 200


def exported(ctl):
    return ctl.daemon.get("/admin/export").ok()


def test_keys_travel_as_digests_and_a_revoked_one_never_returns(pair, write):
    first, second = pair
    secret = add_key(first, "acme", max_concurrent=2, tokens_per_minute=900)
    old = exported(first)
    assert secret not in json.dumps(old)
    assert old["keys"][0]["digest"] == hashlib.sha256(secret.encode()).hexdigest()
    assert second("apply", write(**old), "--dry-run") == "would add the key acme\n"
    assert not works(second, secret)
    second("apply", write(**old))
    assert works(second, secret) and exported(second) == old
    assert "matches already" in second("apply", write(**old))

    first("key", "set", "acme", "--max-concurrent", 0, "--adapters", "given")
    assert second("apply", write(**exported(first))) == "change the key acme\n"
    assert exported(second) == exported(first) != old
    for members in {}, {"keys": []}:
        second("apply", write(adapters=old["adapters"], **members), "--prune")
        assert works(second, secret)

    first("key", "rm", "acme")
    rotated = add_key(first, "acme")
    result = first.run("--json", "apply", write(**old), "--prune")
    assert result.returncode == 0 and "did not add the key acme: it was revoked" in result.stderr
    assert [step["action"] for step in json.loads(result.stdout)["withheld"]] == [
        "add the key acme"
    ]
    assert not works(first, secret) and works(first, rotated)
    assert first.daemon.post("/admin/keys", old["keys"][0] | {"name": "other"}).status == 409

    assert second("apply", write(**exported(first))) == "revoke the key acme\nadd the key acme\n"
    assert not works(second, secret) and works(second, rotated)


def test_several_daemons_are_compared_and_pruned_only_by_a_file_with_keys(pair, write):
    def apply(manifest, *flags):
        sockets = [ctl.daemon.socket for ctl in pair]
        return run_loractl("apply", write(**manifest), *sockets, *flags)

    first, second = pair
    gone, ours, theirs = add_key(first, "gone"), add_key(first, "both"), add_key(second, "both")
    manifest = exported(first)
    first("key", "rm", "gone")
    assert apply({}).returncode == 0
    result = apply(manifest)
    assert result.returncode == 1 and "here that name has another secret" in result.stderr
    assert "key both\n" in result.stdout and works(second, theirs)
    assert apply(manifest, "--prune").returncode == 0
    assert works(second, ours) and not works(second, theirs) and not works(second, gone)


def test_a_bad_key_in_a_manifest_changes_nothing(pair, write):
    ctl, good = pair[0], {"name": "good", "digest": "ab" * 32, "adapters": "*"}
    before = exported(ctl)
    for wrong, cause in (
        ({"digest": "lorad_secret"}, "64 hex digits"),
        ({"name": "a b"}, "letters, digits"),
        ({"adapters": []}, "must be globs"),
        ({"tokens_per_minut": 5}, 'did you mean "tokens_per_minute"'),
        ({"name": "twin", "digest": "sha256:" + "AB" * 32}, "the same digest"),
    ):
        message = ctl.refused("apply", write(keys=[good, good | wrong]))
        assert cause in message and "lorad_secret" not in message
    assert exported(ctl) == before


def test_every_change_names_its_actor_in_the_events_and_the_log(pair, plain):
    daemon = pair[0].daemon
    remote, user = daemon.tcp("root"), f"user {pwd.getpwuid(os.geteuid()).pw_name}"
    secret = add_key(pair[0], "asker")
    cursor = daemon.get("/admin/events").ok()["cursor"]
    import_path(daemon, "sql", plain["r1"])
    import_path(remote, "sql", plain["r5"], promote=False)
    admin(daemon, "promote", name="sql@2", share=0.5)
    admin(remote, "promote", name="sql@2", previous=0)
    admin(daemon, "pin", names=["sql"])
    admin(remote, "disable", name="sql")
    admin(daemon, "fraction", value=0.25)
    assert remote.post("/v1/unload_lora_adapter", {"lora_name": "sql"}).status == 200
    daemon.tcp(secret).complete([5], model="hub/wanted", max_tokens=1)
    job = admin(daemon, "imports", name="hub/wanted", hub="hub/wanted", restricted=True)
    assert daemon.get(f"/admin/import?id={job['id']}&wait_s=60").ok()["error"] is None
    admin(remote, "keys/change", name="asker", tokens_per_minute=7)
    admin(daemon, "keys/remove", name="asker")

    events = daemon.get(f"/admin/events?after={cursor}").ok()["events"]
    changes = [event for event in events if event["kind"] not in ("load", "evict")]
    assert [(event["actor"], event["message"].split()[0]) for event in changes] == [
        (user, "Added"),
        ("admin key", "Added"),
        (user, "Sending"),
        ("admin key", "Ended"),
        ("admin key", "Promoted"),
        ("admin key", "Left"),
        (user, "Pinned"),
        ("admin key", "Disabled"),
        (user, "Set"),
        ("admin key", "Removed"),
        ("key asker", "Added"),
        (user, "Restricted"),
        ("admin key", "Changed"),
        (user, "Removed"),
    ]
    assert all(
        f"change by {event['actor']}: {event['message']}\n" in daemon.log for event in changes
    )
    assert "change by lorad: Added given@1" in daemon.log and secret not in daemon.log
