"""API keys, callers' own hub tokens, and vLLM's routes that load and unload."""

import re
import select
import shutil

import pytest

from tests.e2e.answers import cached_tokens
from tests.e2e.daemon import BASE, wait_until
from tests.e2e.loractl import Loractl
from tests.e2e.mock_hub import Fault, MockHub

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
    assert "no key has that name" in ctl.refused("key", "rm", "acme")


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

    assert load("a").text == "Success: LoRA adapter 'new' added successfully."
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
