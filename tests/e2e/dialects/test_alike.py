"""Adapters, tenants, limits, the log, metrics and cancelling are the same in every dialect."""

import json
import re

import pytest

from tests.support.agent import ANSWER, CALL, ORDER, PIECES, SCHEMA, saying
from tests.support.daemon import wait_until
from tests.support.scripted_model import FIRST_PIECE

HI = [{"role": "user", "content": "Hi"}]
BODIES = {"/v1/responses": {"input": HI}, "/v1/messages": {"messages": HI}}
LETTERS = {"temperature": 0, "max_tokens": 24, "allowed_token_ids": list(range(97, 123))}

pytestmark = pytest.mark.parametrize("path", BODIES)


def test_model_names_an_adapter_a_version_or_a_mix(daemon, path):
    texts = set()
    for model in "", "a", "b@1", "a:0.7+b:-2":
        fields = LETTERS | {"model": model}
        chat = daemon.post("/v1/chat/completions", {"messages": HI} | fields)
        reply = daemon.post(path, BODIES[path] | fields)
        [block] = reply.ok().get("output", [reply.json()])[0]["content"]
        assert block["text"] == chat.ok()["choices"][0]["message"]["content"]
        assert reply.json()["model"] == chat.json()["model"]
        for header in "X-Lorad-Adapter", "X-Lorad-Digest":
            assert reply.headers[header] == chat.headers[header]
        texts.add(block["text"])
    assert len(texts) == 4


def test_a_tenant_is_confined_limited_logged_and_counted(daemon, path):
    def counted():
        found = re.search(r'requests_total{status="429"} (\d+)', daemon.get("/metrics").text)
        return int(found[1]) if found else 0

    name, body, before = path.rpartition("/")[2], BODIES[path] | LETTERS, counted()
    key = daemon.post("/admin/keys", {"name": name, "adapters": "a", "max_concurrent": 1}).ok()
    tenant, headers = daemon.tcp(), {"x-api-key": key["key"], "X-Request-Id": name}
    assert tenant.post(path, body).status == 401
    assert tenant.post(path, body | {"model": "b"}, headers).status == 404
    with daemon.workers_paused():
        call = tenant.stream(path, body | {"model": "a"}, headers)
        wait_until(lambda: any(map(daemon.status()["requests"].get, ("running", "waiting"))), "it")
        refused = tenant.post(path, body, headers)
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        call.close()
    line = f'request id={name} route={path} status=499 key={name} adapter="a@1"'
    wait_until(lambda: line in daemon.log, "the hang-up to cancel the request")
    assert counted() == before + 1


@pytest.mark.parametrize("script", [CALL, ANSWER], ids=["call", "answer"])
def test_a_model_that_has_tools_and_a_schema_chooses_between_them(daemon, path, script):
    form = {"type": "json_schema", "name": "n", "schema": {"const": "Done"}}
    fields = {
        "/v1/responses": {"tools": [ORDER | {"type": "function"}], "text": {"format": form}},
        "/v1/messages": {
            "tools": [{"name": "order", "input_schema": SCHEMA}],
            "output_config": {"format": form},
        },
    }
    body = BODIES[path] | fields[path] | saying(*script)
    body |= {"max_tokens": 20, "reasoning_effort": "none"}
    # Unless its script has the call, it likes the answer's quote best of all that may come.
    leanings = {str(ord('"')): 30, str(FIRST_PIECE + PIECES.index(CALL[0])): -100}
    body["logit_bias"] = leanings | {str(ord("<")): -100} | body["logit_bias"]
    reply = daemon.post(path, body).ok()
    [part] = reply.get("output") or reply["content"]
    if script is CALL:
        assert (part.get("input") or json.loads(part["arguments"])) == {"boxes": 9}
    else:
        assert part.get("content", [part])[0]["text"] == '"Done"'
