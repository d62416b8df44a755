"""Canaries: who gets one, how it compares, and the guard. tests/unit/test_guard.c has the guard's
statistics."""

import hashlib
import json

import pytest

from tests.support.daemon import Daemon, concurrently, wait_until
from tests.support.loractl import Loractl, admin, import_path, run_loractl, show

USERS = [f"user-{number}" for number in range(60)]
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def pair(tiny):
    """Two daemons, shared by the tests, each of which has its own names."""
    with Daemon(tiny.model()) as first, Daemon(tiny.model()) as second:
        yield first, second


@pytest.fixture
def daemon(pair):
    return pair[0]


def start_canary(daemon, plain, name, share, **arguments):
    import_path(daemon, name, plain["r5"])
    import_path(daemon, name, plain["r16"], promote=False)
    admin(daemon, "promote", name=f"{name}@2", share=share, **arguments)


def version_of(reply):
    reply.ok()
    return int(reply.headers["X-Lorad-Adapter"].rpartition("@")[2])


def complete(daemon, name, headers=None, **fields):
    body = {"model": name, "prompt": [5, 6], "max_tokens": 1, "temperature": 0} | fields
    return daemon.post("/v1/completions", body, headers)


def on_canary(daemon, name, users=USERS):
    return {user for user in users if version_of(complete(daemon, name, user=user)) == 2}


def events(daemon, name):
    return daemon.get(f"/admin/events?name={name}").ok()["events"]


def test_users_stay_put_on_every_daemon_and_move_only_towards_the_canary(pair, plain):
    for daemon in pair:
        start_canary(daemon, plain, "sticky", 0.3)
    first, second = pair
    few = on_canary(first, "sticky")
    assert 8 <= len(few) <= 28
    assert on_canary(second, "sticky", USERS[::-1]) == few
    admin(first, "promote", name="sticky@2", share=0.7, guard=True)
    assert few < on_canary(first, "sticky") < set(USERS)

    start_canary(first, plain, "other", 0.3)
    assert on_canary(first, "other") != few


def test_every_spelling_of_an_id_is_the_same_session_in_every_dialect(daemon, plain):
    start_canary(daemon, plain, "ids", 0.5)
    users = [str(number) for number in range(8)]
    chosen = on_canary(daemon, "ids", users)
    assert 0 < len(chosen) < len(users)
    chat = {"model": "ids", "messages": MESSAGES, "max_tokens": 1}
    response = {"model": "ids", "input": "Hi", "max_output_tokens": 1}
    parameters = {"adapter_id": "ids", "max_new_tokens": 1}
    lorax = {"inputs": "Hi", "parameters": parameters}
    for user in users:
        header, other = {"X-Session-ID": user}, {"X-Session-ID": "another"}
        for path, body, headers in [
            ("/v1/chat/completions", chat | {"user": int(user)}, other),
            ("/v1/chat/completions", chat | {"user": "", "prompt_cache_key": user}, None),
            ("/v1/chat/completions", chat | {"session_id": user}, None),
            ("/v1/chat/completions", chat | {"user": None}, header),
            ("/v1/responses", response | {"safety_identifier": user}, None),
            ("/v1/responses", response | {"user": user, "prompt_cache_key": "shared"}, None),
            ("/v1/messages", chat | {"metadata": {"user_id": user}}, None),
            ("/v1/messages", chat, header),
            ("/generate", lorax | {"parameters": parameters | {"user": user}}, None),
            ("/generate", lorax, header),
        ]:
            assert version_of(daemon.post(path, body, headers)) == 1 + (user in chosen), body


def test_the_default_adapter_is_sticky_too(serve, tiny, plain):
    daemon = serve(tiny.model(), "--default-adapter", "sql", adapters={"sql": plain["r5"]})
    import_path(daemon, "sql", plain["r16"], promote=False)
    admin(daemon, "promote", name="sql@2", share=0.5)
    assert on_canary(daemon, "", USERS[:20]) == on_canary(daemon, "sql", USERS[:20]) != set()


@pytest.fixture(scope="module")
def rambling(peft):
    """A request that version 1 ends at its third token, and that version 2 runs to its limit."""
    for live, canary in zip(peft["r5"]["cases"], peft["r16"]["cases"], strict=True):
        paths = [[top[0] for top in case["top_tokens"]] for case in (live, canary)]
        if paths[0][2] not in paths[0][:2] + paths[1][:5]:
            stop = {"stop_token_ids": [paths[0][2]], "ignore_eos": True}
            return {"prompt": live["prompt"], "max_tokens": 5} | stop
    pytest.fail("no recorded case tells the two apart")


def test_show_compares_only_the_requests_that_were_split(daemon, plain, rambling):
    start_canary(daemon, plain, "seen", 0.5)
    for model in ("seen@1", "seen@2", "seen:0.5"):
        complete(daemon, model).ok()
    assert complete(daemon, "seen", max_tokens=10**6).status == 400
    assert show(daemon, "seen")["comparison"]["canary"]["mean_output_tokens"] is None

    served = [version_of(complete(daemon, "seen", **rambling)) for _ in range(12)]
    comparison = show(daemon, "seen")["comparison"]
    for role, number, tokens, cut_off in (("live", 1, 3, 0), ("canary", 2, 5, 1)):
        side = comparison[role]
        expected = {"version": number, "requests": served.count(number), "errors": 0}
        expected |= {"mean_output_tokens": tokens, "cut_off_share": cut_off}
        assert {key: side[key] for key in expected} == expected
        assert 0 < side["mean_first_token_ms"] <= side["mean_duration_ms"]
    text = " ".join(Loractl(daemon)("show", "seen").split())
    assert "not guarded" in text and "tokens 3.0 5.0 Cut off by length 0.0% 100.0%" in text

    admin(daemon, "promote", name="seen@2", share=0.75)
    assert show(daemon, "seen")["comparison"] == comparison
    admin(daemon, "rollback", name="seen")
    assert show(daemon, "seen")["comparison"] is None
    admin(daemon, "promote", name="seen@2", share=0.5)
    assert show(daemon, "seen")["comparison"]["live"]["requests"] == 0


def test_the_guard_ends_a_worse_canary_and_apply_leaves_it_ended(
    serve, tiny, plain, rambling, pair, tmp_path
):
    flags = (tiny.model(), "--state", tmp_path / "state")
    daemon = serve(*flags)
    ctl = Loractl(daemon)
    for name in ("sql", "abused"):
        start_canary(daemon, plain, name, 0.2)
        admin(daemon, "promote", name=f"{name}@1", previous=2)
        assert "and a guard" in ctl("promote", f"{name}@2", "--share", 0.2, "--guard")
        ctl("promote", f"{name}@2", "--share", 0.3)
    manifest = tmp_path / "catalog.json"
    manifest.write_text(ctl("export"))
    for _ in range(9):
        complete(daemon, "sql", **rambling).ok()
    before = show(daemon, "sql")
    daemon.stop()

    daemon = serve(*flags)
    ctl = Loractl(daemon)
    assert before["canary"] == show(daemon, "sql")["canary"]
    assert before["canary"] == {"version": 2, "share": 0.3, "guard": True}
    assert before["comparison"] == show(daemon, "sql")["comparison"]

    # One user of the canary, and requests that name it, can't end it however they fare.
    chosen = on_canary(daemon, "abused", USERS[:25])
    for user in set(USERS[:25]) - chosen:
        complete(daemon, "abused", user=user, **rambling).ok()
    for _ in range(25):
        complete(daemon, "abused", user=min(chosen), **rambling).ok()
        complete(daemon, "abused@2", **rambling).ok()
    for user in chosen:
        assert complete(daemon, "abused", user=user, max_tokens=10**6).status == 400

    concurrently(lambda _: [complete(daemon, "sql", **rambling) for _ in range(40)], range(4))
    wait_until(lambda: not show(daemon, "sql")["canary"], "the guard")
    assert show(daemon, "abused")["canary"]
    assert show(daemon, "sql")["version"] == 1 and not on_canary(daemon, "sql", USERS[:9])
    (event,) = [each for each in events(daemon, "sql") if each["actor"] == "guard"]
    assert "The guard ended the canary sql@2: more replies cut off" in event["message"]
    assert "more replies cut off" in daemon.log
    daemon.kill()

    daemon = serve(*flags)
    ctl = Loractl(daemon)
    assert "ago: more replies cut off" in ctl("show", "sql")
    assert "ended_by_guard" not in ctl("export")
    assert "ended the canary already" in ctl.refused("rollback", "sql")
    for removal in (None, "sql@2", "sql"):
        if removal:
            ctl("rm", removal)
        result = ctl.run("apply", manifest)
        assert result.returncode == 0 and "the guard ended" in result.stderr, result.stderr
        assert show(daemon, "sql")["canary"] is None
    assert "cut off" in ctl.json("apply", manifest, "--dry-run")["withheld"][0]["reason"]

    # Nor does a daemon that is new to the fleet get it.
    result = run_loractl("apply", manifest, pair[1].socket, daemon.socket)
    assert f"the guard ended that canary on {daemon.socket}" in result.stderr
    assert show(pair[1], "sql")["canary"] is None and show(pair[1], "abused")["canary"]["guard"]

    result = ctl.run("promote", "sql@2", "--share", 0.1)
    assert "and a guard" in result.stdout and "the guard had ended" in result.stderr
    assert show(daemon, "sql")["ended_by_guard"] == []
    assert json.loads(ctl("--json", "apply", manifest))["withheld"] == []
    assert show(daemon, "sql")["canary"] == before["canary"]


def test_the_guard_ends_a_canary_that_does_not_load_even_with_one_user(serve, tiny, plain):
    daemon = serve(tiny.model())
    start_canary(daemon, plain, "sql", 0.2, guard=True)
    chosen = on_canary(daemon, "sql", USERS[:25])
    admin(daemon, "evict", names=["sql@2"], to="disk")
    for area in ("packed", "blobs"):
        for file in (daemon.state / area).iterdir():
            file.unlink()
    wait_until(lambda: complete(daemon, "sql", user=min(chosen)).status == 200, "the guard")
    (verdict,) = show(daemon, "sql")["ended_by_guard"]
    assert verdict["version"] == 2 and "more errors" in verdict["reason"]


def test_a_command_that_comes_after_the_guard_moves_nothing(daemon, tiny, plain, tmp_path):
    ctl, broken = Loractl(daemon), tiny.adapter("broken")
    names = ["rolled", "forced", "applied"]
    for name in names:
        for folder in plain["r1"], plain["r5"], broken:
            import_path(daemon, name, folder, promote=folder != broken)
        admin(daemon, "promote", name=f"{name}@3", share=0.5, guard=True)
    admin(daemon, "evict", names=[f"{name}@3" for name in names], to="disk")
    weights = (broken / "adapter_model.safetensors").read_bytes()
    (daemon.state / "blobs" / hashlib.sha256(weights).hexdigest()).unlink()
    (daemon.state / "packed" / show(daemon, "rolled")["versions"][2]["digest"]).unlink()

    def have_ended():
        running = [name for name in names if show(daemon, name)["canary"]]
        return not [complete(daemon, name) for name in running * 5]

    wait_until(have_ended, "the guard")
    import_path(daemon, "repair", broken)

    assert "ended the canary already" in ctl.refused("rollback", "rolled")
    assert "more errors" in ctl.refused("promote", "forced@3")
    assert [show(daemon, name)["version"] for name in names] == [2, 2, 2]
    manifest = tmp_path / "catalog.json"
    wanted = {"name": "applied", "version": 3, "versions": [{"version": 3, "source": "-"}]}
    manifest.write_text(json.dumps({"adapters": [wanted]}))
    ctl("rollback", "rolled", "--force")
    ctl("promote", "forced@3", "--force")
    ctl("apply", manifest)
    assert [show(daemon, name)["version"] for name in names] == [1, 3, 3]
    assert [admin(daemon, "rollback", name=name)["version"] for name in names] == [2, 2, 2]


def test_a_guard_needs_a_canary_and_can_be_taken_off(daemon, plain):
    ctl = Loractl(daemon)
    start_canary(daemon, plain, "off", 0.5, guard=True)
    assert "needs a share" in ctl.refused("promote", "off@2", "--guard", "--share", 1)
    assert "--share" in ctl.refused("promote", "off@2", "--no-guard", status=2)
    assert "guard" not in ctl.json("promote", "off@2", "--share", 0.5, "--no-guard")["canary"]


def test_whatever_ends_a_canary_says_so(daemon, plain, tmp_path):
    ctl = Loractl(daemon)
    start_canary(daemon, plain, "end", 0.5)
    import_path(daemon, "end", plain["r1"], promote=False)
    versions = [{"version": 1, "source": str(plain["r5"])}, {"version": 3, "source": "-"}]
    manifest = tmp_path / "catalog.json"
    manifest.write_text(
        json.dumps({"adapters": [{"name": "end", "version": 3, "versions": versions}]})
    )
    commands = [
        ["rollback", "end"],
        ["promote", "end@2", "--share", 0],
        ["promote", "end@1"],
        ["promote", "end@2"],
        ["promote", "end@3"],
        ["promote", "end@3", "--share", 0.1],
        ["add", "end", plain["r64"]],
        ["merge", "end", "end@1:0.5", "end@3:0.5"],
        ["apply", manifest],
        ["rm", "end@2"],
    ]
    for count, command in enumerate(commands, 1):
        assert "the canary end@2" in ctl(*command), command
        said = [
            each for each in events(daemon, "end") if "Ended the canary end@2" in each["message"]
        ]
        assert len(said) == count, command
        admin(daemon, "promote", name="end@1")
        admin(daemon, "promote", name="end@2" if count < len(commands) else "end@3", share=0.5)
    assert "Ended the canary end@3" in ctl("rm", "end")
