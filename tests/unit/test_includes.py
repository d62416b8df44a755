"""The lint of include directions, on a copy of the tree with mistakes in it."""

import shutil
import subprocess
import sys

from tests.includes import CHECKED
from tests.support.daemon import ROOT


def test_wrong_directions_and_unlisted_folders_are_named(tmp_path):
    for folder in CHECKED:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/architecture.md", tmp_path / "docs")
    added = {
        "daemon/api/generation/narrow.c": '#include "control/requests.h"',  # allowed
        "daemon/api/generation/policy.c": '#include "control/names/rollout.h"',
        "daemon/api/generation/admin.c": '#include "api/admin/admin.h"',
        "daemon/api/dialects/whole.c": '#include "api/service.h"',
        "daemon/api/http/dialect.c": '#include "api/dialects/openai/openai.h"',
        "daemon/api/admin/inside.c": '#include "control/state.h"',
        "daemon/control/reply.c": '#include "api/http/http.h"',
        "daemon/control/requests.h": '#include "control/control.h"',
        "daemon/base/up.c": '#include "db/catalog_tables.h"',
        "daemon/engine/relay.h": '#include "history/history.h"',  # allowed, but not to the pool
        "daemon/engine/scheduler/pool.cu": '#include "engine/relay.h"',
        "daemon/text/jinja/sideways.c": '#include "../../hub/hub.h"',
        "daemon/unlisted/new.c": "",
        "kernels/cuda/twin.cu": '#include "kernels/cpu/device.h"',
        "tui/shortcut.c": "#include <db/catalog_tables.h>",
    }
    for name, text in added.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    command = [sys.executable, ROOT / "tests/includes.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    blamed = {line.partition(":")[0] for line in result.stderr.splitlines()}
    allowed = {"daemon/engine/relay.h", "daemon/api/generation/narrow.c"}
    assert blamed & added.keys() == added.keys() - allowed
    assert "daemon/engine/relay.h -> daemon/history/history.h" in result.stderr
