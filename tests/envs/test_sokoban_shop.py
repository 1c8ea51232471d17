import random
from statistics import fmean

import pytest

from saltus import Task
from saltus.envs.shop import Shop
from saltus.envs.sokoban import Sokoban

SMALL_SOKOBAN, SMALL_SHOP = Sokoban(size=3, max_steps=6), Shop(kinds=1, products=2, options=1, max_steps=6)


def play(env, task, choose):
    outcome = env.step(choose(env.reset(task, 0)))
    while outcome.valid and not (outcome.terminated or outcome.truncated):
        outcome = env.step(choose(outcome.observation))
    assert outcome.valid
    return outcome


@pytest.mark.parametrize(
    "env",
    [
        *(Sokoban(), SMALL_SOKOBAN, Shop(), SMALL_SHOP, Shop(options=0)),
        pytest.param(Sokoban(size=5, boxes=2, max_steps=30), marks=pytest.mark.slow),
        pytest.param(Shop(kinds=8, products=6, max_steps=15), marks=pytest.mark.slow),
    ],
)
def test_the_expert_wins_in_time_in_every_split(env):
    for split in ("train", "validation", "test"):
        tasks = env.tasks(split)
        assert len(tasks) >= 50
        for task in tasks[:50]:
            last = play(env, task, lambda _: env.expert())
            assert (last.reward, last.success, last.truncated) == (1, True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "documented"), [(Sokoban(), 0.15), (SMALL_SOKOBAN, 0.25), (Shop(), 0), (SMALL_SHOP, 0.03)]
)
def test_random_play_is_as_documented(env, documented):
    rng = random.Random(0)
    ends = [play(env, task, lambda seen: rng.choice(seen.choices)) for task in env.tasks("test")[:200] * 50]
    assert fmean(end.success for end in ends) == pytest.approx(documented, abs=0.005 if documented else 0.001)


def test_sokoban_rules():
    env = Sokoban(max_steps=5)
    seen = env.reset(Task("t", {"map": "PXX_/X#OO/_O__/____"}), 0)
    assert (seen.content, seen.choices) == ("P X X _\nX # O O\n_ O _ _\n_ _ _ _", ("down",))
    outcomes = list(map(env.step, ["right", "up", "Down.", "right", "down"]))
    assert [outcome.valid for outcome in outcomes] == [False, False, True, False, True]
    assert [outcomes[1].observation, outcomes[4].observation.state] == [seen, "_XX_/_#OO/PO__/X___"]
    assert outcomes[4].truncated and env.expert() in outcomes[4].observation.choices  # Though it is lost.
    env.reset(Task("t", {"map": "+XO/_X_/___"}), 0)
    outcome = env.step("right")
    assert (outcome.observation.state, outcome.reward, outcome.terminated) == ("OP*/_X_/___", 0, False)


def test_sokoban_holds_out_whole_rooms_and_starts_with_every_box_off_its_goal():
    def rooms(split):
        maps = [task.id for task in Sokoban(boxes=2).tasks(split)]
        assert all(rows.count("X") == 2 and rows.count("/") == 3 for rows in maps)
        return {rows.translate(str.maketrans("PX+", "__O")) for rows in maps}

    assert rooms("test") and not rooms("train") & rooms("test")


def product(material, kind, price, *colours):
    return {"kind": kind, "material": material, "price": price, "options": {"colour": list(colours)}}


TASK = Task(
    "t",
    {
        "goal": {"kind": "hat", "material": "wool", "under": 25, "options": {"colour": "red"}},
        "catalogue": {
            "1": product("wool", "hat", 10, "blue", "grey"),
            "2": product("silk", "hat", 30, "red", "blue"),
            "3": product("wool", "hat", 20, "red", "blue"),
            "4": product("wool", "bag", 10, "red", "blue"),
        },
    },
)


@pytest.mark.parametrize(
    ("actions", "score"),
    [
        ("search hat, open 3, choose blue, choose red", 1),
        ("search hat, open 3, choose red, choose blue", 2 / 3),
        ("search hat, open 3, choose red, back, open 3", 2 / 3),
        ("search hat, open 1, choose red", 2 / 3),
        ("search hat, open 2, choose red", 1 / 3),
        ("search wool, open 4, choose red", 0),
    ],
)
def test_the_shops_score(actions, score):
    (env := Shop()).reset(TASK, 0)
    last = list(map(env.step, [*actions.split(", "), "buy"]))[-1]
    assert (last.reward, last.success, last.terminated) == (score, score == 1, True)


def test_the_shops_pages():
    start = (env := Shop(max_steps=7)).reset(TASK, 0)
    assert env.instructions.endswith("Goal: buy wool hat, red, under $25.")
    outcomes = list(
        map(env.step, ["buy", "", "search dog", "Search a wool hat.", "open 2", "open 3", "choose red"])
    )
    assert [outcome.observation.content for outcome in outcomes] == [
        *["Cannot do that. No results."] * 2,
        "No results.",
        "1: wool hat, $10. 3: wool hat, $20.",
        "Cannot do that. 1: wool hat, $10. 3: wool hat, $20.",
        "3: wool hat, $20. Colour: red, blue.",
        "3: wool hat, $20. Colour: red, blue. Chosen: red.",
    ]
    states = [start.state, *(outcome.observation.state for outcome in outcomes)]
    assert [states.index(state) for state in states] == [0, 0, 0, 0, 4, 4, 6, 7] and outcomes[-1].truncated


def test_the_shops_expert_does_not_know_options_that_it_has_not_seen():
    (env := Shop()).reset(TASK, 0)
    for move in ("search hat", "open 1", "back", "open 3", "choose red", "buy"):
        assert env.expert() == move
        env.step(move)
