"""The step signal of the method `infopo`."""

from dataclasses import replace

import numpy as np

from saltus.credit.contract import Floats
from saltus.engine.prompt_hints import span_of
from saltus.engine.template import Template
from saltus.errors import SaltusError
from saltus.records import Call, Episode, Ids, Step, as_text
from saltus.signals.rescoring import mean_logprobs
from saltus.signals.stage import Means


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
