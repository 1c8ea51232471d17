import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from support.endpoints import endpoint, quiz_judge
from support.harness import assert_learns, in_tiers, scrambled
from support.models import plain_scores, sampled_logprobs
from support.registered import described, loaded

from saltus import logs
from saltus.recipe.load import load_recipe
from saltus.train import train

pytestmark = pytest.mark.integration

BUILT_IN = loaded("credit")

ROOT = Path(__file__).parents[2]

# What it takes for a model with random weights to learn in seconds, by the recipe's environment.
FOR_TINY = {
    "lake": {
        "env": {"p": 0.85, "max_steps": 10},
        "rollout.tasks": 8,
        "objective.entropy.weight": 0.05,
        "warmup": {"teacher": "expert", "updates": 3, "learning_rate": 1e-3},
        "train": {"updates": 80, "learning_rate": 1e-3, "schedule": "constant"},
    },
    "house": {"train.updates": 80, "train.learning_rate": 2e-3, "eval.tasks": 400},
    "apps": {"warmup.updates": 25, "train.updates": 40},
    "shop": {
        "env": {"options": 0, "products": 1, "max_steps": 4},
        "agent": {"history": 0, "system": ""},
        "objective.entropy.weight": 0.05,
        "train": {"updates": 15, "learning_rate": 2e-3},
        "eval.tasks": 24,
    },
    "sokoban": {
        "env.max_steps": 2,
        "agent.system": "",
        "rollout.tasks": 16,
        "objective.entropy.weight": 0.05,
        "train": {"updates": 60, "learning_rate": 1e-3},
    },
    "quiz": {
        "env.things": 1,
        "agent": {"history": 0, "system": ""},
        "objective.entropy.weight": 0.2,
        "warmup": {"teacher": "expert", "updates": 3},
        "train": {"updates": 60, "learning_rate": 1e-3},
        "eval.tasks": 24,
    },
    "repair": {
        "env.max_steps": 2,
        "agent.system": "",
        "objective.entropy.weight": 0.1,
        "warmup": {"teacher": "expert", "updates": 14, "learning_rate": 3e-3},
        "train": {"updates": 30, "learning_rate": 1e-3},
    },
}


def test_a_tiny_model_learns_free_text_with_full_history(tmp_path):
    summary = assert_learns(ROOT / "tests/support/recall.toml", {}, tmp_path)
    assert summary.after.success >= 0.6  # Without the history, a quarter.
    last = next(e for e in logs.read(tmp_path / "real/held_out/after.jsonl") if e.success).steps[-1].calls[0]
    assert last.choices is None and last.origins == "ss"


def test_the_guides_example_is_the_file_and_learns(tmp_path):
    guide = (ROOT / "docs/own-environment.md").read_text()
    assert all((ROOT / "examples" / name).read_text() in guide for name in ("guess.py", "guess.toml"))
    summary = train(ROOT / "examples/guess.toml", {"deterministic": True}, out=tmp_path)
    assert (
        summary.before.success < 3 / 7 < 0.6 < summary.after.success
    )  # Without the hints, 3 in 7 is the most.


# These learn from an expert, a selection or a critic, which shuffled credit would not reach.
ON_POLICY = "dapo gspo cispo epo pgpo gae ppo turn_ppo steppo st_ppo starpo_s pact pivot single_turn_grpo"
OTHERS = "sft rft weighted_sft dpo dmpo roserag sdpo refuel irepo"
QUIZ = {key: value for key, value in FOR_TINY["quiz"].items() if "entropy" not in key}
QUIZ |= {"eval.attempts": 4, "train": {"updates": 40, "learning_rate": 1e-3}}
SPECIAL = {"dapo": {"source.rounds": 2}, "starpo_s": {"train.updates": 60}}
AS_SHIPPED = ("archer", "ivo", "sweet_rl", "drift")
BY_OBJECTIVE = {
    **{name: QUIZ | {"method": name, "objective.entropy.weight": 0.2} for name in ON_POLICY.split()},
    **{name: QUIZ | {"method": name} for name in OTHERS.split()},
    **{name: {} for name in AS_SHIPPED},
    "diatool_dpo": {
        "warmup.teacher": "expert",
        "train": {"updates": 80, "learning_rate": 1e-3},
        "eval.attempts": 10,
    },
    "reverse_po": {"train": {"updates": 30, "learning_rate": 1e-3}},
}
# Those for trees and for roles have harness cases beside their other tests.
ELSEWHERE = {
    name for name, about in described().items() if about["topic"] in ("Branching", "Several agents")
} & BUILT_IN.keys()
BY_CREDIT = [name for name in BUILT_IN if name not in (*BY_OBJECTIVE, *ELSEWHERE, "uniform", "critic_lead")]


def test_every_method_has_a_recipe():
    assert [load_recipe(name).credit["method"] for name in BY_CREDIT] == BY_CREDIT
    used = {load_recipe(name).credit["method"] for name in (*BY_OBJECTIVE, *ELSEWHERE)}
    assert used >= BUILT_IN.keys() - BY_CREDIT


@pytest.mark.parametrize("name", in_tiers(BY_OBJECTIVE))
def test_every_objectives_recipe_beats_a_scrambled_environment(name, tmp_path):
    changes = BY_OBJECTIVE[name] | SPECIAL.get(name, {})
    assert_learns("quiz" if "method" in changes else name, changes, tmp_path, margin=0.2, control=scrambled)


@pytest.mark.parametrize("recipe", in_tiers([*BY_CREDIT, *sorted(FOR_TINY.keys() - {"apps"})]))
def test_every_methods_recipe_beats_shuffled_rewards(recipe, tmp_path):
    with endpoint(quiz_judge) as (url, _):
        judge = {"judge": {"model": "scripted", "base_url": url}}
        assert_learns(recipe, FOR_TINY[load_recipe(recipe).env["name"]] | judge, tmp_path, margin=0.2)


@pytest.mark.slow
@pytest.mark.pitfall(34, 40)
@pytest.mark.xdist_group("longest")  # Groups start first, so no worker idles at the end.
def test_the_real_model_learns_the_lake_and_plain_peft_agrees(tmp_path):
    summary = train("lake", out=tmp_path)
    assert summary.after.episodes == 200 and summary.after.success >= 0.75 > 0.3 > summary.warmup.success
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert max(json.loads(line)["logprob_gap"] for line in lines) < 1e-4
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    calls = {
        c.prompt: c for e in logs.read(tmp_path / "held_out/after.jsonl") for s in e.steps for c in s.calls
    }
    with torch.no_grad():
        found = plain_scores(model, calls.values())[0]
    torch.testing.assert_close(found, sampled_logprobs(calls.values()), atol=1e-4, rtol=0)
