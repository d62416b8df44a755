"""Completion: what the programs offer, and what real shells make of it."""

import os
import re
import select
import shlex
import subprocess

import pytest

from tests.support.daemon import BUILD, ROOT, Daemon, wait_until
from tests.support.loractl import admin, import_path
from tests.support.programs import run_lorad

SCRIPTS = ROOT / "docs/deploy/completion"
FILES = ""
AWKWARD = ["a $(echo b) 'c' *", "k:v=w", "team/Légal notes", "x\\y"]
NAMES = sorted([*AWKWARD, "sql", "squad"])


@pytest.fixture(scope="module")
def daemon(tiny, plain):
    with Daemon(tiny.model()) as daemon:
        for name in NAMES:
            import_path(daemon, name, plain["r1"])
        import_path(daemon, "sql", plain["r5"])
        admin(daemon, "keys", name="acme", adapters="*")
        yield daemon


def offered(line, socket):
    """For a line that ends at the cursor."""
    program, *words = line.split(" ")
    environment = {"LORAD_SOCKET": str(socket)}
    result = run_lorad("--complete", *words, program=BUILD / program, environment=environment)
    assert (result.returncode, result.stderr) == (0, "")
    return [line.partition("\t")[0] for line in result.stdout.splitlines()]


def test_all_that_the_help_lists_is_offered(tmp_path):
    def listed(program, pattern, *words):
        text = run_lorad(*words, "--help", program=BUILD / program).stdout
        return re.findall(pattern, text.partition("Examples")[0], re.MULTILINE)

    option, socket = r"^  (?:-\w, )?(--[a-z0-9-]+)", tmp_path / "none"
    assert offered("lorad plan --", socket) == listed("lorad", option)
    assert offered("loractl ", socket) == listed("loractl", r"^  ([a-z]+) ")
    everywhere = listed("loractl", option)
    assert offered("loractl ls -", socket) == everywhere + listed("loractl", option, "ls")


def test_values_and_operands_are_offered_where_they_fit(daemon):
    expected = {
        "lorad pl": ["plan"],
        "lorad --js": [],
        "lorad --dtype f": ["f32", "f16"],
        "lorad --device=c": ["--device=cpu", "--device=cuda"],
        "lorad --threads ": [],
        "lorad --state ": [FILES],
        "lorad --lora-modules a=b c=": [FILES],
        "loractl show ": NAMES,
        "loractl show sql ": [],
        "loractl pin --timeout 5 sql sq": ["sql", "squad"],
        "loractl promote sql@": ["sql@1", "sql@2"],
        "loractl add sql ": [FILES],
        "loractl add -r ": [FILES],
        "loractl evict sql --to ": ["host", "disk"],
        "loractl evict sql --to=d": ["--to=disk"],
        "loractl ls -n ": [],
        "loractl set ": ["adapter-memory-fraction"],
        "loractl key ": ["add", "set", "ls", "rm"],
        "loractl key rm ": ["acme"],
        "loractl usage --key ": ["acme"],
        "loractl usage --by ": ["key", "adapter", "day"],
        f"loractl --socket {daemon.folder}/none show ": [],
    }
    assert {line: offered(line, daemon.socket) for line in expected} == expected


SHELLS = {
    "bash": (["bash", "--norc", "--noprofile"], f"source {shlex.quote(str(SCRIPTS))}/lorad.bash"),
    "zsh": (
        ["zsh", "-f"],
        f"fpath+=({shlex.quote(str(SCRIPTS))}); autoload compinit; compinit -uD",
    ),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_a_tab_in_a_real_shell_gives_the_exact_argument(daemon, shell, tmp_path):
    typed = {
        "loractl sho\t": "show",
        "loractl show a\t": AWKWARD[0],
        "loractl show a\\ \\$\t": AWKWARD[0],
        "loractl show 'a $\t": AWKWARD[0],
        "loractl show k:v=\t": AWKWARD[1],
        'loractl show "team/L\t': AWKWARD[2],
        "loractl show x\t": AWKWARD[3],
        "loractl promote squad@\t": "squad@1",
        "lorad --dtype=b\t": "--dtype=bf16",
        "lorad --lora-modules a=./only\t": "a=./only-file",
    }
    # Stand-ins note their last argument, and leave completing to the real programs.
    (tmp_path / "only-file").touch()
    for program in ("lorad", "loractl"):
        (tmp_path / program).write_text(
            f'#!/bin/sh\n[ "$1" = --complete ] && exec {shlex.quote(str(BUILD / program))} "$@"\n'
            'for last; do :; done; printf "%s\\n" "$last" >>arguments\n'
        )
        (tmp_path / program).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "LC_ALL": "C.UTF-8",
        "TERM": "xterm",
        "LORAD_SOCKET": str(daemon.socket),
    }
    command, setup = SHELLS[shell]
    keyboard, terminal = os.openpty()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen(["setsid", "-c", *command], cwd=tmp_path, env=environment, **pipes)
    screen = bytearray()

    def prompts():
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 4096))
        return set(map(int, re.findall(rb"<ready (\d+)>", screen)))

    try:
        for count, line in enumerate([setup, *typed]):
            os.write(keyboard, f"{line}\nPS1='<ready '{count}'>'\n".encode())
            wait_until(lambda count=count: count in prompts(), f"{shell} to run {line!r}")
    finally:
        print(screen.decode(errors="replace"))
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    assert (tmp_path / "arguments").read_text().splitlines() == list(typed.values())
