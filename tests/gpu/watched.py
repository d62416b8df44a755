"""lorad under compute-sanitizer, whose workers may be very slow and must never be replaced."""

import os
import re
import select
import signal
import socket
import struct
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tests.support.daemon import Daemon

PATIENCE_S = 3600
MEMCHECK = (
    "compute-sanitizer --tool memcheck --target-processes all --launch-timeout 0 --print-limit 1000"
)
# The part of compute-sanitizer that runs inside a process and watches its kernels.
COLLECTOR = "libsanitizer-collection"


class Fault(Exception):
    """Nothing more can be learnt from this daemon."""


class WatchedDaemon(Daemon):
    """With an empty `wrapper`, only lorad's own supervision watches the workers."""

    start_timeout_s = PATIENCE_S

    def __init__(self, wrapper: list[str], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, "--step-timeout", PATIENCE_S, "--drain-timeout", 0, **options)
        self.command = wrapper + self.command

    def start(self) -> "WatchedDaemon":
        super().start()
        self.workers = self._worker_pids()
        return self

    def _worker_pids(self) -> list[int]:
        return [device["pid"] for device in self.status()["devices"]]

    def unwatched_workers(self) -> list[int]:
        maps = {pid: Path(f"/proc/{pid}/maps").read_text() for pid in self.workers}
        return [pid for pid, libraries in maps.items() if COLLECTOR not in libraries]

    def answer(self, body: dict[str, Any]) -> dict[str, Any]:
        """Gives up at a worker's death, which lorad would follow with two more tries."""
        with self.send("POST", "/v1/completions", body) as call:
            while True:
                is_done = select.select([call.connection.sock], [], [], 0.5)[0]
                if self._worker_pids() != self.workers:
                    raise Fault("a worker died")
                if is_done:
                    break
            reply = call.reply()
        if reply.status != 200:
            raise Fault(f"{reply.status}: {reply.text}")
        return reply.json()

    def _findings(self) -> list[str]:
        """The sanitizer's headlines so far, each with the lines under it."""
        found = re.findall(r"^========= (\S.*(?:\n=========  .*)*)", self.log, re.MULTILINE)
        return [
            text for text in found if not text.startswith(("COMPUTE-SANITIZER", "ERROR SUMMARY"))
        ]

    def reports(self) -> Counter[str]:
        """Counts the headlines. NCCL's asking which of its kernels the card can run is no fault."""
        return Counter(
            text.splitlines()[0]
            for text in self._findings()
            if not re.search(
                "NoKernelImageForDevice.*cudaFuncGetAttributes.*ncclCommInitRank", text, re.DOTALL
            )
        )

    def summary_agrees(self) -> bool:
        """Whether the sanitizer came to its end, and counted no more than it printed."""
        return f"ERROR SUMMARY: {len(self._findings())} error" in self.log

    def finish(self) -> int:
        """Returns the exit status. The signal goes to lorad, so that the wrapper can sum up."""
        with suppress(OSError), closing(self.connect()) as connection:
            connection.connect()
            peer = connection.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            os.kill(struct.unpack("3i", peer)[0], signal.SIGTERM)
        return self.wait()

    def stop(self) -> None:
        self.finish()
