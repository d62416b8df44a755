"""Time per token on quantized weights, against the same shapes in 16 bits."""

import json
from collections.abc import Iterator

from tests.bench.gpu.decode import time_together
from tests.bench.rig import RANK, Figure, Rig, control

BATCH = 32
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
# How many times as fast one request has to be, and a batch.
TARGETS = {"nf4": (2, 1.4), "gptq": (2, 1.4), "int8": (1.4, None), "fp8": (1.4, None)}


def measure_quantized(rig: Rig) -> Iterator[Figure]:
    """A mode that fails doesn't keep the others from being measured."""
    imported: dict[str, list[str]] = {}

    def times_ms(mode: str) -> tuple[float, float]:
        # --quantize leaves the base the same one, so those modes share their adapters.
        base, flag = ("gptq", "none") if mode == "gptq" else ("plain", mode)
        model = rig.model(base)
        if base == "gptq":
            config = json.loads(rig.config.read_text()) | {"quantization_config": GPTQ}
            (model / "config.json").write_text(json.dumps(config))
        flags = ("--load-format", "dummy", "--quantize", flag, "--max-num-seqs", BATCH)
        with rig.serve(*flags, "--state", rig.folder / f"{base}-state", model=model) as daemon:
            names = imported[base] = imported.get(base) or rig.add(daemon, BATCH, RANK)
            control(daemon, "preload", *names)
            return time_together(daemon, names[:1])[0], time_together(daemon, names)[0]

    plain, failures = times_ms("none"), []
    for mode, targets in TARGETS.items():
        try:
            quantized = times_ms(mode)
        except Exception as failure:
            failures.append(failure)
            continue
        name = "GPTQ, 4 bits in groups of 128" if mode == "gptq" else f"`--quantize {mode}`"
        for count, ours, theirs, target in zip((1, BATCH), quantized, plain, targets, strict=True):
            what = f"{name}, {count} on {count}: speed over bf16"
            detail = f"{ours:.2f} and {theirs:.2f} ms a token"
            yield Figure(what, detail, theirs / ours, target, is_least=True)
    if failures:
        raise ExceptionGroup("some modes were not measured", failures)
