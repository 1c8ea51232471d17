"""Whole updates of an 8B model with random weights on one 80 GB card, against plain `transformers`.

Saltus plays 128 episodes of 8,000 tokens, whose cache does not fit at once. The baseline uses batched
`generate` and one row an episode, on as many episodes as its cache has room for; times are compared per
episode. `--small` runs the same code in seconds on a CPU.
"""

import argparse
import asyncio
import gc
import inspect
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from saltus import Episode, Step
from saltus.credit import Credit
from saltus.engine import Engine, tree
from saltus.engine.generation import Request
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.engine.tiny import tiny_tokenizer
from saltus.objectives.objective import Objective, Term
from saltus.objectives.terms import clipped
from saltus.train.learner import Learner
from saltus.train.settings import TrainSettings


@dataclass(frozen=True)
class Size:
    shape: dict[str, int]
    device: str
    dtype: torch.dtype
    episodes: int = 128
    baseline_episodes: int = 16
    prompt: int = 1000
    turns: int = 10
    observation: int = 650
    reply: int = 50
    cache_tokens: int | None = None

    def tokens(self, count: int, *names: object) -> tuple[int, ...]:
        return tuple(random.Random(str(names)).choices(range(5, self.shape["vocab_size"]), k=count))

    def observe(self, episode: int, turn: int) -> tuple[int, ...]:
        """A group of 8 shares its prompt, and nothing after it."""
        return (() if turn else self.tokens(self.prompt, episode // 8)) + self.tokens(
            self.observation, episode, turn
        )


def shape(width: int, inner: int, layers: int, heads: int, vocabulary: int) -> dict[str, int]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    return dict(zip(names, (width, inner, layers, heads, vocabulary), strict=True)) | {
        "num_key_value_heads": heads // 4
    }


LARGE = Size(shape(4096, 12288, 36, 32, 151_936), "cuda", torch.bfloat16)
SMALL = Size(shape(64, 128, 2, 4, 1000), "cpu", torch.float32, 16, 4, 40, 3, 20, 5, cache_tokens=400)


def random_model(size: Size) -> Any:
    with torch.device(size.device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **size.shape), dtype=size.dtype)


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def run_saltus(size: Size, updates: int) -> dict[str, Any]:
    settings = EngineSettings(device=size.device, cache_tokens=size.cache_tokens)
    engine = Engine(random_model(size), tiny_tokenizer(), ModelSettings(), settings)
    learner = Learner(engine, Objective([Term(clipped)]), TrainSettings(learning_rate=1e-6))

    async def play(number: int) -> Episode:
        steps: list[Step] = []
        seen: tuple[int, ...] = ()
        with engine.stream() as stream:
            for turn in range(size.turns):
                prompt = seen + size.observe(number, turn)
                call = await engine.sample(
                    Request(prompt, number * size.turns + turn, size.reply, stream=stream)
                )
                seen = call.prompt + call.reply
                steps.append(Step("", "", 0.0, calls=(call,)))
        return Episode(str(number // 8), tuple(steps))

    async def play_all() -> list[Episode]:
        return await asyncio.gather(*map(play, range(size.episodes)))

    for _ in range(updates):  # The first also compiles.
        episodes, sampling = timed(engine.run, play_all())
        metrics, training = timed(learner.learn, [(e, Credit(np.ones(size.turns))) for e in episodes])
        print(
            f"Saltus, {size.episodes} episodes: sampling {sampling:.1f} s, training {training:.1f} s",
            flush=True,
        )
    return {
        "saltus_seconds_an_episode": (sampling + training) / size.episodes,
        "distinct_tokens": len(tree.pack(episode.steps[-1].calls[0].prompt for episode in episodes).tokens),
        "cache_tokens": engine.budgets.cache_tokens,
        "flex_attention": engine.network.uses_flex,
        "logprob_gap": metrics["logprob_gap"],
    }


def run_rows(size: Size, updates: int) -> float:
    model = get_peft_model(random_model(size), LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True
    )
    scored: list[int] = []

    def sample() -> torch.Tensor:
        rows = torch.empty(size.baseline_episodes, 0, dtype=torch.long, device=size.device)
        cache = DynamicCache(config=model.config)  # Kept between turns, so that no history is read twice.
        keyword = (
            "cache"
            if "cache" in inspect.signature(model.get_base_model().forward).parameters
            else "past_key_values"
        )
        scored.clear()
        for turn in range(size.turns):
            seen = torch.tensor(
                [size.observe(number, turn) for number in range(len(rows))], device=size.device
            )
            rows = torch.cat([rows, seen], dim=1)
            scored.extend(range(rows.shape[1], rows.shape[1] + size.reply))
            inputs = {"input_ids": rows, "attention_mask": torch.ones_like(rows), keyword: cache}
            rows = model.eval().generate(**inputs, do_sample=True, top_k=0, max_new_tokens=size.reply)
        return rows

    def learn(rows: torch.Tensor) -> None:
        at = torch.tensor(scored, device=size.device)
        for row in rows:
            logits = model.train()(input_ids=row[None], logits_to_keep=at - 1, use_cache=False).logits[0]
            (torch.nn.functional.cross_entropy(logits.float(), row[at]) / len(rows)).backward()
        optimizer.step()

    for _ in range(updates):
        rows, sampling = timed(sample)
        _, training = timed(learn, rows)
        print(f"Rows, {len(rows)} episodes: sampling {sampling:.1f} s, training {training:.1f} s", flush=True)
    return (sampling + training) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--updates", type=int, default=2)
    arguments = parser.parse_args()
    if not (arguments.small or torch.cuda.is_available()):
        parser.error("there is no CUDA device; --small runs on a CPU")
    size = SMALL if arguments.small else LARGE
    result = run_saltus(size, arguments.updates)
    if result["logprob_gap"] > 0.1 or result["flex_attention"] == arguments.small:
        raise SystemExit(f"the sampler and the trainer disagree, or FlexAttention fell back: {result}")
    gc.collect()
    torch.cuda.empty_cache()
    print(
        json.dumps(
            result | {"speedup": run_rows(size, arguments.updates) / result["saltus_seconds_an_episode"]}
        )
    )


if __name__ == "__main__":
    main()
