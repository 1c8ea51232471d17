"""A fork is a replay."""

import itertools
import random
from functools import partial

import pytest
from support.games import attempts, calls_of
from support.models import make_engine, random_model

from saltus import SaltusError
from saltus.engine.models.tiny import tiny_tokenizer
from saltus.envs import Observation
from saltus.rollout import Arena, chat
from saltus.rollout.attempts import Fork, branch


class Dice:
    def reset(self, task, seed):
        self.turns = 0
        return Observation("roll", ("a", "b", "c"))

    def reseed(self, seed):
        self.rng = random.Random(seed)

    def step(self, action):
        self.turns += 1
        return Observation(str(self.rng.randrange(10**6)), ("a", "b", "c")), 0.0, self.turns == 4


@pytest.fixture(scope="module")
def engine():
    tokenizer = tiny_tokenizer()
    return make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)


def branches(arena, count=8, **fork):
    [attempt] = attempts()
    [parent] = arena.play([attempt])
    return parent, arena.play([branch(attempt.task, Fork(parent, **fork), name) for name in range(count)])


def test_branches_share_the_past_and_not_the_future(engine):
    parent, children = branches(Arena(engine, Dice, partial(chat, reasoning_tokens=2)), step=2)
    for episode in children:
        assert [s.observation for s in episode.steps[:3]] == [s.observation for s in parent.steps[:3]]
        assert [c.reply for c in calls_of(episode)[:4]] == [c.reply for c in calls_of(parent)[:4]]
        assert [bool(call.scored) for call in calls_of(episode)] == [False] * 4 + [True] * 4
        assert (episode.parent.episode, episode.parent.step) == (parent.id, 2)
    assert len({episode.steps[3].observation for episode in [parent, *children]}) == 9
    assert len({episode.steps[2].action for episode in children}) > 1


def test_the_same_action_can_meet_new_luck(engine):
    parent, children = branches(Arena(engine, Dice), step=0, same_action=True, turns=1)
    assert {step.action for episode in children for step in episode.steps} == {parent.steps[0].action}
    assert len({episode.final_observation for episode in children} - {parent.steps[1].observation}) == 8


def test_an_agent_that_asks_twice_gets_each_reply_back(engine):
    async def twice(env, model):
        while not env.done:
            first, second = [
                await model.chat([{"role": "user", "content": "say"}], max_tokens=3) for _ in "12"
            ]
            await env.step(first.text + second.text)

    parent, [again] = branches(Arena(engine, Dice, twice), 1, step=1)
    assert (
        again.steps[0].action == parent.steps[0].action and len({c.reply for c in again.steps[0].calls}) == 2
    )


def test_a_replay_that_diverges_or_has_side_effects_is_an_error(engine):
    counter = itertools.count()

    class Unseeded(Dice):
        def reseed(self, seed):
            self.rng = random.Random(next(counter))

    class Shop(Dice):
        side_effects = True

    async def moody(env, model):
        await chat(env, model, system=str(next(counter)))

    for arena, said in [
        (Arena(engine, Unseeded), "step 2: the environment must"),
        (Arena(engine, Dice, moody), "step 1: the agent must"),
        (Arena(engine, Shop), "side_effects"),
    ]:
        with pytest.raises(SaltusError, match=said):
            branches(arena, step=1)
