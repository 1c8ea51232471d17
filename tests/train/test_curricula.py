"""Which tasks are played, and for how long."""

import json
from collections import Counter
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
import torch
from support.games import Talk, calls_of, play
from support.harness import assert_learns, scrambled
from support.models import make_engine, nudge, random_model
from support.runs import metrics_of, outcome
from transformers import AutoTokenizer

from saltus import SaltusError, Task, logs
from saltus.engine.tiny import tiny_tokenizer
from saltus.envs import Observation
from saltus.envs.mix import Mix
from saltus.methods.dtac.source import Dtac
from saltus.methods.early_stop.source import EarlyStop
from saltus.methods.replay_arpo.selection import past_successes
from saltus.recipe.load import load_recipe
from saltus.rollout import Arena, Attempt, RolloutSettings
from saltus.signals import Means
from saltus.train import train
from saltus.train.sources.base import SourceContext
from saltus.train.stages import Stage
from saltus.train.tasks import TaskOrder, Tasks


class Corridor:
    """Task n is won by saying "on" n times. Task 4 cannot be won, and ends after nine moves like any."""

    instructions, instant = "Walk.", True

    def __init__(self, moves: int = 9):
        self.moves = moves

    def tasks(self, split):
        return [Task(f"{split} {n}", {"n": n, "infeasible": n == 4, "split": split}) for n in (1, 2, 3, 4)]

    def reset(self, task, seed):
        self.left, self.taken = 99 if task.data["infeasible"] else task.data["n"], 0
        return Observation(f"length {task.data['n']}", ("on", "wait", "rest"))

    def step(self, action):
        self.left, self.taken = self.left - (action == "on"), self.taken + 1
        return Observation("dark", ("on", "wait", "rest")), float(not self.left), self.over()

    def over(self):
        return not self.left or self.taken == self.moves

    def expert(self):
        return "on"


SMALL = {
    "model.name": "tiny-16x1",
    "deterministic": True,
    "env.name": f"{__name__}:Corridor",
    "rollout": {"tasks": 4, "group_size": 4, "temperature": 20},  # Nearly random play.
    "warmup": {"updates": 1, "episodes": 2},
    "train.updates": 5,
    "eval": {"tasks": 4, "every": 0},
}
CASES = {
    "scaling_inter": {"source": {"turns": [1, 3], "every": 2}},
    "early_stop": {"source.factor": 1.5, "train.updates": 3},
    "rc_grpo": {"env.moves": 2, "stages.condition": {"source.tasks": 8, "train.updates": 2}},
    "replay_arpo": {"env.moves": 2, "source.tries": 32},
    "dtac": {"env.moves": 2, "source": {"decay": 0.2, "hard_share": 0.5, "infeasible_share": 0.25}},
}


@pytest.fixture(autouse=True, scope="module")
def _no_reports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("saltus.train.folder.RunFolder.write_report", lambda folder: None)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a recipe's small run, which is made once."""
    folder = tmp_path_factory.mktemp("runs")

    def of(name):
        if not (folder / name).exists():
            train(name, SMALL | CASES[name], out=folder / name)
        return folder / name

    return of


@pytest.fixture(scope="module")
def engine():
    tokenizer = tiny_tokenizer()
    return make_engine(random_model(vocab_size=len(tokenizer)), tokenizer=tokenizer)


def updates(folder, stage="train"):
    """Each one's metrics and episodes."""
    rows = [row for row in metrics_of(folder) if row["stage"] == stage]
    return [(row, logs.read(folder / f"episodes/update-{row['update']:06d}.jsonl")) for row in rows]


def longest(episodes):
    return max(len(episode.steps) for episode in episodes)


def test_the_horizon_rises_on_schedule_and_only_in_training(run):
    found = [(row["horizon"], longest(episodes)) for row, episodes in updates(run("scaling_inter"))]
    assert found == [(1, 1), (1, 1), (3, 3), (3, 3), (3, 3)]
    assert longest(logs.read(run("scaling_inter") / "held_out/after.jsonl")) == 9


def test_early_stop_gives_each_task_a_multiple_of_the_experts_moves(run):
    budgets = {"train 1": 1, "train 2": 3, "train 3": 4, "train 4": 50}  # The expert loses the last.
    for row, episodes in updates(run("early_stop")):
        stopped = [episode for episode in episodes if "stopped" in episode.metadata]
        assert stopped == [own for own in episodes if not own.success and own.task_id != "train 4"]
        assert all(len(own.steps) == len(calls_of(own)) == budgets[own.task_id] for own in stopped)
        assert all(len(own.steps) <= budgets[own.task_id] for own in episodes) and longest(episodes) == 9
        assert (row["budget"], row["expert_failures"]) == (14.5, 1) and row["stopped"] == len(
            stopped
        ) / 16 > 0
    assert not any(own.metadata for own in logs.read(run("early_stop") / "held_out/after.jsonl"))


def test_early_stop_bears_a_batch_of_a_mix_in_which_no_member_has_an_expert():
    arena = Arena(None, Mix({"led": Corridor, "alone": Talk}, {"led": 1, "alone": 1}))
    source = EarlyStop(SourceContext(arena, None, None, None, ""))
    assert source._expert_lengths([Attempt(Task("alone/1"), 0, "0", "group")]) == {"group": None}


def opening(folder, episodes):
    """The start of each one's first prompt, with the goal that it is noted to have."""
    decode = AutoTokenizer.from_pretrained(folder / "model").decode
    return {
        (e.metadata.get("reward_goal"), decode(calls_of(e)[0].prompt).split("length")[0]) for e in episodes
    }


def test_rc_grpo_teaches_both_goals_and_asks_for_both_in_the_same_words(run):
    folder = run("rc_grpo")
    prompts = {goal: f"<|system|>Reward: {goal}\n\nWalk.<|end|><|user|>" for goal in ("high", "low")}
    taught, asked = (
        [e for _, own in updates(folder, stage) for e in own] for stage in ("condition", "train")
    )
    assert opening(folder, taught) == opening(folder, asked) == set(prompts.items())
    assert all((own.metadata["reward_goal"] == "high") == own.success for own in taught)
    assert opening(folder, logs.read(folder / "held_out/after.jsonl")) == {(None, prompts["high"])}

    share = sum(own.success for own in logs.read(folder / "collected/condition.jsonl")) / 32
    assert json.loads((folder / "source.json").read_text())["high_share"] == share < 0.35
    assert sum(own.metadata["reward_goal"] == "high" for own in asked) / 80 == pytest.approx(share, abs=0.12)


def test_rc_grpo_compares_a_group_across_its_goals(run):
    by_wins = {1: (1.5, -0.5), 2: (0.866, -0.866), 3: (0.5, -1.5)}  # Standard scores in a group of four.
    groups = [own[at : at + 4] for _, own in updates(run("rc_grpo")) for at in range(0, 16, 4)]
    mixed = [group for group in groups if len({own.metadata["reward_goal"] for own in group}) == 2]
    assert any(own.success for group in mixed for own in group)
    for group in mixed:
        won, lost = by_wins.get(sum(own.success for own in group), (0, 0))
        expected = [won if own.success else lost for own in group]
        assert [own.steps[0].advantage for own in group] == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def select(engine):
    """Gives `past_successes` a group with these rewards, and returns what comes of it."""
    [played], means = play(engine, Talk, reply_tokens=2), Means(Arena(engine, Talk), None, {}, draw=Random(0))

    def of(name, rewards, task="task", **settings):
        group = [
            replace(played, task_id=task, id=f"{name}{at}", group=name, steps=(replace(step, reward=reward),))
            for at, reward in enumerate(rewards)
            for step in played.steps[:1]
        ]
        return past_successes(group, means, **settings)

    return of


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 0, 0], [1, 0, 0]),
        ([0.1, 0.18], [1, 0.18]),  # A deviation of 0.04 for the population, and 0.057 for a sample.
        ([0, 0.11], [0, 0.11]),
        ([0.2, 0.2], [0.2, 0.2]),
        ([0], [0]),
    ],
)
def test_only_a_group_that_failed_throughout_is_given_a_success(select, rewards, expected):
    assert [own.reward for own in select("a", [0, 1, 0.1])] == [0, 1, 0.1]
    assert [own.reward for own in select("b", [0, 0], task="other")] == [0, 0]
    found = select("c", rewards)
    assert [own.reward for own in found] == expected and {own.group for own in found} == {"c"}


def test_a_buffer_keeps_the_latest_fresh_successes(select):
    select("a", [1, 1, 0.1, 1, 0], size=2)
    assert {select("b", [0, 0], size=2)[0].metadata["replayed"] for _ in range(12)} == {"a1", "a3"}


def test_a_replayed_episode_starts_at_a_ratio_of_one(select, engine):
    [then] = calls_of(select("a", [1, 0])[0])
    nudge(engine)
    [now] = calls_of(select("b", [0, 0])[0])
    with torch.no_grad():
        assert now.logprobs == pytest.approx(engine.score([then]).logprobs.tolist(), abs=1e-5)
    assert now.reply == then.reply and now.logprobs != pytest.approx(then.logprobs, abs=1e-3)


def test_replay_arpo_trains_on_solvable_tasks_and_on_replays(run):
    rows, batches = zip(*updates(run("replay_arpo")), strict=True)
    assert {own.task_id for batch in batches for own in batch} == {"train 1", "train 2"}  # In two moves.
    assert any(row["replayed"] for row in rows)
    for row, batch in zip(rows, batches, strict=True):
        places = [at for at, own in enumerate(batch) if "replayed" in own.metadata]
        assert row["success"] == (sum(own.success for own in batch) - len(places)) / 16
        assert row["replayed"] == len(places) and row["logprob_gap"] < 1e-4
        for at in places:
            found = [own.steps[0].advantage for own in batch[at : at + 4]]
            assert found == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-4)


def test_dtac_draws_by_variance_within_its_quotas():
    names = ("new", "easy", "hard", "never")
    tasks = [*map(Task, names), Task("no", {"infeasible": True})]
    arena = SimpleNamespace(settings=RolloutSettings())
    source = Dtac(SourceContext(arena, TaskOrder(tasks, 0), Tasks({"train": tasks}, None, False), None, ""))
    memory = {
        "pass_rates": {"easy": 0.9, "hard": 0.2, "never": 0.0},
        "past_successes": {"easy": ["line"], "hard": ["line"]},
    }

    def drawn(memory):
        batches = (source.choose(range(at, at + 4), memory) for at in range(0, 4000, 4))
        return Counter((task.id, kind) for batch in batches for task, kind in batch)

    counts = drawn(memory)
    assert (counts.pop(("hard", "hard")), counts.pop(("no", "infeasible"))) == (800, 200)
    weights = dict(zip(names, (0.26, 0.10, 0.17, 0.01), strict=True))
    expected = {(name, "learnable"): weight / 0.54 for name, weight in weights.items()}
    assert {key: count / 3000 for key, count in counts.items()} == pytest.approx(expected, abs=0.025)
    assert Counter(kind for _, kind in drawn({}).elements()) == {"learnable": 3800, "infeasible": 200}
    source.floor = 100  # It drowns the variances.
    assert drawn(memory)["never", "learnable"] / 3000 == pytest.approx(0.25, abs=0.025)


def test_dtac_follows_fresh_pass_rates_and_replays_only_on_hard_tasks(run):
    rates, replays = {}, 0
    for row, batch in updates(run("dtac")):
        before = dict(rates)
        assert row["infeasible_tasks"] == sum(own.task_id == "train 4" for own in batch) / 4 == 1
        for at in range(0, 16, 4):
            first, *_ = group = batch[at : at + 4]
            if replayed := "replayed" in first.metadata:
                assert before[first.task_id] < 0.25 and at < 4 * row["hard_tasks"]
                assert first.steps[0].advantage == pytest.approx(1.5 / len(first.steps), abs=1e-4)
            passed = (sum(own.success for own in group) - replayed) / 4
            rates[first.task_id] = 0.2 * rates.get(first.task_id, 0.5) + 0.8 * passed
            replays += replayed
    assert replays and json.loads((run("dtac") / "source.json").read_text())["pass_rates"] == pytest.approx(
        rates
    )


@pytest.mark.parametrize(
    ("name", "done"), [("scaling_inter", 2), ("rc_grpo", 2), ("rc_grpo", 3), ("replay_arpo", 4), ("dtac", 4)]
)
def test_stopping_and_resuming_changes_nothing(run, tmp_path, monkeypatch, name, done):
    whole, prepare = run(name), Stage.prepare

    def interrupted(stage, played, update, memory):
        prepared = prepare(stage, played, update, memory)  # The memory has changed by now.
        if update > done:
            raise KeyboardInterrupt
        return prepared

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stage, "prepare", interrupted)
        train(name, SMALL | CASES[name], out=tmp_path)
    assert len(metrics_of(tmp_path)) == done
    train(tmp_path, resume=True)
    assert outcome(tmp_path) == outcome(whole)
    assert (tmp_path / "source.json").read_text() == (whole / "source.json").read_text()


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("scaling_inter", {"rollout.max_turns": 3}, "goes up to 4"),
        ("scaling_inter", {"source.turns": []}, "source.turns"),
        ("early_stop", {"source.factor": 0.5}, "source.factor"),
        ("quiz", {"source.name": "reward_conditioned"}, "follows a stage"),
        ("replay_arpo", {"rollout.group_size": 1}, "raise rollout.group_size"),
        ("quiz", {"source.name": "dtac"}, "past_successes"),
        ("dtac", {"source.hard_share": 0.99}, "more than 1"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(name, changes, said):
    with pytest.raises(SaltusError, match=said):
        load_recipe(name, changes)


UNPAID = {"env.name": "support.runs:Doors", "env.prize": 0.0, "warmup.updates": 0}


@pytest.mark.parametrize(
    ("name", "said"),
    [("early_stop", "with an expert"), ("rc_grpo", "0 of 192 episodes"), ("replay_arpo", "solved none of 6")],
)
def test_a_method_with_nothing_to_go_on_says_so(name, said, tmp_path):
    with pytest.raises(SaltusError, match=said):
        train(name, SMALL | UNPAID, out=tmp_path)


QUIZ = {
    "env.things": 1,
    "agent": {"history": 0, "system": ""},
    "objective.entropy.weight": 0.2,
    "warmup": {"teacher": "expert", "updates": 3},
    "train": {"updates": 40, "learning_rate": 1e-3},
    "eval": {"tasks": 24, "attempts": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaling_inter", "early_stop", "replay_arpo", "dtac"])
def test_each_recipe_learns(name, tmp_path):
    assert_learns(name, QUIZ, tmp_path, margin=0.2)


@pytest.mark.slow
def test_rc_grpo_learns_in_its_second_stage(tmp_path):
    changes = QUIZ | {
        "stages.condition": {"train.updates": 2, "source.tasks": 16},
        "objective.entropy.weight": 0.1,
        "train.updates": 55,
    }
    # Shuffled credit would not reach the labels of the first stage.
    summary = assert_learns("rc_grpo", changes, tmp_path, control=scrambled)
    assert summary.after.success > summary.stages["condition"].success + 0.25


@pytest.mark.slow
def test_rc_grpos_first_stage_teaches_the_model_to_heed_its_goal(tmp_path):
    changes = {
        "model.name": "tiny",
        "env.moves": 2,
        "rollout": {"tasks": 4, "group_size": 32},
        "warmup": {"updates": 8, "episodes": 16},
        "stages.condition": {"source.tasks": 16, "train.updates": 100, "rollout.group_size": 12},
        "source.high_share": 0.5,
        "train": {"updates": 1, "learning_rate": 3e-3},
        "output.max_episodes": 0,
    }
    train("rc_grpo", SMALL | changes, out=tmp_path)
    first = metrics_of(tmp_path)[-1]  # Played before any reinforcement. Half of the tasks can be won.
    assert first["success_high"] > first["success_low"] + 0.2
