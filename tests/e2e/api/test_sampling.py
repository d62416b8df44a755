"""Each sampling setting against its definition, worked out from the raw log-probabilities."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest

from tests.oracle.tokenizer import END
from tests.support.daemon import Daemon

PROMPT = [72]
IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


@pytest.fixture(scope="module")
def daemon(tiny):
    with Daemon(tiny.model()) as running:
        yield running


def generate(daemon, prompt=PROMPT, **fields):
    """The ids of each choice."""
    reply = daemon.complete(prompt, **(IDS | {"ignore_eos": True} | fields))
    return [choice["token_ids"] for choice in reply["choices"]]


def top_logprobs(choice):
    """For each position, a dictionary from id to log-probability."""
    return [
        {int(name.removeprefix("token_id:")): value for name, value in step.items()}
        for step in choice["logprobs"]["top_logprobs"]
    ]


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def keep_until_mass(probabilities, order, mass):
    before = np.cumsum(probabilities[order]) - probabilities[order]
    return np.isin(np.arange(len(order)), order[before < mass])


def defined_distribution(logits, temperature, min_p=0, top_k=None, top_p=1, typical_p=1):
    def renormalised(keep):
        return p * keep / (p * keep).sum()

    p = softmax(logits / temperature)
    p = renormalised(p >= min_p * p.max())
    p = renormalised(p >= np.sort(p)[-top_k if top_k else 0])
    p = renormalised(keep_until_mass(p, np.argsort(-p), top_p))
    surprise = -np.log(np.maximum(p, 1e-300))
    return renormalised(keep_until_mass(p, np.argsort(abs(surprise - p @ surprise)), typical_p))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1, "top_k": 1},
        {"temperature": 0.5, "top_k": 6},
        {"temperature": 2, "top_k": 12, "top_p": 0.6},
        {"temperature": 1.5, "top_k": 15, "top_p": 0.9, "typical_p": 0.5},
    ],
    ids=str,
)
def test_lorax_reports_the_distribution_that_it_draws_from(daemon, settings):
    [raw] = top_logprobs(daemon.complete("Hi", max_tokens=1, logprobs=20, **IDS)["choices"][0])
    p = defined_distribution(np.array(list(raw.values())), **settings)
    expected = {id: np.log(share) for id, share in zip(raw, p, strict=True) if share}
    asked = settings | {"max_new_tokens": 1, "details": True, "return_k_alternatives": 20}
    reply = daemon.post("/generate", {"inputs": "Hi", "parameters": asked}).ok()
    [token] = reply["details"]["tokens"]
    reported = {other["id"]: other["logprob"] for other in token["alternative_tokens"]}
    assert reported == pytest.approx(expected, abs=1e-3)
    assert token["logprob"] == reported[token["id"]]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.5},
        {"temperature": 3},
        {"temperature": 1, "top_k": 3},
        {"temperature": 1, "top_p": 0.6},
        {"temperature": 1, "min_p": 0.3},
        {"temperature": 1, "typical_p": 0.5},
        {"temperature": 1.5, "min_p": 0.1, "top_k": 9, "top_p": 0.9, "typical_p": 0.8},
    ],
    ids=str,
)
def test_samples_follow_the_defined_distribution(daemon, settings):
    # Only 20 log-probabilities can be seen, so sampling is confined to those tokens.
    [raw] = top_logprobs(daemon.complete(PROMPT, max_tokens=1, logprobs=20, **IDS)["choices"][0])
    tokens = list(raw)
    logits = np.array(list(raw.values()))
    expected = defined_distribution(logits, **settings)
    assert len(settings) == 1 or 1 < np.count_nonzero(expected) < 20, "the filter must bite"

    counts, draws = Counter(), 4096 if len(settings) == 1 else 1024
    for seed in range(draws // 128):
        fields = {"max_tokens": 1, "n": 128, "seed": seed, "allowed_token_ids": tokens}
        counts.update(ids[0] for ids in generate(daemon, **fields, **settings))
    seen, due = np.array([counts[token] for token in tokens]), draws * expected
    assert seen.sum() == draws
    assert not seen[due == 0].any()
    assert seen[due > 10].all()
    # Chi-squared has the mean k and the deviation sqrt(2 k); five deviations is far in its tail.
    common = due >= 5
    statistic = ((seen - due)[common] ** 2 / due[common]).sum()
    assert statistic < common.sum() + 5 * (2 * common.sum()) ** 0.5
    # A wrong temperature moves every count a little, which the mean logit shows much sooner.
    variance = expected @ (logits - expected @ logits) ** 2
    assert abs((seen - due) @ logits) < 4 * (draws * variance) ** 0.5


def test_a_seed_repeats_its_samples_wherever_the_prompt_stands(daemon):
    fields = {"temperature": 1, "max_tokens": 12}
    first = generate(daemon, seed=7, n=3, **fields)
    assert len({tuple(ids) for ids in first}) == 3
    assert generate(daemon, seed=7, **fields) == first[:1]
    assert generate(daemon, [[1, 2], PROMPT], seed=7, n=3, **fields)[3:] == first
    assert generate(daemon, seed=8, n=3, **fields) != first
    assert generate(daemon, seed=-2, **fields) == generate(daemon, seed=2**64 - 2, **fields)
    assert generate(daemon, seed=2**64 - 1, **fields) == generate(daemon, seed=2**64 - 1, **fields)
    assert generate(daemon, seed=-1, **fields) != generate(daemon, seed=-1, **fields)


def test_without_a_seed_every_choice_differs(daemon):
    both = [generate(daemon, [PROMPT, PROMPT], temperature=1, max_tokens=24) for _ in range(2)]
    assert len({tuple(ids) for reply in both for ids in reply}) == 4


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-0.5, 0.4)])
def test_presence_and_frequency_penalties_count_the_output(daemon, presence, frequency):
    fields = {"max_tokens": 100, "ignore_eos": True, "logprobs": 20, **IDS}
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    [choice] = daemon.complete(PROMPT, **fields, **penalties)["choices"]
    counts, changed = Counter(), 0
    for token, raw in zip(choice["token_ids"], top_logprobs(choice), strict=True):
        scores = {
            other: value - presence * (counts[other] > 0) - frequency * counts[other]
            for other, value in raw.items()
        }
        assert scores[token] >= max(scores.values()) - 1e-4
        changed += raw[token] < max(raw.values())
        counts[token] += 1
    assert changed > 0


def test_a_strong_repetition_penalty_avoids_the_prompt_and_the_output(daemon):
    [[favourite]] = generate(daemon, max_tokens=1)
    [plain] = generate(daemon, max_tokens=60)
    assert len(set(plain)) < 60
    [penalised] = generate(daemon, max_tokens=60, repetition_penalty=1000)
    assert penalised[0] == favourite
    assert len(set(penalised + PROMPT)) == 61

    prompt = list(range(200))
    assert min(generate(daemon, prompt, max_tokens=10)[0]) < 200
    assert min(generate(daemon, prompt, max_tokens=10, repetition_penalty=1000)[0]) >= 200


def test_a_bias_moves_the_choice_by_its_size_and_not_the_log_probabilities(daemon):
    fields = {"max_tokens": 1, "logprobs": 2, **IDS}
    [raw] = top_logprobs(daemon.complete(PROMPT, **fields)["choices"][0])
    (best, high), (second, low) = raw.items()
    for extra, winner in (-0.01, best), (0.01, second):
        [choice] = daemon.complete(PROMPT, logit_bias={second: high - low + extra}, **fields)[
            "choices"
        ]
        assert choice["token_ids"] == [winner]
        assert top_logprobs(choice) == [pytest.approx(raw, abs=1e-4)]


def test_the_end_token_waits_for_min_tokens_and_can_be_ignored(daemon):
    def ending(**fields):
        [choice] = daemon.complete(PROMPT, logit_bias={END: 100}, **IDS, **fields)["choices"]
        ids = choice["token_ids"]
        return len(ids), ids.count(END), choice["finish_reason"], choice["stop_reason"]

    assert ending() == (1, 1, "stop", None)
    assert ending(min_tokens=4) == (5, 1, "stop", None)
    assert ending(ignore_eos=True, max_tokens=6) == (6, 6, "length", None)


def test_generation_config_fills_only_what_a_request_leaves_unset(tiny, serve, daemon, tmp_path):
    model = shutil.copytree(tiny.model(), tmp_path / "model")
    defaults = {"do_sample": True, "temperature": 0.7, "top_k": 4, "eos_token_id": [END, 65]}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    tuned = serve(model)
    fields = {"seed": 3, "max_tokens": 30}
    assert generate(tuned, temperature=None, **fields) == generate(
        daemon, temperature=0.7, top_k=4, **fields
    )
    assert generate(tuned, temperature=1, top_k=-1, **fields) == generate(
        daemon, temperature=None, **fields
    )
    assert generate(tuned, ignore_eos=False, logit_bias={65: 100}) == [[65]]
