"""From episodes and their credit to the steps that an optimiser step trains on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from saltus.credit import Credit
from saltus.errors import SaltusError
from saltus.records import DEMONSTRATED, Call, Episode

Aggregation = Literal[
    "token_mean", "step_mean", "turn_mean", "episode_mean", "episode_sum", "episode_constant", "constant"
]


@dataclass(frozen=True, slots=True)
class Example:
    """One step, with a value for each of its scored tokens."""

    calls: list[Call]
    advantages: list[float]
    old_logprobs: list[float]
    """NaN for a token that was not sampled."""
    weight: float
    """What each of its tokens counts for in the loss, denominator included."""
    clip_scale: float
    episode: int
    turn: int


def examples_of(
    batch: Sequence[tuple[Episode, Credit]], aggregation: Aggregation, invalid_penalty: float, length: int = 1
) -> list[Example]:
    """Denominators come from all of `batch`, so that no later split can change the gradient.

    Demonstrations and the policy's own episodes are each averaged among themselves.
    """
    sizes = [[sum(len(call.scored) for call in step.calls) for step in episode.steps] for episode, _ in batch]
    kinds = [any(DEMONSTRATED in call.origins for step in e.steps for call in step.calls) for e, _ in batch]
    totals = {}
    for kind in set(kinds):
        own = [steps for steps, other in zip(sizes, kinds, strict=True) if other == kind]
        totals[kind] = (
            sum(map(sum, own)),
            sum(size > 0 for steps in own for size in steps),
            sum(map(any, own)),
        )
    examples = []
    for number, ((episode, credit), steps) in enumerate(zip(batch, sizes, strict=True)):
        all_tokens, all_steps, all_episodes = totals[kinds[number]]
        tokens, turns = sum(steps), len(steps) - steps.count(0)
        for at, (step, size) in enumerate(zip(episode.steps, steps, strict=True)):
            if not size:
                continue
            denominator = {
                "token_mean": all_tokens,
                "step_mean": all_steps * size,
                "episode_mean": all_episodes * tokens,
                "turn_mean": all_episodes * turns * size,
                "episode_sum": all_episodes,
                "episode_constant": all_episodes * length,
                "constant": length,
            }[aggregation]
            penalty = 0.0 if step.valid else invalid_penalty
            calls = [call for call in step.calls if call.scored]
            examples.append(
                Example(
                    calls,
                    [advantage - penalty for advantage in _token_advantages(credit, at, size)],
                    [
                        call.logprobs[i] if call.logprobs else float("nan")
                        for call in calls
                        for i in call.scored
                    ],
                    (1.0 if credit.weights is None else float(credit.weights[at])) / denominator,
                    1.0 if credit.clip_scales is None else float(credit.clip_scales[at]),
                    number,
                    at,
                )
            )
    return examples


def _token_advantages(credit: Credit, at: int, size: int) -> list[float]:
    if credit.token_advantages is None or (given := credit.token_advantages[at]) is None:
        return [float(credit.advantages[at])] * size
    if len(given) != size:
        raise SaltusError(
            f"the estimator gave {len(given)} token advantages for a step of {size} scored tokens"
        )
    return given.tolist()
