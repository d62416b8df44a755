"""`loractl keep`: how many versions a name keeps, set while serving."""

import json

from tests.support.loractl import Loractl, check_ledger, import_path, show


def numbers(ctl, name):
    return [version["version"] for version in show(ctl.daemon, name)["versions"]]


def push(ctl, tiny, name, seeds):
    for seed in seeds:
        import_path(ctl.daemon, name, tiny.adapter(seed))


def test_the_closest_rule_prunes_now_at_each_push_and_after_a_restart(serve, tiny):
    ctl = Loractl(serve(tiny.model(), "--keep-versions", 4))
    ctl("keep", "runs/best", "all")
    for name in "runs/a", "runs/best", "runs/long-b", "sql":
        push(ctl, tiny, name, "abcde")
    ctl("keep", "runs/long*", 4)
    ctl("preload", "runs/a@2")
    assert "Would remove runs/a@2\n" in ctl("keep", "runs/*", 3, "--dry-run")
    assert numbers(ctl, "runs/a") == [2, 3, 4, 5] and "runs/*" not in ctl("keep")
    assert ctl.json("keep", "runs/*", 3)["removed"] == {"runs/a": [2]}
    assert "Set the retention of runs/* to the newest 3" in ctl("events")

    ctl.daemon.stop()
    ctl.daemon.start()
    push(ctl, tiny, "runs/a", "f")
    assert {name: numbers(ctl, name) for name in ctl.rows()} == {
        "runs/a": [4, 5, 6],
        "runs/best": [1, 2, 3, 4, 5],
        "runs/long-b": [2, 3, 4, 5],
        "sql": [2, 3, 4, 5],
    }
    assert "Removed runs/best@2\n" in ctl("keep", "runs/best", "default")

    ctl("preload", "sql@2")
    ctl("promote", "sql@3", "--share", 0.5)
    assert ctl.json("keep", "sql", 1)["removed"] == {"sql": [2]}, "the others have roles"
    check_ledger(ctl.daemon)

    for count in ["0"], ["1.5"], ["none"], []:
        assert "a number from 1, all, or default" in ctl.refused("keep", "sql", *count, status=2)
    for rules in None, [], {"sql": -1}, {"sql": "3"}, {"sql@2": 1}, {"": 1}:
        assert ctl.daemon.post("/admin/retention", {"rules": rules}).status == 400
    assert ctl.json("keep")["rules"] == {"runs/long*": 4, "runs/*": 3, "sql": 1}


def test_a_manifest_carries_the_rules_and_loses_nothing_on_the_way(serve, tiny, tmp_path):
    first, second = Loractl(serve(tiny.model())), Loractl(serve(tiny.model(), "--keep-versions", 1))
    manifest = tmp_path / "catalog.json"
    first("keep", "*", 2)
    first("keep", "policy", 4)
    push(first, tiny, "policy", "abcde")
    wanted = json.loads(first("export"))
    assert wanted["retention"] == {"*": 2, "policy": 4}
    manifest.write_text(json.dumps(wanted))
    second("keep", "old", 7)
    second("apply", manifest, "--prune")
    assert second.json("export") == wanted
    assert "matches already" in second("apply", manifest, "--prune")

    # A stricter rule, with a role for a version that it would remove and that has no source left.
    [policy] = wanted["adapters"]
    policy |= {"version": 2, "previous": 5}
    for version in policy["versions"]:
        version["source"] = str(tmp_path / "gone")
    manifest.write_text(json.dumps(wanted | {"retention": {"policy": 1}}))
    second("apply", manifest)
    assert numbers(second, "policy") == [2, 5]
    assert second.json("keep")["rules"] == {"*": 2, "policy": 1}
    assert "matches already" in second("apply", manifest)

    manifest.write_text(json.dumps(wanted | {"retention": {"policy": None}}))
    assert "the count for 'policy'" in second.refused("apply", manifest)
