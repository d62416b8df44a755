"""Trains an adapter to use long words, with lorad sampling. `make demo-training` runs this.

python -m docs.demo.reinforce build/lorad reward.png

TRL's AsyncGRPOTrainer needs a GPU for its attention. So the gradient step is written out here, and
every request to lorad is made by that trainer's own client code, in the trainer's order.
"""

import asyncio
import secrets
import socket
import sys
import tempfile
from typing import Any

import aiohttp
import torch
from accelerate import Accelerator
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_config import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, save_lora_adapter, select_adapter_sync

from docs.demo.demo import MODEL, running

PROMPT = "The weather today is"
STEPS, SAMPLES, REPLY_TOKENS = 30, 8, 4
TEMPERATURE = 0.8
LEARNING_RATE = 2e-3
TOLERANCE = 1e-3  # between the trainer's log-probabilities and lorad's, both in f32


def reward(text: str) -> float:
    """Letters for each token that a reply may have."""
    return sum(map(str.isalpha, text)) / REPLY_TOKENS


def new_policy() -> Any:
    """Upper layers only, so that the backward pass stops early."""
    layers = list(range(22, 30))
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_alpha=16,
        target_modules=["v_proj", "up_proj", "down_proj"],
        layers_to_transform=layers,
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), lora)


def logprobs_of(policy: Any, prompt: list[int], replies: list[list[int]]) -> list[torch.Tensor]:
    """Of each reply's tokens, at the sampling temperature."""
    tokens = torch.tensor([prompt + reply + [0] * (REPLY_TOKENS - len(reply)) for reply in replies])
    logits = policy(tokens[:, :-1], logits_to_keep=REPLY_TOKENS, use_cache=False).logits
    picked = (logits / TEMPERATURE).log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])
    return [row[: len(reply), 0] for row, reply in zip(picked, replies, strict=True)]


class Server:
    """lorad, as TRL sees it."""

    def __init__(self, url: str, folder: str, policy: Any, tokenizer: Any) -> None:
        self.policy, self.folder = policy, folder
        self.config = AsyncGRPOConfig(
            output_dir=folder,
            use_cpu=True,
            vllm_server_base_url=url,
            temperature=TEMPERATURE,
            max_completion_length=REPLY_TOKENS,
            max_staleness=2,
        )
        self.accelerator = Accelerator(cpu=True)
        self.client = AsyncVLLMClient(url)
        if not select_adapter_sync(self.client.get_server_info(), policy, self.config):
            sys.exit("TRL would send whole weights to this server")
        self.version = torch.multiprocessing.Value("i", 0)
        unused = ["rollout_buffer", "token_allowance", "heartbeat_value", "failed_event"]
        unused += ["exception_info_queue", "metrics_queue"]
        self.rollouts = AsyncRolloutLoop(
            config=self.config,
            model_name=MODEL,
            lora_name="policy",
            dataset=[],
            reward_funcs=[reward],
            processing_class=tokenizer,
            eos_token_ids=[tokenizer.eos_token_id],
            model_version_value=self.version,
            **dict.fromkeys(unused),
        )

    def push(self) -> None:
        self.version.value += 1
        name = f"policy-v{self.version.value}"
        self.client.pause()
        save_lora_adapter(self.policy, self.accelerator, "default", f"{self.folder}/adapter")
        self.client.load_lora_adapter(name, f"{self.folder}/adapter")
        self.client.resume()
        if (stale := self.version.value - self.config.max_staleness - 1) > 0:
            self.client.unload_lora_adapter(f"policy-v{stale}")

    async def sample(self, prompt: list[int]) -> list[Any]:
        async with aiohttp.ClientSession() as self.rollouts.session:
            turns = [self.rollouts.generate_one_turn(prompt) for _ in range(SAMPLES)]
            return await asyncio.gather(*turns)


def train(server: Server, tokenizer: Any) -> tuple[list[float], float]:
    """Returns each step's mean reward, and the largest difference in a log-probability."""
    prompt = tokenizer.encode(PROMPT)
    weights = [weight for weight in server.policy.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE)
    means, worst = [], 0.0
    for step in range(1, STEPS + 1):
        server.push()
        turns = asyncio.run(server.sample(prompt))
        texts = [tokenizer.decode(turn.output_ids, skip_special_tokens=True) for turn in turns]
        rewards = torch.tensor([reward(text) for text in texts])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

        ours = logprobs_of(server.policy, prompt, [turn.output_ids for turn in turns])
        loss = -(advantages * torch.stack([each.sum() for each in ours])).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

        lorads = torch.tensor([value for turn in turns for value in turn.output_log_probs])
        difference = (torch.cat(ours).detach() - lorads).abs().max().item()
        worst = max(worst, difference)
        means.append(rewards.mean().item())
        print(
            f"{step:3}  reward {means[-1]:5.2f}  off by {difference:.0e}  {texts[0]!r}", flush=True
        )
    return means, worst


def plot(means: list[float], path: str) -> None:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(means) + 1), means, color="#0b7a55", marker="o", markersize=3)
    axes.set(xlabel="step", ylabel="letters per token", ylim=(0, None))
    axes.set_title(f"Mean reward of {SAMPLES} replies sampled by lorad", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit("usage: python -m docs.demo.reinforce PATH-TO-LORAD PLOT.png")
    key, address = secrets.token_hex(), f"127.0.0.1:{free_port()}"
    options = ["--model", MODEL, "--device", "cpu", "--dtype", "f32", "--log-level", "warning"]
    options += ["--listen", address, "--admin-key", key, "--logprobs-mode", "processed_logprobs"]
    with running(sys.argv[1], options), tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        server = Server(f"http://trl:{key}@{address}", folder, new_policy(), tokenizer)
        means, worst = train(server, tokenizer)
    plot(means, sys.argv[2])
    print(f"The plot is {sys.argv[2]}.")
    first, last = sum(means[:5]) / 5, sum(means[-5:]) / 5
    print(f"The reward went from {first:.2f} in the first five steps to {last:.2f} in the last.")
    print(f"The trainer's log-probabilities were within {worst:.1e} of lorad's.")
    if not worst <= TOLERANCE or last < 1.25 * first:
        sys.exit("the log-probabilities must agree, and the reward must rise by a quarter")


if __name__ == "__main__":
    main()
