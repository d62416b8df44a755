"""What a daemon imports, from folders and a mock hub, and still serves after a restart."""

import shutil
import sqlite3
from contextlib import closing

from tests.oracle.features import SAVED, TIED
from tests.support.daemon import BASE, Daemon


def answer(daemon, model):
    body = {"model": model, "prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "logprobs": 1}
    reply = daemon.post("/v1/completions", body | {"ignore_eos": True})
    return reply.ok()["choices"][0]["logprobs"]["token_logprobs"], reply.headers["X-Lorad-Digest"]


def restart_without_sources(daemon):
    daemon.kill()
    del daemon.command[daemon.command.index("--lora-modules") :]
    shutil.rmtree(daemon.state / "packed")
    daemon.start()


def test_imports_outlive_their_folder_and_the_hub(serve, tiny, hub, tmp_path):
    folder = shutil.copytree(tiny.adapter("a"), tmp_path / "a")
    files = {f"sql/{path.name}": path.read_bytes() for path in folder.iterdir()}
    commit = hub.publish("acme/skills", files | {"sql/optimizer.pt": b"x", "README.md": b"x"})
    daemon = serve(
        tiny.model(),
        adapters={"local": folder, "remote": "acme/skills/sql"},
        environment=hub.environment(tmp_path / "hub", no_proxy="*"),
    )
    expected = answer(daemon, "local")
    assert expected[0] != answer(daemon, BASE)[0]
    assert answer(daemon, "remote") == expected
    assert len(hub.downloads()) == 2

    hub.stop()
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "hub")
    restart_without_sources(daemon)
    assert answer(daemon, "local") == answer(daemon, "remote@1") == expected
    with closing(sqlite3.connect(f"file:{daemon.state}/catalog.db?mode=ro", uri=True)) as catalog:
        recorded = catalog.execute("SELECT source, hub_commit FROM versions WHERE name = 'remote'")
        assert recorded.fetchall() == [("acme/skills/sql", commit)]


def test_an_unmixable_adapter_is_repacked_from_its_blobs_and_says_why(serve, tiny):
    adapters = {"dora": SAVED / "dora", "plain": tiny.adapter("a", TIED)}
    daemon = serve(tiny.model(TIED), adapters=adapters)
    expected = answer(daemon, "dora")
    restart_without_sources(daemon)
    assert answer(daemon, "dora") == expected
    reply = daemon.post("/v1/completions", {"model": "dora:0.5+plain:0.5", "prompt": "a"})
    assert reply.status == 400 and "dora@1 uses DoRA" in reply.text


def test_a_second_daemon_is_refused_the_state_folder(serve, tiny):
    first = serve(tiny.model())
    assert "in use by another lorad" in Daemon(tiny.model(), "--state", first.state).refusal()
