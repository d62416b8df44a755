"""`loractl apply` on several daemons: they converge, or it says how they differ."""

import json
from contextlib import ExitStack

import pytest

from tests.support.daemon import BASE, Daemon, concurrently
from tests.support.loractl import admin, ask, import_path, run_loractl, serves, show
from tests.support.mocks.hub import MockHub

KEY = "admin-secret"


class Fleet:
    def __init__(self, daemons, hub, folder):
        self.daemons, self.hub, self.file = daemons, hub, folder / "catalog.json"
        self.urls = [f"http://127.0.0.1:{daemon.port}" for daemon in daemons]

    def write(self, *adapters):
        self.file.write_text(json.dumps({"adapters": adapters}))

    def run(self, *flags, to=None, key=KEY):
        environment = {"LORAD_ADMIN_KEY": key, "no_proxy": "127.0.0.1"}
        daemons = self.urls if to is None else to
        return run_loractl("apply", self.file, *daemons, *flags, environment=environment)

    def apply(self, *flags, status=0, **options):
        result = self.run("--json", *flags, **options)
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout)

    def live(self, name):
        return [show(daemon, name)["version"] for daemon in self.daemons]


@pytest.fixture(scope="module")
def running(tiny, tmp_path_factory):
    """Shared by the tests, each with its own names, since numbers are never reused."""
    folder = tmp_path_factory.mktemp("fleet")
    flags = (tiny.model(), "--listen", "127.0.0.1:0", "--admin-key", KEY)
    with MockHub() as hub, ExitStack() as stack:
        daemons = [Daemon(*flags, environment=hub.environment(folder / name)) for name in "abc"]
        yield Fleet(concurrently(stack.enter_context, daemons), hub, folder)


@pytest.fixture
def fleet(running):
    yield running
    running.write()
    assert running.apply("--prune")["equal"]


def entry(name, sources, live, **state):
    versions = [{"version": number, "source": str(source)} for number, source in sources.items()]
    return {"name": name, "version": live, "versions": versions} | state


def differences(report):
    return {
        (each["adapter"], each["what"]): [group["daemons"] for group in each["values"]]
        for each in report["differences"]
    }


def errors(report):
    return [" ".join(step["error"] for step in daemon["failed"]) for daemon in report["daemons"]]


def test_a_late_daemon_and_one_that_missed_a_rollout_catch_up(fleet, plain, peft):
    a, b, c = fleet.urls
    fleet.write(entry("sql", {1: plain["r1"]}, 1))
    fleet.apply(to=[a, b])
    fleet.write(entry("sql", {1: plain["r1"], 2: plain["r64"]}, 2))
    fleet.apply(to=[a])
    sources = {2: plain["r64"], 3: plain["r5"], 7: plain["r1"]}
    canary = {"version": 7, "share": 0.25}
    fleet.write(entry("sql", sources, 3, previous=2, canary=canary, pinned=True))

    planned = fleet.apply("--dry-run", "--prune", status=1)
    assert differences(planned)["sql", "live version"] == [[a], [b]]
    assert differences(planned)["sql", "in the catalog"] == [[a, b], [c]]
    done = fleet.apply("--prune")
    assert done["equal"] and done["daemons"] == planned["daemons"]
    first, *others = (daemon.get("/admin/export").ok() for daemon in fleet.daemons)
    assert others == [first, first]
    (sql,) = first["adapters"]
    assert [sql[key] for key in ("version", "previous", "canary", "pinned")] == [3, 2, canary, True]
    assert [version["version"] for version in sql["versions"]] == [2, 3, 7]
    assert all(serves(daemon, "sql@3", peft["r5"]) for daemon in fleet.daemons)
    assert {ask(d, "sql@1", peft["r1"]["cases"][0]).status for d in fleet.daemons} == {404}
    lines = [f"{url}: matches already" for url in fleet.urls] + ["The catalogs are equal"]
    assert fleet.run("--dry-run").stdout.splitlines() == lines


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("removed", [False, True])
def test_a_number_taken_by_a_stray_import_holds_the_rollout_back(fleet, plain, peft, at, removed):
    name = f"stray-{at}-{removed}"
    fleet.write(entry(name, {1: plain["r1"]}, 1))
    fleet.apply()
    assert import_path(fleet.daemons[at], name, plain["r64"], promote=False)["version"] == 2
    if removed:
        admin(fleet.daemons[at], "remove", name=f"{name}@2")

    fleet.write(entry(name, {1: plain["r1"], 2: plain["r5"]}, 2))
    report = fleet.apply(status=1)
    assert fleet.live(name) == [1, 1, 1]
    assert [fleet.urls[at]] in differences(report)[name, "version 2"]
    assert all(errors(report))

    fleet.write(entry(name, {1: plain["r1"], 3: plain["r5"]}, 3))
    assert fleet.apply("--prune")["equal"]
    assert all(serves(daemon, name, peft["r5"]) for daemon in fleet.daemons)


def test_a_late_daemon_is_refused_a_branch_that_has_moved(fleet, plain, peft):
    commit = fleet.hub.publish("acme/moving", plain["r1"])
    adapter = entry("moving", {1: "acme/moving@main"}, 1)
    fleet.write(adapter)
    fleet.apply(to=fleet.urls[1:])
    fleet.hub.publish("acme/moving", plain["r5"])
    late, *others = errors(fleet.apply(status=1))
    assert f"as on {fleet.urls[1]}, which has commit {commit}" in late and others == ["", ""]
    adapter["versions"][0]["commit"] = commit
    fleet.write(adapter)
    assert fleet.apply()["equal"]
    assert serves(fleet.daemons[0], "moving", peft["r1"])


def test_what_the_file_leaves_open_is_reported_until_it_is_settled(fleet, plain):
    a, b, c = fleet.urls
    sources = {1: plain["r1"], 2: plain["r5"]}
    fleet.write(entry("open", sources, 1))
    fleet.apply(to=[a])
    import_path(fleet.daemons[1], "extra", plain["r1"])
    fleet.write(entry("open", sources, 2))
    assert differences(fleet.apply(status=1)) == {
        ("open", "previous version"): [[a], [b, c]],
        ("extra", "in the catalog"): [[a, c], [b]],
    }
    assert f"open, previous version\n  1 on {a}\n  none on {b} {c}\n" in fleet.run().stdout
    fleet.write(entry("open", sources, 2, previous=None))
    assert fleet.apply("--prune")["equal"]
    assert show(fleet.daemons[0], "open")["previous"] is None


def test_catalogs_that_all_lag_behind_the_file_are_not_just_called_equal(fleet, plain, tmp_path):
    lagging = "The catalogs are equal, but differ from the file\n"
    fleet.write(entry("lagging", {1: tmp_path / "missing"}, 1))
    assert fleet.run().stdout.endswith(lagging)
    fleet.write(entry("lagging", {1: plain["r1"]}, 1))
    assert fleet.run("--dry-run").stdout.endswith(lagging)
    assert fleet.run().stdout.endswith("The catalogs are equal\n")


def test_a_daemon_that_is_down_holds_nobody_back(fleet, plain, tmp_path):
    gone = tmp_path / "gone.sock"
    fleet.write(entry("onward", {1: plain["r1"]}, 1))
    report = fleet.apply(to=[gone, fleet.daemons[0].socket, *fleet.urls[1:]], status=1)
    assert [bool(daemon["error"]) for daemon in report["daemons"]] == [True, False, False, False]
    assert not report["equal"] and fleet.live("onward") == [1, 1, 1]
    silent, refused = fleet.run(to=[gone]), fleet.run(key="wrong")
    assert (silent.returncode, silent.stderr.count(str(gone))) == (3, 1)
    assert (refused.returncode, refused.stderr.count(f"{fleet.urls[0]}:")) == (1, 1)


@pytest.mark.parametrize(
    ("name", "cause"),
    [(BASE, "base model's name"), ("a@1", "'@'"), (" a", "space"), ("a\n", "U+000A"), ("", "1 to")],
)
def test_a_dry_run_refuses_the_names_that_a_daemon_would(fleet, plain, name, cause):
    fleet.write(entry(name, {1: plain["r1"]}, 1))
    result = fleet.run("--dry-run")
    assert result.returncode == 1 and cause in result.stderr and "would" not in result.stdout


def test_mistakes_in_the_list_of_daemons_are_usage_errors(fleet):
    fleet.write()
    for daemons in (["gpu1"], fleet.urls[:1] * 2, [fleet.urls[0], "--url", fleet.urls[1]]):
        assert fleet.run(to=daemons).returncode == 2
