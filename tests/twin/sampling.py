"""Inputs for the sampler, and its definition (kernels/step.h) written out with plain sorts."""

import itertools
from functools import reduce

import numpy as np

NO_TOKEN = NO_MASK = 2**32 - 1
MAX_TOP_LOGPROBS = 20

RAW_LOGPROBS, PROCESSED_LOGPROBS, RAW_LOGITS, PROCESSED_LOGITS = range(4)
OUTPUT = np.dtype(
    [(name, "u4") for name in ("row", "vocab", "target", "top_logprobs")]
    + [("seed", "u8"), ("position", "u4"), ("temperature", "f4"), ("min_p", "f4"), ("top_k", "u4")]
    + [("top_p", "f4"), ("typical_p", "f4")]
    + [(name, "u4") for name in ("first_adjustment", "adjustments", "mask", "logprobs_mode")],
    align=True,
)
ADJUSTMENT = np.dtype([("token", "u4"), ("bias", "f4"), ("repetition", "f4"), ("penalty", "f4")])
LOGPROB = np.dtype([("token", "u4"), ("logprob", "f4")])
RESULT = np.dtype([("chosen", LOGPROB), ("top", LOGPROB, MAX_TOP_LOGPROBS)])

# Scores reach about 30, where an f32 is exact to 2e-6, and a few operations stand behind each.
NEAR = 2e-5

# Each nudge moves one threshold. The first set moves none, and so gives the definition.
NUDGES = [(0.0,) * 4, *itertools.product([-NEAR, NEAR], repeat=4)]

# Their number is prime, so that each meets every other variation in make_arrays.
SETTINGS: list[dict[str, float]] = [
    {},
    {"temperature": 1},
    {"temperature": 1e-30},
    {"temperature": 2, "top_k": 1},
    {"temperature": 5, "top_k": 3},
    {"temperature": 0.7, "top_k": 50},
    {"temperature": 1, "top_k": 10**6},
    {"temperature": 1, "top_p": 1e-6},
    {"temperature": 1, "top_p": 0.3},
    {"temperature": 1.5, "top_p": 0.9},
    {"temperature": 1, "min_p": 1},
    {"temperature": 3, "min_p": 0.4},
    {"temperature": 1, "typical_p": 0.2},
    {"temperature": 0.8, "typical_p": 0.9},
    {"temperature": 2, "top_k": 8, "top_p": 0.6},
    {"temperature": 1.3, "min_p": 0.02, "top_k": 40, "top_p": 0.8, "typical_p": 0.7},
    {"target": 5},
    {"temperature": 0.03, "top_k": 12},
    {"top_k": 2, "min_p": 0.5},
    {"temperature": 0.05},
    {"temperature": 0.02, "min_p": 1e-30},
    {"temperature": 0.05, "top_p": 0.9},
    {},
]


def greedy_outputs(rows: list[int], vocabs: np.ndarray) -> np.ndarray:
    outputs = np.zeros(len(rows), OUTPUT)
    outputs["row"], outputs["vocab"] = rows, vocabs
    outputs["target"], outputs["mask"] = NO_TOKEN, NO_MASK
    outputs["top_p"] = outputs["typical_p"] = 1
    return outputs


def _make_logits(random: np.random.Generator, vocab: int) -> np.ndarray:
    logits = random.normal(random.choice([-20, 0, 5]), random.choice([1, 3]), vocab)
    kind = random.integers(8)
    if kind < 2:  # ties everywhere, the top included
        logits = np.round(logits).clip(max=np.round(np.sort(logits)[-3]))
    elif kind < 5:  # a few likely tokens, as a model gives
        logits[random.choice(vocab, 6)] = logits.max() + random.uniform(4, 8, 6)
    elif kind == 5 and random.random() < 0.3:
        logits[:] = 0
    return logits


def _make_adjustments(random: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    likeliest = np.argpartition(logits, -4)[-4:]
    tokens = np.union1d(likeliest, random.choice(len(logits), min(len(logits) // 3, 1500)))
    changes = np.zeros(len(tokens), ADJUSTMENT)
    changes["token"] = random.permutation(tokens)
    changes["bias"] = random.choice([0, 0, 2.5, -3, -np.inf], len(tokens))
    changes["repetition"] = random.choice([1, 1.3, 0.8], len(tokens))
    changes["penalty"] = random.choice([0, 0.75, -0.5], len(tokens))
    return changes


def make_arrays(
    random: np.random.Generator,
    outputs: np.ndarray,
    vocab_limit: int,
    filtered_logprobs: bool,
    first_variation: int,
) -> dict[str, np.ndarray]:
    """Gives the outputs their settings, and returns the logits, adjustments and masks."""
    logits = np.empty((len(outputs), vocab_limit), np.float32)
    adjustments = [np.zeros(0, ADJUSTMENT)]
    masks: list[np.ndarray] = []
    outputs["logprobs_mode"] = PROCESSED_LOGPROBS if filtered_logprobs else RAW_LOGPROBS
    for i, (output, row) in enumerate(zip(outputs, logits, strict=True), first_variation):
        for name, value in SETTINGS[i % len(SETTINGS)].items():
            output[name] = value
        # Over a tiny temperature, logits grow too large for an absolute tolerance.
        if i % 5 == 0 and not 0 < output["temperature"] < 0.5:
            output["logprobs_mode"] = PROCESSED_LOGITS if filtered_logprobs else RAW_LOGITS
        output["vocab"] -= random.choice([0, 0, 3]).astype(np.uint32)
        output["seed"] = random.integers(2**64, dtype=np.uint64)
        output["position"] = random.integers(100_000)
        output["top_logprobs"] = random.choice([0, 1, 5, MAX_TOP_LOGPROBS])
        vocab = int(output["vocab"])
        row[:vocab] = _make_logits(random, vocab)
        row[vocab:] = random.choice([np.nan, 1000])  # tokens that don't exist
        if i % 3 == 1:
            output["first_adjustment"] = sum(map(len, adjustments))
            adjustments.append(_make_adjustments(random, row[:vocab]))
            output["adjustments"] = len(adjustments[-1])
        if i % 4 == 2:
            output["mask"] = len(masks)
            share = [0.5, 0.9, 3 / vocab, 0.5, 0][i // 4 % 5]
            masks.append(np.packbits(random.random(vocab_limit) < share, bitorder="little"))
        if i % 19 == 18:
            row[random.choice([0, vocab // 2, vocab - 1])] = [np.nan, np.inf, -np.inf][i % 3]
    return {"logits": logits, "adjustments": np.concatenate(adjustments), "masks": np.array(masks)}


def random_bits(seed: np.ndarray | int, counters: np.ndarray | int) -> np.ndarray:
    """SplitMix64, as in kernels/random.h."""
    u = np.uint64
    z = np.array(seed, u, ndmin=1) + (np.array(counters, u, ndmin=1) + u(1)) * u(0x9E3779B97F4A7C15)
    z = (z ^ z >> u(30)) * u(0xBF58476D1CE4E5B9)
    z = (z ^ z >> u(27)) * u(0x94D049BB133111EB)
    return z ^ z >> u(31)


def random_signed(seed: int, counters: np.ndarray) -> np.ndarray:
    return ((random_bits(seed, counters) >> np.uint64(41)) + 0.5) * 2.0**-22 - 1


def gumbel(seed: np.ndarray | int, position: int, tokens: np.ndarray) -> np.ndarray:
    """The noise that is added to these tokens' scores, of which the largest is then chosen."""
    bits = random_bits(random_bits(random_bits(seed, 0), position), tokens)
    distance = np.minimum((bits | np.uint64(1)).astype(np.float32) * 2.0**-64, 1 - 2.0**-24)
    return -np.log(-np.log1p(-distance.astype(np.float64)))


def _adjusted(arrays: dict[str, np.ndarray], index: int) -> np.ndarray:
    output = arrays["outputs"][index]
    scores = arrays["logits"][index, : output["vocab"]].copy()
    changes = arrays["adjustments"][output["first_adjustment"] :][: output["adjustments"]]
    z = scores[changes["token"]] + changes["bias"]
    z = np.where(z > 0, z / changes["repetition"], z * changes["repetition"])
    scores[changes["token"]] = z - changes["penalty"]
    if output["mask"] != NO_MASK:
        allowed = np.unpackbits(arrays["masks"][output["mask"]], bitorder="little")
        scores[allowed[: len(scores)] == 0] = -np.inf
    return scores.astype(np.float64)


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


def _holding(keys: np.ndarray, scores: np.ndarray, share: float) -> np.ndarray:
    """Marks the fewest largest keys that hold a share of the probability, and their ties."""
    order = np.argsort(-keys)
    last = np.searchsorted(np.cumsum(_softmax(scores)[order]), share)
    return keys >= keys[order[min(int(last), len(order) - 1)]]


def _tempered(output: np.void, scores: np.ndarray) -> np.ndarray:
    return (scores - scores.max()) / (float(output["temperature"]) or 1)


def _candidates(output: np.void, scores: np.ndarray, nudges: tuple[float, ...]) -> np.ndarray:
    tokens = np.flatnonzero(scores > -np.inf)
    if output["temperature"] == 0:
        return tokens
    if output["min_p"] > 0:
        tokens = tokens[scores[tokens] >= min(np.log(float(output["min_p"])) + nudges[0], 0)]
    if 0 < output["top_k"] < len(tokens):
        tokens = tokens[scores[tokens] >= np.sort(scores[tokens])[-int(output["top_k"])]]
    if output["top_p"] < 1:
        left = scores[tokens]
        tokens = tokens[_holding(left, left, float(output["top_p"]) + nudges[1])]
    if output["typical_p"] < 1:
        left = scores[tokens]
        surprise = np.log(np.exp(left).sum()) - left
        entropy = _softmax(left) @ surprise + nudges[2]
        share = float(output["typical_p"]) + nudges[3]
        tokens = tokens[_holding(-abs(surprise - entropy), left, share)]
    return tokens


def _winners(output: np.void, scores: np.ndarray, nudges: tuple[float, ...]) -> set[int]:
    tokens = _candidates(output, scores, nudges)
    values = scores[tokens] + gumbel(output["seed"], output["position"], tokens)
    return set(tokens[values >= values.max() - NEAR].tolist())


def _may_choose(arrays: dict[str, np.ndarray], index: int, token: int) -> bool:
    output = arrays["outputs"][index]
    if output["target"] != NO_TOKEN:
        return token == output["target"]
    scores = _adjusted(arrays, index)
    if scores.max() == -np.inf:
        return token == NO_TOKEN
    if output["temperature"] == 0:
        return token == scores.argmax()
    return any(token in _winners(output, _tempered(output, scores), nudge) for nudge in NUDGES)


def _filtered_fault(
    output: np.void, adjusted: np.ndarray, result: np.void, nudges: list[tuple[float, ...]]
) -> str:
    """Any candidates will do that lie between the fewest and the most that the nudges leave."""
    scores = _tempered(output, adjusted)
    sets = [_candidates(output, scores, nudge) for nudge in nudges]
    sure, possible = reduce(np.intersect1d, sets), reduce(np.union1d, sets)
    least, most = (np.logaddexp.reduce(scores[tokens]) for tokens in (sure, possible))
    if output["logprobs_mode"] == PROCESSED_LOGITS:
        least = most = -adjusted.max() / (float(output["temperature"]) or 1)
    blur = NEAR / min(float(output["temperature"]) or 1, 1)

    entries = result["top"][: min(int(output["top_logprobs"]), len(scores))].tolist()
    reported = list(itertools.takewhile(lambda entry: entry[0] != NO_TOKEN, entries))
    listed = [token for token, _ in reported]
    if any(token != NO_TOKEN for token, _ in entries[len(listed) :]):
        return f"reported {entries}, which has a hole"
    for token, logprob in [*reported, result["chosen"].tolist()]:
        if token not in possible:
            return f"reported {token}, which is no candidate"
        slack = blur if scores[token] else NEAR
        if not least - slack <= scores[token] - logprob <= most + slack:
            return f"gave token {token} the log-probability {logprob}, not {scores[token] - most}"
    if len(set(listed)) < len(listed) or (np.diff(scores[listed]) > blur).any():
        return f"reported {reported} out of order"
    floor = scores[listed[-1]] + blur if listed and len(listed) == len(entries) else -np.inf
    missed = np.setdiff1d(sure[scores[sure] > floor], listed)
    return f"left {missed[:5]} out of {reported}" if entries and len(missed) else ""


def _fault(arrays: dict[str, np.ndarray], index: int, result: np.void) -> str:
    output = arrays["outputs"][index]
    logits = arrays["logits"][index, : output["vocab"]].astype(np.float64)
    token = int(result["chosen"]["token"])
    if not np.isfinite(logits).all():
        return "" if token == NO_TOKEN else f"chose {token} from logits that are not finite"
    if not _may_choose(arrays, index, token):
        return f"chose {token}, which neither wins nor nearly ties"
    mode = output["logprobs_mode"]
    if mode in (PROCESSED_LOGPROBS, PROCESSED_LOGITS) and output["target"] == NO_TOKEN:
        if token == NO_TOKEN:
            return ""
        scores = _adjusted(arrays, index)
        fault = _filtered_fault(output, scores, result, NUDGES[:1])
        return fault and _filtered_fault(output, scores, result, NUDGES)

    count = min(int(output["top_logprobs"]), len(logits))
    reported = result["top"][:count].tolist()
    likeliest = np.argsort(-logits, kind="stable")[:count].tolist() if count else []
    if [entry[0] for entry in reported] != likeliest:
        return f"reported {reported}, but the likeliest are {likeliest}"
    logprobs = logits if mode in (RAW_LOGITS, PROCESSED_LOGITS) else np.log(_softmax(logits))
    for each, logprob in reported + [result["chosen"].tolist()] * (token != NO_TOKEN):
        if not abs(logprob - logprobs[each]) <= NEAR:
            return f"gave token {each} the log-probability {logprob}, not {logprobs[each]}"
    return ""


def faults(arrays: dict[str, np.ndarray], results: np.ndarray) -> list[str]:
    """How the results depart from the definition. A token may differ only if it wins once some
    score or threshold moves by no more than f32 can blur it.
    """
    found = []
    for index, (output, result) in enumerate(zip(arrays["outputs"], results, strict=True)):
        if fault := _fault(arrays, index, result):
            settings = {name: output[name].item() for name in OUTPUT.names or ()}
            found.append(f"output {index} {fault}: {settings}")
    return found
