"""The ALFWorld environment on small games of our own. The slow tests use the real domain and engine."""

import json
import random
import re
from collections import Counter

import pytest
from benchmark_cases import opened, played
from transformers import AutoTokenizer

from saltus import SaltusError, Task, logs
from saltus.cli import main
from saltus.envs.adapters.alfworld import ALFWorld
from saltus.envs.adapters.alfworld.notes import Notes
from saltus.envs.adapters.alfworld.teacher import parse_goal
from saltus.envs.processes import Isolated
from saltus.recipe.load import load_recipe
from saltus.train import evaluate, train

HERE = "(atLocation ?a ?l) (receptacleAtLocation ?r ?l)"
IS_OPEN = "(or (not (openable ?r)) (opened ?r))"
WITH_OBJECT = "?a - agent ?l - location ?o - object ?r - receptacle"
DOMAIN = f"""
(define (domain alfred) (:requirements :adl :typing) (:types agent location receptacle object rtype otype)
  (:predicates
    (atLocation ?a - agent ?l - location) (receptacleAtLocation ?r - receptacle ?l - location)
    (receptacleType ?r - receptacle ?t - rtype) (objectType ?o - object ?t - otype)
    (canContain ?rt - rtype ?ot - otype) (inReceptacle ?o - object ?r - receptacle)
    (openable ?r - receptacle) (opened ?r - receptacle) (holds ?a - agent ?o - object) (holdsAny ?a - agent)
    (pickupable ?o - object) (heatable ?o - object) (isHot ?o - object)
    (toggleable ?o - object) (isToggled ?o - object))
  (:action Go :parameters (?a - agent ?lStart - location ?lEnd - location ?r - receptacle)
    :precondition (and (atLocation ?a ?lStart) (receptacleAtLocation ?r ?lEnd))
    :effect (and (not (atLocation ?a ?lStart)) (atLocation ?a ?lEnd)))
  (:action Open :parameters (?a - agent ?l - location ?r - receptacle)
    :precondition (and {HERE} (openable ?r) (not (opened ?r))) :effect (and (opened ?r)))
  (:action Close :parameters (?a - agent ?l - location ?r - receptacle)
    :precondition (and {HERE} (openable ?r) (opened ?r)) :effect (and (not (opened ?r))))
  (:action Take :parameters ({WITH_OBJECT})
    :precondition (and {HERE} {IS_OPEN} (pickupable ?o) (inReceptacle ?o ?r) (not (holdsAny ?a)))
    :effect (and (not (inReceptacle ?o ?r)) (holds ?a ?o) (holdsAny ?a)))
  (:action Put :parameters ({WITH_OBJECT} ?ot - otype ?rt - rtype)
    :precondition (and {HERE} {IS_OPEN} (holds ?a ?o) (objectType ?o ?ot) (receptacleType ?r ?rt)
      (canContain ?rt ?ot))
    :effect (and (inReceptacle ?o ?r) (not (holds ?a ?o)) (not (holdsAny ?a))))
  (:action Heat :parameters ({WITH_OBJECT})
    :precondition (and {HERE} (heatable ?o) (holds ?a ?o) (receptacleType ?r MicrowaveType))
    :effect (and (isHot ?o)))
  (:action Use :parameters ({WITH_OBJECT})
    :precondition (and {HERE} (toggleable ?o) (inReceptacle ?o ?r)) :effect (and (isToggled ?o))))
"""
WORDINGS = {
    "old": ("put {o} in/on {r}", "You put the {o.name} in/on the {r.name}.", "{lend.name}"),
    "new": ("move {o} to {r}", "You move the {o.name} to the {r.name}.", "{r.name}"),
}
PLACES = {"Cabinet": 3, "Desk": 1, "Microwave": 1, "Shelf": 2}
LAYOUT = {
    "Egg 1": "Cabinet 2",
    "Egg 2": "Shelf 2",
    "Mug 1": "Desk 1",
    "Mug 2": "Desk 1",
    "DeskLamp 1": "Shelf 1",
}
GOALS = {
    "pick": ("pick_and_place_simple", "put a {0} in {1}", "(inReceptacle ?o ?r)"),
    "heat": ("pick_heat_then_place_in_recep", "put a hot {0} in {1}", "(inReceptacle ?o ?r) (isHot ?o)"),
    "pick2": (
        "pick_two_obj_and_place",
        "put two {0} in {1}",
        "(inReceptacle ?o ?r) (inReceptacle ?p ?r) (not (= ?o ?p)) (objectType ?p {0}Type)",
    ),
    "look": (
        "look_at_obj_in_light",
        "look at {0} under the {1}",
        f"(holds ?a ?o) (isToggled ?p) (inReceptacle ?p ?r) {HERE}",
    ),
}


def grammar(sentence, wording):
    put, was_put, arrival = WORDINGS[wording]
    contents = "you see [{o.indefinite + ' ' + o.name | inreceptacle(o:object, r:receptacle)}]."
    places = "[{r.indefinite + ' ' + r.name | receptacleatlocation(r:receptacle, l:location)}]"
    actions = {
        "Go": ("go to {r}", f"You arrive at {arrival}. #place#"),
        "Open": ("open {r}", "You open the {r.name}. #place#"),
        "Close": ("close {r}", "You close the {r.name}."),
        "Take": ("take {o} from {r}", "You pick up the {o.name} from the {r.name}."),
        "Put": (put, was_put),
        "Heat": ("heat {o} with {r}", "You heat the {o.name} using the {r.name}."),
        "Use": ("use {o}", "You turn on the {o.name}."),
    }
    rules = {
        "intro": [{"rhs": f"-= Welcome! =-\n\nYou see {places}.\n\n#task#"}],
        "task": [{"rhs": f"Your task is to: {sentence}."}],
        "place": [
            {"condition": "opened(r:receptacle)", "rhs": "The {r.name} is open. In it, " + contents},
            {"condition": "openable(r:receptacle)", "rhs": "The {r.name} is closed."},
            {"rhs": "On the {r.name}, " + contents},
        ],
        "list_empty": [{"rhs": "nothing"}],
        "list_separator": [{"rhs": ", "}],
        "list_last_separator": [{"rhs": ", and "}],
    } | {f"{name}.feedback": [{"rhs": feedback}] for name, (_, feedback) in actions.items()}
    return f'grammar :: """\n{json.dumps(rules, indent=1)}\n""";\n' + "".join(
        f'action {name} {{\n template :: "{command}";\n feedback :: "#{name}.feedback#";\n}}\n'
        for name, (command, _) in actions.items()
    )


def pddl_name(name):
    kind, number = name.split()
    return f"{kind}_bar_{10 - int(number)}"  # The game numbers them downwards.


def problem(layout, goal):
    """Cabinets 1 and 2 share a location. Only eggs can be heated, and no desk takes an egg."""
    objects = ["agent1 - agent", "loc_bar_0 - location", "EggType MugType DeskLampType - otype"]
    facts = ["(atLocation agent1 loc_bar_0)"]
    for kind, count in PLACES.items():
        objects.append(f"{kind}Type - rtype")
        facts += [f"(canContain {kind}Type {item}Type)" for item in ["Mug", "Egg"][: 1 + (kind != "Desk")]]
        for number in range(1, count + 1):
            place, shares = pddl_name(f"{kind} {number}"), (kind, number) == ("Cabinet", 2)
            location = f"loc_bar_{kind}{number - shares}"
            objects += [f"{place} - receptacle", *[f"{location} - location"] * (not shares)]
            facts += [f"(receptacleType {place} {kind}Type)", f"(receptacleAtLocation {place} {location})"]
            facts += [f"(openable {place})"] * (kind in ("Cabinet", "Microwave"))
    traits = {"Egg": ["pickupable", "heatable"], "Mug": ["pickupable"], "DeskLamp": ["toggleable"]}
    for name, place in layout.items():
        item, kind = pddl_name(name), name.split()[0]
        objects.append(f"{item} - object")
        facts += [f"(objectType {item} {kind}Type)", f"(inReceptacle {item} {pddl_name(place)})"]
        facts += [f"({trait} {item})" for trait in traits[kind]]
    return (
        f"(define (problem room) (:domain alfred) (:objects {' '.join(objects)}) (:init {' '.join(facts)}) "
        f"(:goal (exists ({WITH_OBJECT} ?p - object) (and {goal}))))"
    )


def write_game(root, goal, folder="train", room=1, layout=LAYOUT, wording="old"):
    """`goal` is like "heat Egg Shelf"."""
    task_type, target, destination = goal.split()
    prefix, sentence, condition = GOALS[task_type]
    condition = f"(objectType ?o {target}Type) {condition.format(target)}"
    condition += f" (receptacleType ?r {destination}Type)" * (task_type != "look")
    game = {
        "pddl_domain": DOMAIN,
        "grammar": grammar(sentence.format(target, destination).lower(), wording),
        "pddl_problem": problem(layout, condition),
        "solvable": True,
    }
    task = Task(f"{folder}/{prefix}-{target}-None-{destination}-{room}/trial")
    (place := root / "json_2.1.1" / task.id).mkdir(parents=True)
    (place / "game.tw-pddl").write_text(json.dumps(game))
    return task


def taught(env):
    """The teacher's commands to the end of the episode, which it must win."""
    commands = []
    while True:
        commands.append(env.expert())
        outcome = env.step(commands[-1])
        assert outcome.valid and not outcome.truncated, commands
        if outcome.terminated:
            return commands


@pytest.fixture
def rooms(tmp_path):
    """Twelve training rooms with two games each, and two test games."""
    goals = [
        "pick Mug Shelf",
        "heat Egg Shelf",
        "pick2 Egg Cabinet",
        "look Mug DeskLamp",
        "pick Egg Microwave",
    ]
    for room in range(12):
        for goal in (goals[room % 5], goals[(room + 2) % 5]):
            write_game(tmp_path, goal, room=room)
    write_game(tmp_path, "pick Mug Cabinet", "valid_seen")
    write_game(tmp_path, "pick Mug Microwave", "valid_unseen", room=99)
    return tmp_path


@pytest.mark.parametrize("wording", WORDINGS)
def test_the_notes_of_an_episode(tmp_path, wording):
    env, task = ALFWorld(tmp_path, notes=True), write_game(tmp_path, "pick2 Egg Shelf", wording=wording)
    assert env.reset(task, 0).content == "Unsearched: cabinet desk microwave shelf\nAt start"
    assert env.instructions == "Task: put two egg in shelf."
    put = WORDINGS[wording][0]
    rest, seen = "Unsearched: cabinet 1 shelf 1", "Seen: egg 2 at shelf 2"
    for command, expected in [
        ("go to desk 1", "Unsearched: cabinet microwave shelf\nAt desk 1: nothing"),
        ("take egg 1 from desk 1", "Unsearched: cabinet microwave shelf\nAt desk 1: nothing"),
        ("take mug 2 from desk 1", "At desk 1\nHolding mug 2"),
        ("go to shelf 2", "At shelf 2: egg 2\nHolding mug 2"),
        (put.format(o="mug 2", r="shelf 2"), "Unsearched: cabinet microwave shelf 1\nAt shelf 2: egg 2"),
        ("go to cabinet 2", f"Unsearched: cabinet microwave shelf 1\n{seen}\nAt cabinet 2 closed"),
        ("open cabinet 2", f"Unsearched: microwave cabinet 1 shelf 1\n{seen}\nAt cabinet 2: egg 1"),
        ("close cabinet 2", f"Unsearched: microwave cabinet 1 shelf 1\n{seen}\nAt cabinet 2 closed: egg 1"),
        ("open cabinet 2", f"Unsearched: microwave cabinet 1 shelf 1\n{seen}\nAt cabinet 2: egg 1"),
        ("take egg 1 from cabinet 2", None),
        ("go to microwave 1", None),
        ("open microwave 1", f"{seen}\nAt microwave 1\nHolding egg 1"),
        ("heat egg 1 with microwave 1", f"{seen}\nAt microwave 1\nHolding hot egg 1"),
        (put.format(o="egg 1", r="microwave 1"), f"{rest}\n{seen}\nAt microwave 1: hot placed egg 1"),
        ("go to desk 1", f"{rest}\n{seen}, hot placed egg 1 at microwave 1\nAt desk 1: nothing"),
    ]:
        observation = env.step(command).observation
        assert expected in (None, observation.content), command
    assert "take mug 1 from desk 1" in observation.choices  # The choices are not pruned.


def test_the_notes_match_whole_words_and_never_hide_the_lamp():
    notes = Notes(
        "You see a desk 10, a desk 2, and a bed 1.\n\nYour task is to: look at pen under the desklamp."
    )
    pens = "a pen 4, a pen 3, a pen 2, a pen 1, a pencil 1"
    notes.update("go to bed 1", f"You arrive at loc 7. On the bed 1, you see {pens}, and a desklamp 1.")
    notes.update("use desklamp 1", "You turn on the desklamp 1.")
    notes.update("go to desk 10", "You arrive at loc 2. On the desk 10, you see nothing.")
    assert str(notes) == "Unsearched: desk 2\nSeen: lit desklamp 1 pen 1 pen 2 at bed 1\nAt desk 10: nothing"
    notes.update("examine desk 2", "On the desk 2, you see nothing.")
    notes.update("take pot 1 from desk 2", "You pick up the pot 1 from the desk 2.")
    for verb in ("heat", "cool", "clean"):
        notes.update(f"{verb} pot 1 with desk 2", f"You {verb} the pot 1 using the desk 2.")
    assert str(notes).splitlines()[::3] == ["Unsearched: nothing", "Holding clean cool pot 1"]


def test_without_notes_the_game_speaks(tmp_path):
    env, task = ALFWorld(tmp_path), write_game(tmp_path, "pick Mug Shelf", wording="new")
    assert env.reset(task, 0).content.startswith("You see a cabinet 3, a cabinet 2,")
    assert env.instructions.endswith("one command at a time. Your task is to: put a mug in shelf.")
    reply = env.step("go to shelf 2").observation.content
    assert reply == "You arrive at shelf 2. On the shelf 2, you see a egg 2."


@pytest.mark.parametrize("wording", WORDINGS)
def test_the_teacher_searches_where_the_training_games_had_the_object(tmp_path, wording):
    write_game(tmp_path, "pick Egg Shelf", layout={"Egg 1": "Cabinet 1", "Egg 2": "Cabinet 2"})
    for room in range(2, 6):
        write_game(
            tmp_path, "pick Egg Shelf", room=room, layout={f"Egg {n}": f"Cabinet {n}" for n in (1, 2, 3)}
        )
    for room in range(20):  # Test games, however many, are not counted.
        write_game(tmp_path, "heat Egg Shelf", "valid_seen", room, {"Egg 1": "Desk 1"}, wording)
    task = write_game(tmp_path, "heat Egg Shelf", "valid_unseen", 1, {"Egg 1": "Cabinet 2"}, wording)
    (env := ALFWorld(tmp_path)).reset(task, 0)
    assert taught(env) == [
        *("go to cabinet 1", "open cabinet 1"),
        *("go to cabinet 3", "open cabinet 3"),  # The game has no `go to cabinet 2` from cabinet 1.
        *("go to cabinet 2", "open cabinet 2", "take egg 1 from cabinet 2"),
        *("go to microwave 1", "heat egg 1 with microwave 1"),
        *("go to shelf 1", WORDINGS[wording][0].format(o="egg 1", r="shelf 1")),
    ]


def test_a_teacher_with_a_temperature_varies_its_order_and_searches_no_place_twice(rooms):
    task = write_game(rooms, "pick Mug Shelf", "valid_seen", 50, {"Mug 1": "Microwave 1"})

    def routes(temperature):
        env, played = ALFWorld(rooms, teacher_temperature=temperature), []
        for seed in range(12):
            env.reset(task, seed)
            played.append(tuple(taught(env)))
        return played

    varied = routes(2.0)
    assert len(set(routes(0.0))) == 1 < len(set(varied)) and varied == routes(2.0)
    for route in varied:
        search = route[: route.index("take mug 1 from microwave 1")]
        assert len(set(search)) == len(search), route


def test_a_discount_lowers_the_final_reward_and_pays_nothing_earlier(rooms):
    task = write_game(rooms, "pick Mug Shelf", "valid_seen", 50, {"Mug 1": "Desk 1"})
    (env := ALFWorld(rooms, success_reward=8, discount=0.5)).reset(task, 0)
    commands = ["go to desk 1", "take mug 1 from desk 1", "go to shelf 1", "put mug 1 in/on shelf 1"]
    assert [env.step(command).reward for command in commands] == [0, 0, 0, 1]


def test_the_small_recipe_trains_and_reports_by_split_and_type(rooms, tmp_path, monkeypatch):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 2)
    changes = {"env.root": str(rooms), "model.name": "tiny", "model.top_layers": 1, "env.max_steps": 6}
    changes |= {"warmup.updates": 1, "train.updates": 1, "rollout.tasks": 1, "eval.tasks": 2}
    summary = train("alfworld_small", changes, out=tmp_path / "run")
    assert (
        summary.updates == 2
        and summary.after.episodes == 2
        and {"split=unseen", "type=pick"} <= set(summary.after.by)
    )
    monkeypatch.chdir(tmp_path / "run")  # The games are data, so from any folder they need no trust.
    assert evaluate(tmp_path / "run").by == summary.after.by
    call = logs.read(tmp_path / "run/held_out/after.jsonl")[0].steps[0].calls[0]
    prompt = AutoTokenizer.from_pretrained(summary.weights).decode(call.prompt)
    assert re.fullmatch(r"Task: [a-z ]+\.\nUnsearched: cabinet desk microwave shelf\nAt start\n>", prompt)


def test_hidden_facts_change_neither_the_notes_nor_the_teacher(rooms):
    plays = []
    for room, place in enumerate(["Desk 1", "Cabinet 3", "Microwave 1"], 50):
        task = write_game(rooms, "pick Mug Shelf", "valid_seen", room, {"Mug 1": place, "Egg 1": place})
        env = ALFWorld(rooms, notes=True)
        observation, play = env.reset(task, 0), []
        while "mug" not in observation.content:
            play.append((observation.content, env.expert()))
            observation = env.step(play[-1][1]).observation
        plays.append(play)
    first, second, third = sorted(plays, key=len)
    assert len(first) < len(second) < len(third)
    assert first == second[: len(first)] and second == third[: len(second)]


def test_the_teacher_recovers_from_random_play(rooms):
    env = ALFWorld(rooms, max_steps=80)
    for seed, task in enumerate(env.tasks("train") * 3):
        rng, observation = random.Random(seed), env.reset(task, 0)
        for _ in range(30):
            verb = rng.choice([command.split()[0] for command in observation.choices] + ["take", "put"] * 2)
            outcome = env.step(rng.choice([c for c in observation.choices if c.startswith(verb)] or ["fly"]))
            observation = outcome.observation
            if outcome.terminated:
                break
        else:
            assert not any(command.startswith("close") for command in taught(env))


@pytest.mark.parametrize(
    ("task_type", "sentences"),
    [
        ("pick", ["put a pan in cart.", "put some pan on cart."]),
        ("clean", ["put a clean pan in cart.", "clean some pan and put it in cart."]),
        ("heat", ["put a hot pan in cart.", "heat some pan and put it in cart."]),
        ("cool", ["put a cool pan in cart.", "cool some pan and put it in cart."]),
        ("pick2", ["put two pan in cart.", "find two pan and put them in cart."]),
        ("look", ["look at pan under the cart.", "examine the pan with the cart."]),
    ],
)
def test_the_teacher_reads_every_template(task_type, sentences):
    assert {parse_goal(sentence) for sentence in sentences} == {(task_type, "pan", "cart")}
    with pytest.raises(SaltusError, match="cannot read the task 'dance'"):
        parse_goal("dance")


@pytest.mark.parametrize("notes", [False, True])
def test_a_state_is_the_room_and_what_was_seen_of_it(tmp_path, notes):
    env, task = ALFWorld(tmp_path, notes=notes), write_game(tmp_path, "pick Mug Shelf")

    def state(*places):
        env.reset(task, 0)
        return [env.step(f"go to {place}") for place in places][-1].observation.state

    assert state("shelf 1", "shelf 2", "desk 1") == state("shelf 2", "nowhere", "shelf 1", "desk 1")
    assert len({state("desk 1"), state("shelf 1", "desk 1"), state("desk 1", "shelf 1")}) == 3


def test_rooms_stay_in_one_split(rooms):
    assert ALFWorld(rooms).tasks("validation") == [] and len(ALFWorld(rooms).tasks("train")) == 24
    env = ALFWorld(rooms, validation_share=0.3, extra_tasks=2)
    train, validation = ([task.id for task in env.tasks(split)] for split in ("train", "validation"))
    numbers = [{int(task.split("/")[1].split("-")[-1]) for task in split} for split in (train, validation)]
    assert numbers[1] == {0, 1, 2, 3, 7} and numbers[0] == set(range(12)) - numbers[1]
    donors = {task.partition("+")[2] for task in train + validation if "+" in task}
    assert donors and donors <= set(train)
    env.reset(Task(validation[-1]), 0)
    assert env.details()["split"] == "validation"
    assert env.tasks("test") == ALFWorld(rooms).tasks("test")


def test_extra_tasks_can_be_won_and_keep_the_mix_of_types(rooms):
    env = ALFWorld(rooms, notes=True, extra_tasks=2)
    tasks = env.tasks("train")
    assert tasks == ALFWorld(rooms, extra_tasks=2).tasks("train")
    assert max(Counter(task.id.partition("+")[0] for task in tasks).values()) == 3
    types = {False: Counter(), True: Counter()}
    for task in tasks:
        env.reset(task, 0)
        assert parse_goal(env.instructions.removeprefix("Task: ")).type == env.details()["type"]
        assert len(taught(env)) >= 3
        types["+" in task.id][env.details()["type"]] += 1
    assert all(abs(types[True][name] - 2 * count) <= 2 for name, count in types[False].items())


def test_an_extra_task_is_never_impossible_or_already_done(tmp_path):
    goals = ["pick Mug Desk", "pick Egg Desk", "heat Mug Shelf", "pick2 Egg Shelf", "look Egg DeskLamp"]
    for goal in [*goals, "heat Egg Shelf", "pick Egg Cabinet"]:
        write_game(tmp_path, goal, layout={})
    host = write_game(tmp_path, "pick Mug Shelf", room=2, layout={"Egg 1": "Shelf 1", "Mug 1": "Desk 1"})
    assert [task.id for task in ALFWorld(tmp_path, extra_tasks=9).tasks("train") if "+" in task.id] == [
        f"{host.id}+train/pick_and_place_simple-Egg-None-Cabinet-1/trial",
        f"{host.id}+train/pick_heat_then_place_in_recep-Egg-None-Shelf-1/trial",
    ]


def test_only_training_has_the_shorter_limit(rooms):
    env = ALFWorld(rooms, max_steps=3, train_max_steps=2, validation_share=0.3)
    for split, limit in {"train": 2, "validation": 3, "test": 3}.items():
        env.reset(env.tasks(split)[0], 0)
        assert [env.step("wait").truncated for _ in range(limit)] == [False] * (limit - 1) + [True]


def test_the_root_may_be_either_folder(rooms):
    assert ALFWorld(rooms / "json_2.1.1").tasks("test") == ALFWorld(rooms).tasks("test")
    with pytest.raises(SaltusError, match=r"does not exist; env.root must hold json_2.1.1, with train, val"):
        ALFWorld(rooms / "json_2.1.1/train").tasks("train")


@pytest.mark.parametrize("text", ['{"pddl', "[]", '{"solvable": true, "grammar": "", "pddl_domain": ""}'])
def test_a_damaged_game_is_named_before_any_is_played(rooms, text):
    (file := next(rooms.glob("*/valid_seen/*/*/game.tw-pddl"))).write_text(text)
    with pytest.raises(
        SaltusError, match=f"{file} is damaged; run alfworld-download --force --data-dir {rooms}$"
    ):
        ALFWorld(rooms).tasks("test")


def test_a_game_that_the_simulator_refuses_is_named(rooms):
    (file := next(rooms.glob("*/valid_seen/*/*/game.tw-pddl"))).write_text(
        file.read_text().replace("exists", "forall")
    )
    with pytest.raises(SaltusError, match=f"{file.parent}: .* does not support"):
        (env := ALFWorld(rooms)).reset(env.tasks("test")[0], 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": 0}, "env.max_steps"),
        ({"train_max_steps": 0}, "env.train_max_steps"),
        ({"teacher_temperature": -1}, "env.teacher_temperature"),
        ({"discount": 0}, "env.discount"),
        ({"extra_tasks": -1}, "env.extra_tasks"),
        ({"validation_share": 1}, "below 1"),
        ({"validation_share": 1e-6}, "the validation split no games; raise it, or set it to 0"),
        ({"expert": "planner"}, "set env.engine=stock"),
    ],
)
def test_bad_settings_are_named(rooms, settings, message):
    with pytest.raises(SaltusError, match=message):
        ALFWorld(rooms, **settings).tasks("validation")


def test_only_the_stock_engine_gets_processes_and_few_of_them(tmp_path):
    def hosting(recipe, **changes):
        loaded = load_recipe(recipe, changes)
        return (
            isinstance(loaded.env.build(), Isolated),
            loaded.rollout.concurrency,
            loaded.rollout.step_timeout,
        )

    (file := tmp_path / "recipe.toml").write_text("[env]\nname = 'alfworld'")
    stock = {"engine": "stock"}
    assert (hosting(file), hosting(file, env=stock)) == ((False, 256, 60), (True, 8, 600))
    file.write_text(
        "[env]\nname = 'alfworld'\n[rollout]\nconcurrency = 256\nstep_timeout = 60"
    )  # As in a run.
    assert hosting(file, env=stock) == (True, 8, 600)
    assert hosting(file, env=stock, rollout={"concurrency": 32}) == (True, 32, 600)
    file.write_text("[env]\nname = 'alfworld'\nengine = 'stock'\n[rollout]\nconcurrency = 32")
    assert hosting(file) == (True, 32, 600)


PICK = "pick_and_place_simple-Egg-None-Shelf-1"
WIN = [
    "go to fridge 1",
    "open fridge 1",
    "take egg 1 from fridge 1",
    "go to shelf 1",
    "move egg 1 to shelf 1",
]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["simulator", "stock"])
def test_a_game_with_the_real_domain(alfworld_data, engine):
    make, tasks = opened(name="alfworld", engine=engine, success_reward=10, max_steps=8)
    assert [task.id for task in tasks["train"]] == [f"train/{PICK}/a"]
    assert (len(tasks["validation"]), len(tasks["test"])) == (0, 2)
    game = played(make, tasks["train"][0], "fly", "Look", " Go to  fridge 1\n", "look", *WIN[1:])
    assert game.instructions.endswith("Your task is to: put an egg in shelf.")
    assert game.steps[0].observation.startswith("You are in the middle of a room.")
    assert game.steps[1].observation == "Nothing happens."
    assert [(step.valid, step.reward) for step in game.steps] == [(False, 0), *[(True, 0)] * 6, (True, 10)]
    assert (game.success, game.ending, game.details) == (True, "finished", {"split": "train", "type": "pick"})
    states = [step.state for step in game.steps]
    assert [states.index(state) for state in states] == [0, 0, 0, 3, 3, 5, 6, 7]
    again = played(make, tasks["train"][0], *WIN[:2], *["inventory"] * 6)  # In the same interpreter.
    assert [step.state for step in again.steps[:3]] == [states[0], states[3], states[5]]
    assert (again.success, again.ending) == (False, "turn_limit")
    assert "take egg 1 from fridge 1" in again.observation.choices and "help" not in again.observation.choices


@pytest.mark.slow
def test_the_planner_plans_again_after_a_detour(alfworld_data, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    env = ALFWorld(alfworld_data, engine="stock", expert="planner")
    env.reset(env.tasks("test")[1], 0)
    assert env.details() == {"split": "unseen", "type": "heat"} and env.expert() == "go to fridge 1"
    env.step("go to shelf 1")
    outcome, moves = env.step("take mug 1 from shelf 1"), []
    while not (outcome.terminated or outcome.truncated):
        moves.append(env.expert())
        assert moves[-1] in outcome.observation.choices
        outcome = env.step(moves[-1])
    assert (outcome.reward, outcome.success) == (1, True) and "heat egg 1 with microwave 1" in moves


@pytest.mark.slow
def test_both_engines_give_the_same_notes_on_an_extra_task(rooms):
    plays = []
    for engine in ("simulator", "stock"):
        make, tasks = opened(name="alfworld", root=str(rooms), engine=engine, notes=True, extra_tasks=1)
        task = next(task for task in tasks["train"] if "+train/pick_heat" in task.id)
        (env := ALFWorld(rooms)).reset(task, 0)
        game = played(make, task, *taught(env))
        plays.append((game.success, game.instructions, [step.observation for step in game.steps]))
    assert plays[0] == plays[1] and plays[0][:2] == (True, "Task: put a hot egg in shelf.")


@pytest.mark.slow
def test_a_comparison_reports_by_split_and_type(alfworld_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 1)
    small = "model.name=tiny env.max_steps=2 train.updates=1 train.minibatches=2 rollout.tasks=1"
    small += " rollout.group_size=2 rollout.reply_tokens=4 rollout.concurrency=1"
    command = [
        "compare",
        "alfworld",
        "--methods",
        "grpo,salt",
        "--seeds",
        "1",
        "--out",
        str(tmp_path / "runs"),
    ]
    main([*command, *(word for setting in small.split() for word in ("--set", setting))])
    rows = json.loads((tmp_path / "runs/comparison.json").read_text())["rows"]
    kinds = {"split=seen", "split=unseen", "type=pick", "type=heat"}
    assert kinds <= set(capsys.readouterr().out.split())
    kinds |= {"split=seen type=pick", "split=unseen type=heat"}
    assert {row["variant"]: set(row["by_kind"]) for row in rows} == {"grpo": kinds, "salt": kinds}
