"""Adds up pytest's JUnit reports into one closing line, and fails unless every test passed."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def print_slowest_files(report: Path, cases: list[ElementTree.Element]) -> None:
    seconds = Counter()
    for case in cases:
        seconds[case.get("classname")] += float(case.get("time", 0))
    print(f"{report.stem}: {len(cases)} tests took {seconds.total():.0f} s, over all runners")
    for name, spent in seconds.most_common(5):
        print(f"{spent:8.1f} s  {name}")


def main(reports: list[Path]) -> int:
    passed = failed = skipped = 0
    for report in reports:
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        if not cases:
            print(f"{report}: no test ran")
            failed += 1
        print_slowest_files(report, cases)
        for case in cases:
            outcomes = {child.tag for child in case}
            if outcomes & {"failure", "error"}:
                failed += 1
            elif "skipped" in outcomes:
                skipped += 1
            else:
                passed += 1
    print(f"{passed} passed, {failed} failed" + (f", {skipped} skipped" if skipped else ""))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
