"""How the model is laid over several GPUs, which a mock worker lists or `lorad plan` imagines."""

import json

import pytest

from tests.support.programs import run_lorad

GIB = 1 << 30

# Llama 3's published shapes: 15.0 and 131.4 GiB in bf16.
COMMON = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
SHAPES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 64, 80)}


@pytest.fixture
def plan(installed, tmp_path):
    def run(size, cards, *flags):
        config = COMMON | dict(zip(KEYS, SHAPES[size], strict=True))
        (tmp_path / "config.json").write_text(json.dumps(config))
        listing = {"devices": [{"name": "mock", "memory_bytes": int(n * GIB)} for n in cards]}
        program = installed(f"echo '{json.dumps(listing)}'")
        return run_lorad("plan", "--model", tmp_path, *flags, program=program)

    return run


def report_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("size", "cards", "flags", "replicas", "said"),
    [
        ("8B", [80] * 4, "", "0 1 2 3", "4 replicas; the model fits one device"),
        ("8B", [80] * 4, "--replicas 1", "0", "3 devices left over"),
        ("8B", [80] * 4, "--device cuda:1,3", "1 3", "2 replicas"),
        ("8B", [80] * 4, "--num-shard 4", "0+1+2+3", "would fit 1 device;"),
        ("8B", [12, 80, 24], "", "1 2", "1 of the 3 devices is too small"),
        ("8B", [16] * 5, "", "0+1 2+3", "does not fit fewer devices; 1 device left over"),
        ("70B", [80] * 4, "--num-shard 4", "0+1+2+3", "would fit 2 devices"),
        ("70B", [80] * 4, "", "0+1 2+3", "2 replicas of 2 shards"),
        (
            "70B",
            [64] * 4,
            "",
            "0+1+2+3",
            "1 replica of 4 shards",
        ),  # 3 would hold it, but not divide
        ("8B", [80], "--device cuda:0,cuda:0", "0/0 0/1", "this is for testing"),
        # One card would hold the weights, but not a useful context or the one asked for.
        ("8B", [18.5] * 2, "", "0+1", "does not fit fewer devices"),
        ("8B", [18.5] * 2, "--max-model-len 1024", "0 1", "fits one device"),
        ("8B", [18.5], "", "0", "don't fit the pool"),
    ],
)
def test_as_few_shards_as_fit_and_the_rest_replicas(plan, size, cards, flags, replicas, said):
    report = report_of(plan(size, cards, "--json", *flags.split()))
    names = list(dict.fromkeys(device["replica"] for device in report["layout"]))
    assert names == [f"cuda:{name}" for name in replicas.split()]
    assert report["replicas"] * report["shards"] == report["devices"] == len(report["layout"])
    text = plan(size, cards, *flags.split())
    assert said in text.stdout + text.stderr
    assert ("would fit" in text.stderr) == ("would fit" in said)


def test_each_replica_gets_what_its_smallest_card_allows(plan):
    report = report_of(plan("8B", [80, 24, 40, 40], "--json", "--num-shard", 2))
    for device, smallest in zip(report["layout"], (24, 24, 40, 40), strict=True):
        used = sum(device[part] for part in ("weights", "workspace", "runtime", "pool"))
        assert 0 <= 0.9 * smallest * GIB - used < report["page_bytes"] + 1
        assert device["tokens"] == device["pool"] // (64 << 10)  # half of a token's 128 KiB
    assert report["total_tokens"] == sum(device["tokens"] for device in report["layout"][::2])


def test_a_card_named_twice_is_divided(plan):
    report = report_of(plan("8B", [80, 80], "--json", "--device", "cuda:0,1,0"))
    assert [device["budget"] // GIB for device in report["layout"]] == [36, 72, 36]


def test_absent_cards_are_planned_like_real_ones(plan):
    real = report_of(plan("70B", [80] * 4, "--json"))
    for count in (["--devices", 4], ["--replicas", 2, "--num-shard", 2]):
        assert report_of(plan("70B", [], "--json", "--device-memory", "80G", *count)) == real


@pytest.mark.parametrize(
    ("size", "cards", "flags", "message"),
    [
        ("8B", [80] * 2, "--replicas 3", "takes 3 devices, and there are 2"),
        ("8B", [80] * 3, "--replicas 2 --num-shard 2", "takes 4 devices"),
        ("8B", [80] * 3, "--num-shard 3", "--num-shard can be 1, 2, 4, 8"),
        ("8B", [80, 12], "--replicas 2", "cuda:1's 12.0 GiB"),
        ("70B", [24] * 4, "", "even as one of 4 shards"),
        ("70B", [80] * 4, "--num-shard 1", "weights 131.4 GiB"),
        ("70B", [80], "", "use --quantize, "),
        ("70B", [80], "", "would fit 2 GPUs of 80.0 GiB"),
        ("70B", [24] * 2, "--quantize nf4", "would fit 4 GPUs of 24.0 GiB"),
        ("8B", [80] * 2, "--device cuda:0,2", "numbered 0 to 1"),
        ("8B", [80] * 2, "--device cuda:0,", "a list such as cuda:0,1"),
        ("8B", [], "--device cpu --replicas 64 --num-shard 2", "the most is 64"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(plan, size, cards, flags, message):
    result = plan(size, cards, *flags.split())
    assert result.returncode == 1
    assert message in result.stderr
