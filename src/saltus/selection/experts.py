"""Has the environment's expert play the tasks that the policy has played."""

from collections.abc import Sequence
from dataclasses import replace

from saltus.records import Episode
from saltus.rollout import Attempt
from saltus.rollout.played import in_groups
from saltus.rollout.teachers import expert_play
from saltus.signals import Means


def groups_with_experts(episodes: Sequence[Episode], means: Means) -> list[tuple[list[Episode], Episode]]:
    """Return each group with the expert's episode of the same task and seed, which may be broken."""
    groups = in_groups(episodes)
    attempts = [
        Attempt(means.tasks[first.task_id], first.seed or 0, f"{first.group}.expert", f"{first.group} expert")
        for first, *_ in groups
    ]
    experts = replace(means.arena, teacher=expert_play).play(attempts)
    means.dropped.note("experts", sum(expert.broken for expert in experts), "broken episodes of the expert")
    return list(zip(groups, experts, strict=True))
