import json
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support.runs import QUICK, contents, refusal

from saltus import SaltusError, logs
from saltus.audit import compare, merge, statistics
from saltus.audit.comparison import comparison_of
from saltus.audit.runs import Run
from saltus.cli import main

pytestmark = pytest.mark.integration

SHORT = {"train.updates": 1, "warmup.updates": 0, "eval.every": 0}


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "quick.toml").write_text(QUICK + '[credit]\nmethod = "salt"\nhistory = 5\npool = "steps"\n')
    return tmp_path / "quick.toml"


def backwards(group):
    return [0.5 - episode.reward for episode in group]


def test_a_method_that_learns_beats_one_that_cannot(recipe, tmp_path, capsys):
    arguments = [
        "compare",
        str(recipe),
        "--methods",
        f"{__name__}:backwards,rloo",
        "--out",
        str(out := tmp_path / "out"),
        "--set=eval.every=0",  # Or the method that unlearns would be tested from before it had.
    ]
    main([*arguments, "--seeds", "2", "--set", "credit.pool=episodes"])
    assert "rloo is ahead of every other" in capsys.readouterr().out
    result = json.loads((out / "comparison.json").read_text())
    assert [(row["success"], row["curve"]["x"][-1]) for row in result["rows"]] == [(1, 48), (0, 48)]
    assert len(ElementTree.parse(out / "comparison.svg").findall("{*}polygon")) == 2
    tasks = [[(episode.task_id, episode.seed) for episode in logs.read(run)] for run in out.glob("*/seed-1")]
    assert len(tasks) == 2 and tasks[0] == tasks[1]

    before = contents(out / "rloo/seed-0")
    main([*arguments, "--seeds", "3", "--set", "credit.pool=episodes"])
    assert contents(out / "rloo/seed-0") == before and "seeds 0, 1, 2" in capsys.readouterr().out


def test_settings_go_only_to_the_methods_that_they_are_meant_for(recipe, tmp_path):
    result = compare(
        recipe,
        ["salt", "hgpo"],
        vary={"credit.gamma": [0.5, 1.0]},
        seeds=1,
        changes=SHORT,
        out=tmp_path / "out",
    )
    assert {row.variant for row in result.rows} == {"salt", "hgpo credit.gamma=0.5", "hgpo credit.gamma=1.0"}
    tables = [
        tomllib.loads(path.read_text())["credit"] for path in sorted(tmp_path.glob("out/*/*/recipe.toml"))
    ]
    assert [(table["history"], table["pool"]) for table in tables] == [
        (2, "steps"),
        (2, "steps"),
        (5, "steps"),
    ]


def test_any_key_can_vary_and_its_values_stay_text(recipe, tmp_path, capsys):
    changes = [word for key, value in SHORT.items() for word in ("--set", f"{key}={value}")]
    vary = ["--vary", 'agent.system="../../a, <b>","../../A, <b>"', "--vary", "agent.history=full,0"]
    main(["compare", str(recipe), *vary, *changes, "--seeds", "1", "--out", str(out := tmp_path / "out")])
    assert len({path.parent.name.lower() for path in out.glob("*/seed-0")}) == 4
    labels = [text.text for text in ElementTree.parse(out / "comparison.svg").findall("{*}text")]
    assert "salt agent.history=full agent.system=../../a, <b>" in labels
    assert "No winner" in capsys.readouterr().out


def test_runs_from_other_machines_merge_without_running_their_code(recipe, tmp_path, caplog):
    for seed, machine in enumerate(["here", "there"]):
        compare(recipe, ["grpo", "rloo"], seeds=1, changes=SHORT | {"seed": seed}, out=tmp_path / machine)
        for path in (tmp_path / machine).rglob("recipe.toml"):
            path.write_text(path.read_text().replace("support.runs:", f"/{machine}/gone.py:"))
    shutil.copytree(tmp_path / "here/grpo/seed-0", copy := tmp_path / "there/copy")
    with pytest.raises(SaltusError, match="both seed 0 of grpo"):
        merge([tmp_path / "here", tmp_path / "there"])
    (copy / "summary.json").unlink()
    merged = merge([tmp_path / "here", tmp_path / "there"])
    assert (merged.seeds, {row.variant for row in merged.rows}) == ([0, 1], {"grpo", "rloo"})
    assert "copy, which is not finished" in caplog.text


def test_a_strangers_folder_is_not_imported_from_and_may_hold_anything(recipe, tmp_path, caplog):
    compare(recipe, ["grpo", "rloo"], seeds=1, changes=SHORT, out=(out := tmp_path / "out"))
    assert json.loads((out / "comparison.json").read_text())["format"] == 1
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    text = (file := out / "grpo/seed-0/recipe.toml").read_text()
    file.write_text(text.replace("support.runs:", f"{tmp_path}/planted.py:"))
    with pytest.raises(SaltusError, match=r"another env\.name"):
        compare(recipe, ["grpo"], seeds=1, changes=SHORT, out=out)
    assert not (tmp_path / "ran").exists()
    for old, new, said in [
        ("format = 1", "format = 2", "newer Saltus"),
        ("seed = 0", 'seed = "0"', "cannot read the run"),
        ('method = "grpo"', "", "cannot read the run"),
    ]:
        file.write_text(text.replace(old, new))
        with pytest.raises(SaltusError, match=said):
            merge([out])
    file.write_text('command = "unlearn"')
    assert [row.variant for row in merge([out]).rows] == ["rloo"] and "run of saltus unlearn" in caplog.text
    file.write_text(text)
    tested = file.parent / "held_out/after.jsonl"
    logs.write(tested, [replace(episode, ending="error", error="down") for episode in logs.read(tested)])
    with pytest.raises(SaltusError, match="episodes broke in the last test"):
        merge([out])


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--methods", "grpo,gigp"], "did you mean 'gigpo'"),
        (["--methods", "grpo,gigpo", "--set", "credit.gama=1"], "did you mean 'credit.gamma'"),
        (["--vary", "train.learning_rate=0.1,-1"], "will not do"),
        (["--methods", "grpo,dapo"], "; use --vary method=grpo,dapo"),
        (["--methods", "grpo,gspo"], "--vary method=grpo,gspo"),
        (["--methods", "ppo"], "ppo also sets [critic]"),
        (["--methods", "m_grpo"], "or --vary credit.method=m_grpo for its estimator alone"),
        (["--methods", "grpo", "--vary", "method=ppo"], "give only one"),
        (["--vary", "method=grpo,polca"], "run it with saltus evolve"),
        (["--vary", "seed=1,2"], "--seeds"),
        (["--vary", "seed"], "key=value"),
        (["--methods", "grpo", "--seeds", "0"], "at least one seed"),
        (["--seeds", "2"], "--methods or --vary"),
        ([], "there is no run"),
    ],
)
def test_a_mistake_is_refused_before_anything_trains(recipe, tmp_path, capsys, arguments, said):
    assert said in refusal(capsys, "compare", recipe, *arguments, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def runs_of(method, chances, draw, tasks=100):
    settings = {"credit.method": method}
    return [
        Run(
            Path(method),
            seed,
            settings,
            {str(task): draw.random() < chance for task in range(tasks)},
            {},
            [8],
            [0.5],
        )
        for seed, chance in enumerate(chances)
    ]


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_equal_methods_seldom_give_a_winner(seeds, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 300)
    draw = np.random.default_rng(0)
    trials = (
        [run for name in "abc" for run in runs_of(name, draw.uniform(0.3, 0.7, seeds), draw, 50)]
        for _ in range(200)
    )
    assert sum(comparison_of(runs).winner is not None for runs in trials) <= 10


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"won": {"another": False}}, "different tasks"),
        ({"episodes": [4]}, "different numbers of episodes"),
        ({"settings": {"credit.method": "weak", "credit.pool": "steps"}}, "credit.pool"),
    ],
)
def test_an_unfair_lead_names_no_winner(change, said):
    draw = np.random.default_rng(0)
    strong, weak = runs_of("strong", [0.8] * 5, draw), runs_of("weak", [0.4] * 4, draw)
    fair = comparison_of(strong + weak)
    assert (fair.winner, fair.seeds) == ("strong", [0, 1, 2, 3]) and "left out: 4" in str(fair)
    unfair = comparison_of(strong + [replace(run, **change) for run in weak])
    assert unfair.winner is None and said in str(unfair)


def test_the_interval_reflects_tasks_and_seeds():
    half_the_tasks, half_the_seeds = np.tile([0.0, 1.0], (4, 50)), np.tile([0.0, 1.0], (4, 50)).T
    assert statistics.interval(half_the_tasks) == pytest.approx((0.4, 0.6), abs=0.015)
    assert statistics.interval(half_the_seeds) == pytest.approx((0.4, 0.6), abs=0.015)
    assert statistics.interval(np.array([[1.0, np.nan]])) == (1, 1)


def test_an_edited_method_or_recipe_is_not_mixed_with_the_old(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe.write_text(QUICK + '[credit]\nmethod = "./mine.py:f"\nsize = 2')
    (mine := tmp_path / "mine.py").write_text("def f(group, size=1):\n    return [size] * len(group)\n")
    compare(recipe, ["./mine.py:f"], seeds=1, changes=SHORT, out="old")
    assert tomllib.loads(next(tmp_path.glob("old/*/*/recipe.toml")).read_text())["credit"]["size"] == 2
    with pytest.raises(SaltusError, match=r"another train\.epochs; choose another --out"):
        compare(recipe, ["./mine.py:f"], seeds=2, changes=SHORT | {"train.epochs": 2}, out="old")
    mine.write_text(mine.read_text().replace("[size]", "[-size]"))
    with pytest.raises(SaltusError, match="another version of the file"):
        compare(recipe, ["./mine.py:f"], seeds=2, changes=SHORT, out="old")
    compare(recipe, ["./mine.py:f"], seeds=1, changes=SHORT, out="new")
    assert len(merge(["old", "new"]).rows) == 2


def test_replays_count_and_signals_stay_with_their_method(tmp_path):
    changes = SHORT | {
        "model.name": "tiny",
        "rollout.tasks": 1,
        "eval.tasks": 2,
        "signals.counterfactual.tries": 3,
    }
    result = compare("tcpo", ["grpo", "tcpo"], seeds=1, changes=changes, out=tmp_path)
    assert {row.variant: row.curve.x for row in result.rows} == {"grpo": [8], "tcpo": [32]}
    assert "different numbers of episodes" in str(result)


def test_a_key_that_merging_ignores_can_still_vary(recipe, tmp_path):
    result = compare(
        recipe, vary={"engine.share_prefixes": [True, False]}, seeds=1, changes=SHORT, out=tmp_path / "o"
    )
    assert len(result.rows) == 2


def test_whole_methods_bring_their_agents_roles_and_stages(tmp_path):
    changes = SHORT | {"model.name": "tiny", "rollout.tasks": 1, "rollout.group_size": 2, "eval.tasks": 2}
    changes |= {"rollout.max_turns": 2, "rollout.reply_tokens": 4}
    (staged := tmp_path / "two_stages.toml").write_text('[stages.first]\nmethod = "sft"\ntrain.updates = 1')
    methods = ["grpo", "m_grpo", str(staged)]
    result = compare("quiz", vary={"method": methods}, seeds=1, changes=changes, out=tmp_path / "out")
    assert {row.variant for row in result.rows} == {"grpo", "m_grpo", "two_stages"}
    recipes = [tomllib.loads(path.read_text()) for path in tmp_path.glob("out/*/seed-0/recipe.toml")]
    ran = {recipe["about"]["method"]: recipe for recipe in recipes}
    assert (ran["grpo"]["agent"]["name"], ran["m_grpo"]["agent"]["name"]) == ("chat", "delegating")
    assert ran["m_grpo"]["rollout"]["roles"]["worker"]["adapter"] == "worker"
    assert ran["two_stages"]["stages"]["first"]["source"]["name"] == "stored"


def test_an_estimator_alone_does_not_train_under_the_name_of_a_method(tmp_path):
    changes = SHORT | {"model.name": "tiny", "rollout.tasks": 1, "eval.tasks": 2}
    result = compare("gigpo", vary={"credit.method": ["dapo"]}, seeds=1, changes=changes, out=tmp_path)
    recipe = tomllib.loads((tmp_path / "dapo/seed-0/recipe.toml").read_text())
    assert [row.variant for row in result.rows] == ["dapo"] and "method" not in recipe.get("about", {})
    assert (recipe["credit"]["method"], recipe["source"]["name"]) == ("dapo", "rollouts")
