"""What survives a restart, a crash, damage, a backup and a move to another daemon."""

import itertools
import json
import shutil
import signal

import pytest

from tests.oracle.tensors import write_tensors
from tests.oracle.tiny import base_tensors
from tests.support.daemon import BUILD, wait_until
from tests.support.loractl import Loractl, ask, import_path, serves, show

KILL_SWITCH = BUILD / "tests/preload/kill_switch.so"


def furnish(ctl, plain):
    """A catalog with some of everything, and gaps in its numbers."""
    for name in ("r1", "r5", "r16", "r64"):
        import_path(ctl.daemon, "sql", plain[name])
    for name in ("r8-rslora", "r17-part"):
        import_path(ctl.daemon, name, plain[name])
    for command in ("rm sql@1", "promote sql@3", "promote sql@2", "promote sql@4 --share 0.001"):
        ctl(*command.split())
    for command in ("pin sql", "disable r17-part", "set adapter-memory-fraction 0.3"):
        ctl(*command.split())


def test_a_restart_restores_names_pins_and_the_fraction_and_warms_the_used(
    serve, tiny, plain, peft
):
    ctl = Loractl(serve(tiny.model()))
    furnish(ctl, plain)
    assert serves(ctl.daemon, "r8-rslora", peft["r8-rslora"])
    before = ctl("export")
    ctl("events")  # Usage is written behind the requests, and by now it has been.
    ctl.daemon.kill()
    ctl.daemon.start()
    assert show(ctl.daemon, "sql")["tier"] == "device"
    wait_until(lambda: show(ctl.daemon, "r8-rslora")["tier"] == "device", "the warming")
    assert ctl("export") == before and ctl.rows()["r17-part"]["tier"] == "disk"
    assert "Promoted sql@2" in ctl("events", "sql") and "pinned" in ctl.refused("evict", "sql")

    # The option wins, is kept in its turn, and a pin that it leaves no room for is reported.
    for flags in (["--adapter-memory-fraction", "0.001"], []):
        ctl.daemon.stop()
        plain_command = ctl.daemon.command
        ctl.daemon.command = plain_command + flags
        ctl.daemon.start().command = plain_command
        assert ctl.json("status")["adapter_memory_fraction"] == 0.001
    assert "the pin of sql is not in force" in ctl("why")
    ctl("set", "adapter-memory-fraction", 0.5)
    ctl("pin", "sql")
    assert "Nothing is wrong" in ctl("why")


def test_other_base_weights_serve_nothing_until_a_rebase(serve, tiny, plain, peft, tmp_path):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    ctl = Loractl(serve(model))
    ctl("add", "sql", plain["r5"])
    ctl("pin", "sql")
    ctl.daemon.stop()
    for file in model.glob("model*"):
        file.unlink()
    tensors = {name: -values for name, values in base_tensors("llama3").items()}
    write_tensors(model / "model.safetensors", tensors, "BF16")

    ctl.daemon.start()
    case = peft["r5"]["cases"][0]
    assert "loractl rebase" in ask(ctl.daemon, "sql", case).text
    assert ctl.rows()["sql"]["state"] == "needs-rebase" and "rebase" in ctl.refused(
        "preload", "sql"
    )
    assert "not served until `loractl rebase sql`" in ctl.run("add", "sql", plain["r5"]).stderr
    assert "1 adapter not served until a rebase" in ctl("why")
    assert " 0 B" not in ctl("ls") + ctl("show", "sql")
    (tmp_path / "catalog.json").write_text(ctl("export"))
    applied = ctl.run("apply", tmp_path / "catalog.json")
    assert (applied.returncode, applied.stdout) == (1, "") and "loractl rebase" in applied.stderr
    assert ctl.json("rebase", "*") == {"rebased": ["sql@1"], "failed": []}
    assert "Nothing is wrong" in ctl("why")
    assert (ctl.rows()["sql"]["tier"], ctl.rows()["sql"]["state"]) == ("device", "pinned")
    assert ask(ctl.daemon, "sql", case).status == 200


@pytest.mark.plain_build
@pytest.mark.parametrize(
    ("command", "after"),
    [("add sql", "r1"), ("promote sql@1", "r16"), ("rm sql", None)],
    ids=["add", "promote", "rm"],
)
def test_a_kill_at_any_point_leaves_the_old_state_or_the_new(
    serve, tiny, plain, peft, tmp_path, command, after
):
    switch = tmp_path / "switch"
    environment = {
        "LD_PRELOAD": str(KILL_SWITCH),
        "KILL_SWITCH_FILE": str(switch),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    daemon = serve(tiny.model(), environment=environment)
    ctl = Loractl(daemon)
    for name in ("r16", "r5"):
        import_path(daemon, "sql", plain[name])
    ctl("pin", "sql")
    old = daemon.get("/admin/export").ok()
    ctl("backup", tmp_path / "old")
    arguments = command.split() + [plain["r1"]] * (command == "add sql")

    outcomes = []
    for point in itertools.count(1):
        switch.write_text(str(point))
        result = ctl.run(*arguments)
        switch.unlink()
        if result.returncode == 0:
            new = daemon.get("/admin/export").ok()
        else:
            assert result.returncode == 3 and daemon.process.wait() == -signal.SIGKILL, (
                result.stderr
            )
        daemon.kill()
        daemon.start()
        outcomes.append(daemon.get("/admin/export").ok())
        assert daemon.post("/admin/fsck").ok()["clean"]
        assert not list((daemon.state / "staging").iterdir())
        live = "r5" if outcomes[-1] == old else after
        assert (
            not live
            or show(daemon, "sql")["tier"] == "device"
            and serves(daemon, "sql", peft[live])
        )
        if result.returncode == 0:
            break
        if outcomes[-1] != old:
            daemon.kill()
            shutil.rmtree(daemon.state)
            shutil.copytree(tmp_path / "old", daemon.state)
            daemon.start()

    assert outcomes[0] == old != new == outcomes[-1], "an acknowledged change has to survive"
    assert all(outcome in (old, new) for outcome in outcomes)
    assert new in outcomes[:-1], "no kill came after the commit"


def test_a_corrupt_blob_is_found_never_served_and_repaired_by_its_source(
    serve, tiny, plain, peft, tmp_path
):
    ctl = Loractl(serve(tiny.model(), adapters={"sql": plain["r5"], "other": plain["r1"]}))
    shown = ctl.json("show", "sql")
    blob = ctl.daemon.state / "blobs" / shown["versions"][0]["files"][1]["digest"]
    for path in (blob, ctl.daemon.state / "packed" / shown["digest"]):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.chmod(0o600)
        path.write_bytes(content)

    assert ask(ctl.daemon, "sql", peft["r5"]["cases"][0]).status == 500
    assert ctl.rows()["sql"]["state"] == "failed" and "1 adapter failed" in ctl("why")
    assert serves(ctl.daemon, "other", peft["r1"])
    result = ctl.run("fsck")
    assert result.returncode == 1 and "needed by sql@1" in result.stdout
    assert blob.name[:12] in ctl.refused("backup", tmp_path / "backup")

    ctl("add", "sql", plain["r5"])
    assert "clean" in ctl("fsck") and serves(ctl.daemon, "sql", peft["r5"])
    assert "Nothing is wrong" in ctl("why")


def test_a_backup_is_a_state_folder(serve, tiny, plain, peft, tmp_path):
    ctl = Loractl(serve(tiny.model()))
    furnish(ctl, plain)
    with ctl.start("backup", "copy", cwd=tmp_path) as relative:
        assert "Backed up" in relative.communicate()[0]
    assert "not empty" in ctl.refused("backup", tmp_path / "copy")
    restored = Loractl(serve(tiny.model(), "--state", tmp_path / "copy"))
    assert restored("export") == ctl("export") and "clean" in restored("fsck")
    assert serves(restored.daemon, "sql@2", peft["r5"])
    assert "as after a restore" in restored("why", "sql@2")
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o700


def test_one_manifest_makes_two_catalogs_equal(serve, tiny, plain, peft, hub, tmp_path):
    first, second = (
        Loractl(serve(tiny.model(), environment=hub.environment(tmp_path / name))) for name in "ab"
    )
    furnish(first, plain)
    commit = hub.publish("acme/remote", plain["r1"])
    first("add", "remote", f"acme/remote@{commit}")
    first("merge", "a-blend", "sql:0.3333333", "remote:0.5")
    hub.publish("acme/remote", plain["r64"])
    manifest = tmp_path / "catalog.json"
    manifest.write_text(first("export"))

    second("add", "stray", plain["r1"])
    planned = second.json("apply", manifest, "--dry-run")["changes"]
    assert list(second.rows()) == ["stray"]
    assert second.json("apply", manifest)["changes"] == planned and "stray" in second.rows()
    assert second("apply", manifest, "--prune") == "remove stray\n"
    assert second("export") == manifest.read_text()
    assert "matches already" in second("apply", manifest, "--prune")
    assert serves(second.daemon, "remote", peft["r1"]) and second.rows()["sql"]["tier"] == "device"
    assert ask(second.daemon, "sql@1", peft["r1"]["cases"][0]).status == 404

    for command in ("promote sql@4", "rm sql@3", "unpin sql", "enable r17-part", "pin remote"):
        first(*command.split())
    manifest.write_text(first("export"))
    second("apply", manifest, "--prune")
    assert second("export") == manifest.read_text()


def test_apply_refuses_other_content_and_mistakes_and_does_the_rest(serve, tiny, plain, tmp_path):
    def apply(*adapters):
        (tmp_path / "catalog.json").write_text(json.dumps({"adapters": adapters}))
        return ctl.refused("apply", tmp_path / "catalog.json")

    def entry(name, **version):
        versions = [{"version": 1, "source": "./local"} | version]
        return {"name": name, "version": 1, "versions": versions}

    ctl = Loractl(serve(tiny.model(), adapters={"taken": plain["r1"]}))
    shutil.copytree(plain["r5"], tmp_path / "local")
    assert '"pined"; did you mean "pinned"?' in apply(entry("good"), entry("bad") | {"pined": True})
    assert "one of its versions" in apply(entry("good"), entry("bad") | {"version": 2})
    assert "pinned must be" in apply(entry("bad") | {"pinned": "yes"})
    assert "version must be" in apply(entry("bad", version="1"))
    assert '"source" can\'t be null' in apply(entry("bad", source=None))
    assert '"versions" is missing' in apply({"name": "bad", "version": 1})
    assert '"share" is missing' in apply(entry("bad") | {"canary": {"version": 1}})
    assert "array of strings" in apply(entry("bad", ignored_keys="remarks"))
    assert "expected an object" in apply("bad")
    assert "twice" in apply(entry("good"), entry("good"))
    assert "can't hold '@'" in apply(entry("good"), entry("a@b"))
    assert list(ctl.rows()) == ["taken"]

    other = "0" * 64
    message = apply(entry("moved", digest=other), entry("taken", digest=other), entry("good"))
    assert "not the expected sha256:0000" in message and "never reused" in message
    assert {name: row["rank"] for name, row in ctl.rows().items()} == {"good": 5, "taken": 1}


def test_apply_takes_numbers_and_digests_as_other_tools_write_them(serve, tiny, plain, tmp_path):
    ctl = Loractl(serve(tiny.model()))
    (digest,) = [word for word in ctl("check", plain["r5"]).split() if word.startswith("sha256:")]
    versions = [
        {"version": 2.0, "source": str(plain["r5"]), "digest": digest},
        {"version": 3.0, "source": str(plain["r1"])},
    ]
    canary = {"version": 3.0, "share": 0.5}
    adapter = {"name": "sql", "version": 2.0, "canary": canary, "versions": versions}
    (tmp_path / "catalog.json").write_text(json.dumps({"adapters": [adapter]}))
    ctl("apply", tmp_path / "catalog.json")
    shown = ctl.json("show", "sql")
    assert (shown["version"], shown["rank"], shown["canary"]) == (2, 5, canary)
    assert "matches already" in ctl("apply", tmp_path / "catalog.json")


def test_pruning_keeps_a_name_whose_replacement_failed(serve, tiny, plain, tmp_path):
    ctl = Loractl(serve(tiny.model(), adapters={"old": plain["r1"]}))
    renamed = {"name": "new", "version": 1, "versions": [{"version": 1, "source": "./local"}]}
    manifest = tmp_path / "catalog.json"
    manifest.write_text(json.dumps({"adapters": [renamed]}))
    assert "could not remove old" in ctl.refused("apply", manifest, "--prune")
    assert list(ctl.rows()) == ["old"]
    shutil.copytree(plain["r1"], tmp_path / "local")
    ctl("apply", manifest, "--prune")
    assert list(ctl.rows()) == ["new"]
