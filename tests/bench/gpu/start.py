"""From the command to `/health`, with a real checkpoint's worth of weights in the page cache."""

import shutil
import time

from tests.bench.rig import Figure, Rig
from tests.oracle.tokenizer import write_tokenizer


def measure_start(rig: Rig) -> list[Figure]:
    model = rig.model("checkpoint")
    rig.shapes.write_checkpoint(model)
    write_tokenizer(model)
    started_s = time.perf_counter()
    with rig.serve(model=model):
        ready_s = time.perf_counter() - started_s
    shutil.rmtree(model)
    return [Figure("Start to ready, with the weights in the page cache", "", ready_s, 5, "s")]
