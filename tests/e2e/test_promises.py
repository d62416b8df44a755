"""The tests that docs/reliability.md gives as evidence are there."""

import re

from tests.e2e.daemon import ROOT


def test_every_test_that_the_manual_names_exists():
    named = re.findall(r"`(test_[^`:]+)(?:::([^`]+))?`", (ROOT / "docs/reliability.md").read_text())
    files = {path.name: path for path in ROOT.glob("tests/*/test_*.*")}

    def exists(file, test):
        definition = rf"^(def|static void) {re.escape(test)}\(" if test else "test_"
        return file in files and re.search(definition, files[file].read_text(), re.MULTILINE)

    assert len(named) > 50
    assert [f"{file}::{test}" for file, test in named if not exists(file, test)] == []
