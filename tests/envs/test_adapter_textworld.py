import shutil

import pytest
from support.third_party import play_out, total

from saltus.envs.adapters.textworld import TextWorld
from saltus.errors import SaltusError

pytestmark = pytest.mark.slow


@pytest.fixture
def cache(textworld_cache):
    return textworld_cache


@pytest.fixture
def env(cache):
    env = TextWorld(games=1, rooms=2, objects=3, quest_length=2, cache=cache, max_steps=9, hide=["examine"])
    env.start = env.reset(env.tasks("train")[0], 0)
    yield env
    env.close()


def test_the_plan_wins_and_the_text_has_no_banner_prompt_or_count(env):
    outcomes = play_out(env, env.tasks("train")[0])
    assert outcomes[-1].success and total(outcomes) == 1 and len(outcomes) == 2
    assert env.start.content.startswith("-= ") and env.instructions not in env.start.content
    for text in [env.start.content, *(outcome.observation.content for outcome in outcomes)]:
        assert not any(litter in text for litter in ("$$", ">", "=-0/", "turns", "RESTART"))
    assert "look" in env.start.choices and not any("examine" in choice for choice in env.start.choices)


def test_only_admissible_commands_reach_the_interpreter(env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = env.expert()
    for action in ("save", "restart", "quit", "undo", f"{first}. save", f"{first} then look", ""):
        outcome = env.step(action)
        assert not outcome.valid and outcome.observation.state == env.start.state
    assert env.step("look").observation.state == env.start.state and not list(tmp_path.iterdir())
    moved = env.step(f"{first}\nsave")
    assert moved.valid and moved.truncated and moved.observation.state != env.start.state


def test_a_game_is_compiled_once(env, monkeypatch):
    monkeypatch.delattr("textworld.make")
    assert env.reset(env.tasks("train")[0], 1) == env.start


def test_a_folders_games_are_parted_by_content(env, cache, tmp_path):
    from_folder = TextWorld(folder=tmp_path)
    with pytest.raises(SaltusError, match=r"no \.z8 games"):
        from_folder.tasks("train")
    [game] = cache.glob("*-0.z8")
    for name in "abcdefgh":
        shutil.copy(game, tmp_path / f"{name}.z8")
    with pytest.raises(SaltusError, match=r"needs the \.json"):
        from_folder.tasks("train")
    for name in "abcdefgh":
        shutil.copy(game.with_suffix(".json"), tmp_path / f"{name}.json")
    [tasks] = filter(None, map(from_folder.tasks, ["train", "validation", "test"]))
    assert len(tasks) == 8 and play_out(from_folder, tasks[0])[-1].success


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    env = TextWorld(cache=tmp_path / "file/games")
    with pytest.raises(SaltusError, match=r"cannot write to the cache .*env\.cache"):
        env.reset(env.tasks("train")[0], 0)
