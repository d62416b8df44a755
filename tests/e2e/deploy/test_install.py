"""`make install`, and what it installs: programs, manual pages and the systemd unit."""

import json
import os
import re
import socket
import subprocess
from contextlib import closing

import pytest

from tests.support.daemon import BUILD, ROOT, TIMEOUT_S, Daemon
from tests.support.loractl import serves
from tests.support.programs import run_lorad


def make(*arguments):
    """On the programs as they are built, so that no test compiles anything."""
    built = ("lorad", "loractl", "lorad-cpu", "man/lorad.8", "man/loractl.1")
    old = [f"--assume-old={BUILD / name}" for name in built]
    command = ["make", "-C", ROOT, f"BUILD={BUILD}", "NVCC=", *old, *arguments]
    environment = {"PATH": os.environ["PATH"]}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def files_below(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    make("install", f"PREFIX={folder}")
    return folder


@pytest.mark.plain_build
def test_a_moved_installation_finds_its_worker_through_a_link(tiny, plain, peft, tmp_path):
    make("install", "PREFIX=/opt/lorad", f"DESTDIR={tmp_path}/staged here")
    moved = (tmp_path / "staged here/opt/lorad").rename(tmp_path / "moved")
    (tmp_path / "link").symlink_to(moved / "bin/lorad")
    daemon = Daemon(tiny.model(), adapters={"a": plain["r5"]})
    daemon.command[0] = str(tmp_path / "link")
    with daemon:
        assert serves(daemon, "a", peft["r5"])
        worker = os.readlink(f"/proc/{daemon.status()['devices'][0]['pid']}/exe")
        assert worker == str(moved / "libexec/lorad/lorad-cpu")


@pytest.mark.plain_build
def test_uninstall_removes_everything_but_changed_settings(tmp_path):
    settings = tmp_path / "etc/default/lorad"
    make("install", f"DESTDIR={tmp_path}")
    assert settings.stat().st_mode & 0o777 == 0o600
    unit = (tmp_path / "usr/local/lib/systemd/system/lorad.service").read_text()
    assert "\nEnvironmentFile=/etc/default/lorad\n" in unit
    assert "\nExecStart=/usr/local/bin/lorad\n" in unit
    make("uninstall", f"DESTDIR={tmp_path}")
    assert files_below(tmp_path) == set()

    settings.write_text("LORAD_MODEL=mine\n")
    make("install", f"DESTDIR={tmp_path}")
    make("uninstall", f"DESTDIR={tmp_path}")
    assert files_below(tmp_path) == {"etc/default/lorad"}
    assert settings.read_text() == "LORAD_MODEL=mine\n"


@pytest.mark.plain_build
def test_every_page_of_the_manual_is_installed(prefix):
    pages = {str(page.relative_to(ROOT)) for page in (ROOT / "docs").rglob("*.md")}
    assert pages - files_below(prefix / "share/doc/lorad") == set()


@pytest.mark.plain_build
@pytest.mark.parametrize("program", ["lorad", "loractl"])
def test_the_manual_page_has_the_version_and_all_that_the_help_has(prefix, program):
    def output(*arguments):
        return run_lorad(*arguments, program=prefix / "bin" / program).stdout

    (source,) = prefix.glob(f"share/man/man?/{program}.?")
    page = run_lorad("-man", "-ww", "-Tascii", "-P-cbou", source, program="groff")
    assert (page.returncode, page.stderr) == (0, "")
    text = " ".join(page.stdout.split())
    assert f"lorad {output('--version').split()[1]}" in text

    helps = [output("--help").partition("Examples")[0]]
    if program == "loractl":
        commands = re.findall(r"^  ([a-z]+) ", helps[0], re.MULTILINE)
        helps += [output(command, "--help") for command in commands]
    lines = [line for text in helps for line in re.findall(r"^ {2,6}(\S.*)", text, re.MULTILINE)]
    assert len(lines) > 50
    text = re.sub(r"(?<=\S)\| ", "|", text)  # A long list of choices is broken there.
    assert [line for line in lines if " ".join(line.split()) not in text] == []


@pytest.mark.plain_build
def test_systemd_accepts_the_unit_and_its_settings_are_options(prefix):
    unit = prefix / "lib/systemd/system/lorad.service"
    result = run_lorad("verify", "--man=no", unit, program="systemd-analyze")
    assert result.returncode == 0, result.stderr
    # It reports on the machine's own units too.
    assert "lorad.service" not in result.stdout + result.stderr

    text = unit.read_text() + (prefix / "etc/default/lorad").read_text()
    options = run_lorad("--help").stdout.split()
    for variable in re.findall(r"LORAD_(\w+)", text):
        assert f"--{variable.lower().replace('_', '-')}" in options


@pytest.mark.parametrize("abstract", [False, True])
def test_the_service_manager_hears_of_readiness_and_of_stopping(tiny, abstract):
    daemon = Daemon(tiny.model(), adapters=tiny.adapters("a"))
    path = str(daemon.folder / "notify")
    daemon.environment["NOTIFY_SOCKET"] = "@" * abstract + path
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, closing(daemon):
        manager.bind("\0" * abstract + path)
        manager.settimeout(TIMEOUT_S)
        daemon.launch()
        assert manager.recv(100) == b"READY=1"
        assert daemon.complete("Hello", model="a", max_tokens=1)["choices"]
        daemon.stop()
        assert manager.recv(100) == b"STOPPING=1"
        assert (
            manager.recv(100) == b"EXTEND_TIMEOUT_USEC=41000000"
        )  # the drain's 30 s, and the exit


def test_a_service_manager_that_cannot_be_reached_is_only_a_warning(serve, tiny):
    daemon = serve(tiny.model(), environment={"NOTIFY_SOCKET": "not-a-path"})
    assert "warning: NOTIFY_SOCKET: 'not-a-path' is not" in daemon.log


VERSION_2 = {
    "own": "0::/system.slice/lorad.service",
    "groups/system.slice/lorad.service/memory.max": "max",
    "groups/system.slice/memory.max": 512 << 20,
    "groups/system.slice/lorad.service/cpu.max": "50000 100000",
}
VERSION_1 = {
    "own": "11:cpuset:/\n10:memory:/slice/unit\n4:cpu,cpuacct:/slice/unit\n0::/slice/unit",
    "groups/memory/slice/unit/memory.limit_in_bytes": 9223372036854771712,
    "groups/memory/slice/memory.limit_in_bytes": 512 << 20,
    "groups/cpu,cpuacct/slice/unit/cpu.cfs_quota_us": -1,
    "groups/cpu,cpuacct/slice/unit/cpu.cfs_period_us": 100000,
    "groups/cpu,cpuacct/slice/cpu.cfs_quota_us": 50000,
    "groups/cpu,cpuacct/slice/cpu.cfs_period_us": 100000,
}
VERSION_1_IN_DOCKER = {
    "own": "10:memory:/docker/3f2a/inner\n4:cpuacct,cpu:/docker/3f2a",
    "groups/memory/inner/memory.limit_in_bytes": 512 << 20,
    "groups/cpu/cpu.cfs_quota_us": 100000,
    "groups/cpu/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1, VERSION_1_IN_DOCKER])
def test_the_plan_keeps_to_the_limits_of_a_unit_and_its_slice(tiny, tmp_path, files):
    """The kernel's files are replaced in a mount namespace of the test's own."""
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    mounts = 'mount --bind "$0/groups" /sys/fs/cgroup && mount --bind "$0/own" /proc/$$/cgroup'

    def confined(*command):
        script = f'{mounts} && exec "$@"'
        return run_lorad("-rm", "sh", "-c", script, tmp_path, *command, program="unshare")

    if confined("true").returncode != 0:
        pytest.skip("this machine allows no mount namespace")
    plan = ("plan", "--json", "--device", "cpu", "--model", tiny.model())
    limited = json.loads(confined(BUILD / "lorad", *plan).stdout)
    assert limited["device_memory"] == 512 << 20
    # Each thread has scratch of its own.
    assert limited["workspace"] == json.loads(run_lorad(*plan, "--threads", 1).stdout)["workspace"]
