"""Adding adapters to a running daemon: folders, the hub, merges and imports on demand."""

import hashlib
import json
import shutil
import signal
import time
from contextlib import suppress

import pytest

from tests.oracle.cases import DEMO_ADAPTERS, DEMO_MODEL, plain_adapters, read_expected
from tests.oracle.features import (
    FEATURES,
    MIXES,
    PLAIN,
    SAVED,
    UNTIED,
    feature_adapters,
    feature_inputs,
)
from tests.oracle.tiny import Lora
from tests.support.answers import Comparison
from tests.support.daemon import concurrently, wait_until
from tests.support.loractl import Loractl, ask, memory_bytes, serves, unsanitized
from tests.support.mocks.hub import Fault

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def ctl(serve, tiny, hub, tmp_path):
    environment = hub.environment(tmp_path / "hf")
    return Loractl(serve(tiny.model(), "--auto-import", "auto/*", environment=environment))


def stored(daemon):
    return [
        path for area in ("blobs", "packed", "staging") for path in (daemon.state / area).iterdir()
    ]


def test_a_local_import_is_a_copy_of_only_what_inference_needs(ctl, plain, peft, tmp_path):
    folder = shutil.copytree(plain["r5"], tmp_path / "é x")
    (folder / "optimizer.pt").write_bytes(b"state")
    checked = ctl.json("check", folder)
    assert not ctl.rows() and not stored(ctl.daemon)

    added = ctl.json("add", "sql", folder / WEIGHTS)
    assert (added["version"], added["digest"], added["rank"]) == (1, checked["digest"], 5)
    assert "nothing changed" in ctl("add", "sql", f"{folder}/")
    (version,) = ctl.json("show", "sql")["versions"]
    assert {file["name"] for file in version["files"]} == {"adapter_config.json", WEIGHTS}
    assert version["source"] == str(folder)
    shutil.rmtree(folder)
    assert serves(ctl.daemon, "sql", peft["r5"])
    assert ctl.json("status")["devices"][0]["memory"]["adapters"] == checked["bytes"]


def test_weights_that_are_hashed_beside_their_packing_get_their_own_digest(ctl, tiny):
    folder = tiny.adapter("wide", lora=Lora(rank=512))
    weights = (folder / WEIGHTS).read_bytes()
    assert len(weights) > 1 << 20  # A smaller import keeps to one thread.
    assert ctl.json("add", "wide", folder)["digest"] == ctl.json("check", folder)["digest"]
    blob = ctl.daemon.state / "blobs" / hashlib.sha256(weights).hexdigest()
    assert blob.read_bytes() == weights
    assert ctl.daemon.complete("Hello", model="wide", max_tokens=1)["model"] == "wide"


@unsanitized
def test_an_upload_is_never_whole_in_either_memory(ctl, plain, tmp_path):
    size = 96 << 20
    folder = shutil.copytree(plain["r5"], tmp_path / "large")
    with open(folder / WEIGHTS, "wb") as file:
        file.truncate(size)
    before = memory_bytes(ctl.daemon.process.pid, "VmHWM")
    with ctl.start("add", "large", folder) as adding:
        peaks = []
        while adding.poll() is None:
            with suppress(TypeError, OSError):  # It has just ended.
                peaks.append(memory_bytes(adding.pid, "VmHWM"))
            time.sleep(0.005)
        assert WEIGHTS in adding.stderr.read()
    assert ctl.json("imports")[0]["total_bytes"] > size
    assert (
        max(peaks) < size / 2 and memory_bytes(ctl.daemon.process.pid, "VmHWM") - before < size / 2
    )


def test_a_refusal_has_its_cause_and_a_missing_path_never_reaches_the_hub(
    ctl, hub, plain, tmp_path
):
    folder = shutil.copytree(plain["r5"], tmp_path / "odd")
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"novelty": 1}))
    assert "novelty" in ctl.refused("add", "a", folder)
    assert "no such file or folder" in ctl.refused("add", "a", tmp_path / "absent")
    assert "has no adapter_config.json" in ctl.refused("add", "a", tmp_path)
    assert "base model's name" in ctl.refused("add", "base", plain["r5"])
    with ctl.start("add", "a", "odd/absent", cwd=tmp_path) as mistyped:
        assert "no such file or folder" in mistyped.communicate()[1]
    assert not hub.requests and not ctl.rows() and not stored(ctl.daemon)
    assert (
        "ignored as asked: novelty" in ctl.run("add", "a", folder, "--ignore-key", "novelty").stderr
    )


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json"])
def test_a_broken_link_is_not_taken_for_a_file_that_the_adapter_lacks(ctl, plain, tmp_path, name):
    folder = shutil.copytree(plain["r5"], tmp_path / "snapshot")
    (folder / name).symlink_to("../blobs/gone")
    words = f"{name} is a link to a file that is missing"
    assert words in ctl.refused("add", "a", folder)
    body = {"lora_name": "a", "lora_path": str(folder)}
    assert words in ctl.daemon.post("/v1/load_lora_adapter", body).text
    assert not ctl.rows()


def test_nor_is_a_broken_link_in_place_of_the_folder_of_templates(ctl, plain, tmp_path):
    folder = shutil.copytree(plain["r5"], tmp_path / "snapshot")
    (folder / "additional_chat_templates").symlink_to("../gone")
    assert "additional_chat_templates: No such file" in ctl.refused("add", "a", folder)
    body = {"lora_name": "a", "lora_path": str(folder)}
    assert "folder that is such a link" in ctl.daemon.post("/v1/load_lora_adapter", body).text
    assert not ctl.rows()


def test_recursive_orders_checkpoints_and_goes_on_past_failures(ctl, plain, peft, tmp_path):
    runs = tmp_path / "runs"
    layout = {
        "sql/checkpoint-90": "r1",
        "sql/checkpoint-100": "r5",
        "sql/checkpoint-1000": "r16",
        "sql": "r16",
        "team/legal/checkpoint-1": "r64",
        "team/legal/checkpoint-2": "r1",
        "broken": "r1",
    }
    for path, adapter in layout.items():
        shutil.copytree(plain[adapter], runs / path, dirs_exist_ok=True)
    for path in ("broken", "team/legal/checkpoint-2"):
        (runs / path / WEIGHTS).write_bytes(b"cut")
    (runs / "team/loop").symlink_to(runs)

    result = ctl.run("--json", "add", "--recursive", runs)
    assert result.returncode == 1 and "2 of 7" in result.stderr
    assert [row["name"] for row in json.loads(result.stdout)["failed"]] == ["broken", "team/legal"]
    assert [version["rank"] for version in ctl.json("show", "sql")["versions"]] == [1, 5, 16]
    assert serves(ctl.daemon, "sql", peft["r16"]) and serves(ctl.daemon, "team/legal", peft["r64"])

    ctl("promote", "sql@2")
    assert "could not add broken" in ctl.refused("add", "-r", runs)
    assert ctl.rows()["sql"]["version"] == 2
    ctl("add", "-r", "again", runs / "sql", "--no-promote")
    assert ctl.rows()["again"]["state"] == "not-live"


def test_a_hub_import_keeps_its_commit_and_downloads_once(ctl, hub, plain, peft):
    commit = hub.publish("acme/sql", plain["r5"], "v1")
    hub.publish("acme/sql", plain["r1"])
    concurrently(lambda name: ctl("add", name, "acme/sql@v1"), "abc")
    assert hub.downloads() == ["adapter_config.json", WEIGHTS]
    assert ctl.json("show", "a")["versions"][0]["commit"] == commit
    hub.stop()
    assert serves(ctl.daemon, "c", peft["r5"])


def test_each_hub_failure_has_its_own_message_and_leaves_nothing(serve, tiny, hub, plain, tmp_path):
    for name in ("open", "gated", "private"):
        hub.publish(f"acme/{name}", plain["r5"])
    hub.restrict("acme/gated", "other", gated=True)
    hub.restrict("acme/private", "hf_secret")
    environment = hub.environment(tmp_path, HF_TOKEN="hf_secret")
    ctl = Loractl(serve(tiny.model(), environment=environment))
    assert "gated" in ctl.refused("add", "a", "acme/gated").replace("acme/gated", "")
    assert "revision" in ctl.refused("add", "a", "acme/open@v9")
    assert "repository" in ctl.refused("add", "a", "acme/absent")
    assert not ctl.rows() and not stored(ctl.daemon)

    ctl("add", "a", "acme/private")
    told = ctl("export") + ctl("--json", "imports") + ctl("--json", "events") + ctl.daemon.log
    assert "hf_secret" not in told
    assert not any(b"hf_secret" in file.read_bytes() for file in ctl.daemon.state.glob("catalog*"))


def test_an_import_outlives_its_client_and_can_be_cancelled(ctl, hub, plain):
    def start(name, adapter):
        hub.publish(f"acme/{name}", plain[adapter])
        hub.inject(f"{name}/resolve/.*safetensors", Fault(hold_after=1000), times=2)
        process = ctl.start("add", name, f"acme/{name}")
        wait_until(lambda: job(name).get("done_bytes", 0) >= 1000, "the download")
        return process

    def job(name):
        return next((job for job in ctl.json("imports") if job["name"] == name), {})

    with start("kept", "r5") as leaving, start("dropped", "r1") as waiting:
        assert (job("kept")["state"], job("kept")["stage"]) == ("running", "download")
        leaving.send_signal(signal.SIGINT)
        assert f"loractl cancel {job('kept')['id']}" in leaving.communicate()[1]
        ctl("cancel", job("dropped")["id"])
        assert "cancelled" in waiting.communicate()[1] and waiting.returncode == 1
    hub.release()
    wait_until(lambda: job("kept")["state"] == "done", "the import")
    assert list(ctl.rows()) == ["kept"] and job("dropped")["state"] == "cancelled"


def test_a_stalled_download_does_not_keep_the_daemon_from_stopping(ctl, hub, plain):
    hub.publish("acme/sql", plain["r5"])
    hub.inject("/resolve/", Fault(silent=True), times=9)
    ctl.daemon.post("/admin/imports", {"name": "sql", "hub": "acme/sql"}).ok()
    hub.wait_for("/resolve/")
    ctl.daemon.stop()
    assert not stored(ctl.daemon)


def test_auto_import_serves_matching_repositories_after_one_download(ctl, hub, plain, peft):
    hub.publish("auto/sql", plain["r5"])
    hub.publish("other/sql", plain["r5"])
    assert all(concurrently(lambda _: serves(ctl.daemon, "auto/sql", peft["r5"]), range(20)))
    assert len(ctl.json("imports")) == 1 and len(hub.downloads()) == 2

    case = peft["r5"]["cases"][0]
    for model in ("other/sql", "auto/absent", "auto/absent", "auto/sql@9", "auto/../../x"):
        assert ask(ctl.daemon, model, case).status == 404
    assert not hub.seen("other") and len(ctl.json("imports")) == 2
    assert list(ctl.rows()) == ["auto/sql"]


def test_old_versions_are_pruned_and_the_store_is_bounded(serve, tiny, plain):
    ctl = Loractl(serve(tiny.model(), "--keep-versions", 2, "--store-size", "1500K"))
    for seed in "abcde":
        ctl("add", "sql", tiny.adapter(seed))
    assert list(ctl.tiers("sql")) == [4, 5]
    assert "--store-size" in ctl.refused("add", "large", plain["r64"])
    assert list(ctl.rows()) == ["sql"]


def test_a_pruned_version_leaves_memory_and_the_disk(serve, tiny):
    ctl = Loractl(serve(tiny.model(), "--keep-versions", 1))

    def check_kept(*numbers):
        versions = ctl.json("show", "sql")["versions"]
        assert tuple(version["version"] for version in versions) == numbers
        packed, kept = ctl.daemon.state / "packed", {version["digest"] for version in versions}
        wait_until(lambda: {file.name for file in packed.iterdir()} == kept, "the others to go")
        status, size = ctl.json("status"), sum(version["bytes"] for version in versions)
        assert status["host_cache"]["used"] == status["devices"][0]["memory"]["adapters"] == size

    for seed in "abc":
        ctl("add", "sql", tiny.adapter(seed))
        ctl("preload", "sql")
    check_kept(2, 3)
    ctl("add", "sql", tiny.adapter("d"), "--no-promote")
    ctl("promote", "sql@4")
    check_kept(3, 4)


def test_a_merge_matches_pefts_weighted_sum_and_outlives_its_terms(serve, tiny):
    expected = read_expected(f"features-{UNTIED}", feature_inputs(tiny, UNTIED))
    adapters = {PLAIN: plain_adapters(tiny, UNTIED)[PLAIN]} | feature_adapters(UNTIED)
    ctl = Loractl(serve(tiny.model(UNTIED), adapters=adapters))
    for i, mix in enumerate(MIXES):
        ctl("merge", f"merged-{i}", *mix.split("+"))
    assert "nothing changed" in ctl("merge", "merged-0", *reversed(MIXES[0].split("+")))
    assert "can't be mixed" in ctl.refused("merge", "bad", "saved-embeddings:0.5", f"{PLAIN}:0.5")
    assert "NAME:WEIGHT" in ctl.refused("merge", "bad", PLAIN)
    assert "is not a number" in ctl.refused("merge", "bad", f"{PLAIN}:0,7")
    assert "with no '+'" in ctl.refused("merge", "bad", MIXES[0])
    assert "name comes first" in ctl.refused("merge", *MIXES[0].split("+"), status=2)

    ctl("rm", PLAIN)
    ctl("gc")
    merged = {f"merged-{i}": expected[mix] for i, mix in enumerate(MIXES)}
    Comparison(ctl.daemon, merged).one_by_one("merged")


def test_a_merge_keeps_lora_biases_and_trained_ones(serve, tiny):
    adapters = {name: SAVED / name for name in ("lora-bias", "bias-all", "bias-lora-only")}
    family = FEATURES["lora-bias"].family
    expected = read_expected(f"features-{family}", feature_inputs(tiny, family))
    ctl = Loractl(serve(tiny.model(family), adapters=adapters))
    for name in adapters:
        ctl("merge", "part", f"{name}:0.25")
        ctl("merge", "whole", "part:2", f"{name}:0.5")
        assert serves(ctl.daemon, "whole", expected[name]), name


@pytest.mark.hub
def test_the_demos_model_is_operated_and_restarts_at_its_commit_without_the_hub(serve, hub):
    expected = read_expected("demo", DEMO_ADAPTERS.values())
    ctl = Loractl(serve(DEMO_MODEL, "--pool-size", "256M", "--threads", 2))
    commit = ctl.json("status")["commit"]
    assert "it is a whole model" in ctl.refused("add", "whole", DEMO_MODEL)
    ctl("add", "--recursive", DEMO_ADAPTERS["sql"].parent)
    ctl("pin", "sql")

    ctl.daemon.stop()
    ctl.daemon.environment |= {"HF_ENDPOINT": hub.url}
    ctl.daemon.start()
    assert ctl.json("status")["commit"] == commit and len(commit) == 40 and not hub.requests
    assert ctl.rows()["sql"]["tier"] == "device"
    Comparison(ctl.daemon, {"sql": expected["sql"]}).one_by_one("after a restart")
