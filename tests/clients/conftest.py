"""Keeps the frameworks on loopback. They read these variables when they are imported."""

import os
import sys

import pytest

from tests.support.agent import write_model
from tests.support.daemon import Daemon

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "LITELLM_MODE": "PRODUCTION",  # It reads no .env file then.
}
for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]

STRAYS = []


def stop_strays(event, arguments):
    host = None
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "127.0.0.1", b"127.0.0.1"):
        STRAYS.append(host)
        raise OSError(f"the tests stay on loopback, and {host!r} is not")


sys.addaudithook(stop_strays)


@pytest.fixture(autouse=True)
def nothing_leaves_loopback():
    yield
    assert STRAYS == []


@pytest.fixture(scope="session")
def url(tiny, tmp_path_factory):
    """Of the scripted model, with the adapter `a` and the key `sesame`."""
    model = write_model(tiny, tmp_path_factory.mktemp("agent") / "model")
    flags = ["--listen", "127.0.0.1:0", "--api-key", "sesame"]
    with Daemon(model, *flags, adapters=tiny.adapters("a")) as daemon:
        yield f"http://127.0.0.1:{daemon.port}"
