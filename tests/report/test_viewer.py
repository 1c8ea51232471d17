"""What `saltus view` writes for logs."""

import json
import random
import tracemalloc
from dataclasses import asdict, replace

import pytest
from support.runs import refusal
from test_viewer_cases import data_of, mazes, path_of

from saltus import Call, Episode, Step, logs
from saltus.cli import main
from saltus.credit import assign, estimator
from saltus.credit.state_keys import load_keys
from saltus.report import diagnose, view
from saltus.report.viewer import sample, texts
from saltus.report.viewer.decisions import Choice, decisions
from saltus.report.viewer.nodes import paths


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture
def log(tmp_path):
    logs.write(path := tmp_path / "log.jsonl", mazes())
    return path


def command(log, out, *options):
    main(["view", str(log), "--out", str(out), *options])
    return data_of(out)


def test_the_page_has_each_estimators_own_credit(log, out):
    data = command(
        log, out, "--methods", "gigpo,salt,kevin", "--set", "gamma=0.5", "--set", "kevin.gamma=0.2"
    )
    group = [episode for episode in mazes() if episode.task_id == "t2"]
    for at, (name, settings) in enumerate(
        [("gigpo", {"gamma": 0.5}), ("salt", {}), ("kevin", {"gamma": 0.2})]
    ):
        credits = estimator(name, **settings)(group).credits
        for shown, credit in zip(data["groups"][2]["episodes"], credits, strict=True):
            assert shown["credit"][at]["advantages"] == pytest.approx(credit.advantages, abs=1e-5)


def test_the_page_says_when_an_estimator_is_only_part_of_its_method(log, out):
    [note] = [note for note in command(log, out, "--methods", "grpo,dapo")["notes"] if "Only the" in note]
    assert "estimator of dapo" in note and "[objective]" in note


def test_advantages_in_a_log_come_first(out):
    view(out, assign(mazes(), "rloo"), methods=["grpo"])
    assert [method["name"] for method in data_of(out)["methods"]] == ["as logged", "grpo"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--methods", "gigpoo"], "did you mean 'gigpo'"),
        (["--methods", "grpo", "--set", "gamma=0.5"], "none of grpo has the setting 'gamma'"),
        (["--methods", "ppo"], "its estimator is gae"),
        (["--set", "gamma=7"], "gamma = 7 will not do"),
        (["--where", "task_id"], "--where takes key=value"),
        (["--where", "task_id=none"], "no episode has task_id"),
        (["--redact", "("], "not a regular expression"),
        (["--max-episodes", "0"], "1 or more"),
    ],
)
def test_a_mistake_gives_one_line_and_no_file(log, out, capsys, options, message):
    assert message in refusal(capsys, "view", log, "--out", out, *options)
    assert not out.exists()


def test_only_a_report_is_ever_replaced(log, out, tmp_path, capsys):
    before = log.read_bytes()
    assert "one of the inputs" in refusal(capsys, "view", log, "--out", log)
    assert "one of the inputs" in refusal(capsys, "view", tmp_path, "--out", log)
    (theirs := tmp_path / "theirs.html").write_text("<!doctype html>")
    assert "not a Saltus report" in refusal(capsys, "view", log, "--out", theirs)
    assert "not a Saltus report" in refusal(capsys, "view", log, "--out", tmp_path)
    assert log.read_bytes() == before
    assert command(log, out)["episodes"] == 24
    assert command(log, out, "--where", "task_id=t1")["episodes"] == 6
    assert sorted(tmp_path.iterdir()) == [log, out, theirs]


def test_success_at_decides_the_outcomes(tmp_path, out):
    logs.write(log := tmp_path / "log.jsonl", [path_of("S a X", 0.4), path_of("S b Y", 0.9)])
    data = command(log, out, "--success-at", "0.5")
    assert [episode["won"] for episode in data["groups"][0]["episodes"]] == [False, True]
    [cohort] = data["cohorts"]
    assert cohort["diagnosis"]["failures"] == cohort["decisions"]["separating"] == 1


def test_redaction_reaches_all_text(out):
    secret = "sk-12345"
    call = Call((1,), (2,), "s", text=secret, role=secret)
    step = Step(secret, secret, 1.0, secret, False, secret, {secret: 1.0}, (call,), thought=secret)
    named = dict.fromkeys(["final_observation", "id", "group", "error", "system"], secret)
    episode = Episode(secret, (step,), **named, metadata={secret: [secret], "key": secret})
    view(out, [episode], where={"key": secret})
    assert secret in out.read_text()
    view(out, [episode], where={"key": secret}, redact=[r"sk-\d+"])
    assert "12345" not in out.read_text()


def test_a_sample_has_whole_groups_and_says_so(out):
    report = view(out, mazes(tasks=50), max_episodes=100)
    data = data_of(out)
    sizes = [len(group["episodes"]) for group in data["groups"] if not group.get("spare")]
    assert set(sizes) == {6} and sum(sizes) == report.shown and 50 < report.shown <= 100
    assert f"a sample: {report.shown} of 300 episodes, in whole groups" in data["notes"][0]


def test_a_group_larger_than_the_page_is_cut_and_says_so(out):
    report = view(out, mazes(tasks=1, size=30), max_episodes=10)
    assert report.shown == 10 and "whole" not in report.notes[0] and "first 10 episodes" in report.notes[1]


def test_the_diagnosis_counts_all_episodes_and_its_examples_are_on_the_page(out):
    episodes = [replace(episode, id=str(at)) for at, episode in enumerate(mazes(tasks=50))]
    view(out, episodes, max_episodes=20)
    data = data_of(out)
    assert any(group.get("spare") for group in data["groups"])
    diagnosis = data["cohorts"][0]["diagnosis"]
    for example in (example for problem in diagnosis["problems"] for example in problem["examples"]):
        group, member = example.pop("place")
        facts = data["texts"][data["groups"][group]["episodes"][member]["facts"]]
        assert json.loads(facts)["id"] == str(example["episode"])
    assert diagnosis == asdict(diagnose(episodes))


@pytest.mark.integration
def test_memory_does_not_grow_with_the_log(out, monkeypatch):
    monkeypatch.setattr(sample, "MAX_SIZE", 500_000)
    episodes = (Episode(str(at // 2), (Step(f"{at}" + "x" * 20_000, "go", at % 2),)) for at in range(2_000))
    view(out, [Episode("t", (Step("seen", "go", 1),))], methods=["grpo"])  # Or imports would count.
    tracemalloc.start()
    report = view(out, episodes, methods=["grpo"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < report.shown < 25 and peak < 10_000_000  # The log is 40 MB.


def test_a_huge_text_keeps_its_ends_and_says_what_is_missing(out):
    view(out, [Episode("t", (Step("start" + "x" * texts.MAX_LENGTH + "end", "go", 1),))])
    [text] = [text for text in data_of(out)["texts"] if text.startswith("start")]
    assert text.endswith("end") and "[8 characters are left out" in text


def test_a_fork_of_two_separates_by_chance_every_time():
    found = decisions([[path_of("S a X", 1), path_of("S b Y", 0)]], None)
    assert (found.forks, found.separating, found.separating_by_chance) == (1, 1, 1)
    assert [decision.chance for decision in found.listed] == [1, 1]


def test_a_real_cause_stands_out_from_shuffles_and_noise_does_not():
    draw = random.Random(0)

    def attempt():
        noise, cause = draw.choice("ab"), draw.choice("cd")
        return path_of(f"S {noise} M {cause} E", float(cause == "c"))

    found = decisions([[attempt() for _ in range(4)] for _ in range(40)], None)
    by_choice = {decision.choice: decision for decision in found.listed}
    real = by_choice[Choice("M", "c")]
    assert real.score > 0 > by_choice[Choice("M", "d")].score and real.chance == 1 / 200
    assert (real.success_with, real.success_without, real.separated) == (1, 0, real.forks)
    assert 0 < real.separated_by_chance < real.forks / 2
    assert by_choice[Choice("S", "a")].chance > 0.05


def test_calling_a_tool_is_a_decision_where_no_state_repeats():
    def attempt(name, tool):
        return path_of(f"{name} {tool}({{}}) {name}-end", float(tool == "check"))

    groups = [[attempt("A", "check"), attempt("B", "guess")] for _ in range(10)]
    found = decisions(groups, None)
    assert found.forks == 0
    assert {d.choice: d.score > 0 for d in found.listed} == {(None, "check"): True, (None, "guess"): False}


def test_the_graph_follows_the_keys():
    def talk(opening, *moves):
        return Episode("t", tuple(map(Step, [opening, *moves[1:-1:2]], moves[::2])), moves[-1])

    group = [
        talk("Hi", "Who?", "Ann", "f({})", "found"),
        Episode("t", ()),
        talk("Hey", "f({})", "found", "Bye", "Bye"),
    ]
    assert paths(group) == [[0, 1, 2], [3], [4, 2, 5]]
    assert paths(group, load_keys("tools")) == [[0, 0, 1], [2], [0, 1, 1]]
