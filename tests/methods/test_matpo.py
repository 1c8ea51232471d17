"""MATPO's planner sees only its workers' reports, and shares its advantage with them."""

from functools import partial

from support.games import Talk, attempts, calls_of
from support.models import make_engine
from support.role_runs import has_outcome_credit, one_update, roles_in
from support.roles import Lookup, perform
from support.shipped import shipped

from saltus.rollout import Arena, RolloutSettings

LOOKUP = partial(Lookup, turns=9)


def test_a_planner_sees_only_reports_and_each_worker_starts_afresh():
    lines = ["search red", "search red", "done", "no luck", "search blue", "search red", "search blue", "two"]
    episode, asked = perform(
        shipped("matpo", {"agent.subtasks": 2, "agent.worker_turns": 2}).agent, LOOKUP, *lines, "answer two"
    )
    assert episode.success and [step.action for step in episode.steps] == [
        "search red",
        "search red",
        "search blue",
        "answer two",
    ]
    assert [role[0] for role, _ in asked] == list("pwwwpwwwp")
    assert asked[5] == ("worker", "find blue\nsearch blue")
    assert asked[-1] == ("planner", "find blue\nsearch red: no luck\nsearch blue: two")


def test_in_free_text_the_planner_is_told_how_to_answer_and_a_worker_may_end_with_a_sentence():
    agent = shipped("matpo", {"agent.answer": "<answer>"}).agent
    lines = ["Find the year.", "search year", "Done.", "It was 1815.", "<answer>1815</answer>"]
    episode, _ = perform(agent, Talk, *lines)
    assert [step.action for step in episode.steps] == ["search year", "<answer>1815</answer>"]

    [episode] = Arena(make_engine(), Talk, agent, RolloutSettings(reply_tokens=2, max_turns=1)).play(
        attempts()
    )
    assert 'starts with "<answer>"' in episode.system


def test_matpo_gives_workers_their_planners_advantage_however_many_they_are(tmp_path):
    groups = one_update("matpo", tmp_path)
    assert roles_in(*groups) == {"planner": (None, True), "worker": (None, True)}
    assert has_outcome_credit(groups) and len({len(calls_of(episode)) for episode in groups[0]}) > 1
