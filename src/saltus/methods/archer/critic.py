"""ArCHer's critic: twin Q and V heads over whole turns, trained from a replay buffer against slow copies."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from pydantic import PositiveInt
from torch import Tensor

from saltus import logs
from saltus.credit.contract import Fraction
from saltus.declarations import declare
from saltus.engine import Engine, image_tokens
from saltus.engine.scoring import after
from saltus.records import Call, Episode
from saltus.selection.sampling import again
from saltus.signals import Means
from saltus.train.critic import Critic, CriticContext, as_tensor, regress
from saltus.train.learner import Batch

Q, V = slice(0, 2), slice(2, 4)
Turn = tuple[Call, float, Call | None]
"""An action with its state, its reward, and the next action, if the episode went on."""


@declare(gives=["lead"])
class ArcherCritic(Critic):
    """An update has `steps` optimiser steps, each on `turns` from the newest `capacity`."""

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
        self.engine.keep_reference()
        self.replay_buffer: Sequence[Episode] = ()
        self._committed: Sequence[Episode] = ()  # As of the last whole update, for checkpoints.

    def update(self, played: list[Episode], means: Means) -> dict[str, float]:
        kept = [*self._committed, *(episode for episode in played if episode.reward is not None)]
        excess, start = sum(len(episode.steps) for episode in kept) - self.capacity, 0
        while excess > 0 and start < len(kept) - 1:
            excess, start = excess - len(kept[start].steps), start + 1
        self.replay_buffer = kept[start:]
        known, losses = [turn for episode in self.replay_buffer for turn in _turns(episode)], []
        for _ in range(self.steps * bool(known)):
            self._drawn = means.draw.choices(known, k=self.turns)
            self._fresh = again(means.arena, [call for call, _, _ in self._drawn], means.draw)
            losses.append(self.learner.step([], means.progress)["loss"])
            self.engine.move_reference(self.tau)
        return {"loss": fmean(losses), "turns": len(known)} if losses else {}

    def fit(self, batch: Batch, progress: float, seed: int) -> dict[str, float]:
        self.learner.before_step()
        self._committed = self.replay_buffer
        return {}

    def backward(self, engine: Engine, batch: Batch, progress: float = 0.0) -> dict[str, float]:
        drawn, count = self._drawn, len(self._drawn)
        with engine.reference():
            ahead = [after((following or call).prompt) for call, _, following in drawn]
            slow = engine.values([*ahead, *(after(call.prompt + call.reply) for call in self._fresh)])
        rewards, going = as_tensor(engine, [(reward, bool(following)) for _, reward, following in drawn]).T
        targets = torch.cat(
            [rewards[:, None] + self.gamma * going[:, None] * slow[:count, V], slow[count:, Q]]
        )
        calls = [after(call.prompt + call.reply) for call, _, _ in drawn] + [
            after(call.prompt) for call, _, _ in drawn
        ]

        def losses(values: Tensor, rows: list[int]) -> Tensor:
            is_action = as_tensor(engine, rows)[:, None] < count
            # Twice, since the mean is over a row for Q and a row for V of each turn.
            return 2 * (torch.where(is_action, values[:, Q], values[:, V]) - targets[rows]) ** 2

        return regress(engine, calls, losses)

    @torch.no_grad()
    def score(self, episodes: Sequence[Episode]) -> list[list[float]]:
        calls = [step.calls[-1] for episode in episodes for step in episode.steps if step.calls]
        values = self.engine.values(
            [after(c.prompt + c.reply) for c in calls] + [after(c.prompt) for c in calls]
        )
        leads = iter((values[: len(calls), Q].amin(1) - values[len(calls) :, V].amin(1)).tolist())
        return [[next(leads) if step.calls else 0.0 for step in episode.steps] for episode in episodes]

    def save(self, folder: Path) -> None:
        super().save(folder)
        logs.write(folder / "replay.jsonl", self._committed)

    def restore(self, folder: Path) -> None:
        super().restore(folder)
        self._committed = self.replay_buffer = logs.read(folder / "replay.jsonl")
        image_tokens.add_all(self.replay_buffer)


def _turns(episode: Episode) -> list[Turn]:
    """A step without a call passes its reward to the action before."""
    turns: list[Turn] = []
    paid, following = 0.0, None
    for step in reversed(episode.steps):
        paid += step.reward or 0.0
        if step.calls:
            turns.append((step.calls[-1], paid, following))
            paid, following = 0.0, step.calls[-1]
    return turns[::-1]
