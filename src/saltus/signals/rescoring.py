"""Signals from scoring text on the token tree, under a context that the policy met, or nearly met."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from saltus.credit.contract import Floats
from saltus.engine import Engine
from saltus.engine.editing import span_of
from saltus.engine.template import CLOSE, OPEN, Template
from saltus.engine.tree import shared_length
from saltus.errors import SaltusError
from saltus.records import DEMONSTRATED, FORCED, Call, Episode, Ids, Step, as_text
from saltus.signals.stage import Means


def mean_logprobs(engine: Engine, replies: Sequence[Sequence[Call]]) -> Floats:
    """For each list of calls, the mean over its scored tokens; 0 if it has none."""
    calls = list(itertools.chain(*replies))
    if (longest := max((len(call.prompt + call.reply) for call in calls), default=0)) > engine.context_length:
        raise SaltusError(f"{longest} tokens do not fit in the context; lower rollout.context_tokens")
    with torch.no_grad():
        logprobs = engine.score(calls).logprobs.cpu().numpy()
    counts = np.array([sum(len(call.scored) for call in own) for own in replies], dtype=np.intp)
    return np.bincount(np.arange(len(counts)).repeat(counts), logprobs, len(counts)) / np.maximum(counts, 1)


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


def feedback(episodes: list[Episode], means: Means, mask: str = "No information found.") -> list[Floats]:
    """How much likelier the next reply is, a token, with the step's feedback than with `mask` in its place.

    It is 0 for the last step, and for feedback that is empty.
    """
    engine = means.arena.engine
    if not (filler := engine.template.encode(engine.template.escape(mask))):
        raise SaltusError("its mask must not be empty")
    answered = [step for episode in episodes for step in episode.steps[1:]]
    real = [step.calls for step in answered]
    masked = [_masked(engine.template, step, filler) for step in answered]
    with_it, without = mean_logprobs(engine, [*real, *masked]).reshape(2, -1)
    changes = np.where([list(a) != b for a, b in zip(real, masked, strict=True)], with_it - without, 0)
    ends = np.cumsum([len(episode.steps) - 1 for episode in episodes])[:-1]
    return [np.append(own, 0) for own in np.split(changes, ends)]


def _masked(template: Template, step: Step, filler: Ids) -> list[Call]:
    """The step's calls, with as many tokens of `filler` where its observation stood."""
    if not (seen := as_text(step.observation).strip()) or not step.calls:
        return list(step.calls)
    prompt = step.calls[0].prompt
    # Not in the opening of the reply, where a short observation such as "a" would be found too.
    text = template.decode(prompt).rpartition(template.decode((template.end_token,)))[0] or template.decode(
        prompt
    )
    if (at := text.rfind(seen)) < 0:
        raise SaltusError(
            f"it cannot mask {seen!r:.60}, which is not in the agent's next prompt word for word"
        )
    span = span_of(template, prompt, at, at + len(seen))
    start, end = span.start, span.stop
    hidden = prompt[:start] + (filler + filler[-1:] * (end - start))[: end - start]
    return [
        replace(call, prompt=hidden + call.prompt[end:]) if call.prompt[:end] == prompt[:end] else call
        for call in step.calls
    ]


def offsets(episodes: list[Episode], means: Means) -> list[list[list[int]]]:
    """Where in its call's text each reply token ends."""
    ends = means.arena.engine.template.offsets
    return [[[end for call in step.calls for end in ends(call)] for step in e.steps] for e in episodes]
