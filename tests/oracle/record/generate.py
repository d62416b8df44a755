"""Regenerates the expected values, and the adapters that PEFT saves. `make oracle` runs this.

python -m tests.oracle.record.generate [families] [features] [real-configs] [model-configs] [demo]
                                [quantized] [mixtures] [sharded] [older-peft] [evaluation] [heads]
                                [architectures] [granite] [demo-classifier] [modes]
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from peft import PeftModel
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from docs.demo.demo import CLASSIFIER, FOLDER, MAX_TOKENS, PROMPT
from docs.demo.train import UNSEEN_QUESTIONS, intent_probabilities, load_base, prompt_tokens
from tests.oracle import architectures, cases, features, heads, mixtures, quantized, sharded
from tests.oracle.evaluation import versions
from tests.oracle.families import FAMILIES
from tests.oracle.model_configs import newer_model_configs, real_model_configs, write_corners
from tests.oracle.older_peft import OLDER_ADAPTERS, OLDER_FEATURES, OLDER_SAVED
from tests.oracle.real_configs import REAL_CONFIGS, base_for, real_configs, write_real_adapter
from tests.oracle.record.evaluation import record_evaluations
from tests.oracle.record.layouts import saved_adapter, saved_model
from tests.oracle.record.modes import record_modes
from tests.oracle.record.reference import Subject, greedy, record, record_generated, record_in_f32
from tests.oracle.record.saving import save_feature, save_merged, saved_shapes
from tests.oracle.record.structure import record_structure
from tests.oracle.tinker import tinker_and_peft
from tests.oracle.tiny import Tiny
from tests.oracle.tokenizer import TOKEN_COUNT


def write_expected(name: str, inputs: Iterable[Path], models: dict[str, Any]) -> None:
    expected = {
        "made_with": {package: version(package) for package in ("torch", "transformers", "peft")},
        "checksum": cases.checksum(inputs),
        "models": models,
    }
    # One case a line: compact, and a diff still shows which cases changed.
    text = json.dumps(expected, separators=(",", ":")).replace('{"prompt":[', '\n{"prompt":[')
    cases.EXPECTED.mkdir(exist_ok=True)
    (cases.EXPECTED / f"{name}.json").write_text(text + "\n")
    print(f"{name}: {', '.join(models)}", flush=True)


def random_prompts(turn: int, vocabulary: int) -> list[Iterator[list[int]]]:
    def choices(length: int) -> Iterator[list[int]]:
        generator = np.random.RandomState(length)
        for _ in range(20):
            tokens = generator.randint(vocabulary, size=length)
            # The last ids are the special and the added tokens; make sure that they occur.
            tokens[3::11] = vocabulary - 1 - tokens[3::11] % 5
            yield tokens.tolist()

    return [choices(length) for length in cases.PROMPT_LENGTHS[turn % len(cases.PROMPT_LENGTHS)]]


def record_all(subjects: dict[str, Subject], first_turn: int = 0) -> dict[str, Any]:
    return {
        name: record(subject, partial(random_prompts, turn))
        for turn, (name, subject) in enumerate(subjects.items(), first_turn)
    }


def with_base(base: str | Path, adapters: dict[str, Path]) -> dict[str, Subject]:
    adapted = {name: Subject(base, (folder,)) for name, folder in adapters.items()}
    return {cases.BASE: Subject(base)} | adapted


def generate_families(tiny: Tiny) -> None:
    for turn, family in enumerate(FAMILIES):
        base, adapters = tiny.model(family), cases.plain_adapters(tiny, family)
        models = record_all(with_base(base, adapters), turn)
        write_expected(family, [base, *adapters.values()], models)


def feature_subject(tiny: Tiny, name: str) -> Subject:
    family = features.BASES[name]
    folders = cases.plain_adapters(tiny, family) | features.feature_adapters(family)
    if name in features.FEATURES:
        vocabulary = features.FEATURES[name].vocabulary
        return Subject(tiny.model(family), (folders[name],), vocabulary=vocabulary)
    parts = [part.split(":") for part in name.split("+")]
    return Subject(
        tiny.model(family),
        tuple(folders[adapter] for adapter, _ in parts),
        tuple(float(weight) for _, weight in parts),
    )


def chat_record(adapter: Path, base: Path) -> dict[str, Any]:
    own, bases = map(PreTrainedTokenizerFast.from_pretrained, (adapter, base))
    return {
        "own_prompt": prompt_tokens(own, features.CHAT_MESSAGE),
        "base_prompt": prompt_tokens(bases, features.CHAT_MESSAGE),
        "added": {text: own.convert_tokens_to_ids(text) for text in features.ADDED_TOKENS},
    }


def generate_features(tiny: Tiny) -> None:
    shutil.rmtree(features.SAVED, ignore_errors=True)
    for name, feature in features.FEATURES.items():
        save_feature(feature, tiny.model(feature.family), features.SAVED / name)
    for family in dict.fromkeys(features.BASES.values()):
        names = [name for name, base in features.BASES.items() if base == family]
        models = record_all({name: feature_subject(tiny, name) for name in names})
        for name, folder in features.feature_adapters(family).items():
            if features.FEATURES[name].adds_tokens:
                models[name]["chat"] = chat_record(folder, tiny.model(family))
        write_expected(f"features-{family}", features.feature_inputs(tiny, family), models)


def generate_heads(tiny: Tiny) -> None:
    from tests.oracle.record.heads import record_heads  # The older PEFT can't load this.

    models = record_heads(tiny.model(heads.FAMILY))
    write_expected("heads", heads.head_inputs(tiny), models)


def generate_older_peft(tiny: Tiny) -> None:
    """It starts itself again, with the older PEFT ahead of the installed one."""
    library = os.environ.get("LORAD_OLDER_PEFT", f"{sys.prefix}/older-peft")
    if os.environ.get("PYTHONPATH") != library:
        command = [sys.executable, "-m", "tests.oracle.record.generate", "older-peft"]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": library})
        return
    shutil.rmtree(OLDER_SAVED, ignore_errors=True)
    base = tiny.model(features.TIED)
    for name, feature in OLDER_FEATURES.items():
        save_feature(feature, base, OLDER_ADAPTERS[name])
    models = record_all({name: Subject(base, (path,)) for name, path in OLDER_ADAPTERS.items()})
    write_expected("older-peft", [base, *OLDER_ADAPTERS.values()], models)


def generate_quantized(tiny: Tiny) -> None:
    libraries = os.environ.get("LORAD_QUANTIZERS", f"{sys.prefix}/quantizers")
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "-m", "tests.oracle.record.quantizers", root]
        settings = {"PYTHONPATH": libraries, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        subprocess.run(command, check=True, env=os.environ | settings)
        for name in quantized.SCHEMES:
            adapters = quantized.quantized_adapters(tiny, name)
            models = record_all(with_base(Path(root, name), adapters))
            inputs = [quantized.quantized_model(tiny, name), *adapters.values()]
            write_expected(f"quantized-{name}", inputs, models)


def generate_mixture(tiny: Tiny, family: str) -> None:
    """The base's own answers come from the fused checkpoint, so transformers vouches for both."""
    base, adapters = tiny.model(family), mixtures.mixture_adapters(tiny, family)
    subjects = with_base(base, adapters)
    subjects[cases.BASE] = Subject(mixtures.fused_model(tiny, family))
    if family in mixtures.MIXTURES:
        config = {"r": 2, "lora_alpha": 4, "target_modules": list(mixtures.all_targets(family))}
        save_feature(features.Feature(family, config), base, adapters["fused"])
        subjects["one-expert"] = Subject(base, (mixtures.one_expert(tiny, family, padded=True),))
        subjects["dora"] = Subject(save_merged(base, adapters["dora"]))
    if "tinker" in adapters:
        subjects["tinker"] = Subject(base, (tinker_and_peft(tiny, family)[1],))
    write_expected(family, [base, *adapters.values()], record_all(subjects))


def generate_mixtures(tiny: Tiny) -> None:
    for family in (*mixtures.MIXTURES, mixtures.MANY_EXPERTS):
        generate_mixture(tiny, family)


def generate_sharded(tiny: Tiny) -> None:
    base, adapters = tiny.model(sharded.FAMILY), sharded.sharded_adapters(tiny)
    write_expected("sharded", [base, *adapters.values()], record_all(with_base(base, adapters)))


def generate_architecture(root: Path, name: str) -> None:
    architecture = architectures.ARCHITECTURES[name]
    saved = {cases.BASE: saved_model(architecture.config)}
    base, adapters = architectures.write_model(root, name, saved[cases.BASE]["shapes"]), {}
    for adapter in architecture.adapters:
        saved[adapter] = saved_adapter(base, architectures.ADAPTERS[adapter])
        adapters[adapter] = architectures.write_adapter(root, name, adapter, saved[adapter])
    answers = record_all(with_base(base, adapters))
    models = {model: saved[model] | answers[model] for model in saved}
    if name == "phi3":
        prompt = next(random_prompts(2, TOKEN_COUNT)[-1])[: architectures.SHORT_CONTEXT - 9]
        models["linear"]["crossing"] = record_generated(
            Subject(base, (adapters["linear"],)), prompt
        )
    write_expected(architectures.record_of(name), [base, *adapters.values()], models)


def generate_architectures(_: Tiny) -> None:
    """LORAD_ARCHITECTURES may list some of them, with spaces between."""
    with tempfile.TemporaryDirectory() as root:
        for name in (
            os.environ.get("LORAD_ARCHITECTURES", "").split() or architectures.ARCHITECTURES
        ):
            if architectures.ARCHITECTURES[name].is_available:
                generate_architecture(Path(root), name)


def generate_real_configs(tiny: Tiny) -> None:
    configs = {name: c for name, c in real_configs().items() if c["peft_type"] == "LORA"}
    if not configs:
        print(f"real-configs: left as they are, since {REAL_CONFIGS} has none")
        return
    models, folders = {}, []
    with tempfile.TemporaryDirectory() as root:
        for turn, (name, config) in enumerate(configs.items()):
            base = tiny.model(base_for(config))
            shapes = saved_shapes(write_real_adapter(Path(root, "empty", name), name, {}), base)
            folders.append(write_real_adapter(Path(root, name), name, shapes))
            subject = Subject(base, (folders[-1],))
            models[name] = {"shapes": shapes} | record(subject, partial(random_prompts, turn))
        write_expected("real-configs", folders, models)


def generate_model_configs(_: Tiny) -> None:
    with tempfile.TemporaryDirectory() as root:
        corners = {name: record_structure(file) for name, file in write_corners(Path(root)).items()}
        write_expected("model-corners", [Path(root)], corners)
    if files := real_model_configs():
        models = {name: record_structure(file) for name, file in files.items()}
        write_expected("model-configs", {file.parent for file in files.values()}, models)
    if files := newer_model_configs():
        models = {name: record_structure(file) for name, file in files.items()}
        write_expected("newer-model-configs", {file.parent for file in files.values()}, models)


@torch.no_grad()
def generate_demo(_: Tiny) -> None:
    tokenizer = AutoTokenizer.from_pretrained(cases.DEMO_MODEL)
    # The variants are there in case a question's own continuation meets a near tie.
    prompts = [
        [prompt_tokens(tokenizer, opening + question) for opening in ("", "Hello. ", "Hi! ")]
        for question in UNSEEN_QUESTIONS
    ]
    models = {}
    for name, subject in with_base(cases.DEMO_MODEL, cases.DEMO_ADAPTERS).items():
        answer = greedy(subject.load(torch.float32), prompt_tokens(tokenizer, PROMPT), MAX_TOKENS)
        text = tokenizer.decode(answer).partition(tokenizer.eos_token)[0]
        models[name] = {"answer": text} | record(subject, lambda _: prompts)
    write_expected("demo", cases.DEMO_ADAPTERS.values(), models)


def generate_modes(tiny: Tiny) -> None:
    base, adapter = tiny.model(), tiny.adapter("a")
    write_expected("modes", [base, adapter], {"a": record_modes(Subject(base, (adapter,)))})


def generate_evaluation(tiny: Tiny) -> None:
    write_expected("evaluation", [tiny.model(), *versions(tiny).values()], record_evaluations(tiny))


@torch.no_grad()
def generate_granite(_: Tiny) -> None:
    tokenizer = AutoTokenizer.from_pretrained(architectures.GRANITE)
    prompts = [
        [prompt_tokens(tokenizer, opening + question) for opening in ("", "Hello. ", "Hi! ")]
        for question in UNSEEN_QUESTIONS[:3]
    ]
    messages = [{"role": "user", "content": architectures.WEATHER_QUESTION}]
    asked = tokenizer.apply_chat_template(
        messages, tools=[architectures.WEATHER_TOOL], add_generation_prompt=True
    )["input_ids"]
    with tempfile.TemporaryDirectory() as root:
        adapter = architectures.write_granite_adapter(Path(root))
        subjects = with_base(architectures.GRANITE, {"linear": adapter})
        models = {name: record_in_f32(subject, prompts) for name, subject in subjects.items()}
        answer = greedy(subjects[cases.BASE].load(torch.float32), asked, 40)
        answer = answer[: answer.index(tokenizer.eos_token_id) + 1]
        models[cases.BASE]["call"] = {"asked": asked, "answer": answer}
        write_expected("architectures/real-granite", [adapter], models)


@torch.no_grad()
def generate_demo_classifier(_: Tiny) -> None:
    tokenizer = AutoTokenizer.from_pretrained(cases.DEMO_MODEL)
    model = PeftModel.from_pretrained(load_base(CLASSIFIER), FOLDER / CLASSIFIER).eval()
    answers = {text: intent_probabilities(model, tokenizer, text) for text in UNSEEN_QUESTIONS}
    write_expected("demo-classifier", [FOLDER / CLASSIFIER], {CLASSIFIER: answers})


PARTS = {
    "families": generate_families,
    "features": generate_features,
    "heads": generate_heads,
    "real-configs": generate_real_configs,
    "model-configs": generate_model_configs,
    "demo": generate_demo,
    "demo-classifier": generate_demo_classifier,
    "quantized": generate_quantized,
    "mixtures": generate_mixtures,
    "sharded": generate_sharded,
    "older-peft": generate_older_peft,
    "evaluation": generate_evaluation,
    "modes": generate_modes,
    "architectures": generate_architectures,
    "granite": generate_granite,
}


def main() -> None:
    torch.set_num_threads(1)  # The order of sums then doesn't depend on the number of cores.
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", module="peft")  # Advice on training and merging.
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or PARTS:
            PARTS[part](Tiny(Path(folder)))


if __name__ == "__main__":
    main()
