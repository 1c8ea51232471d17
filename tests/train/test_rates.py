"""A rate counts every episode that was asked for, in every command that gives one."""

import itertools
import json
import random
import sqlite3
from contextlib import closing
from functools import partial

import httpx
import pytest
from support import hazards
from support.endpoints import endpoint
from support.hazards import LASTING, PASSING, POLICY_FAILS
from support.runs import metrics_of, refusal

from saltus import Episode, SaltusError, Step, Task, logs
from saltus import endpoint as client
from saltus.audit import audit, merge
from saltus.cli import main
from saltus.envs import Observation
from saltus.evolve import Method, Proposal
from saltus.evolve.lab import gain
from saltus.recipe.schema import EvalSettings
from saltus.rollout import failures
from saltus.rollout.cut_offs import CHARGE, with_cut_off_penalty
from saltus.rollout.tally import tally
from saltus.train import evaluate, evolve, train
from saltus.train.held_out import score
from saltus.train.tasks import Tasks

pytestmark = pytest.mark.integration

RECIPE = """
[model]
name = "tiny"
[env]
name = "support.hazards:Fated"
fates = {fates}
[agent]
name = "support.hazards:agent"
[rollout]
tasks = {count}
group_size = 2
step_timeout = 0.2
[train]
updates = 1
[eval]
every = 0
"""
LOCAL = [fate for fate in (*POLICY_FAILS, *PASSING) if fate not in ("overflows", "flaky endpoint", "hangs")]


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    hazards.tries.clear()
    monkeypatch.setattr(failures, "PAUSES", (0, 0))
    monkeypatch.setattr(client, "OUTAGES", 100)
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 0)


@pytest.fixture
def fated(tmp_path):
    def write(fates):
        (tmp_path / "fated.toml").write_text(RECIPE.format(fates=json.dumps(fates), count=len(fates)))
        return tmp_path / "fated.toml"

    return write


def drawn(seed, kinds=(*POLICY_FAILS, *PASSING)):
    """Some fates, and their true success rate."""
    draw = random.Random(seed)
    fates = ["wins", *draw.choices(["wins", *kinds], k=draw.randint(4, 9))]
    return fates, sum(fate not in POLICY_FAILS for fate in fates) / len(fates)


def remote(url):
    return {"endpoint.base_url": url, "endpoint.model": "m", "endpoint.retries": 0}


def flags(changes):
    return [f"--set={key}={value}" for key, value in changes.items()]


class Once(Method):
    def propose(self):
        yield [Proposal("Try.")]


@pytest.mark.parametrize("seed", range(5))
def test_eval_and_evolve_give_the_true_rate(seed, fated, tmp_path):
    fates, rate = drawn(seed)
    with endpoint(hazards.player) as (url, _):
        result = evaluate(fated(fates), remote(url))
        hazards.tries.clear()
        evolved = evolve(fated(fates), remote(url) | {"evolve.method": Once}, out=tmp_path / "run")
    for own in (result, evolved.before, evolved.after):
        assert (own.success, own.episodes, own.broken) == (pytest.approx(rate), len(fates), 0)
    assert json.loads((tmp_path / "run/proposals.jsonl").read_text())["score"] == pytest.approx(rate)


@pytest.mark.parametrize("seed", range(3))
def test_train_compare_and_audit_give_the_true_rate(seed, fated, tmp_path):
    fates, rate = drawn(seed, LOCAL)
    fates, rate = [*fates, "raises", "agent raises"], rate * len(fates) / (len(fates) + 2)
    summary = train(fated(fates), {"eval.every": 1}, out=(run := tmp_path / "run"))
    [row], validated = metrics_of(run), json.loads((run / "held_out/validation.jsonl").read_text())
    rates = [summary.before.success, summary.after.success, row["success"], validated["success"]]
    assert [*rates, merge([run]).rows[0].success] == pytest.approx([rate] * 5)
    crashed = [episode for episode in logs.read(run) if episode.ending == "crashed"]
    assert len(crashed) == row["ended_crashed"] >= 4 and row["excluded"] == summary.broken == 0
    for episode in crashed:
        last = episode.steps[-1]
        assert episode.reward == 0 and last.calls[0].scored and last.advantage is not None

    hazards.tries.clear()
    fates = ["raises", "flaky step", "wins by going", "wins by going"]
    audited = audit(fated(fates), ["grpo"], groups=4, continuations=4, changes={"rollout.group_size": 8})
    assert audited.steps == 2 * 32 and 0.25 < audited.success < 0.75


@pytest.mark.parametrize("fate", LASTING)
def test_a_lasting_outage_gives_eval_and_evolve_no_rate(fate, fated, tmp_path, capsys):
    fates = [*drawn(fate, LOCAL)[0], fate]
    with endpoint(hazards.player) as (url, _):
        said = refusal(capsys, "eval", fated(fates), *flags(remote(url)), "--out", tmp_path / "out.jsonl")
        assert f"1 of {len(fates)} episodes broke" in said
        assert len(logs.read(tmp_path / "out.jsonl")) == len(fates)
        changes = remote(url) | {"evolve.method": f"{__name__}:Once", "env.splits": '["validation"]'}
        with pytest.raises(SystemExit, match="2"):
            main(["evolve", str(fated(fates)), *flags(changes), "--out", str(tmp_path / "run")])
    assert ("could not be scored" in capsys.readouterr().out) == (fate == "judge down")
    assert (tmp_path / "run/summary.json").exists() == (fate == "judge down")


@pytest.mark.parametrize("split", ["train", "validation", "test"])
@pytest.mark.parametrize("fate", ["down", "judge down"])
def test_a_lasting_outage_stops_training_or_is_counted(fate, split, fated, tmp_path, capsys):
    recipe, run = fated(["wins", fate, "wins", "loses"]), tmp_path / "run"
    changes = {"env.splits": [split], "eval.every": 1}
    if fate == "down" and split != "train":
        with pytest.raises(SaltusError, match=r"1 of 4 episodes broke.*simulator is down"):
            train(recipe, changes, out=run)
        assert not (run / "summary.json").exists()
        return
    summary = train(recipe, changes, out=run)
    assert summary.broken == {"train": 2, "validation": 1, "test": 2}[split] and "broke" in str(summary)
    assert metrics_of(run)[0]["success"] == (0.5 if split == "train" else 1)
    assert summary.after.success == (0.5 if split == "test" else 1)
    assert ("a lower bound" in (run / "report.html").read_text()) == (split == "test")
    with pytest.raises(SystemExit, match="2"):
        main(["compare", str(run)])
    assert "broke on every try" in capsys.readouterr().out


@pytest.mark.parametrize("fate", ["down", "judge down", "reset fails"])
def test_a_lasting_outage_gives_an_audit_no_ranking(fate, fated):
    with pytest.raises(SaltusError, match=r"broke on every try|no such level"):
        audit(fated(["wins by going", fate]), ["grpo"], groups=2)


class Dying:
    """Its error names no machinery, but from some time on it comes whatever the action."""

    steps = itertools.count()

    def reset(self, task, seed):
        return task.id

    def step(self, action):
        if next(self.steps) >= 3:
            raise KeyError("session")
        return "over", 1.0, True


def test_the_policy_is_not_blamed_once_what_worked_fails_too(monkeypatch):
    monkeypatch.setattr(Dying, "steps", itertools.count())
    with endpoint(hazards.player) as (url, _), pytest.raises(SaltusError, match="5 of 8 episodes broke"):
        evaluate("quiz", remote(url) | {"env.name": Dying, "eval.tasks": 8})


def test_another_try_keeps_the_replies_and_so_is_no_second_chance(fated):
    with endpoint(hazards.player) as (url, requests):
        evaluate(fated(["wins", "raises", "flaky step"]), remote(url))
    assert len(requests) == 3 * 2


def querying(task, base_url):
    """As an agent library does, it lets a tool's exception through."""
    request = {"model": "any", "messages": [{"role": "user", "content": task.id}]}
    query = httpx.post(f"{base_url}/chat/completions", json=request).json()["choices"][0]["message"][
        "content"
    ]
    with closing(sqlite3.connect(":memory:")) as database:
        return database.execute(query).fetchone()[0]


def test_an_outside_agent_that_raises_on_bad_sql_has_failed(tmp_path):
    (tmp_path / "sql.toml").write_text(f'[env]\nname = "outside"\nfunction = "{__name__}:querying"')
    queries = iter(["SELECT 1", "SELEC", "SELECT 0", "SELEC", *["SELECT 1"] * 9])
    with endpoint(lambda prompt: next(queries)) as (url, _):
        result = evaluate(tmp_path / "sql.toml", remote(url) | {"eval.tasks": 4})
    assert (result.success, result.episodes, result.endings["crashed"]) == (0.25, 4, 2)


def test_crashes_throughout_are_taken_for_a_bug(fated, tmp_path):
    for command in (evaluate, partial(train, out=tmp_path / "run")):
        with pytest.raises(SaltusError, match=r"all \d episodes failed.*ValueError"):
            command(fated(["raises", "raises"]))


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (400, "This model's maximum context length is 4096 tokens."),
        (400, "prompt is too long: 210000 tokens > 200000 maximum"),
        (500, "the request exceeds the available context size"),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 2048"),
        (413, ""),
    ],
)
def test_each_servers_word_for_a_full_context_is_a_failure(status, said, fated):
    with endpoint(lambda prompt: (status, {}, said) if "overflows" in prompt else "go") as (url, _):
        result = evaluate(fated(["wins", "overflows"]), remote(url))
    assert (result.success, result.endings["context_length"]) == (0.5, 1)


def test_the_interval_allows_for_either_outcome_of_what_broke():
    episodes = [Episode(str(n), (), success=n < 50 or None, ending="finished") for n in range(50)]
    result = tally(episodes + [Episode("lost", (), ending="unscored")] * 50)
    assert result.success == 0.5 and result.interval == pytest.approx((0.404, 1), abs=0.001)


def walk(*rewards, ending="finished", **fields):
    return Episode("t", tuple(Step("", "", reward) for reward in rewards), ending=ending, **fields)


@pytest.mark.parametrize("ending", ["reply_length", "context_length", "crashed"])
def test_an_episode_that_is_cut_off_gets_the_lowest_return(ending):
    other = walk(-9.0, metadata={"env": "another"})
    batch = [walk(-0.25, 0.0, ending=ending), walk(-0.25, -0.25, -0.25), walk(-0.25, 1.0), other]
    once = with_cut_off_penalty(batch)
    assert [episode.reward for episode in once] == [-0.75, -0.75, 0.75, -9]
    assert once[0].metadata[CHARGE] == 0.5 and with_cut_off_penalty(once) == once
    assert gain([walk(0.0, ending=ending)], [walk(-0.25, -0.25)]) == 0


def test_where_nothing_costs_only_a_crash_loses_what_it_earned():
    batch = [walk(0.5, 0.0, ending="reply_length"), walk(0.5, 0.0, ending="crashed"), walk(0.25)]
    assert [episode.reward for episode in with_cut_off_penalty(batch)] == [0.5, 0, 0.25]


class Toll:
    """Each step costs, and the long way fills the context."""

    def tasks(self, split):
        return [Task(split)]

    def reset(self, task, seed):
        self.turns = 0
        return Observation("gate", ["short", "long"])

    def step(self, action):
        self.turns += 1
        seen = "far " * 500 if action == "long" and self.turns == 1 else "road"
        return Observation(seen, ["short", "long"]), -0.25, self.turns == 3


def test_running_out_of_context_is_not_taught(tmp_path):
    changes = {"model.name": "tiny", "env.name": Toll, "rollout.context_tokens": 200, "train.updates": 1}
    train("lake", changes | {"warmup.updates": 0, "rollout.tasks": 2}, out=tmp_path)
    played = logs.read(tmp_path)
    assert {episode.ending for episode in played} == {"finished", "context_length"}
    assert {episode.reward for episode in played} == {-0.75}


@pytest.mark.parametrize("reason", ["error", "abort"])
def test_a_reply_that_the_server_broke_off_is_an_outage_and_replaces_no_result(reason, tmp_path):
    broken = 200, {}, json.dumps({"choices": [{"message": {"content": ""}, "finish_reason": reason}]})
    changes, out = {"env.name": "support.runs:Doors", "eval.tasks": 3}, tmp_path / "episodes.jsonl"
    with endpoint(lambda prompt: "left") as (url, _):
        assert evaluate("lake", changes | remote(url), out=out).success == 1
    before = out.read_bytes()
    with (
        endpoint(lambda prompt: broken if "room 0" in prompt else "left") as (url, _),
        pytest.raises(SaltusError, match="there is no result"),
    ):
        evaluate("lake", changes | remote(url) | {"eval.tasks": 6}, out=out)
    assert out.read_bytes() == before


def test_copies_of_one_task_do_not_narrow_the_interval():
    copies = [Episode("task", (Step("", "", 0.0),), success=False)] * 10
    assert score(copies, EvalSettings(), Tasks({}, None, False)).interval[1] == pytest.approx(0.79, abs=0.01)


def test_a_secret_in_a_tasks_details_is_not_printed(tmp_path, capsys):
    (tmp_path / "keyed.py").write_text(
        "from support.runs import Doors\n"
        "class Keyed(Doors):\n"
        "    def __init__(self, api_key: str):\n"
        "        super().__init__()\n"
        "        self.details = lambda: {'url': f'/doors/{api_key}'}\n"
    )
    (tmp_path / "keyed.toml").write_text(
        '[model]\nname = "tiny"\n[env]\nname = "./keyed.py:Keyed"\napi_key = "Zq81-hush-77Lm"\n'
        '[train]\nupdates = 1\n[eval]\nevery = 0\nby = ["url"]\n'
    )
    main(["train", str(tmp_path / "keyed.toml"), "--out", str(tmp_path / "run")])
    main(["eval", str(tmp_path / "keyed.toml")])
    printed = "".join(capsys.readouterr())
    assert "hush" not in printed and printed.count("/doors/[redacted]") >= 2
