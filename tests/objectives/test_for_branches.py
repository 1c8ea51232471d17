"""The settings of the losses that came with methods of branching."""

import math

import pytest
import torch
from support.registered import loaded

from saltus.objectives import Tokens

BUILT_IN = loaded("objective")

UP, DOWN = math.log(1.25), math.log(0.75)


@pytest.mark.parametrize(
    ("term", "settings", "changes", "advantage", "expected"),
    [
        ("entropy_clipped", {"clip": 0.1}, [UP], 1, -1.1),
        ("entropy_clipped", {"dual_clip": 1.1}, [UP], -1, 1.1),
        ("future_clipped", {"boost": 0, "clip": 0.1}, [DOWN], -1, 0.9),
        ("future_clipped", {"boost": 0, "clip_high": 0.1}, [UP], 1, -1.1),
        ("future_clipped", {"boost": 0, "dual_clip": 1.1}, [UP], -1, 1.1),
        ("future_clipped", {"boost": 2, "half_life": 1}, [0, UP], 1, -1 - 2 * 1.25**0.5),
    ],
)
def test_the_first_tokens_loss(term, settings, changes, advantage, expected):
    logprobs = torch.tensor(changes, dtype=torch.float32)
    zeros = torch.zeros_like(logprobs)
    tokens = Tokens(logprobs, zeros, zeros + advantage, zeros.long(), zeros, zeros, episodes=zeros.long())
    assert BUILT_IN[term](tokens, **settings)[0].item() == pytest.approx(expected)
