"""Versions that names need stay: in memory, in the catalog, and through signals."""

import os
import shutil
import signal

import pytest

from tests.oracle.tensors import write_tensors
from tests.oracle.tiny import base_tensors
from tests.support.daemon import BASE, wait_until
from tests.support.loractl import Loractl, admin, agrees, ask, held_request, import_path, serves
from tests.support.screen import Screen


def test_versions_with_no_role_leave_the_device_and_the_host_cache_first(serve, tiny):
    folders = list(tiny.adapters("abcdefgh").values())
    ctl = Loractl(serve(tiny.model(), adapters={"quiet": folders[0]}))
    size = ctl.rows()["quiet"]["bytes"]
    daemon = ctl.daemon
    daemon.stop()
    daemon.command += ["--host-cache", str(5 * size)]
    daemon.start()
    admin(daemon, "fraction", value=5.5 * size / daemon.status()["devices"][0]["memory"]["pool"])
    daemon.complete("Hello", model="quiet", max_tokens=1)
    for folder in folders[1:]:
        import_path(daemon, "busy", folder)
        for _ in range(3):
            daemon.complete("Hello", model="busy", max_tokens=1)

    assert ctl.rows()["quiet"]["tier"] == "device"
    assert ctl.tiers("busy")[6] == ctl.tiers("busy")[7] == "device"
    assert "Dropped" not in ctl("events", "quiet")
    status = daemon.status()
    assert status["devices"][0]["no_role"] == status["host_cache"]["no_role"] == 2 * size
    assert "No role" in ctl("status")
    with Screen(daemon.socket, 100, 30) as screen:
        kib = f"{2 * size / 1024:.1f} KiB"
        screen.wait_for(f"no role {kib}, host {kib}")
    ctl("disable", "busy")
    assert daemon.status()["devices"][0]["no_role"] == 4 * size


def test_evict_leaves_content_that_is_pinned_under_another_name(serve, tiny, plain):
    ctl = Loractl(serve(tiny.model(), adapters={"a": plain["r5"], "b": plain["r5"]}))
    ctl("pin", "b")
    import_path(ctl.daemon, "a", plain["r1"])
    for tier in ("host", "disk"):
        ctl("preload", "a")
        old, live = ctl("evict", "a", "--to", tier).splitlines()
        assert "stayed: pinned as b" in old and "stayed" not in live
        assert ctl.tiers("a") == {1: "device", 2: tier}
    assert [row.get("kept_by") for row in ctl.json("evict", "*")] == ["b", None, "b"]
    assert "unpin" in ctl.refused("evict", "*", "b")

    # Lists have a limit, and a name counts once.
    assert len(admin(ctl.daemon, "pin", names=["b"] * 10_000)["adapters"]) == 1
    for route in ("pin", "unpin", "preload", "evict"):
        reply = ctl.daemon.post(f"/admin/{route}", {"names": ["b"] * 10_001})
        assert reply.status == 400 and "the limit is 10000" in reply.text
    globs = ["*" * count for count in range(1, 102)]
    assert "at most 100 globs" in ctl.daemon.post("/admin/preload", {"names": globs}).text


@pytest.mark.parametrize("default", ["sql", "sql@1"])
def test_the_default_adapter_cannot_be_removed_disabled_or_pruned(
    serve, tiny, plain, peft, default
):
    flags = ["--default-adapter", default, "--keep-versions", 1]
    ctl = Loractl(serve(tiny.model(), *flags, adapters={"sql": plain["r5"], "sq": plain["r1"]}))
    for name in ("r16", "r64", "r1"):
        import_path(ctl.daemon, "sql", plain[name])
    for command in (("rm", "sql"), ("disable", "sql"), ("rm", default)):
        assert "is the --default-adapter" in ctl.refused(*command)
    for name in ("sql", "sql@4"):
        assert ctl.daemon.post("/v1/unload_lora_adapter", {"lora_name": name}).status == 409
    ctl("rm", "sql@3")
    ctl("rm", "sq")
    assert serves(ctl.daemon, BASE, peft["r1" if default == "sql" else "r5"])


def test_a_default_adapter_of_another_base_is_refused_until_its_rebase(
    serve, tiny, plain, peft, tmp_path
):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    ctl = Loractl(serve(model, "--default-adapter", "sql", adapters={"sql": plain["r5"]}))
    ctl.daemon.stop()
    for file in model.glob("model*"):
        file.unlink()
    tensors = {name: -values for name, values in base_tensors("llama3").items()}
    write_tensors(model / "model.safetensors", tensors, "BF16")

    ctl.daemon.start()
    case = peft["r5"]["cases"][0]
    assert ask(ctl.daemon, BASE, case).status == 409
    assert "name no adapter are refused" in ctl("why") and "`loractl rebase sql`" in ctl("why")
    ctl("rebase", "sql")
    assert ask(ctl.daemon, BASE, case).headers["X-Lorad-Adapter"] == "sql@1"


def test_a_hang_up_signal_loses_no_request(serve, tiny, plain, peft):
    daemon = serve(tiny.model(), adapters={"sql": plain["r5"]})
    worker = daemon.status()["devices"][0]["pid"]
    case = peft["r5"]["cases"][1]
    with held_request(daemon, "sql", case) as choice:
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            os.kill(daemon.process.pid, number)
            os.kill(worker, number)
            wait_until(lambda name=number.name: f"ignoring {name}" in daemon.log, "the log line")
    assert agrees(choice, case) and serves(daemon, "sql", peft["r5"])
    assert daemon.status()["devices"][0]["pid"] == worker
