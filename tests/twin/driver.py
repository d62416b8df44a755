"""Runs tests/drivers/kernels on the folders of cases."""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np

from tests.twin import sampling

Outputs = dict[str, np.ndarray]


class Driver:
    """One back end's program, which takes case after case until one fails or `wrapper` changes."""

    def __init__(self, kind: str, isa: str = "") -> None:
        self.kind, self.isa, self.wrapper = kind, isa, ""
        self.process: subprocess.Popen | None = None

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, said: str = "") -> None:
        process, self.process = self.process, None
        if process:
            said += process.communicate()[0]
            status = process.returncode
            assert status == 0, f"kernels-{self.kind} ended with {status}:\n{said[:6000]}"

    def _start(self) -> subprocess.Popen:
        folder = Path(os.environ.get("LORAD_BUILD", "build")) / "tests/drivers"
        return subprocess.Popen(
            [*shlex.split(self.wrapper), folder / f"kernels-{self.kind}", self.kind],
            env=os.environ | {"LORAD_CPU_ISA": self.isa},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, case: Path, out: Path, wrapper: str = "") -> Outputs:
        """The flat outputs, under names such as "qkv.queries"."""
        if wrapper != self.wrapper:
            self.close()
        self.wrapper = wrapper
        process = self.process = self.process or self._start()
        assert process.stdin and process.stdout
        out.mkdir()
        print(case, out, sep="\n", file=process.stdin, flush=True)
        lines = []
        while (line := process.stdout.readline()) not in ("done\n", ""):
            lines.append(line)
        # A sanitizer reports as it goes, but gives its verdict only at the end.
        if not line or any(not x.startswith("running") and "SANITIZER" not in x for x in lines):
            self.close("".join(lines))
        return {
            path.name: np.fromfile(path, sampling.RESULT if path.suffix == ".results" else "f4")
            for path in sorted(out.iterdir())
        }


def run_driver(kind: str, case: Path, out: Path, isa: str = "") -> Outputs:
    with Driver(kind, isa) as driver:
        return driver.run(case, out)
