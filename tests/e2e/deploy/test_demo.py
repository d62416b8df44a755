"""The demo, and its real model and adapters against transformers and PEFT."""

import math
import re
import subprocess
import sys

import pytest

from docs.demo.demo import CLASSIFIER, FOLDER
from tests.oracle.cases import DEMO_ADAPTERS, DEMO_MODEL, F32_TOLERANCE, read_expected
from tests.support.answers import Comparison
from tests.support.daemon import BUILD, DTYPE, ROOT


@pytest.fixture
def expected():
    return read_expected("demo", DEMO_ADAPTERS.values())


def run_demo(lorad):
    command = [sys.executable, ROOT / "docs/demo/demo.py", lorad]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_demo_adapters_are_small_and_answer_differently(expected):
    files = [file for folder in DEMO_ADAPTERS.values() for file in folder.iterdir()]
    assert sum(file.stat().st_size for file in files) <= 3_000_000
    assert len({record["answer"] for record in expected.values()}) == 4


def test_demo_says_so_when_the_daemon_does_not_start():
    demo = run_demo("false")
    assert demo.returncode == 1
    assert demo.stderr == "demo: lorad did not start; its log above says why\n"


@pytest.mark.hub
def test_real_model_and_adapters_match_peft(serve, expected):
    daemon = serve(DEMO_MODEL, "--pool-size", "256M", "--threads", 2, adapters=DEMO_ADAPTERS)
    Comparison(daemon, expected, DTYPE).all_at_once("in a mixed batch", echo=True)
    assert daemon.status()["totals"]["max_step_adapters"] == 3


@pytest.mark.hub
def test_real_classifier_matches_peft(serve):
    answers = read_expected("demo-classifier", [FOLDER / CLASSIFIER])[CLASSIFIER]
    flags = ("--pool-size", "256M", "--device", "cpu", "--dtype", "f32")
    daemon = serve(DEMO_MODEL, *flags, adapters={CLASSIFIER: FOLDER / CLASSIFIER})
    rows = daemon.post("/classify", {"model": CLASSIFIER, "input": list(answers)}).ok()["data"]
    assert [row["label"] for row in rows] == ["count", "cost", "date", "list"]
    for row, answer in zip(rows, answers.values(), strict=True):
        logprobs = [math.log(probability) for probability in answer.values()]
        assert list(map(math.log, row["probs"])) == pytest.approx(logprobs, abs=F32_TOLERANCE)


@pytest.mark.hub
def test_demo_shows_the_answers_of_peft_from_one_batch(expected):
    demo = run_demo(BUILD / "lorad")
    assert demo.returncode == 0, demo.stderr
    shown = re.sub(r"\s+", " ", demo.stdout)
    for name in DEMO_ADAPTERS:
        assert f" {name} {expected[name]['answer']} " in shown
    # The base is less sure of its words, so the default precision may change later ones.
    assert f" base {expected['base']['answer'][:10]}" in shown
    assert " intent count (a classifier's label" in shown
    assert "One step held 5 requests and 4 adapters." in shown
