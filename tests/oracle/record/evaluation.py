"""Records what `loractl eval` has to find on the data sets of tests/oracle/evaluation.py.

For each data set the record holds:
  rows       the data, where PEFT's own answers made it
  losses     by version, the `loss` that transformers computes for each row, and its `tokens`
  outputs    by version, the greedy answer to each of those rows
  interval   the second version's mean loss less the first's, and its 95% confidence interval
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import stats
from statsmodels.regression.linear_model import OLS
from transformers import PreTrainedTokenizerFast

from tests.oracle.cases import BASE
from tests.oracle.evaluation import DATA, FORGETFUL_TEMPLATE, OWN_ANSWERS, Row, versions
from tests.oracle.record.reference import SAFE_MARGIN, Subject
from tests.oracle.tiny import Tiny

IGNORED = -100
OWN_ROWS = 12


def answers_of(tokenizer: Any, row: Row, template: str | None) -> Iterator[tuple[Any, Any]]:
    """The tokens of each answer's prompt, and those of the two together."""
    if "text" in row:
        yield [], tokenizer.encode(row["text"])
    elif "prompt" in row:
        yield tokenizer.encode(row["prompt"]), tokenizer.encode(row["prompt"] + row["completion"])
    for i, message in enumerate(row.get("messages", [])):
        if message["role"] == "assistant" and message.get("weight", 1):
            prompt, whole = (
                tokenizer.apply_chat_template(
                    row["messages"][:end], chat_template=template, add_generation_prompt=end == i
                )["input_ids"]
                for end in (i, i + 1)
            )
            yield prompt, whole[: whole.index(tokenizer.eos_token_id, len(prompt)) + 1]


def token_losses(model: Any, tokenizer: Any, row: Row, template: str | None) -> tuple[Any, Any]:
    """The loss that a trainer would log for the row, and the terms of that mean."""
    total, terms = 0.0, []
    for prompt, whole in answers_of(tokenizer, row, template):
        start = max(1, next(i for i, token in enumerate(whole) if prompt[i : i + 1] != [token]))
        labels = torch.tensor([[IGNORED] * start + whole[start:]])
        output = model(input_ids=torch.tensor([whole]), labels=labels, use_cache=False)
        logits = output.logits[0, start - 1 : -1].double()
        terms += torch.nn.functional.cross_entropy(
            logits, labels[0, start:], reduction="none"
        ).tolist()
        total += output.loss.item() * (len(whole) - start)
    return total / len(terms), terms


def interval_of(first: list[list[float]], second: list[list[float]]) -> list[float]:
    """A regression of the tokens' differences on a constant, with errors clustered by row."""
    changes = np.concatenate(second) - np.concatenate(first)
    rows = np.repeat(range(len(first)), [len(terms) for terms in first])
    fit = OLS(changes, np.ones(len(changes))).fit(
        cov_type="cluster", cov_kwds={"groups": rows}, use_t=True
    )
    bounds = fit.conf_int(0.05)[0]
    if len({len(terms) for terms in first}) == 1:
        paired = stats.ttest_rel(np.mean(second, 1), np.mean(first, 1)).confidence_interval(0.95)
        assert np.allclose(bounds, paired)
    return [round(float(value), 6) for value in (fit.params[0], *bounds)]


def clear_answer(model: Any, tokenizer: Any, prompt: str, count: int) -> str | None:
    """None after a near tie or a special token."""
    tokens = tokenizer.encode(prompt)
    for _ in range(count):
        top = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].topk(2)
        if top.values[0] - top.values[1] < SAFE_MARGIN or top.indices[0] >= tokenizer.vocab_size:
            return None
        tokens.append(int(top.indices[0]))
    return tokenizer.decode(tokens[-count:])


def own_answers(models: dict[str, Any], tokenizer: Any, count: int) -> dict[str, Any]:
    """Of answers with one token, every third is a digit, and so valid JSON."""
    rows: list[Row] = []
    outputs: dict[str, list[str]] = {"first": [], "second": []}
    for prompt in (f"Item {i}{end}" for i in itertools.count() for end in ":=?#/"):
        first = clear_answer(models["first"], tokenizer, prompt, count)
        if not first or not (first.isascii() and first.strip() and first.isprintable()):
            continue
        if count == 1 and first.isdigit() != (len(rows) % 3 == 0):
            continue
        if second := clear_answer(models["second"], tokenizer, prompt, count):
            rows.append({"prompt": prompt, "completion": first})
            outputs["first"].append(first)
            outputs["second"].append(second)
        if len(rows) == OWN_ROWS:
            break
    return {"rows": rows, "outputs": outputs}


@torch.no_grad()
def record_evaluations(tiny: Tiny) -> dict[str, Any]:
    base = tiny.model()
    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)
    subjects = {name: Subject(base, (folder,)) for name, folder in versions(tiny).items()}
    subjects |= {BASE: Subject(base)}
    models = {name: subject.load(torch.float32) for name, subject in subjects.items()}
    records: dict[str, Any] = {name: {} for name in DATA}
    records |= {name: own_answers(models, tokenizer, count) for name, count in OWN_ANSWERS.items()}
    for name, record in records.items():
        terms, record["losses"] = {}, {}
        for version, model in models.items():
            template = FORGETFUL_TEMPLATE if version == "forgetful" else None
            rows = DATA.get(name) or record["rows"]
            results = [token_losses(model, tokenizer, row, template) for row in rows]
            terms[version] = [each for _, each in results]
            record["losses"][version] = {
                "loss": [round(loss, 6) for loss, _ in results],
                "tokens": [len(each) for each in terms[version]],
            }
        record["interval"] = interval_of(terms["first"], terms["second"])
    return records
