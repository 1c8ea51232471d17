"""ArCHer's critic has twin Q and V heads over turns, and learns by TD from a replay buffer."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from saltus import logs
from saltus.credit.contract import Fraction
from saltus.declarations import declare
from saltus.engine import Engine
from saltus.engine.models import image_tokens
from saltus.engine.scoring import value_query
from saltus.records import Call, Episode
from saltus.selection.resampling import resample_calls
from saltus.signals import Means
from saltus.train.critic import Critic, CriticContext
from saltus.train.learner import Batch

Q, V = slice(0, 2), slice(2, 4)


class Transition(NamedTuple):
    call: Call
    """The prompt is the state, and the reply is the action."""
    reward: float
    next_call: Call | None


@declare(gives=["lead"])
class ArcherCritic(Critic):
    """Each update takes `steps` optimiser steps, each on `turns` transitions from the replay buffer.

    The buffer keeps the newest `capacity` steps. After each step, the target network moves by `tau`.
    """

    outputs = 4

    def __init__(
        self,
        context: CriticContext,
        gamma: Fraction = 0.95,
        tau: Fraction = 0.1,
        steps: PositiveInt = 50,
        turns: PositiveInt = 256,
        capacity: PositiveInt = 100_000,
    ) -> None:
        super().__init__(context)
        self.gamma, self.tau, self.steps, self.turns, self.capacity = gamma, tau, steps, turns, capacity
        self.engine.keep_reference()  # The reference is the target network.
        self.replay_buffer: Sequence[Episode] = ()
        self._committed: Sequence[Episode] = ()  # The buffer after the last whole update, for checkpoints.

    def update(self, played: list[Episode], means: Means) -> dict[str, float]:
        episodes = [*self._committed, *(episode for episode in played if episode.reward is not None)]
        excess, start = sum(len(episode.steps) for episode in episodes) - self.capacity, 0
        while excess > 0 and start < len(episodes) - 1:
            excess -= len(episodes[start].steps)
            start += 1
        self.replay_buffer = episodes[start:]
        transitions = [transition for episode in self.replay_buffer for transition in _transitions(episode)]
        if not transitions:
            return {}
        losses = []
        for _ in range(self.steps):
            self._minibatch = means.draw.choices(transitions, k=self.turns)
            self._fresh = resample_calls(means.arena, [call for call, _, _ in self._minibatch], means.draw)
            losses.append(self.learner.step([], means.progress)["loss"])
            self.engine.ema_update(self.tau)
        return {"loss": fmean(losses), "turns": len(transitions)}

    def fit(self, batch: Batch, progress: float, seed: int) -> dict[str, float]:
        self.learner.before_step()
        self._committed = self.replay_buffer
        return {}

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        """Regress Q on r + gamma V'(s'), and V on Q'(s, a fresh action), where ' marks the target network."""
        minibatch, count = self._minibatch, len(self._minibatch)
        next_states = [value_query((next_call or call).prompt) for call, _, next_call in minibatch]
        with engine.reference():
            target = self.values(
                [*next_states, *(value_query(call.prompt + call.reply) for call in self._fresh)]
            )
        rewards = target.new_tensor([[reward] for _, reward, _ in minibatch])
        not_done = target.new_tensor([[next_call is not None] for _, _, next_call in minibatch])
        targets = target.new_full((2 * count, self.outputs), torch.nan)
        targets[:count, Q] = rewards + self.gamma * not_done * target[:count, V]
        targets[count:, V] = target[count:, Q]
        return self.regress(_actions_then_states([call for call, _, _ in minibatch]), targets, _twin_loss)

    def score(self, episodes: Sequence[Episode]) -> list[list[float]]:
        calls = [step.calls[-1] for episode in episodes for step in episode.steps if step.calls]
        values = self.values(_actions_then_states(calls))
        advantages = iter((values[: len(calls), Q].amin(1) - values[len(calls) :, V].amin(1)).tolist())
        return [[next(advantages) if step.calls else 0.0 for step in episode.steps] for episode in episodes]

    def save(self, folder: Path) -> None:
        super().save(folder)
        logs.write(folder / "replay.jsonl", self._committed)

    def restore(self, folder: Path) -> None:
        super().restore(folder)
        self._committed = self.replay_buffer = logs.read(folder / "replay.jsonl")
        image_tokens.add_all(self.replay_buffer)


def _actions_then_states(calls: Sequence[Call]) -> list[Call]:
    """Q is read after a call's reply, and V after its prompt."""
    return [value_query(call.prompt + call.reply) for call in calls] + [
        value_query(call.prompt) for call in calls
    ]


def _twin_loss(values: Tensor, targets: Tensor) -> Tensor:
    """A row has targets for Q or for V, and NaN for the other. A transition has two rows, hence the 2."""
    has_target = ~targets.isnan()
    return 2 * (values[has_target] - targets[has_target]) ** 2


def _transitions(episode: Episode) -> list[Transition]:
    """A step's last call stands for it. A step without a call passes its reward to the action before."""
    transitions = []
    reward, next_call = 0.0, None
    for step in reversed(episode.steps):
        reward += step.reward or 0.0
        if step.calls:
            transitions.append(Transition(step.calls[-1], reward, next_call))
            reward, next_call = 0.0, step.calls[-1]
    return transitions[::-1]
