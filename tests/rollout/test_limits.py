"""Why episodes end, and what they keep."""

import asyncio
from functools import partial

import pytest
from support.games import Talk, attempts, calls_of, dictate, play
from support.models import make_engine
from support.registered import loaded

from saltus import SaltusError
from saltus.credit import assign
from saltus.envs import Outcome
from saltus.envs.host import WORKER_DIED, EnvironmentFailure
from saltus.rollout import RolloutSettings, chat
from saltus.rollout.arena import Arena
from saltus.rollout.local import LocalChatModel
from saltus.rollout.tally import tally

AGENTS = loaded("agent")

Choosing = partial(Talk, choices=["x", "y"])


@pytest.fixture(scope="module")
def engine():
    return make_engine()


@pytest.mark.integration
@pytest.mark.pitfall(16, 42)
def test_every_ending_is_recorded_and_counted(engine):
    class Slow(Talk):
        async def step(self, action):
            await asyncio.sleep(60)

    class Down(Talk):
        def step(self, action):
            raise ConnectionError

    lines = [Choosing(), Choosing(["a"] * 9), Talk(), Choosing(["a", "z" * 500])]
    envs = iter([*lines, Slow(choices=["x"]), Slow(choices=["x"]), *(Down(choices=["x"]) for _ in range(3))])
    limits = {"max_turns": 4, "reply_tokens": 1, "context_tokens": 200, "step_timeout": 0.5}
    episodes = play(engine, lambda: next(envs, None) or Choosing(), 6, concurrency=1, **limits)
    endings = ["finished", "turn_limit", "reply_length", "context_length", "crashed", "error"]
    assert [episode.ending for episode in episodes] == endings
    assert [episode.success for episode in episodes] == [True, False, False, False, False, None]
    result = tally(episodes)
    assert (result.success, result.episodes) == (1 / 6, 6)
    assert all(result.metrics()[f"ended_{ending}"] == 1 for ending in endings)
    assert "1 ran out of context" in str(result)


@pytest.mark.pitfall(17)
def test_the_context_check_reserves_room_for_the_reply(engine):
    agent = partial(chat, cut_off="send")
    second = calls_of(*play(engine, agent=agent, reply_tokens=5))[1]
    [fits] = play(engine, agent=agent, reply_tokens=5, context_tokens=len(second.prompt) + 5)
    [short] = play(engine, agent=agent, reply_tokens=5, context_tokens=len(second.prompt) + 4)
    assert (len(fits.steps), len(short.steps), short.ending) == (2, 1, "context_length")


def test_a_context_too_short_for_any_prompt_stops_the_run(engine):
    with pytest.raises(SaltusError, match=r"rollout\.reply_tokens"):
        play(engine, context_tokens=5)


def test_a_frozen_model_meets_the_same_limits_of_context(engine):
    def frozen(lines, **limits):
        settings = RolloutSettings(reply_tokens=2, **limits)
        return Arena(LocalChatModel(engine), partial(Choosing, lines), chat, settings).play(attempts())

    with pytest.raises(SaltusError, match="no first prompt leaves room"):
        frozen(["z" * engine.context_length])
    [whole], [short] = frozen(["a", "z" * 300]), frozen(["a", "z" * 300], context_tokens=200)
    assert (whole.ending, short.ending, len(short.steps)) == ("finished", "context_length", 1)


@pytest.mark.pitfall(18, 30)
def test_finishing_at_the_limit_pays_the_last_action(engine):
    [won], [cut] = play(engine, Choosing, max_turns=3), play(engine, Choosing, max_turns=2)
    assert (won.ending, won.success, won.final_observation) == ("finished", True, "bye")
    assert [step.reward for step in won.steps] == [0, 0, 1]
    assert (cut.ending, cut.success, cut.final_observation) == ("turn_limit", False, "three")
    assert assign([won, cut], "dr_grpo")[0].steps[-1].advantage == 0.5


@pytest.mark.pitfall(19)
def test_the_reply_limit_is_for_each_reply_and_no_sampled_token_is_dropped(engine, monkeypatch):
    async def with_a_last_word(env, model):
        await chat(env, model)
        await model.chat([{"role": "user", "content": "Sum up."}], role="summary")

    dictate(monkeypatch, engine, *["abc"] * 4)
    [episode] = play(engine, agent=with_a_last_word, reply_tokens=4)
    assert [call.role for call in episode.steps[-1].calls] == ["policy", "summary"]
    assert len(engine.score(calls_of(episode)).logprobs) == 16


@pytest.mark.pitfall(20)
def test_a_cut_off_reply_is_told_from_a_malformed_one(engine, monkeypatch):
    heard = []

    class Strict(Talk):
        def step(self, action):
            heard.append(action)
            return Outcome("what?", valid=False, terminated=len(heard) == 3)

    dictate(monkeypatch, engine, "?", "xyzxyz", "xyzxyz", "?")
    [ended] = play(engine, Strict, reply_tokens=3)
    assert [call.cut_off for call in calls_of(ended)] == [False, True]
    assert (ended.ending, heard, [step.valid for step in ended.steps]) == (
        "reply_length",
        ["?"],
        [False, False],
    )
    [sent] = play(engine, Strict, agent=partial(chat, cut_off="send"), reply_tokens=3)
    assert (sent.ending, heard) == ("finished", ["?", "xyz", "?"])


def test_a_deadline_for_the_whole_episode(engine):
    async def dawdle(env, model):
        await asyncio.sleep(60)

    with pytest.raises(SaltusError, match=r"rollout\.episode_timeout"):
        play(engine, agent=dawdle, episode_timeout=0.1)


def test_stop_text_and_a_system_prompt_of_ones_own(engine, monkeypatch):
    async def terse(env, model):
        reply = await model.chat([{"role": "user", "content": "Go."}], stop=["é;"])
        await env.step(reply.action)

    dictate(monkeypatch, engine, "xé;yz", "a", "b", "c")
    assert play(engine, agent=terse)[0].steps[0].action == "xé;"
    assert play(engine, agent=partial(chat, system="Be brief."))[0].system == "Be brief."


@pytest.mark.parametrize(("deaths", "survives"), [(2, True), (6, False)])
def test_an_episode_that_was_lost_with_its_worker_has_two_more_tries(engine, deaths, survives):
    failures = [EnvironmentFailure("error", WORKER_DIED) for _ in range(deaths)]

    class Mortal(Talk):
        def reset(self, task, seed):
            if failures:
                raise failures.pop()
            return super().reset(task, seed)

    dying = partial(Mortal, choices=["x", "y"])
    if survives:
        assert [episode.ending for episode in play(engine, dying, count=2)] == ["finished"] * 2
    else:
        with pytest.raises(SaltusError, match=f"all 2 episodes failed: {WORKER_DIED}"):
            play(engine, dying, count=2)


@pytest.mark.parametrize("name", ["rosa", "t2po", "ergo"])
def test_agents_that_build_on_chat_pass_its_settings_on(engine, name):
    agent = partial(AGENTS[name], use_choices=False, reasoning_tokens=2, cut_off="send", system="Be brief.")
    [episode] = play(engine, partial(Choosing, ["one"]), agent=agent, reply_tokens=1)
    reasoning, action = calls_of(episode)
    assert (len(reasoning.reply), action.choices, action.cut_off) == (2, None, True)
    assert (episode.system, episode.ending) == ("Be brief.", "finished")
