"""A disk that is full, read-only or slow stops only what needs it."""

import shutil

import pytest

from tests.support.answers import request_body
from tests.support.daemon import BUILD, wait_until
from tests.support.loractl import Loractl, agrees, check_ledger, serves


@pytest.fixture
def disk(tmp_path):
    """A file in this folder turns on the fault of its name. See tests/preload/bad_disk.c."""
    return tmp_path.resolve()


@pytest.fixture
def ctl(serve, tiny, plain, disk):
    environment = {
        "LD_PRELOAD": str(BUILD / "tests/preload/bad_disk.so"),
        "BAD_DISK_FOLDER": str(disk),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "TSAN_OPTIONS": "report_thread_leaks=0",  # An exit past a stuck thread joins none.
    }
    adapters = {name: plain[name] for name in ("r1", "r5", "r16")}
    flags = ["--state", disk / "state"]
    return Loractl(serve(tiny.model(), *flags, adapters=adapters, environment=environment))


@pytest.mark.parametrize(("fault", "cause"), [("full", "No space"), ("read-only", "Read-only")])
def test_a_disk_that_takes_no_writes_fails_changes_and_leaves_serving_alone(
    ctl, disk, plain, peft, fault, cause
):
    own_template = shutil.copytree(plain["r5"], disk / "own-template")
    (own_template / "chat_template.jinja").write_text("{{ messages[0].content }}")
    ctl("add", "own", own_template)
    before = ctl("export")
    for copy in (disk / "state/packed").rglob(f"{ctl.rows()['r1']['digest']}*"):
        copy.unlink()  # It is packed again on demand, and then can't be kept.
    (disk / fault).touch()
    assert cause in ctl.refused("add", "r5", plain["r64"])
    assert "catalog" in ctl.refused("disable", "r5")
    assert ctl("export") == before
    assert all(serves(ctl.daemon, name, peft[name]) for name in ("base", "r1", "r5", "r16"))
    assert serves(ctl.daemon, "own", peft["r5"])
    assert ctl.daemon.get("/health").status == 200 and "r16@1" in ctl("why", "r16")

    (disk / fault).unlink()
    assert ctl.json("add", "r5", plain["r64"])["version"] == 2
    assert serves(ctl.daemon, "r5", peft["r64"]) and ctl.json("fsck")["clean"]
    check_ledger(ctl.daemon)


def test_a_state_folder_on_a_network_file_system_is_refused(ctl, disk):
    daemon = ctl.daemon
    daemon.stop()
    (disk / "networked").touch()
    daemon.launch()
    assert daemon.wait() == 1 and "is on a network file system" in daemon.log


def test_a_stalled_read_holds_up_only_the_requests_for_its_adapter(ctl, disk, peft):
    ctl("preload", "r1", "r5")
    ctl("evict", "r1")
    case = peft["r16"]["cases"][0]
    (disk / "stalled").touch()
    try:
        cold = ctl.daemon.send("POST", "/v1/completions", request_body("r16", case["prompt"]))
        wait_until(lambda: "disk to host" in ctl("requests"), "the read to start")
        assert all(serves(ctl.daemon, name, peft[name]) for name in ("base", "r1", "r5"))
        assert "disk to host" in ctl("requests")
    finally:
        (disk / "stalled").unlink()
    assert agrees(cold.reply().ok()["choices"][0], case)
    check_ledger(ctl.daemon)


@pytest.mark.plain_build
def test_a_stalled_read_does_not_keep_the_daemon_from_stopping(ctl, disk):
    daemon = ctl.daemon
    (disk / "stalled").touch()
    with daemon.send("POST", "/v1/completions", request_body("r16", [5, 6, 7])):
        wait_until(lambda: "disk to host" in ctl("requests"), "the read to start")
    daemon.process.terminate()
    assert daemon.wait() == 1 and "exiting without work that is stuck" in daemon.log

    (disk / "stalled").unlink()
    daemon.start()
    assert ctl.json("fsck")["clean"]
