"""The command lines of vLLM and LoRAX: mapped, explained or refused."""

import json
import re
import shlex

import pytest

from tests.e2e.daemon import ROOT, Daemon
from tests.e2e.programs import run_lorad
from tests.real_data import REAL_DATA

NOT_MODEL = ["--model", "--served-model-name", "--dtype"]


@pytest.fixture
def plan(tiny):
    def run(flags, **environment):
        words = shlex.split(flags.replace("MODEL", str(tiny.model())))
        return run_lorad("plan", *words, "--json", "--device=cpu", environment=environment)

    return run


def test_the_manual_lists_every_flag():
    flags = re.findall(r'\{"(-[\w-]+)",', (ROOT / "daemon/foreign/flag_table.c").read_text())
    manual = (ROOT / "docs/migrating.md").read_text()
    assert len(flags) > 80
    assert [flag for flag in flags if not re.search(rf"`{flag}[` ]", manual)] == []


def test_a_vllm_command_line_serves(tiny):
    module = json.dumps({"name": "b", "path": str(tiny.adapter("b")), "base_model_name": "x"})
    flags = shlex.split("""--host 127.0.0.1 --port 0 --dtype float32 --enable-lora --max-loras 8
        --max_lora_rank 64 -tp 1 --max-model-len 0.125K
        --no-enable-prefix-caching --enforce-eager""")
    daemon = Daemon(
        None,
        *("serve", tiny.model(), *flags, "--lora-modules", f"a={tiny.adapter('a')}", module),
        without=NOT_MODEL,
        environment={"VLLM_API_KEY": "sesame"},
    )
    with daemon:
        assert daemon.tcp().get("/v1/models").status == 401
        cards = daemon.tcp("sesame").get("/v1/models").ok()["data"]
        assert [card["id"] for card in cards] == [str(tiny.model()), "a", "b"]
        assert cards[0]["max_model_len"] == 128
        for flag in "--enable-lora", "--max-loras", "--max-lora-rank", "--enforce-eager":
            assert daemon.log.count(f"{flag} is not needed: ") == 1


def test_a_lorax_container_environment_serves_and_says_what_it_lacks(tiny, serve):
    environment = {
        "MODEL_ID": str(tiny.model()),
        "PORT": "0",
        "HOSTNAME": "3f2a9c1e7b5d",
        "MAX_TOTAL_TOKENS": "99",
        "PRELOADED_ADAPTER_IDS": f"{tiny.adapter('a')},{tiny.adapter('b')}",
    }
    daemon = serve(None, without=NOT_MODEL, environment=environment)
    assert daemon.tcp().get("/v1/models").ok()["data"][0]["max_model_len"] == 99
    assert "listening on http://127.0.0.1:" in daemon.log
    assert "--no-auth" in daemon.log
    assert "--auto-import" in daemon.log
    for name in "ab":
        shown = daemon.get(f"/admin/adapter?name={tiny.adapter(name)}").ok()
        assert (shown["tier"], shown["pinned"]) == ("device", True)


@pytest.mark.parametrize(
    ("flags", "mode", "notice"),
    [
        ("--quantize eetq", "int8", "--quantize eetq is served as --quantize int8"),
        ("--quantize bitsandbytes", "int8", "is served as --quantize int8"),
        ("--quantization bitsandbytes", "nf4", "is served as --quantize nf4"),
        ("-q fp8", "fp8", ""),
        ("-q gptq", "none", "-q gptq is not needed"),
    ],
)
def test_the_other_servers_quantizations_map_to_ours(plan, flags, mode, notice):
    result = plan(f"--model-id MODEL {flags}")
    assert json.loads(result.stdout)["quantization"] == mode
    assert notice in result.stderr


def test_variables_count_only_for_lorax_and_lose_to_flags(plan):
    def context(flags):
        return json.loads(plan(flags, MAX_TOTAL_TOKENS="99", SHARDED="false").stdout)[
            "max_model_len"
        ]

    assert context("--model-id MODEL") == 99
    assert context("--model-id MODEL --max-total-tokens 77") == 77
    assert context("--model-id MODEL --max-model-len 66") == 66
    assert context("--model MODEL") > 99
    assert "SOURCE: 's3' is not supported" in plan("--model-id MODEL", SOURCE="s3").stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--model-id MODEL --max-input-length 31999 --max-batch-prefill-tokens 31999 "
            "--max-total-tokens 200 --adapter-memory-fraction 0.1 --num-shard 1 --dtype bfloat16",
            {"max_num_batched_tokens": 16384, "max_model_len": 200, "dtype": "bf16"},
        ),
        (
            "--model-id MODEL --max-concurrent-requests 128 --max-input-length 2048 "
            "--max-batch-prefill-tokens 4096 --max-batch-total-tokens 100000 "
            "--max-active-adapters 10 --adapter-cycle-time-s 2 --compile --json-output",
            {"max_num_batched_tokens": 4096},
        ),
        (
            "--model MODEL --block-size 128 --max-num-seqs 128 --max-num-batched-tokens 393216 "
            "--enable-lora --max-lora-rank 8 --max-model-len -1",
            {"max_num_batched_tokens": 16384, "max_num_seqs": 128, "page_tokens": 128},
        ),
    ],
)
def test_settings_that_broke_the_other_servers_give_a_plan(plan, flags, expected):
    result = plan(flags)
    assert result.returncode == 0, result.stderr
    assert expected.items() <= json.loads(result.stdout).items()
    assert ("is lowered to 16384" in result.stderr) == (16384 in expected.values())


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        ("--model MODEL", {}, (4, 1)),
        ("serve MODEL", {}, (1, 1)),
        ("serve MODEL -dp 3", {}, (3, 1)),
        ("--model MODEL --tensor-parallel-size=2", {}, (1, 2)),
        ("serve MODEL -tp 2 --data_parallel_size 2", {}, (2, 2)),
        ("--model-id MODEL", {}, (4, 1)),
        ("--model-id MODEL --sharded true", {}, (4, 1)),
        ("--model-id MODEL --sharded false", {}, (1, 1)),
        ("--model-id MODEL", {"SHARDED": "true", "NUM_SHARD": "2"}, (1, 2)),
        ("--model-id MODEL --num-shard 2", {"LORAD_REPLICAS": "2"}, (2, 2)),
        ("--model MODEL", {"NUM_SHARD": "2"}, (4, 1)),
    ],
)
def test_a_command_line_takes_the_devices_it_took_before(plan, flags, environment, expected):
    result = plan(f"{flags} --devices 4", **environment)
    report = json.loads(result.stdout)
    assert (report["replicas"], report["shards"]) == expected
    assert ("--sharded true is not needed" in result.stderr) == ("true" in flags)


LONG_MIXTRAL = """--sharded true --num-shard 2 --quantize eetq --max-input-length 31999
    --max-batch-prefill-tokens 31999 --max-total-tokens 32000 --adapter-memory-fraction"""
BUSY_MISTRAL = """--quantize bitsandbytes-nf4 --max-concurrent-requests 128 --max-input-length 2048
    --max-total-tokens 4096 --max-batch-prefill-tokens 4096 --max-batch-total-tokens 100000
    --max-active-adapters 10 --adapter-cycle-time-s 2"""


@pytest.mark.parametrize(
    ("model", "card", "flags", "shards", "context"),
    [
        *(("mixtral-8x7b", "80G", f"{LONG_MIXTRAL} {share}", 2, 32000) for share in (0.1, 0.3)),
        *(
            (
                "mistral-7b-v0.1",
                "40G",
                f"--num-shard {count} --max-total-tokens 32768",
                count,
                32768,
            )
            for count in (2, 4, 8)
        ),
        ("mistral-7b-v0.1", "24G", f"{BUSY_MISTRAL} --sharded false", 1, 4096),
        ("mistral-7b-v0.1", "24G", f"{BUSY_MISTRAL} --sharded true --num-shard 4", 4, 4096),
    ],
)
def test_sharded_settings_that_broke_lorax_fit_their_cards(
    tmp_path, model, card, flags, shards, context
):
    config = REAL_DATA / "model-configs" / f"{model}.json"
    if not config.is_file():
        pytest.skip(f"{config} is not there")
    (tmp_path / "config.json").symlink_to(config)
    machine = ("--device-memory", card, "--devices", 8)
    result = run_lorad("plan", "--json", "--model-id", tmp_path, *machine, *flags.split())
    report = json.loads(result.stdout)
    assert (report["replicas"], report["shards"], report["max_model_len"]) == (1, shards, context)
    assert report["tokens"] >= context and report["adapters"] >= 10
    for device in report["layout"]:
        used = sum(device[part] for part in ("weights", "workspace", "runtime", "pool"))
        assert used <= device["budget"] < device["device_memory"]
    assert ("splits a model that would fit 1 device" in result.stderr) == (shards > 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize bitsandbytes-fp4", "--quantize: 'bitsandbytes-fp4' is not supported"),
        ("-q gguf", "'gguf' is not supported"),
        ("--sharded maybe", "not true or false"),
        ("--pipeline-parallel-size=2", "--num-shard"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype: 'fp8' is not supported"),
        ("--adapter-id org/sql", "--lora-modules"),
        ("--max-loras", "--max-loras needs a value"),
        ("--max-total-tokens many", "--max-total-tokens: 'many'"),
        ("--api-key one two", "takes only one value"),
        ("--lora-modules {broken", "--lora-modules: the JSON"),
    ],
)
def test_what_would_change_answers_is_refused(plan, flags, message):
    result = plan(f"--model-id MODEL {flags}")
    assert result.returncode == 2
    assert message in result.stderr
