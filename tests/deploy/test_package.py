"""The packages of `make deb`, and an installed clone. `make test-package` runs this.

It compiles everything again and downloads the demo's model, so it is not in `make test`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.oracle.cases import DEMO_ADAPTERS, DEMO_MODEL, read_expected
from tests.support.daemon import BUILD, ROOT

pytestmark = pytest.mark.timeout(3600)

# The source names no copyright holder.
KNOWN_TAGS = {"copyright-without-copyright-notice"}


def run(*command: str | Path, folder: Path = ROOT) -> str:
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def package(name: str) -> Path:
    (found,) = BUILD.glob(f"{name}_*.deb")
    return found


def check_demo(prefix: Path) -> None:
    demo = run(
        sys.executable, prefix / "share/lorad/demo/demo.py", prefix / "bin/lorad", folder=prefix
    )
    expected = read_expected("demo", DEMO_ADAPTERS.values())
    for name in DEMO_ADAPTERS:
        assert f" {name} {expected[name]['answer']} " in " ".join(demo.split())


def test_lintian_finds_nothing_new() -> None:
    report = run("lintian", "--fail-on", "error", package("lorad"), *BUILD.glob("lorad-*.deb"))
    assert set(re.findall(r"^[EW]: \S+ (\S+)", report, re.MULTILINE)) <= KNOWN_TAGS, report


def test_the_cpu_package_needs_no_cuda_and_serves_the_demo(tmp_path: Path) -> None:
    needs = run("dpkg-deb", "--field", package("lorad"), "Depends", "Recommends")
    assert "libsqlite3" in needs
    assert not re.search("cuda|cublas|nvidia|nccl", needs)
    run("dpkg-deb", "--extract", package("lorad"), tmp_path)
    assert os.listdir(tmp_path / "usr/libexec/lorad") == ["lorad-cpu"]
    assert (tmp_path / "usr/share/doc/lorad/CHANGELOG.md").is_file()
    check_demo(tmp_path / "usr")


@pytest.mark.skipif(not any(BUILD.glob("lorad-cuda_*.deb")), reason="nvcc was not found")
def test_the_cuda_package_has_a_worker_that_lorad_finds(tmp_path: Path) -> None:
    version = run("dpkg-deb", "--field", package("lorad"), "Version").strip()
    assert f"lorad (= {version})" in run("dpkg-deb", "--field", package("lorad-cuda"), "Depends")
    for name in ("lorad", "lorad-cuda"):
        run("dpkg-deb", "--extract", package(name), tmp_path)
    plan = run(tmp_path / "usr/bin/lorad", "plan", "--model", DEMO_MODEL)
    assert re.search(r"Device +(cuda:0|cpu \(no GPU was found)", plan)


def test_an_installed_clone_serves_the_demo_once_the_clone_is_gone(tmp_path: Path) -> None:
    run("git", "clone", "--depth=1", ROOT.as_uri(), tmp_path / "clone")
    run("make", "install", "NVCC=", f"PREFIX={tmp_path}/prefix", folder=tmp_path / "clone")
    shutil.rmtree(tmp_path / "clone")
    check_demo(tmp_path / "prefix")
