"""lorad and llama-server behind one interface. Each is asked over a Unix socket, in token ids."""

import json
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tests.support.daemon import BASE, Call, Daemon, UnixConnection, wait_until

TOP_TOKENS = 20
PATIENCE_S = 900  # A build without vector instructions takes minutes over a batch.


class Server(Protocol):
    """An adapter is an index, and None is the base."""

    def generate(self, prompt: list[int], tokens: int, adapter: int | None) -> None: ...

    def likeliest(self, prompt: list[int], adapter: int | None) -> dict[int, float]:
        """The log-probabilities of the likeliest next tokens."""


def _expect_work(counts: tuple[int, int], prompt: list[int], tokens: int) -> None:
    if counts != (len(prompt), tokens):
        raise RuntimeError(f"computed and generated {counts} tokens, not {len(prompt), tokens}")


@dataclass
class Lorad:
    daemon: Daemon
    adapters: list[str]

    def _ask(self, prompt: list[int], adapter: int | None, **fields: Any) -> Any:
        model = BASE if adapter is None else self.adapters[adapter]
        return self.daemon.complete(prompt, model=model, ignore_eos=True, **fields)

    def generate(self, prompt: list[int], tokens: int, adapter: int | None) -> None:
        usage = self._ask(prompt, adapter, max_tokens=tokens)["usage"]
        computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        _expect_work((computed, usage["completion_tokens"]), prompt, tokens)

    def likeliest(self, prompt: list[int], adapter: int | None) -> dict[int, float]:
        fields = {"max_tokens": 1, "logprobs": TOP_TOKENS, "return_tokens_as_token_ids": True}
        top = self._ask(prompt, adapter, **fields)["choices"][0]["logprobs"]["top_logprobs"][0]
        return {int(token.removeprefix("token_id:")): value for token, value in top.items()}


@dataclass
class Llama:
    socket: Path
    log: Path
    adapter_count: int

    def _request(self, method: str, route: str, body: Any = None) -> Any:
        connection = UnixConnection(self.socket)
        connection.request(method, route, body and json.dumps(body))
        connection.sock.settimeout(PATIENCE_S)
        return Call(connection).reply()

    def _ask(self, prompt: list[int], adapter: int | None, **fields: Any) -> Any:
        scales = [{"id": i, "scale": float(i == adapter)} for i in range(self.adapter_count)]
        body = {"prompt": prompt, "lora": scales, "ignore_eos": True, "cache_prompt": False}
        greedy = {"temperature": 0, "top_k": 1, "samplers": ["top_k"]}
        return self._request("POST", "/completion", body | greedy | fields).ok()

    def generate(self, prompt: list[int], tokens: int, adapter: int | None) -> None:
        timings = self._ask(prompt, adapter, n_predict=tokens)["timings"]
        _expect_work((timings["prompt_n"], timings["predicted_n"]), prompt, tokens)

    def likeliest(self, prompt: list[int], adapter: int | None) -> dict[int, float]:
        reply = self._ask(prompt, adapter, n_predict=1, n_probs=TOP_TOKENS)
        top = reply["completion_probabilities"][0]["top_logprobs"]
        return {token["id"]: token["logprob"] for token in top}

    def is_ready(self) -> bool:
        with suppress(FileNotFoundError, ConnectionError):
            return bool(self._request("GET", "/health").status == 200)
        return False

    def build(self) -> dict[str, Any]:
        """Its version, and the instructions and libraries that it says it uses."""
        line = re.findall(r"system_info: .*", self.log.read_text(errors="replace"))[0]
        return {
            "version": self._request("GET", "/props").ok()["build_info"],
            "features": re.findall(r"(\w+) = 1 \|", line.partition("CPU :")[2]),
        }


@contextmanager
def serve_llama(program: Path, model: Path, adapters: list[Path], *flags: str) -> Iterator[Llama]:
    server = Llama(model.with_suffix(".sock"), model.with_suffix(".log"), len(adapters))
    command = [str(program), "--model", str(model), "--host", str(server.socket), *flags]
    command += ["--lora", ",".join(map(str, adapters)), "--lora-init-without-apply"]
    with (
        server.log.open("wb") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or server.is_ready(), "llama-server")
            if process.poll() is not None:
                raise RuntimeError(f"llama-server did not start:\n{server.log.read_text()[-2000:]}")
            yield server
        finally:
            process.kill()
