"""Servers and games that both an adapter's tests and its recipe's use."""

import importlib.util
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from support.third_party import OTHER_PYTHON

SERVER = """
import socket, sys, uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

class Add(Action):
    amount: int

class Sum(Observation):
    text: str
    total: int
    legal: list[int] = [1, 2]

class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, goal=3, pays=True):
        self.total, self.goal, self.pays = 0, goal, pays
        return Sum(text=f"Seed {seed}.", total=0, metadata={"secret": goal})

    def step(self, action):
        if action.amount < 0:
            raise ValueError("only upwards")
        self.total += action.amount
        done = self.total >= self.goal
        reward = float(self.total == self.goal) if done and self.pays else None
        return Sum(text=f"Now {self.total}.", total=self.total, done=done, reward=reward)

app = create_fastapi_app(Counter, Add, Sum, max_concurrent_envs=3)
server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
print("ready", flush=True)
server.run([socket.socket(fileno=int(sys.argv[1]))])
"""
PROBLEM = """
(define (problem kitchen) (:domain alfred)
  (:objects
    agent1 - agent
    Egg_bar_a Mug_bar_a - object
    Fridge_bar_a Microwave_bar_a Shelf_bar_a - receptacle
    loc_bar_0 loc_bar_1 loc_bar_2 loc_bar_3 - location
    EggType MugType KnifeType ButterKnifeType - otype
    FridgeType MicrowaveType ShelfType SinkBasinType - rtype)
  (:init
    (atLocation agent1 loc_bar_0)
    (receptacleAtLocation Fridge_bar_a loc_bar_1) (receptacleType Fridge_bar_a FridgeType)
    (receptacleAtLocation Microwave_bar_a loc_bar_2) (receptacleType Microwave_bar_a MicrowaveType)
    (receptacleAtLocation Shelf_bar_a loc_bar_3) (receptacleType Shelf_bar_a ShelfType)
    (openable Fridge_bar_a) (canContain ShelfType EggType) (canContain ShelfType MugType)
    (objectType Egg_bar_a EggType) (pickupable Egg_bar_a) (heatable Egg_bar_a)
    (objectType Mug_bar_a MugType) (pickupable Mug_bar_a)
    (inReceptacle Egg_bar_a Fridge_bar_a) (objectAtLocation Egg_bar_a loc_bar_1)
    (inReceptacle Mug_bar_a Shelf_bar_a) (objectAtLocation Mug_bar_a loc_bar_3))
  (:goal (and (inReceptacle Egg_bar_a Shelf_bar_a) {also})))
"""
PICK, HEAT = "pick_and_place_simple-Egg-None-Shelf-1", "pick_heat_then_place_in_recep-Egg-None-Shelf-1"


@pytest.fixture(scope="session")
def openenv_url():
    """A real OpenEnv server that counts up to a goal."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [OTHER_PYTHON, "-c", SERVER, str(listener.fileno())]
        quiet = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(
            command, pass_fds=[listener.fileno()], stdout=subprocess.PIPE, env=quiet
        ) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.kill()


@pytest.fixture
def alfworld_data(tmp_path, monkeypatch):
    """A kitchen of our own, with the real domain and grammar."""
    monkeypatch.setenv("ALFWORLD_DATA", str(root := tmp_path / "data"))
    logic = Path(importlib.util.find_spec("alfworld").origin).parent / "data"
    for folder, solvable in {
        f"train/{PICK}/a": True,
        f"train/{PICK}/unsolvable": False,
        "train/pick_and_place_simple-EggSliced-None-Shelf-1/a": True,
        "train/pick_and_place_with_movable_recep-Egg-Mug-Shelf-1/a": True,
        f"valid_seen/{PICK}/b": True,
        f"valid_unseen/{HEAT}/c": True,
    }.items():
        hot = HEAT in folder
        game = {
            "pddl_domain": (logic / "alfred.pddl").read_text(),
            "grammar": (logic / "alfred.twl2")
            .read_text()
            .replace("UNKNOWN GOAL", f"put {'a hot' if hot else 'an'} egg in shelf"),
            "pddl_problem": PROBLEM.format(also="(isHot Egg_bar_a)" * hot),
            "solvable": solvable,
        }
        (place := root / "json_2.1.1" / folder).mkdir(parents=True)
        (place / "game.tw-pddl").write_text(json.dumps(game))
    return root


@pytest.fixture(scope="session")
def textworld_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("games")
