"""Quantized bases answer as transformers and PEFT do on the weights that their libraries unpack."""

import json
import shutil
import struct

import numpy as np
import pytest

from tests.oracle.cases import read_expected
from tests.oracle.quantized import SCHEMES, quantized_adapters, quantized_model
from tests.oracle.tensors import write_json, write_tensors
from tests.support.answers import compare_briefly, request_body
from tests.support.daemon import DEVICE, has_fp8_gemms
from tests.support.formats import accepted, assert_refused, cases, edited, split_safetensors
from tests.support.programs import run_lorad

LAYER = "model.layers.0"


def compare(tiny, serve, name, **options):
    model, adapters = quantized_model(tiny, name), quantized_adapters(tiny, name)
    expected = read_expected(f"quantized-{name}", [model, *adapters.values()])
    flags = "--quantize", SCHEMES[name].flag or "none", "--fp8-activations", "off"
    return compare_briefly(serve, expected, model, *flags, adapters=adapters, **options)


@pytest.mark.parametrize("name", SCHEMES)
def test_answers_match_in_a_mixed_batch_with_dora(tiny, serve, name):
    comparison = compare(tiny, serve, name)
    comparison.all_at_once("in a mixed batch", echo=True)
    assert comparison.daemon.status()["totals"]["max_step_adapters"] == 2
    if DEVICE != "cpu":  # Steps of one row have kernels of their own there.
        comparison.one_by_one("alone", echo=True, cache_salt="alone")


@pytest.mark.parametrize("name", ["awq", "mixtral-nf4"])
def test_answers_match_in_f16(tiny, serve, name):
    compare(tiny, serve, name, dtype="f16").all_at_once("in f16", echo=True)


@pytest.mark.skipif(DEVICE != "cpu", reason="these loops are the CPU's")
@pytest.mark.parametrize("name", ["gptq-act-order", "nf4-double", "fp8-tiles", "compressed-int8"])
def test_the_portable_loops_unpack_each_kind_of_code(tiny, serve, name):
    comparison = compare(tiny, serve, name, environment={"LORAD_CPU_ISA": "portable"})
    comparison.all_at_once("in portable C", echo=True)


def test_a_restart_with_quantize_keeps_the_adapters_and_renews_doras_gains(tiny, serve):
    comparison = compare(tiny, serve, "load-nf4")
    adapters = quantized_adapters(tiny, "load-nf4")
    before = serve(quantized_model(tiny, "load-nf4"), adapters=adapters)
    before.complete("Hello", model="dora", max_tokens=1)
    before.stop()
    state = before.folder / "state"
    comparison.daemon = serve(quantized_model(tiny, "load-nf4"), "--quantize=nf4", "--state", state)
    comparison.all_at_once("on the state of an unquantized run", echo=True)


def test_dummy_weights_are_the_same_ones_quantized(tiny, serve):
    def logprobs(model, *flags):
        dtype = "f32" if DEVICE == "cpu" else "f16"  # bf16's own rounding would hide that of int8.
        daemon = serve(model, "--load-format", "dummy", "--dtype", dtype, *flags)
        body = request_body("base", list(range(40)), 1, echo=True)
        reply = daemon.post("/v1/completions", body).ok()
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]

    def distance(*arguments):
        return max(abs(a - b) for a, b in zip(logprobs(*arguments), exact, strict=True))

    plain = tiny.model("qwen2-quantized")
    exact = logprobs(plain)
    # Rounding to 4 bits is 17 times as coarse as to 8, and other weights would be off by about 3.
    eight = distance(plain, "--quantize", "int8")
    assert 0 < eight < 0.05
    assert eight < distance(quantized_model(tiny, "gptq-act-order")) < 17 * 0.05


def scored(serve, model, *flags):
    """In a step that is long enough for FP8 activations on any GPU that has them. A step scores no
    more tokens than it may have sequences."""
    dtype = "f32" if DEVICE == "cpu" else "f16"
    daemon = serve(model, "--dtype", dtype, "--max-num-seqs", 400, *flags)
    tokens = [i % 250 for i in range(400)]
    reply = daemon.post("/v1/completions", request_body("base", tokens, 1, echo=True)).ok()
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:-1])


@pytest.mark.skipif(DEVICE != "cpu" and not has_fp8_gemms(), reason="this GPU never takes them")
def test_fp8_activations_cost_about_as_much_as_fp8_weights(tiny, serve):
    model = quantized_model(tiny, "load-fp8")
    on, off, auto = (
        scored(serve, model, "--quantize=fp8", f"--fp8-activations={x}")
        for x in ("on", "off", "auto")
    )
    # Both operands are rounded to the same format, in the same products.
    assert 1 / 3 < np.std(on - off) / np.std(off - scored(serve, model)) < 3
    assert np.array_equal(auto, off if DEVICE == "cpu" else on)


@pytest.mark.skipif(not has_fp8_gemms(), reason="only some GPUs take FP8 activations unasked")
@pytest.mark.parametrize(
    ("name", "inputs", "setting"),
    [
        ("fp8-tensor", None, "on"),
        ("fp8-tiles", None, "off"),
        ("compressed-fp8", None, "off"),
        ("compressed-fp8", {"type": "float", "num_bits": 8, "strategy": "token"}, "on"),
    ],
)
def test_a_checkpoint_says_whether_its_activations_are_fp8(
    tiny, serve, tmp_path, name, inputs, setting
):
    model = shutil.copytree(quantized_model(tiny, name), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    if inputs:
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = inputs
    write_json(model / "config.json", config)
    assert np.array_equal(scored(serve, model), scored(serve, model, "--fp8-activations", setting))


def plan(model, *flags):
    return run_lorad("plan", "--json", "--device", "cpu", "--model", model, *flags)


# The model has 73,728 weights in 896 rows, of which down_proj has 20,480 in 64.
@pytest.mark.parametrize(
    ("name", "quantized_bytes", "plain_bytes"),
    [
        ("fbgemm", 73728 + 896 * 4, 2 * 73728),
        ("nf4-double", 73728 // 2 + 73728 // 64 * 4, 2 * 73728),
        ("nf4-partial", 53248 // 2 + 53248 // 64 * 4, 2 * 53248),
    ],
)
def test_the_plan_counts_codes_and_scales(tiny, name, quantized_bytes, plain_bytes):
    plain = json.loads(plan(tiny.model("qwen2-quantized")).stdout)
    report = json.loads(plan(quantized_model(tiny, name)).stdout)
    assert report["weights"] == plain["weights"] - plain_bytes + quantized_bytes


@pytest.mark.parametrize(("setting", "in_fp8"), [("auto", True), ("off", False)])
def test_the_plan_for_a_gpu_says_whether_activations_are_fp8(tiny, setting, in_fp8):
    flags = "plan", "--model", tiny.model(), "--device-memory", "80G", "--quantize", "fp8"
    flags += "--fp8-activations", setting
    assert json.loads(run_lorad(*flags, "--json").stdout)["fp8_activations"] is in_fp8
    assert ("FP8 activations" in run_lorad(*flags).stdout) is in_fp8


def test_each_checkpoint_has_its_own_fingerprint(tiny):
    models = {quantized_model(tiny, name) for name in SCHEMES if name != "compressed-fp8"}
    assert len({accepted(model)["fingerprint"] for model in models}) == len(models)


@pytest.mark.parametrize("name", ["fp8-tiles", "awq"])
def test_fp8_activations_need_fp8_weights_scaled_by_row(tiny, name):
    refusal = plan(quantized_model(tiny, name), "--fp8-activations", "on")
    assert refusal.returncode != 0 and "needs FP8 weights with one scale" in refusal.stderr


def test_quantize_must_agree_with_a_quantized_checkpoint(tiny):
    assert plan(quantized_model(tiny, "fbgemm"), "--quantize", "fp8").returncode == 0
    refusal = plan(quantized_model(tiny, "awq"), "--quantize", "fp8")
    assert "already quantized to int4 (awq)" in refusal.stderr


def groups_of(name):
    return SCHEMES[name].config["config_groups"]


def with_settings(source, folder, changes):
    config = json.loads((source / "config.json").read_text())
    settings = config.get("quantization_config", {}) | changes
    return edited(source, folder, {"quantization_config": settings})


TWO_SCHEMES = groups_of("compressed-int8") | {"other": groups_of("compressed-fp8")["group_0"]}
ATTENTION = {"targets": ["Qwen2Attention"], "weights": None, "input_activations": {"num_bits": 8}}
ATTENTION_SCALES = {
    f"{LAYER}.self_attn.{name}_{part}": np.ones(1)
    for name in "qkv"
    for part in ("scale", "zero_point")
}


def test_scales_for_attention_change_nothing(tiny, tmp_path):
    source = quantized_model(tiny, "compressed-int8")
    weights = groups_of("compressed-int8")["group_0"] | {"format": "int-quantized"}
    groups = {"attention": ATTENTION, "mlp": weights, "rest": weights}
    changes = {"config_groups": groups, "format": "mixed-precision"}
    model = with_settings(source, tmp_path / "model", changes)
    write_tensors(model / "scales.safetensors", ATTENTION_SCALES, "BF16")
    index = json.loads((model / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(ATTENTION_SCALES, "scales.safetensors")
    write_json(model / "model.safetensors.index.json", index)
    assert accepted(model) == accepted(source)
    assert json.loads(plan(model).stdout)["weights"] == json.loads(plan(source).stdout)["weights"]


def test_a_checkpoint_that_quantizes_only_attention_is_the_plain_one(tiny, tmp_path):
    source = tiny.model("qwen2-quantized")
    settings = {"quant_method": "compressed-tensors", "config_groups": {"attention": ATTENTION}}
    config = {"quantization_config": settings}
    model = edited(source, tmp_path / "model", config, ATTENTION_SCALES, "BF16")
    assert accepted(model) == accepted(source)


@pytest.mark.parametrize(
    "name, changes",
    [
        ("nf4-double", {"quant_method": None}),
        ("gptq-partial", {"dynamic": {"-:.*k_proj": {}, ".*": {"bits": 4}}, "rotation": None}),
    ],
)
def test_other_spellings_give_the_same_model(tiny, tmp_path, name, changes):
    source = quantized_model(tiny, name)
    assert accepted(with_settings(source, tmp_path / "model", changes)) == accepted(source)


BAD_SETTINGS = {
    "method": ("awq", {"quant_method": "hqq"}, 'quant_method is "hqq"'),
    "three-bits": ("gptq-v2", {"bits": 3}, "bits is 3"),
    "marlin": ("gptq-v2", {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
    "rotated": ("gptq-v2", {"rotation": "hadamard"}, 'rotation is "hadamard"'),
    "corrected": ("awq", {"adapter": {"name": "lora", "rank": 32}}, "adapter is"),
    "short-words": ("gptq-v2", {"pack_dtype": "int16"}, 'pack_dtype is "int16"'),
    "own-bits": ("gptq-v2", {"dynamic": {"+:.*up_proj": {"bits": 8}}}, "its own bits"),
    "dividing": ("fp8-tiles", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
    "two-schemes": ("compressed-int8", {"config_groups": TWO_SCHEMES}, "one scheme"),
    "gemv": ("awq", {"version": "gemv"}, 'version is "gemv"'),
    "fp4": ("nf4-double", {"bnb_4bit_quant_type": "fp4"}, 'bnb_4bit_quant_type is "fp4"'),
    "packed": ("compressed-int8", {"format": "pack-quantized"}, "pack-quantized"),
    "no-group": ("awq", {"group_size": 0}, "group_size is 0"),
    "other-group": ("awq", {"group_size": 64}, "q_proj.qzeros has shape [2, 8]"),
    "other-tile": ("fp8-tiles", {"weight_block_size": [16, 48]}, "weight_scale_inv has shape"),
    "other-method": ("awq", {"quant_method": "gptq"}, "qweight has shape"),
    "undeclared-order": ("gptq-act-order", {"desc_act": False}, "g_idx does not fit"),
}


@cases("name, changes, words", BAD_SETTINGS)
def test_other_schemes_and_wrong_settings_are_refused_by_name(tiny, tmp_path, name, changes, words):
    assert_refused([words], with_settings(quantized_model(tiny, name), tmp_path / "model", changes))


BAD_GROUPS = {
    "out-of-range": (lambda groups: [-1, *groups[1:]], "k_proj.g_idx does not fit"),
    "uneven": (lambda groups: [1 - groups[0], *groups[1:]], "k_proj.g_idx does not fit"),
}


@cases("change, words", BAD_GROUPS)
def test_an_order_that_cannot_be_run_is_refused(tiny, tmp_path, change, words):
    model = shutil.copytree(quantized_model(tiny, "gptq-act-order"), tmp_path / "model")
    data = bytearray((model / "packed.safetensors").read_bytes())
    header, body = split_safetensors(data)
    start = len(data) - len(body) + header[f"{LAYER}.self_attn.k_proj.g_idx"]["data_offsets"][0]
    struct.pack_into("<64i", data, start, *change(struct.unpack_from("<64i", data, start)))
    (model / "packed.safetensors").write_bytes(data)
    assert_refused([words], model)
