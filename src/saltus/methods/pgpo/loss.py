"""The loss term of the method `pgpo`."""

import itertools
import math

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import softplus

from saltus.objectives.pairs import _mean
from saltus.objectives.tokens import Tokens, needs


@needs("batch", "reference_logprobs")
def turn_ranking(
    tokens: Tokens, beta: PositiveFloat = 0.05, pairs: PositiveInt = 6, by: str | None = None
) -> Tensor:
    """PGPO: in an episode, a turn with a higher reward, or signal `by`, should have a higher log-ratio."""
    scores = beta * tokens.by_turn(tokens.logprobs - tokens.reference_logprobs)
    counts, known = tokens.by_turn(torch.ones_like(tokens.logprobs)).tolist(), scores.tolist()
    found = []
    for at, episode in enumerate(tokens.batch):
        paid = {
            k: step.signals.get(by) if by else step.reward
            for k, step in enumerate(episode.steps)
            if counts[at][k]
        }
        worth = {k: value for k, value in paid.items() if value is not None and math.isfinite(value)}
        ranks = {k: rank for rank, k in enumerate(sorted(worth, key=lambda k: -known[at][k]), 1)}
        ordered = [(a, b) for a, b in itertools.permutations(worth, 2) if worth[a] > worth[b]]
        for better, worse in sorted(ordered, key=lambda pair: worth[pair[1]] - worth[pair[0]])[:pairs]:
            gain = 2 ** min(worth[better], 100) - 2 ** min(worth[worse], 99)
            swap = abs(1 / math.log1p(ranks[better]) - 1 / math.log1p(ranks[worse]))
            found.append((at, better, worse, min(5, max(0.01, gain * swap))))
    table = scores.new_tensor(found).view(-1, 4)
    owners, betters, worses = table[:, :3].long().T
    leads = scores[owners, betters] - scores[owners, worses]
    return _mean(tokens, table[:, 3] * softplus(-leads), leads)
