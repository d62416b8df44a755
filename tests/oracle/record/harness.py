"""Runs lm-evaluation-harness through lorad and through transformers with PEFT, and compares.

The tasks are generated sums, put to a seeded model: the scores mean nothing, but they have to be
the same. The exit status is 1 if a score, a log-likelihood or a generated text differs.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.oracle.cases import F32_TOLERANCE
from tests.oracle.tiny import Tiny
from tests.support.daemon import BASE, Daemon

QUESTIONS = 40
TASKS: dict[str, dict[str, Any]] = {
    "sums_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "sums_likelihood": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[answer]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "sums_generation": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path) -> list[dict[str, Any]]:
    generator = random.Random(0)
    with open(folder / "sums.jsonl", "w") as file:
        for _ in range(QUESTIONS):
            left, answer = generator.randrange(100), generator.randrange(4)
            rights = generator.sample(range(900), 4)
            row = {"question": f"What is {left} plus {rights[answer]}?", "answer": answer}
            print(json.dumps(row | {"choices": [f"It is {left + r}" for r in rights]}), file=file)
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": file.name}},
        "test_split": "test",
        "doc_to_text": "{{question}}",
    }
    return [shared | task | {"task": name} for name, task in TASKS.items()]


def evaluate(folder: Path, kind: str, **arguments: Any) -> Any:
    # These read the environment when they are imported.
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    only_ours = TaskManager(include_defaults=False)  # Indexing the built-in tasks takes long.
    settings = {"batch_size": 8, "device": "cpu", "bootstrap_iters": 0, "task_manager": only_ours}
    return simple_evaluate(kind, arguments, write_tasks(folder), **settings)


def compare(model: str, ours: Any, theirs: Any) -> bool:
    """Prints the scores side by side, and says whether every response agrees."""
    same, worst = True, 0.0
    for name, task in TASKS.items():
        for metric in task["metric_list"]:
            mine, other = (r["results"][name][f"{metric['metric']},none"] for r in (ours, theirs))
            same &= abs(mine - other) <= F32_TOLERANCE * abs(other)
            print(f"{model:8} {name:16} {metric['metric']:12} {mine:14.6g} {other:14.6g}")
        for mine, other in zip(ours["samples"][name], theirs["samples"][name], strict=True):
            for found, wanted in zip(mine["filtered_resps"], other["filtered_resps"], strict=True):
                if isinstance(wanted, str):
                    same &= found == wanted
                else:
                    worst = max(worst, abs(found[0] - wanted[0]))
                    same &= found[1] == wanted[1]
    same &= worst <= F32_TOLERANCE
    print(f"{model}: {'the same' if same else 'DIFFERENT'}; log-likelihoods are within {worst:.1e}")
    return same


def run(folder: Path) -> bool:
    os.environ.update(HF_HOME=str(folder), HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    os.environ.update(no_proxy="127.0.0.1", TQDM_DISABLE="1", OMP_NUM_THREADS="1")
    tiny = Tiny(folder)
    base, adapter = str(tiny.model()), str(tiny.adapter("a"))
    flags = "--listen", "127.0.0.1:0"
    results = {}
    with Daemon(base, *flags, adapters={"adapter": adapter}) as daemon:
        url = f"http://127.0.0.1:{daemon.port}/v1/completions"
        for model, peft in (BASE, None), ("adapter", adapter):
            results[model] = (
                evaluate(
                    folder,
                    "local-completions",
                    model=model,
                    base_url=url,
                    tokenizer=base,
                    tokenizer_backend="huggingface",
                ),
                evaluate(folder, "hf", pretrained=base, peft=peft, dtype="float32"),
            )
    print(f"{'':38} {'lorad':>14} {'transformers':>14}")
    return all([compare(model, *pair) for model, pair in results.items()])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if run(Path(scratch)) else 1)
