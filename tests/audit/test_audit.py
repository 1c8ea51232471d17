import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.runs import refusal

from saltus.audit import audit
from saltus.audit.agreement import is_positive
from saltus.audit.evidence import gather
from saltus.cli import main
from saltus.credit import Credit
from saltus.envs import Observation, Outcome, Situation, Transition, Transitions
from saltus.envs.lake import Lake
from saltus.train import train
from saltus.train.display import Display

pytestmark = pytest.mark.integration


class Bet:
    """`quit` pays 0.25 at once. `play` leads to a room in which `red` pays 1 half the time."""

    instant = True
    HALL, ROOM = Observation("hall", ("quit", "play"), "hall"), Observation("room", ("red", "blue"), "room")

    def reset(self, task, seed):
        return self.HALL

    def reseed(self, seed):
        self.luck = random.Random(seed)

    def step(self, action):
        if action == "play":
            return Outcome(self.ROOM)
        return Outcome(
            "end", 0.25 if action == "quit" else action == "red" and self.luck.random() < 0.5, True
        )

    def transitions(self):
        hall = {"quit": [Transition(1, None, 0.25)], "play": [Transition(1, "room", 0)]}
        room = {"red": [Transition(0.5, None, 1), Transition(0.5, None, 0)], "blue": [Transition(1, None, 0)]}
        return Transitions([Situation(self.HALL, hall), Situation(self.ROOM, room)])


class Misdescribed(Bet):
    def step(self, action):
        return replace(super().step(action), reward=7)


class Hopeless(Lake):
    transitions = None

    def step(self, action):
        return replace(super().step(action), reward=0)


# Under random play and a discount of 0.5, the room is worth 0.25 and the hall 0.1875.
TRUE = {"quit": 0.0625, "play": -0.0625, "red": 0.25, "blue": -0.25}


def oracle(group):
    return [[TRUE[step.action] for step in episode.steps] for episode in group]


def contrary(group):
    return [[-3 * value for value in own] for own in oracle(group)]


def dawdling(group):
    return [[value + 0.1 * len(own) - 0.15 for value in own] for own in oracle(group)]


def silent(group):
    return [0] * len(group)


@pytest.fixture
def bet(tmp_path):
    (tmp_path / "bet.toml").write_text(f'[model]\nname = "tiny"\n[env]\nname = "{__name__}:Bet"\n')
    return tmp_path / "bet.toml"


def test_the_measures_on_a_game_solved_by_hand(bet):
    names = [f"{__name__}:{name}" for name in ("contrary", "silent", "dawdling", "oracle")]
    result = audit(bet, [*names, "gigpo"], discount=0.5, groups=60)
    found = {finding.method.rpartition(":")[2]: finding for finding in result.findings}
    measures = {
        name: (f.gradient_cosine, f.correlation, f.sign_agreement, f.length_bias) for name, f in found.items()
    }
    assert measures["oracle"] == pytest.approx((1, 1, 1, 0)) and measures["contrary"] == pytest.approx(
        (-1, -1, 0, 0)
    )
    assert measures["silent"] == (0, 0, 0.5, 0)
    assert found["dawdling"].intervals["length_bias"][0] > 0.1
    low, high = found["gigpo"].intervals["gradient_cosine"]
    assert 0 < low < found["gigpo"].gradient_cosine < high < 1 and found["gigpo"].matched > 0.9
    assert next(iter(found)) == "oracle" and not result.level
    assert "The truth is exact, with a discount of 0.5" in str(result) and "Recommended: " + names[3] in str(
        result
    )


def test_a_sampled_truth_knows_its_own_error(bet):
    result = audit(bet, [f"{__name__}:oracle"], discount=0.5, groups=30, truth="sampled", continuations=8)
    [finding], error = result.findings, result.truth_error
    assert 0.6 < finding.correlation < 0.9 and "Its error is" in str(result)
    assert error.correlation_ceiling == pytest.approx(finding.correlation, abs=0.06)
    assert error.cosine_ceiling == pytest.approx(finding.gradient_cosine, abs=0.06)


class Firm(Lake):
    reseed = None


@pytest.mark.parametrize(
    ("changes", "policy"),
    [
        ({"env.slippery": True, "env.p": 0.5}, "reference"),
        ({"env.name": Firm}, "reference"),
        ({"env.name": Firm, "model.name": "tiny", "rollout.temperature": 2.0}, "model"),
    ],
)
def test_the_table_and_the_continuations_agree(changes, policy):
    changes = {"env.size": 3, "env.p": 0.9, "env.max_steps": 6, "rollout.group_size": 2, **changes}
    exact, sampled = (
        gather("lake", changes, {}, policy, 0.7, truth, 0.9, 2, 200, Display(False)).truths
        for truth in ("exact", "sampled")
    )

    def joined(values):
        return np.concatenate(list(values))

    error = joined(a.advantages - b.advantages for a, b in zip(exact, sampled, strict=True))
    claimed = joined(np.subtract(*truth.halves) / 2 for truth in sampled)
    assert np.linalg.norm(error) < 2 * np.linalg.norm(claimed) and abs(error).max() < 0.12
    lengthening = [joined(truth.lengthening for truth in truths) for truths in (exact, sampled)]
    np.testing.assert_allclose(*lengthening, atol=0.5)
    assert np.corrcoef(lengthening)[0, 1] > 0.8


def test_the_command_on_the_lake(capsys):
    main(["audit", "lake", "--json", "--groups", "60"])
    printed = capsys.readouterr()
    rows = {row["method"]: row for row in json.loads(printed.out)}
    assert next(iter(rows)) == "bellman" and "Recommended: bellman" in printed.err and "igpo" not in rows
    assert rows.keys().isdisjoint(["at2po", "murphy", "m_grpo", "strategist"])  # They need branches or roles.
    assert (rows["grpo"]["discount"], rows["grpo"]["truth"], rows["grpo"]["matched"]) == (0.95, "exact", 0)
    # Averaging raises the correlation, and leaves the gradient as it was.
    assert rows["salt"]["gradient_cosine"] == pytest.approx(rows["grpo"]["gradient_cosine"], abs=1e-9)
    assert rows["salt"]["correlation"] > rows["grpo"]["correlation"] + 0.02


def test_all_methods_get_the_same_keys_and_settings_can_vary():
    def matched(**changes):
        result = audit("salt", ["gigpo", "salt"], vary={"credit.history": [1, 5]}, changes=changes, groups=4)
        return {finding.method: finding.matched for finding in result.findings}

    by_state, by_sight = matched(), matched(credit={"keys": "observation"})
    assert by_state["salt credit.history=1"] > by_state["salt credit.history=5"]
    assert by_sight["gigpo"] > by_state["gigpo"]


def test_a_run_is_audited_with_its_weights_and_its_signals(tmp_path):
    changes = {"model.name": "tiny", "warmup.learning_rate": 3e-3, "train.updates": 0, "eval.tasks": 2}
    train("igpo", changes, out=tmp_path)
    result = audit(tmp_path, ["igpo", "grpo", "salt"], groups=3, continuations=4)
    assert (result.policy, result.truth, len(result.findings)) == ("tiny", "sampled", 3)
    without_model = audit("igpo", ["igpo", "grpo"], groups=3, continuations=2)
    assert "needs the signal 'gain'" in without_model.skipped["igpo"] and "--policy model" in str(
        without_model
    )


def test_a_models_gradient_is_that_of_its_log_probabilities():
    evidence = gather("lake", {"model.name": "tiny"}, {}, "model", 0, "exact", 1, 4, 2, Display(False))
    group, engine = evidence.groups[0], evidence.player.arena.engine
    weights = [np.linspace(-1, 2, len(episode.steps)) for episode in group]
    found = evidence.player.gradient(group)(list(map(Credit, weights)))
    engine.model.zero_grad()
    logprobs = engine.score([step.calls[0] for episode in group for step in episode.steps]).logprobs
    (logprobs @ logprobs.new_tensor(np.concatenate(weights))).backward()
    expected = np.concatenate([weight.grad.flatten() for weight in engine.parameters.values()])
    assert np.linalg.norm(found - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["house", "--truth", "exact"], "needs the environment's transitions()"),
        (["lake", "--discount", "1.5"], "--discount from 0 to 1"),
        (["lake", "--vary", "env.size=3,4"], "only credit.* can vary"),
        (["lake", "--methods", "gspo"], "only an estimator applies here; its estimator is grpo"),
        (["lake", "--methods", "g_ra"], "credit.threshold has no default"),
        (["lake", "--set", f"env.name={__name__}:Misdescribed", "--groups", "2"], "does not list what"),
        (["lake", f"--set=env.name={__name__}:Hopeless", "--groups=2", "--continuations=2"], "no step made"),
        (["lake", "--set", "env.name=support.games:Talk", "--policy", "reference"], "needs choices"),
    ],
)
def test_mistakes(arguments, said, capsys):
    assert said in refusal(capsys, "audit", *arguments)


class Coached(Bet):
    def expert(self):
        return "quit"


def broken(group):
    return [episode.rewards for episode in group]


def test_a_table_of_another_policy_and_a_faulty_method_are_errors(bet, capsys):
    assert "another expert" in refusal(
        capsys, "audit", bet, f"--set=env.name={__name__}:Coached", "--groups=2"
    )
    said = refusal(capsys, "audit", bet, "--methods", f"grpo,{__name__}:broken", "--groups=2")
    assert "AttributeError" in said and "test_audit.py:" in said


def test_few_groups_seldom_give_a_winner():
    draw, wins = np.random.default_rng(0), 0
    for _ in range(2000):
        leads = draw.normal(size=8)
        wins += is_positive(np.append(leads.mean(), draw.choice(leads, (400, 8)).mean(1)), 8)
    assert wins <= 65  # 2.5% would be 50, and the bootstrap alone gives about 130.
    assert audit("lake", ["grpo"], groups=7).recommended is None


def test_bellman_holds_up_where_the_state_is_hidden():
    result = audit(Path(__file__).parents[2] / "examples/guess.toml", ["grpo", "bellman"], groups=32)
    assert (result.recommended, result.level) == ("bellman", [])


def test_an_estimator_does_not_pass_for_its_whole_method(caplog):
    audit("lake", ["grpo", "dapo"], groups=2)
    assert "Only the estimator of dapo applies" in caplog.text and "of grpo" not in caplog.text
