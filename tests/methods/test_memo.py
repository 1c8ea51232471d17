"""MEMO against scripted models, and its memories by hand."""

import json
import random
import re
from collections import Counter

import pytest
from support.scripted import (
    Nim,
    fields,
    models,
    proposals_of,
    run,
    section,
)

from saltus import Episode, SaltusError, Step, Task, logs
from saltus.methods.memo.games import Openings, Positions
from saltus.methods.memo.insights import Operations, apply_operations
from saltus.rollout import Attempt


def instruction_of(folder):
    return (folder / "instruction.txt").read_text()


def nim_player():
    rng = random.Random(0)

    def play(request):
        pile = int(re.findall(r"Pile (\d+)", request["messages"][-1]["content"])[0])
        knows = "threes" in request["messages"][0]["content"] and rng.random() < 0.95
        return str(pile % 3 if knows and pile % 3 else rng.choice([1, 2]))

    return play


def nim_writer():
    """Only the insight drawn from a position tells how to win, and only a prompt written from it has it."""
    count = iter(range(10**6))

    def write(request):
        prompt = request["messages"][-1]["content"]
        if fields(request) == {"note"}:
            return json.dumps({"note": "Leave threes." if "## Position" in prompt else "Be quick about it."})
        if fields(request) == {"operations"}:
            edits = [{"do": "remove", "number": 1}, {"do": "remove", "number": 9}]
            return json.dumps({"operations": edits if "1. Be quick" in prompt else []})
        number = next(count)
        return json.dumps(
            {"instruction": f"Style {number}. {section(prompt, 'Insights') * (number % 3 == 0)}"}
        )

    return write


@pytest.mark.integration
def test_memo_turns_insights_into_the_prompt_that_wins(tmp_path):
    settings = {"population": 4, "deals": 12, "reflections": 2, "positions": 2}
    with models(nim_player(), nim_writer()) as (changes, acts, _):
        changes |= {
            "method": "memo",
            "evolve": settings,
            "env.name": Nim,
            "eval.temperature": 1,
            "eval.tasks": 100,
        }
        result = run(folder := tmp_path / "run", changes, budget__rounds=3)
    assert "threes" in instruction_of(folder) and result.after.success > 0.75 > 0.65 > result.before.success
    assert (folder / "insights.txt").read_text() == "- Leave threes.\n" and result.proposals["invalid"] == 1
    assert ["style" in row["critique"] for row in proposals_of(folder)] == [True] * 3 + [False] * 6
    first, second = (logs.read(folder / f"episodes/update-00000{number}.jsonl") for number in (2, 3))
    assert len(first) == 4 * 12 * 2 and [e.seed for e in first[::2]] == [e.seed for e in first[1::2]]
    replays, parents = [e for e in second if e.parent], {e.id: e for e in first}
    assert not any(e.parent for e in first) and 0.2 < len(replays) / len(second) < 0.6
    for game in replays:
        ours, theirs = (e.steps[: game.parent.step] for e in (game, parents[game.parent.episode]))
        assert [s.action for s in ours] == [s.action for s in theirs] and not any(s.signals for s in ours)
    assert any(request["messages"][0]["role"] == "user" for request in acts[-50:])  # The held-out opponent.


def test_memo_refuses_a_game_for_one(tmp_path):
    with models() as (changes, _, _), pytest.raises(SaltusError, match="plays both sides"):
        run(tmp_path / "run", changes | {"evolve": {"method": "memo", "deals": 1}})


def test_operations_go_by_the_old_numbers_and_the_bank_keeps_the_newest_fifty():
    def merge(bank, *operations):
        return apply_operations(bank, Operations(operations=operations).operations)

    assert merge(
        ["take the centre", "block the enemy line", "corners are weak"],
        {"do": "remove", "number": 1},
        {"do": "edit", "number": 3, "insight": "corners are strong"},
        {"do": "add", "insight": "always block the enemy"},
        {"do": "add", "insight": "block early, fork late"},
        {"do": "edit", "number": 1, "insight": "gone"},
    ) == (["block the enemy line", "corners are strong", "block early, fork late"], 1)
    assert merge(list(map(str, range(50))), {"do": "add", "insight": "new"})[0] == [
        *map(str, range(1, 50)),
        "new",
    ]


def game(moves, reward):
    steps = [
        Step(f"after {moves[:i]}", move, 0.0, actor="other" * (i % 2) or None) for i, move in enumerate(moves)
    ]
    return Episode("t", (*steps, Step(f"end {moves}", "", reward)), seed=0, success=reward > 0)


def test_rare_openings_are_replayed_more():
    openings, rng = Openings(), random.Random(0)
    for moves in ["a"] * 32 + ["b"]:
        openings.add(Attempt(Task("t"), 0, "0"), game(moves, 1))
    drawn = Counter(openings.sample(rng).fork.parent.steps[0].action for _ in range(4000))
    assert drawn["b"] / drawn["a"] == pytest.approx(32**0.6, rel=0.15)


def test_positions_are_ranked_by_how_lopsided_they_are_for_the_side_to_move():
    positions = Positions()
    for moves, reward in [("ax", -1)] * 3 + [("by", 1)] * 2 + [("cz", 1)]:
        positions.add(game(moves, reward))
    assert positions.most_decisive(9) == [
        "after a\nx: won 3",
        "end by\n: won 2",
        "after \na: lost 3\nb: won 2\nc: won 1",
    ]
