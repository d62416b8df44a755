"""`make bench-slow-load`: what a load that is stalled on the disk costs other streams.

Rounds alternate. In every second one, a cold adapter is asked for and its read is held up for 5 s.
Both kinds compare the same tokens: those from that moment until the cold request has its own.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median

from tests.bench.rig import CONFIG, PROMPT_TOKENS, RANK, Rig, control, percentile
from tests.bench.streams import Stream, run
from tests.support.daemon import BUILD, Daemon, wait_until

STREAMS = 8
STALL_S = 5
ROUNDS = 3
LIMIT = 1.1


def p99_gap_ms(streams: list[Stream], tokens: range) -> float:
    times_s = (stream.token_times_s[tokens.start : tokens.stop] for stream in streams)
    return 1e3 * percentile((b - a for each in times_s for a, b in pairwise(each)), 0.99)


def run_with_stall(daemon: Daemon, streams: list[Stream], cold: str, marker: Path) -> range:
    """Returns which of the streams' tokens came while the load was under way."""
    control(daemon, "evict", cold, "--to", "disk")
    late, times_s = Stream(cold, 1, 1), streams[-1].token_times_s
    with ThreadPoolExecutor(2) as threads:
        others = threads.submit(run, daemon.socket, streams)
        wait_until(lambda: all(stream.token_times_s for stream in streams), "all to decode")
        marker.touch()
        first = len(times_s)
        load = threads.submit(run, daemon.socket, [late])
        time.sleep(STALL_S)
        marker.unlink()
        load.result()
        last = len(times_s)
        others.result()
    if late.token_times_s[0] - late.sent_s < 0.99 * STALL_S or last == len(times_s):
        raise RuntimeError("the read was not held up, or the streams ended first: raise --tokens")
    return range(first, last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000, help="enough to outlast the stall")
    parser.add_argument("--config", type=Path, default=CONFIG, help="the model's config.json")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(Path(scratch).resolve() / "rig", arguments.config, arguments.device, card={})
        daemon = rig.serve("--state", rig.folder / "state")
        daemon.environment["LD_PRELOAD"] = str(BUILD / "tests/preload/bad_disk.so")
        daemon.environment["BAD_DISK_FOLDER"] = str(rig.folder)
        with daemon:
            cold, *names = rig.add(daemon, 1 + STREAMS, RANK)
            control(daemon, "preload", *names)
            pairs = []
            for _ in range(ROUNDS):
                quiet, beside = (
                    [Stream(name, PROMPT_TOKENS, arguments.tokens) for name in names]
                    for _ in range(2)
                )
                run(daemon.socket, quiet)
                tokens = run_with_stall(daemon, beside, cold, rig.folder / "stalled")
                pairs.append((p99_gap_ms(beside, tokens), p99_gap_ms(quiet, tokens)))
                print("p99 gap: {:.2f} ms beside the load, {:.2f} ms without".format(*pairs[-1]))
    ratio = median(beside / quiet for beside, quiet in pairs)
    print(f"The median ratio is {ratio:.3f}; the target is {LIMIT}.")


if __name__ == "__main__":
    main()
