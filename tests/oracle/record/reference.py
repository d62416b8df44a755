"""Runs transformers and PEFT, and records what lorad has to match.

For each model the record holds:
  cases   `prompt`; `prompt_logprobs`, of all its tokens but the first; and `top_tokens` with
          `top_logprobs`, the likeliest tokens at each step of the greedy continuation, best first.
  errors  by precision and by part (`prompt`, `continuation`): the root mean square and the worst
          error of PEFT in that precision against f32, over those same values. A mixture has
          them for f16 only; routing.py says why.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Mxfp4Config

from tests.oracle import routing
from tests.oracle.cases import ERROR_RATIO, F32_TOLERANCE, NEW_TOKENS, TOP_TOKENS

HALF_PRECISIONS = {"bf16": torch.bfloat16, "f16": torch.float16}
# Two log-probabilities that are each within the tolerance cannot swap places across this gap.
SAFE_MARGIN = 4 * F32_TOLERANCE
# Leaving an adapter out has to cost this many times the loosest tolerance, that of bf16.
LEAST_EFFECT = 4
# A larger error of PEFT in bf16 would make the tolerance that derives from it worthless.
MOST_BF16_ERROR = 0.2


def model_class(config: Any) -> Any:
    """A wrapped checkpoint is loaded whole, with its vision tower."""
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def load_base(
    source: str | Path, dtype: Any, vocabulary: int | None = None, device: str | None = None
) -> Any:
    config = AutoConfig.from_pretrained(source)
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        unpacking = Mxfp4Config(dequantize=True)
        model = model_class(config).from_pretrained(
            source, dtype=dtype, quantization_config=unpacking, device_map=device
        )
    else:
        model = model_class(config).from_pretrained(source, dtype=dtype, device_map=device)
    if vocabulary:
        torch.manual_seed(0)
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


@dataclass(frozen=True)
class Subject:
    """A base alone, with one adapter, or with the weighted sum of several."""

    base: str | Path
    adapters: tuple[Path, ...] = ()
    weights: tuple[float, ...] = ()
    vocabulary: int | None = None

    def load(self, dtype: Any, device: str | None = None) -> Any:
        model = load_base(self.base, dtype, self.vocabulary, device)
        if self.adapters:
            model = PeftModel.from_pretrained(model, self.adapters[0])
        if self.weights:
            names = ["default", *(f"part{i}" for i in range(1, len(self.adapters)))]
            for name, folder in zip(names[1:], self.adapters[1:], strict=True):
                model.load_adapter(folder, name)
            model.add_weighted_adapter(names, list(self.weights), "sum", combination_type="cat")
            model.set_adapter("sum")
        return model.eval()


def greedy(model: Any, prompt: list[int], count: int) -> list[int]:
    tokens: list[int] = []
    cache = None
    while len(tokens) < count:
        output = model(input_ids=torch.tensor([tokens[-1:] or prompt]), cache=cache)
        cache = output.cache
        tokens.append(int(output.logits[0, -1].argmax()))
    return tokens


def _logprobs(model: Any, tokens: list[int]) -> torch.Tensor:
    logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    return logits.double().log_softmax(-1)


def _safe_case(model: Any, prompts: Iterable[list[int]]) -> dict[str, Any]:
    """The first of the prompts whose greedy continuation has no near tie, of tokens or experts."""
    count = NEW_TOKENS
    if is_mixture := routing.is_mixture(model):
        count = routing.continuation_length(model)
        prompts = routing.clear_variants(model, next(iter(prompts)))
    for prompt in prompts:
        continuation = greedy(model, prompt, count)
        if is_mixture and routing.near_ties(model, prompt + continuation[:-1]):
            continue
        top = _logprobs(model, prompt + continuation[:-1])[-count:].topk(TOP_TOKENS)
        if (top.values[:, 0] - top.values[:, 1]).min() > SAFE_MARGIN:
            assert top.indices[:, 0].tolist() == continuation
            return {"prompt": prompt, "top_tokens": top.indices.tolist()}
    raise AssertionError("every prompt meets a near tie")


def _path(case: dict[str, Any]) -> list[int]:
    """The tokens that the model reads."""
    return case["prompt"] + [step[0] for step in case["top_tokens"][:-1]]


def _values(model: Any, case: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The model's log-probabilities of the case's tokens, by part."""
    prompt, top = case["prompt"], case["top_tokens"]
    logprobs = _logprobs(model, _path(case))
    return {
        "prompt": logprobs[range(len(prompt) - 1), prompt[1:]],
        "continuation": logprobs[-len(top) :].gather(1, torch.tensor(top)),
    }


def _errors(model: Any, cases: list[Any], exact: list[Any]) -> dict[str, dict[str, float]]:
    values = [_values(model, case) for case in cases]
    errors = {}
    for part in ("prompt", "continuation"):
        pairs = zip(values, exact, strict=True)
        differences = torch.cat([(ours[part] - theirs[part]).flatten() for ours, theirs in pairs])
        errors[part] = {
            "rms": round(differences.square().mean().sqrt().item(), 5),
            "worst": round(differences.abs().max().item(), 5),
        }
    return errors


def _exact_cases(model: Any, prompts: Iterable[Iterable[list[int]]]) -> tuple[list[Any], list[Any]]:
    cases = [_safe_case(model, choices) for choices in prompts]
    exact = [_values(model, case) for case in cases]
    for case, values in zip(cases, exact, strict=True):
        case["prompt_logprobs"] = values["prompt"].round(decimals=4).tolist()
        case["top_logprobs"] = values["continuation"].round(decimals=4).tolist()
    return cases, exact


@torch.no_grad()
def record(
    subject: Subject, prompts: Callable[[int], Iterable[Iterable[list[int]]]]
) -> dict[str, Any]:
    """`prompts` takes the vocabulary's size and gives, for each case, the prompts to try."""
    model = subject.load(torch.float32)
    cases, exact = _exact_cases(model, prompts(model.config.get_text_config().vocab_size))
    names = ["f16"] if routing.is_mixture(model) else list(HALF_PRECISIONS)
    halves = {name: subject.load(HALF_PRECISIONS[name]) for name in names}
    errors = {name: _errors(half, cases, exact) for name, half in halves.items()}
    loosest = errors[names[0]]
    assert all(part["rms"] < MOST_BF16_ERROR for part in loosest.values()), (subject, errors)
    if routing.is_mixture(model):
        used = max(routing.margin_used(model, halves["f16"], _path(case)) for case in cases)
        assert ERROR_RATIO * used < 1, (subject, used)
    if subject.adapters:
        bare = load_base(subject.base, torch.float32, subject.vocabulary)
        for part, effect in _errors(bare, cases, exact).items():
            tolerance = max(F32_TOLERANCE, ERROR_RATIO * loosest[part]["rms"])
            assert effect["rms"] > LEAST_EFFECT * tolerance, (subject, part, effect, tolerance)
    return {"errors": errors, "cases": cases}


@torch.no_grad()
def record_in_f32(subject: Subject, prompts: Iterable[Iterable[list[int]]]) -> dict[str, Any]:
    """For a model that is compared in f32 only."""
    cases, exact = _exact_cases(subject.load(torch.float32), prompts)
    if subject.adapters:
        effects = _errors(load_base(subject.base, torch.float32), cases, exact)
        assert all(part["rms"] > 100 * F32_TOLERANCE for part in effects.values()), effects
    return {"cases": cases}


@torch.no_grad()
def record_generated(subject: Subject, prompt: list[int]) -> dict[str, Any]:
    """A case as `generate` makes it, for a model whose earlier rows depend on the length so far."""
    model = subject.load(torch.float32)
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": -1}
    output = model.generate(
        input_ids=torch.tensor([prompt]),
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    top = torch.cat(output.logits).double().log_softmax(-1).topk(TOP_TOKENS)
    assert (top.values[:, 0] - top.values[:, 1]).min() > SAFE_MARGIN
    scores = _logprobs(model, prompt)[range(len(prompt) - 1), prompt[1:]]
    return {
        "prompt": prompt,
        "top_tokens": top.indices.tolist(),
        "prompt_logprobs": scores.round(decimals=4).tolist(),
        "top_logprobs": top.values.round(decimals=4).tolist(),
    }
