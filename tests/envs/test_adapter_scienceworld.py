import pytest
from support.third_party import play_out, total

from saltus.envs.adapters.scienceworld import ScienceWorld
from saltus.errors import SaltusError

pytestmark = pytest.mark.slow


def finding(kind="find-non-living-thing", **settings):
    env = ScienceWorld([kind], ["easy"], **settings)
    return env, env.tasks("train")[0]


def test_the_gold_path_scores_one_even_if_first_asked_for_midway():
    env, task = finding()
    outcomes = play_out(env, task, lambda env, seen: env.expert() if env.played else "open door to kitchen")
    assert outcomes[-1].success and total(outcomes) == pytest.approx(1)
    assert "non-living thing" in env.instructions and env.details() == {"type": "find-non-living-thing"}
    assert [len(env.tasks(split)) for split in ("train", "validation", "test")] == [150, 75, 75]


def test_a_failure_scores_nothing_and_differs_from_the_step_limit():
    env, task = finding("find-living-thing", max_steps=2)
    failed = play_out(env, task, lambda env, seen: "focus on air" if env.played else "go to kitchen")
    assert failed[0].reward > 0 and total(failed) == 0 and failed[1].terminated and not failed[1].success
    late = play_out(env, task, lambda env, seen: "dance" if env.played else "go to kitchen")
    assert late[0] == failed[0] and late[1].truncated and not late[1].terminated and not late[1].valid


def test_choices_are_listed_only_if_asked_for():
    env, task = finding()
    plain = env.reset(task, 0)
    listed = finding(list_choices=True)[0].reset(task, 1)
    assert plain.choices is None and "focus on air" in listed.choices and plain.state == listed.state
    assert "(that is closed)" not in plain.content


def test_mistakes_are_named():
    with pytest.raises(SaltusError, match="did you mean 'boil'"):
        ScienceWorld(["boils"])
    with pytest.raises(SaltusError, match="cannot be won with noElectricalAction"):
        ScienceWorld(["test-conductivity"], ["noElectricalAction"])
