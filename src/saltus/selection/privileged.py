"""Selections that have the environment's expert play the same games."""

from collections.abc import Sequence
from dataclasses import replace

from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.played import in_groups
from saltus.rollout.teachers import expert_play
from saltus.signals import Means


def _with_experts(episodes: Sequence[Episode], means: Means) -> list[tuple[list[Episode], Episode]]:
    grouped = in_groups(episodes)
    attempts = [
        Attempt(means.tasks[first.task_id], first.seed or 0, f"{first.group}.expert", f"{first.group} expert")
        for first, *_ in grouped
    ]
    experts = replace(means.arena, teacher=expert_play).play(attempts)
    means.dropped.note("experts", sum(own.broken for own in experts), "episodes of the expert that broke")
    return list(zip(grouped, experts, strict=True))
