import asyncio
import socket

import pytest
from support.third_party import assert_sound, scripted

from saltus import Task
from saltus.envs.adapters import openenv
from saltus.envs.adapters.openenv import OpenEnv
from saltus.errors import SaltusError

pytestmark = pytest.mark.slow

FIELDS = {"action_field": "amount", "text_field": "text", "choices_field": "legal", "state_field": "total"}


@pytest.fixture
def url(openenv_url):
    return openenv_url


def test_an_episode_keeps_its_state_and_survives_bad_actions(url):
    [episode] = scripted("openenv", [["1", "many", "-1", "2"]], url=url, instructions="Count.", **FIELDS)
    assert episode.success and episode.final_observation == "Now 3."
    assert [(s.valid, s.reward, s.state) for s in episode.steps] == [
        (True, 0, "0"),
        (False, 0, "1"),
        (False, 0, "1"),
        (True, 1, "1"),
    ]
    assert episode.steps[0].observation == "Seed 7." and "only upwards" in episode.steps[3].observation


def test_without_fields_both_sides_speak_json_and_metadata_stays_hidden(url):
    script = ["add one", '{"count": 1}', '{"amount": 3}', "never played"]
    [episode] = scripted("openenv", [script], url=f"{url}/ws", options={"goal": 9}, max_steps=3)
    assert episode.steps[0].observation == '{"text": "Seed 7.", "total": 0, "legal": [1, 2]}'
    assert [step.valid for step in episode.steps] == [False, False, True] and episode.ending == "turn_limit"


def test_a_game_that_never_pays_has_a_missing_reward(url):
    [episode] = scripted("openenv", [["3"]], url=url, options={"pays": False}, **FIELDS)
    assert episode.steps[0].reward is None


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"errors": "server"}, "only upwards"),
        ({"action_field": "count"}, "action_field does not fit"),
        ({"text_field": "txt"}, "did you mean 'text'"),
    ],
)
def test_what_is_not_the_policys_fault_is_an_error(url, settings, why):
    [episode] = scripted("openenv", [["-1"]], url=url, **FIELDS | settings)
    assert episode.ending == "error" and why in episode.error


def test_a_full_server_says_what_to_change_and_has_room_once_an_episode_closes(url, monkeypatch):
    async def crowd():
        *inside, late = envs = [OpenEnv(url) for _ in range(4)]
        for env in inside:
            await env.reset(Task("any"), 0)
        with pytest.raises(SaltusError, match="max_concurrent_envs"):
            await late.reset(Task("any"), 0)
        await inside[0].close()
        await late.reset(Task("any"), 0)
        for env in envs:
            await env.close()

    monkeypatch.setattr(openenv, "PAUSES", (0, 0))
    asyncio.run(crowd())


def test_a_wrong_address_is_named():
    with pytest.raises(SaltusError, match="starts with ws://"):
        OpenEnv("localhost")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(SaltusError, match="no OpenEnv server answers"):
            asyncio.run(OpenEnv(f"ws://127.0.0.1:{deaf.getsockname()[1]}").reset(Task("any"), 0))


def test_check_env_finds_no_fault_and_side_effects_forbid_its_replays(url):
    assert_sound("openenv", url=url, **FIELDS)
    with pytest.raises(AssertionError, match="side_effects = True"):
        assert_sound("openenv", url=url, side_effects=True, **FIELDS)
