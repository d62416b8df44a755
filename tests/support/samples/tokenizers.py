"""Awkward text, and small tokenizers of each kind that are trained on it."""

import json
import random

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
O200K_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CASED_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

FRAGMENTS = [
    *["the", "The", " quick", " brown fox", "tokenization", "CamelCase", "snake_case", "a", "I"],
    *["'s", "'LL", "'ſ", "don't", "’re", ".", "...", "?!", "--", '"', "(", ")", "\\", "/", "_"],
    *[" ", " ", "  ", "   ", " " * 17, " " * 70, "\n", "\n\n", "\r\n", "\t", " \n ", "\v\f"],
    *["\x85", "\xa0", "\u180e", "\u2003", "\u2028", "\u3000", "\u200b", "\ufeff", "\x1c"],
    *["0", "7", "42", "2024", "1234567", "3.14", "٣٤", "½", "²", "Ⅷ", "\0", "\x01", "\x7f", "\xad"],
    *["é", "e\u0301", "a\u0323\u0307", "a\u0307\u0323", "\u0301", "Å", "\u212b", "ß", "İ", "ﬁ"],
    *["한국어", "\u1112\u1161\u11ab", "가\u11a7", "\u0958", "\u0344", "\u0f73", "\uf900"],
    *["你好", "日本語です", "Привет", "مرحبا", "नमस्ते", "สวัสดี", "😀", "👩‍👩‍👧", "🇫🇷", "𝔘", "\ufffd"],
    *["▁", "▁▁", "Ġ", "<0x41>", "def f(x):\n    return x**2\n", "if (a != b) {", "http://a.b/c"],
]
SPECIALS = ["<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s", "<|im_"]
ADDED = ["<l>", "<r>", "word", "<tool>", "<tool>x", "<think>", "né"]
# Characters of Unicode 9, which every library here knows.
RANGES = [(0, 0x250), (0x300, 0x378), (0x400, 0x530), (0x1E00, 0x1F16), (0x1F600, 0x1F650)]


def corpus(count, extras=(*SPECIALS, *ADDED)):
    rng = random.Random(1)
    pool = [*FRAGMENTS, *extras]

    def fragment():
        return rng.choice(pool) if rng.random() < 0.9 else chr(rng.randrange(*rng.choice(RANGES)))

    mixed = ["".join(fragment() for _ in range(rng.randint(2, 24))) for _ in range(count)]
    return ["", *pool, *mixed]


def split_then_bytes(pattern, **split):
    split = pre.Split(Regex(pattern), **{"behavior": "isolated", **split})
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def train(model, normalizer, pre_tokenizer, decoder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    byte_level = isinstance(decoder, decoders.ByteLevel)
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=SPECIALS[:5],
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        limit_alphabet=256 if byte_level else 120,
        show_progress=False,
    )
    tokenizer.train_from_iterator(
        (text.replace("\0", "") for text in corpus(150, extras=())), trainer
    )
    tokenizer.decoder = decoder
    file = json.loads(tokenizer.to_str())
    file["model"].update(model)
    vocab = file["model"]["vocab"]
    if model.get("byte_fallback"):
        for byte in range(256):
            vocab.setdefault(f"<0x{byte:02X}>", len(vocab))
    if model.get("ignore_merges"):  # so that some tokens can be reached in no other way
        del file["model"]["merges"][-150:]
    return Tokenizer.from_str(json.dumps(file))


BYTES = decoders.ByteLevel()
MARKS = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)
FALLBACK = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
PIPELINES = {
    "llama3": ({"ignore_merges": True}, None, split_then_bytes(LLAMA3_PATTERN), BYTES),
    "qwen": ({}, norm.NFC(), split_then_bytes(QWEN_PATTERN), BYTES),
    "gpt-oss": ({"ignore_merges": True}, None, split_then_bytes(O200K_PATTERN), BYTES),
    "cased": ({}, None, split_then_bytes(CASED_PATTERN), BYTES),
    "inverted": (
        {},
        None,
        split_then_bytes(r" ?\p{L}+|\d", behavior="removed", invert=True),
        BYTES,
    ),
    "removed": ({}, None, split_then_bytes(r"\s", behavior="removed"), BYTES),
    "gpt2": ({}, None, pre.ByteLevel(add_prefix_space=True), BYTES),
    "digits": (
        {},
        None,
        pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=False)]),
        BYTES,
    ),
    "llama2": (FALLBACK, norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), None, MARKS),
    "mistral": (FALLBACK, None, pre.Metaspace(prepend_scheme="first", split=False), MARKS),
    "gemma": (
        FALLBACK,
        norm.Replace(" ", "▁"),
        pre.Split(" ", "merged_with_previous"),
        decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]),
    ),
    "unknown": ({"unk_token": "<unk>"}, None, pre.Metaspace(), decoders.Metaspace()),
    "fused": ({"unk_token": "<unk>", "fuse_unk": True}, None, pre.Metaspace(), MARKS),
    "vanishing": ({}, None, pre.Metaspace(prepend_scheme="never"), MARKS),
}


def saved(folder, pipeline):
    tokenizer = train(*PIPELINES[pipeline])
    tokenizer.add_tokens(
        [
            AddedToken("<l>", lstrip=True, normalized=False),
            AddedToken("<r>", rstrip=True, normalized=False),
            AddedToken("word", single_word=True, normalized=False),
            *[AddedToken(content, normalized=True) for content in ["<tool>", "<tool>x", "né"]],
        ]
    )
    template = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def train_sentencepiece(folder, vocab_size=800, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus(150, extras=())),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=0.98,
        minloglevel=2,
        num_threads=1,
        **{"model_type": "bpe", "normalization_rule_name": "identity", **options},
    )
