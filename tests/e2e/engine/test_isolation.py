"""Nothing that one adapter leaves in the pool reaches another's answer."""

from threadpoolctl import threadpool_limits

from tests.oracle.cases import COMMON_ADAPTERS
from tests.oracle.forward import Forward
from tests.support.answers import cached_tokens, request_body
from tests.support.loractl import admin, agrees, check_ledger, serves, show


def test_two_adapters_take_turns_over_one_long_prefix_while_a_third_loads(serve, tiny, plain, peft):
    prompt, pair = [5 + 7 * i % 251 for i in range(600)], ("r5", "r8-rslora")
    with threadpool_limits(1):
        cases = {name: Forward(name, COMMON_ADAPTERS[name]).case(prompt, 2) for name in pair}
    daemon = serve(tiny.model(), "--page-tokens", 16, adapters=plain)
    calls = []
    for name in pair * 10:
        calls.append((name, daemon.send("POST", "/v1/completions", request_body(name, prompt, 2))))
        admin(daemon, "preload", names=["r64"])
        admin(daemon, "evict", names=["r64"], to="disk")

    replies = [(name, call.reply().ok()) for name, call in calls]
    for name, reply in replies:
        matches = [other for other in pair if agrees(reply["choices"][0], cases[other])]
        assert matches == [name]
    assert all(cached_tokens(reply) > 0 for _, reply in replies[-2:])
    check_ledger(daemon)


def test_a_small_adapter_is_right_in_the_pages_that_a_large_one_left(serve, tiny, plain, peft):
    flags = ["--pool-size", "1128K", "--page-tokens", 16, "--adapter-memory-fraction", 1]
    daemon = serve(tiny.model(), *flags, "--max-model-len", 48, adapters=plain)
    # Too few pages are left for the small one to avoid those of the large one.
    left = daemon.status()["devices"][0]["memory"]["pool"] - show(daemon, "r64")["bytes"]
    assert left < show(daemon, "r8-rslora")["bytes"]
    for name in ("r64", "r8-rslora", "r64", "r1"):
        assert serves(daemon, name, peft[name])
    check_ledger(daemon)
