"""Credit for agents with several roles."""

from collections.abc import Sequence

import numpy as np

from saltus.credit import steps, tree
from saltus.credit.contract import Credit, Fraction, Weight, method
from saltus.credit.episode_level import episode_term
from saltus.credit.pooling import mean, normalise
from saltus.parts import Part
from saltus.records import Episode, Step


def _by_call(episode: Episode, values: Sequence[Sequence[float]], otherwise: float) -> Credit:
    """From an advantage for each call of each step. A step shows that of its last call, which acted."""
    tokens = [
        np.repeat(np.array(own, np.float64), np.array([len(call.scored) for call in step.calls], np.intp))
        for step, own in zip(episode.steps, values, strict=True)
    ]
    return Credit(np.array([own[-1] if own else otherwise for own in values]), token_advantages=tokens)


def _faults(step: Step) -> list[bool]:
    """For each call, whether it was cut off, or wrote an action that was not valid."""
    last = len(step.calls) - 1
    return [call.cut_off or (at == last and not step.valid) for at, call in enumerate(step.calls)]


@method(source="code", reference="arXiv:2511.13288; MrlX's rewards", role_settings=["worker"])
def m_grpo(group: list[Episode], worker: str = "worker", format_reward: Fraction = 0.1) -> list[Credit]:
    """GRPO twice: among the main agent's episodes, and among all the sub-episodes of their workers.

    The main agent has R, plus `format_reward` for a wrong answer in good form. A sub-episode has 0 if
    its own form is bad, or else 1 if the episode succeeded and `format_reward` if not.
    """
    main, subs, places = [], list[float](), []
    for episode, won in zip(group, steps.won(group), strict=True):
        formed, working, own = episode.ending in (None, "finished"), False, list[list[int | None]]()
        for step in episode.steps:
            own.append([])
            formed &= step.valid or bool(step.calls)
            for call, fault in zip(step.calls, _faults(step), strict=True):
                if call.role == worker and not working:  # A sub-episode is a run of the worker's calls.
                    subs.append(1.0 if won else format_reward)
                if working := call.role == worker:
                    subs[-1] *= not fault
                else:
                    formed &= not fault
                own[-1].append(len(subs) - 1 if working else None)
        main.append((episode.reward or 0.0) + format_reward * (formed and not working and not won))
        places.append(own)
    of_subs = normalise(np.array(subs)) if subs else np.zeros(0)
    return [
        _by_call(episode, [[lead if at is None else of_subs[at] for at in step] for step in own], lead)
        for episode, own, lead in zip(group, places, normalise(np.array(main)), strict=True)
    ]


@method(source="description", reference="JADE: Joint Agentic Dynamic Execution")
def jade(group: list[Episode], call_cost: Weight = 0.02, format_cost: Weight = 0.5) -> list[Credit]:
    """One advantage for the whole team, from the outcome and what it cost; bad form costs only its author.

    A = Z(R - call_cost * calls * succeeded) - format_cost * malformed
    """
    calls = np.array([sum(len(step.calls) for step in episode.steps) for episode in group])
    shared = normalise(steps.totals(group)[0] - call_cost * calls * steps.won(group))
    return [
        _by_call(episode, [[own - format_cost * fault for fault in _faults(s)] for s in episode.steps], own)
        for episode, own in zip(group, shared, strict=True)
    ]


@method(source="code", reference="arXiv:2508.04652; CoMLRL")
def magrpo(group: list[Episode], gamma: Fraction = 0.9) -> list[Credit]:
    """On a tree of forks, a joint action's return less the mean of those drawn at the same node.

    Q = r + gamma * mean of its children's Q;  A = Q - mean of its siblings' Q
    """
    nodes, turns = tree.nodes(group), steps.turns(group)
    first = np.unique(nodes, return_index=True)[1]
    above = tree.parents(group, nodes)
    returns = steps.rewards(group)[first]
    magnitudes = np.abs(returns)
    for turn in range(turns.max(), 0, -1):
        level = turns[first] == turn
        for values in (returns, magnitudes):
            values[above[level]] += gamma * mean(values[level], above[level])  # Once for each parent.
    advantages = normalise(returns, above, magnitudes, divide_by_std=False)
    return steps.split(group, advantages[nodes], base=episode_term(group, divide_by_std=False))


@method(source="description", reference="EPO: explicit policy optimization", signal_settings=["process"])
def strategist(
    group: list[Episode], gamma: Fraction = 0.99, process: str | None = None, process_weight: Weight = 0.5
) -> list[Credit]:
    """The return from each turn on, process rewards included, among the group's at that turn.

    A_t = Z(sum_u gamma^(u-t) (r_u + process_weight * p_u)), where `process` names the signal p
    """
    paid = steps.rewards(group)
    if process:
        paid = paid + process_weight * steps.signal(group, process)
    returns, magnitudes = steps.returns(group, gamma, paid)
    advantages = normalise(returns, steps.turns(group), magnitudes)
    return steps.split(group, advantages, base=episode_term(group))


BY_ROLES: tuple[Part, ...] = (m_grpo, jade, magrpo, strategist)
