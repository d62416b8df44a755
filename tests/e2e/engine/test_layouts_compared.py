"""One device, shards and replicas side by side: equal answers, in the memory that was planned."""

import pytest

from tests.oracle.cases import F32_TOLERANCE
from tests.support.answers import Comparison, request_body
from tests.support.daemon import DEVICE, Daemon, concurrently
from tests.support.loractl import SANITIZED, memory_bytes
from tests.support.programs import plan

pytestmark = [
    pytest.mark.plain_build,
    pytest.mark.skipif(DEVICE != "cpu", reason="it takes four workers, and f32"),
]

# A LoRAX deployment that was slower and no smaller on four GPUs than on one, scaled down.
SETTINGS = """--quantize bitsandbytes-nf4 --max-concurrent-requests 128 --max-input-length 256
    --max-total-tokens 512 --max-batch-prefill-tokens 512 --max-batch-total-tokens 100000
    --max-active-adapters 10 --adapter-cycle-time-s 2 --pool-size 16M --max-num-seqs 16"""
REQUESTS = 32
LEDGER = ("weights", "workspace", "pool")
PROGRAM_BYTES = 4 << 20  # A worker's stacks, libraries and small allocations.


def run_load(model, adapters, *layout):
    """Returns each request's choice, and then the devices and the plan."""
    names = list(adapters)

    def ask(index):
        prompt = [(index + 7 * i * i) % 300 for i in range(3 + index)]
        body = request_body(names[index % len(names)], prompt, 4)
        return daemon.post("/v1/completions", body).ok()["choices"][0]

    with Daemon(model, *SETTINGS.split(), *layout, adapters=adapters) as daemon:
        choices = concurrently(ask, range(REQUESTS))
        devices, report = daemon.status()["devices"], plan(model, *daemon.command[1:])
        for device, planned in zip(devices, report["layout"], strict=True):
            memory = device["memory"]
            assert [memory[part] for part in LEDGER] == [planned[part] for part in LEDGER]
            explained = sum(memory[part] for part in LEDGER) + PROGRAM_BYTES
            assert SANITIZED or memory_bytes(device["pid"], "RssAnon") <= explained
    return choices, devices, report


def test_one_device_four_shards_and_four_replicas_agree(tiny):
    model, adapters = tiny.model(), tiny.adapters("abcdefghij")
    expected, (single,), alone = run_load(model, adapters)
    assert len({tuple(choice["token_ids"]) for choice in expected}) > len(adapters)
    from_shards, shards, sharded = run_load(model, adapters, "--num-shard", 4)
    from_replicas, replicas, replicated = run_load(model, adapters, "--replicas", 4)

    for choices in from_shards, from_replicas:
        for ours, theirs in zip(choices, expected, strict=True):
            assert ours["token_ids"] == theirs["token_ids"]
            assert ours["logprobs"]["token_logprobs"] == pytest.approx(
                theirs["logprobs"]["token_logprobs"], abs=F32_TOLERANCE
            )

    weights = single["memory"]["weights"]
    assert [device["memory"]["weights"] for device in replicas] == [weights] * 4
    assert replicated["total_tokens"] == 4 * alone["total_tokens"]
    assert all(device["exchange_ms"] == 0 for device in (single, *replicas))
    # Embeddings are whole on every shard, and the model's two KV heads are each kept twice.
    assert all(weights / 4 < device["memory"]["weights"] < weights for device in shards)
    assert sharded["total_tokens"] == pytest.approx(2 * alone["total_tokens"], rel=0.01)
    assert all(0 < device["exchange_ms"] < device["step_ms"] for device in shards)


def test_two_replicas_of_two_shards_answer_as_peft_does(serve, tiny, plain, peft):
    daemon = serve(tiny.model(), "--replicas", 2, "--num-shard", 2, adapters=plain)
    briefly = {name: record | {"cases": record["cases"][1:3]} for name, record in peft.items()}
    Comparison(daemon, briefly).all_at_once("on four workers", echo=True)
    devices = daemon.status()["devices"]
    assert [device["replica"] for device in devices] == ["cpu:0+1"] * 2 + ["cpu:2+3"] * 2
    assert all(device["generated_tokens"] for device in devices)
