"""SAGE's metrics: how often skills were used, and with what success."""

from collections.abc import Sequence
from statistics import fmean

from saltus.records import Episode
from saltus.rollout.tally import agent_statistics

SKILLS = "skills"
"""This key of an episode's metadata holds the skills `offered`, `used` and `made`, and the `library` size."""


@agent_statistics
def skill_use(episodes: Sequence[Episode]) -> dict[str, float | None]:
    """Return the four `skill_*` metrics. A rate of no episodes is `None`."""
    notes = [(episode, episode.metadata.get(SKILLS)) for episode in episodes]
    records = [
        (episode, skills) for episode, skills in notes if isinstance(skills, dict) and "used" in skills
    ]
    if not records:
        return {}
    usage = [bool(skills["used"]) for _, skills in records if skills["offered"]]
    successes = [bool(episode.success) for episode, skills in records if skills["used"]]
    used = {
        (str(episode.metadata.get("scenario")), name)
        for episode, skills in records
        for name in skills["used"]
    }
    return {
        "usage": fmean(usage) if usage else None,
        "success": fmean(successes) if successes else None,
        "library": max(skills["library"] for _, skills in records),
        "used": len(used),
    }
