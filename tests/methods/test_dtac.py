"""DTAC: which tasks it samples, and where it replays."""

import json
from collections import Counter

import pytest
from support.sources import (
    SMALL,
    Corridor,
    assert_resumes,
    source_of,
    updates,
)

from saltus import Task
from saltus.train import train

CHANGES = SMALL | {"env.moves": 2, "source": {"decay": 0.2, "hard_share": 0.5, "infeasible_share": 0.25}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    train("dtac", CHANGES, out=folder)
    return folder


def test_dtac_draws_by_variance_within_its_quotas():
    names = ("new", "easy", "hard", "never")
    tasks = [*map(Task, names), Task("no", {"infeasible": True})]
    source = source_of("dtac", Corridor, tasks)
    memory = {
        "pass_rates": {"easy": 0.9, "hard": 0.2, "never": 0.0},
        "past_successes": {"easy": ["line"], "hard": ["line"]},
    }

    def drawn(memory):
        batches = (source.choose(range(i, i + 4), memory) for i in range(0, 4000, 4))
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
    for row, batch in updates(run):
        before = dict(rates)
        assert row["infeasible_tasks"] == sum(e.task_id == "train 4" for e in batch) / 4 == 1
        for i in range(0, 16, 4):
            first, *_ = group = batch[i : i + 4]
            if replayed := "replayed" in first.metadata:
                assert before[first.task_id] < 0.25 and i < 4 * row["hard_tasks"]
                assert first.steps[0].advantage == pytest.approx(1.5 / len(first.steps), abs=1e-4)
            passed = (sum(e.success for e in group) - replayed) / 4
            rates[first.task_id] = 0.2 * rates.get(first.task_id, 0.5) + 0.8 * passed
            replays += replayed
    assert replays and json.loads((run / "source.json").read_text())["pass_rates"] == pytest.approx(rates)


def test_stopping_and_resuming_changes_nothing(run, tmp_path):
    assert_resumes("dtac", CHANGES, run, tmp_path, 4)
