"""Qwen3.5 answers as transformers and PEFT do with Tinker's adapters, and with quantized weights.

test_architectures.py has the rest. The quantized model's projections hold only -1, 0 and 1 times a
power of two, which every format stores exactly, so one set of answers serves them all.
"""

from functools import cache, partial

import pytest

from tests.oracle.architectures import replay
from tests.oracle.qwen3_5 import as_tinker_saves_it
from tests.support.answers import compare_briefly
from tests.support.daemon import TWO_SHARDS, devices
from tests.support.formats import edited
from tests.support.loractl import Loractl
from tests.support.programs import plan
from tests.support.samples.ternary import STORED, quantized


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(partial(replay, tmp_path_factory.mktemp("qwen3.5")))


def test_tinkers_adapters_answer_alike_in_shards_and_mixed_and_merged(files, serve, tmp_path):
    found = files("qwen3.5-moe")
    adapters = {
        f"tinker-{name}": edited(
            found.adapters[name],
            tmp_path / name,
            {"target_modules": "all-linear", "target_parameters": None},
            as_tinker_saves_it,
        )
        for name in ("linear", "experts")
    }
    adapters["peft"] = found.adapters["linear"]
    linear, mix = found.expected["linear"], "tinker-linear:0.25+peft:0.75"
    expected = {"tinker-linear": linear, "tinker-experts": found.expected["experts"]}
    expected |= {mix: linear, "merged": linear}
    comparison = compare_briefly(serve, expected, found.model, *TWO_SHARDS, adapters=adapters)
    Loractl(comparison.daemon).run("merge", "merged", *mix.split("+"))
    comparison.all_at_once("in two shards", echo=True)

    blend = {"ids": ["tinker-linear", "peft"], "weights": [1, 1], "merge_strategy": "linear"}
    body = {"inputs": "a", "parameters": {"merged_adapters": blend}}
    assert "separate factors" in comparison.daemon.post("/generate", body).text


@pytest.mark.parametrize(
    "kind, shards",
    [
        ("gptq", 2),
        *(
            pytest.param(*case, marks=pytest.mark.plain_build)
            for case in [("fp8-blocks", 2), ("gptq", 1), ("nf4", 2), ("int8", 1)]
        ),
    ],
)
def test_quantized_weights_answer_alike(files, serve, tmp_path, kind, shards):
    found = files("qwen3.5-ternary")
    model, flags = found.model, ["--num-shard", shards, "--device", devices(shards)]
    if kind in STORED:
        model = quantized(model, tmp_path / "model", *STORED[kind])
    else:
        flags += ["--quantize", kind]
    comparison = compare_briefly(serve, found.expected, model, *flags, adapters=found.adapters)
    comparison.all_at_once("quantized", echo=True)
    plain = plan(found.model, "--device", "cpu", "--dtype", "bf16")["weights"]
    assert plan(model, *flags[4:], "--device", "cpu", "--dtype", "bf16")["weights"] < 0.8 * plain
