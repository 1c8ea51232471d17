"""G-RA: step rewards are gated by the outcome before another estimator sees them."""

from dataclasses import replace

from saltus import parts, registry
from saltus.credit.calling import call, inputs_of
from saltus.credit.contract import Context, Credit, method
from saltus.records import Episode


def _load_base(base: str | parts.Part, threshold: float) -> parts.Part:
    return registry.load("credit", base) if isinstance(base, str) else base


@method(source="description", reference="arXiv:2508.10548", check=_load_base)
def g_ra(
    episodes: list[Episode], context: Context, threshold: float, base: str | parts.Part = "grpo"
) -> list[Credit]:
    """The estimator `base`, with step rewards that count only if the outcome is good enough.

    r'_t = r_t if t is the last step or the last step's reward is at least `threshold`, and otherwise 0

    `base` runs with its default settings.
    """

    def gated(episode: Episode) -> Episode:
        *before, last = episode.steps
        if (last.reward or 0) >= threshold:
            return episode
        return replace(episode, steps=(*(replace(step, reward=0.0) for step in before), last))

    function = _load_base(base, threshold)
    settings = parts.settings(function, {}, inputs=inputs_of(function))
    return call(function, list(map(gated, episodes)), context, settings)
