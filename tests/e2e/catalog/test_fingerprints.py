"""A base keeps the fingerprint that catalogs hold, and what is derived from it follows every byte.

tests/states/fingerprints.json has the values that the first release to serve each model gave it.
Add to that file, and never change a value in it.
"""

import json
import shutil

import pytest

from tests.oracle.architectures import ARCHITECTURES, replay
from tests.oracle.cases import read_expected
from tests.oracle.families import CHECKPOINTS
from tests.oracle.features import SAVED, TIED, feature_inputs
from tests.oracle.quantized import SCHEMES, quantized_model
from tests.states.record import STATES
from tests.support.formats import PREFIX, accepted, edited, read_tensors
from tests.support.loractl import Loractl, serves

RECORDED = json.loads((STATES / "fingerprints.json").read_text())
TABLE = "model.embed_tokens.weight"


def test_every_family_has_the_fingerprint_that_catalogs_hold(tiny):
    found = {name: accepted(tiny.model(name))["fingerprint"] for name in CHECKPOINTS}
    assert found == RECORDED["checkpoints"]
    for name, fingerprint in RECORDED["dummy"].items():
        assert accepted(tiny.model(name), dummy=True)["fingerprint"] == fingerprint


def test_every_architecture_has_the_fingerprint_that_catalogs_hold(tmp_path):
    own = [name for name, architecture in ARCHITECTURES.items() if not architecture.published]
    found = {name: accepted(replay(tmp_path, name).model)["fingerprint"] for name in own}
    assert found == RECORDED["architectures"]


def test_every_packing_has_the_fingerprint_that_catalogs_hold(tiny):
    stored = [name for name, scheme in SCHEMES.items() if not scheme.flag]
    found = {name: accepted(quantized_model(tiny, name))["fingerprint"] for name in stored}
    assert found == RECORDED["quantized"]


def with_rows_changed(model, folder, tensor, rows):
    """A copy that the fingerprint's samples can't tell from the model."""
    shutil.copytree(model, folder)
    for path in folder.glob("*.safetensors"):
        if (matrix := read_tensors(path).get(tensor)) is not None:
            data = path.read_bytes()
            for row in matrix[rows]:
                as_bf16 = (row.view("<u4") >> 16).astype("<u2")
                data = data.replace(as_bf16.tobytes(), (as_bf16 + 0x80).tobytes())  # doubled
            path.write_bytes(data)
    assert accepted(folder)["fingerprint"] == accepted(model)["fingerprint"]
    return folder


def restart_on(daemon, model):
    daemon.stop()
    daemon.command[daemon.command.index("--model") + 1] = str(model)
    daemon.start()


@pytest.fixture
def changed(tiny, peft, tmp_path):
    """The base with other embeddings for four tokens of the prompt that `serves` asks."""
    prompt = peft["r1"]["cases"][1]["prompt"]
    rows = [token for token in dict.fromkeys(prompt) if 8 < token < 150][:4]
    return with_rows_changed(tiny.model(), tmp_path / "changed", TABLE, rows)


@pytest.fixture
def saving(tiny, plain, tmp_path):
    """r1 with a copy of the base's embedding. PEFT answers as for r1, whatever the base's is."""
    shards = map(read_tensors, tiny.model().glob("*.safetensors"))
    copy = {PREFIX + TABLE: next(shard[TABLE] for shard in shards if TABLE in shard)}
    return edited(plain["r1"], tmp_path / "saving", {"modules_to_save": ["embed_tokens"]}, copy)


def test_saved_rows_that_equalled_the_base_count_once_it_changes(
    serve, tiny, peft, changed, saving
):
    daemon = serve(tiny.model(), adapters={"saving": saving})
    assert serves(daemon, "saving", peft["r1"])
    restart_on(daemon, changed)
    assert serves(daemon, "saving", peft["r1"])


def test_doras_gains_follow_every_byte_of_the_base(serve, tiny, tmp_path):
    expected = read_expected(f"features-{TIED}", feature_inputs(tiny, TIED))["dora"]
    weight, rows = "model.layers.0.mlp.up_proj.weight", list(range(10, 50))
    other = with_rows_changed(tiny.model(TIED), tmp_path / "other", weight, rows)
    daemon = serve(other, adapters={"dora": SAVED / "dora"})
    assert not serves(daemon, "dora", expected)
    restart_on(daemon, tiny.model(TIED))
    assert serves(daemon, "dora", expected)


def test_nothing_is_derived_from_weights_that_were_overwritten_under_the_daemon(
    serve, tiny, changed, saving, tmp_path
):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    daemon = serve(model)

    def overwrite_with(source):
        for path in model.glob("*.safetensors"):
            with path.open("r+b") as file:
                file.write((source / path.name).read_bytes())

    overwrite_with(changed)
    assert "overwritten since lorad started" in Loractl(daemon).refused("add", "saving", saving)
    overwrite_with(tiny.model())
    Loractl(daemon)("add", "saving", saving)


@pytest.mark.parametrize("order", [["saving", "plain"], ["plain", "saving"]], ids="-".join)
def test_adapters_that_agree_only_on_this_base_keep_their_own_files(
    serve, tiny, plain, peft, changed, saving, order, tmp_path
):
    ctl = Loractl(serve(tiny.model()))
    folders = {"saving": saving, "plain": plain["r1"]}
    for name in order:
        ctl("add", name, folders[name])
    manifest = tmp_path / "catalog.json"
    manifest.write_text(ctl("export"))
    second = Loractl(serve(tiny.model()))
    second("apply", manifest)
    assert second("export") == ctl("export")

    restart_on(ctl.daemon, changed)
    assert serves(ctl.daemon, "saving", peft["r1"])
    assert not serves(ctl.daemon, "plain", peft["r1"])  # It has the base's new rows.
    for name in order:
        assert "nothing changed" in ctl("add", name, folders[name])

    manifest.write_text(ctl("export"))  # with digests that this base would not give
    third = Loractl(serve(changed))
    third("apply", manifest)
    assert third("export") == ctl("export")
    assert serves(third.daemon, "saving", peft["r1"])
    assert not serves(third.daemon, "plain", peft["r1"])

    (saving / "chat_template.jinja").write_text("{{ messages[0].content }}")
    third("rm", "saving")
    assert "not the expected" in third.refused("apply", manifest)
