"""What the manual points to is there: pages, headings, make targets, files and tests."""

import re

from tests.support.daemon import ROOT

TOP_PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES = [*TOP_PAGES, *sorted((ROOT / "docs").rglob("*.md"))]
MAKE_PARTS = [*(ROOT / "docs").rglob("*.mk"), *(ROOT / "tests").rglob("*.mk")]


def mentions(pattern):
    """Each match in the manual, with its page."""
    found = [(page, match) for page in PAGES for match in re.findall(pattern, page.read_text())]
    assert len(found) > 10
    return found


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves():
    def resolves(page, link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = mentions(r"\]\((?!https?:)([^)]+)\)")
    assert [f"{page.name}: {link}" for page, link in links if not resolves(page, link)] == []


def test_the_readme_leads_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+)", PAGES[0].read_text())}
    assert set(PAGES[1:]) - linked == set()


def test_every_make_target_that_is_named_exists():
    rules = "".join(path.read_text() for path in [ROOT / "Makefile", *MAKE_PARTS])
    targets = set(re.findall(r"^([a-z-]+):", rules, re.MULTILINE))
    named = mentions(r"(?m)(?:`|^)make ([a-z-]+)(?![\w/=])")
    assert [f"{page.name}: {target}" for page, target in named if target not in targets] == []


def test_every_source_path_that_is_named_exists():
    paths = mentions(r"`((?:daemon|db|kernels|tests|tui)/[a-z\d_/.*-]*)`")
    assert [f"{page.name}: {path}" for page, path in paths if not any(ROOT.glob(path))] == []


def test_every_test_that_is_named_exists():
    files = {path.name: path for path in ROOT.glob("tests/**/test_*.*")}

    def exists(file, test):
        definition = rf"^(def|static void) {re.escape(test)}\(" if test else "test_"
        return file in files and re.search(definition, files[file].read_text(), re.MULTILINE)

    named = [name for _, name in mentions(r"`(test_[^`:]+)(?:::([^`]+))?`")]
    assert [f"{file}::{test}" for file, test in named if not exists(file, test)] == []
