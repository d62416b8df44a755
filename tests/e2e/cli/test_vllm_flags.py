"""Every flag of vLLM's is mapped, explained or refused by its name."""

import json
import re

import pytest

from tests.support.daemon import ROOT
from tests.support.programs import run_lorad
from tests.support.vllm_flags import SWITCHES, WITH_A_VALUE, WITH_SEVERAL


def plan(tiny, *flags, environment=None):
    return run_lorad(
        "plan", "serve", tiny.model(), "--json", "--device=cpu", *flags, environment=environment
    )


@pytest.mark.plain_build
def test_no_flag_is_unknown_and_the_manual_has_each():
    """All are given at once, and the one that an error names is taken out."""
    given = {flag: [] for flag in SWITCHES} | {flag: ["1"] for flag in WITH_A_VALUE}
    given |= {flag: ["a=1", "b=2"] for flag in WITH_SEVERAL}
    given |= {"--log-level": ["CRITICAL"], "--uvicorn-log-level": ["trace"]}
    manual = (ROOT / "docs/migrating.md").read_text() + (ROOT / "docs/options.md").read_text()
    assert [flag for flag in given if not re.search(rf"`{flag}[` ]", manual)] == []

    refused = set()
    while True:
        words = [word for flag in given if flag not in refused for word in [flag, *given[flag]]]
        result = run_lorad(*words, "--version")
        if result.returncode == 0:
            break
        named = re.search(r" (-[\w-]+): ", result.stderr)
        assert named and named[1] in given.keys() - refused, result.stderr
        refused.add(named[1])
    assert {"--middleware", "--lora-target-modules", "--masked-token-ids", "--headless"} <= refused
    assert not refused & {
        "--shutdown-timeout",
        "--log-level",
        "--nnodes",
        "--stream-interval",
        "-ep",
    }


def test_short_forms_are_explained_and_defaults_pass_in_silence(tiny):
    flags = """-O3 -O 2 -cc.mode=3 --speculative-config.num_speculative_tokens 3 --nnodes 1
        --structured-outputs-config {"backend":"xgrammar"} --no_enable_sleep_mode --convert auto
        --tokenizer-revision main --kv-events-config.topic kv --no-headless"""
    result = plan(tiny, *flags.split())
    assert result.returncode == 0, result.stderr
    assert re.findall(r"(-\S+) (?:is not needed|has no effect)", result.stderr) == [
        *("--optimization-level", "-cc", "--speculative-config", "--structured-outputs-config"),
        "--kv-events-config",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hf-overrides.sliding_window 8", "--hf-overrides.sliding_window: give the flag before"),
        ('--structured-outputs-config {"disable_any_whitespace":true}', "'disable_any_whitespace'"),
        ("--tokenizer-revision v2", "--tokenizer-revision: 'v2' is not supported"),
        ("--device-ids GPU-8a7b", "UUIDs in CUDA_VISIBLE_DEVICES"),
        ("--shutdown-timeout soon", "--drain-timeout: 'soon'"),
        ("--max-num-queued-reqs many", "--max-waiting: 'many'"),
        ("--root-path llm?", "--root-path"),
    ],
)
def test_a_value_that_cannot_be_honoured_is_named(tiny, flags, message):
    result = plan(tiny, *flags.split())
    assert result.returncode == 2 and message in result.stderr, result.stderr


def test_devices_and_their_memory_are_mapped(tiny):
    flags = "--device-memory", "10G", "--device-memory-utilization", 0.5, "--device-ids", "0"
    assert json.loads(plan(tiny, *flags).stdout)["budget"] == 5 << 30


def test_the_flag_for_a_token_is_not_an_implicit_one(tiny, hub, tmp_path):
    hub.publish("org/base", tiny.model())
    hub.restrict("org/base", "hf_secret")
    (tmp_path / "token").write_text("hf_secret")
    environment = hub.environment(tmp_path, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")
    for flags, status in ([], 1), (["--hf-token"], 0):
        result = run_lorad(
            "plan", "serve", "org/base", "--device=cpu", *flags, environment=environment
        )
        assert result.returncode == status, result.stderr


def test_routes_answer_with_and_without_the_root_path_under_the_same_keys(tiny, serve):
    flags = "--root-path", "/llm/", "--shutdown-timeout", 0, "--listen", "127.0.0.1:0"
    daemon = serve(tiny.model(), *flags, "--api-key", "key", "--admin-key", "admin")
    for key, path, status in [
        ("key", "/llm/v1/models", 200),
        ("key", "/v1/models", 200),
        (None, "/llm", 200),
        (None, "/llm/v1/models", 401),
        ("key", "/llmx/v1/models", 404),
        ("admin", "/llm/admin/status", 200),
    ]:
        assert daemon.tcp(key).get(path).status == status, path
    assert daemon.tcp("key").get("/llm/admin/status").status in (401, 403)
