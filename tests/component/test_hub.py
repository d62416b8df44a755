"""The hub client, against a mock hub and against huggingface_hub's use of the same cache."""

import errno
import fcntl
import hashlib
import json
import os
import pty
import random
import resource
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from tests.support.daemon import BUILD, wait_until
from tests.support.loractl import Loractl
from tests.support.mocks.certificates import self_signed
from tests.support.mocks.hub import Fault, MockHub, etag, tree_entry

DRIVER = Path(os.environ.get("LORAD_BUILD", "build")).resolve() / "tests/drivers/hub"
ARGUMENTS = ("select", "token", "threads", "bare", "backoff_ms")
TOKEN = "hf_s3cretS3cretS3cret"
NAME = "org/model"
WEIGHTS = "model.safetensors"
MODEL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b"{}",
    WEIGHTS: random.Random(0).randbytes(200_000),
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b'{"chat_template": ""}',
}
NEWER_MODEL = {path: content + b" " for path, content in MODEL.items()}
CLUTTER = {
    "README.md": b"read me",
    "pytorch_model.bin": b"pickled",
    "consolidated.safetensors": b"the same again",
    "onnx/model.onnx": b"a graph",
    "onnx/config.json": b"another config",
    "original/model.safetensors": b"the same once more",
}
SHARDS = {
    "model.safetensors.index.json": b"""{"weight_map": {
        "a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}}""",
    "model-00001-of-00002.safetensors": b"one",
    "model-00002-of-00002.safetensors": b"two",
}


def without(files, *paths):
    return {path: content for path, content in files.items() if path not in paths}


def contents(folder):
    paths = [path for path in Path(folder).rglob("*") if not path.is_dir()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def finish(process):
    """The outcome of each of the driver's threads."""
    output, log = process.communicate(timeout=120)
    assert process.returncode == 0, log
    for secret in (TOKEN, "secret-signature"):
        assert secret not in output + (log or "")
    blank = {"error": None, "message": "", "log": log}
    return [SimpleNamespace(**blank | json.loads(line)) for line in output.splitlines()]


def assert_holds(result, files):
    assert result.error is None, result.message
    assert contents(result.folder) == files


def assert_fails(result, code, words):
    assert (result.error, words in result.message) == (code, True), result.message


class Client:
    """Runs the driver with a cache of its own. Options not in ARGUMENTS are variables."""

    def __init__(self, hub, home):
        self.hub, self.home, self.processes = hub, home, []
        self.cache = home / "hub"
        self.repository = self.cache / "models--org--model"
        self.blob = self.repository / "blobs" / etag(WEIGHTS, MODEL[WEIGHTS])
        self.partial = self.blob.with_suffix(".lorad.paused.incomplete")

    def start(self, source=NAME, stderr=subprocess.PIPE, **options):
        variables = {name: value for name, value in options.items() if name not in ARGUMENTS}
        arguments = [f"{name}={options[name]}" for name in ARGUMENTS if name in options]
        process = subprocess.Popen(
            [DRIVER, source, *arguments],
            env=self.hub.environment(self.home, **variables),
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )
        self.processes.append(process)
        return process

    def fetch(self, source=NAME, **options):
        return finish(self.start(source, **options))[0]

    def python_fetch(self, **options):
        return huggingface_hub.snapshot_download(
            NAME, cache_dir=self.cache, endpoint=self.hub.url, token=False, **options
        )

    def partial_sizes(self):
        sizes = []
        for path in self.blob.parent.glob(f"{self.blob.name}.*.incomplete"):
            with suppress(FileNotFoundError):
                sizes.append(path.stat().st_size)
        return sorted(sizes)

    def wait_for_partial(self, size):
        wait_until(lambda: size in self.partial_sizes(), "the bytes")


@pytest.fixture
def hub():
    with MockHub() as server:
        server.commit = server.publish(NAME, MODEL | CLUTTER)
        yield server


@pytest.fixture
def other():
    with MockHub() as server:
        yield server


@pytest.fixture
def client(hub, tmp_path):
    made = Client(hub, tmp_path / "home")
    yield made
    for process in made.processes:
        process.kill()
        process.wait()


def ranges(hub):
    return [request.headers.get("range") for request in hub.seen(WEIGHTS)]


# ---- Sources and selection


def test_only_a_models_own_files_are_downloaded(hub, client):
    result = client.fetch()
    assert_holds(result, MODEL)
    assert result.commit == hub.commit
    assert hub.downloads() == sorted(MODEL)
    assert result.progress == [sum(map(len, MODEL.values()))] * 2


@pytest.mark.parametrize(
    ("select", "expected"), [("config", ["config.json"]), ("no-weights", without(MODEL, WEIGHTS))]
)
def test_narrow_selectors_leave_the_weights(hub, client, select, expected):
    assert_holds(client.fetch(select=select), {path: MODEL[path] for path in expected})
    assert hub.downloads() == sorted(expected)


def test_shards_and_templates_are_found_across_pages(hub, client):
    templates = {"chat_template.jinja": b"a", "additional_chat_templates/tool_use.jinja": b"b"}
    files = without(MODEL, WEIGHTS) | SHARDS | templates
    hub.publish(NAME, CLUTTER | files)
    hub.page_size = 4
    assert_holds(client.fetch(), files)
    assert len(hub.seen("/tree/")) == 5


def test_only_the_shards_that_the_index_names_are_fetched(hub, client):
    files = without(MODEL, WEIGHTS) | SHARDS
    strays = dict.fromkeys(["model-00001-of-00003.safetensors", "optimizer.safetensors"], b"old")
    hub.publish(NAME, files | strays)
    assert_holds(client.fetch(), files)
    assert hub.downloads() == sorted(files)
    assert_holds(client.fetch(HF_HUB_OFFLINE="1"), files)

    hub.publish(NAME, without(files, "model-00002-of-00002.safetensors") | strays)
    assert_fails(client.fetch(), "not_found", "model-00002-of-00002.safetensors, one of the shards")
    stale_index = MODEL | {"model.safetensors.index.json": SHARDS["model.safetensors.index.json"]}
    hub.publish(NAME, stale_index)
    assert_holds(client.fetch(), stale_index)


def test_shards_without_any_of_the_text_model_are_not_fetched(hub, client):
    weight_map = {
        "model.visual.proj.weight": "mixed.safetensors",
        "model.language_model.norm.weight": "mixed.safetensors",
        "vision_tower.norm.weight": "tower.safetensors",
        "mtp.fc.weight": "mtp.safetensors",
    }
    index = {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}
    files = without(MODEL, WEIGHTS) | index | {"mixed.safetensors": b"both"}
    hub.publish(NAME, files | {"tower.safetensors": b"a tower"})
    assert_holds(client.fetch(), files)
    assert hub.downloads() == sorted(files)


@pytest.mark.parametrize("kept", [["tokenizer.model"], ["vocab.json", "merges.txt"]])
def test_an_older_tokenizer_is_fetched_only_where_it_is_the_only_one(hub, client, kept):
    older = dict.fromkeys(kept, b"older")
    hub.publish(NAME, MODEL | older)
    assert_holds(client.fetch(), MODEL)
    hub.publish(NAME, files := without(MODEL, "tokenizer.json") | older)
    assert_holds(client.fetch(), files)


def test_a_repository_may_use_sha256_for_commits_and_files(hub, client):
    def sha256_entry(path, content):
        blob = hashlib.sha256(b"blob %d\0" % len(content) + content)
        return tree_entry(path, content) | {"oid": blob.hexdigest()}

    commit = hub.publish(NAME, MODEL, digits=64)
    listing = [sha256_entry(path, content) for path, content in MODEL.items()]
    hub.inject("/tree/", Fault(body=json.dumps(listing).encode()))
    result = client.fetch()
    assert (result.commit, len(commit)) == (commit, 64)
    assert client.python_fetch(local_files_only=True) == result.folder
    hub.stop()
    assert_holds(client.fetch(), MODEL)
    assert client.fetch(f"{NAME}@{commit}").log == ""


def test_subfolder_revision_and_odd_names_reach_the_hub_intact(hub, client):
    files = {"a b#?%é.json": b"odd", "empty": b"", "deep/er/x.bin": b"deep"}
    inside = {f"runs/v 1/{path}": content for path, content in files.items()}
    commit = hub.publish(NAME, inside | {"runs/v 10/no": b"no", "a": b"no"}, "refs/pr/1")
    assert_holds(client.fetch(f"{NAME}/runs/v 1/@refs/pr/1", select="all"), files)
    assert (client.repository / "refs/refs/pr/1").read_text() == commit


def test_a_bare_name_works_only_where_allowed(hub, client):
    hub.publish("solo", MODEL)
    assert_holds(client.fetch("solo"), MODEL)
    assert (client.cache / "models--solo/refs/main").exists()
    assert_fails(client.fetch("solo", bare=0), "invalid", "ORG/NAME")


def test_malformed_sources_never_reach_the_hub(hub, client):
    paths = ["/srv/model", "./model", "../a/b", "~/model", f"{hub.url}/{NAME}"]
    names = ["", "a//b", "a--b/c", "a/b.git", "a/-b", "a/b c", "a/" + "b" * 97]
    endings = ["/../x", "/x//y", "/" + "x" * 600, "@", "@../../x", "@a\nb"]
    for source in paths + names + [NAME + ending for ending in endings]:
        assert_fails(client.fetch(source), "invalid", "is not a hub id")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("files", "code", "words"),
    [
        (without(MODEL, WEIGHTS) | CLUTTER, "unsupported", "safetensors format"),
        (without(MODEL, "tokenizer.json"), "unsupported", "no tokenizer.json"),
        (without(MODEL, "tokenizer.json") | {"vocab.json": b"{}"}, "unsupported", "merges.txt"),
        (without(MODEL, "config.json"), "not_found", "no config.json"),
        ({"adapter_config.json": b"{}"}, "invalid", "this is an adapter"),
    ],
)
def test_an_unusable_model_is_refused_before_any_download(hub, client, files, code, words):
    hub.publish(NAME, files)
    assert_fails(client.fetch(), code, words)
    assert hub.downloads() == []


def test_a_branch_that_moves_midway_gives_files_of_one_commit(hub, client):
    hub.inject("/tree/", Fault(before=lambda: hub.publish(NAME, NEWER_MODEL)))
    assert_holds(client.fetch(), MODEL)
    assert_holds(client.fetch(), NEWER_MODEL)


# ---- The cache


def test_huggingface_hub_uses_what_we_wrote(hub, client):
    hub.publish(NAME, MODEL | {"sub/folder/x.json": b"x"})
    result = client.fetch(select="all")
    hub.requests.clear()
    assert client.python_fetch(local_files_only=True) == result.folder
    assert client.python_fetch() == result.folder
    assert hub.seen("/resolve/|/tree/") == []
    scan = huggingface_hub.scan_cache_dir(client.cache)
    assert ([repo.nb_files for repo in scan.repos], scan.warnings) == ([len(MODEL) + 1], [])


@pytest.mark.parametrize("with_listing", [True, False])
def test_we_use_what_huggingface_hub_wrote(hub, client, with_listing):
    folder = client.python_fetch(allow_patterns=list(MODEL))
    hub.requests.clear()
    assert client.fetch().folder == folder
    assert hub.downloads() == []

    if not with_listing:
        shutil.rmtree(client.repository / "trees")
    hub.stop()
    assert_holds(client.fetch(), MODEL)
    assert_holds(client.fetch(f"{NAME}@{hub.commit}"), MODEL)


def test_a_fetched_commit_needs_no_request(hub, client):
    client.fetch()
    hub.requests.clear()
    result = client.fetch(f"{NAME}@{hub.commit}")
    assert_holds(result, MODEL)
    assert (hub.requests, result.log) == ([], "")


def test_a_new_commit_downloads_only_what_changed(hub, client):
    client.fetch()
    changed = MODEL | {"config.json": b"{ }"}
    hub.publish(NAME, changed)
    hub.requests.clear()
    assert_holds(client.fetch(), changed)
    assert hub.downloads() == ["config.json"]


@pytest.mark.parametrize("fault", [Fault(status=503), Fault(status=429), Fault(silent=True)])
def test_an_unreachable_hub_gets_one_try_when_the_cache_is_complete(hub, client, fault):
    client.fetch()
    hub.requests.clear()
    hub.inject("", fault, times=10)
    result = client.fetch(HF_HUB_DOWNLOAD_TIMEOUT="0.5")
    assert_holds(result, MODEL)
    assert f"using the cached commit {hub.commit}" in result.log
    assert len(hub.requests) == 1


def test_the_cache_does_not_override_a_refusal(hub, client):
    client.fetch()
    hub.restrict(NAME, TOKEN)
    assert_fails(client.fetch(), "unauthorized", "private")


def test_a_failed_update_leaves_the_old_snapshot_in_use(hub, client):
    client.fetch()
    hub.publish(NAME, NEWER_MODEL)
    hub.inject(WEIGHTS, Fault(status=500), times=6)
    assert_fails(client.fetch(), "network", "HTTP 500")
    assert_holds(client.fetch(HF_HUB_OFFLINE="yes"), MODEL)


def test_offline_asks_nothing_and_names_what_is_missing(hub, client):
    assert_fails(client.fetch(HF_HUB_OFFLINE="1"), "unavailable", "HF_HUB_OFFLINE")
    assert hub.requests == []
    client.fetch(select="no-weights")
    assert_fails(client.fetch(HF_HUB_OFFLINE="TRUE"), "unavailable", f"{WEIGHTS} is missing")
    hub.stop()
    assert_fails(client.fetch(), "network", hub.url)


def test_a_snapshot_without_listing_must_have_every_shard(hub, client):
    hub.publish(NAME, without(MODEL, WEIGHTS) | SHARDS)
    folder = Path(client.fetch().folder)
    shutil.rmtree(client.repository / "trees")
    assert client.fetch(HF_HUB_OFFLINE="1").error is None
    (folder / "model-00002-of-00002.safetensors").resolve().unlink()
    assert_fails(client.fetch(HF_HUB_OFFLINE="1"), "unavailable", "shards")


def test_a_damaged_cache_is_repaired(hub, client):
    client.fetch()
    client.blob.write_bytes(b"cut short")
    (client.repository / "refs/main").write_text("../../elsewhere")
    (client.repository / f"trees/{hub.commit}.json").write_text("{")
    assert_holds(client.fetch(), MODEL)
    assert_holds(client.fetch(HF_HUB_OFFLINE="1"), MODEL)


@pytest.mark.parametrize("with_listing", [True, False])
def test_a_cached_file_of_the_right_size_must_match_its_digest(hub, client, with_listing):
    client.python_fetch(allow_patterns=list(MODEL))
    if not with_listing:
        shutil.rmtree(client.repository / "trees")
    assert_holds(client.fetch(HF_HUB_OFFLINE="1"), MODEL)
    client.blob.chmod(0o644)
    client.blob.write_bytes(bytes(len(MODEL[WEIGHTS])))
    assert_fails(client.fetch(HF_HUB_OFFLINE="1"), "unavailable", "does not match its digest")
    assert_holds(result := client.fetch(f"{NAME}@{hub.commit}"), MODEL)
    assert "is downloaded again" in result.log


def test_the_cache_is_where_the_environment_says(client, tmp_path):
    for variables, cache in [
        ({"HF_HUB_CACHE": "~/a"}, "a"),
        ({"HF_HOME": "$HOME/${PART}s/$UNSET", "PART": "model"}, "models/$UNSET/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": f"{tmp_path}/b"}, "b/huggingface/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": ""}, ".cache/huggingface/hub"),
    ]:
        result = client.fetch(select="config", HOME=str(tmp_path), **variables)
        assert Path(result.folder).parents[2] == tmp_path / cache


@pytest.mark.parametrize(
    "variable", ["HF_ENDPOINT", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"]
)
def test_a_bad_setting_is_named(client, variable):
    assert_fails(client.fetch(**{variable: "-"}), "invalid", variable)


# ---- Refusals and tokens


def test_each_refusal_has_its_own_message(hub, client):
    for name in ("private", "gated"):
        hub.publish(f"org/{name}", MODEL)
        hub.restrict(f"org/{name}", "hf_owner", gated=name == "gated")
    hub.tokens.add(TOKEN)
    for source, token, code, words in [
        ("org/absent", TOKEN, "not_found", "org/absent: no such repository"),
        ("org/private", "", "unauthorized", "private or does not exist"),
        ("org/private", "hf_expired", "unauthorized", "rejected the token"),
        ("org/gated", "", "forbidden", "gated"),
        ("org/gated", TOKEN, "forbidden", "gated"),
        (f"{NAME}@v9", "", "not_found", "no such revision"),
        (f"{NAME}@{'a' * 40}", "", "not_found", "no such revision"),
        (f"{NAME}/onn", "", "not_found", "no such subfolder"),
    ]:
        assert_fails(result := client.fetch(source, token=token), code, words)
        assert "retrying" not in result.log


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("Access to this resource is disabled.", "disabled"),
        (f"Not with {TOKEN}", "Not with [token]"),
    ],
)
def test_a_403_is_explained_without_quoting_the_token(hub, client, message, words):
    hub.inject("", Fault(status=403, headers={"X-Error-Message": message}))
    assert_fails(client.fetch(token=TOKEN), "forbidden", words)


def test_the_calls_token_beats_the_variable_which_beats_the_file(hub, client):
    hub.restrict(NAME, TOKEN)
    client.home.mkdir()
    (client.home / "token").write_text(f" {TOKEN}\n")
    assert_holds(client.fetch(), MODEL)
    assert "rejected the token" in client.fetch(HF_TOKEN="hf_wrong").log
    assert client.fetch(HF_TOKEN="hf_wrong", token=TOKEN).log == ""
    assert not any(TOKEN.encode() in content for content in contents(client.cache).values())


@pytest.mark.parametrize("gated", [False, True])
def test_an_expired_login_still_gets_what_is_public_or_cached(hub, client, gated):
    client.home.mkdir()
    (client.home / "token").write_text(TOKEN)
    assert_holds(result := client.fetch(), MODEL)
    assert result.log.count("may have expired") == 1
    assert sum("authorization" in request.headers for request in hub.requests) == 1
    assert_fails(client.fetch(token=TOKEN), "unauthorized", "rejected the token")

    hub.restrict(NAME, "hf_owner", gated)
    hub.publish(NAME, NEWER_MODEL)
    assert_holds(result := client.fetch(), MODEL)
    assert f"using the cached commit {hub.commit}" in result.log
    shutil.rmtree(client.cache)
    assert_fails(client.fetch(), "unauthorized", "hf auth login")


def test_implicit_tokens_can_be_turned_off(hub, client):
    hub.restrict(NAME, TOKEN)
    client.home.mkdir()
    (client.home / "token").write_text(TOKEN)
    off = {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    assert client.fetch(**off).error == client.fetch(HF_TOKEN=TOKEN, **off).error == "unauthorized"
    assert not any("authorization" in request.headers for request in hub.requests)
    assert_holds(client.fetch(token=TOKEN, **off), MODEL)


def test_the_hubs_own_explanation_is_shown_as_text(hub, client):
    for status, code, headers, body, words in [
        (
            402,
            "unavailable",
            {"X-Error-Message": "Buy more egress."},
            b"",
            "says: Buy more egress.)",
        ),
        (
            429,
            "unavailable",
            {"X-Error-Code": "EgressLimitReached"},
            b"No\n more",
            "says: No more)",
        ),
        (402, "unavailable", {}, b'{"error": "Pay \\u001b[2J"}', "says: Pay \\x1b[2J)"),
        (400, "network", {}, b'{"error": ["First", "Second"]}', "says: First"),
        (451, "network", {}, b'{"errors": [{"message": "Not here"}]}', "says: Not here"),
        (400, "network", {}, "é".encode() * 900, "éé...)"),
    ]:
        hub.inject("", Fault(status=status, headers=headers, body=body))
        assert_fails(client.fetch(), code, words)
    hub.inject("", Fault(status=400, body=b"<html>a page</html>"))
    assert client.fetch().message.endswith("answered HTTP 400")


def test_a_token_cannot_add_headers(hub, client):
    assert_fails(client.fetch(token=f"{TOKEN}\r\nX-Extra: 1"), "invalid", "line break")
    assert hub.requests == []


def test_the_token_follows_redirects_only_within_the_hub(hub, other, client):
    hub.restrict(NAME, TOKEN)
    hub.redirect_lfs_to(other)
    moved = {"Location": f"/api/models/{NAME}/revision/main"}
    hub.inject("/revision/", Fault(status=307, headers=moved))
    other.inject("", Fault(cut_after=1000))
    assert_holds(client.fetch(HF_TOKEN=TOKEN), MODEL)
    assert all(request.headers["authorization"] == f"Bearer {TOKEN}" for request in hub.requests)
    assert ranges(other) == [None, "bytes=1000-"]
    assert not any("authorization" in request.headers for request in other.requests)


def test_the_token_does_not_follow_a_page_link_elsewhere(hub, other, client):
    hub.restrict(NAME, TOKEN)
    other.publish(NAME, MODEL)
    link = f'</first>; rel="prev", <{other.url}/api/models/{NAME}/tree/main>; rel="next"'
    hub.inject("/tree/", Fault(body=b"[]", headers={"Link": link}))
    assert_holds(client.fetch(token=TOKEN), MODEL)
    assert ["authorization" in request.headers for request in other.requests] == [False]


def test_redirects_end_and_stay_on_the_web(hub, client, tmp_path):
    (tmp_path / "local.json").write_text(json.dumps({"sha": hub.commit}))
    hub.inject("", Fault(status=302, headers={"Location": f"file://{tmp_path}/local.json"}))
    assert_fails(client.fetch(), "network", "less secure")
    hub.inject("", Fault(status=302, headers={"Location": "/again"}), times=30)
    assert_fails(client.fetch(), "network", "without end")


def test_tls_trusts_the_configured_ca_and_never_steps_down(hub, client, tmp_path):
    context, certificate = self_signed(tmp_path)

    with MockHub(context) as client.hub:
        client.hub.publish(NAME, MODEL)
        assert_fails(client.fetch(), "network", "set SSL_CERT_FILE")
        trust = dict.fromkeys(
            ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"], certificate
        )
        for variable, path in (trust | {"SSL_CERT_DIR": certificate.parent}).items():
            result = client.fetch(select="config", **{variable: str(path)})
            assert (result.error, result.log) == (None, "")
        client.hub.redirect_lfs_to(hub)
        assert_fails(client.fetch(SSL_CERT_FILE=str(certificate)), "network", "less secure")
    assert hub.requests == []


def test_a_proxy_is_used_unless_excepted(hub, other, client):
    other.publish(NAME, MODEL)
    assert_holds(client.fetch(http_proxy=other.url), MODEL)
    assert hub.requests == []
    assert client.fetch(http_proxy=other.url, no_proxy="127.0.0.1").commit == hub.commit


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"path": "../../../escaped"}, "invalid", "unsafe file name"),
        ({"path": "a/../../../../escaped"}, "invalid", "unsafe file name"),
        ({"path": "a\0b"}, "invalid", "unsafe file name"),
        ({"oid": "../../escaped"}, "invalid", "invalid digest"),
        ({"lfs": {"oid": "../" + "a" * 61}}, "invalid", "invalid digest"),
        ({"lfs": {"oid": "*" * 64}}, "forbidden", "gated"),
        ({"size": -1}, "invalid", "invalid size"),
        ({"size": 2**63}, "invalid", "invalid size"),
    ],
)
def test_a_bad_listing_writes_nothing(hub, client, tmp_path, change, code, words):
    hub.inject("/tree/", Fault(body=json.dumps([tree_entry("x", b"x") | change]).encode()))
    assert_fails(client.fetch(select="all"), code, words)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [(b'{"sha": "../x"}', "invalid", "invalid commit"), (b"<html>", "network", "not answer with")],
)
def test_a_bad_commit_writes_nothing(hub, client, tmp_path, body, code, words):
    hub.inject("/revision/", Fault(body=body))
    assert_fails(client.fetch(), code, words)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.plain_build
def test_a_listing_is_followed_to_250000_files_and_refused_at_the_next(hub, client, tmp_path):
    """The last file is alone on its page, which is asked for only if all before it were taken."""
    entry = {"type": "file", "path": "x", "size": 0, "oid": "0" * 40}
    link = {"Link": f'<{hub.url}/api/models/{NAME}/tree/{hub.commit}>; rel="next"'}
    page = json.dumps([entry] * 1000, separators=(",", ":")).encode()
    hub.inject("/tree/", Fault(status=200, headers=link, body=page), times=250)
    hub.inject("/tree/", Fault(body=json.dumps([entry]).encode()))
    assert_fails(client.fetch(), "too_large", "more than 250000 files")
    assert len(hub.seen("/tree/")) == 251
    assert list(tmp_path.iterdir()) == []


# ---- Faults in transfer


@pytest.mark.parametrize(("status", "code"), [(429, "overloaded"), (503, "network")])
def test_retries_are_five(hub, client, status, code):
    hub.inject(WEIGHTS, Fault(status=status, body=b"an error page"), times=6 + 5)
    assert_fails(client.fetch(), code, f"HTTP {status}")
    assert len(hub.seen(WEIGHTS)) == 6
    assert_holds(client.fetch(), MODEL)


@pytest.mark.parametrize("headers", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=0'}])
def test_the_hubs_wait_is_honoured(hub, client, headers):
    hub.inject("", Fault(status=429, headers=headers))
    started = time.monotonic()
    assert_holds(client.fetch(), MODEL)
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize("headers", [{"Retry-After": "300"}, {"RateLimit": '"api"; r = 0; t=299'}])
def test_a_wait_of_five_minutes_is_kept_until_cancelled(hub, client, headers):
    hub.inject("", Fault(status=429, headers=headers | {"X-Error-Message": "Slow down."}))
    process = client.start()
    notice = process.stderr.readline()
    assert "retrying in 300 s" in notice and "Slow down." in notice
    process.terminate()
    assert (finish(process)[0].error, len(hub.requests)) == ("cancelled", 1)


def test_a_long_wait_is_reported_instead(hub, client):
    hub.inject("", Fault(status=429, headers={"Retry-After": "3600"}))
    assert_fails(client.fetch(), "overloaded", "3600 s")


def test_a_download_that_keeps_advancing_outlasts_the_retries(hub, client):
    hub.inject(WEIGHTS, Fault(cut_after=10_000), times=9)
    result = client.fetch()
    assert_holds(result, MODEL)
    assert ranges(hub) == [None] + [f"bytes={n}0000-" for n in range(1, 10)]
    assert result.downloaded == sum(map(len, MODEL.values()))


def test_a_download_that_starts_over_each_time_gives_up(hub, client):
    hub.inject(WEIGHTS, Fault(cut_after=10_000, ignore_range=True), times=20)
    assert client.fetch().error == "network"
    assert len(hub.seen(WEIGHTS)) == 6


@pytest.mark.parametrize(
    "fault",
    [Fault(ignore_range=True), Fault(status=416), Fault(headers={"Content-Range": "bytes 7-9/10"})],
)
def test_a_refused_or_wrong_range_starts_the_file_over(hub, client, fault):
    hub.inject(WEIGHTS, Fault(cut_after=1000))
    hub.inject(WEIGHTS, fault)
    assert_holds(client.fetch(), MODEL)


def test_a_stall_times_out_and_resumes(hub, client):
    hub.inject(WEIGHTS, Fault(hold_after=1000))
    result = client.fetch(HF_HUB_DOWNLOAD_TIMEOUT="0.5")
    assert_holds(result, MODEL)
    assert ranges(hub) == [None, "bytes=1000-"]


def test_silence_is_a_timeout(hub, client):
    hub.inject("", Fault(silent=True), times=6)
    assert_fails(client.fetch(HF_HUB_DOWNLOAD_TIMEOUT="0.05"), "timeout", "sent nothing")


@pytest.mark.parametrize("path", [WEIGHTS, "config.json"])
@pytest.mark.parametrize(("extra", "words"), [(0, "digest"), (1, "more than")])
def test_wrong_content_never_enters_the_cache(hub, client, path, extra, words):
    hub.inject(f"/{path}", Fault(body=bytes(len(MODEL[path]) + extra)), times=2)
    assert_fails(client.fetch(), "corrupt", words)
    assert list(client.repository.glob(f"blobs/{etag(path, MODEL[path])}*")) == []
    assert not (client.repository / "refs").exists()


@pytest.mark.parametrize("size", [1000, 200_000, 300_000])
def test_a_wrong_partial_file_is_replaced(client, size):
    client.partial.parent.mkdir(parents=True)
    client.partial.write_bytes(bytes(size))
    assert_holds(client.fetch(), MODEL)


def test_a_full_disk_is_named_before_the_download(hub, client):
    listing = [tree_entry(f"{n}.bin", b"") | {"size": 2**45} for n in range(1000)]
    hub.inject("/tree/", Fault(body=json.dumps(listing).encode()))
    assert_fails(client.fetch(select="all"), "disk_full", "free some space")
    assert hub.downloads() == []


def test_a_failed_write_is_not_retried_and_keeps_what_arrived(hub, client):
    hub.inject("/revision/", Fault(silent=True))
    process = client.start()
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    hub.release()
    assert_fails(finish(process)[0], "io", str(client.blob))
    assert_holds(client.fetch(), MODEL)
    assert ranges(hub) == [None, "bytes=50000-"]


# ---- Concurrency and cancellation


def test_threads_and_processes_download_each_file_once(hub, client):
    hub.inject(WEIGHTS, Fault(hold_after=1000))
    processes = [client.start(threads=3) for _ in range(3)]
    hub.wait_for("/revision/", 9)
    hub.wait_for(WEIGHTS)
    hub.release()
    results = [result for process in processes for result in finish(process)]
    assert len(results) == 9
    for result in results:
        assert_holds(result, MODEL)
    assert hub.downloads() == sorted(MODEL)


@pytest.mark.parametrize("killed", [False, True])
def test_an_interrupted_download_resumes(hub, client, killed):
    hub.inject(WEIGHTS, Fault(hold_after=1000))
    process = client.start(HF_HUB_DOWNLOAD_TIMEOUT="600")
    client.wait_for_partial(1000)
    if killed:
        process.kill()
    else:
        process.terminate()
        assert finish(process)[0].error == "cancelled"
    assert_holds(client.fetch(), MODEL)
    assert ranges(hub) == [None, "bytes=1000-"]


@pytest.mark.parametrize("variables", [{}, {"FLOCK_ERRNO": str(errno.ENOSYS)}])
def test_machines_that_cannot_lock_share_no_partial_file(hub, client, variables):
    variables = variables | {
        "LD_PRELOAD": str(BUILD / "tests/preload/no_flock.so"),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    hub.inject(WEIGHTS, Fault(hold_after=1000))
    first = client.start(**variables)
    client.wait_for_partial(1000)
    hub.inject(WEIGHTS, Fault(hold_after=500))
    second = client.start(**variables)
    client.wait_for_partial(1500)
    assert client.partial_sizes() == [1000, 1500]

    assert_holds(client.fetch(**variables), MODEL)
    hub.release()
    assert_holds(finish(first)[0], MODEL)
    assert_holds(finish(second)[0], MODEL)
    assert (ranges(hub), client.partial_sizes()) == ([None, "bytes=1000-", "bytes=1500-"], [])


def test_the_digest_is_of_the_file_and_not_of_what_arrived(hub, client):
    hub.inject(WEIGHTS, Fault(hold_after=1000))
    process = client.start()
    client.wait_for_partial(1000)
    next(client.blob.parent.glob("*.incomplete")).write_bytes(bytes(1000))
    hub.release()
    assert_holds(finish(process)[0], MODEL)
    assert ranges(hub) == [None, None]


def test_a_back_off_can_be_cancelled(hub, client):
    hub.inject("", Fault(status=503))
    process = client.start(backoff_ms=600_000)
    assert "retrying" in process.stderr.readline()
    process.terminate()
    assert finish(process)[0].error == "cancelled"


def test_another_programs_lock_is_awaited_until_cancelled(hub, client):
    locks = client.cache / ".locks" / client.repository.name
    locks.mkdir(parents=True)
    with open(locks / f"{client.blob.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = client.start()
        assert "waiting for another download" in process.stderr.readline()
        process.terminate()
        assert finish(process)[0].error == "cancelled"
    assert hub.seen(WEIGHTS) == []


def test_a_daemon_shows_a_wait_and_never_imports_a_stale_branch(hub, serve, tiny, tmp_path):
    base = hub.publish("org/base", tiny.model(), digits=64)
    commit = hub.publish("org/a", tiny.adapter("a"), digits=64)
    environment = hub.environment(tmp_path, HF_TOKEN="hf_expired")
    ctl = Loractl(serve("org/base", environment=environment))
    assert ctl.daemon.status()["commit"] == base
    assert ctl.json("add", "a", "org/a")["commit"] == commit

    hub.inject("org/a/", Fault(status=429, headers={"Retry-After": "300"}))
    adding = ctl.start("add", "b", "org/a")
    assert "retrying in 300 s" in adding.stderr.readline()
    job = ctl.json("imports")[-1]
    assert job["stage"] == "wait" and "retrying in 300 s" in ctl("imports")
    ctl("cancel", job["id"])
    assert "cancelled" in adding.communicate(timeout=30)[1]

    hub.inject("org/a/", Fault(status=402))
    assert f"name @{commit}" in ctl.refused("add", "b", "org/a")
    hub.stop()
    assert ctl.json("add", "b", f"org/a@{commit}")["added"]
    ctl.daemon.stop()
    assert ctl.daemon.start().status()["commit"] == base


def test_a_terminal_gets_a_bar_that_is_erased(hub, client):
    hub.inject(WEIGHTS, Fault(hold_after=100_000))
    slow = client.start()
    client.wait_for_partial(100_000)
    screen, terminal = pty.openpty()
    watching = client.start(stderr=terminal, TERM="xterm")
    shown = b""
    while b"[#########...........] 49% of " not in shown:
        shown += os.read(screen, 4096)
    hub.release()
    assert_holds(finish(watching)[0], MODEL)
    while not shown.endswith(b"\r\x1b[K"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert finish(slow)[0].log == ""


@pytest.mark.hub
def test_the_real_hub_serves_the_demo_model(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    process = subprocess.Popen(
        [DRIVER, name, "backoff_ms=1000"],
        env=os.environ | {"HF_HUB_CACHE": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
    )
    result = finish(process)[0]
    assert result.error is None, result.message
    expected = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, WEIGHTS))
    assert result.commit == expected.commit_hash
    path = huggingface_hub.hf_hub_download(name, WEIGHTS, cache_dir=tmp_path, local_files_only=True)
    assert Path(path).parent == Path(result.folder)
    assert etag(WEIGHTS, Path(path).read_bytes()) == expected.etag
    shutil.rmtree(tmp_path)
