"""Runs fuzz targets with their seeds and dictionaries.

python -m tests.fuzz.run BUILD --seconds 600 TARGET...   goes on from BUILD/corpus
python -m tests.fuzz.run BUILD --replay FILE TARGET      repeats a finding
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.fuzz import seeds
from tests.oracle.tiny import Lora, write_adapter, write_checkpoint

ROOT = Path(__file__).resolve().parents[2]
REGRESSIONS = Path(__file__).parent / "regressions"
FAMILY = "qwen2-window"


@dataclass(frozen=True)
class Target:
    seeds: Callable[[Path], Iterator[seeds.Parts]]
    sources: tuple[str, ...]  # Their string literals make the dictionary.
    syntax: str = ""  # More for it, parted by spaces.
    most_bytes: int = 8192


_JINJA = "{{ }} {% %} {%- -%} {# #} ** // == != <= ~ [::-1] %s {} \\u 9223372036854775807 1e308"
_REGEX = r"(?: (a|b) [^a-z] {2,} {0,999} {99} .* +? \d \W \s \x \u \p{L} #/$defs/ #"
_HTTP = "Transfer-Encoding: chunked Connection: close Upgrade: CONNECT HTTP/2.0 ffffffff"
_MARKS = '<|"|> <parameter=a> </parameter> </function> <|channel|>final to=functions. None 007'
_MIX = "a b a@1 :0.5 + @sha256: :1e39 :nan & = %ff * [!a] NaN 18446744073709551615"
TARGETS = {
    "safetensors": Target(
        seeds.safetensors, ("formats/tensors/safetensors.c", "formats/tensors/tensor.c")
    ),
    "pickle": Target(
        seeds.pickle, ("formats/tensors/pickle.c", "formats/tensors/torch_zip.c"), most_bytes=32768
    ),
    "configs": Target(
        seeds.configs, ("formats/*.c", "formats/peft/**/*.c", "model/**/*.c"), _REGEX, 32768
    ),
    "tokenizer": Target(seeds.tokenizer, ("text/tokenizer/**/*.c",), _REGEX, 16384),
    "template": Target(seeds.template, ("text/chat/*.c", "text/jinja/*.c"), _JINJA, 4096),
    "schema": Target(seeds.schema, ("text/grammar/*.c",), _REGEX, 4096),
    "request": Target(seeds.request, ("api/**/*.c", "control/imports/*.c"), _MIX, 4096),
    "reply": Target(seeds.reply, ("text/output/*.c",), _MARKS, 2048),
    "data": Target(seeds.data, ("../tui/eval/data.c", "../tui/eval/csv_rows.c"), '"" , ; |', 1024),
    "http": Target(seeds.http, ("api/http/reader.c",), _HTTP, 1024),
}


def _words(target: Target) -> list[str]:
    found = {pattern: sorted((ROOT / "daemon").glob(pattern)) for pattern in target.sources}
    assert all(found.values()), f"a source has moved: {found}"
    files = [file for group in found.values() for file in group]
    code = re.sub(r"#include.*", "", "".join(file.read_text() for file in files))
    literals = re.findall(r'"([^\s"\\%]{2,48})"', code)
    return sorted({*literals, *target.syntax.split()})


def prepare(name: str, folder: Path) -> None:
    """Fills the folder that the target finds in FUZZ_FOLDER."""
    for part in ("seeds", "scratch", "making"):
        (folder / part).mkdir()
    for number, parts in enumerate(TARGETS[name].seeds(folder / "making")):
        (folder / "seeds" / f"{number:03}").write_bytes(seeds.encode(parts))
    words = _words(TARGETS[name])
    (folder / "words.json").write_text(json.dumps(words))
    spelled = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
    (folder / "dictionary").write_text("".join(f'"{word}"\n' for word in spelled))
    write_checkpoint(folder / "model", FAMILY)
    for adapter in "ab":
        write_adapter(folder / adapter, FAMILY, adapter, Lora(rank=2, targets=("k_proj",)))


def command(build: Path, name: str, folder: Path, *arguments: str | Path) -> list[str | Path]:
    (build / "findings").mkdir(exist_ok=True)
    return [
        *["env", f"FUZZ_FOLDER={folder}", "UBSAN_OPTIONS=print_stacktrace=1"],
        build / "tests/fuzz/targets" / name,
        f"-dict={folder / 'dictionary'}",
        f"-max_len={TARGETS[name].most_bytes}",
        f"-artifact_prefix={build / 'findings' / name}-",
        *["-timeout=30", "-rss_limit_mb=2048", "-malloc_limit_mb=512", "-print_final_stats=1"],
        *arguments,
    ]


def _fuzz(build: Path, name: str, folder: Path, seconds: int) -> bool:
    corpus, log = build / "corpus" / name, build / f"{name}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    inputs = [corpus, folder / "seeds", *REGRESSIONS.glob(name)]
    line = command(build, name, folder, f"-max_total_time={seconds}", *inputs)
    with log.open("w") as output:
        status = subprocess.call(line, stderr=output)
    lines = log.read_text(errors="replace").splitlines()
    last = max((at for at, line in enumerate(lines) if re.match(r"#\d+\t", line)), default=0)
    print(f"{name}:", "\n".join(lines[last:] if status else lines[last : last + 1]), flush=True)
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs fuzz targets, one after the other.")
    parser.add_argument("build", type=Path)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--replay", type=Path)
    options = parser.parse_args()
    failed = False
    for name in options.targets:
        # Most targets write files for each input, which is quickest in memory.
        with TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as path:
            folder = Path(path)
            prepare(name, folder)
            if options.replay:
                failed |= subprocess.call(command(options.build, name, folder, options.replay)) != 0
            else:
                failed |= not _fuzz(options.build, name, folder, options.seconds)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
