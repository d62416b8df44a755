"""API keys, callers' own hub tokens, and vLLM's routes that load and unload."""

import os
import re
import select
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from tests.support.answers import cached_tokens
from tests.support.daemon import BASE, Daemon, devices, wait_until
from tests.support.loractl import Loractl
from tests.support.mocks.hub import Fault, MockHub

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture
def ctl(tiny, serve):
    adapters = tiny.adapters(["acme/sql", "zeta/sql"])
    flags = (
        "--listen",
        "127.0.0.1:0",
        "--admin-key",
        "root",
        "--page-tokens",
        4,
        "--max-num-seqs",
        1,
    )
    return Loractl(serve(tiny.model(), *flags, adapters=adapters))


def tenant(ctl, name, *flags):
    return ctl.daemon.tcp(ctl("key", "add", name, "--adapters", f"{name}/*", *flags).strip())


def body(model=BASE, **fields):
    return {"model": model, "prompt": "Hello", "max_tokens": 2, "ignore_eos": True} | fields


def ask(daemon, model=BASE, **fields):
    return daemon.post("/v1/completions", body(model, **fields))


def test_a_key_lists_and_uses_only_its_own_adapters(ctl):
    assert ask(ctl.daemon.tcp(), "zeta/sql").status == 200
    acme = tenant(ctl, "acme")
    assert [card["id"] for card in acme.get("/v1/models").ok()["data"]] == [BASE, "acme/sql"]
    assert ask(acme).status == ask(acme, "acme/sql").status == 200
    for name in "zeta/sql", "zeta/sql@1", "acme/sql:1+zeta/sql:1":
        assert ask(acme, name).status == 404
    assert "zeta/sql" not in ask(acme, "zeta/sq1").text
    assert acme.post("/tokenize", {"model": "zeta/sql", "prompt": "x"}).status == 404
    merge = {"merged_adapters": {"ids": ["acme/sql", "zeta/sql"], "weights": [1, 1]}}
    assert acme.post("/generate", {"inputs": "x", "parameters": merge}).status == 424
    assert "key=acme adapter=" in ctl.daemon.log

    assert ask(ctl.daemon.tcp()).status == 401
    for caller, names in (
        (acme, {"acme"}),
        (ctl.daemon.tcp(), set()),
        (ctl.daemon, {"acme", "zeta"}),
    ):
        assert set(re.findall(r"(\w+)/sql", caller.get("/metrics").text)) == names
    for path in LOAD, UNLOAD, "/admin/keys":
        assert acme.post(path, {}).status == 403
        assert ctl.daemon.post(path, {}, acme.headers).status == 403


def test_a_key_is_stored_hashed_outlives_a_restart_and_can_be_revoked(ctl):
    secret = ctl.json("key", "add", "acme", "--adapters", "acme/*")["key"]
    assert "there is a key named" in ctl.refused("key", "add", "acme", "--adapters", "*")
    assert "--adapters GLOB" in ctl.refused("key", "add", "other", status=2)
    assert "letters, digits" in ctl.refused("key", "add", "a b", "--adapters", "*")
    ctl.daemon.stop()
    files = [path for path in ctl.daemon.folder.rglob("*") if path.is_file()]
    assert not any(secret.encode() in path.read_bytes() for path in files)
    ctl.daemon.start()
    assert ask(ctl.daemon.tcp(secret), "acme/sql").status == 200
    assert re.search(r"acme +acme/\* +- +0 +1 ", ctl("key", "ls"))
    ctl("key", "rm", "acme")
    assert ask(ctl.daemon.tcp(secret)).status == 401
    assert ctl.json("key", "ls") == []
    assert ask(ctl.daemon.tcp()).status == 401
    ctl.daemon.stop()
    assert ask(ctl.daemon.start().tcp()).status == 401
    ctl.daemon.stop()
    ctl.daemon.command.append("--no-auth")
    assert ask(ctl.daemon.start().tcp()).status == 200
    assert "no key has that name" in ctl.refused("key", "rm", "acme")


@pytest.fixture(scope="module")
def keyed(tiny):
    """A daemon with every kind of key, where rival/secret and acme/sql have the same content."""
    adapters = dict.fromkeys(["rival/secret", "acme/sql"], tiny.adapter("a")) | tiny.adapters("xy")
    keys = ("--api-key", "first-key", "second-key", "--metrics-key=watching-key")
    flags = ("--listen", "127.0.0.1:0", "--page-tokens", 4, "--default-adapter", "x", *keys)
    with Daemon(tiny.model(), *flags, adapters=adapters) as daemon:
        yield Loractl(daemon)


def key_for(ctl, name, *globs):
    flags = [word for glob in globs for word in ("--adapters", glob)]
    result = ctl.run("key", "add", name, *flags)
    assert result.returncode == 0, result.stderr
    return ctl.daemon.tcp(result.stdout.strip()), result.stderr


def listed(caller):
    return [card["id"] for card in caller.get("/v1/models").ok()["data"][1:]]


def test_a_key_takes_several_globs_and_warns_of_one_that_matches_nothing(keyed):
    for name, globs in ("twice", ["x", "acme/*"]), ("comma", ["x, acme/*"]), ("set", ["[x,],ac*"]):
        caller, notices = key_for(keyed, name, *globs)
        assert listed(caller) == ["acme/sql", "x"] and "warning" not in notices
    caller, notices = key_for(keyed, "slip", "y,acne/*")
    assert listed(caller) == ["y"] and "no adapter matches 'acne/*'" in notices
    assert "can't be empty" in keyed.refused("key", "add", "none", "--adapters", ",")
    assert "1023 bytes" in keyed.refused("key", "add", "long", "--adapters", "abc," * 300)


def test_a_scrape_without_a_key_gets_totals_and_the_monitoring_key_gets_names(keyed):
    def requests(caller):
        text = caller.get("/metrics").text
        found = re.findall(r'lorad_adapter_requests_total{adapter="(.+)"} (\d+)', text)
        return {name: int(count) for name, count in found}

    daemon, monitor = keyed.daemon, keyed.daemon.tcp("watching-key")
    assert ask(daemon, "rival/secret").status == ask(daemon, "y").status == 200
    named = requests(monitor)
    assert named["rival/secret"] and named["y"] and named["@other"] == 0
    assert (
        requests(daemon.tcp()) == requests(daemon.tcp("wrong")) == {"@other": sum(named.values())}
    )
    assert "rival/" not in daemon.tcp().get("/metrics").text
    own = requests(key_for(keyed, "scraper", "y")[0])
    assert own == {"y": named["y"], "@other": sum(named.values()) - named["y"]}
    assert ask(monitor).status == monitor.get("/v1/models").status == 401
    assert monitor.get("/admin/status").status == 403


def test_public_metrics_name_adapters_to_a_gateway_without_a_key(tiny, serve):
    flags = ("--listen", "127.0.0.1:0", "--api-key", "secret", "--public-metrics")
    daemon = serve(tiny.model(), *flags, adapters=tiny.adapters("a"))
    assert ask(daemon.tcp(), "a").status == 401 and ask(daemon, "a").status == 200
    assert 'running_lora_adapters="a"' in daemon.tcp().get("/metrics").text


def test_api_keys_share_no_cached_prefix_and_leave_the_command_line(keyed):
    callers = [keyed.daemon.tcp(key) for key in ("first-key", "second-key", "first-key")]
    cached = [cached_tokens(each.complete(list(range(20)), max_tokens=1)) for each in callers]
    assert cached == [0, 0, 16]
    line = Path(f"/proc/{keyed.daemon.process.pid}/cmdline").read_text()
    assert "--api-key" in line and not re.search("(first|second|watching)-key", line)


def test_no_reply_has_a_name_or_a_path_that_is_not_the_callers(keyed):
    ctl, daemon = keyed, keyed.daemon
    ctl("merge", "acme/merged", "rival/secret:0.5", "y:0.5")
    acme, _ = key_for(ctl, "acme", "acme/*")
    for caller in acme, daemon.tcp("first-key"):
        assert all(card["root"] == card["id"] for card in caller.get("/v1/models").ok()["data"])
    assert "rival/secret" in daemon.get("/v1/models").json()["data"][1]["root"]
    ctl("rm", "acme/merged")
    by_default = ask(acme)
    assert by_default.status == 200 and "X-Lorad-Adapter" not in by_default.headers

    assert ask(daemon, "rival/secret").status == 200
    ctl("evict", "rival/secret", "--to", "disk")
    assert ask(acme, "acme/sql").status == 200
    loads = [event for event in ctl.json("events") if event["kind"] == "load"]
    assert loads[-1]["subject"] == "acme/sql@1"

    ctl("set", "adapter-memory-fraction", "0.00001")
    too_large, default_too_large = ask(acme, "acme/sql"), ask(acme)
    ctl("set", "adapter-memory-fraction", "0.5")
    assert too_large.status == 400 and "acme/sql@1 needs" in too_large.text
    assert default_too_large.status == 400 and "x@1" not in default_too_large.text


def test_a_failed_load_shows_its_files_only_to_an_administrator(tiny, serve):
    adapters = dict.fromkeys(["rival/secret", "acme/sql"], tiny.adapter("a"))
    ctl = Loractl(serve(tiny.model(), "--listen", "127.0.0.1:0", adapters=adapters))
    acme, state = tenant(ctl, "acme"), ctl.daemon.state
    ctl("evict", "*", "--to", "disk")
    for path in [*state.glob("packed/**/*"), *state.glob("blobs/*")]:
        if path.is_file():
            path.unlink()
    merge = {"merged_adapters": {"ids": ["acme/sql", "acme/sql"], "weights": [1, 1]}}
    for reply in (
        ask(acme, "acme/sql"),
        acme.post("/generate", {"inputs": "x", "parameters": merge}),
    ):
        assert reply.status > 400 and "log has the cause" in reply.text
        assert "rival" not in reply.text and "blobs" not in reply.text
    whole = ask(ctl.daemon, "acme/sql").text
    assert "load acme/sql@1" in whole and "blobs" in whole and "rival" not in whole
    assert "blobs" in ctl.daemon.log


def test_nothing_written_is_readable_by_others(tiny, serve, hub, tmp_path):
    state, backup, cache = (tmp_path / name for name in ("state", "backup", "cache"))
    for folder in state, backup, cache:
        folder.mkdir(mode=0o755)
    hub.publish("org/private", tiny.adapter("a"))
    socket = Path(tempfile.mkdtemp(prefix="lorad-")) / "made" / "lorad.sock"
    before = os.umask(0)
    try:
        flags = ("--state", state, "--socket", socket)
        ctl = Loractl(serve(tiny.model(), *flags, environment=hub.environment(cache)))
    finally:
        os.umask(before)
    ctl("add", "private", "org/private")
    ctl("backup", backup)
    for folder in state, backup, cache:
        modes = {path: stat.filemode(path.stat().st_mode) for path in folder.rglob("*")}
        assert modes and not {path: mode for path, mode in modes.items() if mode[4:] != "------"}
    assert stat.filemode(socket.parent.stat().st_mode) == "drwx--x--x"
    ctl.daemon.stop()
    shutil.rmtree(socket.parents[1])


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_keys_limit_bounds_its_sequences_on_all_replicas_together(tiny, serve, replicas):
    flags = ("--listen", "127.0.0.1:0", "--device", devices(replicas), "--replicas", replicas)
    ctl = Loractl(serve(tiny.model(), *flags))
    acme = tenant(ctl, "acme", "--max-concurrent", 3)
    with ctl.daemon.workers_paused():
        call = acme.send("POST", "/v1/completions", body(prompt=["a", "b"], n=20))
        wait_until(lambda: sum(ctl.daemon.status()["requests"].values()) == 40, "the choices")
        assert ctl.daemon.status()["requests"]["running"] <= 3
    assert len(call.reply().ok()["choices"]) == 40
    most = ctl.daemon.status()["totals"]["max_step_sequences"]
    assert most == 3 if replicas == 1 else most == 2

    def causes():
        return [wait["cause"] for wait in ctl.daemon.status()["waits"]]

    # Seats are filled between steps, so this takes running workers, and answers that last.
    with acme.send("POST", "/v1/completions", body(n=40, max_tokens=1000)):
        wait_until(lambda: "the key's limit" in causes(), "the limit to be given as the cause")
        assert ctl.daemon.status()["requests"]["running"] <= 3


def test_a_tenant_gets_a_seat_while_anothers_choices_hold_them_all(tiny, serve):
    ctl = Loractl(serve(tiny.model(), "--listen", "127.0.0.1:0", "--pool-size", "256M"))
    acme, zeta = tenant(ctl, "acme"), tenant(ctl, "zeta")
    status = ctl.daemon.status
    with ctl.daemon.workers_paused():
        flood = acme.send("POST", "/v1/completions", body(prompt=["a", "b"], n=128, max_tokens=240))
        wait_until(lambda: sum(status()["requests"].values()) == 256, "the choices")
        call = zeta.send("POST", "/v1/completions", body())
        wait_until(lambda: any(wait["oldest_ms"] > 250 for wait in status()["waits"]), "its turn")
    with flood:
        assert call.reply().status == 200
        assert sum(status()["requests"].values()) == 256


def test_keys_share_no_cached_prefix(ctl):
    def cached(caller):
        return cached_tokens(caller.complete(list(range(20)), max_tokens=1))

    acme, zeta = tenant(ctl, "acme"), tenant(ctl, "zeta")
    assert [cached(caller) for caller in (acme, zeta, ctl.daemon, acme)] == [0, 0, 0, 16]
    ctl("key", "rm", "acme")
    assert cached(tenant(ctl, "acme")) == 0


def test_a_key_is_held_to_its_limit_and_passes_anothers_backlog(ctl):
    acme, zeta = tenant(ctl, "acme", "--max-concurrent", 12), tenant(ctl, "zeta")
    with ctl.daemon.workers_paused(until_requests=13):
        calls = [acme.send("POST", "/v1/completions", body(priority=-1000)) for _ in range(12)]
        wait_until(lambda: sum(ctl.daemon.status()["requests"].values()) == 12, "the backlog")
        refused = ask(acme)
        calls.append(zeta.send("POST", "/v1/completions", body()))
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert all(call.reply().status == 200 for call in calls)
    assert re.findall(r"status=200 key=(\w+)", ctl.daemon.log).index("zeta") <= 3
    assert ask(acme).status == 200


@pytest.mark.parametrize("gated", [False, True])
def test_what_a_token_imported_is_only_for_tokens_that_can_read_it(tiny, serve, tmp_path, gated):
    with MockHub() as hub:
        hub.publish("org/private", tiny.adapter("a"))
        for token in "hf_owner", "hf_colleague", "hf_daemon":
            hub.restrict("org/private", token, gated)
        hub.tokens.add("hf_stranger")
        environment = hub.environment(tmp_path, HF_TOKEN="hf_daemon")
        daemon = serve(tiny.model(), "--auto-import", "org/*", environment=environment)

        def status(token=None, bearer="sk-other", model="org/private"):
            headers = {"Authorization": f"Bearer {bearer}"}
            return daemon.post("/v1/completions", body(model, api_token=token), headers).status

        assert status("hf_stranger") == 404
        assert status("hf_owner") == status(bearer="hf_colleague") == 200
        assert status() == status("hf_stranger") == status("hf_unknown") == 404
        assert status(model="org/private@1") == status(model="org/private:0.5") == 404
        assert daemon.post("/tokenize", {"model": "org/private", "prompt": "x"}).status == 404
        assert len(daemon.get("/v1/models").ok()["data"]) == 1
        assert "org/private" not in daemon.get("/metrics").text
        assert not any("sk-other" in str(request.headers) for request in hub.requests)
        assert not list(tmp_path.rglob("blobs/*"))

        asked = len(hub.requests)
        assert status("hf_owner") == 200
        assert len(hub.requests) == asked
    assert status("hf_daemon") == 502
    assert "hf_owner" not in daemon.log + daemon.get("/admin/imports").text


def test_vllms_routes_load_replace_and_unload(ctl, tiny):
    admin = ctl.daemon.tcp("root")

    def load(seed, **fields):
        return admin.post(LOAD, {"lora_name": "new", "lora_path": str(tiny.adapter(seed))} | fields)

    def served():
        return ask(admin, "new").headers["X-Lorad-Adapter"]

    assert load("a").text == "Success: LoRA adapter 'new' added successfully. It is new@1."
    error = load("b").json()["error"]
    assert (error["code"], error["type"]) == (400, "InvalidUserInput")
    assert "has already been loaded" in error["message"]
    assert served() == "new@1"
    assert (load("b", load_inplace=True).status, served()) == (200, "new@2")
    assert (load("a", load_inplace=True).status, served()) == (200, "new@1")
    assert load("a", lora_name="").status == 400
    assert load("a", lora_name="lost", lora_path=str(ctl.daemon.folder / "none")).status == 404
    assert ctl.daemon.tcp().post(UNLOAD, {"lora_name": "new"}).status == 401

    unloaded = admin.post(UNLOAD, {"lora_name": "new"})
    assert unloaded.text == "Success: LoRA adapter 'new' removed successfully."
    assert ask(admin, "new").status == admin.post(UNLOAD, {"lora_name": "new"}).status == 404


def test_a_private_name_is_refused_as_one_that_does_not_exist(tiny, serve, hub, tmp_path):
    hub.publish("org/private", tiny.adapter("a"))
    hub.restrict("org/private", "hf_owner")
    flags = ("--auto-import", "org/*", "--listen", "127.0.0.1:0")
    daemon = serve(tiny.model(), *flags, environment=hub.environment(tmp_path))

    def refusals():
        models = "org/private", "org/private@9", "org/private:1+org/private@7:1"
        return [(reply.status, reply.text) for reply in (ask(daemon.tcp(), m) for m in models)]

    before = refusals()
    assert ask(daemon.tcp(), "org/private", api_token="hf_owner").status == 200
    assert refusals() == before
    Loractl(daemon)("disable", "org/private")
    assert refusals() == before
    assert ask(daemon.tcp(), "org/private", api_token="hf_owner").status == 409


@pytest.mark.parametrize(("glob", "status"), [("*", 404), ("o*/*", 404), ("org/*", 200)])
def test_the_daemons_token_serves_clients_only_in_a_named_organization(
    tiny, serve, hub, tmp_path, glob, status
):
    hub.publish("org/private", tiny.adapter("a"))
    hub.restrict("org/private", "hf_daemon")
    hub.publish("org/public", tiny.adapter("b"))
    files = {path.name: path.read_bytes() for path in tiny.adapter("b").iterdir()}
    hub.publish("org/broken", files | {"adapter_model.safetensors": b"not tensors"})
    flags = ("--auto-import", glob, "--listen", "127.0.0.1:0")
    environment = hub.environment(tmp_path, HF_TOKEN="hf_daemon")
    daemon = serve(tiny.model(), *flags, environment=environment)
    assert ask(daemon.tcp(), "org/private").status == status
    assert ask(daemon.tcp(), "org/public").status == 200
    broken = ask(daemon.tcp(), "org/broken")
    assert broken.status == 400 and "adapter_model.safetensors" in broken.text
    assert str(daemon.state) not in broken.text and str(tmp_path) not in broken.text


def test_a_silent_hub_holds_up_no_other_import_or_request(tiny, serve, hub, tmp_path):
    hub.inject("silent", Fault(silent=True), times=99)
    hub.publish("acme/new", tiny.adapter("b"))
    flags = ("--auto-import", "*/*", "--listen", "127.0.0.1:0")
    ctl = Loractl(serve(tiny.model(), *flags, environment=hub.environment(tmp_path)))
    acme, zeta = tenant(ctl, "acme"), tenant(ctl, "zeta")

    for i in range(6):
        ctl.daemon.post("/admin/imports", {"name": f"n{i}", "hub": f"ops/silent{i}"}).ok()
    calls = [zeta.send("POST", "/v1/completions", body(f"zeta/silent{i}")) for i in range(40)]
    hub.wait_for("ops/silent", 4)
    hub.wait_for("zeta/silent", 4)
    assert ask(acme, "acme/new").status == 200
    for call in calls:
        call.close()
    wait_until(lambda: ctl.json("key", "ls")[1]["in_flight"] == 0, "the requests to end")

    ctl("add", "local", tiny.adapter("a"))
    merge = {"merged_adapters": {"ids": ["local", "acme/new"], "weights": [1, 1]}}
    ctl.daemon.post("/generate", {"inputs": "x", "parameters": merge | {"max_new_tokens": 1}}).ok()
    assert len(hub.seen("silent")) == 8  # None has timed out, and no other has begun.


@pytest.mark.plain_build
def test_a_slow_template_holds_up_no_other_request(tiny, serve, tmp_path):
    loops = "{% for i in range(2000) %}{% for j in range(999) %}{% endfor %}{% endfor %}"
    adapters = {}
    for name, template in ("slow", loops), ("own", "{{ messages[0].content }}"):
        adapters[name] = shutil.copytree(tiny.adapter("a"), tmp_path / name)
        (adapters[name] / "chat_template.jinja").write_text(template)
    daemon = serve(tiny.model(), adapters=adapters)
    chat = {"model": "slow", "messages": [{"role": "user", "content": "Hi"}]}
    routes = ["/v1/chat/completions", "/tokenize"] * 100
    calls = [daemon.send("POST", route, chat) for route in routes]

    daemon.chat("Hi", max_tokens=1)
    daemon.chat("Hi", model="own", max_tokens=1)
    daemon.post("/tokenize", chat | {"model": "own"}).ok()
    answered, _, _ = select.select([call.connection.sock for call in calls], [], [], 0)
    for call in calls:
        call.close()
    assert len(answered) < len(calls) / 2
