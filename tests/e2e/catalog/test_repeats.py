"""What people repeat, a restart or an `add`, moves a name only when they ask for a change."""

import shutil

import pytest

from tests.states.record import FIRST, SECOND, STATES
from tests.support.daemon import Daemon
from tests.support.loractl import Loractl, admin, import_path, serves, show


@pytest.fixture
def names(plain):
    """Four adapters with PEFT's answers."""
    return [FIRST, SECOND, *(name for name in plain if name not in (FIRST, SECOND))][:4]


def restart_with(daemon, **adapters):
    daemon.stop()
    del daemon.command[daemon.command.index("--lora-modules") + 1 :]
    daemon.command += [f"{name}={source}" for name, source in adapters.items()]
    daemon.start()


def numbers(daemon, name):
    shown = show(daemon, name)
    return shown["version"], [version["version"] for version in shown["versions"]]


@pytest.mark.parametrize("how", ["pruned", "removed"])
def test_a_restart_does_not_bring_back_the_options_old_version(
    serve, tiny, plain, peft, names, how
):
    flags = ["--keep-versions", 2] if how == "pruned" else []
    daemon = serve(tiny.model(), *flags, adapters={"sql": plain[names[0]]})
    for name in names[1:]:
        import_path(daemon, "sql", plain[name])
    if how == "removed":
        assert "return" not in Loractl(daemon)("rm", "sql@1")
    before = numbers(daemon, "sql")
    assert before[0] == 4 and 1 not in before[1]
    restart_with(daemon, sql=plain[names[0]])
    assert numbers(daemon, "sql") == before
    assert serves(daemon, "sql", peft[names[3]])


def test_a_changed_option_moves_the_name_and_an_unchanged_one_does_not(
    serve, tiny, plain, peft, names
):
    a, b, c, d = names
    daemon = serve(tiny.model(), "--keep-versions", 2, adapters={"cust": plain[a]})
    restart_with(daemon, cust=plain[b])
    assert serves(daemon, "cust", peft[b])
    restart_with(daemon, cust=plain[a])
    assert numbers(daemon, "cust") == (1, [1, 2]) and serves(daemon, "cust", peft[a])

    admin(daemon, "rollback", name="cust")
    restart_with(daemon, cust=plain[a])
    assert serves(daemon, "cust", peft[b])

    restart_with(daemon, cust=plain[c])
    restart_with(daemon, cust=plain[d])
    assert numbers(daemon, "cust") == (4, [3, 4])
    restart_with(daemon, cust=plain[a])
    assert numbers(daemon, "cust")[0] == 5 and serves(daemon, "cust", peft[a])


def test_a_name_removed_whole_returns_while_the_option_lists_it(serve, tiny, plain, peft):
    daemon = serve(tiny.model(), adapters={"sql": plain[FIRST], "old": plain[SECOND]})
    ctl = Loractl(daemon)
    ctl("add", "sq", plain[FIRST])
    assert "--lora-modules" not in ctl("rm", "sq")
    for name in ("sql", "old"):
        assert "will return at the next start" in ctl("rm", name)
    restart_with(daemon, sql=plain[FIRST])
    assert list(ctl.rows()) == ["sql"] and serves(daemon, "sql", peft[FIRST])


def test_after_an_upgrade_content_that_the_name_ever_had_changes_nothing(
    serve, tiny, plain, peft, names, tmp_path
):
    """In that state, sql@1 is FIRST and sql@2, which is live, is SECOND."""
    state = shutil.copytree(STATES / "1", tmp_path / "state")
    with_defaults = shutil.copytree(plain[FIRST], tmp_path / "runs/sql")
    (with_defaults / "generation_config.json").write_text('{"top_k": 1}')
    daemon = serve(tiny.model(), "--state", state, adapters={"sql": with_defaults})
    Loractl(daemon)("add", "--recursive", tmp_path / "runs")
    assert numbers(daemon, "sql") == (2, [1, 2])
    assert [version["defaults"] for version in show(daemon, "sql")["versions"]] == [{}, {}]
    restart_with(daemon, sql=with_defaults)
    assert numbers(daemon, "sql") == (2, [1, 2])

    other = shutil.copytree(STATES / "1", tmp_path / "other")
    with Daemon(tiny.model(), "--state", other) as unrecorded:
        admin(unrecorded, "remove", name="sql@1")
    daemon = serve(tiny.model(), "--state", other, adapters={"sql": plain[FIRST]})
    assert numbers(daemon, "sql") == (2, [2])
    restart_with(daemon, sql=plain[names[2]])
    assert serves(daemon, "sql", peft[names[2]])


def test_adding_a_version_that_is_not_live_fails_unless_it_repairs(serve, tiny, plain, peft):
    ctl = Loractl(serve(tiny.model()))
    ctl("add", "cust", plain[FIRST])
    ctl("add", "cust", plain[SECOND])
    assert "`loractl promote cust@1`" in ctl.refused("add", "cust", plain[FIRST])
    assert "nothing changed" in ctl("add", "cust", plain[FIRST], "--no-promote")
    assert "nothing changed" in ctl("add", "cust", plain[SECOND])

    files = show(ctl.daemon, "cust")["versions"][0]["files"]
    blob = next(file["digest"] for file in files if file["name"].startswith("adapter_model"))
    (ctl.daemon.state / "blobs" / blob).write_bytes(b"damaged")
    assert "Repaired" in ctl("add", "cust", plain[FIRST])
    assert admin(ctl.daemon, "fsck")["clean"] and serves(ctl.daemon, "cust", peft[SECOND])

    ctl("merge", "mix", "cust@1:0.5")
    ctl("merge", "mix", "cust@2:0.5")
    assert "`loractl promote mix@1`" in ctl.refused("merge", "mix", "cust@1:0.5")


def test_no_repeated_add_brings_pruned_content_back(serve, tiny, plain, peft, names, tmp_path):
    ctl = Loractl(serve(tiny.model(), "--keep-versions", 1))
    for step, name in enumerate(names[:2]):
        shutil.copytree(plain[name], tmp_path / f"runs/sql/checkpoint-{step}")
    ctl("add", "--recursive", tmp_path / "runs")
    for name in names[2:]:
        ctl("add", "sql", plain[name])
    assert numbers(ctl.daemon, "sql") == (4, [3, 4])

    assert "sql@2 had this content, and was removed" in ctl("add", "--recursive", tmp_path / "runs")
    assert "nothing changed" in ctl("add", "sql", plain[names[0]], "--no-promote")
    assert "--force" in ctl.refused("add", "sql", plain[names[0]])
    assert import_path(ctl.daemon, "sql", plain[names[0]])["removed"]
    assert numbers(ctl.daemon, "sql") == (4, [3, 4])

    assert "Added sql@5" in ctl("add", "sql", plain[names[0]], "--force")
    body = {"lora_name": "sql", "lora_path": str(plain[names[1]]), "load_inplace": True}
    assert ctl.daemon.post("/v1/load_lora_adapter", body).status == 200
    assert serves(ctl.daemon, "sql", peft[names[1]])

    ctl("rm", "sql")  # The name starts afresh.
    for name in names[:2]:
        assert "Added" in ctl("add", "sql", plain[name])


@pytest.mark.parametrize("served", [["sql"], ["base", "sql"], ["sql@1"]])
def test_the_base_cannot_take_an_adapters_name(serve, tiny, plain, served):
    daemon = serve(tiny.model(), adapters={"sql": plain[FIRST]})
    daemon.stop()
    log = Daemon(tiny.model(), "--state", daemon.state, "--served-model-name", *served).refusal()
    assert "in place of the catalog's adapter 'sql'" in log and "--served-model-name" in log


def test_a_repository_has_one_name_however_a_request_spells_it(serve, tiny, plain, hub, tmp_path):
    hub.publish("acme/pub", plain[FIRST])
    for alias in ("acme/Pub", "acme/renamed"):  # The hub ignores case, and follows a rename.
        hub.repositories[alias] = hub.repositories["acme/pub"]
    environment = hub.environment(tmp_path, no_proxy="*")
    daemon = serve(tiny.model(), "--auto-import", "acme/*", environment=environment)

    def ask(model):
        return daemon.post("/v1/completions", {"model": model, "prompt": [5], "max_tokens": 1})

    for spelling in ("acme/pub/", "acme/pub", "acme/Pub", "acme/Pub/"):
        assert ask(spelling).headers["X-Lorad-Adapter"] == "acme/pub@1"
    admin(daemon, "disable", name="acme/pub")
    for spelling in ("acme/pub/", "acme/Pub", "acme/renamed"):
        assert ask(spelling).status == 409 and "disabled" in ask(spelling).text
    assert list(Loractl(daemon).rows()) == ["acme/pub"]
