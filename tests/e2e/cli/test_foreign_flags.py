"""The command lines of vLLM and LoRAX: mapped, explained or refused."""

import json
import re
import shlex
import shutil

import pytest

from tests.oracle.tokenizer import END
from tests.support.daemon import BASE, ROOT, Daemon
from tests.support.loractl import Loractl
from tests.support.programs import run_lorad
from tests.support.real_data import REAL_DATA

NOT_MODEL = ["--model", "--served-model-name", "--dtype"]


@pytest.fixture
def plan(tiny):
    def run(flags, **environment):
        words = shlex.split(flags.replace("MODEL", str(tiny.model())))
        return run_lorad("plan", *words, "--json", "--device=cpu", environment=environment)

    return run


def test_the_manual_lists_every_flag():
    flags = re.findall(
        r'\{"(-[\w-]+)",', (ROOT / "daemon/app/options/foreign/flag_table.c").read_text()
    )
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
        for flag in "--enable-lora", "--max-loras", "--max-lora-rank", "--no-enable-prefix-caching":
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
    ("flags", "admitted"),
    [(["--api-key", "old", "--api-key", "-a_b", "two"], ["-a_b", "two"]), ([], ["two words"])],
)
def test_each_of_several_keys_opens_the_port(tiny, serve, flags, admitted):
    environment = {"LORAD_API_KEY": "two words"}
    daemon = serve(tiny.model(), "--listen", "127.0.0.1:0", *flags, environment=environment)
    keys = [None, "old", "-a_b", "two", "two words"]
    assert [key for key in keys if daemon.tcp(key).get("/v1/models").status == 200] == admitted


def test_the_base_answers_to_each_of_its_names(tiny, serve):
    daemon = serve(tiny.model(), "--served-model-name", "old", "--served-model-name", "one", "two")
    assert [card["id"] for card in daemon.get("/v1/models").ok()["data"]] == ["one", "two"]
    replies = [daemon.complete("Hi", model=name) for name in ("one", "two")]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert [reply["model"] for reply in replies] == ["one", "one"]
    assert daemon.post("/v1/completions", {"model": "old", "prompt": "Hi"}).status == 404
    load = {"lora_name": "two", "lora_path": str(tiny.adapter("a"))}
    assert "the base model's name" in daemon.post("/v1/load_lora_adapter", load).text


def test_loraxs_start_up_adapter_takes_the_place_of_the_base(tiny, serve):
    default = str(tiny.adapter("a"))
    flags = "--adapter-id", default, "--adapter-source", "local", "--preloaded-adapter-ids", default
    daemon = serve(tiny.model(), *flags, adapters=tiny.adapters("b"))
    tenant = daemon.post("/admin/keys", {"name": "acme", "adapters": "acme/*"}).ok()["key"]

    def generate(headers=None, **parameters):
        body = {"inputs": "Hi", "parameters": {"max_new_tokens": 8} | parameters}
        return daemon.post("/generate", body, headers)

    named, other = generate(adapter_id=default).ok(), generate(adapter_id="b").ok()
    assert generate().ok() == generate({"Authorization": f"Bearer {tenant}"}).ok() == named != other
    reply = daemon.complete("Hi", model=BASE, max_tokens=8)
    assert (reply["model"], reply["choices"][0]["text"]) == (BASE, named["generated_text"])
    assert daemon.complete("Hi", model=f"{default}:0", max_tokens=8)["choices"] != reply["choices"]

    Loractl(daemon)("unpin", default)
    assert daemon.post("/v1/unload_lora_adapter", {"lora_name": default}).status == 409
    assert generate().ok() == named
    assert "--default-adapter: no" in Daemon(tiny.model(), "--default-adapter", "x").refusal()


def test_unset_fields_mean_what_they_did_on_the_old_server(tiny, serve, tmp_path):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    defaults = {"do_sample": True, "top_k": 1, "eos_token_id": [END, 65]}
    (model / "generation_config.json").write_text(json.dumps(defaults))

    def sample(daemon, **fields):
        body = {"prompt": [72], "seed": 1, "ignore_eos": True, "return_token_ids": True}
        return daemon.post("/v1/completions", body | fields).ok()["choices"][0]["token_ids"]

    vllm = serve(model, "--generation-config", "vllm")
    greedy, random = sample(vllm, temperature=0), sample(vllm, temperature=1, top_k=-1)
    assert sample(vllm) == random != greedy
    assert sample(vllm, ignore_eos=False, logit_bias={65: 100}) == [65]

    tuned = serve(model, "--override-generation-config", '{"top_k": 4}')
    assert sample(tuned) == sample(vllm, top_k=4) not in (greedy, random)

    lorax = serve(None, "--model-id", model, "--max-total-tokens", 41, without=["--model"])
    assert (sample(lorax)[:16], len(sample(lorax))) == (greedy, 40)
    assert sample(lorax, n=1)[:16] == sample(lorax, temperature=1)[:16] == random


@pytest.mark.parametrize(
    ("flags", "listens"),
    [("--enable-lora", ["8000"]), ("--enable-lora --port 81", ["81"]), ("", [])],
)
def test_the_arguments_of_vllms_image_keep_its_port(plan, flags, listens):
    assert re.findall(r"port (\d+)", plan(f"--model MODEL {flags}").stderr) == listens
    assert "port" not in plan(f"--model MODEL {flags} --uds vllm.sock").stderr


def test_the_download_folder_and_the_token_are_used(tiny, hub, tmp_path):
    hub.publish("org/base", tiny.model())
    hub.restrict("org/base", "hf_secret")
    flags = "--download-dir", tmp_path / "models", "--hf-token", "hf_secret", "--device=cpu"
    result = run_lorad("plan", "serve", "org/base", *flags, environment=hub.environment(tmp_path))
    assert result.returncode == 0, result.stderr
    assert list(tmp_path.glob("*/models--org--base")) == [tmp_path / "models/models--org--base"]


@pytest.mark.parametrize(
    ("flags", "notices"),
    [
        ("serve MODEL --tokenizer MODEL --task generate --no-trust-remote-code --hf-token", []),
        (
            "--model-id MODEL --adapter-source s3 --adapter-id s3://bucket/a --auto-import 's3://bucket/*'",
            [],
        ),
        ("serve MODEL --no-enable-log-requests", ["--no-enable-log-requests is not needed"]),
        ("serve MODEL --cudagraph-capture-sizes 1 2", ["--cudagraph-capture-sizes is not needed"]),
        (
            "--model-id MODEL --cors-allow-method GET --adapter-id=",
            ["--cors-allow-method has no effect"],
        ),
    ],
)
def test_a_flag_that_changes_no_answer_gets_at_most_one_line(plan, flags, notices):
    result = plan(flags)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"--\S+ (?:is not needed|has no effect)", result.stderr) == notices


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


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_of_the_position_scaling_extends_the_context(plan, key):
    def context(flags):
        return json.loads(plan(f"serve MODEL --pool-size 8G {flags}").stdout)["max_model_len"]

    own = context("")
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": own}
    assert context(f"--hf-overrides '{json.dumps({key: yarn})}'") == 4 * own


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
        ("--kv-cache-dtype nvfp4", "auto|fp8|f16|bf16"),
        ("--default-adapter-source pbase", "'pbase' is not supported"),
        ("--default-adapter-source s3 --auto-import '*'", "would fetch their ids from the hub"),
        ("--auto-import=a/* --adapter-source local", "would fetch their ids from the hub"),
        ("--adapter-id bucket/sql --adapter-source s3", "write 'bucket/sql' as s3://"),
        ("--adapter-source local --preloaded-adapter-ids absent/sql", "no folder 'absent/sql'"),
        ("--tokenizer org/other", "--tokenizer: 'org/other' is not supported"),
        ("--api-key k --enforce-eager True", "unexpected argument 'True' after --enforce-eager"),
        ("""--hf-overrides '{"sliding_window": 8}'""", "'sliding_window' is not supported"),
        ("--runner pooling", "only generates text"),
        ("--served-model-name one -X3", "unknown option -X3"),
        ("--max-loras", "--max-loras needs a value"),
        ("--max-total-tokens many", "--max-total-tokens: 'many'"),
        ("--lora-modules {broken", "--lora-modules: the JSON"),
    ],
)
def test_what_would_change_answers_is_refused(plan, flags, message):
    result = plan(f"--model-id MODEL {flags}")
    assert result.returncode == 2
    assert message in result.stderr
