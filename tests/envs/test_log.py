import json

from saltus.envs.log import Log


def log_of(folder, **settings):
    step = {"observation": "hall", "action": "north", "thought": "Try it.", "reward": 1}
    rows = (json.dumps({"task_id": str(number), "steps": [step]}) for number in range(20))
    (file := folder / "log.jsonl").write_text("\n".join(rows))
    return Log(file, **settings)


def test_the_share_that_is_held_out_validates_and_tests(tmp_path):
    for settings, sizes in ({}, [18, 1, 1]), ({"held_out": 0.5}, [10, 5, 5]):
        env = log_of(tmp_path, **settings)
        assert [len(env.tasks(split)) for split in ("train", "validation", "test")] == sizes


def test_thoughts_are_imitated_only_if_asked_for(tmp_path):
    for settings, reply in ({}, "north"), ({"thoughts": True}, "<think>Try it.</think>\n\nnorth"):
        env = log_of(tmp_path, **settings)
        env.reset(env.tasks("train")[0], 0)
        assert env.expert() == reply
