"""What `loractl top` costs on a large catalog: key to paint, idle CPU and serving. Needs no GPU.

A key's time runs from writing it to the terminal until the last bytes of the frame that shows its
effect, the daemon's answer included, are there to be read. Serving is timed with the console
stopped and running by turns, so that a busy machine slows both alike.
"""

import argparse
import json
import os
import select
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.bench.catalog import FAMILY, IMPORT_THREADS, add, step
from tests.oracle.tiny import Tiny
from tests.support.daemon import BUILD, Daemon
from tests.support.screen import BACKSPACE, DOWN, END, ENTER, HOME, UP, Screen

SIZES = [(100, 30), (250, 70)]
KEY_PAUSE_S = 0.1
TURN_S = 1.0


def watch_for(screen: Screen, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        screen.read(left)


def key_to_paint_ms(screen: Screen, key: str, effect: str) -> float:
    """The emulator is slow, so it sees the output only after the arrival times are taken."""
    assert effect not in screen.text, screen.text
    start = time.perf_counter()
    screen.press(key)
    while True:
        arrivals = []
        while select.select([screen.ours], [], [], KEY_PAUSE_S)[0]:
            arrivals.append((os.read(screen.ours, 1 << 16), time.perf_counter()))
        painted = None
        for piece, arrived in arrivals:
            screen.stream.feed(piece)
            painted = painted or (arrived if effect in screen.text else None)
        if painted:
            return 1000 * (painted - start)
        assert time.perf_counter() - start < 30, screen.text


def time_keys(screen: Screen, names: list[str], runs: int) -> dict[str, list[float]]:
    def alternate(*steps: tuple[str, str]) -> list[float]:
        return [key_to_paint_ms(screen, *each) for _ in range(runs) for each in steps]

    def matches(word: str) -> str:
        return f"/{word}: {sum(word in name for name in names):,} matches"

    screen.press("2")
    screen.wait_for(f"> {names[0]} ")
    times = {
        "move": alternate((DOWN, f"> {names[1]} "), (UP, f"> {names[0]} ")),
        "jump": alternate((END, f"> {names[-1]} "), (HOME, f"> {names[0]} ")),
    }
    screen.press("/team-4")
    screen.wait_for(matches("team-4"))
    times["filter"] = alternate(("2", matches("team-42")), (BACKSPACE, matches("team-4")))
    screen.press(ENTER, "1")
    screen.wait_for("[1 Overview]")
    return times


def cpu_seconds(pid: int) -> float:
    """Of its living threads, in the scheduler's nanoseconds."""
    files = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def cpu_percents(screen: Screen, pids: list[int], seconds: float) -> list[float]:
    before = [cpu_seconds(pid) for pid in pids]
    watch_for(screen, seconds)
    return [100 * (cpu_seconds(pid) - was) / seconds for pid, was in zip(pids, before, strict=True)]


def mean_step_ms(daemon: Daemon) -> float:
    """Over long enough to hold the console's rounds."""
    deadline, steps = time.monotonic() + TURN_S, []
    while time.monotonic() < deadline:
        steps.append(step(daemon))
    return statistics.mean(steps)


def time_serving(daemon: Daemon, screen: Screen, runs: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {"unwatched": [], "watched": []}
    for _ in range(runs):
        for name, order in (("unwatched", signal.SIGSTOP), ("watched", signal.SIGCONT)):
            screen.process.send_signal(order)
            times[name].append(mean_step_ms(daemon))
            screen.read(0)
    return times


def summarize(samples: list[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "least": min(samples), "most": max(samples)}


def measure(
    daemon: Daemon, screen: Screen, names: list[str], arguments: argparse.Namespace
) -> dict[str, object]:
    assert daemon.process
    keys = time_keys(screen, names, arguments.runs)
    console, lorad = cpu_percents(screen, [screen.process.pid, daemon.process.pid], arguments.idle)
    serving = time_serving(daemon, screen, arguments.runs)
    return {
        **{f"{name}_ms": summarize(times) for name, times in keys.items()},
        **{f"{name}_step_ms": summarize(times) for name, times in serving.items()},
        "console_cpu_percent": console,
        "daemon_cpu_percent": lorad,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=10_000, help="at least 1,000")
    parser.add_argument("--runs", type=int, default=11, help="of each measure")
    parser.add_argument("--idle", type=float, default=10, help="seconds over which CPU is counted")
    parser.add_argument("--json", type=Path, default=BUILD / "bench-console.json")
    arguments = parser.parse_args()

    names = sorted(["used", *(f"team-{i % 100}/a-{i}" for i in range(1, arguments.adapters))])
    report: dict[str, object] = {"adapters": arguments.adapters, "runs": arguments.runs}
    flags = ("--device", "cpu", "--dtype", "f32", "--log-level", "warning")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Daemon(Tiny(Path(scratch)).model(FAMILY), *flags) as daemon,
    ):
        with ThreadPoolExecutor(IMPORT_THREADS) as threads:
            list(threads.map(lambda name: add(daemon, name), names))
        for width, height in SIZES:
            with Screen(daemon.socket, width, height) as screen:
                report[f"{width}x{height}"] = measure(daemon, screen, names, arguments)
    arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(arguments.json.read_text())


if __name__ == "__main__":
    main()
