"""EAPO's policy may ask an expert in training, which answers less and less often."""

from functools import partial
from statistics import mean

import pytest
from support.role_runs import has_outcome_credit, one_update
from support.roles import Echo, Lookup, perform
from support.shipped import shipped

from saltus import SaltusError, Task, logs
from saltus.methods.eapo.agent import CHANCE, REFUSAL
from saltus.rollout import Arena
from saltus.train import train
from saltus.train.sources.base import SourceContext
from saltus.train.tasks import TaskOrder

LOOKUP = partial(Lookup, turns=9)


def test_the_expert_is_there_only_in_training_and_only_so_often():
    agent = shipped("eapo", {"agent.requests": 1}).agent
    episode, asked = perform(agent, LOOKUP, "ask", "search blue", "answer two", given={CHANCE: 1.0})
    assert asked[1][1] == "find blue\nask\nExpert: search blue"
    assert [step.signals["asked"] for step in episode.steps] == [1, 0]
    assert perform(agent, LOOKUP, "ask", "answer one", given={CHANCE: 0.0})[1][1][1].endswith(REFUSAL)
    for lines, given in [(["ask"], {}), (["ask", "search red", "ask"], {CHANCE: 1.0})]:
        with pytest.raises(AssertionError, match="'policy', 'ask'"):  # It is not among the choices.
            perform(agent, LOOKUP, *lines, given=given)


def test_the_expert_always_answers_for_five_updates_and_then_fades():
    source = shipped("eapo").source(
        SourceContext(Arena(None, Echo), TaskOrder([Task("t")], 0), None, None, "")
    )
    memory = {}
    chances = [source.attempts(update, memory)[0].given[CHANCE] for update in range(1, 11)]
    assert chances == pytest.approx([1, 1, 1, 1, 1, 5 / 6, 5 / 7, 5 / 8, 5 / 9, 0.5])


def test_an_environment_with_no_expert_is_refused(tmp_path):
    changes = {"model.name": "tiny", "env.name": "support.games:Recall", "method": "eapo"}
    with pytest.raises(SaltusError, match="consulting needs an environment with an expert"):
        train("quiz", changes, out=tmp_path)


def test_eapo_trains_on_asking_but_not_on_advice_which_fades(tmp_path):
    groups = one_update("eapo", tmp_path, **{"source.patience": 1, "train.updates": 3})
    assert has_outcome_credit(groups)

    def asking(name):
        steps = [step for episode in logs.read(tmp_path / name) for step in episode.steps]
        assert all(len(step.calls) == 1 + step.signals["asked"] for step in steps)
        return [step.calls for step in steps if step.signals["asked"]]

    def refused(update):
        asked = asking(f"episodes/update-{update:06d}.jsonl")
        assert all(ask.text == "ask" and ask.scored and move.scored for ask, move in asked)
        return mean(len(move.prompt) - len(ask.prompt) > 20 for ask, move in asked)  # A refusal is longer.

    assert refused(2) == 0 < refused(4) and not asking("held_out/after.jsonl")
