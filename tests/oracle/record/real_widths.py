"""Compares newer families with transformers and PEFT at sizes that are too slow for `make test`.

python -m tests.oracle.record.real_widths [NAME...]

The weights are seeded, and the vocabulary is tiny. Each model scores a prompt and continues it,
with an adapter on every linear layer. The exit status is 1 if a tolerance of cases.py is missed.
"""

import sys
import tempfile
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
from tests.support.daemon import Daemon

NEW_TOKENS = 8
JUDGED_TOKENS = 500  # In 16 bits, the last ones: rounding in a state would add up to them.


@dataclass(frozen=True)
class Trial:
    """The sizes that a config leaves out are its family's defaults, which are a real model's."""

    config: dict[str, Any]
    tokens: int
    parameters: tuple[str, ...] = ()  # A mixture's. It runs only in f32: see routing.py.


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
TRIALS = {
    "9b": Trial(_DENSE | {"hidden_size": 4096}, 96),
    "35b-a3b": Trial(
        _MIXTURE | {"full_attention_interval": 2},
        96,
        ("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ),
    "long": Trial(_DENSE | _NARROW, 8000),
    "gpt-oss": Trial(_OSS | {"num_local_experts": 3, "num_experts_per_tok": 2}, 150, _FUSED),
    "e2b": Trial(_GEMMA | _E2B | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}, 96),
    "26b-a4b": Trial(_GEMMA | _A4B, 96, _FUSED),
}


def _write_seeded(file: Path, like: dict[str, torch.Tensor], config: dict[str, Any]) -> None:
    tensors = {
        name: torch.from_numpy(seeded_weight(name, name, tuple(meta.shape), config)).bfloat16()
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


def ours(base: Path, adapter: Path, dtype: str, prompt: list[int], count: int) -> tuple[Any, Any]:
    """All tokens, and the log-probability of each but the first."""
    flags = "--dtype", dtype, "--pool-size", "2G"
    with Daemon(base, *flags, adapters={"a": adapter}) as daemon:
        reply = daemon.post("/v1/completions", request_body("a", prompt, count, echo=True)).ok()
    choice = reply["choices"][0]
    logprobs = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
    return prompt + choice["token_ids"][-count:], logprobs


@torch.no_grad()
def theirs(base: Path, adapter: Path, dtype: Any, tokens: list[int]) -> torch.Tensor:
    model = Subject(base, (adapter,)).load(dtype)
    logits = model(input_ids=torch.tensor([tokens[:-1]]), use_cache=False).logits[0]
    return logits.double().log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def run(name: str, folder: Path) -> bool:
    trial, base, adapter = TRIALS[name], folder / "base", folder / "adapter"
    write_files(base, adapter, trial)
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(TOKEN_COUNT, (trial.tokens,), generator=generator).tolist()
    tokens, found = ours(base, adapter, "f32", prompt, NEW_TOKENS)
    exact = theirs(base, adapter, torch.float32, tokens)
    worst = (found - exact).abs().max().item()
    print(f"{name}, f32: {len(exact)} log-probabilities are within {worst:.1e}", flush=True)
    if trial.parameters:
        return worst <= F32_TOLERANCE
    rounded = ours(base, adapter, "bf16", tokens, 1)[1][:-1]
    own, peft = (
        (values - exact)[-JUDGED_TOKENS:].square().mean().sqrt().item()
        for values in (rounded, theirs(base, adapter, torch.bfloat16, tokens))
    )
    print(f"{name}, bf16: the RMS error is {own:.1e}, and PEFT's is {peft:.1e}", flush=True)
    return worst <= F32_TOLERANCE and own <= ERROR_RATIO * peft


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    passed = True
    for chosen in sys.argv[1:] or TRIALS:
        with tempfile.TemporaryDirectory() as scratch:
            passed &= run(chosen, Path(scratch))
    sys.exit(0 if passed else 1)
