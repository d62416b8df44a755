"""Choosing tokens, and their log-probabilities."""

from dataclasses import replace

from tests.twin.scenario import TINY, Scenario, Sequence


def sampling(vocab: int, outputs: int, runs: int = 1) -> Scenario:
    sequences = [Sequence(0, outputs, outputs=outputs)]
    return Scenario(replace(TINY, vocab=vocab), sequences, kernels=("sample",), runs=runs)


SCENARIOS = {
    "small-sampling": sampling(301, 480, runs=2),
    "small-sampling-few-tokens": sampling(13, 240),
    "small-sampling-filtered": replace(sampling(301, 480, runs=2), filtered_logprobs=True),
    "small-sampling-filtered-few-tokens": replace(sampling(13, 240), filtered_logprobs=True),
    "sampling-128256": sampling(128256, 120, runs=2),
    "sampling-filtered-128256": replace(sampling(128256, 92, runs=2), filtered_logprobs=True),
    "sampling-262144": sampling(262144, 30),
}

# The fewer the outputs, the more blocks share each. These sizes get eight, four and two.
SCENARIOS |= {
    f"sampling-{outputs}-outputs-from-{first}{'-filtered' * filtered}": replace(
        sampling(151936, outputs, runs=2), filtered_logprobs=filtered, first_variation=first
    )
    for outputs in (12, 24, 48)
    for first in range(0, 48, outputs)
    for filtered in (False, True)
}
SCENARIOS["small-sampling-few-outputs"] = replace(sampling(9001, 12), first_variation=8)

RACECHECKED = [
    "small-sampling-few-tokens",
    "small-sampling-filtered-few-tokens",
    "small-sampling-few-outputs",
]
