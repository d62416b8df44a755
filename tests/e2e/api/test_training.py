"""What a training loop calls: log-probability modes, tokens in and out, loads and pauses."""

import base64
import json
import re

import numpy as np
import pytest

from tests.oracle.cases import F32_TOLERANCE, read_expected
from tests.support.answers import cached_tokens
from tests.support.daemon import Daemon, concurrently
from tests.support.loractl import held_request, serves

GENERATE = "/inference/v1/generate"
ADMIN_KEY = "root:key"  # A password may hold a colon.
STEPS = ["/pause?mode=keep&clear_cache=false", "/resume", "/reset_prefix_cache"]


@pytest.fixture(scope="module")
def daemon(tiny):
    flags = ["--logprobs-mode", "processed_logprobs", "--listen", "127.0.0.1:0"]
    flags += ["--admin-key", ADMIN_KEY, "--api-key", "client"]
    flags += ["--override-generation-config", '{"top_k": 1}']
    with Daemon(tiny.model(), *flags, adapters=tiny.adapters("a")) as running:
        yield running


@pytest.fixture(scope="module")
def recorded(tiny):
    return read_expected("modes", [tiny.model(), tiny.adapter("a")])["a"]


def generate(daemon, prompt, model="a", outer=None, **sampling):
    body = {"model": model, "token_ids": prompt, "sampling_params": sampling}
    return daemon.post(GENERATE, body | (outer or {}))


def load(daemon, name, folder, route="/v1/load_lora_adapter"):
    return daemon.post(route, {"lora_name": name, "lora_path": str(folder)})


def expected_scores(recorded, case, mode):
    """By id, likeliest first."""
    logits = recorded["raw_logits"] if mode.startswith("raw") else case["processed_logits"]
    shift = np.logaddexp.reduce(list(logits.values())) if mode.endswith("logprobs") else 0
    return {int(id): logits[id] - shift for id in sorted(logits, key=logits.get, reverse=True)}


@pytest.mark.parametrize(
    "mode", ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
)
def test_each_mode_reports_what_transformers_computes(daemon, serve, tiny, recorded, mode):
    if mode != "processed_logprobs":
        daemon = serve(tiny.model(), "--logprobs-mode", mode, adapters=tiny.adapters("a"))
    info = daemon.get("/server_info?config_format=json").ok()["vllm_config"]
    assert info["model_config"]["logprobs_mode"] == mode
    prompt = recorded["prompt"]
    for case in recorded["cases"]:
        scores = expected_scores(recorded, case, mode)
        likeliest = list(scores)[:8]
        asked = {"top_k": 0, "max_tokens": 1, "logprobs": 8, "n": 4, "seed": 1} | case["sampling"]
        for choice in generate(daemon, prompt, **asked).ok()["choices"]:
            [id], [entry] = choice["token_ids"], choice["logprobs"]["content"]
            tops = entry.pop("top_logprobs")
            assert tops[0] == entry
            assert entry["token"] == f"token_id:{id}", "prime-rl's client demands it"
            assert [top["token_id"] for top in tops] == [id, *(t for t in likeliest if t != id)]
            for top in tops:
                token = top["token_id"]
                assert top["logprob"] == pytest.approx(scores[token], abs=F32_TOLERANCE)
                assert top["rank"] == (likeliest.index(token) + 1 if token in likeliest else None)

        reply = daemon.complete(prompt, model="a", return_tokens_as_token_ids=True, **asked)
        [tops] = reply["choices"][0]["logprobs"]["top_logprobs"]
        tops = {int(name.removeprefix("token_id:")): value for name, value in tops.items()}
        assert list(tops)[:8] == likeliest
        assert tops == pytest.approx({id: scores[id] for id in tops}, abs=F32_TOLERANCE)

    # A prompt's tokens are not sampled, so nothing is applied to them.
    likeliest, score = next(
        iter(expected_scores(recorded, None, "raw_" + mode.split("_")[1]).items())
    )
    sampling = {"max_tokens": 1, "prompt_logprobs": 0, "temperature": 0.5, "top_k": 2}
    entries = generate(daemon, [*prompt, likeliest], **sampling).ok()["prompt_logprobs"]
    *before, last = (value["logprob"] for entry in entries[1:] for value in entry.values())
    assert last == pytest.approx(score, abs=F32_TOLERANCE)
    if mode.endswith("logits"):
        assert before == pytest.approx(recorded["prompt_logits"], abs=F32_TOLERANCE)

    parameters = {"max_new_tokens": 1, "details": True, "top_k": 1, "do_sample": True}
    lorax = daemon.post("/generate", {"inputs": "Hi", "parameters": parameters}).ok()
    assert lorax["details"]["tokens"][0]["logprob"] == 0, "LoRAX's routes have their own mode"


def test_tokens_come_out_as_a_completions_do_whole_or_streamed(daemon):
    sampling = {"seed": 5, "top_k": 9, "max_tokens": 5, "ignore_eos": True, "logprobs": 0}
    wanted = {"return_token_ids": True, "return_weight_versions": True}
    [completed] = daemon.complete([7, 8], model="a", temperature=1, **sampling | wanted)["choices"]
    reply = generate(daemon, [7, 8], outer={"request_id": "mine"} | wanted, **sampling).ok()
    [choice] = reply["choices"]
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("mine", [7, 8])
    assert (reply["usage"]["completion_tokens"], choice["finish_reason"]) == (5, "length")
    assert choice["token_ids"] == completed["token_ids"] and "text" not in choice
    spans = [{"version": "a@1", "start": 0, "end": 5}]
    assert choice["weight_versions"] == completed["weight_versions"] == spans

    body = {"model": "a", "token_ids": [7, 8], "sampling_params": sampling, "output_mode": "text"}
    with daemon.stream(GENERATE, body) as call:
        pieces = [frame["choices"][0] for frame in call.events()]
    assert [id for piece in pieces for id in piece["token_ids"]] == choice["token_ids"]
    assert "".join(piece["text"] for piece in pieces) == completed["text"]
    assert [piece.get("weight_versions") for piece in pieces] == [None] * 4 + [spans]

    stop = choice["token_ids"][0]
    [stopped] = generate(daemon, [7, 8], stop_token_ids=[stop], **sampling).ok()["choices"]
    assert (stopped["token_ids"], stopped["stop_reason"]) == ([stop], stop)


def test_tokens_take_no_default_that_the_trainer_does_not_know_of(daemon):
    reply = generate(daemon, [7], model=None, logprobs=3, min_tokens=20, stop="e", seed=1).ok()
    [choice] = reply["choices"]
    assert len(choice["token_ids"]) >= 20, "a completion's would end after 16"
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) >= 3, "top_k is not 1"
    assert choice["weight_versions"][0]["version"] == "base"


def test_a_limit_past_the_context_ends_the_reply_there(serve, tiny):
    daemon = serve(tiny.model(), "--max-model-len", 32)
    [choice] = generate(daemon, [7] * 30, None, max_tokens=9, ignore_eos=True).ok()["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (2, "length")


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": "text"}, "token_ids"),
        ({"token_ids": [[1]]}, "token_ids"),
        ({"token_ids": [10**6]}, "token_ids"),
        ({"sampling_params": None}, "sampling_params"),
        ({"sampling_params": {"top_p": 2}}, "top_p"),
        ({"sampling_params": {"trace_decode_token_ids": [1]}}, "trace_decode_token_ids"),
        ({"features": {"mm_hashes": {}}}, "features"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        ({"output_mode": "derender"}, "output_mode"),
    ],
)
def test_a_bad_body_of_tokens_is_refused_by_its_field(daemon, change, field):
    reply = generate(daemon, [1], outer=change)
    assert (reply.status, reply.json()["error"]["param"]) == (400, field)


def test_a_pause_holds_nobody_up_and_a_running_request_keeps_its_version(daemon, plain, peft):
    assert load(daemon, "policy", plain["r1"], "/load_lora_adapter").ok()["version"] == "policy@1"
    case = peft["r1"]["cases"][1]
    with held_request(daemon, "policy", case) as running:
        assert daemon.post("/pause").ok() == {"status": "paused"}  # In vLLM this aborts.
    assert running["token_ids"] == [top[0] for top in case["top_tokens"]]

    body = {"model": "policy", "token_ids": [1], "sampling_params": {"max_tokens": 200}}
    body["sampling_params"]["ignore_eos"] = True
    with daemon.stream(GENERATE, body) as call:
        frames = call.events()
        next(frames)
        reply = load(daemon, "policy", plain["r16"], "/skyrl/v1/load_lora_adapter")
        *_, last = frames
    assert reply.ok() == {"status": "ok", "lora_name": "policy", "version": "policy@2"}
    assert reply.headers["X-Lorad-Adapter"] == "policy@2"
    assert last["choices"][0]["weight_versions"] == [
        {"version": "policy@1", "start": 0, "end": 200}
    ]
    assert serves(daemon, "policy", peft["r16"])
    assert daemon.post("/resume").ok() == {"status": "resumed"}
    assert daemon.post("/pause?mode=kep").status == 400


def test_arts_steps_become_versions(daemon, plain, peft):
    steps = {0: "r1", 1: "r16", 5: "r1", 6: "r1"}
    for step, adapter in steps.items():
        version = f"art@{step}" if step else "art-step-0@1"
        assert load(daemon, f"art@{step}", plain[adapter]).text.endswith(f" It is {version}.")
    assert all(serves(daemon, f"art@{step}", peft[adapter]) for step, adapter in steps.items())
    assert load(daemon, "art@5", plain["r16"]).status == 409
    assert load(daemon, "art@x", plain["r16"]).status == 400

    def unload(name):
        assert daemon.post("/v1/unload_lora_adapter", {"lora_name": name}).status == 200
        assert generate(daemon, [1], name).status == 404

    # A run ends by unloading every step at once, so the live one may come first.
    unload("art@6")
    [choice] = generate(daemon, [1], "art", max_tokens=1).ok()["choices"]
    assert choice["weight_versions"][0]["version"] == "art@5"
    unload("art@5")
    assert load(daemon, "art@7", plain["r1"]).status == 200
    concurrently(unload, ["art@7", "art@1", "art@0"])
    assert generate(daemon, [1], "art").status == 404


def test_a_reset_hides_every_cached_prefix(daemon):
    def cached():
        return cached_tokens(generate(daemon, list(range(40, 240)), max_tokens=1).ok())

    assert cached() == 0 < cached()
    assert daemon.post("/reset_prefix_cache?reset_running_requests=false").ok() == {"success": True}
    assert cached() == 0 < cached()


def test_server_info_lets_trl_send_adapters(daemon):
    config = daemon.get("/server_info?config_format=json").ok()["vllm_config"]
    assert config["lora_config"]["max_lora_rank"] == 512
    assert config["lora_config"]["max_loras"] > 1000
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["model_config"]["dtype"] == "torch.float32"
    assert json.loads(daemon.get("/server_info").ok()["vllm_config"]) == config
    assert daemon.get("/get_world_size").ok() == {"world_size": 1}
    [tokens] = re.findall(r'kv_cache_size_tokens="(\d+)"', daemon.get("/metrics").text)
    assert int(tokens) >= config["model_config"]["max_model_len"]


def test_only_an_administrator_may_call_them_and_the_key_may_be_in_the_url(daemon):
    def password(key):
        return {"Authorization": "Basic " + base64.b64encode(f"trl:{key}".encode()).decode()}

    anyone = daemon.tcp()
    routes = [("POST", route) for route in STEPS] + [("GET", "/server_info"), ("GET", "/is_paused")]
    for method, route in routes:
        assert anyone.request(method, route, headers=password(ADMIN_KEY)).status == 200
    for method, route in [
        *routes,
        ("POST", "/load_lora_adapter"),
        ("POST", "/skyrl/v1/load_lora_adapter"),
    ]:
        assert anyone.request(method, route).status == 401
        assert anyone.request(method, route, headers=password("root")).status == 401
        assert daemon.tcp("client").request(method, route).status == 403
    for garbled in "Basic ", "Basic ====", "Basic !", "Basic bm8gY29sb24=":
        assert anyone.post("/pause", headers={"Authorization": garbled}).status == 401
    assert generate(daemon.tcp("client"), [1], max_tokens=1).status == 200
    assert generate(anyone, [1], max_tokens=1).status == 401


def test_whole_weights_and_sleep_are_refused_by_name(daemon):
    reasons = {"/update_weights": "LoRA", "/init_weight_transfer_engine": "LoRA"}
    reasons |= {"/sleep": "never sleeps", "/wake_up": "never sleeps"}
    reasons |= {"/art/in_flight_lora_update": "stays on its version"}
    for route, reason in reasons.items():
        error = daemon.post(route, {}).json()["error"]
        assert error["code"] == 400
        assert (
            error["message"].startswith(f"{route} is not supported") and reason in error["message"]
        )
    reply = daemon.post("/skyrl/v1/load_lora_adapter", {"lora_name": "x", "in_memory": True})
    assert (reply.status, reply.json()["error"]["param"]) == (400, "in_memory")
