"""What the GPU benchmark keeps of a run, and what it publishes."""

import json
from dataclasses import asdict

import pytest

from tests.bench.gpu import report
from tests.bench.gpu.decode import Batch
from tests.bench.gpu.notebook import Notebook
from tests.bench.rig import Figure

FIGURE = Figure("A figure", "", 1, None)
OLD_PAGE = "Top\n<!-- make bench -->\n\n### A\n\nold A\n\n### B\n\nold B\n\n<!-- end -->\nBottom\n"


def fail():
    raise RuntimeError("the worker died")


def test_only_parts_that_end_well_are_saved(tmp_path):
    def cut_short():
        yield FIGURE
        fail()

    notebook = Notebook(tmp_path / "bench.json", {})
    notebook.take("cut short", cut_short, lambda: None)
    notebook.take("whole", lambda: [FIGURE], lambda: None)
    notebook.take("unsound", lambda: [FIGURE], fail)
    assert json.loads(notebook.path.read_text()) == {"card": {}, "whole": [asdict(FIGURE)]}
    assert notebook.failed == ["cut short", "unsound"]


def whole_run(card):
    times = {"base_ms": 1, "lora_ms": 2, "lora_ms_by_kernels": {"theirs": 2}}
    steps = [{"requests": 8, "rows_each": rows} | times for rows in (1, 1024)]
    return {part: [asdict(FIGURE)] for part in report.FIGURE_PARTS} | {
        "card": {"name": card, "read_bytes_per_s": 1, "copy_bytes_per_s": 1},
        "decode": [asdict(Batch(8, 8, 1, 1, 1, 1, 1, 1))],
        "prefill": 1.0,
        "peer": {"kernels": "theirs", "attention": "theirs", "steps": steps},
    }


@pytest.mark.parametrize(("whole", "partial"), ["AB", "BA"])
def test_a_card_is_published_only_when_it_has_all_parts(tmp_path, monkeypatch, whole, partial):
    monkeypatch.setattr(report, "PAGE", tmp_path / "page.md")
    monkeypatch.setattr(report, "CHART", tmp_path / "chart.svg")
    report.PAGE.write_text(OLD_PAGE)
    report.publish([whole_run(whole), whole_run(partial) | {"traffic": None}])
    new = report.tables([whole_run(whole)])
    assert report.PAGE.read_text() == OLD_PAGE.replace(f"### {whole}\n\nold {whole}", new)
    assert report.CHART.exists() == (whole == "A")


@pytest.mark.parametrize(
    ("text", "cause"), [('{"card": {"na', "as JSON"), ("[1]", "not from the GPU benchmark")]
)
def test_a_file_that_holds_no_results_is_named(tmp_path, monkeypatch, capsys, text, cause):
    path = tmp_path / "wrong.json"
    path.write_text(text)
    monkeypatch.setattr("sys.argv", ["report", str(path)])
    with pytest.raises(SystemExit):
        report.main()
    error = capsys.readouterr().err
    assert str(path) in error
    assert cause in error
