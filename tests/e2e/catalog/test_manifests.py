"""A daemon's export applies whole, and another model's destroys nothing."""

import json
import shutil

import pytest

from tests.states.record import STATES
from tests.support.loractl import Loractl, admin, import_path, run_loractl, show


@pytest.fixture
def manifest(tmp_path):
    return tmp_path / "catalog.json"


def numbers(ctl, name):
    return [version["version"] for version in show(ctl.daemon, name)["versions"]]


def assert_export_applies(source, target, manifest):
    manifest.write_text(source("export"))
    target("apply", manifest)
    assert target("export") == source("export")
    assert "matches already" in target("apply", manifest)


def test_an_export_applies_under_keep_versions_whatever_has_which_role(serve, tiny, manifest):
    first, second = (Loractl(serve(tiny.model(), "--keep-versions", 2)) for _ in range(2))
    for seed in "abc":
        import_path(first.daemon, "staged", tiny.adapter(seed), promote=seed == "a")
    for seed in "abc":
        import_path(first.daemon, "roles", tiny.adapter(seed), promote=seed != "b", keep=[1, 2])
    admin(first.daemon, "promote", name="roles@2", share=0.25)
    for seed in "de":
        import_path(first.daemon, "roles", tiny.adapter(seed), promote=False)
    assert numbers(first, "staged") == [1, 2, 3] and numbers(first, "roles") == [1, 2, 3, 4, 5]
    assert_export_applies(first, second, manifest)


def test_an_export_applies_with_merges_of_old_disabled_and_merged_terms(serve, tiny, manifest):
    first, second = (Loractl(serve(tiny.model(), "--keep-versions", 1)) for _ in range(2))
    first("add", "sql", tiny.adapter("a"))
    first("merge", "z-inner", "sql:0.5")
    first("merge", "a-outer", "z-inner:0.5", "sql:0.25")
    for seed in "bcd":
        first("add", "sql", tiny.adapter(seed))
    first("disable", "sql")
    assert numbers(first, "sql") == [1, 3, 4]
    assert_export_applies(first, second, manifest)
    assert not first.run("rm", "sql@3").stderr
    assert "a stored merge was made from it" in first.run("rm", "sql@1").stderr


def test_applying_again_does_not_bring_pruned_versions_back(serve, tiny, manifest):
    first = Loractl(serve(tiny.model()))
    for seed in "abcd":
        import_path(first.daemon, "sql", tiny.adapter(seed))
    manifest.write_text(first("export"))
    second = Loractl(serve(tiny.model(), "--keep-versions", 2))
    second("apply", manifest)
    assert numbers(second, "sql") == [3, 4]
    assert "matches already" in second("apply", manifest)


def test_prune_refuses_another_models_manifest_unless_forced(serve, tiny, manifest):
    ctl = Loractl(serve(tiny.model(), adapters=tiny.adapters("a")))
    own = json.loads(ctl("export"))
    other = Loractl(serve(tiny.model("qwen3")))  # It has the same name.
    manifest.write_text(other("export"))
    assert "fingerprint" in ctl.refused("apply", manifest, "--prune")
    several = run_loractl("apply", manifest, other.daemon.socket, ctl.daemon.socket, "--prune")
    assert several.returncode == 1 and "--force" in several.stderr
    assert "warning" in ctl.run("apply", manifest).stderr

    manifest.write_text(json.dumps({"model": "another", "adapters": []}))
    assert "'another'" in ctl.refused("apply", manifest, "--prune")
    assert list(ctl.rows()) == ["a"]
    ctl("apply", manifest, "--prune", "--force")
    assert not ctl.rows()

    manifest.write_text(json.dumps(own | {"model": "renamed"}))
    result = ctl.run("apply", manifest, "--prune")
    assert (result.returncode, result.stderr, list(ctl.rows())) == (0, "", ["a"])

    manifest.write_text(json.dumps(own)[:-1] + ', "adapters": []}')
    assert "duplicate" in ctl.refused("apply", manifest, "--prune")
    assert list(ctl.rows()) == ["a"]


def test_a_restricted_version_stays_so_on_another_daemon(
    serve, tiny, plain, hub, manifest, tmp_path
):
    hub.publish("org/private", plain["r1"])
    hub.tokens |= {"hf_reader"}
    hub.repositories["org/private"].private = True
    hub.repositories["org/private"].readers = {"hf_reader"}

    def start(name, **variables):
        environment = hub.environment(tmp_path / name, no_proxy="*", **variables)
        return Loractl(serve(tiny.model(), "--auto-import", "org/*", environment=environment))

    def status(ctl, **fields):
        body = {"model": "org/private", "prompt": [5], "max_tokens": 1}
        return ctl.daemon.post("/v1/completions", body | fields).status

    first, second = start("first"), start("second", HF_TOKEN="hf_reader")
    assert status(first, api_token="hf_reader") == 200
    manifest.write_text(first("export"))
    second("apply", manifest)
    assert (status(second), status(second, api_token="hf_reader")) == (404, 200)
    assert not list((tmp_path / "second").rglob("*.safetensors"))  # nor in the shared cache
    assert "restricted" in second.refused("merge", "open", "org/private:1")

    second("rm", "org/private")
    exported = manifest.read_text()
    manifest.write_text(exported.replace('"restricted": true', '"restricted": false'))
    second("apply", manifest)
    assert status(second) == 200
    manifest.write_text(exported)
    assert "restrict org/private@1" in second("apply", manifest)
    assert status(second) == 404


def test_a_manifest_of_format_1_gives_the_versions_that_it_was_exported_from(
    serve, tiny, plain, tmp_path
):
    """tests/states/manifest-1.json is a release's export, with its sources made relative."""
    manifest = shutil.copy(STATES / "manifest-1.json", tmp_path)
    for name in ("r1", "r8-rslora"):
        shutil.copytree(plain[name], tmp_path / name)
    (tmp_path / "r1/generation_config.json").write_text('{"top_k": 1}')
    ctl = Loractl(serve(tiny.model()))
    ctl("apply", manifest, "--prune")
    (wanted,) = json.loads((STATES / "manifest-1.json").read_text())["adapters"]
    shown = show(ctl.daemon, "sql")
    assert (shown["version"], shown["previous"]) == (wanted["version"], wanted["previous"])
    assert [(row["digest"], row["defaults"]) for row in shown["versions"]] == [
        (row["digest"], {}) for row in wanted["versions"]
    ]
