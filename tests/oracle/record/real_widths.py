"""Compares newer families with transformers and PEFT at sizes that are too slow for `make test`.

python -m tests.oracle.record.real_widths [NAME...]

The weights are seeded, and the vocabulary is tiny. Each model scores a prompt and continues it,
with an adapter on every linear layer. LORAD_TEST_DEVICE=cuda puts lorad on the GPU, and PyTorch
goes there if it can. The exit status is 1 if a tolerance of cases.py is missed.
"""

import sys
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.oracle.architectures import seeded_weight
from tests.oracle.cases import ERROR_RATIO, F32_TOLERANCE
from tests.oracle.record.reference import Subject
from tests.oracle.tensors import write_json
from tests.oracle.tokenizer import TOKEN_COUNT, write_tokenizer
from tests.support.answers import request_body
from tests.support.daemon import DEVICE, Daemon

ON_GPU = DEVICE != "cpu"
TORCH_DEVICE = "cuda" if ON_GPU and torch.cuda.is_available() else "cpu"
NEW_TOKENS = 96 if ON_GPU else 8
LEAST_GPU_TOKENS = 700  # Fewer would not reach the kernels that take many rows.
JUDGED_TOKENS = 500  # In 16 bits, a prompt's last: rounding in a state would add up to them.


@dataclass(frozen=True)
class Trial:
    """The sizes that a config leaves out are its family's defaults, which are a real model's."""

    config: dict[str, Any]
    tokens: int
    parameters: tuple[str, ...] = ()  # A mixture's


_DENSE = {"model_type": "qwen3_5_text", "num_hidden_layers": 4}
_NARROW = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 2}
_NARROW |= {"num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
_MIXTURE = {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 2, "hidden_size": 2048}
_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 2, "hidden_size": 2880}
_GEMMA = {"model_type": "gemma4_text", "sliding_window": 64, "final_logit_softcapping": 30.0}
_GEMMA |= {"tie_word_embeddings": False, "vocab_size_per_layer_input": TOKEN_COUNT}
_E2B: dict[str, Any] = {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
_E2B |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_A4B = {"hidden_size": 2816, "intermediate_size": 2112, "num_hidden_layers": 2}
_A4B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
_A4B |= {"attention_k_eq_v": True, "enable_moe_block": True, "hidden_size_per_layer_input": 0}
_A4B |= {"num_experts": 10, "top_k_experts": 8, "moe_intermediate_size": 704}
_FUSED = ("experts.gate_up_proj", "experts.down_proj")
_TWO: dict[str, Any] = {"num_hidden_layers": 2, "pad_token_id": None, "tie_word_embeddings": False}
_GEMMA3 = {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504}
_GEMMA3 |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128}
_GEMMA3 |= {"query_pre_attn_scalar": 168, "sliding_window": 64, "sliding_window_pattern": 2}
_GRANITE = {"model_type": "granite", "hidden_size": 2560, "intermediate_size": 8192}
_GRANITE |= {"num_attention_heads": 40, "num_key_value_heads": 8, "attention_multiplier": 1 / 64}
_GRANITE |= {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 1.3}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": list(range(1, 49))}
_PHI3 = {"model_type": "phi3", "original_max_position_embeddings": 64, "rope_scaling": _LONGROPE}
_PHI3 |= {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 32}
_SMOL = {"model_type": "smollm3", "hidden_size": 2048, "intermediate_size": 11008}
_SMOL |= {"num_attention_heads": 16, "no_rope_layer_interval": 2}
_MINISTRAL = {"model_type": "ministral3", "hidden_size": 4096, "intermediate_size": 14336}
_GROWING = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.3}
_GROWING |= {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
_A3B = {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}
_A3B |= {"hidden_size": 2048, "num_attention_heads": 32, "num_experts": 128}
_ROUTED = ("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
TRIALS = {
    "9b": Trial(_DENSE | {"hidden_size": 4096}, 96),
    "35b-a3b": Trial(_MIXTURE | {"full_attention_interval": 2}, 96, _ROUTED),
    "30b-a3b": Trial(_TWO | _A3B, 96, _ROUTED),
    "long": Trial(_DENSE | _NARROW, 8000),
    "gpt-oss": Trial(_OSS | {"num_local_experts": 3, "num_experts_per_tok": 2}, 150, _FUSED),
    "e2b": Trial(_GEMMA | _E2B | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}, 96),
    "26b-a4b": Trial(_GEMMA | _A4B, 96, _FUSED),
    "gemma3": Trial(_TWO | _GEMMA3, 96),
    "granite": Trial(_TWO | _GRANITE, 96),
    "phi3": Trial(_TWO | _PHI3, 96),
    "ministral3": Trial(
        _TWO | _MINISTRAL | {"num_attention_heads": 32, "rope_parameters": _GROWING}, 96
    ),
    "smollm3": Trial(_TWO | _SMOL, 96),
}


def _uniform(seed: str, shape: tuple[int, ...], deviation: float, mean: float = 0) -> torch.Tensor:
    generator = torch.Generator(TORCH_DEVICE).manual_seed(zlib.crc32(seed.encode()))
    reach = deviation * 3**0.5
    return torch.empty(shape, device=TORCH_DEVICE).uniform_(
        mean - reach, mean + reach, generator=generator
    )


def _write_seeded(file: Path, like: dict[str, torch.Tensor], config: dict[str, Any]) -> None:
    tensors = {
        name: seeded_weight(name, name, tuple(meta.shape), config, _uniform).bfloat16().cpu()
        for name, meta in like.items()
    }
    # The first heads forget almost nothing, so that the whole prompt counts at its end.
    for name in [name for name in tensors if name.endswith("A_log")]:
        tensors[name][:2] = -9
    save_file(tensors, file, {"format": "pt"})


def write_files(base: Path, adapter: Path, trial: Trial) -> None:
    settings = trial.config | {"vocab_size": TOKEN_COUNT, "dtype": "bfloat16", "rope_theta": 1e7}
    base.mkdir()
    write_json(base / "config.json", settings)
    write_tokenizer(base)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
    _write_seeded(base / "model.safetensors", model.state_dict(), settings)
    lora = LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", target_parameters=list(trial.parameters)
    )
    adapted = get_peft_model(model, lora, low_cpu_mem_usage=True)
    adapted.peft_config["default"].save_pretrained(str(adapter))
    factors = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    _write_seeded(adapter / "adapter_model.safetensors", factors, settings)


def ours(base: Path, adapter: Path, dtype: str, prompt: list[int]) -> tuple[Any, Any]:
    """All tokens, and the log-probability of each but the first."""
    flags = "--dtype", dtype, "--pool-size", "2G", "--max-num-seqs", 8
    body = request_body("a", prompt, NEW_TOKENS, echo=True, temperature=1, seed=1)
    with Daemon(base, *flags, adapters={"a": adapter}) as daemon:
        choice = daemon.post("/v1/completions", body).ok()["choices"][0]
    logprobs = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
    return prompt + choice["token_ids"][-NEW_TOKENS:], logprobs


@torch.no_grad()
def theirs(base: Path, adapter: Path, dtype: Any, tokens: list[int]) -> torch.Tensor:
    model = Subject(base, (adapter,)).load(dtype, TORCH_DEVICE)
    inputs = torch.tensor([tokens[:-1]], device=TORCH_DEVICE)
    logits = model(input_ids=inputs, use_cache=False).logits[0]
    return logits.cpu().double().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def is_exact_in_f32(name: str, base: Path, adapter: Path, prompt: list[int]) -> bool:
    tokens, found = ours(base, adapter, "f32", prompt)
    worst = (found - theirs(base, adapter, torch.float32, tokens)).abs().max().item()
    print(f"{name}, f32: {len(found)} log-probabilities are within {worst:.1e}", flush=True)
    return worst <= F32_TOLERANCE


def is_near_in_bf16(name: str, base: Path, adapter: Path, prompt: list[int]) -> bool:
    """In a mixture, rounding sends some tokens to other experts, and theirs would be all of the RMS
    error. So the median is judged."""
    tokens, found = ours(base, adapter, "bf16", prompt)
    exact, rounded = (theirs(base, adapter, d, tokens) for d in (torch.float32, torch.bfloat16))
    statistic = "median" if TRIALS[name].parameters else "RMS"

    def size(errors: torch.Tensor) -> float:
        return (
            errors.abs().median() if statistic == "median" else errors.square().mean().sqrt()
        ).item()

    parts = {
        "prompt": slice(-JUDGED_TOKENS - NEW_TOKENS, -NEW_TOKENS),
        "reply": slice(-NEW_TOKENS, None),
    }
    passed = True
    for part, within in (parts if ON_GPU else {"all": slice(-JUDGED_TOKENS, None)}).items():
        own, peft = (size((values - exact)[within]) for values in (found, rounded))
        print(
            f"{name}, bf16, {part}: the {statistic} error is {own:.1e}, and PEFT's is {peft:.1e}",
            flush=True,
        )
        passed &= own <= ERROR_RATIO * peft
    return passed


def run(name: str, folder: Path) -> bool:
    trial, base, adapter = TRIALS[name], folder / "base", folder / "adapter"
    write_files(base, adapter, trial)
    length = max(trial.tokens, LEAST_GPU_TOKENS if ON_GPU else 0)
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(TOKEN_COUNT, (length,), generator=generator).tolist()
    checks = [] if ON_GPU else [is_exact_in_f32]
    checks += [is_near_in_bf16] if ON_GPU or not trial.parameters else []
    return all([check(name, base, adapter, prompt) for check in checks])


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False
    passed = True
    for chosen in sys.argv[1:] or TRIALS:
        with tempfile.TemporaryDirectory() as scratch:
            passed &= run(chosen, Path(scratch))
    sys.exit(0 if passed else 1)
