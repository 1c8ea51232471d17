"""DAPO's advantage estimator: GRPO with a soft penalty on overlong episodes."""

import numpy as np
from pydantic import PositiveInt

from saltus.credit import steps
from saltus.credit.contract import Credit, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.normalisation import normalise
from saltus.errors import SaltusError
from saltus.records import Episode


def _check_buffer(longest: int, buffer: int, **others: object) -> None:
    if buffer > longest:
        raise SaltusError("dapo's buffer is the last part of its longest length, and cannot be more than it")


@method(source="code", reference="arXiv:2503.14476, as in verl", check=_check_buffer)
def dapo(
    group: list[Episode], longest: PositiveInt = 20480, buffer: PositiveInt = 4096, cost: Weight = 1.0
) -> list[Credit]:
    """GRPO, with a penalty that rises to `cost` over the last `buffer` tokens before the length `longest`.

    A = Z(R - cost * min(1, max(0, n - (longest - buffer)) / buffer)), for n tokens in all the replies
    """
    tokens = np.array([sum(len(call.reply) for step in e.steps for call in step.calls) for e in group])
    rewards, magnitudes = steps.totals(group)
    shaped = rewards - cost * np.clip((tokens - longest + buffer) / buffer, 0, 1)
    advantages = normalise(shaped, None, magnitudes)
    return steps.split(group, advantages.repeat(steps.lengths(group)), base=episode_term(group))
