"""How often a request has to wait for a swap, behind HAProxy's hashing and behind round robin.

Three CPU daemons have the same adapters, and room for a part of them. Each way of balancing gets
the same requests. The figures are counts, not times.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.oracle.tiny import Lora, Tiny, write_adapter
from tests.support.daemon import BUILD, Daemon, concurrently
from tests.support.haproxy import SERVERS, Haproxy
from tests.support.loractl import admin, import_path

FAMILY = "llama3"
SMALL = Lora(rank=1, targets=("q_proj",), layers=(0,))
BALANCERS = {
    "Round robin": {"balance hash var(txn.adapter)": "balance roundrobin"},
    "Hashing, as shipped": {},
    "Hashing with no bound on load": {"hash-balance-factor 150": "hash-balance-factor 0"},
}
ZIPF_EXPONENTS = {"uniform": 0, "Zipf": 1}


def furnish(daemon: Daemon, folders: list[Path], resident: int) -> None:
    sizes = [import_path(daemon, folder.name, folder)["bytes"] for folder in folders]
    pool_bytes = daemon.status()["devices"][0]["memory"]["pool"]
    admin(daemon, "fraction", value=(resident * sizes[0] + 1) / pool_bytes)
    assert daemon.status()["devices"][0]["adapter_ceiling"] // sizes[0] == resident


def send(proxy: Haproxy, names: list[str], concurrency: int) -> Counter[str]:
    """Returns how many requests each daemon answered."""

    def ask(name: str) -> str:
        body = {"prompt": [5, 6], "max_tokens": 4, "ignore_eos": True, "model": name}
        reply = proxy.client.post("/v1/completions", body)
        reply.ok()
        return str(reply.headers["X-Lorad-Server"])

    with ThreadPoolExecutor(concurrency) as threads:
        return Counter(threads.map(ask, names))


def measure(proxy: Haproxy, names: list[str], concurrency: int) -> dict[str, float]:
    """The first fifth of the requests only fills the devices."""
    daemons = proxy.daemons.values()

    def swaps() -> int:
        return sum(daemon.status()["swaps"]["host_to_device"]["count"] for daemon in daemons)

    for daemon in daemons:
        admin(daemon, "evict", names=["*"])
    send(proxy, names[: len(names) // 5], concurrency)
    before = swaps()
    answered = send(proxy, names[len(names) // 5 :], concurrency)
    total = answered.total()
    return {"swaps": (swaps() - before) / total, "busiest": max(answered.values()) / total}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapters", type=int, default=120)
    parser.add_argument("--resident", type=int, default=40, help="how many fit on each daemon")
    parser.add_argument("--requests", type=int, default=2500, help="with those that warm up")
    parser.add_argument("--concurrency", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=BUILD / "bench-routing.json")
    arguments = parser.parse_args()

    figures: dict[str, dict[str, dict[str, float]]] = {}
    flags = ("--device", "cpu", "--dtype", "f32", "--listen", "127.0.0.1:0")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        model = Tiny(Path(scratch)).model(FAMILY)
        folders = [Path(scratch, f"adapter-{number}") for number in range(arguments.adapters)]
        for folder in folders:
            folder.mkdir()
            write_adapter(folder, FAMILY, folder.name, SMALL)
        daemons = [stack.enter_context(Daemon(model, *flags)) for _ in SERVERS]
        concurrently(lambda daemon: furnish(daemon, folders, arguments.resident), daemons)

        for label, changes in BALANCERS.items():
            row = figures[label] = {}
            for popularity, exponent in ZIPF_EXPONENTS.items():
                weights = [rank**-exponent for rank in range(1, len(folders) + 1)]
                drawn = random.Random(arguments.seed).choices(
                    folders, weights, k=arguments.requests
                )
                with Haproxy(daemons, changes=changes) as proxy:
                    row[popularity] = measure(proxy, [f.name for f in drawn], arguments.concurrency)

    headings = [f"{name}: swaps per request | busiest daemon" for name in ZIPF_EXPONENTS]
    print(f"| Balancing | {' | '.join(headings)} |\n|---|{'---:|' * 2 * len(headings)}")
    for label, row in figures.items():
        cells = [f"{cell['swaps']:.3f} | {cell['busiest']:.0%}" for cell in row.values()]
        print(f"| {label} | {' | '.join(cells)} |")
    settings = {key: value for key, value in vars(arguments).items() if key != "json"}
    arguments.json.write_text(json.dumps(settings | figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
