"""The step signal of the method `igpo`."""

from typing import Literal

import numpy as np

from saltus.credit.contract import Floats
from saltus.engine.template import CLOSE, OPEN, Template
from saltus.engine.tree import shared_length
from saltus.errors import SaltusError
from saltus.records import DEMONSTRATED, FORCED, Call, Episode, Step
from saltus.signals.rescoring import mean_logprobs
from saltus.signals.stage import Means


def gain(
    episodes: list[Episode],
    means: Means,
    lead: str = "",
    scale: Literal["probability", "log"] = "probability",
) -> list[Floats]:
    """How much likelier the right answer is after the step than before it; 0 for the last step.

    The answer is `details()["answer"]`, scored as the next reply, after the words in `lead`.
    """
    template = means.arena.engine.template
    calls = [[_answering(template, step, lead, episode)] for episode in episodes for step in episode.steps]
    beliefs = mean_logprobs(means.arena.engine, calls)
    ends = np.cumsum([len(episode.steps) for episode in episodes])[:-1]
    by_episode = np.split(np.exp(beliefs) if scale == "probability" else beliefs, ends)
    return [np.diff(own, append=own[-1]) for own in by_episode]


def _answering(template: Template, step: Step, lead: str, episode: Episode) -> Call:
    if not isinstance(answer := episode.metadata.get("answer"), str | int | float) or not str(answer).strip():
        raise SaltusError(
            'it needs one right answer: give the environment a details() that returns {"answer": ...}'
        )
    if not step.calls:
        raise SaltusError("it needs a prompt at each step, and the agent took one without calling the model")
    prompt = step.calls[0].prompt
    if template.decode(prompt[-8:]).rstrip().endswith(OPEN):
        prompt += template.encode(CLOSE + "\n\n")
    reply = template.encode(template.escape(f"{lead} {answer}".strip()))
    given = min(shared_length(template.encode(lead), reply), len(reply) - 1)
    return Call(prompt, reply, FORCED * given + DEMONSTRATED * (len(reply) - given))
