"""POLCA, MEMO and prompt replay, against scripted models."""

import json
import math
import random
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from support.scripted import (
    Nim,
    bag_of_words,
    fields,
    models,
    prompts_for,
    proposals_of,
    run,
    section,
    skill_of,
)

from saltus import Episode, SaltusError, Step, Task, logs
from saltus.evolve import Proposal
from saltus.methods.memo.games import Openings, Positions
from saltus.methods.memo.insights import Operations, merged
from saltus.methods.polca.search import POLCA
from saltus.rollout import Attempt

BAG = "support.scripted:bag_of_words"


def instruction_of(folder):
    return (folder / "instruction.txt").read_text()


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_polca_finds_the_best_text_through_the_noise(seed, tmp_path):
    polca = {"method": "polca", "encoder": BAG, "minibatch": 6, "candidates": 3, "least_scores": 30}
    with models() as (changes, _, writes):
        result = run(tmp_path / "run", changes | {"evolve": polca}, seed=seed, budget__rounds=30)
    assert (
        skill_of(instruction_of(tmp_path / "run")) == 3
        and result.after.success > 0.7 > 0.25 > result.before.success
    )
    rows = proposals_of(tmp_path / "run")
    assert any(skill_of(row["text"]) < skill_of(row["parent"]) and row["kept"] for row in rows)
    assert len({row["text"] for row in rows}) == len(rows) and result.proposals["duplicate"] > 0
    first, second = prompts_for(writes, "note")[:2]
    assert section(first, "Summary") == "(none)" and section(second, "Summary").startswith("note ")
    assert all(
        section(prompt, "Summary").startswith("note ") for prompt in prompts_for(writes, "instruction")
    )


@pytest.mark.parametrize("shown", [1, 3])
def test_polca_shows_the_writer_so_many_episodes(shown, tmp_path):
    with models() as (changes, _, writes):
        polca = {"method": "polca", "encoder": BAG, "minibatch": 4, "shown": shown}
        run(tmp_path / "run", changes | {"evolve": polca}, budget__rounds=1)
    assert prompts_for(writes, "instruction")[0].count("Agent: ") == shown


def polca(**settings):
    return POLCA(
        SimpleNamespace(agent={"instruction": "Go"}, counts=Counter()), encoder=bag_of_words, **settings
    )


def test_the_net_admits_the_farthest_first_and_measures_from_those_just_admitted():
    # From "Go" these are 0.77, 1.00 and 0.92 away; the first is 0.77 from the second, and the third 0.52.
    texts = ["Go alpha", "Go alpha beta gamma", "Go alpha beta", "Go"]
    admitted = {
        e: [p.text for p in polca(epsilon=e)._far_apart(list(map(Proposal, texts)))] for e in (0, 0.6, 0.8)
    }
    assert admitted == {0: texts[:3], 0.6: [texts[1], texts[0]], 0.8: [texts[1]]}


def test_priority_is_the_mean_or_a_clipped_bound():
    assert polca().priority([1, 0, 0, 0], 5) == 0.25 and polca().priority([], 5) == math.inf
    bound = polca(exploration=0.1, score_range=(0, 2))
    assert bound.priority([1, 0, 0, 0], 5) == pytest.approx(0.25 + 0.2 * math.sqrt(math.log(7) / 4))
    assert polca(exploration=1).priority([1, 0], 5) == 1


def test_a_lucky_newcomer_is_not_named_the_best():
    method, game = polca(least_scores=3), lambda reward: Episode("t", (Step("", "", reward),))
    method._note("Go", [game(0), game(1), game(0)])
    method._note("lucky", [game(1), game(1)])
    assert method.best == "Go"
    method._note("lucky", [game(0)])
    assert method.best == "lucky"


def test_prompt_replay_judges_each_turn_blind_to_the_future_and_recalls_earlier_rounds(tmp_path):
    settings = {"method": "prompt_replay", "episodes": 1, "replay": 2, "rewrites": 3}
    with models() as (changes, _, writes):
        result = run(tmp_path / "run", changes | {"evolve": settings}, env__turns=3, budget__rounds=10)
    assert skill_of(instruction_of(tmp_path / "run")) == 3 and result.proposals["rejected"] > 0
    kept = [row["score"] for row in proposals_of(tmp_path / "run") if row["kept"]]
    assert kept == sorted(set(kept))
    second = prompts_for(writes, "reaction")[1]
    assert "turn 2." in second and "Mend turn 1." in second
    assert not re.search(r"turn 3|The end|Score", second)
    assert all(f"Mend turn {turn}." in prompts_for(writes, "note")[0] for turn in (1, 2, 3))
    recalled = [prompt.count("Instruction: Go.") for prompt in prompts_for(writes, "instruction")[::3]]
    assert recalled[:5] == [0, 1, 2, 2, 2]


def nim_player():
    draw = random.Random(0)

    def play(request):
        pile = int(re.findall(r"Pile (\d+)", request["messages"][-1]["content"])[0])
        knows = "threes" in request["messages"][0]["content"] and draw.random() < 0.95
        return str(pile % 3 if knows and pile % 3 else draw.choice([1, 2]))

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


def test_memo_turns_insights_into_the_prompt_that_wins(tmp_path):
    settings = {"method": "memo", "population": 4, "deals": 12, "reflections": 2, "positions": 2}
    with models(nim_player(), nim_writer()) as (changes, acts, _):
        changes |= {"evolve": settings, "env.name": Nim, "eval.temperature": 1, "eval.tasks": 100}
        result = run(folder := tmp_path / "run", changes, budget__rounds=3)
    assert "threes" in instruction_of(folder) and result.after.success > 0.75 > 0.65 > result.before.success
    assert (folder / "insights.txt").read_text() == "- Leave threes.\n" and result.proposals["invalid"] == 1
    assert ["style" in row["critique"] for row in proposals_of(folder)] == [True] * 3 + [False] * 6
    first, second = (logs.read(folder / f"episodes/update-00000{number}.jsonl") for number in (2, 3))
    assert len(first) == 4 * 12 * 2 and [e.seed for e in first[::2]] == [e.seed for e in first[1::2]]
    replays, parents = [e for e in second if e.parent], {e.id: e for e in first}
    assert not any(e.parent for e in first) and 0.2 < len(replays) / len(second) < 0.6
    for game in replays:
        ours, theirs = (own.steps[: game.parent.step] for own in (game, parents[game.parent.episode]))
        assert [s.action for s in ours] == [s.action for s in theirs] and not any(s.signals for s in ours)
    assert any(request["messages"][0]["role"] == "user" for request in acts[-50:])  # The held-out opponent.


def test_memo_refuses_a_game_for_one(tmp_path):
    with models() as (changes, _, _), pytest.raises(SaltusError, match="plays both sides"):
        run(tmp_path / "run", changes | {"evolve": {"method": "memo", "deals": 1}})


def test_operations_go_by_the_old_numbers_and_the_bank_keeps_the_newest_fifty():
    def merge(bank, *operations):
        return merged(bank, Operations(operations=operations).operations)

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
        Step(f"after {moves[:at]}", move, 0.0, actor="other" * (at % 2) or None)
        for at, move in enumerate(moves)
    ]
    return Episode("t", (*steps, Step(f"end {moves}", "", reward)), seed=0, success=reward > 0)


def test_rare_openings_are_replayed_more():
    openings, draw = Openings(), random.Random(0)
    for moves in ["a"] * 32 + ["b"]:
        openings.add(Attempt(Task("t"), 0, "0"), game(moves, 1))
    drawn = Counter(openings.draw(draw).fork.parent.steps[0].action for _ in range(4000))
    assert drawn["b"] / drawn["a"] == pytest.approx(32**0.6, rel=0.15)


def test_positions_are_ranked_by_how_lopsided_they_are_for_the_side_to_move():
    positions = Positions()
    for moves, reward in [("ax", -1)] * 3 + [("by", 1)] * 2 + [("cz", 1)]:
        positions.add(game(moves, reward))
    assert positions.telling(9) == [
        "after a\nx: won 3",
        "end by\n: won 2",
        "after \na: lost 3\nb: won 2\nc: won 1",
    ]
