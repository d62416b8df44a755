"""Adapters with something that lorad does not know, on each way into the catalog."""

import shutil

import pytest

from tests.oracle.tensors import write_json
from tests.support.daemon import Daemon
from tests.support.formats import CONFIG, WEIGHTS, assert_refused, edited
from tests.support.loractl import Loractl, serves

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
MLX_CONFIG = {"fine_tune_type": "lora", "lora_parameters": {"rank": 8, "scale": 20.0}}


def load(daemon, name, source):
    return daemon.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(source)})


def test_the_daemons_ignored_keys_hold_for_every_import_and_outlast_the_flag(
    serve, tiny, hub, plain, peft, tmp_path
):
    odd = edited(plain["r5"], tmp_path / "odd", {"novelty": 1})
    assert "--ignore-key novelty" in Daemon(tiny.model(), adapters={"a": odd}).refusal()
    hub.publish("auto/odd", odd)
    daemon = serve(
        tiny.model(),
        *("--ignore-key", "novelty", "--auto-import", "auto/*"),
        adapters={"at-start": odd},
        environment=hub.environment(tmp_path / "hf"),
    )
    assert load(daemon, "by-route", odd).status == 200
    Loractl(daemon)("add", "by-hand", odd)
    assert serves(daemon, "auto/odd", peft["r5"])
    daemon.stop()

    shutil.rmtree(daemon.state / "packed")
    without = serve(tiny.model(), "--state", daemon.state)
    for name in "at-start", "by-route", "by-hand", "auto/odd":
        assert serves(without, name, peft["r5"])
    assert "novelty" in Loractl(without).refused("add", "new", odd)


def test_other_formats_are_named_for_what_they_are(serve, tiny, hub, tmp_path):
    ctl = Loractl(serve(tiny.model(), environment=hub.environment(tmp_path / "hf")))
    for word, name in {"MLX": "adapters.safetensors", "GGUF": "sql-F16-LoRA.gguf"}.items():
        folder = tmp_path / word.lower()
        folder.mkdir()
        (folder / name).write_bytes(b"weights")
        if word == "MLX":
            write_json(folder / CONFIG, MLX_CONFIG)
        hub.publish(f"acme/{folder.name}", folder)
        for source in folder, folder / name, f"acme/{folder.name}":
            assert word in ctl.refused("add", "a", source)
            assert word in load(ctl.daemon, "a", source).text


def test_other_formats_are_recognised_under_pefts_names(tiny, plain, tmp_path):
    folder = shutil.copytree(plain["r5"], tmp_path / "renamed")
    (folder / WEIGHTS).write_bytes(b"GGUF\3\0\0\0" + bytes(64))
    assert_refused([WEIGHTS, "is GGUF"], tiny.model(), folder)
    write_json(folder / CONFIG, MLX_CONFIG)
    assert_refused(["MLX"], tiny.model(), folder)


@pytest.fixture(scope="module")
def ctl(tiny):
    with Daemon(tiny.model()) as daemon:
        yield Loractl(daemon)


@pytest.mark.parametrize(
    "name",
    [CONFIG, "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja"],
)
def test_a_pointer_in_place_of_any_file_is_named(ctl, plain, tmp_path, name):
    folder = shutil.copytree(plain["r5"], tmp_path / "clone")
    (folder / name).write_text(POINTER)
    assert f"{name} is a Git LFS pointer" in ctl.refused("add", "a", folder)
