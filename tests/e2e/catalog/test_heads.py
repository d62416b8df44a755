"""A head belongs to a version: its labels, its task, and what can't be imported."""

import json
import math
import shutil

import pytest

from tests.oracle.cases import F32_TOLERANCE, read_expected
from tests.oracle.heads import FAMILY, HEAD_ADAPTERS, LABELS, SAVED_HEADS, TEXTS, head_inputs
from tests.support.daemon import Daemon
from tests.support.loractl import Loractl, admin, import_path, show

pytestmark = pytest.mark.xdist_group("head-versions")


@pytest.fixture(scope="module")
def daemon(tiny):
    with Daemon(tiny.model(FAMILY)) as running:
        yield running


@pytest.fixture
def loractl(daemon):
    return Loractl(daemon)


@pytest.fixture(scope="module")
def expected(tiny):
    return read_expected("heads", head_inputs(tiny))


def classify(daemon, model):
    return daemon.post("/classify", {"model": model, "input": TEXTS[0]}).ok()["data"][0]


def changed(tmp_path, name, file, change):
    """A copy of a saved adapter, in which a file is updated, replaced or with None removed."""
    folder = shutil.copytree(HEAD_ADAPTERS[name], tmp_path / name, dirs_exist_ok=True)
    path = folder / file
    if change is None:
        path.unlink()
    elif isinstance(change, dict) and path.exists():
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.write_text(json.dumps(change))
    return folder


def test_labels_make_versions_that_last_and_go_into_manifests(tiny, serve, expected, tmp_path):
    daemon = serve(tiny.model(FAMILY))
    loractl, folder = Loractl(daemon), HEAD_ADAPTERS["tickets"]
    best = LABELS.index(expected["tickets"]["labels"][0])
    assert "labels bug, billing, other" in loractl("add", "desk", folder)
    assert "nothing changed" in loractl("add", "desk", folder, "--labels", ",".join(LABELS))
    loractl("add", "desk", folder, "--labels", 'é, "two" ,c', "--multi-label")
    import_path(daemon, "search", HEAD_ADAPTERS["mean"])

    def check(daemon):
        assert classify(daemon, "desk@1")["label"] == LABELS[best]
        second = classify(daemon, "desk")
        assert second["label"] == ["é", '"two"', "c"][best]
        sigmoids = [1 / (1 + math.exp(-score)) for score in expected["tickets"]["raw"][0]]
        assert second["probs"] == pytest.approx(sigmoids, abs=F32_TOLERANCE)
        (row,) = daemon.post("/v1/embeddings", {"model": "search", "input": TEXTS[0]}).ok()["data"]
        assert row["embedding"] == pytest.approx(expected["mean"]["final"][0], abs=F32_TOLERANCE)

    def files(daemon):
        return [version["files"] for version in show(daemon, "desk")["versions"]]

    manifest = daemon.get("/admin/export").ok()
    assert [row["versions"][0]["task"] for row in manifest["adapters"]] == ["classify", "embed"]
    (tmp_path / "catalog.json").write_text(json.dumps(manifest))
    other = serve(tiny.model(FAMILY))
    Loractl(other)("apply", tmp_path / "catalog.json")
    assert other.get("/admin/export").ok() == manifest
    assert files(other) == files(daemon)
    check(other)

    # Another page size has the versions packed again, from their stored files.
    daemon.stop()
    daemon.command += ["--page-tokens", "64"]
    daemon.start()
    check(daemon)


def test_the_operator_sees_each_task(daemon, loractl, tiny, expected):
    import_path(daemon, "seen/labels", HEAD_ADAPTERS["tickets"])
    import_path(daemon, "seen/vectors", HEAD_ADAPTERS["chatty"])
    import_path(daemon, "seen/words", tiny.adapter("talker", FAMILY))
    tasks = [line.split()[-1] for line in loractl("ls", "seen/*").splitlines()]
    assert tasks == ["TASK", "classify", "embed", "generate"]
    rows = daemon.get("/admin/adapters?glob=seen/*&filter=task:emb").ok()["adapters"]
    assert [row["name"] for row in rows] == ["seen/vectors"]
    assert "embed, last token; texts go into the chat template" in loractl("show", "seen/vectors")
    assert "classify, activation sigmoid" in loractl("check", HEAD_ADAPTERS["topics"])
    assert daemon.get("/v1/models/seen/labels").ok()["task"] == "classify"

    record = expected["tickets"]
    label = f"{record['labels'][1]} ({max(record['final'][1]):.3g})"
    assert label in loractl("verify", "seen/labels", TEXTS[1])
    assert 0 < admin(daemon, "verify", name="seen/vectors")["mean_shift"] < 1


def test_a_canary_shares_requests_only_with_a_version_of_its_task(daemon):
    import_path(daemon, "rolled", HEAD_ADAPTERS["tickets"])
    import_path(daemon, "rolled", HEAD_ADAPTERS["topics"], promote=False)
    third = import_path(daemon, "rolled", HEAD_ADAPTERS["last"], promote=False)
    assert any("clients must change routes" in warning for warning in third["warnings"])
    reply = daemon.post("/admin/promote", {"name": "rolled@3", "share": 0.5})
    assert reply.status == 409 and "makes embeddings" in reply.text

    admin(daemon, "promote", name="rolled@2", share=0.5)
    replies = [daemon.post("/classify", {"model": "rolled", "input": "a"}) for _ in range(30)]
    seen = {(r.headers["X-Lorad-Adapter"], r.ok()["data"][0]["num_classes"]) for r in replies}
    assert seen == {("rolled@1", 3), ("rolled@2", 2)}


def test_a_config_json_changes_nothing_for_an_adapter_that_generates(daemon, tiny, tmp_path):
    folder = shutil.copytree(tiny.adapter("talker", FAMILY), tmp_path / "talker")
    before = import_path(daemon, "plain", folder)
    (folder / "config.json").write_text('{"eos_token_id": 7, "is_causal": false}')
    after = import_path(daemon, "plain", folder)
    assert (after["digest"], after["file_bytes"]) == (before["digest"], before["file_bytes"])


def test_an_older_pooling_file_with_a_bom_is_the_same_version(daemon, tmp_path):
    switches = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    folder = changed(tmp_path, "mean", POOLING, None)
    (folder / POOLING).write_text(json.dumps(switches, indent=2), "utf-8-sig", newline="\r\n")
    results = [import_path(daemon, "old", source) for source in (HEAD_ADAPTERS["mean"], folder)]
    assert results[0]["digest"] == results[1]["digest"]


def test_a_reranker_that_reads_messages_gets_a_query_and_a_document(daemon, tmp_path):
    change = {"modality_config": {"text": {}, "message": {}}}
    import_path(daemon, "pairs", changed(tmp_path, "reranker", "sentence_bert_config.json", change))
    body = {"model": "pairs", "text_1": "a", "text_2": "b"}
    (scored,) = daemon.post("/score", body).ok()["data"]
    text = "<|begin|><|start|>query\na<|end|>\n<|start|>document\nb<|end|>\n"
    body = {"model": "pairs", "prompt": text, "add_special_tokens": False}
    body = {"model": "pairs", "input": daemon.post("/tokenize", body).ok()["tokens"]}
    assert daemon.post("/classify", body).ok()["data"][0]["probs"] == pytest.approx(
        [scored["score"]], abs=F32_TOLERANCE
    )


POOLING = "1_Pooling/config.json"
DENSE = [{"type": f"sentence_transformers.models.{n}"} for n in ("Transformer", "Dense")]

# fmt: off
REFUSED = [
    ("last", "config.json", {"is_causal": False}, "bidirectional"),
    ("tickets", "config.json", {"use_bidirectional_attention": True}, "bidirectional"),
    ("last", "adapter_config.json", {"task_type": "FEATURE_EXTRACTION",
        "auto_mapping": {"base_model_class": "LlamaBiModel"}}, "bidirectional"),
    ("mean", POOLING, {"pooling_mode": "cls"}, "bidirectional"),
    ("mean", POOLING, {"pooling_mode": "max"}, "pools by max"),
    ("mean", POOLING, {"pooling_mode": ["mean", "max"]}, "one way of pooling"),
    ("mean", POOLING, {"include_prompt": False}, "include_prompt"),
    ("mean", POOLING, None, "1_Pooling/config.json is missing"),
    ("chatty", "modules.json", DENSE, "module 1 is sentence_transformers.models.Dense"),
    ("chatty", "sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
    ("reranker", "config_sentence_transformers.json", {"activation_fn": "torch.nn.Tanh"}, "Tanh"),
    ("tickets", "config.json", {"id2label": {"0": "a"}}, "names 1 label, but the classifier has 3"),
    ("tickets", "config.json", {"problem_type": "ranking"}, "problem_type"),
    ("tickets", "config.json", [], "config.json must hold a JSON object"),
    ("tickets", "adapter_config.json", {"task_type": "TOKEN_CLS"}, "TOKEN_CLS"),
    ("last", "adapter_config.json", {"task_type": "SEQ_CLS"}, "score.weight is missing"),
]
# fmt: on


def refusal(daemon, folder, **arguments):
    job = admin(daemon, "imports", path=str(folder), dry_run=True, **arguments)
    job = daemon.get(f"/admin/import?id={job['id']}&wait_s=60").ok()
    assert job["state"] == "failed", job
    return job["error"]["message"]


def test_what_would_change_the_output_is_refused_by_name(daemon, tmp_path):
    for number, (name, file, change, words) in enumerate(REFUSED):
        assert words in refusal(daemon, changed(tmp_path / str(number), name, file, change))
    assert "has 3 outputs" in refusal(daemon, HEAD_ADAPTERS["tickets"], labels=["a", "b"])
    assert "label 1 must be" in refusal(daemon, HEAD_ADAPTERS["tickets"], labels=["a", "", "c"])
    assert "for a classifier" in refusal(daemon, HEAD_ADAPTERS["last"], labels=["a"])


def test_a_mixtures_adapter_is_the_same_with_the_names_of_auto_model(tiny, serve, tmp_path):
    """PEFT saved this one, with factors for fused experts."""
    daemon = serve(tiny.model("qwen3-moe"))
    digests = set()
    for prefix in b'"base_model.model.model.', b'      "base_model.model.':
        folder = shutil.copytree(
            SAVED_HEADS.parent / "qwen3-moe-adapter", tmp_path / str(len(digests))
        )
        config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"task_type": "FEATURE_EXTRACTION"})
        )
        assert b"experts.base_layer." in weights.read_bytes()
        weights.write_bytes(weights.read_bytes().replace(b'"base_model.model.model.', prefix))
        digests.add(import_path(daemon, "experts", folder)["digest"])
    assert len(digests) == 1


def test_the_hub_gives_a_heads_files_and_no_config_json_to_others(tiny, serve, hub, tmp_path):
    talker = shutil.copytree(tiny.adapter("talker", FAMILY), tmp_path / "talker")
    (talker / "config.json").write_text("{}")
    daemon = serve(tiny.model(FAMILY), environment=hub.environment(tmp_path / "cache"))
    sources = {"talker": talker} | {name: HEAD_ADAPTERS[name] for name in ("mean", "tickets")}
    for name, folder in sources.items():
        hub.publish(f"acme/{name}", folder)
        fetched = Loractl(daemon).json("check", f"acme/{name}")
        assert fetched["digest"] == import_path(daemon, name, folder)["digest"]
        assert ("config.json" in hub.downloads()) == (name == "tickets")
