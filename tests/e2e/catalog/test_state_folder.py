"""lorad deletes only what it made, and nothing fills its disk unnoticed or locks it out."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.states.record import STATES, query
from tests.support.daemon import Daemon, concurrently, wait_until
from tests.support.loractl import Loractl, admin, import_path, serves
from tests.support.small_disk import SmallDisk

MIB = 1 << 20


def files_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stored(state):
    return [path for area in ("blobs", "packed") for path in (state / area).iterdir()]


def stored_bytes(state):
    return sum(path.stat().st_size for path in stored(state))


def gauge(daemon, name):
    lines = daemon.get("/metrics").text.splitlines()
    (value,) = [line.split()[1] for line in lines if line.startswith(name + " ")]
    return float(value)


# ---- Whose folder it is


@pytest.mark.parametrize("path", ["staging/run7/weights", "blobs/notes", "packed/a.tar", "staging"])
def test_a_folder_with_anothers_files_is_refused_untouched(tiny, tmp_path, path):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text("a week of training")
    before = files_of(tmp_path)
    log = Daemon(tiny.model(), "--state", tmp_path).refusal()
    assert f"{tmp_path}/{path.split('/')[0]}" in log and "nothing was changed" in log
    assert files_of(tmp_path) == before


def test_blobs_that_are_a_link_to_another_folders_are_refused(tiny, tmp_path):
    state = shutil.copytree(STATES / "1", tmp_path / "state")
    (state / "blobs").rename(tmp_path / "shared")
    (state / "blobs").symlink_to(tmp_path / "shared")
    assert "blobs is a link" in Daemon(tiny.model(), "--state", state).refusal()


@pytest.mark.parametrize("catalog", ["missing", "empty", "without its log"])
def test_stored_files_without_their_catalog_are_refused_untouched(tiny, tmp_path, catalog):
    state = shutil.copytree(STATES / "1", tmp_path / "state")
    (state / "catalog.db").unlink()
    if catalog == "empty":
        (state / "catalog.db").touch()
        (state / "catalog.db-wal").write_text("the last commits")
    if catalog == "without its log":  # A young catalog has all of its tables there.
        with closing(sqlite3.connect(state / "catalog.db")) as database:
            database.execute("PRAGMA journal_mode = WAL")
    before = files_of(state)
    log = Daemon(tiny.model(), "--state", state).refusal()
    assert "catalog.db beside it is missing or empty" in log and "restore a backup" in log
    assert files_of(state) == before


def test_a_catalog_that_is_older_than_the_stored_files_is_refused(serve, tiny, plain):
    daemon = serve(tiny.model(), adapters={"a": plain["r1"]})
    daemon.stop()
    daemon.start()
    import_path(daemon, "a b", plain["r5"])
    daemon.kill()
    (daemon.state / "catalog.db-wal").unlink()
    before = stored(daemon.state)
    daemon.launch()
    assert daemon.wait() == 1 and "lacks an import of 'a b'" in daemon.log
    assert stored(daemon.state) == before

    (daemon.state / "catalog.db.last-import").unlink()  # as the message says
    assert list(Loractl(daemon.start()).rows()) == ["a"]


def test_a_start_deletes_its_own_leftovers_and_nothing_else(serve, tiny, plain):
    daemon = serve(tiny.model(), adapters={"a": plain["r5"]})
    admin(daemon, "uploads", files=["adapter_config.json", "adapter_model.safetensors"])
    daemon.post("/generate", merge_request(["a"], 0.5)).ok()
    daemon.kill()
    others = ["staging/backup", "staging/run7", "packed/notes", "blobs/" + "0" * 64]
    for path in others:
        (daemon.state / path).write_text("not lorad's")
    orphan = daemon.state / "packed" / ("0" * 64)
    orphan.touch()
    assert len(list(daemon.state.glob("staging/*"))) == 3
    assert len(list(daemon.state.glob("packed/*"))) == 4

    daemon.start()
    wait_until(lambda: not orphan.exists(), "a copy that no version has to go")
    assert all((daemon.state / path).exists() for path in others)
    assert len(list(daemon.state.glob("staging/*"))) == 2
    assert len(list(daemon.state.glob("packed/*"))) == 2


# ---- What clients can make grow


def merge_request(names, weight):
    merged = {"ids": [*names, names[-1]], "weights": [1] * len(names) + [weight]}
    return {"inputs": "Hello", "parameters": {"merged_adapters": merged, "max_new_tokens": 2}}


def test_merges_stay_within_the_store_and_leave_no_rows(serve, tiny, plain):
    bound = MIB
    daemon = serve(tiny.model(), "--store-size", bound, adapters={"a": plain["r5"]})
    first = daemon.post("/generate", merge_request(["a"], 0)).ok()
    (size,) = [path.stat().st_size for path in daemon.state.glob("packed/merged-*")]
    for step in range(1, bound // size + 5):
        daemon.post("/generate", merge_request(["a"], step / 100)).ok()
        assert stored_bytes(daemon.state) <= bound
    concurrently(lambda step: daemon.post("/generate", merge_request(["a"], step)).ok(), range(12))
    assert stored_bytes(daemon.state) <= bound
    assert daemon.post("/generate", merge_request(["a"], 0)).ok() == first
    assert daemon.status()["devices"][0]["no_role"] > 0
    daemon.stop()
    assert query(daemon.state, "SELECT count(*) FROM last_swaps") == [(0,)]


def test_a_clients_import_leaves_nothing_in_the_hubs_cache_but_can_use_it(
    serve, tiny, plain, peft, hub, tmp_path
):
    environment = hub.environment(tmp_path / "home")
    ctl = Loractl(serve(tiny.model(), "--auto-import", "acme/*", environment=environment))
    hub.publish("acme/good", plain["r5"])
    broken = shutil.copytree(plain["r1"], tmp_path / "broken")
    (broken / "adapter_model.safetensors").write_text("no weights")
    hub.publish("acme/broken", broken)
    assert serves(ctl.daemon, "acme/good", peft["r5"])
    assert ctl.daemon.post("/v1/completions", {"model": "acme/broken", "prompt": "a"}).status == 400
    assert not list(tmp_path.glob("home/**/models--*"))
    assert not list(ctl.daemon.state.glob("staging/*"))

    hub.publish("acme/cached", plain["r1"])
    ctl("check", "acme/cached")
    ctl.daemon.stop()
    ctl.daemon.environment["HF_HUB_OFFLINE"] = "1"
    assert serves(ctl.daemon.start(), "acme/cached", peft["r1"])


def test_removed_versions_files_go_without_a_command(serve, tiny, plain):
    daemon = serve(tiny.model(), "--store-size", "1G")
    for name in ("r1", "r5"):
        body = {"lora_name": name, "lora_path": str(plain[name])}
        assert daemon.post("/v1/load_lora_adapter", body).status == 200
        daemon.complete("Hello", model=name, max_tokens=1)
        size = stored_bytes(daemon.state)
        wait_until(lambda size=size: gauge(daemon, "lorad_store_bytes") == size, "the metric")
        assert daemon.post("/v1/unload_lora_adapter", body).status == 200
        wait_until(lambda: not stored(daemon.state), "the files to go")
    assert gauge(daemon, "lorad_store_limit_bytes") == 1 << 30


def test_why_warns_of_a_store_that_is_nearly_full(serve, tiny, plain):
    ctl = Loractl(serve(tiny.model(), adapters={"a": plain["r5"]}))
    ctl.daemon.stop()
    ctl.daemon.command += ["--store-size", str(stored_bytes(ctl.daemon.state) * 100 // 95)]
    ctl.daemon.start()
    assert "the store is nearly full" in ctl("why")
    reply = ctl.daemon.post("/generate", merge_request(["a"], 0.5))
    assert reply.status == 424 and "--store-size" in reply.text
    ctl("rm", "a")
    wait_until(lambda: "Nothing is wrong" in ctl("why"), "the warning to end")


# ---- A full disk


@pytest.fixture
def disk(tmp_path):
    with SmallDisk(tmp_path, "32m") as mounted:
        yield mounted


def test_why_and_a_metric_warn_before_imports_fail(disk, tiny, plain):
    with disk.daemon(tiny.model()) as daemon:
        ctl = Loractl(daemon)
        assert "Nothing is wrong" in ctl("why")
        disk.fill(leaving=3 * MIB)
        assert "disk is nearly full" in ctl("why")
        assert gauge(daemon, "lorad_disk_size_bytes") == 32 * MIB
        assert 2 * MIB < gauge(daemon, "lorad_disk_free_bytes") <= 3 * MIB
        ctl("add", "a", plain["r5"])
        disk.fill(leaving=MIB)
        assert "too full for imports" in ctl("why")
        assert "too full to spare" in ctl.refused("add", "b", plain["r1"])


def test_clients_imports_stop_at_half_of_the_room(disk, tiny, plain, peft, hub, tmp_path_factory):
    environment = hub.environment(tmp_path_factory.mktemp("home"))
    hub.publish("acme/more", plain["r1"])
    with disk.daemon(tiny.model(), "--auto-import", "acme/*", environment=environment) as daemon:
        for name in ("r5", "r16", "r64"):
            import_path(daemon, name, plain[name])
        size = stored_bytes(disk.files / "state")
        wait_until(lambda: gauge(daemon, "lorad_store_bytes") == size, "the measurement")
        disk.fill(leaving=size)
        reply = daemon.post("/v1/completions", {"model": "acme/more", "prompt": "a"})
        assert reply.status == 507 and "requests import no more" in reply.text
        assert "requests import no more" in Loractl(daemon)("why")
        Loractl(daemon)("add", "acme/more", "acme/more")
        assert "requests import no more" not in Loractl(daemon)("why")
        assert serves(daemon, "acme/more", peft["r1"])


def test_on_a_full_disk_lorad_starts_serves_and_removes(disk, tiny, plain, peft):
    with disk.daemon(tiny.model(), adapters={"r16": plain["r16"]}) as daemon:
        ctl = Loractl(daemon)
        for name in ("r1", "r5", "r64"):
            import_path(daemon, name, plain[name])
        disk.fill()
        ctl("rm", "r1")  # on the reserve
        daemon.stop()
        disk.fill()
        daemon.start()  # on the room of packed copies
        assert list(ctl.rows()) == ["r16", "r5", "r64"]
        assert all(serves(daemon, name, peft[name]) for name in ("r5", "r16", "r64"))
        daemon.stop()
        disk.fill()
        command = daemon.command
        daemon.command = [*command[:-1], f"r16={plain['r64']}"]
        daemon.launch()  # New content can't be stored, and the old must not answer for it.
        assert daemon.wait() == 1 and "error: --lora-modules r16" in daemon.log
        daemon.command = command
        daemon.start()
        ctl("rm", "r64")
        assert ctl.json("fsck")["clean"]

        reserve = disk.files / "state/catalog.db.reserve"
        assert not reserve.exists()
        disk.clear()
        wait_until(reserve.exists, "the reserve to be set aside again")
