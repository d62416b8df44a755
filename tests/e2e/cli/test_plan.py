"""`lorad plan`, against the published sizes of real models."""

import json
import shutil

import pytest

from tests.support.daemon import ROOT, Daemon
from tests.support.mocks.hub import MockHub
from tests.support.programs import plan, run_lorad
from tests.support.real_data import REAL_DATA

CONFIGS = REAL_DATA / "model-configs"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# The parameter counts of the published checkpoints, and the bytes of KV for a token in 16 bits.
PUBLISHED = {
    "llama-2-7b": (6_738_415_616, 512 * KIB),
    "llama-3-8b": (8_030_261_248, 128 * KIB),
    "llama-3.1-8b": (8_030_261_248, 128 * KIB),
    "mistral-7b-v0.1": (7_241_732_096, 128 * KIB),
    "qwen2.5-7b": (7_615_616_512, 56 * KIB),
    "qwen3-8b": (8_190_735_360, 144 * KIB),
    "smollm2-135m": (134_515_008, 23_040),
}


@pytest.fixture
def real(tmp_path):
    """A folder with nothing but a real model's config.json."""
    if not CONFIGS.is_dir():
        pytest.skip(f"{CONFIGS} is not there")

    def folder(name="llama-3-8b"):
        shutil.copy(CONFIGS / f"{name}.json", tmp_path / "config.json")
        return tmp_path

    return folder


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_real_model_fills_a_gpu_as_its_published_size_implies(real, name):
    parameters, token_bytes = PUBLISHED[name]
    report = plan(real(name), "--device-memory", "80G")
    assert report["parameters"] == parameters
    # Norms and biases are kept in f32, and they are less than a thousandth of any of these.
    assert 2 * parameters <= report["weights"] < 2.002 * parameters
    assert report["page_bytes"] == report["page_tokens"] * token_bytes
    assert MIB < report["page_bytes"] <= 2.5 * MIB
    windowed = name == "mistral-7b-v0.1"  # a longer request then takes no more
    short = (
        plan(real(name), "--device-memory", "80G", "--max-model-len", 2048) if windowed else report
    )
    assert short["tokens"] == pytest.approx(short["pool"] // token_bytes, rel=0.01 * windowed)
    used = sum(report[part] for part in ("weights", "workspace", "runtime", "pool"))
    assert 0 <= 72 * GIB - used < report["page_bytes"]


def test_adapters_are_counted_at_their_own_size_within_the_fraction(real):
    flags = ["--device-memory", "80G", "--pool-size", "8G", "--adapter-memory-fraction", 0.25]
    report = plan(real(), *flags, "--devices", 2)
    # PEFT counts 41,943,040 trainable parameters at rank 16; the module table adds a page.
    assert report["adapter_bytes"] == 2 * 41_943_040 + 2 * MIB
    assert report["pool"] == 8 * GIB
    assert report["adapters"] == 2 * GIB // report["adapter_bytes"]
    assert report["total_adapters"] == 2 * report["adapters"]


@pytest.mark.parametrize(
    ("name", "flags", "tokens"),
    [
        ("qwen3-30b-a3b", ["80G"], 8192),
        ("qwen3-30b-a3b", ["80G", "--max-num-batched-tokens", 1024], 1024),
        ("qwen3.5-35b-a3b-fp8", ["80G"], 4096),  # twice that needs more than 1 GiB
        ("gpt-oss-20b", ["80G"], 4096),  # which gives an expert 512 rows
        ("gpt-oss-20b", ["20G"], 2048),
    ],
)
def test_a_mixtures_default_step_is_longer_where_there_is_room(tmp_path, name, flags, tokens):
    shutil.copy(ROOT / f"tests/bench/configs/{name}.json", tmp_path / "config.json")
    report = plan(tmp_path, "--device-memory", *flags)
    assert report["max_num_batched_tokens"] == tokens and report["workspace"] <= GIB


def test_the_default_context_shrinks_to_the_pool_and_says_so(real):
    flags = ["--model", real("llama-3.1-8b"), "--device-memory", "24G"]
    report = plan(*flags[1:])
    assert report["model_positions"] == 131072
    spare_tokens = report["adapter_bytes"] // (128 * KIB)
    assert 0 <= report["tokens"] - spare_tokens - report["max_model_len"] < 1024
    text = run_lorad("plan", *flags).stdout
    assert f"can have {report['max_model_len']} tokens; the model's 131072 don't fit" in text
    assert "8.03B parameters" in text


@pytest.mark.parametrize(
    ("flags", "messages"),
    [
        (["--device-memory=16G"], ["weights 15.0 GiB", "14.4 GiB of cuda:0's 16.0 GiB", "larger"]),
        (["--device-memory=24G", "--pool-size=20G"], ["pool 20.0 GiB", "lower --pool-size"]),
        (["--device-memory=19G", "--max-num-batched-tokens=16384"], ["--max-num-batched-tokens"]),
        (["--device-memory=24G", "--max-model-len=131072"], ["16.0 GiB", "lower --max-model-len"]),
        (["--device-memory=80G", "--max-model-len=131073"], ["131072 positions", "--rope-scaling"]),
        (["--device-memory=80G", "--pool-size=1M"], ["no page of 2.0 MiB", "raise --pool-size"]),
        (["--device-memory=80G", "--dtype=f32"], ["--dtype f32 is for the CPU"]),
        (["--device-memory=80G", "--page-tokens=24"], ["--page-tokens must be a power of two"]),
        (["--device-memory=8G", "--device=cpu"], ["weights 15.0 GiB", "cpu's 8.0 GiB"]),
    ],
)
def test_a_plan_that_cannot_work_is_refused_with_numbers_and_a_remedy(real, flags, messages):
    result = run_lorad("plan", "--model", real("llama-3.1-8b"), *flags)
    assert result.returncode == 1
    assert all(message in result.stderr for message in messages), result.stderr


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("llama2", ["--device-memory=8G"], ("f16", "f16")),
        ("llama-linear", ["--device-memory=8G"], ("bf16", "bf16")),
        ("llama-linear", ["--device=cpu"], ("f32", "f32")),
        ("llama3", ["--device=cpu"], ("bf16", "bf16")),
        ("llama3", ["--device=cpu", "--dtype=f32"], ("f32", "bf16")),
    ],
)
def test_precision_follows_the_checkpoint_and_the_device(tiny, family, flags, expected):
    report = plan(tiny.model(family), *flags)
    assert (report["dtype"], report["weight_dtype"]) == expected


def test_a_shape_without_gpu_kernels_is_sent_to_the_cpu(tiny, tmp_path):
    config = json.loads((tiny.model() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 20}))
    assert "--device cpu" in run_lorad("plan", "--model", tmp_path, "--device-memory=8G").stderr
    assert plan(tmp_path, "--device=cpu")["pages"] > 0


def test_a_hub_model_is_planned_from_its_config_alone(tiny, tmp_path):
    with MockHub() as hub:
        hub.publish("org/base", {path.name: path.read_bytes() for path in tiny.model().iterdir()})
        report = plan("org/base", "--device=cpu", environment=hub.environment(tmp_path))
        assert report["weights"] == plan(tiny.model(), "--device=cpu")["weights"]
        assert not any("safetensors" in request.target for request in hub.requests)


def test_the_daemon_takes_what_was_planned(tiny):
    daemon = Daemon(tiny.model(), "--pool-size", "1M", "--page-tokens", 4)
    with daemon:
        status = daemon.status()
    report = plan(tiny.model(), *daemon.command[1:])
    memory = status["devices"][0]["memory"]
    assert all(memory[part] == report[part] for part in ("weights", "workspace", "pool"))
    assert status["max_model_len"] == report["max_model_len"] < 2048


def test_windowed_layers_hold_only_their_window(tmp_path):
    """Gemma 3 27B's attention, with narrow layers so that its weights fit any machine."""
    kinds = ["full_attention" if layer % 6 == 5 else "sliding_attention" for layer in range(62)]
    config = {
        "model_type": "ministral",
        "dtype": "bfloat16",
        "vocab_size": 256,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 62,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "max_position_embeddings": 32000,
        "sliding_window": 1024,
        "layer_types": kinds,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ("--device", "cpu", "--device-memory", "16G", "--pool-size", "8G", "--dtype", "bf16")
    report = plan(tmp_path, *flags)
    full, window = report["cache_groups"]
    assert report["max_model_len"] == 32000
    assert report["full_kv_bytes"] == 32000 * 62 * 8 * KIB
    assert (full["layers"], full["request_bytes"]) == (10, 32000 * 10 * 8 * KIB)
    assert (window["layers"], window["window"]) == (52, 1024)
    assert window["request_bytes"] > 1024 * 52 * 8 * KIB
    assert report["request_bytes"] <= report["full_kv_bytes"] / 4
    assert report["tokens"] == 32000 * report["pool"] // report["request_bytes"]
    text = run_lorad("plan", "--model", tmp_path, *flags).stdout
    assert "20% of the 15.1 GiB that full KV would" in text

    on_gpu = plan(tmp_path, "--device-memory", "80G")
    assert on_gpu["request_bytes"] <= on_gpu["full_kv_bytes"] / 4


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.5-35b-a3b-fp8"])
def test_a_mixture_of_small_experts_takes_at_most_a_gibibyte_of_workspace(tmp_path, name):
    shutil.copy(ROOT / f"tests/bench/configs/{name}.json", tmp_path / "config.json")
    assert plan(tmp_path, "--device-memory", "80G")["workspace"] <= GIB


def test_kv_in_fp8_nearly_doubles_the_tokens_in_the_same_pages(tmp_path):
    config = {"model_type": "llama", "num_key_value_heads": 8, "intermediate_size": 14336}
    config |= {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}
    config |= {"vocab_size": 128256, "max_position_embeddings": 8192, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ("--device", "cpu", "--device-memory", "80G", "--pool-size", "8G", "--kv-cache-dtype")
    plain = plan(tmp_path, *flags, "bfloat16")
    assert (plain["kv_cache_dtype"], plain["page_tokens"]) == ("bf16", 16)
    for spelling in "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head":
        report = plan(tmp_path, *flags, spelling)
        assert (report["kv_cache_dtype"], report["page_tokens"]) == ("fp8", 31)
    assert report["tokens"] >= 1.8 * plain["tokens"]
    assert all(report[key] == plain[key] for key in ("dtype", "page_bytes", "adapter_bytes"))

    def text(*flags):
        result = run_lorad("plan", "--model", tmp_path, *flags)
        return result.stderr if result.returncode else result.stdout

    assert "each 31 tokens of KV in fp8" in text(*flags, "fp8")
    assert "2 of which hold 15 tokens of KV in fp8" in text(*flags, "fp8", "--page-tokens", "4")
    assert "--kv-cache-dtype f16 needs --dtype f16" in text(*flags, "float16")
    on_gpu = ("--device-memory", "80G", "--kv-cache-dtype", "fp8")
    assert "each 31 tokens of KV in fp8" in text(*on_gpu)
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 24}))
    assert "a multiple of 16, and this model's are 24 wide" in text(*on_gpu)
