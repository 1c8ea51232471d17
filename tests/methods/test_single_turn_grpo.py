"""Single-turn GRPO, as it ships."""

from dataclasses import replace

import pytest
from support.selections import played, source_of
from support.shipped import shipped

from saltus import logs
from saltus.rollout.teachers import expert_play


def test_it_ships_with_one_step_problems_from_the_expert():
    recipe = shipped("single_turn_grpo")
    assert (recipe.source.name, recipe.source["player"], recipe.credit.name) == ("one_step", "expert", "grpo")


@pytest.mark.parametrize("logged", [False, True])
def test_one_step_pays_for_doing_what_the_expert_did(tmp_path, logged):
    experts = played(teacher=expert_play, size=1)[0]
    failures = [
        replace(episode, task_id=f"lost {episode.id}") for episode in played()[0] if not episode.success
    ]
    logs.write(tmp_path / "log.jsonl", experts + failures)
    changes = {"source.file": tmp_path / "log.jsonl"} if logged else {"source.tasks": 3}
    batch = source_of("single_turn_grpo", tmp_path, changes | {"rollout.reply_tokens": 3}).next_batch(1, {})
    assert len(batch) == 18 and len({episode.group_key for episode in batch}) == 3
    for episode in batch:
        [step], (asked, facts) = episode.steps, episode.task_id.split(":")
        _, thing, room = facts.split(",")[int(asked)].split("-")
        wanted = f"search {thing}" if step.observation.startswith("Where") else f"answer {room}"
        assert step.reward == (step.action == wanted) and step.calls[0].scored
    assert logged or any(episode.reward for episode in batch)
