"""Compares a daemon's log-probabilities with those of transformers and PEFT.

In f32 every value has to be within F32_TOLERANCE. In 16 bits the errors of all of a model's cases
are pooled, some 350 of the prompts and 300 of the continuations so that the statistic is steady,
and the root mean square of each part may be ERROR_RATIO times that of PEFT in the same precision.
"""

import math
from collections import defaultdict

from tests.oracle.cases import ERROR_RATIO, F32_TOLERANCE, NEW_TOKENS
from tests.support.daemon import DTYPE

# More than are compared, so that rounding can't push an expected token off the list.
ASKED_TOP_TOKENS = 10
# The mean hides a single wrong value, so the worst has a bound too. A maximum is the noisier.
WORST_RATIO = 2 * ERROR_RATIO


def request_body(model, prompt, new_tokens=NEW_TOKENS, **fields):
    return {
        "model": model,
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0,
        "logprobs": ASKED_TOP_TOKENS,
        "ignore_eos": True,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    } | fields


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def compare_briefly(serve, expected, model, *flags, dtype=DTYPE, **options):
    """Starts a daemon for a Comparison. In f32 each value is judged alone, so two cases of each
    model are enough. Where PEFT's errors are not recorded for bf16, f16 takes its place."""
    if dtype == "f32":
        expected = {name: {"cases": record["cases"][1:4:2]} for name, record in expected.items()}
    elif dtype not in next(iter(expected.values()))["errors"]:
        dtype = "f16"
    return Comparison(serve(model, "--dtype", dtype, *flags, **options), expected, dtype)


class Comparison:
    """Runs the cases of `expected`, a map from model names to their records, on a daemon."""

    def __init__(self, daemon, expected, dtype=DTYPE):
        self.daemon = daemon
        self.expected = expected
        self.dtype = dtype

    def cases(self):
        return [
            (model, case) for model, record in self.expected.items() for case in record["cases"]
        ]

    def one_by_one(self, situation, **fields):
        """Checks every case with nothing else running, and returns the replies."""
        replies = [self._send(*case, fields).reply().ok() for case in self.cases()]
        self.check(situation, replies, fields)
        return replies

    def all_at_once(self, situation, **fields):
        """Checks every case with all arriving together, and returns how many steps they took."""
        cases = self.cases()
        # By length, so that neighbours in the queue are of different models.
        order = sorted(range(len(cases)), key=lambda i: len(cases[i][1]["prompt"]))
        steps_before = self.daemon.status()["totals"]["steps"]
        with self.daemon.workers_paused(until_requests=len(cases)):
            calls = {i: self._send(*cases[i], fields) for i in order}
        replies = [calls[i].reply().ok() for i in range(len(cases))]
        steps = self.daemon.status()["totals"]["steps"] - steps_before
        self.check(situation, replies, fields)
        return steps

    def _send(self, model, case, fields):
        body = request_body(model, case["prompt"], **fields)
        return self.daemon.send("POST", "/v1/completions", body)

    def check(self, situation, replies, fields):
        errors = defaultdict(list)
        for (model, case), reply in zip(self.cases(), replies, strict=True):
            where = f"{model}, {situation}, prompt of {len(case['prompt'])}"
            choice = reply["choices"][0]
            parts = {"continuation": self._continuation_errors(where, model, case, choice, fields)}
            if fields.get("echo"):
                parts["prompt"] = _prompt_errors(case, choice)
            for part, found in parts.items():
                bound = self.worst_allowed(model, part)
                wrong = {i: error for i, error in enumerate(found) if not abs(error) <= bound}
                assert not wrong, f"{where}: {part} is off by more than {bound} at {wrong}"
                errors[model, part] += found
        if self.dtype == "f32":
            return
        for (model, part), found in errors.items():
            ours = math.sqrt(sum(error**2 for error in found) / len(found))
            peft = self.expected[model]["errors"][self.dtype][part]["rms"]
            assert ours <= ERROR_RATIO * peft, f"{model}, {situation}, {part}: PEFT has {peft}"

    def worst_allowed(self, model, part):
        if self.dtype == "f32":
            return F32_TOLERANCE
        return WORST_RATIO * self.expected[model]["errors"][self.dtype][part]["worst"]

    def _continuation_errors(self, where, model, case, choice, fields):
        """Follows the expected path to its end.

        In 16 bits a near tie can go the other way. What follows it is then no longer comparable,
        so a new request takes over from the expected token.
        """
        path = [top[0] for top in case["top_tokens"]]
        errors = []
        remaining = _steps(choice, NEW_TOKENS)
        for position, tokens in enumerate(case["top_tokens"]):
            if not remaining:
                prompt, count = case["prompt"] + path[:position], NEW_TOKENS - position
                body = request_body(model, prompt, count, **fields | {"echo": False})
                reply = self.daemon.post("/v1/completions", body).ok()
                remaining = _steps(reply["choices"][0], count)
            chosen, top = remaining.pop(0)
            assert set(tokens) <= set(top), f"{where}, step {position}: {tokens} not in {top}"
            expected = zip(tokens, case["top_logprobs"][position], strict=True)
            errors += [top[token] - logprob for token, logprob in expected]
            if chosen != path[position]:
                lead = top[chosen] - top[path[position]]
                near_tie = self.dtype != "f32" and lead <= self.worst_allowed(model, "continuation")
                assert near_tie, f"{where}, step {position}: chose {chosen}, not {path[position]}"
                remaining = []
        return errors


def _steps(choice, count):
    """Each generated token, with the log-probabilities of the likeliest at its step."""
    assert len(choice["token_ids"]) == count
    logprobs = choice["logprobs"]
    steps = []
    for chosen, own, listed in zip(
        choice["token_ids"],
        logprobs["token_logprobs"][-count:],
        logprobs["top_logprobs"][-count:],
        strict=True,
    ):
        top = {int(key.removeprefix("token_id:")): value for key, value in listed.items()}
        assert own == top[chosen] == max(top.values()), "the choice was not greedy"
        steps.append((chosen, top))
    return steps


def _prompt_errors(case, choice):
    first, *found = choice["logprobs"]["token_logprobs"][:-NEW_TOKENS]
    assert first is None
    return [ours - theirs for ours, theirs in zip(found, case["prompt_logprobs"], strict=True)]
