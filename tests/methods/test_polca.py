"""POLCA against scripted models, and its queue by hand."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
from support.scripted import (
    models,
    prompts_for,
    proposals_of,
    run,
    section,
    skill_of,
)
from support.shipped import shipped

from saltus import Episode, Step
from saltus.evolve import Proposal

BAG = "support.scripted:bag_of_words"


def instruction_of(folder):
    return (folder / "instruction.txt").read_text()


@pytest.mark.integration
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
    lab = SimpleNamespace(agent={"instruction": "Go"}, counts=Counter())
    return shipped("polca", {"evolve": {"encoder": BAG, **settings}}).evolve(lab)


def test_the_net_admits_the_farthest_first_and_measures_from_those_just_admitted():
    # From "Go" these are 0.77, 1.00 and 0.92 away; the first is 0.77 from the second, and the third 0.52.
    texts = ["Go alpha", "Go alpha beta gamma", "Go alpha beta", "Go"]
    admitted = {
        e: [p.text for p in polca(epsilon=e)._epsilon_net(list(map(Proposal, texts)))] for e in (0, 0.6, 0.8)
    }
    assert admitted == {0: texts[:3], 0.6: [texts[1], texts[0]], 0.8: [texts[1]]}


def test_priority_is_the_mean_or_a_clipped_bound():
    assert polca().priority([1, 0, 0, 0], 5) == 0.25 and polca().priority([], 5) == math.inf
    bound = polca(exploration=0.1, score_range=(0, 2))
    assert bound.priority([1, 0, 0, 0], 5) == pytest.approx(0.25 + 0.2 * math.sqrt(math.log(7) / 4))
    assert polca(exploration=1).priority([1, 0], 5) == 1


def test_a_lucky_newcomer_is_not_named_the_best():
    method, game = polca(least_scores=3), lambda reward: Episode("t", (Step("", "", reward),))
    method._record("Go", [game(0), game(1), game(0)])
    method._record("lucky", [game(1), game(1)])
    assert method.best == "Go"
    method._record("lucky", [game(0)])
    assert method.best == "lucky"
