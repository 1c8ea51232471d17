"""The comparison of methods in benchmarks/credit_learning.py: its statistics, its plan and its tool task."""

import json
import math
import runpy
import shutil
from dataclasses import replace

import credit_learning
import credit_results
import credit_rows
import numpy as np
import pytest

from saltus.recipe.load import load_recipe

Orders = runpy.run_path(str(credit_rows.HERE / "credit/orders.py"))["Orders"]


def test_the_target_is_nine_tenths_of_the_baselines_gain():
    updates = np.arange(16)
    baseline, faster, flat = 0.1 + updates / 30, 0.1 + updates / 15, np.full(16, 0.5)
    # Windows hold two updates, so the gain is 14.5 / 30, and the target is that of update 13.05.
    assert credit_results.targets(baseline) == pytest.approx(0.1 + 13.05 / 30)
    needed = [
        credit_results.episodes_to_target(10 * (updates + 1), c, baseline) for c in (baseline, faster, flat)
    ]
    assert needed == [145, 85, math.inf]


def test_a_difference_has_the_wider_of_its_two_intervals():
    by_seed = np.array([[0.1], [0.2], [0.3]]).repeat(50, axis=1)
    margin = 4.303 * 0.1 / 3**0.5
    assert credit_results.difference(by_seed, 0 * by_seed) == pytest.approx(
        [0.2, 0.2 - margin, 0.2 + margin], abs=1e-4
    )
    by_task = np.tile([1.0, -1.0], (3, 25))
    _, low, high = credit_results.difference(by_task, 0 * by_task)
    assert low < -0.2 and high > 0.2


@pytest.mark.parametrize("name", credit_rows.ROWS)
def test_every_method_of_a_row_has_the_same_budget(name, tmp_path, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))
    row, budgets = credit_rows.ROWS[name], set()
    for method in credit_rows.METHODS:
        recipe = load_recipe(row.recipe, row.changes | credit_learning.method_settings(method))
        budgets.add(json.dumps(recipe.model_dump(mode="json", include={"rollout", "train", "agent", "env"})))
        if "alfworld" in name:  # Without both, SALT's gradient would be close to GRPO's.
            assert recipe.agent["history"] or recipe.env["name"].endswith(":WithHistory")
            assert recipe.agent["reasoning_tokens"]
    assert len(budgets) == 1


def test_the_tool_task_is_won_only_by_both_right_remedies_and_seldom_repeats_a_result():
    def play(task, seed, change=lambda action: action):
        env, seen = Orders(skill=1), []
        env.reset(task, 0)
        env.reseed(seed)
        while not (outcome := env.step(change(env.expert()))).terminated:
            seen.append(outcome.observation)
        return outcome.reward, seen

    for task in Orders().tasks("test")[:10]:
        (won, seen), (_, again) = play(task, 1), play(task, 2)
        assert won == 1 and len(seen) == 4 and not set(seen) & set(again)
    always_cancels = [play(t, 0, lambda a: a.replace("refund", "cancel"))[0] for t in Orders().tasks("test")]
    assert np.mean(always_cancels) == pytest.approx(0.25, abs=0.08)


@pytest.mark.slow
def test_a_small_comparison_runs_and_then_resumes_from_its_records_alone(tmp_path, monkeypatch):
    lake, methods = credit_rows.ROWS["lake"], ("grpo", "lava")
    small = replace(
        lake, changes=lake.changes | {"train.updates": 2, "env.size": 3}, methods=methods, seeds=2
    )
    monkeypatch.setitem(credit_rows.ROWS, "lake", small)
    monkeypatch.setattr(credit_learning, "GRID", {"train.learning_rate": (1e-3, 2e-3)})
    first = credit_learning.compare("lake", tmp_path)
    assert tuple(first["methods"]) == methods and len(list(tmp_path.glob("lake/tuning/*/10?"))) == 8
    monkeypatch.setattr(credit_learning, "train", None)
    shutil.rmtree(tmp_path / "lake")
    assert (
        credit_learning.compare("lake", tmp_path)
        == first
        == json.loads((tmp_path / "lake/results.json").read_text())
    )
