"""No recipe falls back to its base method, and stages and critics resume exactly."""

import signal

import pytest
import tomli_w
from support.runs import contents, metrics_of, outcome

from saltus import SaltusError, logs, registry
from saltus.cli import main
from saltus.engine import Engine
from saltus.parts import flatten
from saltus.recipe.load import load_recipe
from saltus.train import evaluate, train
from saltus.train.folder import RunFolder
from saltus.train.stages import Stage

SHORT = {
    "model.name": "tiny",
    "deterministic": True,
    "rollout": {"tasks": 3, "group_size": 4},
    "warmup.updates": 0,
    "train.updates": 1,
    "train.learning_rate": 0.02,
    "eval": {"tasks": 2, "every": 0},
}
QUIZ = {"env": {"name": "quiz", "hops": 1, "things": 2, "rooms": 3, "max_steps": 3}}
AT_ONCE, STORED = {"critic.head_start": 0}, {"source.tasks": 3}
LONGER = {"train.updates": 4, "train.learning_rate": 5e-3}
ARCHER = {"critic": {"head_start": 0, "steps": 2, "turns": 4}, "select.states": 8}
SWEET = {"critic.head_start": 1, "select": {"states": 3, "tries": 4}, "train.updates": 2}
CLIP, PREFER = "objective.clipped.", "objective.preference."

# What each needs to show in so short a run; then each change that turns a part of it off.
RECIPES = {
    "dapo": (
        {"credit": {"longest": 8, "buffer": 4}},
        {CLIP + "clip_high": 0.2},
        {"source.name": "rollouts"},
        {"credit.cost": 0},
    ),
    "gspo": ({}, {CLIP + "span": "token"}),
    "cispo": ({}, {CLIP + "keep_gradient": False}),
    "epo": ({"train.updates": 2}, {"objective.corridor.weight": 0}),
    "pgpo": ({}, {"objective.turn_ranking.weight": 0}),
    "ppo": (QUIZ | AT_ONCE, {"critic": None, "credit.method": "grpo"}),
    "turn_ppo": (AT_ONCE, {CLIP + "span": "token"}, {"credit.level": "token"}),
    "steppo": (AT_ONCE, {CLIP + "span": "token"}, {"credit.level": "token"}),
    "st_ppo": (AT_ONCE, {CLIP + "calm_above": None}),
    "starpo_s": (
        AT_ONCE | LONGER | {"credit.lam": 0.9},
        {"select": None},
        {"credit.level": "token"},
        {CLIP + "clip_high": 100},
    ),
    "archer": (ARCHER, {"select": None}, {"critic.tau": 0}),
    "sweet_rl": (SWEET | {"rollout.tasks": 8}, {"critic.learns_on": True}),
    "pact": ({"select.anchored": 0}, {"select.anchored": 1}, {"objective.fading_imitation.weight": 0}),
    "pivot": ({}, {"objective.distil.weight": 0}),
    "single_turn_grpo": (STORED, {"source": None}),
    "sft": (STORED, {"source.player": "policy"}),
    "rft": (STORED, {"select": None}),
    "drift": (STORED, {"credit.method": "uniform"}),
    "weighted_sft": (STORED, {"credit.method": "uniform"}, {"objective.imitation.weighting": None}),
    "dpo": (STORED, {"select": None, PREFER + "weight": 0, "objective.imitation.weight": 1}),
    "dmpo": (QUIZ | STORED, {PREFER + "turns": "equal"}, {"select.name": "best_and_worst"}),
    "roserag": (STORED, {"objective.odds_ratio.beta": 0}, {"select.name": "best_and_worst"}),
    "sdpo": ({}, {"select.name": "best_and_worst"}),
    "refuel": ({}, {"select.name": "best_and_worst"}),
    "irepo": ({}, {"select.name": "best_and_worst"}),
    "diatool_dpo": (
        {"train.epochs": 3, "source.tasks": 9, "rollout.tasks": 9},
        {PREFER + "turns": "equal"},
        {PREFER + "margin": 0},
    ),
    "reverse_po": ({}, {PREFER + "margin_per_gap": 0}, {"select.name": "best_and_worst"}),
    "at2po": (QUIZ | LONGER, {CLIP + "span": "token"}),
    "a2tgpo": ({}, {CLIP + "span": "token"}),
    "gagpo": (QUIZ, {CLIP + "span": "token"}),
    "appo": (LONGER, {"objective.future_clipped.clip_high": 100}),
    "aepo": ({}, {"objective.entropy_clipped.clip": 100}),
    "branpo": (LONGER, {CLIP + "clip_high": 100}),
    "replay_arpo": (STORED | LONGER, {CLIP + "clip_high": 100}),
    "ivo": ({"train.updates": 2, "train.learning_rate": 1e-3, "critic.beta": 100}, {"critic.beta": 0}),
}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(RunFolder, "write_report", lambda folder: None)
    monkeypatch.setattr("saltus.train.setup.VOCABULARY_EPISODES", 32)


def result(name, changes, out):
    train(name, changes, out=out)
    if name == "ivo":
        return [step.action for own in logs.read(out / "episodes/update-000002.jsonl") for step in own.steps]
    return contents(out / "model")["model.safetensors"]


@pytest.mark.integration
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_not_its_base_method(tmp_path, name):
    needed, *offs = RECIPES[name]
    ours = result(name, SHORT | needed, tmp_path / "ours")
    if load_recipe(name).train.minibatches > 1 and "clipped" in metrics_of(tmp_path / "ours")[-1]:
        assert any(row.get("clipped") for row in metrics_of(tmp_path / "ours"))
    for number, off in enumerate(offs):
        base = {key: value for key, value in needed.items() if off.get(key.partition(".")[0], 1) is not None}
        assert (result(name, SHORT | base | off, tmp_path / str(number)) != ours) is True, off


def sets_a_clip(entry):
    terms = entry.tables.get("objective", {})
    settings = {f"{term}.{key}" for term, own in terms.items() if "clipped" in term for key in own}
    return entry.is_method and bool(settings - {"clipped.weight"})


@pytest.mark.parametrize("name", [name for name, entry in registry.entries().items() if sets_a_clip(entry)])
def test_a_method_that_sets_a_clip_takes_a_second_step_on_each_batch(name):
    """The importance ratio is 1 on the first."""
    settings = load_recipe(name).train
    assert settings.minibatches * settings.epochs > 1


def test_a_setting_that_does_nothing_leaves_the_weights_alike(tmp_path):
    """So a difference above is the method's."""
    assert result("quiz", SHORT, tmp_path / "a") == result(
        "quiz", SHORT | {CLIP + "clip": 0.3}, tmp_path / "b"
    )


STAGES = SHORT | {"train.updates": 2, "stages.prefer": {"train.updates": 2, "source.tasks": 6}}
STAGES |= {"stages.imitate.source.tasks": 6, "objective.kl.weight": 0.1}
RUNS = {
    "stages": ("staged", STAGES),
    "values": ("turn_ppo", {"critic.head_start": 1}),
    "archer": ("archer", ARCHER),
    "sweet": ("sweet_rl", SWEET),
    "ivo": ("ivo", {}),
    "corridor": ("epo", {}),
}


@pytest.mark.integration
@pytest.mark.parametrize("kind", RUNS)
def test_a_run_resumes_exactly_wherever_it_is_stopped(tmp_path, monkeypatch, kind):
    name, changes = RUNS[kind]
    changes = (
        SHORT | {"train.updates": 2, "warmup.updates": int(kind != "stages"), "warmup.episodes": 4} | changes
    )
    updates = train(name, changes, out=tmp_path / "whole").updates
    # Each update is stopped once, after its episodes are played.
    prepare, tried = Stage.prepare, {1}

    def stopping(stage, played, update, memory):
        if update not in tried:
            tried.add(update)
            if kind == "archer":
                stage.critic.replay_buffer = [*stage.critic.replay_buffer, *played]
            signal.raise_signal(signal.SIGINT)
        return prepare(stage, played, update, memory)

    monkeypatch.setattr(Stage, "prepare", stopping)
    for done in range(1, updates):
        with pytest.raises(KeyboardInterrupt):
            train(name, changes, out=tmp_path / "parts", resume=True)
        assert len(metrics_of(tmp_path / "parts")) == done
    train(tmp_path / "parts", resume=True)
    whole, parts = outcome(tmp_path / "whole"), outcome(tmp_path / "parts")
    for row in whole["metrics.jsonl"] + parts["metrics.jsonl"]:
        # Episodes that were collected before a stop are not played again.
        row |= {"computed_tokens": None, "environment_steps": None}
    assert [key for key in whole | parts if whole.get(key) != parts.get(key)] == []


def test_a_run_of_ivo_is_tested_under_its_guide(tmp_path):
    changes = {
        "critic.beta": 100,
        "train.learning_rate": 1e-3,
        "eval.tasks": 8,
        "warmup.updates": 1,
        "output.checkpoint_every": 1,
    }
    train("ivo", SHORT | changes, out=(run := tmp_path / "run"))
    evaluate(run, out=tmp_path / "guided.jsonl")
    evaluate(run, checkpoint="update-000001", out=tmp_path / "plain.jsonl")
    guided, plain, after = (
        [step.action for episode in logs.read(path) for step in episode.steps]
        for path in (tmp_path / "guided.jsonl", tmp_path / "plain.jsonl", run / "held_out/after.jsonl")
    )
    assert guided == after != plain


def test_method_takes_a_way_of_learning_and_keeps_the_rest(tmp_path):
    (tmp_path / "own.toml").write_text('extends = "desk"\nmethod = "ppo"\n[stages.first]\nmethod = "sft"')
    changed = load_recipe("desk", {"method": "ppo", "stages.first.method": "sft"})
    assert changed == load_recipe(tmp_path / "own.toml")
    assert changed.env["name"] == "desk" and changed.critic == load_recipe("ppo").critic
    first = changed.staged()["first"]
    assert first.objective == load_recipe("sft").objective and not first.critic
    assert (first.train.minibatches, changed.train.minibatches) == (1, 2)
    assert load_recipe("staged", {"env.name": "desk"}).staged()["prefer"].env == {"name": "desk"}


@pytest.mark.parametrize("name", [*RECIPES, "staged"])
def test_a_resolved_recipe_reads_back_equal(tmp_path, name):
    recipe = load_recipe(name, {"model.name": "tiny"})
    (tmp_path / "recipe.toml").write_text(tomli_w.dumps(recipe.model_dump(exclude_none=True)))
    assert load_recipe(tmp_path).model_dump() == recipe.model_dump()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("ppo", {"critic": None}, 'needs a critic.s estimate .* add critic.name = "values"'),
        ("quiz", {"critic.name": "values"}, 'no part uses that; add credit.method = "gae"'),
        ("dpo", {"select": None}, "needs pairs"),
        ("quiz", {"select.name": "contrast"}, r"no part uses that; add .*\[objective.preference]"),
        ("ivo", {CLIP + "weight": 1}, "needs a frozen policy"),
        ("dapo", {"select": None}, "refill goes with"),
        ("dpo", {CLIP + "weight": 1}, "the rejected side too"),
        ("dpo", {"rollout.group_size": 1}, "raise rollout.group_size"),
        ("dpo", {"source.player": "expert"}, "the expert plays each task once"),
        (
            "archer",
            {"credit.method": "grpo"},
            "needs rewards, which the selection replayed does not",
        ),
        ("sweet_rl", {"critic.head_start": 0}, "would never learn"),
        ("refuel", {"source.name": "one_step"}, "played again .* the source one_step does not allow"),
        ("sft", {"source.options.format": "react"}, "are for source.file"),
        ("sft", {"source.file": "./absent.jsonl"}, "there is no log"),
        ("sft", {"env.name": "support.runs:Doors"}, "with an expert"),
        ("pact", {"env.name": "support.runs:Doors"}, "with an expert"),
        ("staged", {"stages.prefer.select.name": "successes"}, "in the stage prefer: .* needs pairs"),
        ("quiz", {"stages.first.method": "ivo"}, "belongs in the last stage"),
        ("quiz", {"stages.warmup.method": "sft"}, "cannot be called"),
        ("quiz", {"stages.first.method": "staged"}, "is more than one stage"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(tmp_path, monkeypatch, name, changes, words):
    monkeypatch.setattr(Engine, "load", None)
    with pytest.raises(SaltusError, match=words):
        train(name, {"model.name": "tiny"} | changes, out=tmp_path / "run")


def test_whole_methods_can_be_compared(tmp_path, capsys):
    changes = SHORT | {"train.updates": 0}
    sets = [f"--set={key}={str(value).lower()}" for key, value in flatten(changes)]
    main(["compare", "quiz", "--vary", "method=ppo,dpo", "--seeds", "1", "--out", str(tmp_path), *sets])
    ppo, dpo = (load_recipe(tmp_path / f"method={name}/seed-0") for name in ("ppo", "dpo"))
    assert ppo.env == dpo.env and ppo.critic and dpo.select and "\ndpo " in capsys.readouterr().out
