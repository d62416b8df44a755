"""A worker holds no more of the card after any kind of step than when it became ready.

`make overload-gpu` checks that for Llama at real widths. A kernel that the warm-up misses is loaded
by its first launch, so each family's own kernels need the check too.
"""

import subprocess

import pytest

from tests.oracle.architectures import replay
from tests.oracle.mixtures import mixture_adapters
from tests.support.answers import request_body
from tests.support.daemon import BASE, concurrently

FP8_KV = ("--kv-cache-dtype", "fp8")
CASES = [
    ("phi3", ()),
    ("ministral3", ()),
    ("gemma3", FP8_KV),
    ("gemma4-moe", ()),
    ("gemma4", FP8_KV),
    ("gpt-oss-mxfp4", ()),
    ("qwen3-moe", ()),
    ("qwen3.5-moe", ()),
    ("qwen3.5", (*FP8_KV, "--quantize", "fp8")),
]
SAMPLED = {"temperature": 1, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}
DRAFTED = {"logit_bias": {"70": 50}}


def held_mib(pid):
    """By the driver's count for this process, since other tests use the card meanwhile."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(query, text=True).splitlines()
    held = dict(row.split(", ") for row in rows).get(str(pid), "")
    return int(held) if held.isdigit() else None


def send_steps_of_every_size(daemon, models):
    def send(model, prompts, length, fields):
        tokens = [[3 + (first + i) % 250 for i in range(length)] for first in range(prompts)]
        daemon.post("/v1/completions", request_body(model, tokens, 6, **fields)).ok()

    for prompts, length in (1, 1), (1, 600), (5, 9), (24, 40), (70, 3):
        for model, fields in (BASE, {}), (models[0], SAMPLED), (models[0], DRAFTED):
            send(model, prompts, length, fields)
    concurrently(lambda model: send(model, 30, 70, {"echo": True}), [BASE, *models])


@pytest.mark.parametrize(("name", "flags"), CASES, ids=[name for name, _ in CASES])
def test_device_memory_does_not_grow_after_start(serve, tiny, tmp_path, name, flags):
    if name == "qwen3-moe":
        model, adapters = tiny.model(name), mixture_adapters(tiny, name)
    else:
        files = replay(tmp_path, name)
        model, adapters = files.model, files.adapters
    daemon = serve(model, *flags, "--speculative-ngram", 3, adapters=adapters)
    (device,) = daemon.status()["devices"]
    if (at_start := held_mib(device["pid"])) is None:
        pytest.skip("the driver does not list this process, as in some containers")
    send_steps_of_every_size(daemon, list(adapters))
    assert held_mib(device["pid"]) == at_start
