"""s3:// sources, from a mock that checks signatures and from SeaweedFS if it is installed."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from tests.support.daemon import wait_until
from tests.support.loractl import Loractl
from tests.support.mocks.aws import KEY, REGION, SECRET, Key, MockAws

PREFIX = "runs/sql v1+é"
SOURCE = f"s3://bucket/{PREFIX}"


def objects_of(folder):
    return {f"/bucket/{PREFIX}/{path.name}": path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def mock(tiny):
    with MockAws() as server:
        server.objects = objects_of(tiny.adapter("a"))
        yield server


@pytest.fixture
def start(serve, tiny):
    def run(port, *flags, **variables):
        environment = {
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}/",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": "",
            "AWS_REGION": REGION,
            "HF_HUB_OFFLINE": "1",
            "HF_TOKEN": "hf_secret",
            "no_proxy": "127.0.0.1",
        }
        return Loractl(serve(tiny.model(), *flags, environment=environment | variables))

    return run


def check_imports(start, port, tiny):
    ctl = start(port)
    assert (
        ctl.json("add", "sql", f"{SOURCE}/")["digest"]
        == ctl.json("check", tiny.adapter("a"))["digest"]
    )
    for missing in "s3://bucket/runs/other", "s3://absent/x":
        assert "check the bucket and the prefix" in ctl.refused("add", "x", missing)
    assert not list((ctl.daemon.state / "staging").iterdir())
    assert SECRET not in ctl.daemon.log
    assert "denied access" in start(port, AWS_SECRET_ACCESS_KEY="wrong").refused("add", "x", SOURCE)


def test_an_import_is_signed_and_equals_the_local_one(start, mock, tiny):
    mock.labels = dict.fromkeys(mock.objects, {"Content-Encoding": "aws-chunked"})
    check_imports(start, mock.server_port, tiny)
    assert "hf_secret" not in "".join(map(str, mock.seen))


def test_a_download_stops_once_it_has_passed_the_stores_bound(start, mock):
    weights = f"/bucket/{PREFIX}/adapter_model.safetensors"
    mock.objects[weights] = bytes(4 << 20)
    mock.cuts[weights] = 2 << 20  # A download that got this far would be tried again.
    ctl = start(mock.server_port, "--store-size", "1M", "--auto-import", "s3://bucket/*")
    reply = ctl.daemon.post("/v1/completions", {"model": SOURCE, "prompt": "a"})
    assert "at least 1.0 MiB, but --store-size is 1.0 MiB" in reply.text
    assert len(mock.seen) == 2 and not list((ctl.daemon.state / "staging").iterdir())


def test_a_broken_download_starts_over_and_a_refusal_is_not_a_missing_file(start, mock, tiny):
    mock.keys[KEY] = Key("static", session="session")
    ctl = start(mock.server_port, AWS_SESSION_TOKEN="session")
    mock.cuts[f"/bucket/{PREFIX}/adapter_model.safetensors"] = 1000
    assert ctl.json("check", SOURCE)["digest"] == ctl.json("check", tiny.adapter("a"))["digest"]
    assert not mock.cuts
    assert "x-amz-security-token" in mock.seen[0]["Authorization"]

    weights = f"/bucket/{PREFIX}/adapter_model.safetensors"
    mock.after[weights] = lambda: mock.objects.update(
        {f"/bucket/{PREFIX}/adapter_config.json": b"{}"}
    )
    assert "adapter_config.json was replaced during the import" in ctl.refused("add", "x", SOURCE)
    mock.objects = objects_of(tiny.adapter("a"))
    for status, message in (403, "s3:ListBucket"), (307, "AWS_REGION"):
        mock.objects[f"/bucket/{PREFIX}/tokenizer.json"] = status
        assert message in ctl.refused("check", SOURCE)
    for source in "s3://", "s3://bucket/../other", "s3://bucket?x/y":
        assert "not s3://BUCKET/PREFIX" in ctl.refused("check", source)


@pytest.mark.parametrize(("glob", "status"), [("s3://bucket/runs/*", 200), ("*", 424)])
def test_a_request_reaches_s3_only_through_a_glob_that_names_it(start, mock, glob, status):
    daemon = start(mock.server_port, "--auto-import", glob).daemon
    for name in SOURCE, SOURCE.removeprefix("s3://"):
        parameters = {"adapter_id": name, "adapter_source": "s3", "max_new_tokens": 1}
        assert daemon.post("/generate", {"inputs": "x", "parameters": parameters}).status == status
    assert bool(mock.seen) == (status == 200)


def status_of(port, method, path, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        with suppress(OSError):
            connection.request(method, quote(path), body)
            return connection.getresponse().status
    finally:
        connection.close()


@contextmanager
def seaweedfs(folder):
    """Yields its ports by flag. It listens and talks only on loopback."""
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    with ExitStack() as held:
        ports = {
            n: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for n in names
        }
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "lorad", "credentials": credentials, "actions": ["Read", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-dir=.",
        "-s3",
        "-s3.config=s3.json",
        "-master.volumeSizeLimitMB=16",
        "-s3.port.iceberg=0",
        "-filer.localSocket=filer.sock",
        "-s3.localSocket=s3.sock",
    ]
    command = ["weed", "server", *flags, *(f"-{name}={port}" for name, port in ports.items())]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            wait_until(
                lambda: process.poll() is not None or status_of(ports["s3.port"], "GET", "/"),
                "SeaweedFS",
            )
            assert process.poll() is None
            yield ports
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's `weed` is not on the PATH")
def test_an_import_from_a_real_server(start, tiny, tmp_path):
    with seaweedfs(tmp_path) as ports:
        for path, content in objects_of(tiny.adapter("a")).items():
            assert status_of(ports["filer.port"], "PUT", f"/buckets{path}", content) == 201
        check_imports(start, ports["s3.port"], tiny)


def test_mlx_and_gguf_adapters_are_named(start, mock):
    mock.objects = {
        "/bucket/mlx/adapter_config.json": b'{"fine_tune_type": "lora", "lora_parameters": {}}',
        "/bucket/mlx/adapters.safetensors": b"tensors",
        "/bucket/sql.gguf": b"GGUF",
    }
    ctl = start(mock.server_port)
    assert "it is an MLX adapter" in ctl.refused("add", "x", "s3://bucket/mlx")
    assert "it is GGUF" in ctl.refused("add", "x", "s3://bucket/sql.gguf")
