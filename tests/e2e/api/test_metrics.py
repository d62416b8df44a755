"""/metrics: valid for Prometheus, bounded, and in agreement with the replies and the status."""

import re
import subprocess
import time

import pytest

from tests.support.daemon import BASE, ROOT, Daemon, devices
from tests.support.metrics import Scrape

AWKWARD = 'say "hi" \\ 你好{}'


@pytest.fixture(scope="module")
def daemon(tiny):
    adapters = {"a": tiny.adapter("a"), AWKWARD: tiny.adapter("b"), "idle": tiny.adapter("c")}
    with Daemon(tiny.model(), adapters=adapters) as running:
        running.replies = {
            model: running.complete("Hello", model=model, max_tokens=count, ignore_eos=True)
            for model, count in ((BASE, 2), ("a", 5), (AWKWARD, 3))
        }
        assert running.post("/v1/completions", {"model": "nobody", "prompt": "x"}).status == 404
        yield running


def test_promtool_objects_only_to_the_colon_in_vllms_names(daemon):
    def check(text):
        command = ["promtool", "check", "metrics"]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    text = Scrape(daemon).text
    renamed = check(text.replace("vllm:", "vllm_"))
    assert (renamed.returncode, renamed.stderr) == (0, "")
    for line in check(text).stderr.splitlines():
        assert re.fullmatch(r"vllm:\w+ metric names should not contain ':'", line)


def test_every_metric_is_in_the_manual(daemon):
    manual = (ROOT / "docs/metrics.md").read_text()
    names = re.findall(r"^# TYPE (?:lorad_|vllm:)(\w+)", Scrape(daemon).text, re.MULTILINE)
    assert len(names) > 30
    assert [name for name in names if not re.search(rf"`{name}[`{{]", manual)] == []


def test_counts_equal_the_reported_usage(daemon):
    scrape = Scrape(daemon)
    for model, reply in daemon.replies.items():
        label, usage = {"adapter": "" if model == BASE else model}, reply["usage"]
        assert scrape.value("lorad_adapter_requests_total", **label) == 1
        assert scrape.value("lorad_adapter_prompt_tokens_total", **label) == usage["prompt_tokens"]
        assert (
            scrape.value("lorad_adapter_output_tokens_total", **label) == usage["completion_tokens"]
        )
    assert scrape.value("lorad_requests_total", status="404") == 1
    assert scrape.value("vllm:generation_tokens_total", model_name=BASE) == 10
    assert scrape.value("vllm:request_success_total", finished_reason="length") == 3
    assert scrape.value("vllm:time_to_first_token_seconds_count") == 3
    assert scrape.value("vllm:inter_token_latency_seconds_bucket", le="+Inf") == 10 - 3
    assert scrape.value("vllm:request_generation_tokens_bucket", le="2") == 1
    assert scrape.value("lorad_queue_seconds_sum", cause="adapter_load") > 0


def test_vllms_series_for_each_request_follow_its_definitions(serve, tiny):
    daemon = serve(tiny.model(), "--page-tokens", 16)
    prompt = list(range(1, 41))
    daemon.complete(prompt, max_tokens=5, ignore_eos=True)
    first = Scrape(daemon)
    gap = first.value("vllm:request_time_per_output_token_seconds_sum")
    assert gap == pytest.approx(first.value("vllm:request_decode_time_seconds_sum") / 4, abs=1e-6)

    daemon.complete(prompt, max_tokens=1, n=3)
    scrape = Scrape(daemon)
    for name, count, total in [
        ("time_per_output_token_seconds", 4, gap),
        ("prefill_kv_computed_tokens", 4, 40 + 3 * 8),
        ("params_max_tokens", 4, 5 + 3),
        ("num_preemptions", 4, 0),
        ("params_n", 2, 1 + 3),
        ("max_num_generation_tokens", 2, 5 + 1),
    ]:
        found = [scrape.value(f"vllm:request_{name}_{part}") for part in ("count", "sum")]
        assert found == [count, total], name
    assert scrape.value("vllm:prompt_tokens_cached_total") == 3 * 32
    assert scrape.value("vllm:prompt_tokens_by_source_total", source="local_compute") == 40 + 3 * 8


def test_memory_and_residency_agree_with_the_status(daemon):
    scrape = Scrape(daemon)
    memory = daemon.status()["devices"][0]["memory"]
    for kind in "weights", "workspace", "adapters", "kv", "cached", "free":
        assert scrape.value("lorad_memory_bytes", kind=kind) == memory[kind]
    assert scrape.value("lorad_adapters") == 3
    assert scrape.value("lorad_resident_versions", tier="device") == 2
    assert scrape.value("lorad_swap_seconds_count", stage="host_to_device") == 2
    ((labels, value),) = scrape.find("vllm:lora_requests_info")
    assert labels["running_lora_adapters"].split(",") == ["a", AWKWARD]
    assert int(labels["max_lora"]) > 2
    assert abs(value - time.time()) < 600


def test_series_stay_bounded_and_lose_no_request(tiny, serve):
    names = [f"n{i}" for i in range(270)]
    daemon = serve(tiny.model(), adapters=dict.fromkeys(names, tiny.adapter("a")))
    for name in names:
        daemon.complete([1], model=name, max_tokens=1)
    series = Scrape(daemon).find("lorad_adapter_requests_total")
    assert len(series) == 256 + 2
    assert sum(value for _, value in series) == len(names)
    assert re.findall(r'adapter="(\w+)@1"', daemon.log) == names, "one content, logged by each name"


def test_the_log_names_the_replicas_that_served_a_request(tiny, serve):
    flags = "--device", devices(2), "--replicas", 2
    daemon = serve(tiny.model(), *flags, adapters=tiny.adapters("ab"))
    for name in "ab":
        daemon.complete([1], model=name, max_tokens=1)
    holders = [daemon.get(f"/admin/adapter?name={name}").ok()["replicas"] for name in "ab"]
    with daemon.workers_paused(until_requests=16):
        call = daemon.send("POST", "/v1/completions", {"prompt": [1], "n": 16, "max_tokens": 1})
    call.reply().ok()
    *alone, spread = (names.split(",") for names in re.findall(r" replica=(\S+)", daemon.log))
    assert alone == holders and holders[0] != holders[1]
    assert sorted(spread) == sorted(holders[0] + holders[1])


def test_tokenizer_info_has_what_transformers_reads(daemon, tiny):
    from transformers import AutoTokenizer

    expected = AutoTokenizer.from_pretrained(tiny.model())
    info = daemon.get("/tokenizer_info").ok()
    for key in "bos_token", "eos_token", "pad_token", "chat_template":
        assert info[key] == getattr(expected, key)
