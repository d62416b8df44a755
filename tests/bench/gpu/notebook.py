"""What a run of the benchmark has found so far."""

import json
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tests.bench.gpu.report import Results


class Notebook:
    """Prints each finding at once, and saves each part that ends well. So a failure or a kill keeps
    the parts before it, and leaves none in pieces."""

    def __init__(self, path: Path, card: dict[str, Any]) -> None:
        self.path = path
        self.results: Results = {"card": card}
        self.failed: list[str] = []
        self.started_s = time.perf_counter()

    def _print(self, part: str, text: object) -> None:
        print(f"{time.perf_counter() - self.started_s:4.0f} s  {part}: {text}", file=sys.stderr)

    def _gather(self, part: str, found: Any) -> Any:
        if isinstance(found, dict | float):
            self._print(part, "done")
            return found
        items = []
        for item in found:
            self._print(part, item)
            items.append(asdict(item))
        return items

    def take(self, part: str, work: Callable[[], Any], check: Callable[[], None]) -> None:
        """The work gives dataclasses one by one, or its whole result as JSON. `check` follows it,
        and can fail the part too."""
        try:
            try:
                found = self._gather(part, work())
            finally:
                check()
            self.results[part] = found
        except Exception:
            self.failed.append(part)
            self._print(part, traceback.format_exc())
        self.path.write_text(json.dumps(self.results, indent=1) + "\n")
