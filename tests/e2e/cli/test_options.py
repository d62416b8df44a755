"""The command line, its variables, and the choice of a device."""

import json
import re

import pytest

from tests.support.daemon import ROOT
from tests.support.programs import run_lorad


@pytest.fixture
def plan(tiny):
    def run(*flags, **options):
        return run_lorad("plan", "--json", "--model", tiny.model(), *flags, **options)

    return run


def test_help_and_the_manual_list_the_same_options():
    result = run_lorad("--help")
    assert result.returncode == 0
    assert "Examples" in result.stdout
    manual = (ROOT / "docs/options.md").read_text()
    in_help = set(re.findall(r"^  (--[a-z0-9-]+)", result.stdout, re.MULTILINE))
    assert in_help == set(re.findall(r"^\| `(--[a-z0-9-]+)", manual, re.MULTILINE))


def test_version_needs_no_model():
    assert re.fullmatch(r"lorad \d+\.\d+\.\d+\n", run_lorad("--version").stdout)


def test_both_spellings_and_the_environment_set_an_option(plan):
    def sequences(*flags, **environment):
        return json.loads(plan(*flags, environment=environment).stdout)["max_num_seqs"]

    assert sequences() == 256
    assert sequences("--max-num-seqs", 7) == 7
    assert sequences("--max-num-seqs=8") == 8
    assert sequences(LORAD_MAX_NUM_SEQS="9") == 9
    assert sequences("--max-num-seqs=8", LORAD_MAX_NUM_SEQS="nonsense") == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pool-sise", "1G"], "did you mean --pool-size?"),
        (["--max-num-seq", "1"], "did you mean --max-num-seqs?"),
        (["--frobnicate"], "unknown option --frobnicate\n"),
        (["--threads"], "--threads needs a value"),
        (["--threads", "--no-auth"], "--threads needs a value"),
        (["--threads", "0"], "--threads: '0' is not a whole number from 1 to 1024"),
        (["--threads", "1.5"], "--threads: '1.5' is not a whole number"),
        (["--adapter-memory-fraction", "nan"], "not a number from 0 to 1"),
        (["--pool-size", "lots"], "--pool-size"),
        (["--dtype", "int3"], "not one of auto|f32|f16|bf16"),
        (["--socket="], "--socket: the value is empty"),
        (["--lora-modules", "a=x", "b"], "'b' is not NAME=SOURCE"),
        (["--lora-modules", "a=x", "a=y"], "'a' is given twice"),
        (["--no-auth", "--api-key", "k"], "contradicts"),
        (["--api-key", "j", "k", "--admin-key", "k"], "must differ"),
        (["--json"], "only for `lorad plan`"),
        (["stray"], "unexpected argument 'stray'"),
    ],
)
def test_a_mistake_is_a_usage_error_that_names_it(flags, message, tmp_path):
    places = ["--model", tmp_path, "--socket", tmp_path / "s", "--state", tmp_path / "state"]
    result = run_lorad(*places, *flags)
    assert result.returncode == 2
    assert message in result.stderr


def test_a_missing_model_and_a_bad_variable_are_named(plan):
    assert "--model is needed" in run_lorad().stderr
    assert "LORAD_THREADS: 'x'" in plan(environment={"LORAD_THREADS": "x"}).stderr


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "lorad-cuda was not built"),
        ("echo 'libcublasLt.so.12: cannot open' >&2; exit 127", "libcublasLt.so.12: cannot open"),
        ("""echo '{"devices": [], "reason": "no driver"}'""", "no GPU was found: no driver"),
    ],
)
def test_auto_says_why_it_took_the_cpu_and_cuda_fails_for_that_reason(
    tiny, installed, script, reason
):
    program = installed(script)
    auto = run_lorad("plan", "--model", tiny.model(), program=program)
    assert re.search(rf"Device +cpu \(.*{reason}", auto.stdout)
    cuda = run_lorad("plan", "--model", tiny.model(), "--device", "cuda", program=program)
    assert cuda.returncode == 1
    assert reason in cuda.stderr


def test_a_listed_gpu_is_planned_for(plan, installed):
    cards = [{"name": "small", "memory_bytes": 8 << 30}, {"name": "big", "memory_bytes": 80 << 30}]
    program = installed(f"echo '{json.dumps({'devices': cards})}'")
    for flags, expected in ([], ("cuda:0", 8 << 30)), (["--device=cuda:1"], ("cuda:1", 80 << 30)):
        report = json.loads(plan(*flags, program=program).stdout)
        assert (report["device"], report["device_memory"]) == expected
    assert "numbered 0 to 1" in plan("--device=cuda:2", program=program).stderr
    assert "not auto, cpu, cuda or cuda:N" in plan("--device=tpu", program=program).stderr
