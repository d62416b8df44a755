"""Checks every #include against the table of folders in docs/architecture.md.

python3 tests/includes.py [ROOT]

The first cell of a row names the row's files, and the last what else they may include. There,
"all above" stands for the files of the earlier rows, less those named after "but". A file belongs
to the smallest row that names it. A name is a glob, or a folder with all below it; one that is not
at the top level is in daemon/. A file also answers for what it includes through another row's
headers, if they are in its own folder or one above.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

CHECKED = ("daemon", "db", "kernels", "tui")
SUFFIXES = (".c", ".h", ".cu", ".cuh")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


@dataclass
class Row:
    own: set[Path]
    allowed: set[Path]


def files_named(root: Path, cell: str) -> set[Path]:
    files: set[Path] = set()
    for name in re.findall(r"`([^`]+)`", cell):
        found = [*root.glob(name)] or [*root.glob(f"daemon/{name}")]
        if not found:
            sys.exit(f"docs/architecture.md: `{name}` in the table of folders matches no file")
        files.update(found, *(path.rglob("*") for path in found if path.is_dir()))
    return files


def read_rows(root: Path) -> list[Row]:
    text = (root / "docs/architecture.md").read_text()
    rows: list[Row] = []
    for line in text.partition("| May include |\n")[2].partition("\n\n")[0].splitlines()[1:]:
        title, *_, cell = line.strip("| ").split(" | ")
        own = files_named(root, title)
        named, _, excepted = cell.partition(" but ")
        above = {file for row in rows for file in row.own} if "all above" in named else set()
        allowed = own | files_named(root, named) | (above - files_named(root, excepted))
        rows.append(Row(own, allowed))
    return rows


@cache
def includes(root: Path, file: Path) -> list[tuple[int, Path]]:
    """The project's own headers that the file includes, with their line numbers."""
    found = []
    for number, line in enumerate(file.read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            places = [folder / match[1] for folder in (file.parent, root, root / "daemon")]
            found += [(number, place.resolve()) for place in places if place.is_file()][:1]
    return found


def forbidden(root: Path, file: Path, header: Path, row: Row, seen: set[Path]) -> list[Path]:
    """A chain of includes from this header to one that the file may not have, or nothing."""
    if header not in row.allowed:
        return [header]
    if header in seen or header in row.own or header.parent not in file.parents:
        return []
    seen.add(header)
    for _, inner in includes(root, header):
        if chain := forbidden(root, file, inner, row, seen):
            return [header, *chain]
    return []


def violations(root: Path) -> Iterator[str]:
    rows = sorted(read_rows(root), key=lambda row: len(row.own))
    files = [file for top in CHECKED for file in (root / top).rglob("*") if file.suffix in SUFFIXES]
    for file in sorted(files):
        name = file.relative_to(root)
        row = next((row for row in rows if file in row.own), None)
        if not row:
            yield f"{name}: no row of the table in docs/architecture.md names it"
            continue
        for number, header in includes(root, file):
            if chain := forbidden(root, file, header, row, set()):
                path = " -> ".join(str(link.relative_to(root)) for link in chain)
                yield f"{name}:{number}: docs/architecture.md does not let it include {path}"


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]
    sys.exit("\n".join(violations(root.resolve())) or 0)
