"""SLEA-RL's library, by hand and with a scripted writer."""

import json
import random

import pytest
from support.obedient import record_templates, trained
from support.runs import metrics_of, outcome
from support.scripted import Noisy, bag_of_words, fields, models, section
from support.sources import (
    source_of,
)

from saltus import Task, logs
from saltus.methods.slea_rl.lessons import Lesson, Lessons, Retriever
from saltus.train import evaluate


@pytest.fixture(autouse=True)
def _templates(monkeypatch):
    record_templates(monkeypatch)


def test_as_it_ships_advice_starts_after_five_updates_and_ten_lessons():
    source = source_of("slea_rl", Noisy, [Task("t")], {"source.encoder": "support.scripted:bag_of_words"})
    lessons = [{"content": text, "level": "method", "score": 1} for text in ["alpha"] * 9 + ["gamma"]]

    def given(done, count):
        return source.attempts(1, {"updates": done, "lessons": lessons[:count]})[0].given

    assert given(4, 10) == given(5, 9) == {}
    assert given(5, 10)["advice"]("gamma") == "Strategy: gamma\nStrategy: alpha"


def teacher(request):
    assert fields(request) == {"lessons"}
    episode = section(request["messages"][-1]["content"], "Episode")
    lessons = (
        [("method", "Use alpha."), ("example", "beta did it")]
        if "Score: 1" in episode
        else [("mistake", "No gamma!")]
    )
    return json.dumps({"lessons": [{"level": level, "content": content} for level, content in lessons]})


@pytest.mark.integration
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
        advise = Retriever(lessons, ranking, bag_of_words)
        return [advise(seen).split()[1] for seen in (near + "alpha", near + "gamma", far)]

    assert firsts("score") == ["beta"] * 3 and firsts("embedding") == ["alpha", "gamma", "gamma"]
    assert firsts("cluster") == ["alpha", "alpha", "gamma"]
    advice = Retriever(lessons, "score", "")("")
    assert advice.startswith("Strategy: beta\nStrategy: gamma\nWarning: xx") and len(advice) <= 800
