"""`make soak`: traffic, swaps, roll-outs, cancellations and worker kills, for a long time.

It fails at the first wrong answer or unexpected error, and at the end if anything has grown.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import astuple, dataclass
from pathlib import Path

from tests.oracle.tiny import Tiny
from tests.soak.rollouts import FAMILY
from tests.soak.rounds import FLAGS, Rounds
from tests.support.daemon import Daemon
from tests.support.loractl import memory_bytes

MIB = 1 << 20
# Caches and histories fill during the first parts. The last is compared with the middle one.
PARTS = 10
MIDDLE = 5
# A leak can show only in a worker that lives long, so the same one serves all of these parts.
PARTS_WITHOUT_KILLS = range(2, MIDDLE)
# Over 30 minutes this is some 50 bytes a request.
ALLOWED_GROWTH_BYTES = MIB
# glibc keeps up to 240 KB of freed blocks for each thread, and they gather as slowly as a leak.
NO_THREAD_CACHES = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


@dataclass
class Usage:
    """Taken between rounds."""

    daemon_bytes: int
    worker_bytes: int
    descriptors: int
    threads: int

    @classmethod
    def read(cls, rounds: Rounds) -> "Usage":
        pids = rounds.daemon.process.pid, rounds.device()["pid"]
        descriptors, threads = (
            sum(len(os.listdir(f"/proc/{pid}/{kind}")) for pid in pids) for kind in ("fd", "task")
        )
        # A worker's pool is touched only by and by, so its figure is what it has allocated.
        sizes = memory_bytes(pids[0], "RssAnon"), memory_bytes(pids[1], "VmData")
        return cls(*sizes, descriptors, threads)

    @classmethod
    def least(cls, samples: list["Usage"]) -> "Usage":
        """A leak raises the floor, and a connection that is still closing does not."""
        return cls(*map(min, zip(*map(astuple, samples), strict=True)))

    def __str__(self) -> str:
        return (
            f"lorad {self.daemon_bytes / MIB:.2f} MiB, worker {self.worker_bytes / MIB:.2f} MiB, "
            f"{self.descriptors} descriptors, {self.threads} threads"
        )

    def growth_since(self, earlier: "Usage") -> list[str]:
        return [
            kind
            for kind, value in vars(self).items()
            if value > vars(earlier)[kind] + (ALLOWED_GROWTH_BYTES if "bytes" in kind else 0)
        ]


def run_part(rounds: Rounds, until_s: float, busy_share: float, kills: bool) -> Usage:
    samples: list[Usage] = []
    while not samples or time.monotonic() < until_s:
        started_s = time.monotonic()
        rounds.run_one(kills)
        time.sleep((time.monotonic() - started_s) * (1 / busy_share - 1))
        samples.append(Usage.read(rounds))
    return Usage.least(samples)


def report(rounds: Rounds) -> None:
    status = rounds.daemon.status()
    figures = dict(rounds.counts) | {
        "swaps": status["swaps"]["count"],
        "reads from disk": status["swaps"]["disk_to_host"]["count"],
        "preemptions": status["totals"]["preemptions"],
    }
    print("\n".join(f"{count:>10,} {what}" for what, count in sorted(figures.items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1, help="of the choices, but not their timing")
    parser.add_argument("--busy", type=float, default=0.5, help="the share of time under load")
    arguments = parser.parse_args()

    parts: dict[int, Usage] = {}
    with tempfile.TemporaryDirectory() as scratch:
        tiny = Tiny(Path(scratch))
        with Daemon(tiny.model(FAMILY), *FLAGS, environment=NO_THREAD_CACHES) as daemon:
            rounds = Rounds(daemon, tiny, arguments.seed)
            started_s = time.monotonic()
            try:
                for part in range(1, PARTS + 1):
                    minute = arguments.minutes * part / PARTS
                    kills = part not in PARTS_WITHOUT_KILLS
                    parts[part] = run_part(rounds, started_s + 60 * minute, arguments.busy, kills)
                    print(f"to minute {minute:4.1f}: {parts[part]}", flush=True)
            finally:
                report(rounds)
            daemon.stop()
            (daemon.folder / "log").unlink()  # Closing would print it, and bury the figures.
    spans = (PARTS_WITHOUT_KILLS[0], PARTS_WITHOUT_KILLS[-1]), (MIDDLE, PARTS)
    grown = [
        f"{kind} grew from part {first} to part {last}"
        for first, last in spans
        for kind in parts[last].growth_since(parts[first])
    ]
    sys.exit("\n".join(grown) or 0)


if __name__ == "__main__":
    main()
