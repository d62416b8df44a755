"""The GPU benchmark's JSON as the tables and the chart of docs/performance.md.

Each model of card gets tables of its own. A part is taken from that card's last file that has it.
Parts that are compared with each other are taken from the last file that has both, so that every
ratio is within one run.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from tests.bench.gpu.decode import Batch
from tests.bench.gpu.families import FAMILIES
from tests.bench.rig import Figure
from tests.support.daemon import ROOT

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/images/decode.svg"
LLAMA_PARTS = (
    *("traffic", "first", "ranks", "swap", "long", "heads", "push", "churn"),
    *("fp8-traffic", "saturated", "nf4-traffic", "many", "grammar", "start", "drafts", "quantized"),
)
OTHER_PARTS = (*FAMILIES, "delta-peer", "mixtral")
FIGURE_PARTS = (*LLAMA_PARTS, *OTHER_PARTS)
PARTS = ("decode", *FIGURE_PARTS, "prefill", "peer")
COMPARISONS = (("decode", "peer"), ("prefill", "peer"))
# One run: its `card`, and what each of its parts found.
Results = dict[str, Any]


def _latest(runs: list[Results], *parts: str) -> Results:
    """The last run that has all these parts, or an empty one."""
    return next((run for run in reversed(runs) if all(map(run.get, parts))), {})


def _batches(results: Results) -> list[Batch]:
    return [Batch(**fields) for fields in results.get("decode", [])]


def missing(runs: list[Results]) -> list[str]:
    wanted = [*((part,) for part in FIGURE_PARTS), *COMPARISONS]
    return [" with ".join(parts) for parts in wanted if not _latest(runs, *parts)]


def _table(headings: str, rows: list[tuple[object, ...]], text_columns: int = 1) -> str:
    names = headings.split(" | ")
    rule = ["---" if i < text_columns else "---:" for i in range(len(names))]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [names, rule, *rows])


def _verdict(met: bool, target: str) -> str:
    return target if met else f"{target}, **missed**"


def _peer_step(results: Results, requests: int, rows_each: int) -> dict[str, Any]:
    steps = results["peer"]["steps"]
    return next(s for s in steps if (s["requests"], s["rows_each"]) == (requests, rows_each))


def _decode_table(batches: list[Batch]) -> str:
    rows: list[tuple[object, ...]] = [
        (
            f"{batch.requests} on {batch.adapters}",
            f"{batch.mean_context:,.0f}",
            f"{batch.floor_ms:.2f}",
            f"{batch.token_ms:.2f}",
            f"{batch.token_ms / batch.floor_ms:.3f}",
            _verdict(batch.token_ms <= batch.limit * batch.floor_ms, f"≤ {batch.limit}"),
        )
        for batch in batches
    ]
    return _table(
        "Requests on adapters | Mean context | Floor, ms | Time per token, ms | Over the floor"
        " | Target",
        rows,
    )


def _cost_table(batches: list[Batch], results: Results) -> str:
    rows: list[tuple[object, ...]] = []
    for batch in batches:
        peer_ms = _peer_step(results, batch.requests, 1)["base_ms"]
        limit = peer_ms + batch.adapter_floor_ms
        times = (batch.base_ms, peer_ms, batch.adapter_floor_ms, batch.token_ms)
        verdict = _verdict(batch.token_ms <= limit, f"≤ {limit:.2f}")
        rows.append(
            (f"{batch.requests} on {batch.adapters}", *(f"{ms:.2f}" for ms in times), verdict)
        )
    return _table(
        "Requests on adapters | lorad with none, ms | Peer with none, ms | Reading the adapters, ms"
        " | lorad with adapters, ms | Target: the peer plus that reading",
        rows,
    )


def _peers_table(batches: list[Batch], results: Results) -> str:
    steps = [_peer_step(results, batch.requests, 1)["lora_ms_by_kernels"] for batch in batches]
    rows: list[tuple[object, ...]] = [
        (f"{batch.requests} on {batch.adapters}", *(f"{step[name]:.2f}" for name in steps[0]))
        for batch, step in zip(batches, steps, strict=True)
    ]
    return _table(" | ".join(["The peer's step with LoRA, ms", *steps[0]]), rows)


def _figures(runs: list[Results], parts: tuple[str, ...]) -> list[Figure]:
    return [Figure(**fields) for part in parts for fields in _latest(runs, part).get(part, [])]


def _llama_figures(runs: list[Results]) -> list[Figure]:
    figures = _figures(runs, LLAMA_PARTS)
    for batch in _batches(_latest(runs, "decode")):
        if batch.idle_share is not None:
            what = f"Share of the time between steps, while {batch.requests} streams decode"
            detail = f"{batch.idle_share * batch.token_ms:.2f} of {batch.token_ms:.2f} ms"
            figures.append(Figure(what, detail, 100 * batch.idle_share, 3, "%"))
    if results := _latest(runs, "prefill", "peer"):
        ours, peer = results["prefill"], _peer_step(results, 8, 1024)
        detail = f"{ours:.0f} ms, {peer['base_ms']:.0f} ms; {peer['lora_ms']:.0f} ms with its LoRA"
        what = "Prefill of 8,192 tokens on 8 adapters, over the peer with no LoRA"
        figures.append(Figure(what, detail, ours / peer["base_ms"], 1.08))
    return figures


def _figure_table(figures: list[Figure]) -> str:
    rows: list[tuple[object, ...]] = []
    for figure in figures:
        layout = {"×": "{:.3f}", "GiB": "{:.2f} GiB", "": "{:g}"}.get(
            figure.unit, f"{{:.1f}} {figure.unit}"
        )
        sign = "≥" if figure.is_least else "≤"
        target = "" if figure.limit is None else _verdict(figure.met, f"{sign} {figure.limit:g}")
        rows.append((figure.what, figure.detail, layout.format(figure.value), target))
    return _table("What | From | Measured | Target", rows, text_columns=2)


def _rates(card: dict[str, Any]) -> str:
    names = {"bf16": "cuBLAS in bf16", "fp8": "in FP8", "attention": "cuDNN's attention"}
    rates = [
        f"{name} {card[f'{key}_flops'] / 1e12:,.0f}"
        for key, name in names.items()
        if f"{key}_flops" in card
    ]
    return f" TFLOPS: {', '.join(rates)}." if rates else ""


def _cards(runs: list[Results]) -> list[str]:
    lines = []
    for run in runs:
        uses = [*((part,) for part in ("decode", *FIGURE_PARTS)), *COMPARISONS]
        used = [" with ".join(parts) for parts in uses if _latest(runs, *parts) is run]
        card, which = run["card"], f" Parts: {', '.join(used)}." if len(runs) > 1 else ""
        if used or len(runs) == 1:
            lines.append(
                f"The card reads {card['read_bytes_per_s'] / 1e12:.2f} TB/s, and takes "
                f"{card['copy_bytes_per_s'] / 1e9:.0f} GB/s from page-locked memory."
                f"{_rates(card)}{which}"
            )
    return lines


def _tables_of_card(runs: list[Results]) -> list[str]:
    parts = _cards(runs)
    if figures := _llama_figures(runs):
        parts.append(_figure_table(figures))
    if batches := _batches(_latest(runs, "decode")):
        parts.append(_decode_table(batches))
    if results := _latest(runs, "decode", "peer"):
        batches = _batches(results)
        peer = results["peer"]
        parts.append(
            f"The peer has the LoRA kernels of {peer['kernels']}; attention: {peer['attention']}."
        )
        parts += [_cost_table(batches, results), _peers_table(batches, results)]
    if figures := _figures(runs, OTHER_PARTS):
        parts += ["Other models:", _figure_table(figures)]
    return parts


def _by_card(runs: list[Results]) -> dict[str, list[Results]]:
    cards: dict[str, list[Results]] = {}
    for run in runs:
        cards.setdefault(run["card"]["name"], []).append(run)
    return cards


def tables(runs: list[Results]) -> str:
    return "\n\n".join(
        part
        for name, own in _by_card(runs).items()
        for part in [f"### {name}", *_tables_of_card(own)]
    )


def chart(results: Results) -> str:
    """Bars of time per token: the floor, lorad, and the peer without and with LoRA."""
    series = {
        "floor": "#b8bec6",
        "lorad, with adapters": "#0b7a55",
        "peer, no adapters": "#8fb4de",
        "peer, with adapters": "#3567a8",
    }
    groups = {}
    for batch in _batches(results):
        peer = _peer_step(results, batch.requests, 1)
        times = (batch.floor_ms, batch.token_ms, peer["base_ms"], peer["lora_ms"])
        groups[f"{batch.requests} on {batch.adapters}"] = times
    baseline, scale = 290, 210 / max(map(max, groups.values()))
    width = 20 + 156 * len(groups)

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'

    def bar(x: float, y: float, width: float, height: float, colour: str) -> str:
        return f'<rect x="{x}" y="{y:.1f}" width="{width}" height="{height:.1f}" fill="{colour}"/>'

    title = f"Time per token in ms, by requests on adapters ({results['card']['name']})"
    shapes = [bar(0, 0, width, 320, "#fff"), text(20, 24, title, "start")]
    for i, (name, colour) in enumerate(series.items()):
        shapes += [bar(20, 40 + 20 * i, 12, 12, colour), text(38, 50 + 20 * i, name, "start")]
    for i, (label, times) in enumerate(groups.items()):
        left = 20 + 156 * i
        shapes.append(text(left + 67, baseline + 18, label))
        for j, (ms, colour) in enumerate(zip(times, series.values(), strict=True)):
            x, top = left + 34 * j, baseline - ms * scale
            shapes += [bar(x, top, 32, ms * scale, colour), text(x + 16, top - 4, f"{ms:.1f}")]
    size = f'viewBox="0 0 {width} 320" width="{width}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])


def publish(runs: list[Results]) -> None:
    """Prints the tables, and rewrites the page's for each card that has all parts."""
    print(tables(runs))
    before, old, after = re.split(r"<!-- (?:make bench|end) -->\n", PAGE.read_text())
    sections = {text.partition("\n")[0]: text.strip() for text in old.split("### ")[1:]}
    for name, own in _by_card(runs).items():
        if lacking := missing(own):
            print(f"\n{PAGE.name} stays as it is for {name}, for lack of: {', '.join(lacking)}.")
            continue
        sections[name] = tables(own).removeprefix("### ")
        new = "".join(f"### {text}\n\n" for text in sections.values())
        PAGE.write_text(f"{before}<!-- make bench -->\n\n{new}<!-- end -->\n{after}")
        if name == next(iter(sections)):
            CHART.write_text(chart(_latest(own, "decode", "peer")))


def _read(path: str) -> Results:
    try:
        results = json.loads(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"can't read {path} as JSON: {error}") from error
    if not isinstance(results, dict) or "card" not in results:
        raise argparse.ArgumentTypeError(f"{path} is not from the GPU benchmark")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=_read, help="from tests.bench.gpu")
    publish(parser.parse_args().files)


if __name__ == "__main__":
    main()
