"""The ALFWorld simulator on a small game of our own, and against the stock engine."""

import json
import random
import re
import sys

import pytest
from support.pantry import GAME

from saltus import SaltusError
from saltus.envs.adapters.alfworld.simulator import Simulator, View, display_names
from saltus.envs.adapters.alfworld.stock import StockEngine, _interpreter

TRANSCRIPT = [
    ("walk to shelf 1", "At spot 1. On top: a jar 2, a jar 1, and a lamp 1."),
    ("look", "Gone from here: nothing."),
    ("flick lamp 1", "Click."),
    (" grab jar 1 from shelf 1\n", "You grab the jar 1."),
    ("look", "Gone from here: jar 1."),
    ("study jar 1", "Just a item."),
    ("walk to crate 1", "At spot 2. It is shut."),
    ("drop jar 1 in crate 1", "Nothing happens."),
    ("lift lid of crate 1", "Inside: nothing."),
    ("drop jar 1 in crate 1", "Beside it: nothing."),
    ("walk to sinkbasin 1", "At spot 1. On top: nothing."),
    ("grab jar 2 from shelf 1", "You grab the jar 2."),
    ("look", "Gone from here: jar 2, and jar 1."),
    ("walk to crate 1", "At spot 2. Inside: a jar 1."),
    ("drop jar 2 in crate 1", "Beside it: jar 1."),
]


def edited(old, new):
    assert sum(text.count(old) for text in GAME.values()) == 1
    return {part: text.replace(old, new) for part, text in GAME.items()}


def after(*commands, game=GAME):
    simulator = Simulator()
    return simulator, [simulator.reset(game), *map(simulator.step, commands)][-1]


def test_a_game_is_played_to_the_win():
    simulator, view = after()
    assert view == View(
        "-= Pantry =-\n\nYou see a crate 1, a shelf 1, and a sinkbasin 1.\n\n"
        "Your task is to: put two jars in crate.",
        ["look", "walk to crate 1", "walk to shelf 1", "walk to sinkbasin 1"],
        False,
    )
    views = [simulator.step(command) for command, _ in TRANSCRIPT]
    assert [view.text for view in views] == [text for _, text in TRANSCRIPT]
    assert [view.won for view in views] == [False] * 14 + [True]
    assert simulator.step("dance").won and not simulator.step("grab jar 1 from crate 1").won


def test_commands_leave_out_what_changes_nothing_and_what_has_an_undeclared_type():
    _, view = after("walk to shelf 1")  # No walk to either box here, and no study of what is not in hand.
    grabs = ["grab jar 1 from shelf 1", "grab jar 2 from shelf 1"]
    assert view.commands == ["flick lamp 1", *grabs, "look", "walk to crate 1"]
    assert "study jar 1" in after("walk to shelf 1", game=edited("spot, ?b", "spot ?b"))[1].commands


def test_an_inadmissible_command_changes_nothing():
    simulator, start = after()
    start.commands.append("dance")
    for command in ("dance", "", "Look", "walk  to shelf 1"):
        assert simulator.step(command) == View("Nothing happens.", start.commands[:-1], False)


def test_facts_are_those_that_commands_change_and_that_matter():
    simulator, _ = after("walk to shelf 1", "look", "flick lamp 1", "grab jar 2 from shelf 1")
    assert simulator.facts() == [
        "at me spot_bar_2",
        "busy me",
        "holds me jar_bar_a",
        "in jar_bar_b shelf_bar_a",
        "in lamp_bar_a shelf_bar_a",
        "tried lamp_bar_a",
    ]


def test_conditional_effects_read_the_state_before_the_command():
    game = edited("(and (not (= ?i ?j)) (in ?i Crate_bar_a) (in ?j Crate_bar_a))", "(lit ?i)")
    simulator, _ = after("walk to shelf 1", game=game)
    assert [simulator.step("flick lamp 1").won for _ in range(3)] == [True, False, True]
    assert "lit lamp_bar_a" in simulator.facts()


def test_a_command_is_worded_again_if_it_depends_on_the_state():
    game = edited('"look";', '"look at [{i.name | stands(b:box, s:spot) & in(i:item, b:box)}]";')
    simulator, view = after("walk to shelf 1", game=game)
    assert "look at jar 2, jar 1, and lamp 1" in view.commands
    assert "look at jar 2, and lamp 1" in simulator.step("grab jar 1 from shelf 1").commands


def test_simulators_share_a_parse_and_no_state():
    first, start = after()
    facts = first.facts()
    second, _ = after("walk to shelf 1", "grab jar 1 from shelf 1")
    assert first._game is second._game and first.facts() == facts != second.facts()
    assert second.reset(json.loads(json.dumps(GAME))) == start and second.facts() == facts


def test_objects_are_numbered_downwards():
    ids = ["mug_bar_1", "mug_bar_2", "sink_bar_1", "sink_bar_1_bar_sinkbasin", "a_dot_b"]
    assert [display_names(ids)[key] for key in ids] == ["mug 2", "mug 1", "sink 1", "sinkbasin 1", "a.b "]


@pytest.mark.parametrize(
    ("old", "new", "construct"),
    [
        ("(not (busy ?a)) (not", "(forall (?x - item) (lamp ?x)) (not", "(forall (?x - item)"),
        ("(not (busy ?a)) (not", "(imply (busy ?a) (lamp ?i)) (not", "(imply"),
        ("(not (lamp ?i))", "(not (and (lamp ?i)))", "(not (and"),
        ("(not (lamp ?i))", "(lamp ?unbound)", "(lamp ?unbound)"),
        ("(not (lamp ?i))", "(lamp ?i ?b)", "(lamp ?i ?b)"),
        ("(not (lamp ?i))", "(or (lit ?i) (lamp ?i))" * 7, "more than 64 alternatives"),
        ("(not (lamp ?i))", "(and " * 50 + ")" * 50, "levels deep"),
        ("(not (lamp ?i))", "(", "unbalanced"),
        (":effect (open ?b)", ":effect (forall (?x - box) (open ?x))", "(forall"),
        (":effect (open ?b)", ":effect (when (busy ?a) (open ?b))", "action lift"),
        ("(:functions", "(:derived (lit ?i) (lamp ?i)) (:functions", "section :derived"),
        ("me - agent", "me - (either agent box)", "(either agent box)"),
        ("me - agent", "me - ghost", "me - ghost"),
        ("tool - item  item", "tool - item  item - tool", "descend from object"),
        ("(lamp Lamp_bar_a)", "(lamp Ghost)", "(lamp ghost)"),
        ("(:domain pantry)", "(:domain cellar)", "not for the domain pantry"),
        ("Click.", "{i.name.upper()}", "i.name.upper()"),
        ("Click.", "{__import__('os')}", "__import__"),
        ("Click.", "Click; clack.", "';'"),
        ("Click.", "{j | lit(j:item)}", "depends on lit"),
        ("Click.", "{j | not_busy(j:agent)}", "depends on not_busy"),
        ("Click.", "{j | lamp(j:ghost)}", "arguments of lamp"),
        ("Click.", "{j | lamp(j)}", "variable 'j'"),
        ("Click.", "#missing#", "#missing#"),
        ("Click.", "{j}", "variable j"),
        ('#items#."},\n      {"cond', '#contents#"},\n      {"cond', "levels deep"),
        ("action Flick {", "action Flip {", "flick, which the grammar lacks"),
        ('feedback :: "Click.";', 'pddl :: """x""";', "pddl ::"),
        ('"task": [', '"task" [', "not a JSON object"),
        ("grab {i} from {b}", "grab jar 1 from {b}", "several different results"),
        ("Jar_bar_b Lamp_bar_a - item", "- item Jar_bar_b Lamp_bar_a - tool", "several types"),
    ],
    ids=lambda text: text[:24],
)
def test_what_is_not_supported_is_refused(old, new, construct):
    with pytest.raises(SaltusError, match=re.escape(construct) + '.*; set env.engine = "stock"$'):
        after(*(command for command, _ in TRANSCRIPT), game=edited(old, new))


def test_a_game_needs_all_its_parts():
    with pytest.raises(SaltusError, match="has no grammar; run alfworld-download"):
        Simulator().reset(GAME | {"grammar": None})


@pytest.mark.slow
def test_the_simulator_and_the_stock_engine_agree_with_plain_textworld(monkeypatch):
    monkeypatch.setattr("sys.argv", ["ours"])
    simulator, stock, plain, rng = Simulator(), StockEngine(), _interpreter(), random.Random(0)
    view = stock.reset(GAME)
    assert view == simulator.reset(GAME) and sys.argv == ["ours"]
    plain.load(GAME)
    seen = plain.reset()
    for i in range(80):
        assert view == (seen.feedback, seen.admissible_commands, seen.won)
        command = TRANSCRIPT[i][0] if i < len(TRANSCRIPT) else rng.choice([*view.commands, "dance"])
        view, seen = stock.step(command), plain.step(command)[0]
        assert view == simulator.step(command) and stock.facts() == simulator.facts()
    stock.close()


@pytest.mark.slow
def test_the_stock_engine_plans_from_the_present_state():
    stock = StockEngine()
    game = edited("[{b.name | stands(b:box, end:spot)}]", "{b}")
    # TextWorld can word a plan only if its commands are plain, and its preconditions have no `exists`.
    game["pddl_problem"] = game["pddl_problem"].replace("(lidded Crate_bar_a)", "")
    for commands in (["walk to shelf 1", "grab jar 1 from shelf 1"], []):
        stock.reset(game)
        for command in commands:
            stock.step(command)
        assert [stock.step(command) for command in stock.plan()][-1].won
        stock.close()
