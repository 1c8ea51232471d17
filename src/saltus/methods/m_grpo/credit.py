"""The advantage estimator of the method `m_grpo`."""

import numpy as np

from saltus.credit import steps
from saltus.credit.by_roles import _by_call, _faults
from saltus.credit.contract import Credit, Fraction, method
from saltus.credit.pooling import normalise
from saltus.records import Episode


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
