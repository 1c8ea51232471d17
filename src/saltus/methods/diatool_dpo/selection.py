"""The data selection of the method `diatool_dpo`."""

import itertools
from dataclasses import replace

from saltus.credit.steps import succeeded
from saltus.engine.choices import origins_of
from saltus.engine.template import Template
from saltus.records import DEMONSTRATED, Call, Episode, Step
from saltus.selection.building import gives, paired, part_of
from saltus.signals import Means
from saltus.toolcalls import read_calls


@gives("pairs")
def flows(
    episodes: list[Episode],
    means: Means,
    ask: str = "Could you tell me more?",
    decline: str = "I cannot help with that.",
) -> list[Episode]:
    """DiaTool-DPO: a right dialogue, with one that goes wrong at its first turn in a way that suits its kind.

    For a call at once, it asks needlessly or declines. For asking first, it calls too early or declines.
    For declining, it makes another dialogue's call, or asks needlessly.
    """
    right = [episode for episode in episodes if succeeded(episode) is not False and episode.steps[0].calls]
    calls = [[step.action for step in episode.steps if read_calls(step.action)] for episode in right]
    if not any(calls):
        means.dropped.note("pairs", len(right), "batches of dialogues in none of which a tool is called")
        return []
    pairs = []
    for episode, own in zip(right, calls, strict=True):
        if not own:
            wrong = [means.draw.choice(list(itertools.chain(*calls))), ask]
        else:
            wrong = [ask if read_calls(episode.steps[0].action) else own[0], decline]
        wrong = [action for action in wrong if action != episode.steps[0].action] or wrong
        said = _saying(means.arena.engine.template, episode.steps[0], means.draw.choice(wrong))
        pairs.append((episode, replace(part_of(episode, [said]), success=False), 1.0))
    return paired(pairs, means)


def _saying(template: Template, step: Step, action: str) -> Step:
    asked, reply = step.calls[-1], template.encode_reply(action, bool(step.tools))
    choices = asked.choices if reply in (asked.choices or ()) else None
    origins = origins_of(reply, choices, DEMONSTRATED)
    call = Call(asked.prompt, reply, origins, (), action, asked.temperature, choices)
    return Step(step.observation, action, state=step.state, calls=(call,), tools=step.tools)
