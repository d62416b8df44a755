"""Prompts on which a mixture's routers meet no near tie.

Rounding decides a near tie, and the token then goes to other experts and gets quite other values.
That is no fault, but no tolerance could allow for it and still be of use.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from tests.oracle.cases import NEW_TOKENS

ROUTERS = (
    Gemma4TextRouter,
    GptOssTopKRouter,
    MixtralTopKRouter,
    Qwen3MoeTopKRouter,
    Qwen3_5MoeTopKRouter,
)

# As a share of the root mean square of a router's logits. It serves f16. bf16 would need eight
# times as much, which few continuations keep.
MARGIN = 0.02
MOST_DRAWS = 400


def is_mixture(model: Any) -> bool:
    return any(isinstance(module, ROUTERS) for module in model.modules())


def continuation_length(model: Any) -> int:
    """Among many experts near ties are so common that hardly any long continuation is clear."""
    return NEW_TOKENS if _router_logits(model, [0]).shape[-1] <= 16 else 6


def _router_logits(model: Any, tokens: list[int]) -> torch.Tensor:
    """[layers, tokens, experts]"""
    found: list[torch.Tensor] = []

    def keep(_: Any, __: Any, output: Any) -> None:
        found.append((output[0] if isinstance(output, tuple) else output).float())

    hooks = [
        getattr(module, "proj", module).register_forward_hook(keep)  # Gemma's gives no logits.
        for module in model.modules()
        if isinstance(module, ROUTERS)
    ]
    model(input_ids=torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(found)


def _leads(model: Any, logits: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Of the last expert that `exact` chooses over the next, in margins. [layers, tokens]"""
    config = model.config.get_text_config()
    chosen = getattr(config, "top_k_experts", None) or config.num_experts_per_tok
    ranked = logits.gather(-1, exact.argsort(descending=True))
    margin = MARGIN * exact.square().mean((1, 2)).sqrt()
    return (ranked[..., chosen - 1] - ranked[..., chosen]) / margin[:, None]


def near_ties(model: Any, tokens: list[int]) -> list[int]:
    """The positions that have one in some layer."""
    logits = _router_logits(model, tokens)
    return (_leads(model, logits, logits) < 1).any(0).nonzero().flatten().tolist()


def margin_used(exact_model: Any, rounding_model: Any, tokens: list[int]) -> float:
    """The largest share of a lead by which rounding changes it."""
    exact, rounded = (_router_logits(model, tokens) for model in (exact_model, rounding_model))
    ratios = _leads(exact_model, rounded, exact) / _leads(exact_model, exact, exact)
    return (ratios - 1).abs().max().item()


def clear_variants(model: Any, prompt: list[int]) -> Iterator[list[int]]:
    """The prompt with other tokens wherever it meets a near tie, and then with other last tokens,
    which lead to other continuations."""
    generator, prompt = np.random.RandomState(len(prompt)), list(prompt)
    for _ in range(MOST_DRAWS):
        if not (ties := near_ties(model, prompt)):
            yield list(prompt)
        for position in ties or [-1]:
            prompt[position] = int(generator.randint(model.config.get_text_config().vocab_size))
