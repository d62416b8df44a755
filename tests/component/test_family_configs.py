"""The configs of tests/oracle/architectures.py: their defaults, their refusals and the GPU's."""

import json
import re

import numpy as np
import pytest

from tests.oracle.architectures import ARCHITECTURES, record_of
from tests.oracle.cases import BASE, read_unchecked
from tests.oracle.model_configs import NEWER_MODELS
from tests.oracle.tensors import write_json
from tests.support.daemon import ROOT
from tests.support.formats import accepted, assert_refused, cases
from tests.support.programs import plan, run_lorad

AVAILABLE = [name for name, architecture in ARCHITECTURES.items() if architecture.is_available]
GPU = ("--device-memory", "80G")


def written(folder, name, changes=None):
    """The changes go to the text model."""
    config = dict(ARCHITECTURES[name].config)
    if "text_config" in config:
        config["text_config"] = config["text_config"] | (changes or {})
    else:
        config |= changes or {}
    write_json(folder / "config.json", config)
    return folder


def test_defaults_that_no_answer_shows_are_those_of_transformers(tmp_path):
    for name in AVAILABLE:
        expected = read_unchecked(record_of(name))["models"][BASE]
        model = accepted(written(tmp_path, name), dummy=True)["model"]
        assert np.float32(model["epsilon"]) == np.float32(expected["epsilon"]), name
        assert model["max_positions"] == expected["max_positions"], name


LONGROPE = ARCHITECTURES["phi3"].config["rope_scaling"]
UNSERVED = {
    "mamba": ("granite4", {"layer_types": ["attention", "mamba"]}, "layer_types"),
    "all-mamba": ("granite4", {"layer_types": None}, "layer_types"),
    "experts": ("granite4", {"num_local_experts": 4}, "num_local_experts"),
    "no-divisor": ("granite", {"logits_scaling": 0}, "logits_scaling"),
    "bidirectional": ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional"),
    "softcap": ("gemma3-text", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
    "activation": ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
    "one-rope": ("gemma3", {"rope_parameters": {"rope_theta": 1e4}}, "full_attention"),
    "few-factors": ("phi3", {"rope_scaling": LONGROPE | {"long_factor": [1]}}, "long_factor"),
    "odd-width": ("phi3", {"partial_rotary_factor": 0.2}, "partial_rotary_factor"),
    "no-beta": ("ministral3", {"rope_parameters": {"rope_theta": 1e6}}, "llama_4_scaling_beta"),
    "other-text": ("mistral3", {"model_type": "mistral4"}, "'mistral4'"),
    "sliding": ("qwen3.5-text", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
    "ungated": ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
    "other-gate": ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
    "uneven-heads": ("qwen3.5", {"linear_num_value_heads": 7}, "linear_num_value_heads"),
    "dense-layers": ("qwen3.5-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
    "few-layers": ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
    "wrapped-layer-types": (
        "mistral3",
        {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
        "layer_types",
    ),
    "no-limit": ("gpt-oss", {"swiglu_limit": 0}, "swiglu_limit"),
    "other-mxfp4": ("granite", {"quantization_config": {"quant_method": "mxfp4"}}, "gpt_oss only"),
    "all-bidirectional": ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional"),
    "no-lender": ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
    "wide-global": ("gemma4", {"global_head_dim": 1024}, "global_head_dim"),
    "layers-mlp": (
        "gemma4",
        {"per_layer_config": {"2": {"intermediate_size": 8}}},
        "intermediate_size",
    ),
    "unlike-layers": ("gemma4", {"per_layer_config": {"2": {"head_dim": 8}}}, "per_layer_config"),
    "no-such-layer": ("gemma4", {"per_layer_config": {"5": {}}}, "per_layer_config"),
    "no-top-k": ("gemma4-moe", {"top_k_experts": None}, "top_k_experts"),
}


@cases("name, changes, word", UNSERVED)
def test_an_option_that_is_not_served_is_refused_by_its_key(tmp_path, name, changes, word):
    assert_refused(["config.json", word], written(tmp_path, name, changes))


@pytest.mark.plain_build
def test_a_gpu_takes_every_family(tmp_path):
    for name in AVAILABLE:
        result = run_lorad("plan", "--model", written(tmp_path, name), *GPU)
        assert result.returncode == 0, (name, result.stderr)


ODD_FOR_A_GPU = {
    "shared-expert": ("qwen3.5-moe", {"shared_expert_intermediate_size": 12}, (), "an MLP"),
    "layer-inputs": ("gemma4", {"hidden_size_per_layer_input": 12}, (), "a layer's input"),
    "fp8-heads": ("gpt-oss-mxfp4", {}, ("--kv-cache-dtype", "fp8"), "a multiple of 16"),
    "delta-keys": ("qwen3.5", {"linear_key_head_dim": 256}, (), "up to 128"),
    "convolution": ("qwen3.5", {"linear_conv_kernel_dim": 5}, (), "linear_conv_kernel_dim"),
}


@cases("name, changes, flags, words", ODD_FOR_A_GPU)
def test_sizes_that_only_a_cpu_takes_are_refused_for_a_gpu(tmp_path, name, changes, flags, words):
    refusal = run_lorad("plan", "--model", written(tmp_path, name, changes), *GPU, *flags).stderr
    assert words in refusal and "use --device cpu" in refusal


def test_a_shared_expert_is_cut_only_into_slices_that_a_gpu_takes(tmp_path):
    model = written(tmp_path, "qwen3.5-moe", {"shared_expert_intermediate_size": 24})
    refusal = run_lorad("plan", "--model", model, *GPU, "--num-shard", 2).stderr
    assert "slices would be 12 wide" in refusal


@pytest.mark.skipif("published-gemma3" not in AVAILABLE, reason="no published config of Gemma 3")
def test_gemma_3_at_32000_tokens_takes_at_most_a_quarter_of_full_kv(tmp_path):
    """The 27B, with narrow layers so that its weights fit any machine."""
    config = json.loads((NEWER_MODELS / "gemma-3.json").read_text())
    config["text_config"] |= {"hidden_size": 64, "intermediate_size": 64}
    write_json(tmp_path / "config.json", config)
    memory = ("--device-memory", "16G", "--pool-size", "4G")
    report = plan(tmp_path, "--device", "cpu", "--dtype", "bf16", "--max-model-len", 32000, *memory)
    assert report["full_kv_bytes"] == 32000 * 62 * 2 * 16 * 128 * 2
    assert report["request_bytes"] <= report["full_kv_bytes"] / 4


def test_plan_lists_the_families_for_a_model_of_another(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "falcon"})
    result = run_lorad("plan", "--model", tmp_path)
    listed = (
        result.stderr.strip().partition("'falcon' is not supported; lorad runs ")[2].split(", ")
    )
    manual = (ROOT / "docs/models.md").read_text().partition("## Families")[2].partition("\n## ")[0]
    rows = [line.split("|")[1] for line in manual.splitlines() if line.startswith("| `")]
    assert result.returncode != 0 and "llama" in listed
    assert sorted(listed) == sorted(re.findall(r"`(\w+)`", "".join(rows[1:])))
