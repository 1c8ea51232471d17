"""`quiz` and `repair`."""

import pytest

from saltus import Task
from saltus.envs.quiz import Quiz
from saltus.envs.repair import Repair


@pytest.mark.parametrize("env", [Quiz(), Quiz(hops=1, things=2, rooms=3), Repair(), Repair(lines=3)])
def test_the_expert_wins_by_legal_moves_in_every_split(env):
    for split in ("train", "validation", "test"):
        tasks = env.tasks(split)
        assert len(tasks) >= 50
        for task in tasks[:20]:
            seen, reward = env.reset(task, 0), 0
            while not reward:
                assert env.expert() in seen.choices
                outcome = env.step(env.expert())
                seen, reward = outcome.observation, outcome.reward
                assert not outcome.truncated
            assert (reward, outcome.terminated, outcome.success) == (1, True, True)


def test_quiz():
    env = Quiz(things=2, found_reward=0.5, max_steps=9)
    facts = [["Ann", "cup", "hall"], ["Bob", "key", "attic"]]
    assert env.reset(Task("t", {"facts": facts, "asked": 1}), 0).content == "Where is the thing of Bob?"
    outcomes = list(map(env.step, ["Search bob.", "search dog", "search key", "search key", "answer hall"]))
    assert [(outcome.observation.content, outcome.reward, outcome.valid) for outcome in outcomes] == [
        ("Bob owns the key.", 0, True),
        ("Cannot do that.", 0, False),
        ("The key is in the attic.", 0.5, True),
        ("The key is in the attic.", 0, True),
        ("Wrong.", 0, True),
    ]
    assert env.details() == {"answer": "attic"} and outcomes[-1].terminated and not outcomes[-1].success


def test_repair():
    env = Repair(progress_reward=1, max_steps=9)
    seen = env.reset(Task("t", {"names": ["total", "last"], "expressions": ["len(xs)", "xs[0]"]}), 0)
    assert seen.content == "total = len(xs)\nlast = xs[0]\ntotal is 5, not 23. last is 4, not 7."
    edits = ["```python\ntotal=sum( xs )\n```", "last = exit()", "", "total = min(xs)", env.expert()]
    assert [(o.signals["score"], o.reward, o.valid) for o in map(env.step, edits)] == [
        (0.5, 0.5, True),
        (0.5, 0, False),
        (0.5, 0, False),
        (0, -0.5, True),
        (1, 2, True),
    ]
