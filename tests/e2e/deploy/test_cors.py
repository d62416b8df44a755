"""--allowed-origins: which pages a browser lets call lorad. tests/deploy asks a real one."""

import pytest

from tests.support.daemon import Daemon
from tests.support.programs import run_lorad

APP, OTHER = "https://app.example.com", "http://localhost:5173"
COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [1], "max_tokens": 1}
ALLOW = "Access-Control-Allow-"


@pytest.fixture(scope="module")
def daemon(tiny):
    flags = "--listen", "127.0.0.1:0", "--api-key", "key", "--admin-key", "admin"
    origins = f'["https://App.example.com:443/", "{OTHER}"]'
    with Daemon(tiny.model(), *flags, "--allowed-origins", origins) as running:
        yield running


def preflight(daemon, origin, names="authorization,content-type,x-session-id"):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": names}
    return daemon.request("OPTIONS", COMPLETIONS, None, {"Origin": origin} | asked)


def cors_headers(reply):
    return [name for name in reply.headers if name.startswith("Access-Control-")]


def test_a_preflight_needs_no_key_and_allows_what_sdks_send(daemon):
    for origin in APP, OTHER:
        reply = preflight(daemon.tcp(), origin)
        assert (reply.status, reply.headers[ALLOW + "Origin"]) == (200, origin)
        assert reply.headers[ALLOW + "Headers"] == "authorization,content-type,x-session-id"
        assert "POST" in reply.headers[ALLOW + "Methods"]
        assert ALLOW + "Credentials" not in reply.headers
    assert ALLOW + "Headers" not in preflight(daemon.tcp(), APP, "a: b").headers
    assert daemon.tcp().request("OPTIONS", COMPLETIONS).status == 501


def test_replies_streams_and_errors_can_be_read_and_keys_still_count(daemon):
    page, remote = {"Origin": APP}, daemon.tcp("key")
    replies = [
        (remote.post(COMPLETIONS, SHORT, page), 200),
        (remote.stream(COMPLETIONS, SHORT, page).reply(), 200),
        (remote.post(COMPLETIONS, b"", page | {"Content-Length": "99999999"}), 413),
        (remote.get("/nothing", page), 404),
        (remote.get("/admin/status", page), 403),
        (daemon.tcp().post(COMPLETIONS, SHORT, page), 401),
    ]
    for reply, status in replies:
        assert (reply.status, reply.headers[ALLOW + "Origin"]) == (status, APP)
        assert reply.headers["Vary"] == "Origin"
    assert "X-Request-Id" in replies[1][0].headers["Access-Control-Expose-Headers"].split(", ")


def test_other_origins_get_nothing(daemon):
    near = f"{APP}.example.org", f"{APP}:8443", "http://app.example.com", APP[:-1], "null", "*"
    for origin in near:
        asked, sent = preflight(daemon, origin), daemon.get("/version", {"Origin": origin})
        assert asked.status == 403 and "--allowed-origins" in asked.text
        assert cors_headers(asked) == cors_headers(sent) == [] and sent.headers["Vary"] == "Origin"


def test_none_is_allowed_by_default(serve, tiny):
    daemon = serve(tiny.model(), "--listen", "127.0.0.1:0")
    asked, sent = preflight(daemon, APP), daemon.get("/version", {"Origin": APP})
    assert asked.status == 403 and cors_headers(asked) == cors_headers(sent) == []

    # Nor does it run what a browser sends without a preflight.
    remote, page = daemon.tcp(), {"Origin": APP, "Content-Type": "text/plain"}
    for headers in (
        page,
        page | {"Origin": "null"},
        page | {"Content-Type": "text/plain; a=application/json"},
    ):
        reply = remote.post(COMPLETIONS, SHORT, headers)
        assert reply.status == 403 and "--allowed-origins" in reply.text
    assert daemon.get("/admin/usage").ok()["rows"] == []
    for headers in (
        {"Content-Type": "text/plain"},
        {"Origin": APP},
        page | {"Sec-Fetch-Site": "same-origin"},
    ):
        remote.post(COMPLETIONS, SHORT, headers).ok()


def test_a_page_whose_name_resolves_to_loopback_gets_nothing(serve, tiny):
    flags = "--listen", "127.0.0.1:0", "--allowed-origins", APP
    daemon = serve(tiny.model(), *flags, adapters=tiny.adapters("a"))
    remote, port = daemon.tcp(), daemon.port
    for name in "page.example", "localhost.example", "127.0.0.1.example", "a.localhost.example.":
        host = {"Host": f"{name}:{port}"}
        posted = remote.post(COMPLETIONS, SHORT, host | {"Origin": f"http://{name}:{port}"})
        for reply in posted, remote.get("/v1/models", host):
            assert reply.status == 403 and "Host" in reply.text
        assert remote.get("/health", host).status == 200
    assert daemon.get("/admin/usage").ok()["rows"] == []

    own = "localhost", "LocalHost", "[::1]", "gpu1", "app.localhost", "host.docker.internal"
    of_proxies = "api.example.com", f"api.example.com:{port + 1}"
    for host in *(f"{name}:{port}" for name in own), *of_proxies:
        remote.get("/v1/models", {"Host": host}).ok()
    foreign = {"Host": f"page.example:{port}"}
    remote.get("/v1/models", foreign | {"Origin": APP}).ok()
    daemon.get("/v1/models", foreign).ok()

    remote.post(COMPLETIONS, SHORT | {"model": "a"}).ok()
    assert '"a"' in remote.get("/metrics").text
    assert '"a"' not in remote.get("/metrics", foreign).text


def test_any_name_will_do_with_a_key_or_no_auth(daemon, serve, tiny):
    opened = serve(tiny.model(), "--listen", "127.0.0.1:0", "--no-auth")
    for remote in daemon.tcp("key"), opened.tcp():
        remote.get("/v1/models", {"Host": f"api.example.com:{remote.port}"}).ok()


def test_credentials_are_for_named_origins_and_never_for_all(serve, tiny):
    flags = "--cors-allow-origin", APP, "--cors-allow-origin", "*", "--allow-credentials"
    daemon = serve(tiny.model(), *flags, "--listen", "127.0.0.1:0")
    daemon.tcp().post(COMPLETIONS, SHORT, {"Origin": OTHER, "Content-Type": "text/plain"}).ok()
    named, other = preflight(daemon, APP).headers, preflight(daemon, OTHER).headers
    assert (named[ALLOW + "Origin"], named[ALLOW + "Credentials"]) == (APP, "true")
    assert (other[ALLOW + "Origin"], other[ALLOW + "Credentials"]) == ("*", None)
    assert "lets every web page use lorad" in daemon.log


@pytest.mark.parametrize(
    "value", ["example.com", f"{APP}/chat", "https://*.example.com", "null", "[1]", f"{APP}\r\nA:b"]
)
def test_what_no_browser_sends_as_an_origin_is_refused(value):
    result = run_lorad("plan", "--model", ".", "--allowed-origins", value)
    assert result.returncode == 2 and "--allowed-origins: " in result.stderr
