"""A record with any one value changed is read and shown, or refused in one line."""

import json
import random
from contextlib import suppress

import pytest
from log_cases import assistant, chat, saved, user

from saltus import SaltusError
from saltus.credit import assign
from saltus.logs import read, write
from saltus.logs.formats import FORMATS, recognise
from saltus.logs.options import Options
from saltus.report import diagnose, view

ROUNDS = 25
ODD = [
    None,
    True,
    -1,
    1e308,
    10**400,
    float("nan"),
    "",
    "\ud800",
    "[",
    '{"a": 1}',
    [],
    [[]],
    [None],
    {},
    {"a": {}},
]
CALL = {"function": {"name": "find", "arguments": '{"id": 7}'}}
TALK = [
    user("go"),
    assistant(None, tool_calls=[CALL]),
    {"role": "tool", "content": "Error: no"},
    assistant("bye"),
]
STEP = {"observation": "hall", "action": "north", "reward": 1}
TOKENS = {"prompt": [1], "reply": [2], "origins": "s", "logprobs": [-1], "signals": {"value": [0]}}
RECORDS = {
    "saltus": {
        "format_version": 1,
        "task_id": "t",
        "steps": [STEP | {"calls": [TOKENS], "signals": {"score": 1}, "advantage": 1}],
        "parent": {"episode": "a", "kind": "fork", "step": 0},
        "metadata": {"source": {"file": "f", "record": 1}, "reference_actions": ["north"], "ended": "x"},
    },
    "messages": chat(task_id=1, reward=1, messages=TALK, reference_actions=[CALL], metadata={"a": 1}),
    "sharegpt": {"id": 1, "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
    "verifiers": {"example_id": 1, "prompt": [user("go")], "completion": TALK[1:], "reward": 1},
    "tau-bench": {"task_id": 1, "trial": 0, "reward": 1, "traj": TALK, "info": {"task": {"actions": [CALL]}}},
    "tau2": {"task_id": 1, "messages": TALK, "reward_info": {"reward": 1}},
    "inspect": {"id": 1, "epoch": 1, "messages": TALK, "scores": {"s": {"value": "C"}}, "attachments": {}},
    "swe-agent": {"trajectory": [STEP], "history": TALK, "info": {"exit_status": "cost"}},
    "atif": {
        "schema_version": "ATIF-v1",
        "steps": [{"source": "agent", "tool_calls": [CALL], "observation": {"results": [{"content": "x"}]}}],
    },
    "react": {"name": "t", "traj": "hall\n> north\nkitchen", "reward": 1},
    "steps": {"example_id": 1, "steps": [STEP, STEP], "success": True},
    "rows": {"task_id": 1, "episode_id": 1, "step": 0, "done": True, **STEP},
}


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("format", FORMATS)
def test_no_value_gives_a_traceback(tmp_path, format):
    assert recognise(RECORDS[format], Options()).name == format
    draw, shown = random.Random(format), 0
    for _ in range(ROUNDS):
        holder, key = draw.choice(list(places(record := json.loads(json.dumps(RECORDS[format])))))
        holder[key] = draw.choice(ODD)
        records = [record, RECORDS[format]][: 1 if format == "rows" else 2]
        with suppress(SaltusError):
            episodes = read(saved(tmp_path / "log.jsonl", *draw.sample(records, len(records))))
            diagnose(episodes, redact=["north"])
            view(tmp_path / "report.html", episodes, methods=["gigpo"])
            write(tmp_path / "out.jsonl", assign(episodes))
            shown += 1
    assert shown
