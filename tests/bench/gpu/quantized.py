"""Time per token on quantized weights, against the same shapes in 16 bits."""

import json
from collections.abc import Iterator

from tests.bench.gpu.decode import time_together
from tests.bench.gpu.shared import SharedDaemon
from tests.bench.rig import Figure

BATCH = 32
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
# How many times as fast one request has to be, and a batch.
TARGETS = {"nf4": (2, 1.4), "gptq": (2, 1.4), "int8": (1.4, None), "fp8": (1.4, None)}


def _times_ms(shared: SharedDaemon, mode: str) -> tuple[float, float]:
    daemon, names = shared.serve(BATCH, "--quantize", mode, "--max-num-seqs", BATCH)
    return time_together(daemon, names[:1])[0], time_together(daemon, names)[0]


def measure_quantized(shared: SharedDaemon) -> Iterator[Figure]:
    """A mode that fails doesn't keep the others from being measured."""

    def times_ms(mode: str) -> tuple[float, float]:
        if mode != "gptq":
            return _times_ms(shared, mode)
        # Unlike --quantize, this is another base, which needs adapters of its own.
        shared.close()
        model = shared.rig.model("gptq")
        config = json.loads(shared.rig.config.read_text()) | {"quantization_config": GPTQ}
        (model / "config.json").write_text(json.dumps(config))
        with SharedDaemon(shared.rig, model) as own:
            return _times_ms(own, "none")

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
