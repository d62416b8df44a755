"""Each target's first inputs, made from what the other tests use. input.h describes their form."""

import json
import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.oracle.families import CHECKPOINTS
from tests.oracle.features import FEATURES, SAVED
from tests.oracle.model_configs import CORNERS
from tests.oracle.quantized import PACKED, SCHEMES, quantized_paths
from tests.oracle.tensors import seeded, write_tensors
from tests.oracle.tiny import base_tensors
from tests.oracle.tokenizer import CHAT_TEMPLATE
from tests.support.samples import templates, tokenizers
from tests.support.samples.schema_edges import EDGES
from tests.support.samples.tool_calls import REPLIES, TEXTS, TOOLS
from tests.support.schemas import PATTERNS, Schemas

# Bytes and text stand for themselves, and anything else for its JSON.
Parts = dict[str, Any]


def encode(parts: Parts) -> bytes:
    def content(value: Any) -> bytes:
        text = value if isinstance(value, str | bytes) else json.dumps(value, ensure_ascii=False)
        return text if isinstance(text, bytes) else text.encode()

    return b"\n".join(f"@@{name}\n".encode() + content(value) for name, value in parts.items())


def _split_safetensors(path: Path) -> tuple[bytes, bytes]:
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    return data[8:end], data[end:]


def safetensors(folder: Path) -> Iterator[Parts]:
    shapes = {"matrix": (3, 7), "vector": (5,), "empty": (0, 4), "cube": (2, 1, 2)}
    for dtype in ("F32", "F16", "BF16"):
        write_tensors(folder / dtype, {n: seeded(n, s, 1) for n, s in shapes.items()}, dtype)
        header, data = _split_safetensors(folder / dtype)
        yield {"file": (folder / dtype).read_bytes()}
        yield {"header": header, "data": data}
    yield {"header": {"i": {"dtype": "I32", "shape": [], "data_offsets": [0, 4]}}, "data": "1234"}


# {"a": Parameter(storage[1:].as_strided((2, 3), (1, 2)))}, in protocols 2 and 4.
_STRIDED = (
    b"\x80\x02ccollections\nOrderedDict\nq\x00)R\x8c\x01a\x94ctorch._utils\n_rebuild_parameter\n"
    b"\x8c\x0ctorch._utils\x8c\x12_rebuild_tensor_v2\x93((\x8c\x07storagectorch\nHalfStorage\n"
    b"\x8c\x010\x8c\x03cpuK\x08tQK\x01K\x02J\x03\x00\x00\x00\x86\x8a\x01\x01M\x02\x00\x86\x89h\x00)R"
    b"tR\x88h\x00)R\x87Rs}b."
)


def pickle(folder: Path) -> Iterator[Parts]:
    strided = {"data.pkl": _STRIDED, "data/0": bytes(range(16)), "byteorder": b"little"}
    yield strided
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(folder / "small.zip", "w") as archive:
            for name, data in strided.items():
                archive.writestr(zipfile.ZipInfo(f"small/{name}"), data, method)
        yield {"file": (folder / "small.zip").read_bytes()}
    for path in sorted(SAVED.glob("*/adapter_model.bin")):
        with zipfile.ZipFile(path) as archive:
            yield {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def _listing(path: Path) -> Parts:
    header = json.loads(_split_safetensors(path)[0])
    header.pop("__metadata__", None)
    return {name: [tensor["dtype"], *tensor["shape"]] for name, tensor in header.items()}


def _base_listing(family: str) -> Parts:
    return {name: ["BF16", *values.shape] for name, values in base_tensors(family).items()}


def _adapter(folder: Path, family: str, needs_base: bool) -> Parts:
    return {
        "adapter_config.json": json.loads((folder / "adapter_config.json").read_text()),
        "adapter_model.safetensors": _listing(folder / "adapter_model.safetensors"),
        "config.json": CHECKPOINTS[family].config,
        "filling": b"\x3c\x3c\x3d",
    } | ({"model.safetensors": _base_listing(family)} if needs_base else {})


def configs(_: Path) -> Iterator[Parts]:
    generation = {"eos_token_id": [1, 2], "temperature": 0.6, "top_k": 20, "top_p": 0.9}
    for config in [*CORNERS.values(), *(family.config for family in CHECKPOINTS.values())]:
        yield {"config.json": config, "generation_config.json": generation}
    yield {"rope_scaling": {"type": "yarn", "factor": 2}, "config.json": CORNERS["linear"]}
    for name, scheme in SCHEMES.items():
        config, plain = CHECKPOINTS[scheme.family].config, _base_listing(scheme.family)
        if not scheme.config:
            yield {"config.json": config, "model.safetensors": plain, "quantize": name}
            continue
        for path in quantized_paths(scheme):
            del plain[f"{path}.weight"]
        packed = _listing(PACKED / f"{name}.safetensors")
        files = {"second.safetensors": packed, "first.safetensors": plain}
        index = {"weight_map": {tensor: file for file in files for tensor in files[file]}}
        config = config | {"quantization_config": scheme.config}
        yield {"config.json": config, **files, "model.safetensors.index.json": index}
    for name, feature in FEATURES.items():
        if not feature.pickled:
            needs_base = bool(re.search("dora|saved|token|bias|embed|head", name))
            yield _adapter(SAVED / name, feature.family, needs_base)
    yield _adapter(SAVED.with_name("mixtral-adapter"), "mixtral", False)


def tokenizer(folder: Path) -> Iterator[Parts]:
    text = "".join(
        [*tokenizers.FRAGMENTS[::3], *tokenizers.SPECIALS[:2], " ".join(tokenizers.ADDED)]
    )
    names = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "unk_token": "<unk>"}
    config = names | {
        "add_bos_token": True,
        "legacy": False,
        "added_tokens_decoder": {"1": {"content": "</s>", "special": True, "lstrip": True}},
        "additional_special_tokens": ["<|im_end|>"],
        "chat_template": [{"name": "default", "template": CHAT_TEMPLATE}],
    }
    for pipeline in tokenizers.PIPELINES:
        tokenizers.saved(folder, pipeline)
        file = json.loads((folder / "tokenizer.json").read_text())
        # A few merges are as good as all, and load many times faster.
        merges = file["model"]["merges"] = file["model"]["merges"][:12]
        kept = {*tokenizers.SPECIALS, *"Ġ▁abehtT", "<0x41>", "<0xC3>", "<0xA9>"}
        kept |= {token for pair in merges for token in (*pair, "".join(pair))}
        vocab = [token for token in file["model"]["vocab"] if token in kept]
        file["model"]["vocab"] = {token: number for number, token in enumerate(vocab)}
        yield {"tokenizer.json": file, "text": text, "tokenizer_config.json": config}
        if pipeline == "qwen":
            for kind in ("GPT2Tokenizer", "Qwen2Tokenizer"):
                yield {
                    "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges),
                    "vocab.json": file["model"]["vocab"],
                    "tokenizer_config.json": config | {"tokenizer_class": kind},
                    "added_tokens.json": {"<tool>": len(vocab)},
                    "text": text,
                }
    for options in ({}, {"byte_fallback": True, "user_defined_symbols": ["<tool>"]}):
        tokenizers.train_sentencepiece(folder, vocab_size=470 if options else 210, **options)
        model = {"tokenizer.model": (folder / "tokenizer.model").read_bytes(), "text": text}
        yield model
        yield model | {"tokenizer_config.json": config, "special_tokens_map.json": names}


def template(_: Path) -> Iterator[Parts]:
    request = {"messages": [templates.USER], "variables": templates.VARIABLES}
    for source in [*(f"{{{{ {line} }}}}" for line in templates.EXPRESSIONS), *templates.STATEMENTS]:
        yield {"template": source, "request": request}
    dump = "{{ tools | tojson }}{% for m in messages %}{{ m }}{{ m.content | trim }}{% endfor %}"
    for number, messages in enumerate(templates.CONVERSATIONS):
        options: Any = templates.OPTIONS[number % len(templates.OPTIONS)]
        source = dump if number % 3 else CHAT_TEMPLATE
        yield {"template": source, "request": {"messages": messages, **options}}


def schema(_: Path) -> Iterator[Parts]:
    for seed in range(60):
        source, draw = Schemas(seed).root()
        yield {"schema": source, "walk": json.dumps(draw(), separators=(",", ":"))[:24]}
    for source, texts in EDGES:
        yield {"schema": source, "walk": texts[0]}
    for regex in [*PATTERNS, "(a|ab)*1?", r"^\d+(?:-\w)?\s\x41\u00e9$", "(a?){2}b{,2}[^a-]+?.|é"]:
        yield {"regex": regex, "walk": "ab1-é"}
    yield {"choice": ["a", "ab", "é-"], "walk": "ab"}


def _generations() -> Iterator[tuple[str, Parts]]:
    sampling = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "seed": 1, "stop": ["é!", "b"]}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    small = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}}
    extras: list[Parts] = [
        sampling | {"n": 2, "min_tokens": 1, "max_tokens": 9, "logit_bias": {"7": -1}},
        stream | {"model": "a:0.5+b@1:-1", "stop_token_ids": [97], "bad_words": ["the end"]},
        {"model": "b", "prompt_logprobs": 1, "truncate_prompt_tokens": 3, "allowed_token_ids": [9]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": small}}},
        {"structured_outputs": {"regex": "a+"}, "return_token_ids": True},
    ]
    call = {"id": "1", "function": {"name": "adopt", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "é"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    for extra in extras:
        yield "/v1/completions", {"prompt": ["é b", [1, 2]], "echo": True, "logprobs": 2} | extra
        chat = {"messages": messages, "logprobs": True, "chat_template_kwargs": {"a": 1}}
        yield "/v1/chat/completions", chat | extra
    merge = {"ids": ["a", "b"], "weights": [1, 2], "merge_strategy": "ties", "density": 0.5}
    details = {"details": True, "return_k_alternatives": 1, "return_full_text": True}
    parameters: list[Parts] = [
        sampling | {"adapter_id": "a", "adapter_source": "s3", "api_token": "t", "truncate": 2},
        details | {"merged_adapters": merge, "max_new_tokens": 3},
        details | {"best_of": 2, "do_sample": True, "decoder_input_details": True},
    ]
    for route in ("/generate", "/generate_stream", "/invocations"):
        for each in parameters:
            yield route, {"inputs": "é<|end|>", "parameters": each}
    yield "/tokenize", {"messages": messages, "model": "a", "return_token_strs": True}
    yield "/tokenize", {"inputs": "é the<|end|>"}
    yield "/detokenize", {"tokens": [195, 169, 319]}


def _agents() -> Iterator[tuple[str, Parts]]:
    schema = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}}
    text = {"type": "text", "text": "é"}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "é"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "1", "name": "adopt", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "b"},
    ]
    use = {"type": "tool_use", "id": "1", "name": "adopt", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text], "is_error": True}
    messages = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, use]},
        {"role": "user", "content": [result, text]},
    ]
    form = {"type": "json_schema", "schema": schema}
    responses: list[Parts] = [
        {"instructions": "a", "reasoning": {"effort": "low"}, "max_output_tokens": 3},
        {"input": "é", "text": {"format": form}, "store": False, "metadata": {"a": "b"}},
        {"tools": [{"type": "function", "name": "adopt"}], "tool_choice": "required"},
        {"previous_response_id": "resp_1"},
    ]
    anthropic: list[Parts] = [
        {"system": [text], "stop_sequences": ["é!"], "thinking": {"type": "disabled"}},
        {"output_config": {"format": form, "effort": "low"}, "messages": messages[::-1]},
        {"tools": [{"name": "adopt", "input_schema": schema}], "tool_choice": {"type": "any"}},
    ]
    for stream in False, True:
        for extra in responses:
            yield "/v1/responses", {"input": items, "stream": stream} | extra
        for extra in anthropic:
            yield "/v1/messages", {"messages": messages, "max_tokens": 99, "stream": stream} | extra
    yield "/v1/messages/count_tokens", {"messages": messages, "system": "a"}


def request(_: Path) -> Iterator[Parts]:
    for route, body in _agents():
        yield {"body": body, "route": f"POST {route}", "output": TEXTS[1][1], "tool_format": "x"}
    for route, body in _generations():
        yield {"body": body, "route": f"POST {route}", "output": "aé!b"}
    for number, (form, text, _content, _calls) in enumerate(TEXTS):
        body = {"messages": [{"role": "user"}], "tools": TOOLS, "stream": number % 2 == 0}
        body |= {"tool_choice": ["auto", "auto", "required", TOOLS[0]][number % 4]}
        route = "POST /v1/chat/completions"
        yield {"output": text, "body": body, "route": route, "tool_format": "x" * form}
    posts = [
        ("imports", {"name": "c", "hub": "org/c@main", "version": 2, "digest": "0" * 64}),
        ("imports", {"name": "c", "merge": ["a:0.5", "b@1:1"], "ignore_keys": ["r"]}),
        ("uploads", {"files": ["adapter_config.json", "adapter_model.bin"], "source": "c"}),
        ("keys", {"name": "team", "adapters": "team/*", "max_concurrent": 2}),
        ("evict", {"names": ["a"], "to": "disk", "timeout_s": 1}),
    ]
    for path, arguments in posts:
        yield {"body": arguments, "route": f"POST /admin/{path}"}
    for route in ("GET /admin/events?after=0&limit=5&name=a%401", "PUT /admin/upload?id=1&file=x"):
        yield {"route": route}


def reply(_: Path) -> Iterator[Parts]:
    for family, text, _content, _calls in TEXTS:
        yield {"tool_format": "x" * family, "tools": TOOLS, "output": text}
    for thinking, family, text, _parts in REPLIES:
        formats = {"thinking_format": "x" * thinking, "tool_format": "x" * family}
        yield formats | {"tools": TOOLS, "output": text}


def http(_: Path) -> Iterator[Parts]:
    post = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer key \r\n"
    requests = [
        "GET /admin/events?after=0&name=a%401 HTTP/1.1\r\nHost: a\r\nExpect:\r\n\r\n",
        "HEAD http://a:1/health HTTP/1.0\r\nConnection: keep-alive\r\nHost:\r\n\r\n",
        post + "Content-Length: 2\r\nExpect: 100-continue\r\n\r\n{}",
        post + "Transfer-Encoding: chunked\r\n\r\n1;a=b\r\n{\r\n1\r\n}\r\n0\r\nHost: b\r\n\r\n",
        post + "Connection: upgrade, close\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\n1",
        post + "X: folded\r\n line\r\nContent-Length: 99999999999\r\n\r\n",
    ]
    for number, first in enumerate(requests):
        yield {"bytes": first}
        yield {"bytes": first + requests[number - 1], "piece": "x" * number}


def data(_: Path) -> Iterator[Parts]:
    turns = [templates.USER, {"role": "assistant", "content": "Yes"}]
    rows: list[Any] = [{"messages": turns}, {"prompt": turns[:1], "completion": turns[1:]}]
    rows += [{"prompt": "1 + 1 =", "completion": 2}, {"text": "é", "label": [0, 1]}]
    texts = [
        "\n".join(map(json.dumps, rows)),
        'A title\r\n\r\nPrompt;Completion\r\n"a;""b""\r\nc"; d\r\n',
        'text,  label\n"a, b",  x\ntext,  label\n',
        'messages\ttools\n"' + json.dumps(turns).replace('"', '""') + '"\t\n',
    ]
    for text in texts:
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            yield {"file": text.encode(encoding)}
