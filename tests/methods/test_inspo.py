"""INSPO's population, by hand and with a scripted writer."""

import json
import math
import random
from collections import Counter

import pytest
from support.obedient import record_templates, trained
from support.runs import metrics_of
from support.scripted import Noisy, models, prompts_for
from support.sources import (
    source_of,
)

from saltus import Task, logs
from saltus.methods.inspo.source import Population
from saltus.rollout import Attempt
from saltus.train import evaluate


@pytest.fixture(autouse=True)
def _templates(monkeypatch):
    record_templates(monkeypatch)


def test_as_it_ships_a_group_shares_one_instruction_drawn_by_softmax():
    source = source_of("inspo", Noisy, [Task(str(i)) for i in range(16)], tasks=2000, group_size=2)
    memory = {"population": {"weak": [0.3], "strong": [0.4, 0.6]}}
    texts = [attempt.given["instruction"] for attempt in source.attempts(1, memory)]
    assert texts[::2] == texts[1::2]
    assert texts.count("strong") / len(texts) == pytest.approx(1 / (1 + math.exp(-0.2 / 0.2)), abs=0.03)
    assert source.held_out([Attempt(Task("t"), 0, "0")], memory)[0].given == {"instruction": "strong"}


INSPO = {
    "name": "instructions",
    "size": 4,
    "prune_every": 2,
    "evolve_every": 2,
    "proposals": 6,
    "proxy_tasks": 30,
}


@pytest.mark.integration
def test_inspo_evolves_the_best_instruction_and_evaluates_with_it(tmp_path):
    with models() as (changes, _, writes):
        summary = trained(run := tmp_path / "run", changes, INSPO, 12)
    assert summary.after.success > 0.7 > 0.25 > summary.before.success
    assert evaluate(run) == evaluate(run, checkpoint="last") == summary.after
    under = Counter(pair[0] for pair in {(e.group, e.metadata["under"]) for e in logs.read(run)})
    assert set(under.values()) == {1} and len(under) == 12 * 16  # No trial is trained on.
    assert [row["instructions"] <= 4 and row.get("proposals", 0) for row in metrics_of(run)][:4] == [
        6,
        6,
        0,
        6,
    ]
    assert all("Score: 0.0" in text and "Score: 1" not in text for text in prompts_for(writes, "instruction"))
    assert "validation-" not in json.dumps(writes) and "test-" not in json.dumps(writes)


@pytest.mark.integration
def test_a_resumed_run_has_its_population_and_a_spent_budget_stops_only_the_writer(tmp_path, caplog):
    with models() as (changes, _, writes):
        trained(tmp_path / "run", changes, INSPO, 2)
        before = json.loads((tmp_path / "run/source.json").read_text())["population"]
        summary = trained(tmp_path / "run", changes | {"budget.calls": 12}, INSPO, 5, resume=True)
    after = json.loads((tmp_path / "run/source.json").read_text())["population"]
    assert len(before) == 4 and len(after) == 2 and after.keys() < before.keys()
    assert len(writes) == 12 and summary.updates == 5 and "the weights train on" in caplog.text


def test_weights_are_recent_means_and_draws_are_their_softmax():
    population, rng = Population({"a": [9.0, 0.5], "b": [0.3], "c": [0.0]}, 2), random.Random(0)
    population.record("a", 0.5)
    drawn = Counter(population.sample(0.2, rng) for _ in range(6000))
    assert drawn["a"] / drawn["b"] == pytest.approx(math.e, rel=0.1)
    for left in (["a", "b"], ["a"], ["a"]):
        population.halve()
        assert list(population.rewards) == left


@pytest.mark.integration
def test_stages_share_one_cache_and_one_budget(tmp_path):
    early = {"stages.early": {"source": INSPO, "train.updates": 1}, "budget.calls": 9}
    with models() as (changes, _, writes):
        trained(tmp_path / "run", changes | early, INSPO, 1)
    assert len(writes) == 9 == len((tmp_path / "run/replies.jsonl").read_text().splitlines())
