"""Starting and stopping: the socket, readiness, refusals and the drain."""

import fcntl
import json
import os
import re
import select
import shutil
import signal
import stat

import pytest

from tests.support.daemon import Daemon, wait_until
from tests.support.loractl import run_loractl
from tests.support.mocks.hub import Fault, MockHub
from tests.support.programs import run_lorad

COMPLETIONS = "/v1/completions"
LONG = {"prompt": [1, 2, 3], "max_tokens": 300, "ignore_eos": True}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_stale_socket_is_replaced_and_a_live_one_is_not(tiny, serve):
    daemon = serve(tiny.model())
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o660
    assert "in use" in Daemon(tiny.model(), "--socket", daemon.socket).refusal()
    assert daemon.get("/health").status == 200

    daemon.kill()
    assert daemon.socket.exists()
    daemon.start()
    daemon.process.send_signal(signal.SIGINT)
    assert daemon.wait() == 0
    assert not daemon.socket.exists()


def test_a_daemon_leaves_a_socket_that_has_replaced_its_own(tiny, serve):
    first = serve(tiny.model())
    first.socket.unlink()
    second = serve(tiny.model(), "--socket", first.socket)
    first.stop()
    assert second.get("/health").status == 200


def test_a_log_that_nobody_reads_loses_lines_and_stops_nothing(tiny):
    daemon = Daemon(tiny.model())
    os.mkfifo(pipe := daemon.folder / "pipe")
    daemon.command = ["sh", "-c", f'exec "$@" 2>{pipe}', "sh", *daemon.command]
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 8192)
        with daemon:
            for number in range(40):
                daemon.complete([1], max_tokens=1, request_id=f"unread-{number}")
            kept = reader.read().count(b"id=unread-")
            daemon.complete([1], max_tokens=1, request_id="read")
            assert re.search(rb"dropped %d lines.*\n.* id=read " % (40 - kept), reader.read())


def test_nor_does_a_terminal_that_nobody_reads(tiny):
    daemon, ends = Daemon(tiny.model(), "--log-level", "debug"), os.openpty()
    daemon.command = ["sh", "-c", f'exec "$@" 2>{os.ttyname(ends[1])}', "sh", *daemon.command]
    with open(ends[0], "rb", buffering=0) as reader, open(ends[1]), daemon:
        # A read gives 4 KiB, which the health checks of a slow start would fill.
        while select.select([reader], [], [], 0.05)[0]:
            reader.read(1 << 20)
        for _ in range(60):
            assert daemon.get("/" + "x" * 3000).status == 404
        assert b"xxx" in reader.read(1 << 20)


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
def test_a_broken_link_among_the_bases_files_is_refused(tiny, tmp_path, name):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to("../blobs/gone")
    assert f"{name} is a link to a file that is missing" in Daemon(model).refusal()


def test_a_file_at_the_sockets_path_is_left_alone(tiny, tmp_path):
    (tmp_path / "s").write_text("precious")
    assert "not a socket" in Daemon(tiny.model(), "--socket", tmp_path / "s").refusal()
    assert (tmp_path / "s").read_text() == "precious"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen", "0.0.0.0:0"], "give --api-key, or --no-auth"),
        (["--listen", "8000"], "not HOST:PORT"),
        (["--admin-group", "no-such-group"], "there is no group"),
        (["--model", "./no/such/folder"], "there is no such folder"),
        (["--pool-size", "1K"], "raise --pool-size"),
        (["--pool-size", "1M", "--max-model-len", 2048], "lower --max-model-len"),
        (["--chat-template", "./no/such/file"], "--chat-template"),
        (["--chat-template", "{% if %}"], "--chat-template"),
        (["--rope-scaling", "{"], "rope"),
    ],
)
def test_what_cannot_work_stops_start_up_with_the_cause(tiny, flags, message):
    assert message in Daemon(tiny.model(), *flags).refusal()


def test_an_empty_template_file_stops_start_up(tiny, tmp_path):
    (empty := tmp_path / "template.jinja").touch()
    assert "template.jinja is empty" in Daemon(tiny.model(), "--chat-template", empty).refusal()


def test_a_bad_adapter_stops_start_up_by_name(tiny):
    adapters = tiny.adapters("ab") | {"foreign": tiny.adapter("a", "qwen3")}
    assert "error: --lora-modules foreign: " in Daemon(tiny.model(), adapters=adapters).refusal()


def test_a_model_without_a_tokenizer_is_refused(tiny, tmp_path):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    (model / "tokenizer.json").unlink()
    assert "tokenizer" in Daemon(model).refusal().splitlines()[-1]


@pytest.fixture
def downloading(tiny, tmp_path):
    """A hub, and a daemon that is held up in fetching its model from there."""
    with MockHub() as hub:
        hub.publish("org/base", files_of(tiny.model()))
        hub.inject("safetensors", Fault(hold_after=10))
        daemon = Daemon("org/base", environment=hub.environment(tmp_path))
        try:
            daemon.launch()
            wait_until(lambda: any("safetensors" in r.target for r in hub.requests), "a download")
            yield hub, daemon
        finally:
            daemon.close()


def test_health_is_503_until_a_hub_model_is_ready_and_a_restart_needs_no_hub(downloading):
    hub, daemon = downloading
    assert daemon.get("/health").status == daemon.post(COMPLETIONS, LONG).status == 503
    assert daemon.get("/version").status == 200
    hub.release()
    wait_until(lambda: daemon.get("/health").status == 200, "readiness")
    first = daemon.complete("Hi")["choices"]

    daemon.stop()
    requests = len(hub.requests)
    assert daemon.start().complete("Hi")["choices"] == first
    assert len(hub.requests) == requests


@pytest.mark.parametrize(
    ("change", "refusal"),
    [({"head_dim": 20}, "use --device cpu"), ({"model_type": "bloom"}, "is not supported")],
)
def test_a_model_is_refused_before_its_weights_are_downloaded(
    tiny, installed, tmp_path, change, refusal
):
    files = files_of(tiny.model())
    config = json.loads(files["config.json"]) | change
    cards = {"devices": [{"name": "big", "memory_bytes": 80 << 30}]}
    with MockHub() as hub:
        hub.publish("org/base", files | {"config.json": json.dumps(config).encode()})
        daemon = Daemon("org/base", "--device", "auto", environment=hub.environment(tmp_path))
        daemon.command[0] = installed(f"echo '{json.dumps(cards)}'")
        assert refusal in daemon.refusal()
        assert not any("safetensors" in request.target for request in hub.requests)


def test_a_signal_ends_start_up(downloading):
    _, daemon = downloading
    daemon.stop()
    assert not daemon.socket.exists()


def test_sigterm_refuses_new_requests_and_lets_running_ones_finish(tiny, serve):
    daemon = serve(tiny.model())
    with daemon.workers_paused():
        plain, stream = daemon.send("POST", COMPLETIONS, LONG), daemon.stream(COMPLETIONS, LONG)
        wait_until(lambda: sum(daemon.status()["requests"].values()) == 2, "both to arrive")
        daemon.process.terminate()
        wait_until(lambda: daemon.get("/health").status == 503, "readiness to drop")
        assert daemon.post(COMPLETIONS, LONG).status == 503
    with stream:
        assert len(list(stream.events())) == 300
    assert plain.reply().ok()["usage"]["completion_tokens"] == 300
    assert daemon.wait() == 0


def test_past_the_drain_timeout_a_stream_ends_with_an_error(tiny, serve):
    daemon = serve(tiny.model(), "--drain-timeout", 0)
    with daemon.stream(COMPLETIONS, LONG | {"max_tokens": 2000, "n": 16}) as call:
        frames = call.frames()
        next(frames)
        daemon.process.terminate()
        *_, error, last = frames
    assert '"code":503' in error
    assert last == "[DONE]"
    assert daemon.wait() == 0
    assert re.search(r"status=503 replica=(cpu|cuda:0) ", daemon.log)  # after its engine has gone


def test_variables_may_end_as_lines_of_a_file_do(serve, tiny):
    saved = {"LORAD_ADMIN_KEY": "rule\n", "LORAD_LISTEN": "127.0.0.1:0\r", "LORAD_API_KEY": "\r"}
    daemon = serve(tiny.model(), environment=saved | {"LORAD_MAX_MODEL_LEN": "99\r\n"})
    url = re.search(r"listening on (http://\S+)", daemon.log)[1]
    client = {"LORAD_URL": f"{url}\r", "LORAD_ADMIN_KEY": "rule"}
    assert "up to 99 tokens" in run_loractl("status", environment=client).stdout


def test_a_misspelt_variable_gets_a_warning_without_its_value(tiny):
    others = {"LORAD_URL": "x", "LORAD_PORT": "1", "LORAD_SERVICE_HOST": "x", "LORAD_THREADS": "1"}
    result = run_lorad(
        "plan", "--model", tiny.model(), environment=others | {"LORAD_APIKEY": "secret"}
    )
    (warning,) = [line for line in result.stderr.splitlines() if "LORAD_" in line]
    assert warning.endswith("LORAD_APIKEY is ignored; did you mean LORAD_API_KEY?")
