import pytest

from tests.support.agent import write_model
from tests.support.daemon import Daemon


@pytest.fixture(scope="module")
def daemon(tiny, tmp_path_factory):
    """The scripted model, on TCP with the keys `sesame`, `other` and `admin`."""
    model = write_model(tiny, tmp_path_factory.mktemp("agent") / "model")
    flags = ["--listen", "127.0.0.1:0", "--api-key", "sesame", "other", "--admin-key", "admin"]
    with Daemon(model, *flags, adapters=tiny.adapters("ab")) as running:
        yield running
