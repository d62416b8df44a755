"""TLS: the certificate and its reload, loractl's checks, and slow clients under it."""

import http.client
import json
import select
import shutil
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.oracle.tokenizer import START
from tests.support.daemon import TIMEOUT_S, Daemon, concurrently, wait_until
from tests.support.loractl import Loractl, check_ledger, import_path, run_loractl, serves
from tests.support.mocks.certificates import Authority
from tests.support.programs import run_lorad
from tests.support.screen import Screen

MIB = 1 << 20
COMPLETIONS = "/v1/completions"
SHORT = {"prompt": [1], "max_tokens": 1}
# Each of its tokens is 4 KB in `wordy`.
WORDY = {"prompt": [1], "logit_bias": {START: 100}, "skip_special_tokens": False}
CIPHER = "ECDHE-ECDSA-CHACHA20-POLY1305"


class Site:
    """A certificate and its key, and clients that trust it."""

    def __init__(self, authority, folder):
        self.authority, self.context = authority, authority.client_context()
        self.certificate, self.key = folder / "site.pem", folder / "site.key"
        self.flags = ["--listen", "127.0.0.1:0", "--ssl-certfile", self.certificate]
        self.flags += ["--ssl-keyfile", self.key]
        self.renew("first")

    def renew(self, name, days=2):
        self.authority.issue(self.certificate, self.key, name, days)

    def connect(self, daemon, context=None):
        """Reading raises an error if the connection ends without TLS saying so."""
        plain = socket.socket()
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        plain.settimeout(TIMEOUT_S)
        plain.connect(("127.0.0.1", daemon.port))
        context = context or self.context
        context.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
        return context.wrap_socket(plain, server_hostname="127.0.0.1", suppress_ragged_eofs=False)

    def name_shown_by(self, daemon):
        with self.connect(daemon) as client:
            return client.getpeercert()["subject"][0][0][1]

    def hello(self):
        """The first message of a handshake."""
        out = ssl.MemoryBIO()
        with suppress(ssl.SSLWantReadError):
            self.context.wrap_bio(ssl.MemoryBIO(), out, server_hostname="127.0.0.1").do_handshake()
        return out.read()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def site(authority, tmp_path_factory):
    return Site(authority, tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def wordy(tiny, tmp_path_factory):
    model = shutil.copytree(tiny.model(), tmp_path_factory.mktemp("wordy") / "model")
    vocabulary = model / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("<|start|>", "x" * 4000))
    return model


@pytest.fixture(scope="module")
def daemon(wordy, site):
    flags = "--admin-key", "admin", "--client-memory", "8M", "--ssl-ciphers", CIPHER
    with Daemon(wordy, *site.flags, *flags) as running:
        yield running


@pytest.fixture
def keep():
    """Closes what it is given when the test ends."""
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


def head(size_bytes, version="1.1"):
    return f"POST {COMPLETIONS} HTTP/{version}\r\nContent-Length: {size_bytes}\r\n\r\n".encode()


def request(body, version="1.1"):
    data = json.dumps(body).encode()
    return head(len(data), version) + data


def read_all(client):
    return b"".join(iter(lambda: client.recv(MIB), b""))


def stall(daemon, data):
    client = socket.create_connection(("127.0.0.1", daemon.port), TIMEOUT_S)
    client.sendall(data)
    return client


def is_closed(client):
    poll = select.poll()
    poll.register(client, select.POLLRDHUP)
    return bool(poll.poll(0))


# ---- Serving


def test_answers_and_keys_are_the_same_under_tls(daemon, site, peft):
    assert f"listening on https://127.0.0.1:{daemon.port}" in daemon.log
    remote = daemon.tls(site.context)
    assert serves(remote, "base", peft["base"])
    with remote.stream(COMPLETIONS, SHORT) as call:
        assert list(call.frames())[-1] == "[DONE]"
    assert remote.get("/admin/status").status == 401
    assert daemon.tls(site.context, "admin").get("/admin/status").status == 200
    with pytest.raises((ConnectionError, http.client.BadStatusLine)):
        daemon.tcp().get("/health")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tls_1_2_has_the_given_ciphers_and_nothing_older_is_spoken(daemon, site):
    context = site.authority.client_context()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with site.connect(daemon, context) as client:
        assert client.cipher()[:2] == (CIPHER, "TLSv1.2")
    context.set_ciphers("ALL:@SECLEVEL=0")
    context.minimum_version, context.maximum_version = ssl.TLSVersion.TLSv1, ssl.TLSVersion.TLSv1_1
    with pytest.raises(ssl.SSLError, match="ALERT_PROTOCOL_VERSION"):
        site.connect(daemon, context)


def test_requests_sent_ahead_are_answered_and_the_end_is_announced(daemon, site, keep):
    client = keep(site.connect(daemon))
    padded = json.dumps(SHORT).encode().ljust(100_000)
    client.sendall(
        request(SHORT) + head(len(padded)) + padded + request(SHORT | {"stream": True}, "1.0")
    )
    replies = read_all(client)
    assert replies.count(b"HTTP/1.1 200") == 3 and replies.endswith(b"data: [DONE]\n\n")


def test_loractl_verifies_the_issuer_and_the_name(daemon, site):
    def status(url, *flags, **variables):
        environment = {"LORAD_ADMIN_KEY": "admin", "no_proxy": "*"} | variables
        result = run_loractl("--url", f"{url}:{daemon.port}", *flags, environment=environment)
        return result.returncode, result.stderr

    root, url = str(site.authority.root), "https://127.0.0.1"
    assert (
        status(url, "status", "--cacert", root)
        == status(url, "status", LORAD_CACERT=root)
        == (0, "")
    )
    for (found, message), wanted, words in [
        (status(url, "status"), 1, "issuer certificate"),
        (status("https://localhost", "status", "--cacert", root), 1, "name 'localhost'"),
        (status(url, "status", "--cacert", site.key), 1, "not a readable file of certificates"),
        (status("http://127.0.0.1", "status"), 3, "use https://"),
    ]:
        assert found == wanted and words in message, message


@pytest.mark.plain_build
def test_the_console_and_apply_trust_the_same_ca(daemon, site, tiny, tmp_path):
    url = f"https://127.0.0.1:{daemon.port}"
    trust = {"LORAD_ADMIN_KEY": "admin", "LORAD_CACERT": str(site.authority.root), "no_proxy": "*"}
    with Screen(url, 100, 30, **trust) as screen:
        screen.wait_for("live")
        import_path(daemon, "newcomer", tiny.adapter("a"))
        screen.wait_for("newcomer")
    (tmp_path / "catalog.json").write_text(Loractl(daemon)("export"))
    for variables, status in (trust, 0), (trust | {"LORAD_CACERT": ""}, 1):
        result = run_loractl("apply", tmp_path / "catalog.json", url, environment=variables)
        assert result.returncode == status, result.stdout + result.stderr
    assert "can't be trusted" in result.stdout + result.stderr


# ---- The certificate


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile k", "--ssl-keyfile needs --ssl-certfile"),
        ("--enable-ssl-refresh", "--enable-ssl-refresh needs --ssl-certfile"),
        ("--ssl-certfile c", "--ssl-certfile needs --listen"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs: '2' is not supported"),
        ("--ssl-ca-certs c", "--ssl-ca-certs: 'c' is not supported"),
    ],
)
def test_no_flag_for_tls_is_ignored(flags, message):
    result = run_lorad("plan", "--model", ".", *flags.split())
    assert result.returncode == 2 and message in result.stderr, result.stderr


def test_a_bad_certificate_stops_the_start(tiny, site):
    log = Daemon(tiny.model(), *site.flags[:4]).refusal()
    assert f"{site.certificate} holds no private key" in log and "listening on" not in log


def test_a_reload_drops_nobody_and_keeps_the_old_for_a_bad_one(
    serve, tiny, authority, tmp_path, keep
):
    site = Site(authority, tmp_path)
    daemon = serve(tiny.model(), *site.flags)
    old_key = site.key.read_text()

    def reload():
        before = daemon.log.count("certificate, valid until")
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: daemon.log.count("certificate, valid until") > before, "the reload")
        return daemon.log.rpartition("certificate, valid until")[2]

    idle = keep(site.connect(daemon))
    with daemon.workers_paused(until_requests=1):
        call = keep(daemon.tls(site.context).stream(COMPLETIONS, SHORT))
        site.renew("second")
        assert site.name_shown_by(daemon) == "first"
        reload()
        assert site.name_shown_by(daemon) == "second"
    idle.sendall(request(SHORT))
    assert list(call.frames())[-1] == "[DONE]" and idle.recv(12) == b"HTTP/1.1 200"

    site.renew("third")
    chain, key = site.certificate.read_text(), site.key.read_text()
    lock = ["openssl", "pkey", "-aes128", "-passout", "pass:secret"]
    for certificate_text, key_text, words in [
        (chain, old_key, "is not that of the first certificate"),
        (chain[:-100], key, "is not a usable certificate"),
        (chain, subprocess.check_output(lock, input=key, text=True), "has a passphrase"),
    ]:
        site.certificate.write_text(certificate_text)
        site.key.write_text(key_text)
        assert words in reload()
    site.key.unlink()
    assert "No such file" in reload()
    site.renew("expired", days=-1)
    assert "expired on" in reload() and site.name_shown_by(daemon) == "second"

    site.renew("windows")
    for path in site.certificate, site.key:
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    reload()
    assert site.name_shown_by(daemon) == "windows"


@pytest.mark.plain_build
def test_with_refresh_a_replaced_file_needs_no_signal(serve, tiny, authority, tmp_path):
    site, both = Site(authority, tmp_path), tmp_path / "both.pem"
    both.write_text(site.key.read_text() + site.certificate.read_text())
    daemon = serve(tiny.model(), *site.flags[:3], both, "--enable-ssl-refresh")
    site.renew("second")
    both.write_text(site.key.read_text() + site.certificate.read_text())
    wait_until(lambda: "reloaded the certificate" in daemon.log, "the reload")
    assert site.name_shown_by(daemon) == "second"


# ---- Slow clients


@pytest.mark.plain_build
def test_a_stalled_handshake_request_or_reader_is_timed_out(serve, wordy, site, keep):
    daemon = serve(wordy, *site.flags, "--client-timeout", 1)
    with daemon.workers_paused():
        patient = daemon.tls(site.context).send("POST", COMPLETIONS, SHORT)
        stalled = [keep(stall(daemon, site.hello()[:size])) for size in (0, 20, None)]
        stalled.append(keep(site.connect(daemon)))
        stalled[-1].sendall(head(10))
        trickling = keep(stall(daemon, b"\x16\x03\x01\x3f\xff"))  # the start of a long record
        with pytest.raises(ConnectionError):
            wait_until(lambda: not trickling.send(b"\x01"), "it to be dropped", timeout_s=20)
        wait_until(lambda: all(map(is_closed, stalled)), "all to be closed", timeout_s=20)
    assert patient.reply().status == 200

    reader = keep(site.connect(daemon))
    reader.sendall(request(WORDY | {"max_tokens": 100, "n": 16}))
    assert reader.recv(12) == b"HTTP/1.1 200"
    established = f":{daemon.port:04X} 0100007F:{reader.getsockname()[1]:04X} 01 "
    assert established in Path("/proc/net/tcp").read_text()
    wait_until(lambda: established not in Path("/proc/net/tcp").read_text(), "it to be dropped")
    with pytest.raises(ssl.SSLError, match="EOF"):
        read_all(reader)


def test_the_bound_on_connections_counts_handshakes(serve, tiny, site, keep):
    daemon = serve(tiny.model(), *site.flags, "--client-memory", "256K", "--log-level", "debug")
    remote = daemon.tls(site.context)
    stalled = [keep(stall(daemon, site.hello()[:size])) for size in [0, 20] * 4 + [None] * 4]
    assert remote.get("/health").status == 200
    assert all(map(is_closed, stalled[:8])) and any(map(is_closed, stalled[8:]))
    for client in stalled:
        client.close()

    statuses = concurrently(lambda _: remote.post(COMPLETIONS, SHORT).status, range(12))
    assert {200} <= set(statuses) <= {200, 429}

    before = daemon.log.count(f"POST {COMPLETIONS}")
    with daemon.workers_paused():
        calls = [remote.send("POST", COMPLETIONS, SHORT) for _ in range(4)]
        wait_until(lambda: daemon.log.count(f"POST {COMPLETIONS}") == before + 4, "all to arrive")
        with site.connect(daemon) as late:
            refusal = read_all(late)
        calls.pop().close()
        wait_until(lambda: "status=499" in daemon.log, "a connection to be free")
    assert refusal.startswith(b"HTTP/1.1 429") and b"4 connections" in refusal
    assert [call.reply().status for call in calls] == [200] * 3


def test_the_largest_unfinished_body_gives_way(daemon, site, keep):
    modest, large = keep(site.connect(daemon)), keep(site.connect(daemon))
    body = json.dumps(SHORT).encode().ljust(MIB)
    modest.sendall(head(len(body)) + body[:-1])
    large.sendall(head(30 * MIB) + bytes(12 * MIB))
    refusal = read_all(large)
    assert refusal.startswith(b"HTTP/1.1 429") and b"(--client-memory)" in refusal
    modest.sendall(body[-1:])
    assert modest.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(("data", "status"), [(head(40 * MIB), b"413"), (b"hello\r\n\r\n", b"400")])
def test_what_is_no_request_gets_its_error_at_once(daemon, site, keep, data, status):
    client = keep(site.connect(daemon))
    client.sendall(data)
    start, _, body = read_all(client).partition(b"\r\n\r\n")
    assert start[9:12] == status and json.loads(body)["error"]["code"] == int(status)


def test_a_client_far_ahead_of_its_reply_is_not_read(daemon, site, keep):
    client = keep(site.connect(daemon))
    with daemon.workers_paused():
        client.sendall(request(SHORT))
        client.settimeout(0.2)
        with pytest.raises(TimeoutError):
            for _ in range(30):
                client.sendall(bytes(MIB))
    client.settimeout(TIMEOUT_S)
    assert client.recv(12) == b"HTTP/1.1 200"


def test_a_reader_that_stalls_is_cut_off_and_can_tell(daemon, site, keep):
    client = keep(site.connect(daemon))
    body = WORDY | {"max_tokens": 200, "n": 32, "logprobs": 0, "stream": True}
    client.sendall(request(body | {"request_id": "stall"}, "1.0"))
    wait_until(lambda: f"id=stall route={COMPLETIONS} status=499" in daemon.log, "it to end")
    check_ledger(daemon)
    with pytest.raises(ssl.SSLError, match="EOF"):
        read_all(client)


def test_a_client_that_closes_its_side_gets_a_finished_reply(daemon, site, keep):
    client = keep(site.connect(daemon))
    body = WORDY | {"max_tokens": 100, "n": 16, "request_id": "half"}
    client.sendall(request(body))
    with http.client.HTTPResponse(client) as response:
        response.begin()
        socket.socket.shutdown(client, socket.SHUT_WR)  # The subclass's would end TLS here too.
        daemon.status()  # The loop sees that before it answers this.
        assert len(response.read()) > 6_000_000


@pytest.mark.parametrize("politely", [False, True])
def test_a_hang_up_cancels_the_request(daemon, site, politely):
    name, before = f"gone-{politely}", daemon.status()["totals"]["generated_tokens"]
    with daemon.workers_paused(), site.connect(daemon) as client:
        client.sendall(request(SHORT | {"max_tokens": 200, "request_id": name}))
        wait_until(lambda: any(daemon.status()["requests"].values()), "it to arrive")
        if politely:
            client.setblocking(False)
            with suppress(ssl.SSLError):
                client.unwrap()
        else:
            client.close()
        daemon.status()  # The loop sees the hang-up before it answers this.
    wait_until(lambda: f"id={name} route={COMPLETIONS} status=499" in daemon.log, "it to end")
    check_ledger(daemon)
    assert daemon.status()["totals"]["generated_tokens"] - before <= 2
