"""MAGRPO's agents write an action together, and are compared at each node of a tree."""

from collections import Counter, defaultdict
from functools import partial

import pytest
from support.role_runs import has_outcome_credit, one_update, roles_in
from support.roles import Lookup, perform
from support.shipped import shipped

from saltus import Episode, SaltusError, Step
from saltus.recipe.load import load_recipe
from saltus.records import Parent

LOOKUP = partial(Lookup, turns=9)


def test_joint_agents_do_not_see_each_others_parts():
    roles = shipped("magrpo").rollout.roles
    episode, asked = perform(shipped("magrpo").agent, LOOKUP, "search", "blue", "answer", "two", roles=roles)
    assert episode.success and [step.action for step in episode.steps] == ["search blue", "answer two"]
    assert [text for _, text in asked[1:]] == [
        "find blue",
        "find blue\nsearch\nsee two",
        "find blue\nblue\nsee two",
    ]
    with pytest.raises(SaltusError, match="has no 2 parts"):
        perform(shipped("magrpo", {"agent.gap": "+"}).agent, LOOKUP, roles=roles)


def test_an_action_is_valued_by_the_mean_of_its_children():
    def episode(name, *rewards, parent=None):
        return Episode("task", tuple(Step("", "", reward) for reward in rewards), id=name, parent=parent)

    group = [episode("a", 0, 1), episode("b", 0.25), episode("c", 0, 0, parent=Parent("a", "fork", 1))]
    # The first actions have Q = 0.9 * 0.5 and 0.25. GRPO would discourage the first action of c.
    credits = shipped("magrpo").credit.estimator(group).credits
    assert [value for credit in credits for value in credit.advantages] == pytest.approx(
        [0.1, 0.5, -0.1, 0.1, -0.5]
    )


def test_the_demos_roles_replace_the_methods_and_leave_with_it():
    assert list(shipped("magrpo").rollout.roles) == ["first", "second"]
    assert list(load_recipe("magrpo").rollout.roles) == ["verb", "object"]
    assert not load_recipe("magrpo", {"method": "grpo"}).rollout.roles


@pytest.mark.integration
@pytest.mark.parametrize("env", [{"max_steps": 3}, {"name": "support.roles:Echo", "turns": 3}])
def test_magrpo_draws_as_many_actions_at_every_node_and_trains_on_each_once(env, tmp_path):
    changes = {"env": env, "source.forks.depth": 3, "source.roots": 3, "rollout.group_size": 27}
    groups = one_update("magrpo", tmp_path, **changes)
    assert roles_in(*groups) == {"verb": (None, True), "object": ("object", True)}
    for group in groups:
        drawn, children = Counter(), defaultdict(list)
        for episode in group:
            for turn, step in enumerate(episode.steps):
                if any(call.scored for call in step.calls):
                    drawn[turn, len(episode.steps) > turn + 1] += 1
                    children[turn].append(step.advantage)
        # Three at the root, and three after each action that left the game open.
        assert [len(children[turn]) for turn in range(3)] == [3, 3 * drawn[0, True], 3 * drawn[1, True]]
        assert [sum(member) for member in children.values()] == pytest.approx([0] * len(children), abs=1e-5)
    assert ({len(group) for group in groups} == {27}) == ("turns" in env)  # An answer ends the quiz early.
    assert not has_outcome_credit(groups)
