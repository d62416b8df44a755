"""A model's two ends: the embedding, the layers' inputs, and the head."""

from dataclasses import replace

from tests.twin.scenario import (
    FEATURE_TERMS,
    FEATURES,
    GEMMA4_E2B,
    NORMS,
    TINY,
    Adapter,
    Model,
    Scenario,
    Sequence,
    decode,
    few,
    lora,
    mixed,
    on,
)

FACTORS = replace(TINY, embedding_factor=8.5, logit_factor=1.75, logit_cap=2.0)
INPUTS = replace(TINY, input_width=24, layer_scale=0.75)
LINEAR = ("inputs_projection", "input_gate", "input_output")
ADAPTERS = [lora(5, LINEAR), Adapter({"input_gate": 17}, (*NORMS, *LINEAR), LINEAR, added_tokens=5)]
TERMS = [on(0), (), on(1)]
CLASSIFIED = Sequence(4, 3, on(4), gives_scores=True)


def factors(model: Model, sequences: list[Sequence], dtype: str = "bf16") -> Scenario:
    return Scenario(model, sequences, FEATURES, dtype, kernels=("embed", "logits"))


def inputs(model: Model, sequences: list[Sequence], dtype: str = "bf16") -> Scenario:
    return Scenario(model, sequences, ADAPTERS, dtype, kernels=("inputs", "kept_inputs"))


SCENARIOS = {
    "small-factors": factors(FACTORS, [*decode(9, FEATURE_TERMS), CLASSIFIED]),
    "factors-base": factors(replace(FACTORS, logit_cap=0), few([()]), "f16"),
    "factors-mixed": factors(FACTORS, [*mixed(FEATURE_TERMS, 140), CLASSIFIED]),
    "gemma4-factors": factors(
        Model(1536, 8, 1, 1, 64, 262144, embedding_factor=39.25, logit_cap=3.0),
        decode(3, [(), on(3)]),
    ),
    "small-inputs": inputs(INPUTS, few(TERMS)),
    "inputs-decode": inputs(INPUTS, decode(5, TERMS), "f16"),
    "inputs-base-mixed": inputs(INPUTS, mixed([()], 140)),
    "inputs-int8-mixed": inputs(replace(INPUTS, quant="int8"), mixed(TERMS, 140)),
    "gemma4-inputs-decode": inputs(replace(GEMMA4_E2B, intermediate=8), decode(32, TERMS)),
    "gemma4-inputs-mixed": inputs(replace(GEMMA4_E2B, intermediate=8), mixed(TERMS, 400)),
}
