"""DRIFT: importance weights for supervised fine-tuning on stored episodes."""

import numpy as np

from saltus.credit import steps
from saltus.credit.contract import Credit, Fraction, Positive, Weight, method
from saltus.records import Episode


@method(source="code", reference="https://github.com/2020-qqtcg/DRIFT", weighs=True)
def drift(
    group: list[Episode],
    gamma: Fraction = 0.9,
    beta: Positive = 0.1,
    invalid_cost: Weight = 0.1,
    repeat_cost: Weight = 0.5,
    every_turn: bool = False,
) -> list[Credit]:
    """A softmax of the group's returns, as the weight of each episode's last turn.

    w = N softmax(G / beta), with G less costs for each invalid turn and for the share of repeated actions

    `beta` is the softmax's temperature. With `every_turn`, all of an episode's turns are imitated.
    """
    returns = steps.returns(group, gamma)[0][steps.turns(group) == 0]
    for i, episode in enumerate(group):
        distinct = {step.action.strip() for step in episode.steps} - {""}
        returns[i] -= invalid_cost * sum(not step.valid for step in episode.steps)
        returns[i] -= repeat_cost * (1 - len(distinct) / len(episode.steps))
    weights = np.exp((returns - returns.max()) / beta)
    credits = []
    for episode, weight in zip(group, weights / weights.mean(), strict=True):
        loss_mask = np.arange(len(episode.steps)) >= (0 if every_turn else len(episode.steps) - 1)
        tokens = int(loss_mask @ [sum(len(call.scored) for call in step.calls) for step in episode.steps])
        credits.append(Credit(weight * loss_mask, weights=loss_mask / max(1, tokens)))
    return credits
