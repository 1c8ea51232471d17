"""M-GRPO gives workers their own weights, rewards and baseline."""

import pytest
from support.role_runs import has_outcome_credit, one_update, roles_in, team_episode, token_advantages
from support.shipped import shipped

from saltus.recipe.load import load_recipe


def test_on_a_users_environment_it_brings_the_agent_both_roles_and_the_workers_adapter():
    recipe = load_recipe(None, {"env.name": "support.roles:Lookup", "method": "m_grpo"})
    roles = {name: (role.trained, role.adapter) for name, role in recipe.rollout.roles.items()}
    assert (recipe.agent.name, recipe.credit.name) == ("delegating", "m_grpo")
    assert roles == {"planner": (True, None), "worker": (True, "worker")}
    assert recipe.agent.settings["report_tokens"] == 256


def test_a_malformed_worker_is_discouraged_even_in_a_win():
    group = [team_episode(1.0, "planner worker!", "planner"), team_episode(0.0, "planner worker", "planner")]
    # The planners get 1 and 0.1, and their workers 0 and 0.1. MATPO would give each worker its planner's.
    high, low = 0.5**0.5, -(0.5**0.5)
    assert token_advantages(shipped("m_grpo"), group) == pytest.approx(
        [high, low, high, low, high, low], abs=1e-4
    )


def test_m_grpo_trains_workers_apart(tmp_path):
    groups = one_update("m_grpo", tmp_path)
    assert roles_in(*groups) == {"planner": (None, True), "worker": ("worker", True)}
    assert not has_outcome_credit(groups)
