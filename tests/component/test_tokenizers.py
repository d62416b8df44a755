"""Tokenizers give the ids and text of the tokenizers library, sentencepiece and transformers."""

import json
import random
import shutil

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from tests.support.programs import processor_seconds
from tests.support.samples.tokenizers import (
    PIPELINES,
    SPECIALS,
    corpus,
    saved,
    train,
    train_sentencepiece,
)
from tests.support.text_driver import Refused, real_path, text_driver


@pytest.fixture
def lorad():
    with text_driver() as driver:
        yield driver


def assert_matches(lorad, folder, reference):
    reference.no_truncation()
    assert lorad("load_tokenizer", folder=folder)["count"] == reference.get_vocab_size()
    for number, text in enumerate(corpus(500)):
        special, skip = bool(number & 1), bool(number & 2)
        ids = reference.encode(text, add_special_tokens=special).ids
        assert lorad("encode", text=text, special=special) == ids, ascii(text)
        expected = reference.decode(ids, skip_special_tokens=skip)
        assert lorad("decode", ids=ids, skip_special=skip) == expected, ascii(text)


def edit(folder, change):
    file = json.loads((folder / "tokenizer.json").read_text())
    change(file)
    (folder / "tokenizer.json").write_text(json.dumps(file))


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_trained_tokenizer_matches_the_library(lorad, tmp_path, pipeline):
    assert_matches(lorad, tmp_path, saved(tmp_path, pipeline))


@pytest.fixture(scope="module")
def every_character():
    """A tokenizer whose ids show any change to a text, and most cuts, since it merges any pair."""
    alphabet = pre.ByteLevel.alphabet()
    merges = sorted((a, b) for a in alphabet for b in alphabet)
    random.Random(3).shuffle(merges)
    del merges[20000:]
    spellings = [*sorted(alphabet), *(a + b for a, b in merges)]
    return Tokenizer(models.BPE({text: n for n, text in enumerate(spellings)}, merges))


BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
FIRST = pre.Metaspace(prepend_scheme="first")
COMPONENTS = [
    *[norm.NFD(), norm.NFKC(), norm.NFKD(), norm.Lowercase(), norm.Nmt(), norm.ByteLevel()],
    *[norm.Strip(), norm.Strip(left=False), norm.Strip(right=False), norm.StripAccents()],
    *[norm.BertNormalizer(), norm.BertNormalizer(False, False, True, False)],
    *[norm.Replace(Regex(r" {2,}"), " "), norm.Replace(Regex(r"(?<=.)\d*"), "#")],
    *[(norm.Strip(), FIRST), (norm.Replace("he", ""), FIRST), (norm.Replace("th", "x"), FIRST)],
    *[pre.BertPreTokenizer(), pre.Whitespace(), pre.WhitespaceSplit(), pre.UnicodeScripts()],
    *[pre.CharDelimiterSplit("."), pre.FixedLength(3), pre.Metaspace("^")],
    *[pre.Punctuation(behavior) for behavior in BEHAVIORS],
    *[pre.Split(" ", behavior, invert) for behavior in BEHAVIORS for invert in (False, True)],
    *[
        pre.Split(Regex(pattern), "isolated")
        for pattern in [
            r"(?=(\d{3})+(?!\d))",
            r"e*|\s+",
            r" ?[^(\s|[.,!?…。，])]+",
            r"[\p{Han}]+|[\p{L}\p{M}&&[^\p{Han}\p{Lu}]]+|\p{Hiragana}",
            r"\w+|[^\S\n]\h|[\u4e00-\u9fa5\W]{2}|[[:digit:]]",
        ]
    ],
]


def assert_encodes_alike(lorad, folder, tokenizer, *components):
    last = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.normalizer = norm.Sequence([c for c in components if isinstance(c, norm.Normalizer)])
    tokenizer.pre_tokenizer = pre.Sequence(
        [*(c for c in components if isinstance(c, pre.PreTokenizer)), last]
    )
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    lorad("load_tokenizer", folder=folder)
    for text in corpus(150, extras=["。", "コーヒー", "ΟΔΟΣ", "ﷺ", "Ⓐ"]):
        assert lorad("encode", text=text) == tokenizer.encode(text).ids, (components, ascii(text))


def test_each_normalizer_and_pre_tokenizer_matches_the_library(lorad, tmp_path, every_character):
    for entry in COMPONENTS:
        components = entry if isinstance(entry, tuple) else (entry,)
        assert_encodes_alike(lorad, tmp_path, every_character, *components)


def test_a_precompiled_normalizer_matches_the_library(lorad, tmp_path, every_character):
    train_sentencepiece(tmp_path, normalization_rule_name="nmt_nfkc")
    model = (tmp_path / "tokenizer.model").read_bytes()
    # The map is the field after the rule's name: a tag, and a length of three groups of 7 bits.
    at = model.rindex(b"nmt_nfkc\x12") + len("nmt_nfkc") + 1
    length = sum((byte & 0x7F) << 7 * n for n, byte in enumerate(model[at : at + 3]))
    normalizer = norm.Precompiled(model[at + 3 :][:length])
    assert normalizer.normalize_str("ﬁ") == "fi"
    assert_encodes_alike(lorad, tmp_path, every_character, normalizer)


def then(*members):
    return decoders.Sequence(list(members))


SUFFIX, PREFIX = {"end_of_word_suffix": "</w>"}, {"continuing_subword_prefix": "##"}
MARK = decoders.Replace("▁", " ")
DECODERS = {
    "word-ends": (SUFFIX, pre.Whitespace(), decoders.BPEDecoder()),
    "word-pieces": (PREFIX, pre.BertPreTokenizer(), decoders.WordPiece()),
    "none": ({}, pre.WhitespaceSplit(), None),
    "other-mark": ({}, pre.Metaspace("^"), decoders.Metaspace("^")),
    "regex": ({}, pre.Metaspace(), then(decoders.Replace(Regex("▁+|e"), "_"), decoders.Fuse())),
    "each-token": ({}, pre.Metaspace(), then(MARK, decoders.Strip(" ", 2, 0))),
    "after-fusing": ({}, pre.Metaspace(), then(decoders.Fuse(), decoders.Replace("e", "EE"))),
    "last-space": ({}, pre.Metaspace(), then(MARK, decoders.Fuse(), decoders.Strip(" ", 0, 1))),
}


@pytest.mark.parametrize("name", DECODERS)
def test_each_decoder_matches_the_library(lorad, tmp_path, name):
    affixes, pre_tokenizer, decoder = DECODERS[name]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", **affixes))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=SPECIALS[:3], show_progress=False, **affixes
    )
    tokenizer.train_from_iterator((text.replace("\0", "") for text in corpus(150, ())), trainer)
    kind = processors.BertProcessing if affixes == PREFIX else processors.RobertaProcessing
    tokenizer.post_processor = kind(("</s>", 1), ("<s>", 0))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lorad("load_tokenizer", folder=tmp_path)
    for text in corpus(150):
        ids = tokenizer.encode(text).ids
        assert lorad("encode", text=text, special=True) == ids, ascii(text)
        expected = tokenizer.decode(ids, skip_special_tokens=False)
        assert lorad("decode", ids=ids) == expected, ascii(text)


def test_metaspace_keeps_the_spaces_of_an_added_token_that_starts_a_text(lorad, tmp_path):
    tokenizer = Tokenizer(models.BPE({"▁": 0, "a": 1}, []))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_tokens(["<tool call>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    lorad("load_tokenizer", folder=tmp_path)
    for ids in [2, 0, 1], [0, 1, 2]:
        assert lorad("decode", ids=ids) == tokenizer.decode(ids)


def entry(content, **flags):
    plain = dict.fromkeys(["special", "normalized", "lstrip", "rstrip", "single_word"], False)
    return {"content": content, **plain, **flags}


CONFIGURED = {
    "lacking": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "1000": entry("<|endoftext|>", special=True),
                "900": entry("<think>", lstrip=True),
                "5": entry("the"),
            }
        }
    },
    "other-flags": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "0": entry("<s>", rstrip=True),
                "700": entry("<l>", special=True),
                "701": entry("<r>"),
                "702": entry("<tool>"),
            },
            "eos_token": "<r>",
        }
    },
    "named": {
        "tokenizer_config.json": {
            "pad_token": "<think>",
            "eos_token": "<|endoftext|>",
            "unk_token": "<r>",
            "image_token": "<|im_",
            "additional_special_tokens": ["<s", "a", "<l>"],
        }
    },
    "split": {"tokenizer_config.json": {"split_special_tokens": True}},
    "stale-map": {
        "tokenizer_config.json": {"added_tokens_decoder": {"900": entry("<think>")}},
        "special_tokens_map.json": {"pad_token": "<|im_", "additional_special_tokens": ["<s"]},
    },
    "older-files": {
        "added_tokens.json": {"<think>": 801, "<|endoftext|>": 800, "<l>": 700},
        "special_tokens_map.json": {"eos_token": "<think>", "pad_token": {"content": "<s"}},
    },
}


@pytest.mark.parametrize("name", CONFIGURED)
def test_tokens_named_beside_tokenizer_json_are_added_as_in_transformers(lorad, tmp_path, name):
    from transformers import PreTrainedTokenizerFast

    saved(tmp_path, "qwen")
    before = lorad("load_tokenizer", folder=tmp_path)
    for file, content in CONFIGURED[name].items():
        (tmp_path / file).write_text(json.dumps(content))
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path).backend_tokenizer
    assert_matches(lorad, tmp_path, reference)
    after = lorad("load_tokenizer", folder=tmp_path)
    assert before["digest"] != after["digest"]
    named_by = after if "added_tokens.json" in CONFIGURED[name] else before
    assert after["identity"] == named_by["digest"]


@pytest.mark.plain_build
@pytest.mark.parametrize("name", ["llama2", "mistral", "smollm2"])
def test_real_tokenizer_matches_the_library(lorad, name):
    folder = real_path(f"tokenizers/{name}")
    assert_matches(lorad, folder, Tokenizer.from_file(str(folder / "tokenizer.json")))


def test_real_vocab_and_merges_match_transformers_and_its_own_save(lorad, tmp_path):
    from transformers import AutoTokenizer

    folder = real_path("tokenizers/qwen2.5")
    reference = AutoTokenizer.from_pretrained(folder)
    assert_matches(lorad, folder, reference.backend_tokenizer)
    digest = lorad("load_tokenizer", folder=folder)["digest"]
    reference.save_pretrained(tmp_path)
    assert lorad("load_tokenizer", folder=tmp_path)["digest"] == digest


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_trained_vocab_and_merges_match_transformers(lorad, tmp_path, kind):
    from transformers import AutoTokenizer

    trained = train(*PIPELINES["qwen"])
    trained.model.save(str(tmp_path))
    names = {"eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    config = {"tokenizer_class": kind, "add_bos_token": True, **names}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<tool>": trained.get_vocab_size()}))
    reference = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n"))
    assert_matches(lorad, tmp_path, reference)


def assert_matches_sentencepiece(lorad, folder):
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert lorad("load_tokenizer", folder=folder)["count"] == reference.vocab_size()
    for text in corpus(500):
        text = text.replace("▁", "")  # sentencepiece cannot tell it from a space
        ids = reference.encode(text, add_bos=True)
        assert lorad("encode", text=text, special=True) == ids, ascii(text)
        if reference.unk_id() not in ids:
            assert lorad("decode", ids=ids, skip_special=True) == reference.decode(ids), ascii(text)


@pytest.mark.parametrize("name", ["llama2", "mistral"])
def test_real_sentencepiece_model_matches(lorad, tmp_path, name):
    shutil.copy(real_path(f"tokenizers/{name}/tokenizer.model"), tmp_path)
    assert_matches_sentencepiece(lorad, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True, "user_defined_symbols": ["<tool>", "word"]},
        {"byte_fallback": True, "add_dummy_prefix": False, "remove_extra_whitespaces": False},
    ],
)
def test_trained_sentencepiece_model_matches(lorad, tmp_path, options):
    train_sentencepiece(tmp_path, **options)
    assert_matches_sentencepiece(lorad, tmp_path)


@pytest.mark.parametrize(("name", "legacy"), [("llama2", True), ("mistral", False)])
def test_sentencepiece_model_takes_special_tokens_from_its_config(lorad, tmp_path, name, legacy):
    """The reference is the model's tokenizer.json, which was converted in that mode."""
    folder = real_path(f"tokenizers/{name}")
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.add_special_tokens(["<|im_end|>"])
    shutil.copy(folder / "tokenizer.model", tmp_path)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"]["32000"] = {"content": "<|im_end|>", "special": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({**config, "legacy": legacy}))
    lorad("load_tokenizer", folder=tmp_path)
    text = "Hi there</s><s>[INST] Again<|im_end|>\nmore"
    assert lorad("encode", text=text, special=True) == reference.encode(text).ids


def test_any_ids_decode_as_in_the_library(lorad, tmp_path):
    reference = saved(tmp_path, "qwen")
    count = lorad("load_tokenizer", folder=tmp_path)["count"]
    rng = random.Random(2)
    for _ in range(500):
        ids = rng.choices(range(count + 20), k=rng.randint(1, 12))
        assert lorad("decode", ids=ids) == reference.decode(ids, skip_special_tokens=False)


def test_a_reply_joins_its_prompt_and_a_cut_character_is_replaced(lorad, tmp_path):
    reference = saved(tmp_path, "llama2")
    lorad("load_tokenizer", folder=tmp_path)
    prompt, reply = (
        reference.encode(text, add_special_tokens=False).ids for text in ["the", "a 🦜"]
    )
    for ids in [reply, reply[:-1]]:
        joined = lorad("decode", ids=prompt) + lorad("decode", ids=ids, continues=True)
        assert joined == reference.decode(prompt + ids)


def test_tokens_are_found_by_spelling(lorad, tmp_path):
    reference = saved(tmp_path, "llama2")
    lorad("load_tokenizer", folder=tmp_path)
    for spelling, text, special in [
        ("▁", " ", False),
        ("<0x0A>", "\n", False),
        ("<s>", "<s>", True),
    ]:
        expected = {"id": reference.token_to_id(spelling), "text": text, "special": special}
        assert lorad("describe", spelling=spelling) == {"spelling": spelling, **expected}
    assert lorad("describe", spelling="no such token") is None


RUNS = [" ", "the", "7", "\u0307\u0323"]


@pytest.mark.plain_build
@pytest.mark.parametrize(
    ("pipeline", "units"),
    [("qwen", RUNS), ("llama2", RUNS), ("cased", ["A", "!"])],
)
def test_a_megabyte_without_a_break_is_encoded_in_linear_time(lorad, tmp_path, pipeline, units):
    """Against 1/256 of it. Were the time quadratic, each byte would cost 256 times as much."""

    def encode(unit, size_bytes):
        text = unit * (size_bytes // len(unit.encode()))
        before = processor_seconds(lorad.process.pid)
        ids = lorad("encode", text=text)
        return text, ids, (processor_seconds(lorad.process.pid) - before) / size_bytes

    saved(tmp_path, pipeline)
    lorad("load_tokenizer", folder=tmp_path)
    for unit in units:
        *_, short_cost = encode(unit, 2**12)
        text, ids, cost = encode(unit, 2**20)
        assert cost < 16 * short_cost, ascii(unit)
        expected = norm.NFC().normalize_str(text) if pipeline == "qwen" else text
        same = lorad("decode", ids=ids) == expected
        assert same, ascii(unit)


def test_digest_ignores_how_a_file_is_saved_and_nothing_else(lorad, tmp_path):
    saved(tmp_path, "llama3")

    def digest_after(change):
        edit(tmp_path, change)
        return lorad("load_tokenizer", folder=tmp_path)["digest"]

    def resave(file):
        model = file["model"]
        model["merges"] = [" ".join(pair) for pair in model["merges"]]
        model["vocab"] = dict(sorted(model["vocab"].items()))
        file["truncation"] = {"max_length": 8}
        file["post_processor"] = file["post_processor"]["processors"][1]

    digests = [digest_after(lambda file: None)]
    assert digest_after(resave) == digests[0]
    for change in [
        lambda file: file["model"]["merges"].reverse(),
        lambda file: file["model"].update(ignore_merges=False),
        lambda file: file["added_tokens"].append({"content": "<new>"}),
        lambda file: file["added_tokens"][0].update(special=False),
        lambda file: file["added_tokens"][0].update(lstrip=True),
        lambda file: file.update(normalizer={"type": "NFC"}),
        lambda file: file["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": "a"}),
        lambda file: file.update(post_processor=None),
        lambda file: file.update(decoder={"type": "ByteFallback"}),
    ]:
        digests.append(digest_after(change))
    assert len(set(digests)) == len(digests)


SPLIT = {"type": "Split", "pattern": {"Regex": "a"}, "behavior": "Isolated"}
REPLACE = {"type": "Replace", "pattern": {"String": "ab"}, "content": "c"}
SMALL = {
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
    "decoder": {"type": "ByteLevel"},
}


@pytest.mark.parametrize(
    ("key", "settings", "reason"),
    [
        ("model", {"type": "Unigram"}, "Unigram"),
        ("model", {"type": "WordPiece"}, "WordPiece"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"end_of_word_suffix": "</w>", "byte_fallback": True}, "end_of_word_suffix"),
        ("model", {"merges": ["b a"]}, "merge of 'b' and 'a'"),
        ("model", {"vocab": {"a": 0, "b": 0}}, "both 'a' and 'b'"),
        ("model", {"vocab": {"a": 2**40}}, "needs an id from 0"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "Novel"}]}, "Novel"),
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "/////w=="}, "damaged"),
        ("pre_tokenizer", {"type": "Novel"}, "Novel"),
        ("pre_tokenizer", {**SPLIT, "behavior": "Novel"}, "Novel"),
        ("pre_tokenizer", {**SPLIT, "pattern": {"Regex": "[a[b]"}}, "does not compile"),
        ("pre_tokenizer", {**SPLIT, "pattern": {"Regex": "[" * 65536}}, "does not compile"),
        ("pre_tokenizer", {**SPLIT, "pattern": {"Regex": "a" * 65537}}, "longer than 65536"),
        ("pre_tokenizer", {**SPLIT, "pattern": {"Regex": "("}}, "does not compile"),
        ("post_processor", {"type": "Novel"}, "Novel"),
        ("decoder", {"type": "Sequence", "decoders": [{"type": "Fuse"}, REPLACE]}, "span tokens"),
        ("decoder", {"type": "CTC"}, "CTC"),
    ],
)
def test_what_is_unsupported_or_broken_is_refused_by_name(lorad, tmp_path, key, settings, reason):
    file = {**SMALL, key: {**SMALL.get(key, {}), **settings}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    with pytest.raises(Refused, match=f"tokenizer.json: .*{reason}"):
        lorad("load_tokenizer", folder=tmp_path)


def with_normalizers(count):
    return {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}] * count}}


def with_pre_tokenizers(count):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [SPLIT] * count}}


def with_token(spelling, number):
    return {"model": {"type": "BPE", "vocab": {"a": 0, spelling: number}, "merges": []}}


# What a file of a size holds, the largest size, and how the refusal says that.
LIMITS = {
    "normalizers": (with_normalizers, 16, "more than 16 steps"),
    "pre-tokenizers": (with_pre_tokenizers, 16, "more than 16 steps"),
    "ids": (lambda size: with_token("b", size - 1), 4_194_304, "from 0 to 4194303"),
    "token": (lambda size: with_token("b" * size, 1), 4096, "4096 bytes"),
    "added-token": (lambda size: {"added_tokens": [{"content": "c" * size}]}, 4096, "4096 bytes"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_file_is_loaded_at_a_limit_and_refused_past_it(lorad, tmp_path, name):
    settings, limit, words = LIMITS[name]
    (tmp_path / "tokenizer.json").write_text(json.dumps(SMALL | settings(limit)))
    lorad("load_tokenizer", folder=tmp_path)
    assert lorad("encode", text="a") == [0]
    (tmp_path / "tokenizer.json").write_text(json.dumps(SMALL | settings(limit + 1)))
    with pytest.raises(Refused, match=words):
        lorad("load_tokenizer", folder=tmp_path)


def test_a_normalizer_cannot_blow_a_text_up(lorad, tmp_path):
    grow = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 8}
    file = {**SMALL, "normalizer": {"type": "Sequence", "normalizers": [grow] * 16}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    lorad("load_tokenizer", folder=tmp_path)
    with pytest.raises(Refused, match="too long"):
        lorad("encode", text="a")


def test_a_decoder_cannot_blow_a_token_up(lorad, tmp_path):
    grow = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 8}
    file = {**SMALL, "decoder": {"type": "Sequence", "decoders": [grow] * 3}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    with pytest.raises(Refused, match="too long"):
        lorad("load_tokenizer", folder=tmp_path)


def test_other_sentencepiece_files_are_refused_by_name(lorad, tmp_path):
    def assert_refused(reason):
        with pytest.raises(Refused, match=reason):
            lorad("load_tokenizer", folder=tmp_path)

    assert_refused("has no tokenizer")
    train_sentencepiece(tmp_path, model_type="unigram")
    assert_refused("Unigram")
    train_sentencepiece(tmp_path, normalization_rule_name="nmt_nfkc")
    assert_refused("character map")
    model = tmp_path / "tokenizer.model"
    model.write_bytes(model.read_bytes()[:1000])
    assert_refused("cut off")
