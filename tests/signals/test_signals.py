import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from support.games import Talk, attempts, calls_of
from support.models import plain_scores
from support.registered import loaded
from support.runs import metrics_of, refusal

from saltus import Call, SaltusError, logs
from saltus.recipe.load import load_recipe
from saltus.rollout import Attempt, chat
from saltus.signals import Judge, Means
from saltus.signals.computing import Signals
from saltus.signals.judges import JudgeSettings
from saltus.train import train
from saltus.train.display import Display
from saltus.train.setup import make_arena

BUILT_IN = loaded("signals")

SHORT = {"model.name": "tiny", "warmup.updates": 0, "train.updates": 1, "rollout.tasks": 2, "eval.tasks": 2}


def played(recipe, **changes):
    arena, tasks = make_arena(
        load_recipe(recipe, {"model.name": "tiny", "rollout.temperature": 9.0, **changes}), Display(False)
    )
    some = tasks.splits["train"][:3]
    episodes = arena.play([Attempt(task, 0, f"{task.id} {member}") for task in some for member in range(4)])
    return episodes, Means(arena, Judge(JudgeSettings(), arena.engine), {task.id: task for task in some})


def plain_mean(means, call):
    """By the model's own forward pass."""
    means.arena.engine.network.use_tree_attention(False)
    with torch.no_grad():
        return float(plain_scores(means.arena.engine.model, [call])[0].mean())


def test_gain_is_the_change_in_the_answers_probability_and_shares_the_tree():
    episodes, means = played("quiz")
    network, encode = means.arena.engine.network, means.arena.engine.template.encode
    before = network.computed
    gains = BUILT_IN["gain"](episodes, means, lead="answer")
    assert network.computed - before < sum(len(call.prompt) for call in calls_of(*episodes)) / 3
    logs_gains = BUILT_IN["gain"](episodes, means, lead="answer", scale="log")
    assert max(len(episode.steps) for episode in episodes) == 3
    for episode, actual, actual_log in zip(episodes, gains, logs_gains, strict=True):
        reply = encode(f"answer {episode.metadata['answer']}")
        beliefs = [plain_mean(means, Call(step.calls[0].prompt, reply, "fs")) for step in episode.steps]
        pairs = list(zip(beliefs, [*beliefs[1:], beliefs[-1]], strict=True))
        assert list(actual) == pytest.approx([math.exp(b) - math.exp(a) for a, b in pairs], abs=1e-6)
        assert list(actual_log) == pytest.approx([b - a for a, b in pairs], abs=1e-4)


@pytest.mark.parametrize("mask", ["x", "No information found."])
def test_feedback_masks_the_last_observation_alone(mask):
    episodes, means = played("quiz")
    encode = means.arena.engine.template.encode
    for episode, actual in zip(episodes, BUILT_IN["feedback"](episodes, means, mask=mask), strict=True):
        expected = []
        for step in episode.steps[1:]:
            [call], size = step.calls, len(encode(step.observation))
            filler = (encode(mask) + encode(mask)[-1:] * size)[:size]
            masked = replace(call, prompt=call.prompt[: -2 - size] + filler + call.prompt[-2:])
            expected.append(plain_mean(means, call) - plain_mean(means, masked))
        assert list(actual) == pytest.approx([*expected, 0], abs=1e-4) and all(expected)


def test_feedback_that_is_empty_or_not_shown():
    _, means = played("quiz")
    arena = replace(means.arena, make_env=partial(Talk, ["one", "", "a"], ["yes", "no"]), agent=chat)
    [episode] = arena.play(attempts())
    [actual] = BUILT_IN["feedback"]([episode], means)
    assert actual[0] == 0 != actual[1]
    hidden = replace(episode, steps=(episode.steps[0], replace(episode.steps[2], observation="unseen")))
    with pytest.raises(SaltusError, match="not in the agent's next prompt"):
        BUILT_IN["feedback"]([hidden], means)


def test_counterfactual_tries_the_most_surprising_step_again():
    episodes, means = played("repair")
    actual = BUILT_IN["counterfactual"](episodes, means, turns=1, tries=24)
    usual = []
    for episode, leads in zip(episodes, actual, strict=True):
        likelihoods = [sum(step.calls[0].logprobs) / len(step.calls[0].scored) for step in episode.steps]
        index = likelihoods.index(min(likelihoods))
        assert not any(leads[:index] + leads[index + 1 :])
        usual.append(episode.steps[index].signals["score"] - leads[index])
    assert sum(usual) / len(usual) == pytest.approx(
        1 / 6, abs=0.08
    )  # A random line is right one time in six.


def test_the_stage_writes_signals_and_keeps_those_that_are_there(tmp_path):
    episodes, means = played("repair")
    episodes[0] = replace(episodes[0], ending="error")

    def mine(episodes, means):
        return [
            [{"low": 1, "high": math.nan if index == 0 else 3}] * len(e.steps)
            for index, e in enumerate(episodes)
        ]

    def unused(episodes, means):
        pytest.fail("the environment's own signal was computed again")

    marked, metrics = Signals({"mine": mine, "score": unused, "offsets": BUILT_IN["offsets"]}, means)(
        episodes
    )
    assert marked[0] == episodes[0] and marked[2].steps[0].signals.keys() == {
        "score",
        "mine.low",
        "mine.high",
    }
    assert (metrics["signal_mine.high"], metrics["unreadable_mine"]) == (3, 1)
    [call] = marked[2].steps[0].calls
    assert call.text[: int(call.signals["offsets"][1])] == call.text.partition("=")[0] + "="
    logs.write(tmp_path / "log.jsonl", marked[2:])
    assert logs.read(tmp_path / "log.jsonl") == marked[2:]
    with pytest.raises(SaltusError, match=r"signals\.mine: it must return an entry for each of 11 episodes"):
        Signals({"mine": lambda episodes, means: [1]}, means)(episodes)


def test_a_method_brings_its_signal_along(tmp_path):
    train("quiz", SHORT | {"credit.method": "infopo", "rollout.temperature": 9.0}, out=tmp_path)
    assert "[signals.feedback]" in (tmp_path / "recipe.toml").read_text()
    assert metrics_of(tmp_path)[0]["signal_feedback"] and metrics_of(tmp_path)[0]["changed"]


@pytest.mark.parametrize(("method", "said"), [("igpo", "details()"), ("tcpo", "needs a verifier")])
def test_an_environment_that_lacks_the_input_is_told_what_to_add(method, said, tmp_path, capsys):
    changes = [f"--set={key}={value}" for key, value in (SHORT | {"credit.method": method}).items()]
    assert said in refusal(capsys, "train", "lake", *changes, "--out", tmp_path)
