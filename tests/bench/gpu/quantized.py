"""Decode and prefill on quantized weights, against the same shapes in 16 bits."""

import json
from collections.abc import Iterator

from tests.bench.gpu.decode import time_together
from tests.bench.gpu.prefill import first_token_s
from tests.bench.gpu.shared import SharedDaemon
from tests.bench.rig import Figure

ADAPTERS = 32
BATCHES = (1, 32, 128)
PROMPTS = (256, 1024, 8192)
CASES = (
    *(f"{requests} on {min(requests, ADAPTERS)}" for requests in BATCHES),
    *(f"first token of {tokens:,} tokens" for tokens in PROMPTS),
)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
# How many times as fast each of the cases has to be.
TARGETS = {
    "nf4": (2, 1.4, 0.95, 0.95, 0.95, 0.95),
    "gptq": (2, 1.4, 0.95, 0.95, 0.95, 0.95),
    "int8": (1.4, None, None, None, None, None),
    "fp8": (1.4, None, None, None, None, None),
}


def _times_ms(shared: SharedDaemon, mode: str) -> tuple[float, ...]:
    daemon, names = shared.serve(ADAPTERS, "--quantize", mode, "--max-num-seqs", max(BATCHES))
    batches = ([names[i % ADAPTERS] for i in range(requests)] for requests in BATCHES)
    decode_ms = [time_together(daemon, models)[0] for models in batches]
    return *decode_ms, *(first_token_s(daemon, names[0], tokens) * 1e3 for tokens in PROMPTS)


def measure_quantized(shared: SharedDaemon) -> Iterator[Figure]:
    """A mode that fails doesn't keep the others from being measured."""

    def times_ms(mode: str) -> tuple[float, ...]:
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
        for case, ours, theirs, target in zip(CASES, quantized, plain, targets, strict=True):
            what = f"{name}, {case}: speed over bf16"
            detail = f"{ours:.2f} and {theirs:.2f} ms"
            yield Figure(what, detail, theirs / ours, target, is_least=True)
    if failures:
        raise ExceptionGroup("some modes were not measured", failures)
