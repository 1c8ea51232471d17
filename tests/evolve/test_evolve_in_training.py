"""INSPO and SLEA-RL, with a scripted writer. The agent's reply is fixed by its prompt, so no weight helps."""

import json
import math
import random
from collections import Counter

import pytest
from support.runs import metrics_of, outcome
from support.scripted import Noisy, bag_of_words, fields, models, prompts_for, section, skill_of

from saltus import logs
from saltus.methods.inspo.source import Population
from saltus.methods.slea_rl.lessons import Adviser, Lesson, Lessons
from saltus.train import evaluate, train


async def obedient(env, model):
    while not env.done:
        await model.chat([{"role": "user", "content": env.observation.content}], choices=["yes", "no"])
        await env.step(f"skill {skill_of(decoded(env))}")


def decoded(env):
    return TEMPLATES[-1].decode(env.calls[-1].prompt)


TEMPLATES = []


@pytest.fixture(autouse=True)
def _templates(monkeypatch):
    from saltus.engine.template import Template

    start = Template.__init__
    monkeypatch.setattr(Template, "__init__", lambda own, *a: (start(own, *a), TEMPLATES.append(own))[0])


def trained(folder, changes, source, updates, resume=False):
    (recipe := folder.parent / "recipe.toml").write_text('deterministic = true\nmodel.name = "tiny"')
    base = {"env.name": Noisy, "agent.name": obedient, "writer": changes["writer"], "source": source}
    sizes = {
        "rollout": {"tasks": 16, "group_size": 2},
        "eval": {"tasks": 60, "every": 0},
        "train.updates": updates,
    }
    more = {key: value for key, value in changes.items() if "." in key}
    return train(recipe, base | sizes | more, out=folder, resume=resume)


INSPO = {
    "name": "instructions",
    "size": 4,
    "prune_every": 2,
    "evolve_every": 2,
    "proposals": 6,
    "proxy_tasks": 30,
}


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
    assert all("Score: 0.0" in own and "Score: 1" not in own for own in prompts_for(writes, "instruction"))
    assert "validation-" not in json.dumps(writes) and "test-" not in json.dumps(writes)


def test_a_resumed_run_has_its_population_and_a_spent_budget_stops_only_the_writer(tmp_path, caplog):
    with models() as (changes, _, writes):
        trained(tmp_path / "run", changes, INSPO, 2)
        before = json.loads((tmp_path / "run/source.json").read_text())["population"]
        summary = trained(tmp_path / "run", changes | {"budget.calls": 12}, INSPO, 5, resume=True)
    after = json.loads((tmp_path / "run/source.json").read_text())["population"]
    assert len(before) == 4 and len(after) == 2 and after.keys() < before.keys()
    assert len(writes) == 12 and summary.updates == 5 and "the weights train on" in caplog.text


def test_weights_are_recent_means_and_draws_are_their_softmax():
    population, draw = Population({"a": [9.0, 0.5], "b": [0.3], "c": [0.0]}, 2), random.Random(0)
    population.note("a", 0.5)
    drawn = Counter(population.draw(0.2, draw) for _ in range(6000))
    assert drawn["a"] / drawn["b"] == pytest.approx(math.e, rel=0.1)
    for left in (["a", "b"], ["a"], ["a"]):
        population.halve()
        assert list(population.rewards) == left


def teacher(request):
    assert fields(request) == {"lessons"}
    episode = section(request["messages"][-1]["content"], "Episode")
    lessons = (
        [("method", "Use alpha."), ("example", "beta did it")]
        if "Score: 1" in episode
        else [("mistake", "No gamma!")]
    )
    return json.dumps({"lessons": [{"level": level, "content": content} for level, content in lessons]})


def test_slea_rl_retrieves_at_every_step_once_it_may_and_evaluation_adds_nothing(tmp_path):
    source = {"name": "experience", "encoder": "support.scripted:bag_of_words", "after": 3, "least": 3}
    with models(write=teacher) as (changes, _, writes):
        summary = trained(run := tmp_path / "run", changes | {"env.turns": 2}, source, 5)
        asked = len(writes)
        assert evaluate(run) == summary.after and len(writes) == asked <= 5 * 10
        trained(tmp_path / "parted", changes | {"env.turns": 2}, source, 2)
        trained(tmp_path / "parted", changes | {"env.turns": 2}, source, 5, resume=True)
    skills = {(e.id.partition(".")[0], step.action) for e in logs.read(run) for step in e.steps}
    assert skills == {(str(update), f"skill {3 * (update > 3)}") for update in range(1, 6)}
    assert summary.after.success > 0.7 and metrics_of(run)[-1]["lessons"] == 3
    assert outcome(run)["model/model.safetensors"] == outcome(tmp_path / "parted")["model/model.safetensors"]


def test_slea_rl_takes_only_warnings_from_episodes_at_or_under_its_threshold(tmp_path):
    with models(write=teacher) as (changes, _, writes):
        trained(tmp_path / "run", changes, {"name": "experience", "threshold": 1, "episodes": 32}, 1)
    asked = json.dumps(writes)
    assert "Score: 1" in asked and "went badly" in asked and "went well" not in asked


def test_duplicates_raise_a_score_and_a_full_level_takes_only_the_better():
    words = lambda number: " ".join(random.Random(number).sample([f"w{n}" for n in range(9000)], 6))  # noqa: E731
    lessons = Lessons({"content": words(n), "level": "mistake", "score": 0.5 + n / 1000} for n in range(50))
    assert not lessons.admit(Lesson("new", "mistake", 0.5), "warning")
    assert lessons.admit(Lesson("new", "pattern", 0.1), "warning")
    for twin in (words(3).upper() + ".", " ".join(reversed(words(3).split()))):
        assert not lessons.admit(Lesson(twin, "pattern", 0.9), "warning")
    assert lessons.admit(Lesson(words(3), "method", 0.1), "strategy") and lessons.all[3].score == 0.9
    assert lessons.admit(Lesson("better", "mistake", 0.6), "warning") and lessons.all[0].content == words(1)


def test_advice_is_two_strategies_and_a_warning_by_score_meaning_or_cluster():
    listed = [
        ("alpha", "method", 1),
        ("beta", "method", 3),
        ("gamma", "principle", 2),
        ("x" * 999, "mistake", 0),
    ]
    lessons = Lessons({"content": c, "level": level, "score": score} for c, level, score in listed)
    near, far = "a long look at the whole place, and at: ", "gamma"

    def firsts(ranking):
        advise = Adviser(lessons, ranking, bag_of_words)
        return [advise(seen).split()[1] for seen in (near + "alpha", near + "gamma", far)]

    assert firsts("score") == ["beta"] * 3 and firsts("embedding") == ["alpha", "gamma", "gamma"]
    assert firsts("cluster") == ["alpha", "alpha", "gamma"]
    advice = Adviser(lessons, "score", "")("")
    assert advice.startswith("Strategy: beta\nStrategy: gamma\nWarning: xx") and len(advice) <= 800


def test_stages_share_one_cache_and_one_budget(tmp_path):
    early = {"stages.early": {"source": INSPO, "train.updates": 1}, "budget.calls": 9}
    with models() as (changes, _, writes):
        trained(tmp_path / "run", changes | early, INSPO, 1)
    assert len(writes) == 9 == len((tmp_path / "run/replies.jsonl").read_text().splitlines())
