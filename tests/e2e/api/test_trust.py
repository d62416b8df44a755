"""Requests and adapters get no file read and no host reached that the operator did not allow.

Each file here is watched and each host is a mock, so that even a fruitless attempt shows.
"""

import ctypes
import json
import os
import re
import shutil
from contextlib import suppress
from urllib.parse import quote

import pytest

from tests.oracle.tensors import write_json
from tests.support.daemon import ROOT, Daemon
from tests.support.mocks.hub import Fault, MockHub, tree_entry

COMPLETIONS, CHAT, LOAD = "/v1/completions", "/v1/chat/completions", "/v1/load_lora_adapter"
SHORT = {"prompt": "Hi", "max_tokens": 1}
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
IN_OPEN = 0x20


class Secret:
    """An adapter's folder, with a schema and a template in it, that notices being opened."""

    def __init__(self, folder, adapter):
        self.folder = shutil.copytree(adapter, folder)
        self.schema, self.template = folder / "schema.json", folder / "template.jinja"
        self.schema.write_text("{}")
        self.template.write_text("secret")
        libc = ctypes.CDLL(None)
        self.events = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        assert libc.inotify_add_watch(self.events, bytes(folder), IN_OPEN) >= 0

    def was_opened(self):
        with suppress(BlockingIOError):
            return bool(os.read(self.events, 4096))
        return False


@pytest.fixture
def secret(tiny, tmp_path):
    watched = Secret(tmp_path / "secret", tiny.adapter("secret"))
    yield watched
    os.close(watched.events)


@pytest.fixture
def bystander():
    """A host that a request may name. It stands in for S3 too, which the glob does not open."""
    with MockHub() as running:
        yield running


@pytest.fixture
def daemon(serve, tiny, hub, bystander, tmp_path):
    """Its socket is an administrator's, and `daemon.tcp("client")` a client's."""
    flags = ["--listen", "127.0.0.1:0", "--api-key", "client", "--admin-key", "root"]
    flags += ["--auto-import", "allowed/*", "--state", tmp_path / "home/lorad/state"]
    s3 = {"AWS_ENDPOINT_URL_S3": bystander.url}
    return serve(tiny.model(), *flags, environment=hub.environment(tmp_path / "home/hf", **s3))


def requests_naming(name):
    """Every way for a client to name an adapter."""
    for source in "hub", "s3", "local":
        where = {"adapter_source": source, "api_token": "hf_token"}
        merge = {"merged_adapters": {"ids": [name, name], "weights": [1, 1]}}
        yield COMPLETIONS, SHORT | where | {"model": name}
        yield COMPLETIONS, SHORT | where | {"model": f"{name}:0.5"}
        yield "/generate", {"inputs": "Hi", "parameters": where | {"adapter_id": name}}
        yield "/generate", {"inputs": "Hi", "parameters": where | merge}
    yield CHAT, HELLO | {"model": name}
    yield "/tokenize", SHORT | {"model": name}
    yield COMPLETIONS, SHORT | {"lora_path": name}
    yield LOAD, {"lora_name": "x", "lora_path": name}
    yield "/admin/imports", {"name": "x", "path": name}


def requests_referring_to(place):
    """Fields in which other servers take a URL or a path."""
    image = {"type": "image_url", "image_url": {"url": place}}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"$ref": place}}}
    yield COMPLETIONS, SHORT | {"guided_json": {"$ref": place}}
    yield COMPLETIONS, SHORT | {"guided_json": place}
    yield CHAT, HELLO | {"tools": [tool], "tool_choice": "required"}
    yield CHAT, HELLO | {"chat_template": place}
    yield CHAT, {"messages": [{"role": "user", "content": [image]}]}


def assert_all_refused(client, requests):
    for path, body in requests:
        reply = client.post(path, body)
        assert 400 <= reply.status < 500, (path, body, reply.text)


# ---- Clients


def test_a_client_cannot_have_a_file_read_or_learn_that_it_exists(daemon, secret):
    client, folder = daemon.tcp("client"), str(secret.folder)
    for name in folder, os.path.relpath(folder), f"file://{folder}", f"allowed/../../..{folder}":
        assert_all_refused(client, requests_naming(name))
    for place in str(secret.schema), secret.schema.as_uri():
        assert_all_refused(client, requests_referring_to(place))
    assert not secret.was_opened()

    def replies():
        return [client.post(path, body).text for path, body in requests_naming(folder)]

    present = replies()
    daemon.post(COMPLETIONS, SHORT | {"model": folder, "adapter_source": "local"}).ok()
    assert secret.was_opened(), "an administrator can, and the watch sees it"
    assert daemon.post("/v1/unload_lora_adapter", {"lora_name": folder}).status == 200
    shutil.rmtree(folder)
    assert replies() == present


def test_a_client_reaches_only_the_repositories_of_the_glob(daemon, hub, bystander, tiny):
    client, host = daemon.tcp("client"), bystander.url.removeprefix("http://")
    for server in hub, bystander:
        server.publish("other/a", tiny.adapter("a"))
    for name in [
        *("other/a", "allowed/../other/a", "allowed/a/../../other/a", "allowed/%2e%2e/other/a"),
        *(f"{bystander.url}/other/a", f"//{host}/other/a", f"allowed/a@{host}", "s3://allowed/a"),
    ]:
        assert_all_refused(client, requests_naming(name))
    assert_all_refused(client, requests_referring_to(f"{bystander.url}/schema.json"))
    assert hub.requests == bystander.requests == []

    hub.publish("allowed/a", tiny.adapter("a"))
    client.complete("Hi", model="allowed/a", max_tokens=1)
    assert hub.downloads() and bystander.requests == []


def test_every_admin_route_refuses_every_other_key(daemon):
    table = (ROOT / "daemon/api/admin/dispatch.c").read_text()
    found = re.findall(r'\{"(GET|POST|PUT)", +"([\w/]+)"', table)
    assert len(found) == table.count(", answer_") + table.count(",  answer_") > 30
    routes = [(method, f"/admin/{path}") for method, path in found]
    tenant = daemon.post("/admin/keys", {"name": "t", "adapters": "*"}).ok()["key"]
    for method, path in [*routes, ("POST", LOAD), ("POST", "/v1/unload_lora_adapter")]:
        statuses = [
            daemon.tcp(key).request(method, path).status for key in (None, "client", tenant)
        ]
        assert statuses == [401, 403, 403], path


# ---- Adapters and repositories


def test_what_an_adapters_files_name_is_neither_read_nor_fetched(
    daemon, hub, bystander, secret, tiny, tmp_path
):
    folder = shutil.copytree(tiny.adapter("a"), tmp_path / "curious")
    shutil.copy(tiny.model() / "tokenizer.json", folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    code = {"parent_library": bystander.url, "base_model_class": "other/base--modeling.Model"}
    config |= {"base_model_name_or_path": str(secret.folder), "auto_mapping": code}
    write_json(folder / "adapter_config.json", config)
    settings = dict.fromkeys(("tokenizer_file", "vocab_file", "name_or_path"), str(secret.schema))
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": str(secret.template)})
    hub.publish("allowed/curious", folder)
    (folder / "chat_template.jinja").write_text(f"{{% include '{secret.template}' %}}")
    hub.publish("allowed/including", folder)

    client = daemon.tcp("client")
    client.chat("Hi", model="allowed/curious", max_tokens=1)
    ids = client.post("/tokenize", HELLO | {"model": "allowed/curious"}).ok()["tokens"]
    assert client.post("/detokenize", {"tokens": ids}).ok()["prompt"] == str(secret.template)
    assert "'include'" in client.post(CHAT, HELLO | {"model": "allowed/including"}).text
    assert not secret.was_opened()
    assert bystander.requests == [] and hub.seen("allowed/") == hub.requests


def test_no_name_leads_out_of_the_store(daemon, hub, tiny, tmp_path):
    """The state and the cache lie deep enough that each of these would land within tmp_path."""
    names = [f"{'../' * depth}escaped" for depth in (1, 3, 4)] + [str(tmp_path / "escaped")]
    files = {path.name: path.read_bytes() for path in tiny.adapter("a").iterdir()}
    upload = daemon.post("/admin/uploads", {"files": list(files)}).ok()["id"]
    for number, name in enumerate(names):
        for variant, path in enumerate([name, f"additional_chat_templates/{name}/default.jinja"]):
            repository = f"allowed/r{number}{variant}"
            hub.publish(repository, files | {path: b"x"})
            listing = [tree_entry(*file) for file in (files | {path: b"x"}).items()]
            hub.inject("/tree/", Fault(body=json.dumps(listing).encode()))
            reply = daemon.tcp("client").post(COMPLETIONS, SHORT | {"model": repository})
            assert "unsafe file name" in reply.text
            piece = daemon.request("PUT", f"/admin/upload?id={upload}&file={quote(path)}", b"x")
            assert "is not one of an adapter's files" in piece.text
        added = daemon.post(LOAD, {"lora_name": name, "lora_path": str(tiny.adapter("a"))})
        assert added.status == 200
        daemon.complete("Hi", model=name, max_tokens=1)
    assert hub.downloads() == [] and list(tmp_path.rglob("*escaped*")) == []


def test_a_models_index_names_only_files_of_its_folder(tiny, secret, tmp_path):
    folder = shutil.copytree(tiny.model(), tmp_path / "model")
    weight_map = {"lm_head.weight": "../secret/adapter_model.safetensors"}
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    assert "must name a file of this folder" in Daemon(folder).refusal()
    assert not secret.was_opened()
