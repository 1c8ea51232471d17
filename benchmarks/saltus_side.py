"""One timed Saltus update. Leaves the adapter, the episodes and the gradient for TRL's side to repeat."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from workloads import (
    LEARNING_RATE,
    LORA_RANK,
    MODEL,
    NO_CLIPPING,
    WORKLOADS,
    Workload,
    advantage,
    best_time,
    peak_megabytes,
)

from saltus import Call, Episode, logs
from saltus.credit import Credit
from saltus.engine import Engine, tree
from saltus.engine.cpu import kernels
from saltus.engine.cpu.cpu_threads import THREADS
from saltus.engine.scoring import context_of
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.objectives.objective import Objective, Term
from saltus.objectives.terms import clipped
from saltus.recipe.environments import BoundEnv
from saltus.recipe.kinds import BoundAgent
from saltus.recipe.schema import TrainSettings
from saltus.rollout import Arena, RolloutSettings
from saltus.train.learner import Learner
from saltus.train.sources.base import plan_groups
from saltus.train.tasks import TaskOrder, load_tasks


@dataclass
class Trainer:
    """The parts of `saltus train` that make an update."""

    engine: Engine
    workload: Workload

    def __post_init__(self) -> None:
        make_env = BoundEnv(self.workload.env).build()
        limits = RolloutSettings(
            temperature=self.workload.temperature, reply_tokens=self.workload.reply_tokens
        )
        self.arena = Arena(self.engine, make_env, BoundAgent(self.workload.agent).build(), limits)
        self.tasks = load_tasks(make_env, 60).splits["train"]
        settings = TrainSettings(learning_rate=LEARNING_RATE, max_grad_norm=NO_CLIPPING)
        self.learner = Learner(self.engine, Objective([Term(clipped)]), settings)

    def sample(self, tasks: int, group_size: int, seed: int = 0) -> list[Episode]:
        return self.arena.play(plan_groups(TaskOrder(self.tasks, seed), range(tasks), group_size, 1))

    def learn(self, episodes: Sequence[Episode]) -> None:
        self.learner.learn([(e, Credit(np.full(len(e.steps), advantage(n)))) for n, e in enumerate(episodes)])

    def warm_up(self) -> None:
        """Pay for what a process does only once, then forget every token."""
        self.learn(self.sample(1, 2, seed=1))
        self.engine.kv_cache.clear()
        self.engine.network.computed = 0


def load(workload: Workload, deterministic: bool = False, **settings: Any) -> Trainer:
    model = ModelSettings(name=MODEL, lora_rank=LORA_RANK, **workload.model)
    return Trainer(
        Engine.load(model, EngineSettings(**{"device": "cpu", **settings}), deterministic=deterministic),
        workload,
    )


def calls_of(episodes: Sequence[Episode]) -> list[Call]:
    return [call for episode in episodes for step in episode.steps for call in step.calls if call.scored]


def necessary_flops(engine: Engine, calls: Sequence[Call]) -> float:
    """Count the FLOPs that training cannot avoid: each distinct token once, attending to its own path."""
    config, packed = engine.network.config, tree.pack(map(context_of, calls))
    trained = [
        layer for layer in engine.network.decoder.layers if any(w.requires_grad for w in layer.parameters())
    ]
    weights = [weight for layer in trained for weight in layer.parameters() if weight.dim() == 2]
    # Forward, the gradient of the input, and for weights that train the gradient of the weights.
    per_token = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights)
    pairs = sum(sum(range(start + 1, len(path) + 1)) for path, start in packed.chains)
    free = {call.prompt + call.reply[:i] for call in calls if not call.choices for i in call.scored}
    attention = 12 * config.hidden_size * len(trained) * pairs
    return per_token * len(packed.tokens) + attention + 4 * engine.network.head.weight.numel() * len(free)


def product_rates(size: int = 2048) -> dict[str, float]:
    """This machine's float32 operations a second on large square matrices, at best."""
    THREADS.limit()  # All of them, whatever the load was a moment ago.
    a, b = torch.randn(2, size, size)
    ways = {"torch.mm": lambda: a @ b, "fastest": lambda: kernels.product(a, b)}
    rates = {name: 2 * size**3 / best_time(way) for name, way in ways.items()}
    return rates | {"fastest": max(rates.values())}


def main(name: str, folder: Path, scale: int) -> None:
    workload = WORKLOADS[name]
    trainer = load(workload)
    engine, gradient = trainer.engine, {}
    trainer.warm_up()
    engine.save(folder / "adapter")
    trainer.learner.before_step = lambda: gradient.update({n: w.grad for n, w in engine.parameters.items()})
    start = time.perf_counter()
    episodes = trainer.sample(workload.tasks * scale, workload.group_size)
    sampled, sampling_tokens = time.perf_counter(), engine.network.computed
    trainer.learn(episodes)
    end, calls = time.perf_counter(), calls_of(episodes)
    result = {
        "sampling": sampled - start,
        "training": end - sampled,
        "megabytes": peak_megabytes(),
        "sampling_tokens": sampling_tokens,
        "training_tokens": engine.network.computed - sampling_tokens,
        "logical_tokens": sum(len(call.prompt + call.reply) for call in calls),
        "reply_tokens": sum(len(call.reply) for call in calls) / len(calls),
        "episodes": len(episodes),
        "flops": necessary_flops(engine, calls),
        "rates": product_rates(),
        "threads": torch.get_num_threads(),
    }
    logs.write(folder / "episodes.jsonl", episodes)
    save_file({name: part.contiguous() for name, part in gradient.items()}, folder / "gradient.safetensors")
    print(json.dumps(result))


if __name__ == "__main__":
    torch.backends.mkldnn.enabled = "without-onednn" not in sys.argv
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
