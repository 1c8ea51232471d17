"""Several trainers. This process is the first, and the others follow it."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from saltus.engine import Engine
from saltus.engine.distributed.sharded import ShardedEngine
from saltus.recipe.schema import BoundObjective, TrainSettings
from saltus.train import shards
from saltus.train.cluster.starting import LOOPBACK
from saltus.train.learner import Batch, Learner

Load = Callable[..., Engine]
"""Loads an engine, given its class. It is sent to the other ranks."""


@contextmanager
def process_group(**place: Any) -> Iterator[None]:
    """Join the process group at `place`, or else at the one that torchrun's variables give."""
    if torch.cuda.is_available() and not place:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(hours=2), **place)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def stay_on_loopback(host: str) -> None:
    """Keep gloo on loopback if Ray is there. It would listen on the address of the machine's name."""
    if host == LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def share(load: Load | None) -> Load | None:
    """Broadcast the leader's `load` to every rank. It is `None` if there is nothing to train."""
    distributed.broadcast_object_list(message := [load], 0, device=torch.device("cpu"))
    return message[0]


def join(load: Load) -> ShardedEngine:
    engine = load(ShardedEngine)
    assert isinstance(engine, ShardedEngine)

    def begin(objective: BoundObjective, settings: TrainSettings) -> None:
        shard = _Shard(engine, objective.build(), settings)
        engine.ranks.commands |= {"step": shard.step, "save": shard.save, "resume": shard.restore}

    engine.ranks.commands["begin"] = begin
    return engine


def follow(**place: Any) -> None:
    with process_group(**place):
        if load := share(None):
            join(load).ranks.follow()


def follow_launched() -> None:
    """torchrun passes a signal to every rank, and the leader needs the others to save."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    follow()


class Trainer:
    """A follower on one of Ray's workers."""

    def __init__(self, home: str | None) -> None:
        os.environ.update({"HOME": home} if home else {})

    def follow(self, host: str, port: int, rank: int, count: int) -> None:
        stay_on_loopback(host)
        follow(store=distributed.TCPStore(host, port), rank=rank, world_size=count)


class Leader(Learner):
    """The learner on rank 0. Every rank takes each step, on its own shard."""

    engine: ShardedEngine

    def begin(self, objective: BoundObjective) -> None:
        self.engine.ranks.call("begin", objective, self.settings)

    def step(self, minibatch: Batch, progress: float) -> dict[str, float]:
        self.before_step()  # An interrupt part way would leave the ranks out of step.
        return self.engine.ranks.call("step", minibatch, progress)

    def save(self, folder: Path) -> None:
        self.engine.ranks.call("save", folder.resolve())

    def restore(self, folder: Path) -> None:
        self.engine.ranks.call("resume", folder.resolve())


class _Shard(Learner):
    engine: ShardedEngine

    def save(self, folder: Path) -> None:
        shards.save(self._spread(self.state()), folder / shards.FOLDER, self.engine.ranks.group)

    def restore(self, folder: Path) -> None:
        if (folder / shards.FOLDER).is_dir():
            state = self.blank_state(shards.keys_in(folder / shards.FOLDER))
            shards.load(self._spread(state), folder / shards.FOLDER, self.engine.ranks.group)
        else:
            state = {
                key: self.engine.shard_of(key.partition("/")[2], whole) if whole.ndim else whole
                for key, whole in self.read_state(folder).items()
            }
        self.take_state(state)

    def _spread(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            key: self.engine.spread(key.partition("/")[2], tensor) if tensor.ndim else tensor
            for key, tensor in state.items()
        }
