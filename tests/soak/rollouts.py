"""Names whose versions keep changing, and what each version must answer."""

import math
import random
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tests.oracle.cases import plain_loras
from tests.oracle.tensors import write_tensors
from tests.oracle.tiny import adapter_tensors, write_adapter
from tests.support.daemon import Daemon
from tests.support.loractl import admin, import_path

FAMILY = "llama3"


def write_disguised(folder: Path, content: str, draw: random.Random) -> None:
    """The recorded adapter with some ranks negated in both factors: new bytes, the same sums."""
    lora = plain_loras(FAMILY)[content]
    write_adapter(folder, FAMILY, content, lora)
    tensors = adapter_tensors(FAMILY, content, lora)
    for a in [name for name in tensors if ".lora_A." in name]:
        b = a.replace(".lora_A.", ".lora_B.")
        signs = np.array(draw.choices([-1, 1], k=lora.rank), tensors[a].dtype)
        tensors[a], tensors[b] = tensors[a] * signs[:, None], tensors[b] * signs
    write_tensors(folder / "adapter_model.safetensors", tensors, lora.dtype)


@dataclass
class Name:
    """Its versions are the `contents` in turn, each time in a new disguise."""

    daemon: Daemon
    name: str
    contents: tuple[str, ...]
    live: int = 0
    _content_of: dict[int, str] = field(default_factory=dict)
    _retired_s: dict[int, float] = field(default_factory=dict)

    def content_served(self, version: int, sent_s: float) -> str:
        retired_s = self._retired_s.get(version, -math.inf)
        assert sent_s <= retired_s, f"{self.name}@{version} answered when it was out of service"
        return self._content_of[version]

    def roll_out(self, draw: random.Random) -> None:
        """Imports a version, perhaps tries it as a canary, promotes it and perhaps goes back."""
        content = self.contents[len(self._content_of) % len(self.contents)]
        folder = self.daemon.folder / "incoming"
        write_disguised(folder, content, draw)
        new, old = import_path(self.daemon, self.name, folder, promote=False)["version"], self.live
        shutil.rmtree(folder)
        self._content_of[new], self._retired_s[new] = content, math.inf
        if old and draw.random() < 0.5:
            admin(self.daemon, "promote", name=f"{self.name}@{new}", share=0.5)
        self._go_live(new, "promote", name=f"{self.name}@{new}")
        if old and draw.random() < 0.25:
            self._go_live(old, "rollback", name=self.name)

    def _go_live(self, version: int, route: str, **arguments: Any) -> None:
        self._retired_s[version] = math.inf
        assert admin(self.daemon, route, **arguments)["version"] == version
        self._retired_s[self.live], self.live = time.monotonic(), version
