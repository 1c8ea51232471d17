"""Environments that hang, fail, or answer in any order."""

import asyncio
import gc
import itertools
import random
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from functools import partial

import psutil
import pytest
from support.games import Talk, calls_of, play
from support.models import make_engine

from saltus import Image, SaltusError, Task
from saltus.envs import Observation
from saltus.envs.lake import Lake
from saltus.rollout import Arena, Attempt, chat

pytestmark = pytest.mark.integration

PLACES = ["__init__", "reset", "step"]


@pytest.fixture(scope="module")
def engine():
    return make_engine()


def troubled(place, trouble, made=None):
    """A kind of environment whose second instance meets `trouble` in the method `place`."""
    numbers = itertools.count()

    class Troubled(Talk):
        def __init__(self):
            super().__init__(choices=["x", "y"])
            self.unlucky, self.closed = next(numbers) == 1, 0
            self.visit("__init__")
            if made is not None:
                self.child = subprocess.Popen(["sleep", "60"])
                made.append(self)

        def visit(self, method):
            if self.unlucky and method == place:
                trouble()

        def reset(self, task, seed):
            self.visit("reset")
            return super().reset(task, seed)

        def step(self, action):
            self.visit("step")
            return super().step(action)

        def close(self):
            self.closed += 1
            self.visit("close")
            if made is not None:
                self.child.kill()
                self.child.wait()

    return Troubled


@pytest.mark.pitfall(41)
@pytest.mark.parametrize("place", [*PLACES, "close"])
def test_a_hang_costs_one_deadline_and_no_episode(engine, place):
    forever = threading.Event()
    episodes = play(engine, troubled(place, forever.wait), 4, step_timeout=1)
    forever.set()
    assert [episode.ending for episode in episodes] == ["finished"] * 4


def fail():
    raise ConnectionError("the simulator is down")


@pytest.mark.pitfall(42)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("trouble", [fail, sys.exit, iter(()).__next__])
def test_a_passing_failure_is_not_the_policys(engine, place, trouble):
    assert [episode.reward for episode in play(engine, troubled(place, trouble), 3)] == [1, 1, 1]


@pytest.mark.pitfall(42)
def test_if_all_fail_the_run_stops_with_the_original_error(engine):
    async def forgiving(env, model):
        try:
            await env.step("x")
        except Exception:
            return

    class Down(Talk):
        async def step(self, action):
            fail()

    with pytest.raises(
        SaltusError, match=r"all 3 .*ConnectionError: the simulator is down \(at test_hosting.py:\d+\)"
    ):
        play(engine, Down, 3, agent=forgiving)


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        (("text", 0, False, False, {}), r"step returns \(text, reward, done\)"),
        ((7, 0, False), "an observation is a string"),
        (("text", "much", False), "a reward is a number"),
        (("text", 0, {"info": 1}), "done is True or False"),
        ((Observation("text", choices={"x", "y"}), 0, False), "choices are a list"),
    ],
)
def test_a_breach_of_the_contract_is_named(engine, result, complaint):
    class Odd(Talk):
        def step(self, action):
            return result

    with pytest.raises(SaltusError, match=complaint):
        play(engine, partial(Odd, choices=["x"]))


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    time.sleep(0.2)


@pytest.mark.pitfall(43)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("trouble", [int, fail, interrupt], ids=["success", "exception", "interrupt"])
def test_each_environment_is_closed_once_and_leaves_no_process(engine, place, trouble):
    made, interrupted = [], False
    try:
        play(engine, troubled(place, trouble, made), 4)
    except KeyboardInterrupt:
        interrupted = True
    assert interrupted == (trouble is interrupt)
    assert len(made) >= 2 and [env.closed for env in made] == [1] * len(made)
    assert all(env.child.poll() is not None for env in made)
    assert play(engine, partial(Talk, choices=["x", "y"]))[0].success


@pytest.mark.pitfall(43)
def test_an_environment_that_is_stuck_is_still_closed(engine):
    made, forever = [], threading.Event()
    play(engine, troubled("step", forever.wait, made), 2, step_timeout=1)
    assert [env.closed for env in made] == [1, 1, 1]
    forever.set()


@pytest.mark.pitfall(44)
def test_a_group_starts_alike_shares_nothing_and_samples_apart(engine):
    class Greedy:
        def reset(self, task, seed):
            task.data["seen"].append(seed)
            return Observation(f"{task.data['seen']} {random.Random(seed).random()}", list("abcdefgh"))

        def step(self, action):
            return "end", 0, True

    task = Task("task", {"seen": []})
    episodes = Arena(engine, Greedy).play([Attempt(task, 5, str(member)) for member in range(16)])
    assert {episode.steps[0].observation for episode in episodes} == {f"[5] {random.Random(5).random()}"}
    assert len({episode.steps[0].action for episode in episodes}) > 2


@pytest.mark.pitfall(44)
def test_members_of_a_group_do_not_share_the_environments_noise(engine):
    async def always_down(env, model):
        await env.step("down")

    attempts = [Attempt(Task("map", {"map": "SFF/FFF/FFG"}), 5, str(member)) for member in range(16)]
    episodes = Arena(engine, partial(Lake, slippery=True), always_down).play(attempts)
    assert {episode.final_state for episode in episodes} == {"0,0", "0,1", "1,0"}


@pytest.mark.pitfall(45)
def test_memory_threads_and_handles_stay_level(engine):
    def usage():
        for _ in range(4):
            play(engine, partial(Talk, choices=["x", "y"]), 64)
        time.sleep(0.2)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], threading.active_count(), psutil.Process().num_fds()

    tracemalloc.start()
    try:
        (memory, threads, handles), later = usage(), usage()
    finally:
        tracemalloc.stop()
    assert later[0] - memory < 256 * 200  # Far less than one record for each further episode.
    assert later[1] <= threads and later[2] <= handles


@pytest.mark.pitfall(48)
@pytest.mark.parametrize("concurrency", [3, 16])
def test_the_order_in_which_environments_answer_changes_no_bit(concurrency):
    class Erratic(Talk):
        async def step(self, action):
            await asyncio.sleep(random.SystemRandom().random() / 30)
            return super().step(action)

    engine, agent = make_engine(deterministic=True, cache_tokens=250), partial(chat, cut_off="send")
    runs = [
        play(engine, env, 10, agent, reply_tokens=5, concurrency=concurrency)
        for env in (Talk, Erratic, Erratic)
    ]
    assert calls_of(*runs[0]) == calls_of(*runs[1]) == calls_of(*runs[2])


def test_an_episode_that_waits_holds_up_no_other(engine):
    others_done = threading.Semaphore(0)
    kind = troubled("step", lambda: [others_done.acquire() for _ in range(3)] and others_done.release(3))
    arena = Arena(engine, kind, on_progress=lambda done, total: done and others_done.release())
    episodes = arena.play([Attempt(Task("task"), 0, str(member)) for member in range(4)])
    assert [episode.ending for episode in episodes] == ["finished"] * 4


def test_playing_works_where_an_event_loop_already_runs(engine):
    async def notebook():
        return play(engine, partial(Talk, choices=["x", "y"]))

    assert asyncio.run(notebook())[0].success


@pytest.mark.pitfall(42)
@pytest.mark.parametrize("culprit", ["agent", "environment"])
@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError])
def test_an_exit_or_a_stray_cancellation_costs_one_try(engine, culprit, error):
    once = iter([True])

    def trip(who):
        if who == culprit and next(once, False):
            raise error

    class Tripping(Talk):
        async def step(self, action):
            trip("environment")
            return super().step(action)

    async def agent(env, model):
        trip("agent")
        await chat(env, model)

    episodes = play(engine, partial(Tripping, choices=["x", "y"]), 3, agent)
    assert [episode.ending for episode in episodes] == ["finished"] * 3 and not next(once, False)


@pytest.mark.pitfall(43)
def test_an_environment_from_an_async_factory_is_closed(engine):
    made = []

    async def connect():
        return troubled(None, None, made)()

    play(engine, connect, 3)
    assert [env.closed for env in made] == [1, 1, 1]


def test_an_agent_that_never_moves_is_stopped(engine):
    async def ponder(env, model):
        while True:
            await model.chat([{"role": "user", "content": "Well?"}], choices=["x", "y"])

    with pytest.raises(SaltusError, match="made 3 calls"):
        play(engine, agent=ponder, calls_per_turn=3)


@pytest.mark.pitfall(8)
def test_a_template_fault_in_one_episode_stops_the_run(engine):
    envs = iter([Talk(["a"], ["x"]), Talk(["a", (Image(b"png"),)], ["x"])])
    with pytest.raises(SaltusError, match="not given images"):
        play(engine, envs.__next__, 2)
