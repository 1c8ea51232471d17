"""The table of roles in a run, and self-play."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.games import calls_of
from support.models import make_engine, save_random_model
from support.role_runs import SHORT, one_update, z
from support.roles import QuickNim
from support.runs import outcome

from saltus import Episode, SaltusError, Step, Task, logs
from saltus.methods.omar.source import BothSides, sides_of
from saltus.recipe.load import load_recipe
from saltus.rollout import Arena, RolloutSettings
from saltus.train import evaluate, train
from saltus.train.sources.base import SourceContext
from saltus.train.tasks import TaskOrder


@pytest.fixture(autouse=True)
def few_words(monkeypatch):
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 16)


NIM = {"env.name": "support.roles:QuickNim", "source.payoff": "opposite", "critic.head_start": 0}


def test_omar_trains_each_side_on_its_own_result_and_is_tested_against_another_player(tmp_path):
    episodes = {e.id: e for group in one_update("omar", tmp_path, **NIM) for e in group}
    pairs = [(member, episodes[f"{name}/opponent"]) for name, member in episodes.items() if "/" not in name]
    assert len(pairs) == 6 and all(a.reward == -b.reward and a.success != b.success for a, b in pairs)
    assert all(call.scored for call in calls_of(*episodes.values()))

    raw = []  # With one scored token a turn, the advantage of the turn is the reward of that token.
    for episode in episodes.values():
        values = [call.signals["value"][0] for call in calls_of(episode)]
        returns = [episode.reward * 0.95**left for left in reversed(range(len(values)))]
        raw += [(reward - value) - value for reward, value in zip(returns, values, strict=True)]
    actual = [step.advantage for episode in episodes.values() for step in episode.steps]
    assert actual == pytest.approx(z(raw), abs=1e-4)
    tested = [step for episode in logs.read(tmp_path / "held_out/after.jsonl") for step in episode.steps]
    assert {(step.actor, len(step.calls)) for step in tested} == {(None, 1), ("opponent", 0)}


def test_a_side_is_paid_what_comes_before_its_next_move():
    steps = [Step("", "", reward, actor=[None, "b"][i % 2 == 0]) for i, reward in enumerate([1, 2, 4, 8])]
    steps[-1] = replace(steps[-1], signals={"reward_seat_0": 5.0})
    game = Episode("t", tuple(steps), ending="finished", metadata={"seat": 1})
    for payoff, theirs in {"opposite": [-3, -12], "shared": [3, 12], "by_seat": [0, 5]}.items():
        assert [[step.reward for step in side.steps] for side in sides_of(game, payoff)] == [theirs, [7, 8]]
    with pytest.raises(SaltusError, match="needs the detail seat"):
        sides_of(replace(game, metadata={}), "by_seat")


class UnsignedNim(QuickNim):
    """A loss pays 0."""

    def step(self, action):
        outcome = super().step(action)
        return replace(outcome, reward=max(0.0, outcome.reward or 0.0))


@pytest.mark.parametrize(
    ("env", "payoff"), [(UnsignedNim, "complement"), (UnsignedNim, "opposite"), (QuickNim, "opposite")]
)
def test_a_loss_that_pays_nothing_is_the_other_sides_win_or_is_pointed_out(env, payoff, caplog):
    arena = Arena(make_engine(), env, settings=RolloutSettings(tasks=40, group_size=1))
    source, memory = BothSides(SourceContext(arena, TaskOrder([Task("t")], 0), None, None, ""), payoff), {}
    sides = [side for update in (1, 2) for side in source.next_batch(update, memory)]
    winners = {a.success + b.success for a, b in zip(sides[::2], sides[1::2], strict=True)}
    misread = (env, payoff) == (UnsignedNim, "opposite")
    assert winners == ({0, 1} if misread else {1}) and caplog.text.count('"complement"') == misread
    if payoff == "complement":
        assert all(side.reward == side.success for side in sides)


@pytest.mark.slow
def test_omar_plays_tic_tac_toe(tmp_path):
    changes = {"rollout.tasks": 2, "rollout.concurrency": 1, "critic.head_start": 0}
    sides = [episode for group in one_update("omar", tmp_path, **changes) for episode in group]
    assert len(sides) == 8 and sum(side.reward for side in sides) == 0 < max(side.reward for side in sides)
    with pytest.raises(SaltusError, match="no other side"):
        train("omar", SHORT | changes | {"env.opponent": "random"}, out=tmp_path / "alone")


@pytest.mark.integration
@pytest.mark.parametrize("weights", ["model", "adapter"])
def test_a_roles_own_weights_are_trained_resumed_exported_and_evaluated(weights, tmp_path):
    changes = SHORT | {"env.name": "support.roles:Echo", "objective.kl.weight": 0.1, "train.updates": 2}
    if weights == "adapter":
        changes |= {"model.name": str(save_random_model(tmp_path / "base")), "model.top_layers": 2}
    train("magrpo", changes, out=(whole := tmp_path / "whole"))
    train("magrpo", changes | {"train.updates": 1}, out=(parted := tmp_path / "parted"))
    [file] = (parted / weights / "roles/object").glob("*.safetensors")
    earlier = load_file(shutil.copy(file, tmp_path))
    train(parted, {"train.updates": 2}, resume=True)
    assert outcome(whole) == outcome(parted)
    assert not all(torch.equal(member, earlier[key]) for key, member in load_file(file).items())

    evaluate(whole, out=tmp_path / "again.jsonl")
    again, then = (
        calls_of(*logs.read(log)) for log in (tmp_path / "again.jsonl", whole / "held_out/after.jsonl")
    )
    assert [c.logprobs for c in again] == [pytest.approx(c.logprobs, abs=1e-5) for c in then]
    with pytest.raises(SaltusError, match="no role that has the adapter 'new'"):
        evaluate(whole, {"rollout.roles.verb.adapter": "new"})
    shutil.rmtree(whole / weights / "roles")
    with pytest.raises(SaltusError, match="damaged"):
        evaluate(whole)


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("m_grpo", {"cluster.samplers": 1}, "needs the sampler in this process"),
        ("m_grpo", {"cluster.trainers": 2}, "on one trainer"),
        ("m_grpo", {"objective.clipped.calm_above": 1}, "a role trains an adapter"),
        ("m_grpo", {"rollout.roles.worker.adapter": "../up"}, "rollout.roles.worker.adapter"),
        ("matpo", {"rollout.roles.workr.trained": False}, "did you mean 'worker'"),
        ("matpo", {"rollout.roles.worker.traind": False}, "did you mean 'rollout.roles.worker.trained'"),
        ("matpo", {"rollout.roles.worker": None}, r"add \[rollout.roles.worker\]"),
        ("matpo", {"agent.prompts.planer": "Plan."}, "did you mean 'planner'"),
        ("strategist", {"rollout.roles.adviser.trained": False}, "nothing to train"),
        ("magrpo", {"rollout.roles": None}, "two or more"),
        ("magrpo", {"rollout.group_size": 15}, "has 16 episodes; raise rollout.group_size"),
        ("magrpo", {"source.roots": 1}, "set source.roots to 2"),
        ("eapo", {"agent.name": "chat"}, "never asks an expert"),
        ("omar", {"agent.opponent": "randon"}, "did you mean 'random'"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(name, changes, said):
    with pytest.raises(SaltusError, match=said):
        load_recipe(name, changes)


def test_a_table_of_roles_must_have_each_that_any_agent_calls(tmp_path):
    with pytest.raises(SaltusError, match=r"a role 'policy', and rollout.roles only polcy"):
        train("quiz", SHORT | {"rollout.roles.polcy.trained": True}, out=tmp_path)
