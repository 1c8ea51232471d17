"""PGPO's preference loss between the turns of one episode."""

import itertools
import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import softplus

from saltus.objectives import Tokens, needs
from saltus.objectives.pairs import mean_over_pairs


@needs("batch", "reference_logprobs")
def turn_ranking(
    tokens: Tokens, beta: PositiveFloat = 0.05, pairs: PositiveInt = 6, by: str | None = None
) -> Tensor:
    """Within an episode, a turn with a higher reward should have a higher log ratio to the reference.

    Each episode gives the `pairs` pairs of turns whose rewards differ most. `by` names a signal of the steps
    to use in place of their rewards.
    """
    scores = beta * tokens.by_turn(tokens.logprobs - tokens.reference_logprobs)
    token_counts, plain_scores = tokens.by_turn(torch.ones_like(tokens.logprobs)).tolist(), scores.tolist()
    rows = []
    for i, episode in enumerate(tokens.batch):
        rewards = {}
        for turn, step in enumerate(episode.steps):
            reward = step.signals.get(by) if by else step.reward
            if token_counts[i][turn] and reward is not None and math.isfinite(reward):
                rewards[turn] = reward
        ranked = sorted(rewards, key=lambda turn: -plain_scores[i][turn])
        discounts = {turn: 1 / math.log1p(rank) for rank, turn in enumerate(ranked, start=1)}
        ordered = [(a, b) for a, b in itertools.permutations(rewards, 2) if rewards[a] > rewards[b]]
        for better, worse in sorted(ordered, key=lambda pair: rewards[pair[1]] - rewards[pair[0]])[:pairs]:
            gain = 2 ** min(rewards[better], 100) - 2 ** min(rewards[worse], 99)  # Capped against overflow.
            weight = gain * abs(discounts[better] - discounts[worse])
            rows.append((i, better, worse, min(5, max(0.01, weight))))
    table = scores.new_tensor(rows).view(-1, 4)
    episodes, better_turns, worse_turns = table[:, :3].long().T
    margins = scores[episodes, better_turns] - scores[episodes, worse_turns]
    return mean_over_pairs(tokens, table[:, 3] * softplus(-margins), margins)
