"""pass^k, kinds of task, doing nothing, and an endpoint as the policy."""

import json

import pytest
from support.endpoints import endpoint
from support.runs import contents, metrics_of, refusal

from saltus import Episode, Step, Task, logs
from saltus import endpoint as client
from saltus.audit import compare
from saltus.cli import main
from saltus.envs import Observation, Outcome
from saltus.rollout.tally import tally
from saltus.toolcalls import read_calls, write_results
from saltus.train import evaluate, train

TOOLS = [{"name": "refund", "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}}}]


class Desk:
    """Three orders in four must be refunded. The fourth must be left alone."""

    idle_action = "Bye."

    def tasks(self, split):
        return [Task(f"{split} {number}", {"order": number, "split": split}) for number in range(4)]

    def reset(self, task, seed):
        self.order, self.refunded = task.data["order"], False
        return Observation(f"Order {self.order}.", tools=TOOLS)

    def details(self):
        return {"type": "refund" if self.order else "refuse"}

    def step(self, action):
        if calls := read_calls(action):
            self.refunded = calls[0].arguments == {"order": self.order}
            return Outcome(Observation(write_results(["Refunded."]), tools=TOOLS), signals={"calls": 1})
        return "Bye.", float(self.refunded == bool(self.order)), True


def refunding(prompt):
    if prompt == "Refunded.":
        return "It is done."
    call = {
        "id": "x",
        "type": "function",
        "function": {"name": "refund", "arguments": f'{{"order": {prompt[6]}}}'},
    }
    message = {"role": "assistant", "content": "Key sesame-123 works.", "tool_calls": [call]}
    return 200, {}, json.dumps({"choices": [{"message": message}], "usage": {"completion_tokens": 9}})


@pytest.fixture
def desk(tmp_path):
    (tmp_path / "desk.toml").write_text(
        f'[model]\nname = "tiny"\n[env]\nname = "{__name__}:Desk"\n[eval]\nby = ["type"]\nevery = 0\n'
        "[rollout]\nreply_tokens = 4\ntasks = 2\ngroup_size = 2\n[train]\nupdates = 1"
    )
    return tmp_path / "desk.toml"


def test_pass_k_is_the_chance_that_k_attempts_all_succeed():
    outcomes = {"a": [True, True, False], "b": [True, True, True], "c": [False, True, None]}
    episodes = [
        Episode(task, (Step("", "", 0.0),), success=won, ending="unscored" if won is None else "finished")
        for task, wins in outcomes.items()
        for won in wins
    ]
    result = tally(episodes, attempts=3)
    assert result.pass_k == pytest.approx([(2 / 3 + 1 + 1 / 3) / 3, (1 / 3 + 1 + 0) / 3, 1 / 3])
    assert result.interval[0] < tally(episodes).interval[0] and "lower bound, since 1 broke" in str(result)


def test_an_endpoint_plays_with_tools_and_its_log_can_be_imitated(desk, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DESK_KEY", "sesame-123")
    log = tmp_path / "out/shown.jsonl"
    with endpoint(refunding) as (url, requests):
        remote = [f"endpoint.base_url={url}", "endpoint.model=big", "endpoint.key_variable=DESK_KEY"]
        remote += ["endpoint.options.max_completion_tokens=50", "eval.attempts=2"]
        main(["eval", str(desk), "--split", "train", "--out", str(log), *(f"--set={one}" for one in remote)])
    result = json.loads(capsys.readouterr().out)
    assert (result["success"], result["pass_k"], result["doing_nothing"]) == (0.75, [0.75, 0.75], 0.25)
    assert result["by"]["type=refuse"] == {"success": 0, "episodes": 2} and result["signals"]["calls"] == 1
    last = next(request for request in requests if len(request["messages"]) == 3)
    (call,), answer = last["messages"][1]["tool_calls"], last["messages"][2]
    assert answer["tool_call_id"] == call["id"] and isinstance(call["function"]["arguments"], str)
    assert last["tools"][0]["type"] == "function" and "max_tokens" not in last
    first = logs.read(log)[0]
    assert first.task_id.startswith("train") and first.steps[0].thought == "Key <key> works."
    assert first.steps[0].signals["tokens"] == 9

    train(desk, {"warmup": {"teacher": str(log), "updates": 1, "episodes": 4}}, out=tmp_path / "out/run")
    assert metrics_of(tmp_path / "out/run")[0]["scored_tokens"] > 40
    assert not any(b"sesame" in data for data in contents(tmp_path / "out").values())


def test_an_endpoint_is_told_the_choices_and_its_outage_is_not_a_loss(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.001)
    replies = iter([(429, {}, ""), "answer attic", (500, {}, ""), (503, {}, "down"), *["answer attic"] * 2])
    with endpoint(lambda prompt: next(replies)) as (url, requests):
        remote = {"base_url": url, "model": "big", "retries": 1}
        result = evaluate("quiz", {"endpoint": remote, "eval.tasks": 3, "rollout.concurrency": 1})
    assert (result.episodes, result.endings["finished"]) == (3, 3)
    assert "exactly one of these:\nsearch" in requests[0]["messages"][-1]["content"]


def test_a_comparison_is_broken_down_by_kind(desk, tmp_path):
    comparison = compare(desk, ["grpo", "salt"], seeds=1, out=tmp_path / "out", changes={"eval.attempts": 2})
    assert all(row.by_kind.keys() == {"type=refund", "type=refuse"} for row in comparison.rows)
    assert "\ntype=refuse " in str(comparison)


def test_what_cannot_work_is_refused(desk, tmp_path, capsys):
    remote = ["--set=endpoint.base_url=http://127.0.0.1:1/v1", "--set=endpoint.model=big"]
    assert "own weights" in refusal(capsys, "train", desk, "--out", tmp_path / "run", *remote)
    assert "both or neither" in refusal(capsys, "eval", desk, remote[0])
    assert "no task has the detail 'kind'" in refusal(capsys, "eval", desk, "--set", 'eval.by=["kind"]')
