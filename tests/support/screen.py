"""Runs `loractl top` on a pseudo-terminal, and keeps what a terminal would show.

with Screen(daemon.socket, 100, 30) as screen:
    screen.press("2", DOWN)
    screen.wait_for("> sql")
"""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import pyte

from tests.support.daemon import BUILD, SANITIZER_REPORT

TIMEOUT_S = 30
INHERITED = re.compile("SAN_OPTIONS|^LD_LIBRARY_PATH$")

# As TERM=linux spells them. pyte lacks some of xterm's sequences.
UP, DOWN, RIGHT, LEFT = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D"
HOME, END, PAGE_UP, PAGE_DOWN = "\x1b[1~", "\x1b[4~", "\x1b[5~", "\x1b[6~"
ENTER, ESCAPE, TAB, BACKSPACE, CTRL_C = "\r", "\x1b", "\t", "\x7f", "\x03"
WHEEL_UP, WHEEL_DOWN = "\x1b[M`!!", "\x1b[Ma!!"


def pasted(text: str) -> str:
    return f"\x1b[200~{text}\x1b[201~"


class Emulator(pyte.Screen):
    """pyte has no faint attribute, so it is kept as italics, which the console never uses."""

    def select_graphic_rendition(self, *attributes: int, **_: Any) -> None:
        super().select_graphic_rendition(*(3 if each == 2 else each for each in attributes))


class Screen:
    def __init__(
        self, daemon: Path | str, width: int, height: int, *flags: str, **environment: str
    ) -> None:
        self.emulator = Emulator(width, height)
        self.stream = pyte.ByteStream(self.emulator)
        self.written = b""
        self.ours, self.theirs = os.openpty()
        self.modes_before = termios.tcgetattr(self.theirs)
        self.resize(width, height)
        kept = {name: value for name, value in os.environ.items() if INHERITED.search(name)}
        kept["NCURSES_GPM_TERMS"] = ""  # This is no Linux console, and libgpm leaks.
        # As from a shell's prompt, even if the tests run under nohup or in the background.
        launcher = ["env", "--default-signal", "setsid", "--ctty"]
        address = "--url" if "://" in str(daemon) else "--socket"
        self.process = subprocess.Popen(
            [*launcher, BUILD / "loractl", address, daemon, "top", *flags],
            stdin=self.theirs,
            stdout=self.theirs,
            stderr=self.theirs,
            env=kept | {"TERM": "linux", "LC_ALL": "C.UTF-8", "TZ": "UTC"} | environment,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self.process.poll() is None:
                self.press(CTRL_C)
                assert self.wait_for_exit() == 0 or failure, self.written[-2000:]
        finally:
            self.process.kill()
            self.process.wait()
            os.close(self.ours)
            os.close(self.theirs)

    def resize(self, width: int, height: int) -> None:
        self.emulator.resize(height, width)
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", height, width, 0, 0))

    def press(self, *keys: str) -> None:
        os.write(self.ours, "".join(keys).encode(errors="surrogateescape"))

    def click(self, text: str) -> None:
        x, y = self.find(text)
        place = chr(33 + x) + chr(33 + y)
        self.press(f"\x1b[M {place}\x1b[M#{place}")

    def read(self, timeout_s: float) -> bool:
        """Takes in what the console writes within that time, if anything."""
        if not select.select([self.ours], [], [], timeout_s)[0]:
            return False
        while select.select([self.ours], [], [], 0)[0]:
            piece = os.read(self.ours, 1 << 16)
            self.written += piece
            self.stream.feed(piece)
        return True

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, f"waited for {what}, and saw:\n{self.text}"
            if not self.read(0.05) and self.process.returncode is not None:
                deadline = 0
            self.process.poll()

    def wait_for(self, *texts: str) -> None:
        self.wait_until(lambda: all(text in self.text for text in texts), repr(texts))

    def wait_for_no(self, text: str) -> None:
        self.wait_until(lambda: text not in self.text, f"{text!r} to go")

    def wait_for_exit(self) -> int:
        self.wait_until(lambda: self.process.poll() is not None, "the console to end")
        self.read(0)
        output = self.written.decode(errors="replace")
        assert not SANITIZER_REPORT.search(output), output[-6000:]
        return self.process.returncode

    def cells(self, y: int) -> list[pyte.screens.Char]:
        line = self.emulator.buffer[y]
        return [line[x] for x in range(self.emulator.columns)]

    @property
    def lines(self) -> list[str]:
        return ["".join(cell.data for cell in self.cells(y)) for y in range(self.emulator.lines)]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def find(self, text: str) -> tuple[int, int]:
        """The column and line where it first stands, on a line without wide characters."""
        self.wait_for(text)
        return next((line.index(text), y) for y, line in enumerate(self.lines) if text in line)

    def cell_of(self, text: str) -> pyte.screens.Char:
        x, y = self.find(text)
        return self.cells(y)[x]
