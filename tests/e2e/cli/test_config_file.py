"""--config: vLLM's YAML file, with lorad's own options too."""

import json

import pytest

from tests.support.programs import run_lorad

SETTINGS = "# Café\nmax-model-len: 96\n\nmax_num_seqs: 1_0  # ten\ndtype: 'bfloat16'\n"


@pytest.fixture
def plan(tiny, tmp_path):
    def run(content, *flags, **environment):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        flags = "--config", path, *flags, "--json", "--device=cpu"
        return run_lorad("plan", "serve", tiny.model(), *flags, environment=environment)

    return run


def figures(result, *keys):
    assert result.returncode == 0, result.stderr
    return tuple(json.loads(result.stdout)[key] for key in keys)


def test_a_file_of_vllms_serves(serve, tiny, tmp_path):
    (tmp_path / "config.yaml").write_text(f"""
model: {tiny.model()}
served-model-name: [one, 2]
host: "127.0.0.1"
port: 0
api-key:
  - 0123
  - "no"
uvicorn-log-level: info
enable-lora: true
lora-modules:
  - a={tiny.adapter("a")}
  - name: b
    path: {tiny.adapter("b")}
enable-prefix-caching: false
no-enable-chunked-prefill: true
a-flag-of-another-release: false
trust_remote_code: yes
quantization: null
tokenizer: None
allowed-origins: '["https://app.example.com"]'
allowed-methods: ["*"]
compilation-config: &unused {{max_new_tokens: 3}}
override-generation-config:
  <<: *unused
  temperature: 0.5
fp8-activations: off
public-metrics: on
""")
    environment = {"LORAD_CONFIG": str(tmp_path / "config.yaml"), "VLLM_API_KEY": "old"}
    daemon = serve(None, without=["--model", "--served-model-name"], environment=environment)
    assert [daemon.tcp(key).get("/v1/models").status for key in ("no", "old")] == [200, 401]
    reply = daemon.tcp("0123").get("/v1/models", {"Origin": "https://app.example.com"})
    assert [card["id"] for card in reply.ok()["data"]] == ["one", "2", "a", "b"]
    assert reply.headers["Access-Control-Allow-Origin"] == "https://app.example.com"
    usage = daemon.complete([1], model="b", max_tokens=9, ignore_eos=True)["usage"]
    assert usage["completion_tokens"] == 3 and '"b"' in daemon.tcp().get("/metrics").text


@pytest.mark.parametrize(
    "content",
    [
        SETTINGS.replace("\n", "\r\n").encode("utf-8-sig"),
        SETTINGS.replace("\n", "\r\n").encode("utf-16"),
        f"---\n{SETTINGS}---\n",
        '{"max-model-len": 96, "max-num-seqs": 10, "dtype": "bf16"}',
    ],
    ids=["bom", "utf-16", "markers", "json"],
)
def test_it_is_read_as_people_save_it(plan, content):
    assert figures(plan(content), "max_model_len", "max_num_seqs", "dtype") == (96, 10, "bf16")


def test_flags_win_over_the_file_and_the_file_over_variables(plan):
    content = "model: /none\ntensor-parallel-size: 2\nkv-cache-dtype: fp8\ndtype: half\n" + SETTINGS
    flags = "--max_model_len", 64, "--num-shard", 1, "--kv-cache-dtype", "auto"
    result = plan(content, *flags, LORAD_MAX_NUM_SEQS="7", LORAD_PAGE_TOKENS="4")
    keys = "max_model_len", "shards", "max_num_seqs", "page_tokens", "dtype"
    assert figures(result, *keys) == (64, 1, 10, 4, "bf16")
    assert "line 8: max-num-seqs is used, and LORAD_MAX_NUM_SEQS is not" in result.stderr
    assert "line 9: dtype replaces the one on line 4" in result.stderr
    assert plan("lora-modules: [a=x]", "--lora-modules", "a=y").returncode == 0
    assert plan("# nothing yet\n").returncode == 0


def test_a_port_on_the_command_line_keeps_the_files_host(serve, tiny, tmp_path):
    (tmp_path / "config.yaml").write_text("listen: 127.0.0.2:1\napi-key: key\n")
    daemon = serve(tiny.model(), "--port", 0, "--config", tmp_path / "config.yaml")
    assert "listening on http://127.0.0.2:" in daemon.log and daemon.port != 1


def test_a_stray_argument_does_not_join_the_files_keys(plan):
    result = plan("api-key: [one]", "stray")
    assert result.returncode == 2 and "unexpected argument 'stray'" in result.stderr


ALIASES = "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))
MISTAKES = {
    "typo": ("dtype: half\nmax-num-seq: 1", "line 2: unknown option --max-num-seq; did you mean"),
    "value": ("\n\nmax-num-seqs: many", "line 3: --max-num-seqs: 'many'"),
    "unsupported": ("ssl-cert-reqs: 2", "line 1: --ssl-cert-reqs: '2' is not supported"),
    "truth": ("api-key: yes", "line 1: --api-key needs a value"),
    "dash": ("api-key: [a, --no-auth]", "line 1: --api-key: only the first item"),
    "placeholder": ("api-key: ${KEY}", "line 1: --api-key: ${NAME} is not expanded"),
    "list": ("admin-key: [a, b]", "line 1: --admin-key takes one value"),
    "mapping": ("lora-modules: {a: /x}", "line 1: --lora-modules: give NAME=SOURCE"),
    "version": ("version: 1", "line 1: --version is only for the command line"),
    "tab": ("lora-modules:\n\t- a=b", "line 2: not valid YAML"),
    "latin-1": (b"\n# Caf\xe9\nport: 1", "save the file as UTF-8"),
    "flags": ("--port 8000", "line 1: settings are lines of the form 'name: value'"),
    "documents": ("port: 1\n---\nport: 2", "line 3: a second document"),
    "tag": ("api-key: !secret key", "line 1: tags are not supported"),
    "cycle": ("a: &a [*a]", "line 1: an alias has no anchor"),
    "deep": ("a: " + "[" * 500_000, "nested more than 32 deep"),
    "aliases": (ALIASES, "larger than 1.0 MiB"),
    "large": ("#" * 2**21, "1.0 MiB"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_with_its_place(plan, name):
    content, message = MISTAKES[name]
    result = plan(content)
    assert result.returncode == 2, result.stderr
    assert "config.yaml" in result.stderr and message in result.stderr, result.stderr
