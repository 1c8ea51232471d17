"""The data selection of the method `pact`."""

import math
import re
from dataclasses import replace
from functools import partial

from saltus.credit.contract import Fraction
from saltus.engine.prompt_hints import with_hint
from saltus.engine.template import CLOSE, Template
from saltus.records import FORCED, Call, Episode
from saltus.rollout.played import calls_of, edited
from saltus.selection.building import as_if_fresh, gives
from saltus.selection.privileged import _with_experts
from saltus.signals import Means


@gives("episodes", needs=["environment", "expert"])
def traced(episodes: list[Episode], means: Means, anchored: Fraction = 0.5) -> list[Episode]:
    """PACT: all but a share `anchored` of groups are told the expert's trace. Its episodes join them."""
    template, plain, told, experts = means.arena.engine.template, list[Episode](), list[Episode](), []
    for group, expert in _with_experts(episodes, means):
        if not expert.broken:
            experts.append(edited(expert, partial(_annealed, template, 1 - means.progress)))
        if expert.broken or means.draw.random() < anchored:
            plain += group
        else:
            trace = "\n".join(["An expert did this:", *(call.text for call in calls_of(expert))])
            hinted = [edited(own, partial(with_hint, template, hint=trace)) for own in group]
            if all(map(means.fits, hinted)):
                told += hinted
            else:
                plain += group
    # The ratio has the trace on both of its sides.
    return [*plain, *as_if_fresh(told, means), *experts]


def _annealed(template: Template, share: float, call: Call) -> Call:
    """Of the reasoning, only the first `share` of the sentences and lines is still imitated."""
    thought = call.text.partition(CLOSE)[0] if CLOSE in call.text else ""
    ends = [0, *(found.end() for found in re.finditer(r"\S.*?(?:[.!?](?=\s)|$)", thought, re.MULTILINE))]
    kept, starts = ends[math.ceil(share * (len(ends) - 1))], [0, *template.offsets(call)[:-1]]
    origins = (
        FORCED if kept <= at < len(thought) else own for at, own in zip(starts, call.origins, strict=True)
    )
    reasoning = tuple(float(at < len(thought)) for at in starts)
    return replace(call, origins="".join(origins), signals={**call.signals, "reasoning": reasoning})
