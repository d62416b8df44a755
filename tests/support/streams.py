"""Long streams for the tests in which a worker fails, and the check of their tokens."""

import numpy as np
from threadpoolctl import threadpool_limits

from tests.oracle.cases import read_unchecked
from tests.oracle.forward import FAMILY, Forward
from tests.oracle.tiny import Lora
from tests.support.answers import WORST_RATIO
from tests.support.daemon import BASE, BUILD, DTYPE
from tests.twin.sampling import gumbel, random_bits

# Enough to outlast the stopping of the worker, whose steps TSan makes dozens of times longer.
TOKENS = 100 if BUILD.name == "tsan" else 1000
BODIES = [
    {"model": BASE, "temperature": 0},
    {"model": "a", "temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.1},
    {"model": "b", "temperature": 1, "seed": 7},
]
COMMON = {"prompt": [5, 6, 7], "max_tokens": TOKENS, "ignore_eos": True, "return_token_ids": True}


def read_tokens(events):
    return [token for event in events for token in event["choices"][0]["token_ids"]]


def _reference_scores(body, tokens):
    """For each of the tokens, the scores of which the sampler should have taken the largest."""
    prompt = COMMON["prompt"]
    model = Forward(None if body["model"] == BASE else body["model"], Lora())
    with threadpool_limits(1):
        scores = model.logits(prompt + tokens[:-1])[len(prompt) - 1 :]
    vocabulary = np.arange(scores.shape[1])
    chosen = np.array(tokens)[:, None] == vocabulary
    earlier = chosen.cumsum(axis=0) - chosen
    repeated = np.isin(vocabulary, prompt) | (earlier > 0)
    penalty = np.where(repeated, body.get("repetition_penalty", 1), 1)
    scores = np.where(scores > 0, scores / penalty, scores * penalty)
    scores -= body.get("frequency_penalty", 0) * earlier
    if body["temperature"] == 0:
        return scores
    seed = random_bits(body["seed"], 0)  # That of a request's first choice.
    noise = [gumbel(seed, len(prompt) + at, vocabulary) for at in range(len(tokens))]
    return scores / body["temperature"] + noise


def unlikely_positions(body, tokens, dtype):
    """Where the answer to one of BODIES has a token that the reference would not have chosen after
    those before it. A near tie may go either way, by the bound that Comparison has for one."""
    errors = read_unchecked(FAMILY)["models"][BASE]["errors"]
    tie = WORST_RATIO * errors[dtype]["continuation"]["worst"]
    scores = _reference_scores(body, tokens)
    behind = scores.max(axis=1) - scores[np.arange(len(tokens)), tokens]
    return {int(at): float(behind[at]) for at in np.flatnonzero(behind > tie)}


def check_tokens(body, tokens, undisturbed):
    """No token of the answer to one of BODIES was lost or repeated."""
    assert len(tokens) == len(undisturbed)
    if DTYPE == "f32":
        assert tokens == undisturbed
    else:  # In 16 bits a prefill rounds differently from the decodes that it replaces.
        assert not unlikely_positions(body, tokens, DTYPE)
