import gc
import os
import shutil
from contextlib import ExitStack

import pytest

from tests.oracle.cases import plain_adapters, read_expected
from tests.oracle.tiny import Tiny
from tests.support.daemon import BUILD, Daemon
from tests.support.mocks.hub import MockHub

# The clients' packages make millions of objects, which each full collection would walk again.
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_aws_account():
    """No program that a test starts finds the developer's keys, or an issuer of them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
            patch.delenv(name)
        for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
            patch.setenv(name, os.devnull)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Seeded checkpoints and adapters: `tiny.model()`, `tiny.adapter("a")`."""
    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def serve():
    """Starts daemons, with Daemon's arguments, that stop when the test ends."""
    with ExitStack() as running:
        yield lambda *arguments, **options: running.enter_context(Daemon(*arguments, **options))


@pytest.fixture(scope="session")
def plain(tiny):
    """The folders of `tiny.model()`'s adapters for which PEFT's answers are recorded."""
    return plain_adapters(tiny, "llama3")


@pytest.fixture(scope="session")
def peft(tiny, plain):
    """Those answers, by the same names."""
    return read_expected("llama3", [tiny.model(), *plain.values()])


@pytest.fixture
def hub():
    with MockHub() as running:
        yield running


@pytest.fixture
def installed(tmp_path):
    """lorad in a folder of its own, beside a lorad-cuda that is the given shell script."""
    shutil.copy(BUILD / "lorad", tmp_path)
    (tmp_path / "lorad-cpu").symlink_to(BUILD / "lorad-cpu")

    def install(script):
        if script:
            (tmp_path / "lorad-cuda").write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "lorad-cuda").chmod(0o755)
        return tmp_path / "lorad"

    return install
