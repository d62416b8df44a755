"""Every family and plain adapter answers as transformers and PEFT do, however it is scheduled.

A daemon is slow to start on a GPU, so a test takes one through several situations, and uses its
counters to prove that each came about.
"""

import math

import pytest

from tests.oracle.cases import (
    BASE,
    COMMON_ADAPTERS,
    NEW_TOKENS,
    PROMPT_LENGTHS,
    plain_adapters,
    read_expected,
)
from tests.oracle.families import FAMILIES
from tests.oracle.tiny import adapter_tensors
from tests.support.answers import Comparison, cached_tokens
from tests.support.daemon import DEVICE, DTYPE

PAGE_TOKENS = 16
CHUNK_TOKENS = 32
LONGEST_PROMPT = max(map(max, PROMPT_LENGTHS))
CONTEXT_PAGES = math.ceil((LONGEST_PROMPT + NEW_TOKENS) / PAGE_TOKENS)
ELEMENT_BYTES = 4 if DTYPE == "f32" else 2


@pytest.fixture
def compare(tiny, serve):
    def start(family, *flags, only=None, dtype=DTYPE, **options):
        adapters = plain_adapters(tiny, family)
        expected = read_expected(family, [tiny.model(family), *adapters.values()])
        if only:
            adapters = {name: adapters[name] for name in only}
            expected = {name: expected[name] for name in (BASE, *only)}
        daemon = serve(tiny.model(family), *flags, adapters=adapters, **options)
        return Comparison(daemon, expected, dtype)

    return start


def totals(comparison):
    return comparison.daemon.status()["totals"]


def each_family(sanitized):
    """Families differ in data more than in code, so a few of them serve the sanitizers."""
    assert set(sanitized) <= set(FAMILIES)
    marks = {name: () if name in sanitized else pytest.mark.plain_build for name in FAMILIES}
    return pytest.mark.parametrize("family", [pytest.param(n, marks=m) for n, m in marks.items()])


@each_family(sanitized=["llama2", "llama-biased", "qwen3"])
def test_answers_match_alone_after_a_prefix_hit_and_in_a_mixed_batch(compare, family):
    comparison = compare(family, "--page-tokens", PAGE_TOKENS, "--max-num-batched-tokens", 512)

    # Some models have the very same prompts, and none may see another's pages.
    prompts = [tuple(case["prompt"]) for _, case in comparison.cases()]
    long_prompts = [prompt for prompt in prompts if len(prompt) > PAGE_TOKENS]
    assert len(set(long_prompts)) < len(long_prompts)
    cold = comparison.one_by_one("in one chunk", cache_salt="prefix")
    assert not any(cached_tokens(reply) for reply in cold)
    assert totals(comparison)["max_step_tokens"] == LONGEST_PROMPT

    # The last token of a prompt is always computed, since its logits are needed.
    warm = comparison.one_by_one("after a prefix hit", cache_salt="prefix")
    full_pages = [(len(prompt) - 1) // PAGE_TOKENS for prompt in prompts]
    assert [cached_tokens(reply) for reply in warm] == [PAGE_TOKENS * n for n in full_pages]

    comparison.one_by_one("alone", echo=True)
    assert totals(comparison)["max_step_sequences"] == 1

    comparison.all_at_once("in a mixed batch", echo=True, cache_salt="mixed")
    assert totals(comparison)["max_step_sequences"] == len(comparison.cases())
    assert totals(comparison)["max_step_adapters"] == len(comparison.expected) - 1


def tight_pool(family):
    """Flags for a pool that holds one full-length request and some of the adapters, never all."""
    shape = FAMILIES[family]
    token_values = 2 * shape.layers * shape.config["num_key_value_heads"] * shape.head_dim
    page_bytes = PAGE_TOKENS * token_values * ELEMENT_BYTES
    adapter_bytes = ELEMENT_BYTES * sum(
        tensor.size
        for name, lora in COMMON_ADAPTERS.items()
        for tensor in adapter_tensors(family, name, lora).values()
    )
    adapter_pages = math.ceil(adapter_bytes / page_bytes) - 1
    pages = adapter_pages + CONTEXT_PAGES
    return [
        *("--page-tokens", PAGE_TOKENS),
        *("--pool-size", pages * page_bytes),
        *("--adapter-memory-fraction", f"{(adapter_pages + 0.5) / pages:.4f}"),
        *("--max-model-len", CONTEXT_PAGES * PAGE_TOKENS),
    ]


@each_family(sanitized=["llama3", "mistral"])
def test_answers_match_in_chunks_after_a_swap_and_after_a_preemption(compare, family):
    chunks = ("--max-num-batched-tokens", CHUNK_TOKENS, "--max-num-seqs", CHUNK_TOKENS)
    comparison = compare(family, *tight_pool(family), *chunks, only=COMMON_ADAPTERS)

    comparison.one_by_one("in chunks", echo=True)
    assert totals(comparison)["max_step_tokens"] == CHUNK_TOKENS

    # Each adapter has been on the device by now, so a further swap brings back one that left.
    swaps = comparison.daemon.status()["swaps"]["count"]
    comparison.one_by_one("after a swap", cache_salt="swap")
    assert comparison.daemon.status()["swaps"]["count"] > swaps

    assert totals(comparison)["preemptions"] == 0
    comparison.all_at_once("with preemption", echo=True, cache_salt="preemption")
    assert totals(comparison)["preemptions"] > 0


@pytest.mark.plain_build
@pytest.mark.parametrize("family", ["llama2", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_half_precision_errs_at_most_twice_as_much_as_peft(compare, family, dtype):
    if dtype == DTYPE:
        pytest.skip(f"the other tests run in {DTYPE} on this device")
    compare(family, "--dtype", dtype, dtype=dtype).all_at_once(f"in {dtype}", echo=True)


@pytest.mark.parametrize("family", ["llama2", "llama3", "llama-linear"])
def test_default_precision_errs_at_most_twice_as_much_as_peft_in_bf16(compare, family):
    comparison = compare(family, without=["--dtype"], dtype="bf16")
    comparison.all_at_once(f"in the default precision of {DEVICE}", echo=True)
